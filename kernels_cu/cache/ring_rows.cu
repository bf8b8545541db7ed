// All that lies between DeepSeek-V4's first GEMMs and its attention, for one token, but for the queries' heads: its
// row is normalised, rotated and cached; its compressed query is normalised; and the rows that it sees are listed.
//
// A block takes one token: warp 0 the row, warp 1 the compressed query, and the other warps the lists.
//
// A step with more new tokens than a ring has room for attends to a scratch pool instead. That has, for each sequence,
// its `reach` latest cached rows and then its new ones. Further blocks copy the cached rows there, a warp each.
//
// Shared memory: the angles. Limits: none. Parameters: those of pool.cuh and row_norm_rope.cuh; T; Q_RANK; THREADS.
#include "cache/row_copy.cuh"
#include "cache/rings.cuh"
#include "common/row_norm_rope.cuh"

struct RingRowsArgs {
  Matrix rows, c;  // c is normalised in place
  Floats gamma_row, gamma_c;
  Integers positions;
  StepSequences sequences;
  Frequencies frequencies;
  Pool scratch;       // of no pages if the step attends to the ring
  int* window_slots;  // [tokens, reach + 1], padded with -1
  int* pooled_slots;  // [tokens, most_pooled]: all the compressed rows that a token sees; or null
  int* pooled_lens;   // [tokens]
  int tokens, reach, ratio, most_pooled, pooled_pages, pooled_page_rows;
  float eps;
};

constexpr int WARPS = THREADS / 32, LISTING_THREADS = THREADS - 64;

DEVICE i64 ring_slot(const Pool& ring, int state, u32 index) {
  return u32(state) < ring.pages ? i64(state) * ring.page_size + index % ring.page_size : -1;
}

DEVICE i64 scratch_slot(const RingRowsArgs& args, const StepSequence& sequence, int index) {
  return sequence.first_token + i64(args.reach) * (sequence.number + 1) + (index - sequence.cached);
}

DEVICE void copy_cached_row(const RingRowsArgs& args, const Pool& ring, i64 item) {
  const StepSequence sequence = args.sequences.at(int(item / args.reach));
  const int index = sequence.cached - 1 - int(item % args.reach);
  if (index < 0 || sequence.cached == sequence.length) return;
  const RowLocation from = ring.find(ring_slot(ring, sequence.source, index));
  const RowLocation to = args.scratch.find(scratch_slot(args, sequence, index));
  if (from.exists() && to.exists()) copy_row(parts_of(args.scratch, to), parts_of(ring, from));
}

DEVICE void write_row(const RingRowsArgs& args, const Pool& ring, int token) {
  __shared__ PairAngles angles;
  WarpRow<LATENT> row;
  row.load<T>(args.rows.at(token));
  args.gamma_row.prefetch<LATENT>();
  angles.fill(args.frequencies, args.positions.at(token));
  const StepSequence sequence = args.sequences.of(token);
  __syncwarp();
  if (!sequence.has(token)) return;
  row.normalise(args.gamma_row, args.eps);
  row.rotate(angles);
  const int index = sequence.index_of(token);
  const RowLocation kept = ring.find(ring_slot(ring, sequence.target, index));
  if (kept.exists() && sequence.length - index <= ring.page_size) row.write<T>(ring, kept);
  const RowLocation seen = args.scratch.find(scratch_slot(args, sequence, index));
  if (seen.exists()) row.write<T>(args.scratch, seen);
}

DEVICE void list_rows(const RingRowsArgs& args, const Pool& ring, int token, int thread) {
  const StepSequence sequence = args.sequences.of(token);
  const int seen = sequence.has(token) ? sequence.index_of(token) + 1 : 0, first = max(seen - 1 - args.reach, 0);
  for (int place = thread; place <= args.reach; place += LISTING_THREADS) {
    const int index = first + place;
    const i64 slot = args.scratch.pages ? scratch_slot(args, sequence, index) : ring_slot(ring, sequence.target, index);
    args.window_slots[i64(token) * (args.reach + 1) + place] = index < seen ? clamp(slot, -1, MAX_INT32) : -1;
  }
  if (!args.pooled_slots) return;
  const int count = min(seen / args.ratio, args.most_pooled);
  if (thread == 0) args.pooled_lens[token] = count;
  for (int row = thread; row < count; row += LISTING_THREADS)
    args.pooled_slots[i64(token) * args.most_pooled + row] = int(args.sequences.pooled_slot(
        sequence.number, (row + 1) * args.ratio - 1, args.ratio, args.pooled_pages, args.pooled_page_rows));
}

extern "C" __global__ void __launch_bounds__(THREADS)
ring_rows(const __grid_constant__ RingRowsArgs args, const __grid_constant__ Pool ring) {
  pdl_wait_only();
  if (threadIdx.x == THREADS - 1) pdl_fence_and_launch_dependents();  // compress.cu does not wait
  const int token = blockIdx.x, warp = warp_id();
  if (token >= args.tokens) {
    copy_cached_row(args, ring, i64(token - args.tokens) * WARPS + warp);
  } else if (warp == 0) {
    write_row(args, ring, token);
  } else if (warp == 1) {
    WarpRow<Q_RANK> c;
    c.load<T>(args.c.at(token));
    args.gamma_c.prefetch<Q_RANK>();
    c.normalise(args.gamma_c, args.eps);
    c.store<T>(args.c.at(token));
  } else {
    list_rows(args, ring, token, threadIdx.x - 64);
  }
}
