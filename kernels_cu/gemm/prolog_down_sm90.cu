// The prolog's first product on Hopper: x by w_dq and by w_dkv, as raw sums that prolog.cu turns into rows.
//
// The work is divided as in gemm_sm90.cuh. With few tokens there are too few tiles to keep device memory
// busy, so the steps of each are split among blocks, and the next kernel adds the parts.
//
// Shared memory: STAGES * (TOKENS + COLUMNS) * 128 bytes. Limits: rows of a multiple of 16 bytes.
#include "gemm/gemm_sm90.cuh"

constexpr int EARLY_STEPS = 8;  // whose weights come into L2 while the kernel before still runs
constexpr int RELEASER = TOKEN_LOADER + 1;  // an idle warp, so that its fence holds up no other

struct DownArgs {
  Tensor sums;  // [splits, tokens, column tiles * COLUMNS]
  Tiling tiling;
  int first_tiles;  // of columns that are the first matrix's; the others are the second's
};

struct DownMaps {
  TensorMap tokens, weights[2];
};

DEVICE void load_weights(Position position, const DownArgs& args, const DownMaps& maps) {
  bool first = true;
  args.tiling.for_each([&](const Work& work) {
    const bool second = work.column_tile >= args.first_tiles;
    const int row = (work.column_tile - (second ? args.first_tiles : 0)) * COLUMNS;
    if (first) {  // L2 stays coherent, so this may run ahead of a kernel that is still writing the weights
      if (lane_id() < min(EARLY_STEPS, work.end - work.begin))
        prefetch_box(maps.weights[second], {64 * (work.begin + lane_id()), row, 0, 0, 0});
      __syncwarp();
      pdl_wait();
    }
    first = false;
    position.load_weights(maps.weights[second], row, work, eviction_policy(args.tiling.streams_weights()));
  });
  position.outlive_partner();
}

DEVICE void store_sums(const Sums& sums, const DownArgs& args, const Work& work, int warp) {
  const int lane = lane_id() % 4;
  const bool odd = lane % 2;
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const int token = work.first_token + 16 * warp + fragment_row(half);
    char* row = args.sums.at(work.split, token) + work.column_tile * COLUMNS * 4;
#pragma unroll
    for (int column = 0; column < COLUMNS; column += 16) {
      // Neighbouring lanes trade pairs, so that each stores four columns.
      const auto* v = &sums[column / 2 + 2 * half];
      const auto a = __shfl_xor_sync(ALL_LANES, odd ? v[0] : v[4], 1),
                 b = __shfl_xor_sync(ALL_LANES, odd ? v[1] : v[5], 1);
      using Four = Either<same<IN_T, int8>, int4, float4>;
      const Four four = odd ? Four{a, b, v[4], v[5]} : Four{v[0], v[1], a, b};
      if (token < args.tiling.tokens) reinterpret_cast<Four*>(row + 4 * column)[2 * odd + lane / 2] = four;
    }
  }
}

CLUSTERED_KERNEL prolog_down_sm90(const __grid_constant__ DownArgs args, const __grid_constant__ DownMaps maps) {
  extern __shared__ __align__(ATOM_BYTES) u8 memory[];
  static_assert(sizeof(Pipeline) == SHARED_BYTES);
  Position position = {*reinterpret_cast<Pipeline*>(memory)};
  const int warp = warp_id();
  if (threadIdx.x == 32) maps.tokens.prefetch(), maps.weights[0].prefetch(), maps.weights[1].prefetch();
  position.pipeline.start();

  if (warp == WEIGHT_LOADER) return load_weights(position, args, maps);
  pdl_wait();
  if (warp == TOKEN_LOADER) {
    args.tiling.for_each([&](const Work& work) { position.load_tokens(maps.tokens, args.tiling, work); });
  } else if (warp == RELEASER) {
    release_to_next_kernel();  // prolog_rows reads all but the sums before its wait
  } else if (warp < MULTIPLIERS) {
    args.tiling.for_each([&](const Work& work) {
      Sums sums;
      position.multiply(sums, work, warp);
      if (work.first_token + 16 * warp < args.tiling.tokens) store_sums(sums, args, work, warp);
    });
  }
}
