// Merges the parts of the sequences that a decode kernel split, weighting each by its log-sum-exp.
//
// The grid is the decode kernel's. The block that matches the maker of part i of n merges the i-th
// n-th of the output's elements over all n parts, so every block reads about as much as was written to
// its own slots, whether there are two parts or one for each multiprocessor. A thread takes four
// columns of up to BATCH parts at once; where there are more, up to 16 lanes share the parts out.
//
// No shared memory.
#include "decode_args.cuh"
#include "softmax.cuh"

// Items are the float4s of Slot::out, in order.
constexpr int PAIR_ITEMS = 2 * LATENT / 4;  // in a pair of rows
DEVICE int item_row(u32 item) { return item / PAIR_ITEMS * 2 + item / 4 % 2; }
DEVICE int item_column(u32 item) { return item % PAIR_ITEMS / 8 * 16 + item % 4 * 2; }

// The merge of some parts, for four columns of one row.
struct State {
  float top = NO_SCORE, sum = 0.f, out[4] = {};

  DEVICE void raise_top(float peak) {
    const float rescale = fast_exp2(top - peak);
    top = peak;
    sum *= rescale;
#pragma unroll
    for (float& value : out) value *= rescale;
  }

  // Parts `index`, `index + step` and so on, all loaded before the first is used.
  template <int BATCH> DEVICE void add(const Slot* first, const Part& part, u32 item, int index, int step) {
    float lse[BATCH], values[BATCH][4] = {}, peak = top;
#pragma unroll
    for (int i = 0; i < BATCH; ++i, index += step) {
      lse[i] = minus_infinity();
      if (index >= part.count) continue;
      const Slot& slot = first[index ? 2 * index * part.block_step : 1];
      lse[i] = slot.lse[item_row(item)];
      load_floats<float, 16>(values[i], reinterpret_cast<const char*>(slot.out) + 16 * item);
    }
#pragma unroll
    for (float value : lse) peak = fmaxf(peak, value);
    raise_top(peak);
#pragma unroll
    for (int i = 0; i < BATCH; ++i) {
      const float weight = fast_exp2(lse[i] - top);
      sum += weight;
#pragma unroll
      for (int j = 0; j < 4; ++j) out[j] += weight * values[i][j];
    }
  }

  // Merges the states of lanes that lie a multiple of `apart` from each other.
  DEVICE void merge_lanes(int apart) {
    float peak = top;
    for (int step = apart; step < 32; step *= 2) peak = fmaxf(peak, __shfl_xor_sync(ALL_LANES, peak, step));
    raise_top(peak);
    for (int step = apart; step < 32; step *= 2) {
      sum += __shfl_xor_sync(ALL_LANES, sum, step);
#pragma unroll
      for (float& value : out) value += __shfl_xor_sync(ALL_LANES, value, step);
    }
  }
};

// ITEMS runs of four columns at once, to keep as many loads in flight with few parts as with many.
template <int BATCH, int ITEMS> DEVICE void combine(const DecodeArgs& args, const Part& part) {
  const Slot* first = args.slots + 2 * (blockIdx.x - part.index * part.block_step);
  const int total = ceil_div(part.rows, 2) * PAIR_ITEMS,
            each = ceil_div<u32>(total, 2 * part.count) * 2;  // whole sectors
  const int begin = part.index * each, end = min(begin + each, total);
  int ways_log = 0;
  while (ways_log < 4 && BATCH << ways_log < part.count) ++ways_log;
  const int width = 32 >> ways_log, way = lane_id() >> (5 - ways_log), stride = THREADS / 32 * width;

  for (int start = begin + warp_id() * width; start < end; start += ITEMS * stride) {
    State states[ITEMS];
    for (int index = way; index < part.count; index += BATCH << ways_log) {
#pragma unroll
      for (int i = 0; i < ITEMS; ++i) {
        const u32 item = min(start + i * stride + (lane_id() & (width - 1)), end - 1);
        states[i].template add<BATCH>(first, part, item, index, 1 << ways_log);
      }
    }
#pragma unroll
    for (int i = 0; i < ITEMS; ++i) {
      State& state = states[i];
      if (ITEMS == 1) state.merge_lanes(width);
      const u32 item = start + i * stride + lane_id(), row = part.first_row + item_row(item),
                column = item_column(item);
      if (way > 0 || item >= end || item_row(item) >= part.rows) continue;
#pragma unroll
      for (float& value : state.out) value *= normaliser(state.sum);
      char* to = args.row_of(args.out, row) + column * sizeof(T);
      store_floats<T, OUT_ALIGN>(to, {state.out[0], state.out[1]});
      store_floats<T, OUT_ALIGN>(to + 8 * sizeof(T), {state.out[2], state.out[3]});
      if (column == 0) args.lse[row] = (state.top + __log2f(state.sum)) * LN_2;
    }
  }
}

extern "C" __global__ void __launch_bounds__(THREADS, 1) decode_combine(const __grid_constant__ DecodeArgs args) {
  await_earlier_kernels();
  const Part continued = args.slots[2 * blockIdx.x].part, started = args.slots[2 * blockIdx.x + 1].part;
#pragma unroll 1
  for (int slot = 0; slot < 2; ++slot) {
    const Part part = slot ? started : continued;
    if (part.count > 4) combine<9, 1>(args, part);
    else if (part.count > 0) combine<4, 2>(args, part);
  }
}
