// What the decode kernels share: their arguments, the segments into which the work is cut, and the split-KV workspace.
//
//   row      one head of one query; a sequence's rows are numbered query * heads + head
//   segment  a block's unit of work: up to ROWS rows of one sequence, against a range of its key tiles
//   split    a segment that covers only some of its sequence's tiles. Its partial output and lse go to the
//            workspace, and decode_combine merges them.
//   piece    a split whose bounds depend only on its sequence's length, for batch-invariant results
//
// Parameters: those of pool.cuh; T (type of queries and output); OUT_ALIGN (the output's alignment); ROWS (rows that a
// block attends at once); MOST_PIECES (per sequence); and SPARSE, with which each query is a sequence of its own, whose
// `longest` keys are the cache slots in its row of the table.
#pragma once
#include "cache/pool.cuh"

// Up to ROWS rows of one sequence, against a run of its key tiles.
struct Segment {
  int sequence, first_token, queries, length;
  int first_row, rows;
  int begin, end;    // tiles; there is always at least one
  int partial;       // its first row in the workspace, or -1 where the result is final
  int masked_tiles;  // tiles after `end` that were assigned to this block, but are masked for all its rows
};

// Describes one workspace slot of ROWS partial rows: it holds split `index` of `count`, or nothing if `count` is 0.
// Block b owns two slots: 2b for a split that continues another block's work, and 2b + 1 for a first split.
struct alignas(32) Split {
  int first_row, rows;  // counted over all tokens
  int index, count;
  int block_step;  // from the block that computed one split to the block that computed the next
};

struct DecodeArgs {
  Tensor q_latent, q_rope, out;
  float* lse;
  char* workspace;  // `partials` rows like those of `out`; their lse, in base 2; a Split for each slot
  BlockTable table;
  Integers seq_lens, cu_q_lens, tree_mask;  // without seq_lens, every length is `longest`
  int batch, tokens, heads, causal;
  int queries_each;  // queries per sequence, where there is no cu_q_lens
  int longest;       // the tokens that a row of the table can hold
  int skipped;       // tokens that seq_lens counts, and that lie before the table's first column
  int least_piece;   // the shortest piece, in tokens; 0 unless the call is batch-invariant
  int partials;
  float scale;

  // A row, counted over all tokens, of an array [tokens, heads, width].
  DEVICE char* row_of(const Tensor& tensor, u32 row) const { return tensor.at(row / u32(heads), row % u32(heads)); }
  DEVICE int first_row(const Segment& segment) const { return segment.first_token * heads + segment.first_row; }

  DEVICE char* partial_row(i64 index) const { return workspace + index * (LATENT * sizeof(T)); }
  DEVICE float* partial_lse() const { return reinterpret_cast<float*>(partial_row(partials)); }
  DEVICE Split* splits() const { return reinterpret_cast<Split*>(partial_lse() + partials); }
  DEVICE char* result_row(const Segment& segment, int row) const {
    return segment.partial < 0 ? row_of(out, first_row(segment) + row) : partial_row(segment.partial + row);
  }

  template <LoadKind KIND = PLAIN> DEVICE int length_of(int sequence) const {
    return SPARSE || !seq_lens.data ? longest
                                    : clamp(seq_lens.at<KIND>(sequence), skipped, skipped + longest) - skipped;
  }

  // The tokens in each piece of a sequence, a multiple of every tile size. Piece i of row r has the partial row i *
  // tokens * heads + r.
  DEVICE int piece_of(int length) const { return max(least_piece, ceil_div<u32>(length, 64 * MOST_PIECES) * 64); }

  DEVICE RowLocation find(const Pool& pool, const Segment& segment, int key) const {
    if (key >= segment.length) return NO_ROW;
    return SPARSE ? pool.find<u32>(table.at(segment.sequence, key)) : table.find(pool, segment.sequence, key);
  }

  // SPARSE only, called by a whole warp: bit i says whether key first_key + i exists.
  DEVICE u32 present_keys(const Pool& pool, const Segment& segment, int first_key) const {
    return __ballot_sync(FULL_MASK, find(pool, segment, first_key + lane_id()).exists());
  }

  // The first key that may need a mask: every row of the segment sees all keys below it.
  DEVICE int first_masked_key(const Segment& segment) const {
    if (tree_mask.data) return segment.length - segment.queries;
    return causal ? min(segment.length, segment.length - segment.queries + 1 + segment.first_row / heads)
                  : segment.length;
  }

  // Bit i says whether the segment's row `row` sees key first_key + i.
  DEVICE u64 visible_keys(const Segment& segment, int row, int first_key) const {
    const auto bits_below = [](int count) { return count <= 0 ? 0ull : count >= 64 ? ~0ull : (1ull << count) - 1; };
    if (row >= segment.rows) return 0;
    const int query = (segment.first_row + row) / heads;
    const int keys = segment.length - first_key, cached = keys - segment.queries;
    if (!tree_mask.data) return bits_below(causal ? cached + query + 1 : keys);
    const u64 bits = tree_mask.at(segment.first_token + query);
    const u64 new_bits = cached >= 64 || cached <= -64 ? 0 : cached >= 0 ? bits << cached : bits >> -cached;
    return (bits_below(cached) | new_bits) & bits_below(keys);
  }

  DEVICE void store_lse(const Segment& segment, int row, float lse_base2) const {
    if (row >= segment.rows) return;
    if (segment.partial < 0) lse[first_row(segment) + row] = lse_base2 * LN_2;
    else partial_lse()[segment.partial + row] = lse_base2;
  }
};
