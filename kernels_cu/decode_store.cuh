// Writes a warp's accumulators to the output, or to the workspace where the sequence is split.
#pragma once
#include "decode_args.cuh"
#include "softmax.cuh"

// One row half of `values` to a row of Elements. Neighbouring lanes first trade
// pairs of columns, so that each stores four and a quad fills whole sectors.
template <class Element, int ALIGN, int N>
DEVICE void store_row_half(char* row, bool wanted, int columns, const float (&values)[N], int half) {
  const bool odd = lane_id() % 2;
  row += (odd * 8 + lane_id() % 4 / 2 * 4) * sizeof(Element);
#pragma unroll
  for (int step = 0; step < N / 8; ++step) {
    const float* pair = &values[8 * step + 2 * half];  // and the pair eight columns on, at pair[4]
    const float mine[4] = {pair[0], pair[1], pair[4], pair[5]};
    char* to = row + 16 * step * sizeof(Element);
    if constexpr (sizeof(Element) == 2 && ALIGN >= 8) {
      const u32 low = pack<Element>(mine[0], mine[1]), high = pack<Element>(mine[2], mine[3]);
      const u32 theirs = __shfl_xor_sync(ALL_LANES, odd ? low : high, 1);
      if (wanted && 16 * step < columns) *reinterpret_cast<uint2*>(to) = {odd ? theirs : low, odd ? high : theirs};
    } else {
      const float a = __shfl_xor_sync(ALL_LANES, odd ? mine[0] : mine[2], 1);
      const float b = __shfl_xor_sync(ALL_LANES, odd ? mine[1] : mine[3], 1);
      const float four[4] = {odd ? a : mine[0], odd ? b : mine[1], odd ? mine[2] : a, odd ? mine[3] : b};
      if (wanted && 16 * step < columns) store_floats<Element, ALIGN>(to, four);
    }
  }
}

// The warp holds rows from `first_row` of the segment, and `columns` columns from `first_column`.
template <int N>
DEVICE void store_output(const DecodeArgs& args, const Segment& segment, int first_row, int first_column, int columns,
                         const float (&values)[N]) {
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    if (first_row + 8 * half >= segment.rows) break;
    const int row = first_row + fragment_row(half);
    const bool wanted = row < segment.rows;
    if (segment.slot < 0) {
      char* to = args.row_of(args.out, args.first_row(segment) + row) + first_column * sizeof(T);
      store_row_half<T, OUT_ALIGN>(to, wanted, columns, values, half);
    } else {
      char* to = reinterpret_cast<char*>(&args.slots[segment.slot].out[row][first_column]);
      store_row_half<float, 16>(to, wanted, columns, values, half);
    }
  }
}
