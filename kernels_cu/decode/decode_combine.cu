// The split-KV combine: merges the splits that a decode kernel wrote, weighting each by its log-sum-exp.
//
// The grid is the decode kernel's. The block with the index of the one that computed split i of n merges the i-th n-th
// of the output's elements over all n splits. So every block reads about as much as was written to its own slots,
// whether there are two splits or one per SM. A thread takes an item, 16 bytes of a row, from several splits at once;
// where there are more splits, up to 32 lanes divide them.
//
// Batch-invariant pieces (DecodeArgs::piece_of) are instead merged in order, by one thread per item.
//
// Shared memory: none. Limits: those of the decode kernel. Parameters: those of decode_args.cuh; THREADS.
#include "decode/decode_args.cuh"
#include "common/softmax.cuh"

constexpr int ITEM = 16 / sizeof(PARTIAL_T), ROW_ITEMS = LATENT / ITEM;

// The running merge of some splits, for one item.
struct State {
  float row_max = INITIAL_MAX, sum = 0.f, out[ITEM] = {};

  DEVICE void raise_max(float new_max) {
    const float rescale = fast_exp2(row_max - new_max);
    row_max = new_max;
    sum *= rescale;
#pragma unroll
    for (float& value : out) value *= rescale;
  }

  // Adds BATCH splits `index`, `index + step` and so on, all loaded before the first is used. Split i starts at
  // workspace row first_of(i).
  template <int BATCH, class First>
  DEVICE void add(const DecodeArgs& args, u32 row, u32 column, First first_of, int index, int step, int count) {
    float lse[BATCH], new_max = row_max;
    uint4 items[BATCH];
#pragma unroll
    for (int i = 0; i < BATCH; ++i) {
      const u32 partial = first_of(min(index + i * step, count - 1)) + row;  // a branch would serialise the loads
      lse[i] = args.partial_lse()[partial];
      items[i] = *reinterpret_cast<const uint4*>(args.partial_row(partial) + column * sizeof(PARTIAL_T));
    }
#pragma unroll
    for (float value : lse) new_max = fmaxf(new_max, value);
    raise_max(new_max);
#pragma unroll
    for (int i = 0; i < BATCH; ++i) {
      const float weight = index + i * step < count ? fast_exp2(lse[i] - row_max) : 0.f;
      PARTIAL_T values[ITEM];
      memcpy(values, &items[i], 16);
      sum += weight;
#pragma unroll
      for (int j = 0; j < ITEM; ++j) out[j] += weight * to_float(values[j]);
    }
  }

  // Merges the states of lanes that lie a multiple of `apart` from each other.
  DEVICE void merge_lanes(int apart) {
    float new_max = row_max;
    for (int step = apart; step < 32; step *= 2) new_max = fmaxf(new_max, __shfl_xor_sync(FULL_MASK, new_max, step));
    raise_max(new_max);
    for (int step = apart; step < 32; step *= 2) {
      sum += __shfl_xor_sync(FULL_MASK, sum, step);
#pragma unroll
      for (float& value : out) value += __shfl_xor_sync(FULL_MASK, value, step);
    }
  }

  DEVICE void store(const DecodeArgs& args, u32 row, u32 column) {
    const float factor = normaliser(sum) * args.finish_row(row, row_max + __log2f(sum), column == 0);
#pragma unroll
    for (float& value : out) value *= factor;
    store_floats<T, OUT_ALIGN>(args.row_of(args.out, row) + column * sizeof(T), out);
  }
};

// A thread takes ITEMS items at once, to keep as many loads in flight with two splits as with many.
template <int BATCH, int ITEMS> DEVICE void combine(const DecodeArgs& args, const Split& split) {
  const int first_slot = 2 * (blockIdx.x - split.index * split.block_step);
  const auto first_of = [&](int index) { return (first_slot + (index ? 2 * index * split.block_step : 1)) * ROWS; };
  const int total = split.rows * ROW_ITEMS, each = ceil_div<u32>(total, 2 * split.count) * 2;  // whole sectors
  const int begin = split.index * each, end = min(begin + each, total);
  int ways_log = 0;
  while (ITEMS == 1 && ways_log < 5 && BATCH << ways_log < split.count) ++ways_log;
  const int width = 32 >> ways_log, way = lane_id() >> (5 - ways_log), stride = THREADS / 32 * width;

  for (int start = begin + warp_id() * width; start < end; start += ITEMS * stride) {
    State states[ITEMS];
    int index = way;
    do {
#pragma unroll
      for (int i = 0; i < ITEMS; ++i) {
        const u32 item = min(start + i * stride + (lane_id() & (width - 1)), end - 1);
        states[i].template add<BATCH>(args, item / ROW_ITEMS, item % ROW_ITEMS * ITEM, first_of, index, 1 << ways_log,
                                      split.count);
      }
    } while (ITEMS == 1 && (index += BATCH << ways_log) < split.count);
#pragma unroll
    for (int i = 0; i < ITEMS; ++i) {
      if (ITEMS == 1) states[i].merge_lanes(width);
      const u32 item = start + i * stride + lane_id();
      if (way == 0 && item < end) states[i].store(args, split.first_row + item / ROW_ITEMS, item % ROW_ITEMS * ITEM);
    }
  }
}

DEVICE void combine_pieces(const DecodeArgs& args) {
  constexpr int BATCH = 4;
  const u32 rows = args.tokens * args.heads;
  for (u64 item = blockIdx.x * THREADS + threadIdx.x; item < u64(rows) * ROW_ITEMS; item += gridDim.x * THREADS) {
    const u32 row = item / ROW_ITEMS, column = item % ROW_ITEMS * ITEM, token = row / args.heads;
    const int sequence =
        args.cu_q_lens.data ? args.cu_q_lens.sequence_of(token, args.batch) : token / args.queries_each;
    const int length = sequence < args.batch ? args.length_of(sequence) : 0;
    const int count = ceil_div<u32>(length, args.piece_of(length));
    if (count < 2) continue;
    State state;
    for (int index = 0; index < count; index += BATCH)
      state.add<BATCH>(args, row, column, [&](int piece) { return piece * rows; }, index, 1, count);
    state.store(args, row, column);
  }
}

extern "C" __global__ void __maxnreg__(THREADS == 256 ? 48 : 64)
    decode_combine(const __grid_constant__ DecodeArgs args) {
  pdl_launch_dependents();
  pdl_wait();
  if (args.least_piece) return combine_pieces(args);
  const Split continued = args.splits()[2 * blockIdx.x], started = args.splits()[2 * blockIdx.x + 1];
#pragma unroll 1
  for (int slot = 0; slot < 2; ++slot) {
    const Split split = slot ? started : continued;
    if (split.count > 2) combine<5, 1>(args, split);
    else if (split.count > 0) combine<2, 2>(args, split);
  }
}
