// The prolog's down-projection GEMM on Hopper: x by w_dq and by w_dkv, as raw accumulators that prolog.cu finishes.
//
// The work is divided as in gemm_sm90.cuh. With few tokens there are too few tiles to keep device memory busy, so each
// tile's k-steps are split among blocks (split-K), and the next kernel sums the splits.
//
// Shared memory: STAGES * (TOKENS + COLUMNS) * 128 bytes, and barriers. Limits: rows are a multiple of 16 bytes.
// Parameters: those of gemm_sm90.cuh; THREADS; SHARED_BYTES.
#include "gemm/gemm_sm90.cuh"

constexpr int PREFETCH_STEPS = 8;         // k-steps of weights brought into L2 while the previous kernel still runs
constexpr int PDL_WARP = TOKEN_WARP + 1;  // an idle warp, so that its fence holds up no other

struct DownArgs {
  Tensor sums;  // [splits, tokens, column tiles * COLUMNS]
  Tiling tiling;
  int first_tiles;  // column tiles that belong to the first weight matrix; the rest belong to the second
};

struct DownMaps {
  TensorMap tokens, weights[2];
};

DEVICE void load_weights(PipelineCursor cursor, const DownArgs& args, const DownMaps& maps) {
  bool first = true;
  args.tiling.for_each([&](const Work& work) {
    const bool second = work.column_tile >= args.first_tiles;
    const int row = (work.column_tile - (second ? args.first_tiles : 0)) * COLUMNS;
    if (first) {  // L2 stays coherent, so this may run ahead of a kernel that is still writing the weights
      if (lane_id() < min(PREFETCH_STEPS, work.end - work.begin))
        tma_prefetch(maps.weights[second], {64 * (work.begin + lane_id()), row, 0, 0, 0});
      __syncwarp();
      pdl_wait_only();
    }
    first = false;
    cursor.load_weights(maps.weights[second], row, work, l2_cache_policy(args.tiling.streams_weights()));
  });
  cursor.producer_tail();
}

DEVICE void store_sums(const Accumulator& sums, const DownArgs& args, const Work& work, int warp) {
  const int lane = lane_id() % 4;
  const bool odd = lane % 2;
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const int token = work.first_token + 16 * warp + fragment_row(half);
    char* row = args.sums.at(work.split, token) + work.column_tile * COLUMNS * 4;
#pragma unroll
    for (int column = 0; column < COLUMNS; column += 16) {
      // Adjacent lanes swap pairs, so that each stores four columns.
      const auto* v = &sums[column / 2 + 2 * half];
      const auto a = __shfl_xor_sync(FULL_MASK, odd ? v[0] : v[4], 1),
                 b = __shfl_xor_sync(FULL_MASK, odd ? v[1] : v[5], 1);
      using Four = conditional_t<is_same<IN_T, int8>, int4, float4>;
      const Four four = odd ? Four{a, b, v[4], v[5]} : Four{v[0], v[1], a, b};
      if (token < args.tiling.tokens) reinterpret_cast<Four*>(row + 4 * column)[2 * odd + lane / 2] = four;
    }
  }
}

CLUSTERED_KERNEL prolog_down_sm90(const __grid_constant__ DownArgs args, const __grid_constant__ DownMaps maps) {
  extern __shared__ __align__(ATOM_BYTES) u8 memory[];
  static_assert(sizeof(Pipeline) == SHARED_BYTES);
  PipelineCursor cursor = {*reinterpret_cast<Pipeline*>(memory)};
  const int warp = warp_id();
  if (threadIdx.x == 32) maps.tokens.prefetch(), maps.weights[0].prefetch(), maps.weights[1].prefetch();
  cursor.pipeline.start();

  if (warp == WEIGHT_WARP) return load_weights(cursor, args, maps);
  pdl_wait_only();
  if (warp == TOKEN_WARP) {
    args.tiling.for_each([&](const Work& work) { cursor.load_tokens(maps.tokens, args.tiling, work); });
  } else if (warp == PDL_WARP) {
    pdl_fence_and_launch_dependents();  // prolog_rows reads all but the sums before its wait
  } else if (warp < CONSUMER_WARPS) {
    args.tiling.for_each([&](const Work& work) {
      Accumulator sums;
      cursor.multiply(sums, work, warp);
      if (work.first_token + 16 * warp < args.tiling.tokens) store_sums(sums, args, work, warp);
    });
  }
}
