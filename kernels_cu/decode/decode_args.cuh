// What the decode kernels share: their arguments, the segments into which the work is cut, and the
// workspace in which the parts of a split sequence wait for decode_combine.
//
// A "row" is one head of one query; a sequence's rows are numbered query * heads + head.
// Parameters: T (type of queries and output), OUT_ALIGN, ROWS (rows that a block attends at once),
// MOST_PIECES, and SPARSE: each query is then a sequence of its own, whose `longest` keys are the slots in its row of
// the table.
#pragma once
#include "cache/pool.cuh"

// Up to ROWS rows of one sequence, against a run of its key tiles.
struct Segment {
  int sequence, first_token, queries, length;
  int first_row, rows;
  int begin, end;  // tiles; there is always at least one
  int partial;     // the first of its partial rows, or -1 where the result is final
  int hidden_tiles;  // after `end`, that fall to this block but that none of the rows can see
};

// Says what ROWS partial rows hold: part `index` of `count`, or nothing if `count` is 0.
// Block b owns two such slots: 2b for a part that continues another block's work, 2b + 1 for a first part.
struct alignas(32) Part {
  int first_row, rows;  // counted over all tokens
  int index, count;
  int block_step;       // from the block that made one part to the block that made the next
};

struct DecodeArgs {
  Tensor q_latent, q_rope, out;
  float* lse;
  char* workspace;  // `partials` rows like those of `out`; their lse, in base 2; a Part for each slot
  BlockTable table;
  Integers seq_lens, cu_q_lens, tree_mask;  // without seq_lens, all are `longest`
  int batch, tokens, heads, causal;
  int queries_each;  // where there is no cu_q_lens
  int longest;       // the tokens that a row of the table can hold
  int skipped;       // tokens that seq_lens counts, and that lie before the table's first column
  int least_piece;   // tokens; 0 unless sequences are cut by piece_of()
  int partials;
  float scale;

  // A row, counted over all tokens, of an array [tokens, heads, width].
  DEVICE char* row_of(const Tensor& tensor, u32 row) const { return tensor.at(row / u32(heads), row % u32(heads)); }
  DEVICE int first_row(const Segment& segment) const { return segment.first_token * heads + segment.first_row; }

  DEVICE char* partial_row(i64 index) const { return workspace + index * (LATENT * sizeof(T)); }
  DEVICE float* partial_lse() const { return reinterpret_cast<float*>(partial_row(partials)); }
  DEVICE Part* parts() const { return reinterpret_cast<Part*>(partial_lse() + partials); }
  DEVICE char* result_row(const Segment& segment, int row) const {
    return segment.partial < 0 ? row_of(out, first_row(segment) + row) : partial_row(segment.partial + row);
  }

  template <Reading HOW = SETTLED> DEVICE int length_of(int sequence) const {
    return SPARSE || !seq_lens.data ? longest : clamp(seq_lens.at<HOW>(sequence), skipped, skipped + longest) - skipped;
  }

  // For results that do not depend on the batch: the tokens in each piece of a sequence, a multiple of any tile.
  // Piece i of row r then has partial row i * tokens * heads + r.
  DEVICE int piece_of(int length) const { return max(least_piece, ceil_div<u32>(length, 64 * MOST_PIECES) * 64); }

  DEVICE Place find(const Pool& pool, const Segment& segment, int key) const {
    if (key >= segment.length) return NOWHERE;
    return SPARSE ? pool.find<u32>(table.at(segment.sequence, key)) : table.find(pool, segment.sequence, key);
  }

  // For a whole warp of a SPARSE kernel: bit i says whether key first_key + i exists.
  DEVICE u32 present_keys(const Pool& pool, const Segment& segment, int first_key) const {
    return __ballot_sync(ALL_LANES, find(pool, segment, first_key + lane_id()).exists());
  }

  // Every row of the segment sees all keys under this one.
  DEVICE int first_doubtful_key(const Segment& segment) const {
    if (tree_mask.data) return segment.length - segment.queries;
    return causal ? min(segment.length, segment.length - segment.queries + 1 + segment.first_row / heads)
                  : segment.length;
  }

  // Bit i says whether the segment's row `row` sees key first_key + i.
  DEVICE u64 visible_keys(const Segment& segment, int row, int first_key) const {
    const auto under = [](int count) { return count <= 0 ? 0ull : count >= 64 ? ~0ull : (1ull << count) - 1; };
    if (row >= segment.rows) return 0;
    const int query = (segment.first_row + row) / heads;
    const int keys = segment.length - first_key, older = keys - segment.queries;
    if (!tree_mask.data) return under(causal ? older + query + 1 : keys);
    const u64 bits = tree_mask.at(segment.first_token + query);
    const u64 newer = older >= 64 || older <= -64 ? 0 : older >= 0 ? bits << older : bits >> -older;
    return (under(older) | newer) & under(keys);
  }

  DEVICE void store_lse(const Segment& segment, int row, float lse_base2) const {
    if (row >= segment.rows) return;
    if (segment.partial < 0) lse[first_row(segment) + row] = lse_base2 * LN_2;
    else partial_lse()[segment.partial + row] = lse_base2;
  }
};
