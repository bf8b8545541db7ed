// What the decode kernels share: their arguments, the segments into which the work is cut, and the split-KV workspace.
//
//   row      one head of one query; a sequence's rows are numbered query * heads + head
//   segment  a block's unit of work: up to ROWS rows of one sequence, against a range of its key tiles
//   split    a segment that covers only some of its sequence's tiles. Its partial output and lse go to the
//            workspace, and decode_combine merges them.
//   piece    a split whose bounds depend only on its sequence's length, for batch-invariant results
//
// Parameters: those of pool.cuh; T (type of queries and output); OUT_ALIGN (the output's alignment); PARTIAL_T (type of
// partial outputs: T or float32); ROWS (rows that a block attends at once); and
//   SPARSE       each query is a sequence of its own, whose keys are the cache slots in its list
//   EXTRA_CACHE  those keys are followed by the query's slots in a second cache
#pragma once
#include "cache/pool.cuh"
#include "sparse/slot_list.cuh"

// Up to ROWS rows of one sequence, against a run of its key tiles.
struct Segment {
  int sequence, first_token, queries, length;
  int first_row, rows;
  int begin, end;    // tiles; there is always at least one
  int partial;       // its first row in the workspace, or -1 where the result is final
  int masked_tiles;  // tiles after `end` that were assigned to this block, but are masked for all its rows
#if EXTRA_CACHE
  int first_length;  // the keys in the first cache
#endif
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
  char* workspace;  // `partials` rows of PARTIAL_T; their lse, in base 2; a Split for each slot
  BlockTable table;
  Integers seq_lens, cu_q_lens, tree_mask;  // without seq_lens, every length is `longest`
  int batch, tokens, heads, causal;
  int queries_each;  // queries per sequence, where there is no cu_q_lens
  int longest;       // the tokens that a row of the table can hold
  int skipped;       // tokens that seq_lens counts, and that lie before the table's first column
  int least_piece;   // in tokens, for piece_of; 0 unless the call is batch-invariant
  int pieces_log2;   // a sequence has at most 2^pieces_log2 of them
  int partials;
  float scale;
  int flash_mla_lse;  // whether lse leaves the sinks out, and is +inf for a row that sees no key
  // The rest is for SPARSE, which has no use for `table` and the three arrays after it.
  SlotList lists[2];
  Pool extra_pool;
  const SelectionLengths* lengths;  // from selection_lengths.cu, unless there are `fixed_splits`
  int fixed_splits;                 // see decode_plan.cuh
  const float* sinks;               // optional
  float query_eps;                  // see queries_sm90.cuh
  float* max_logits;                // optional; like lse, and -inf at first

  // A row, counted over all tokens, of an array [tokens, heads, width].
  DEVICE char* row_of(const Tensor& tensor, u32 row) const { return tensor.at(row / u32(heads), row % u32(heads)); }
  DEVICE int first_row(const Segment& segment) const { return segment.first_token * heads + segment.first_row; }

  DEVICE char* partial_row(i64 index) const { return workspace + index * (LATENT * sizeof(PARTIAL_T)); }
  DEVICE float* partial_lse() const { return reinterpret_cast<float*>(partial_row(partials)); }
  DEVICE Split* splits() const { return reinterpret_cast<Split*>(partial_lse() + partials); }
  DEVICE char* result_row(const Segment& segment, int row) const {
    return segment.partial < 0 ? row_of(out, first_row(segment) + row) : partial_row(segment.partial + row);
  }
  // Stores adjacent columns of such a row.
  template <int N> DEVICE void store_result(const Segment& segment, char* row, int column, const float (&v)[N]) const {
    if (is_same<PARTIAL_T, T> || segment.partial < 0) store_floats<T, OUT_ALIGN>(row + column * sizeof(T), v);
    else store_floats<PARTIAL_T, 16>(row + column * sizeof(PARTIAL_T), v);
  }

  template <LoadKind KIND = PLAIN> DEVICE int length_of(int sequence) const {
    if (SPARSE) return lengths[sequence].all;
    return seq_lens.data ? clamp(seq_lens.at<KIND>(sequence), skipped, skipped + longest) - skipped : longest;
  }

  // The tokens in each piece of a sequence, a multiple of every tile size. Piece i of row r has the partial row
  // i * tokens * heads + r. A short dense sequence has pieces of half the size, or a few would take long.
  DEVICE int piece_of(int length) const {
    const bool is_short = !SPARSE && length <= 2 * least_piece;
    return max(no_hoist(least_piece) >> is_short, (((length - 1) >> (6 + pieces_log2)) + 1) * 64);
  }

  DEVICE RowLocation find(const Pool& pool, const Segment& segment, int key) const {
    if (SPARSE) return locate(pool, segment, key, fetch(pool, segment, key));
    return key < segment.length ? table.find(pool, segment.sequence, key) : NO_ROW;
  }

  // The cache that holds a key, and so all keys of its tile.
  DEVICE const Pool& pool_at(const Pool& pool, const Segment& segment, int key) const {
    return extra_column(segment, key) < 0 ? pool : extra_pool;
  }

  // `find` in two steps, between which other work can be done.
  DEVICE TableEntry fetch(const Pool& pool, const Segment& segment, int key) const {
    const int column = extra_column(segment, key);
    const Table& from = SPARSE ? lists[column >= 0].slots : table;
    bool exists = key < segment.length;
#if EXTRA_CACHE
    exists &= column >= 0 || key < segment.first_length;
#endif
    return from.fetch(segment.sequence, column >= 0 ? column : SPARSE ? key : u32(key) / pool.page_size, exists);
  }
  DEVICE RowLocation locate(const Pool& pool, const Segment& segment, int key, TableEntry entry) const {
    if (!SPARSE) return pool.find(entry, key);
    const bool wide = lists[extra_column(segment, key) >= 0].slots.entries.item_bytes == 8;
    return pool_at(pool, segment, key).find<u32>(wide ? i64(u64(entry.high) << 32 | entry.low) : int(entry.low));
  }

  // A key's column in the second list, which is negative for a key of the first cache.
  DEVICE int extra_column(const Segment& segment, int key) const {
#if EXTRA_CACHE
    return key - (segment.first_length + 63 & ~63);
#else
    return -1;
#endif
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

  // Takes the final log-sum-exp of a row's keys, in base 2, and stores the row's lse if `stores`. Returns the factor
  // for its normalised output: the keys' share of the softmax, beside the sink.
  DEVICE float finish_row(u32 row, float of_keys, bool stores) const {
    float share = 1.f, total = of_keys;
    if (SPARSE && sinks) {
      const float sink = sinks[row % u32(heads)] * LOG2_E;
      const float ratio = sink == of_keys ? 1.f : fast_exp2(-fabsf(sink - of_keys));  // both may be infinite
      share = __fdividef(of_keys < sink ? ratio : 1.f, 1.f + ratio);
      total = fmaxf(sink, of_keys) + __log2f(1.f + ratio);
    }
    if (flash_mla_lse) total = of_keys == minus_infinity() ? -of_keys : of_keys;
    if (stores) lse[row] = total * LN_2;
    return share;
  }

  // The same for a row of a segment, which may be a split.
  DEVICE float finish_row(const Segment& segment, int row, float of_keys, bool stores) const {
    if (row >= segment.rows) return 1.f;
    if (segment.partial < 0) return finish_row(first_row(segment) + row, of_keys, stores);
    if (stores) partial_lse()[segment.partial + row] = of_keys;
    return 1.f;
  }

  // `largest` is a segment's largest scaled score, in base 2. Floats order as their bits do, or in reverse if negative.
  DEVICE void report_max(const Segment& segment, int row, float largest) const {
    if (!SPARSE || !max_logits || row >= segment.rows) return;
    float* to = max_logits + first_row(segment) + row;
    const int bits = __float_as_int(largest * LN_2);
    if (bits < 0) atomicMin(reinterpret_cast<u32*>(to), bits);
    else atomicMax(reinterpret_cast<int*>(to), bits);
  }
};
