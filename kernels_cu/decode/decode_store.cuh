// Writes a warp's results to the output, or to the workspace where the sequence is split.
#pragma once
#include "decode/decode_args.cuh"
#include "common/softmax.cuh"

// Ends the softmax of a warp's rows, from `first_row` of the segment, and gives the factors for their output. Of the
// warps that have the same rows, only one `stores`. With one of the HALVES, the warp has only eight rows.
template <int HALVES = 2>
DEVICE void finish_rows(const DecodeArgs& args, const Segment& segment, int first_row, const Softmax& softmax,
                        float (&factors)[2], bool stores = true) {
  stores &= lane_id() % 4 == 0;
#pragma unroll
  for (int half = 0; half < HALVES; ++half) {
    const int row = no_hoist(first_row + fragment_row(half));
    float lse;
    factors[half] = softmax.finish(half, lse);
    factors[half] *= args.finish_row(segment, row, lse, stores);
    if (!SPARSE || !args.max_logits) continue;
    const float largest = warp_reduce_max<4>(softmax.largest[half]);
    if (stores) args.report_max(segment, row, largest);
  }
}

// The warp holds rows from `first_row` of the segment, and `columns` columns from `first_column`.
template <int N>
DEVICE void store_output(const DecodeArgs& args, const Segment& segment, int first_row, int first_column, int columns,
                         const float (&values)[N]) {
  const u32 lane = no_hoist(threadIdx.x) % 32;
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    if (first_row + 8 * half >= segment.rows) break;
    const int row = first_row + lane / 4 + 8 * half;
    char* to = args.result_row(segment, row);
    if (is_same<PARTIAL_T, T> || segment.partial < 0) {
      store_row_half<T, OUT_ALIGN>(to + 2 * first_column, row < segment.rows ? columns : 0, values, half);
    } else if (row < segment.rows) {
#pragma unroll
      for (int i = 2 * half; i < N; i += 4)
        if (i / 4 * 8 < columns)
          reinterpret_cast<float2*>(to + 4 * first_column)[i / 4 * 4 + lane % 4] = {values[i], values[i + 1]};
    }
  }
}
