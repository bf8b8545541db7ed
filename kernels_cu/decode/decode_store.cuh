// Writes a warp's accumulators to the output, or to the workspace where the sequence is split.
#pragma once
#include "decode/decode_args.cuh"
#include "common/softmax.cuh"

// The warp holds rows from `first_row` of the segment, and `columns` columns from `first_column`.
template <int N>
DEVICE void store_output(const DecodeArgs& args, const Segment& segment, int first_row, int first_column, int columns,
                         const float (&values)[N]) {
  const u32 lane = no_hoist(threadIdx.x) % 32;
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    if (first_row + 8 * half >= segment.rows) break;
    const int row = first_row + lane / 4 + 8 * half;
    store_row_half<T, OUT_ALIGN>(args.result_row(segment, row) + 2 * first_column, row < segment.rows ? columns : 0,
                                 values, half);
  }
}
