// Writes a warp's accumulators to the output, or to the workspace where the sequence is split.
#pragma once
#include "decode_args.cuh"
#include "softmax.cuh"

// The warp holds rows from `first_row` of the segment, and `columns` columns from `first_column`.
template <int N>
DEVICE void store_output(const DecodeArgs& args, const Segment& segment, int first_row, int first_column, int columns,
                         const float (&values)[N]) {
  const u32 lane = recomputed(threadIdx.x) % 32;
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    if (first_row + 8 * half >= segment.rows) break;
    const int row = first_row + lane / 4 + 8 * half;
    const bool wanted = row < segment.rows;
    if (segment.slot < 0) {
      char* to = args.row_of(args.out, args.first_row(segment) + row) + 2 * first_column;
      store_row_half<T, OUT_ALIGN>(to, wanted ? columns : 0, values, half);
    } else {
      const float* v = values + 2 * half;
      float4* to = &args.slots[segment.slot].four(row, first_column + 2 * (lane % 4));
#pragma unroll
      for (int i = 0; i < N && 2 * i < columns; i += 8) {
        if (wanted) to[i] = {v[i], v[i + 1], v[i + 4], v[i + 5]};
        if (i % 16) __syncwarp();  // or ptxas gathers so many float4s ahead that it spills
      }
    }
  }
}
