// What the decode kernels share: their arguments, the segments into which the work is cut, and the
// workspace in which the parts of a split sequence wait for decode_combine.
//
// A "row" is one head of one query; a sequence's rows are numbered query * heads + head.
// Parameters: T (type of queries and output), OUT_ALIGN, ROWS (rows that a block attends at once), and SPARSE:
// each query is then a sequence of its own, whose `longest` keys are the slots in its row of the table.
#pragma once
#include "pool.cuh"

// Up to ROWS rows of one sequence, against a run of its key tiles.
struct Segment {
  int sequence, first_token, queries, length;
  int first_row, rows;
  int begin, end;  // tiles; there is always at least one
  int slot;        // of the workspace, or -1 where the result is final
};

// Says what a slot of the workspace holds: part `index` of `count`, or nothing if `count` is 0.
// Block b owns two slots: 2b for a part that continues another block's work, 2b + 1 for a first part.
struct alignas(16) Part {
  int first_row, rows;  // counted over all tokens
  int index, count;
  int block_step;       // from the block that made one part to the block that made the next
};

struct Slot {
  Part part;
  float lse[ROWS];  // in base 2
  // In the order in which tensor-core fragments fill whole cache lines without a shuffle: a float4
  // holds columns 2i, 2i + 1, 2i + 8 and 2i + 9 of a run of 16, and two rows share a line.
  alignas(128) float4 out[ROWS / 2][LATENT / 16][2][4];

  DEVICE float4& four(int row, int column) { return out[row / 2][column / 16][row % 2][column % 8 / 2]; }
  DEVICE float2& pair(int row, int column) { return reinterpret_cast<float2*>(&four(row, column))[column % 16 / 8]; }
};
static_assert(sizeof(Slot) == SLOT_BYTES, "the launcher sizes the workspace");

struct DecodeArgs {
  Tensor q_latent, q_rope, out;
  float* lse;
  Slot* slots;
  BlockTable table;
  Integers seq_lens, cu_q_lens, tree_mask;
  int batch, tokens, heads, causal;
  int queries_each;  // where there is no cu_q_lens
  int longest;       // the tokens that a row of the table can hold
  float scale;

  // A row, counted over all tokens, of an array [tokens, heads, width].
  DEVICE char* row_of(const Tensor& tensor, u32 row) const { return tensor.at(row / u32(heads), row % u32(heads)); }
  DEVICE int first_row(const Segment& segment) const { return segment.first_token * heads + segment.first_row; }

  DEVICE Place find(const Pool& pool, const Segment& segment, int key) const {
    if (key >= segment.length) return NOWHERE;
    if (!SPARSE) return table.find(pool, segment.sequence, key);
    const i64 slot = table.at(segment.sequence, key);  // the launcher sees that a pool has under 2^32
    const u32 page = u32(slot) / u32(pool.page_size);
    return {u64(slot) >> 32 || page >= pool.pages ? -1 : int(page), int(u32(slot) - page * pool.page_size)};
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
    if (segment.slot < 0) lse[first_row(segment) + row] = lse_base2 * LN_2;
    else slots[segment.slot].lse[row] = lse_base2;
  }
};
