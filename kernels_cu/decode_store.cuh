// Writes a warp's accumulators to the output, or to the workspace where the sequence is split.
#pragma once
#include "decode_args.cuh"
#include "softmax.cuh"

// Sixteen columns of a row: a lane has the pair `low`, and the pair `high` eight columns on.
DEVICE void store_sixteen(char* to, bool wanted, const float (&low)[2], const float (&high)[2]) {
  const int lane = lane_id() % 4;
  if constexpr (OUT_ALIGN >= 8) {
    // Neighbouring lanes trade pairs, so that each stores four columns and a quad fills a sector.
    const bool odd = lane % 2;
    const u32 a = pack<T>(low[0], low[1]), b = pack<T>(high[0], high[1]);
    const u32 theirs = __shfl_xor_sync(ALL_LANES, odd ? a : b, 1);
    if (wanted) reinterpret_cast<uint2*>(to)[2 * odd + lane / 2] = {odd ? theirs : a, odd ? b : theirs};
  } else if (wanted) {
    store_floats<T, OUT_ALIGN>(to + 4 * lane, low);
    store_floats<T, OUT_ALIGN>(to + 4 * lane + 16, high);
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
    const float* v = values + 2 * half;
    if (segment.slot < 0) {
      char* to = args.row_of(args.out, args.first_row(segment) + row) + 2 * first_column;
#pragma unroll
      for (int i = 0; i < N; i += 8) store_sixteen(to + 4 * i, wanted && 2 * i < columns, {v[i], v[i + 1]}, {v[i + 4], v[i + 5]});
    } else {
      float4* to = &args.slots[segment.slot].four(row, first_column + 2 * (lane_id() % 4));
#pragma unroll
      for (int i = 0; i < N && 2 * i < columns; i += 8) {
        if (wanted) to[i] = {v[i], v[i + 1], v[i + 4], v[i + 5]};
        if (i % 16) __syncwarp();  // or ptxas gathers so many float4s ahead that it spills
      }
    }
  }
}
