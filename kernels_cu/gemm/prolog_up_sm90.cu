// The prolog's up-projection and absorption GEMMs on Hopper, fused: c by one head of w_uq, then the result by that head
// of w_uk.
//
// The work is divided as in gemm_sm90.cuh, with one head as a column tile. A head's query never leaves the SM: its nope
// part is rounded into the registers that are the second GEMM's A operand. That GEMM's weights follow in the same
// pipeline, CHUNK latent columns per stage. Each warp stores its 16 tokens through a staging buffer of its own, so no
// warp waits for another.
//
// The weights are read before the previous kernel has ended. That is safe only behind the prolog's own kernels, which
// let this one start only once everything before them has ended, and after a release fence.
//
// Shared memory: the stages, and 4 KB of staging per warp.
// Limits: NOPE and ROPE are multiples of 16, ROPE is at most 64, and their sum is a wgmma width that sm90.cuh defines;
// rows are a multiple of 16 bytes.
// Parameters: those of gemm_sm90.cuh and rope.cuh; T (the output's type); NOPE; ROPE; THREADS; SHARED_BYTES.
#include "gemm/gemm_sm90.cuh"
#include "common/rope.cuh"

constexpr int CHUNK = 128, CHUNK_BYTES = NOPE * CHUNK * 2, STAGING_SLAB = 16 * 128;
static_assert(COLUMNS == NOPE + ROPE && !SHARE_WEIGHTS && ROPE <= 64 && STAGE_BYTES >= CHUNK_BYTES);

struct UpArgs {
  Tensor q_rope;
  Matrix cos, sin;
  const float *token_scales, *channel_scales;  // of an int8 GEMM
  const float* factors;                        // a factor for each token's query, or null
  Tiling tiling;
  int heads;
  int chunks;  // of CHUNK latent columns; if 0, the nope part is stored without absorption
};

struct UpMaps {
  TensorMap tokens, w_uq, w_uk, out;
};

struct Shared {
  alignas(ATOM_BYTES) u8 staging[CONSUMER_WARPS][2 * STAGING_SLAB];
  Pipeline pipeline;
};
static_assert(sizeof(Shared) == SHARED_BYTES);

using Fragment = u32[4];  // 16 tokens by 16 columns

// One warp's 16 tokens of one head.
struct WarpTile {
  const UpArgs& args;
  u8* staging;
  int first_token, head;

  DEVICE bool exists() const { return first_token < args.tiling.tokens && head < args.heads; }
  DEVICE int token(int row) const { return min(first_token + row, args.tiling.tokens - 1); }

  template <int COUNT> DEVICE void stage(const Fragment* fragments) const {
    if (lane_id() == 0) tma_store_wait_read();
    __syncwarp();
    const u32 address = shared_address(staging) + swizzled(lane_id() % 16, lane_id() / 16);
#pragma unroll
    for (int i = 0; i < COUNT; ++i) stmatrix_x4((address ^ i % 4 * 32) + i / 4 * STAGING_SLAB, fragments[i]);
  }

  // Stores up to eight fragments by TMA, to the output's columns from `column`.
  template <int COUNT> DEVICE void store(const TensorMap& map, int column, const Fragment* fragments) const {
    if (!exists()) return;
    stage<COUNT>(fragments);
    fence_proxy_async();
    __syncwarp();
#pragma unroll
    for (int atom = 0; 4 * atom < COUNT; ++atom)
      if (lane_id() == 0)
        tma_store(map, {column + 64 * atom, first_token, head, 0, 0}, shared_address(staging) + atom * STAGING_SLAB);
  }
};

// The RoPE columns go through the staging buffer, so that a lane gets a "run": eight whole pairs of one token.
struct Rope {
  static constexpr int RUNS = max_of(ROPE / 16, 1), ITERS = ceil_div(ROPE, 32);  // runs per token; runs per lane
  Angles<8> angles[max_of(ITERS, 1)];

  DEVICE void load(const WarpTile& tile) {
#pragma unroll
    for (int iter = 0; iter < ITERS; ++iter) {
      const int item = 32 * iter + lane_id(), token = tile.token(item / RUNS);
      angles[iter].load(tile.args.cos.at(token), tile.args.sin.at(token), item % RUNS * 8);
    }
  }

  DEVICE void apply(const WarpTile& tile, const Fragment* fragments) const {
    if (!tile.exists()) return;
    tile.stage<ROPE / 16>(fragments);
    __syncwarp();
#pragma unroll
    for (int iter = 0; iter < ITERS; ++iter) {
      const int item = 32 * iter + lane_id(), row = item / RUNS, run = item % RUNS;
      if (row >= min(16, tile.args.tiling.tokens - tile.first_token)) continue;
      Vec8 read[2], first, second;
#pragma unroll
      for (int i = 0; i < 2; ++i)
        load_floats<T, 16>(
            read[i], reinterpret_cast<char*>(tile.staging) + swizzled(row, INTERLEAVED ? 2 * run + i : run + i * RUNS));
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        first[i] = INTERLEAVED ? read[i / 4][2 * i % 8] : read[0][i];
        second[i] = INTERLEAVED ? read[i / 4][2 * i % 8 + 1] : read[1][i];
      }
      angles[iter].rotate(first, second);
      char* to = tile.args.q_rope.at(tile.first_token + row, tile.head) + 16 * run;
      store_floats<T, 16>(to, first);
      store_floats<T, 16>(to + ROPE, second);
    }
  }
};

// The first GEMM: the head's query, scaled and rounded.
DEVICE void project_query(Fragment (&q)[COLUMNS / 16], PipelineCursor& cursor, const WarpTile& tile, const Work& work,
                          int warp) {
  const UpArgs& args = tile.args;
  const float* channels = args.channel_scales + min(tile.head, args.heads - 1) * COLUMNS;
  float of_token[2], factor[2];
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    of_token[half] = is_same<IN_T, int8> ? args.token_scales[tile.token(fragment_row(half))] : 1.f;
    factor[half] = args.factors ? args.factors[tile.token(fragment_row(half))] : 1.f;
  }
  if (is_same<IN_T, int8> && 8 * lane_id() < COLUMNS) prefetch_l1(channels + 8 * lane_id());

  Accumulator sums;
  cursor.multiply(sums, work, warp);
#pragma unroll
  for (int i = 0; i < COLUMNS / 2; i += 2) {
    const int half = i / 2 % 2;
    float2 scale = {1.f, 1.f};
    if constexpr (is_same<IN_T, int8>) scale = reinterpret_cast<const float2*>(channels)[i / 4 * 4 + lane_id() % 4];
    const float row_scale = of_token[half] * factor[half];
    q[i / 8][i % 8 / 2] = pack<T>(sums[i] * row_scale * scale.x, sums[i + 1] * row_scale * scale.y);
  }
}

DEVICE void make_queries(PipelineCursor& cursor, const WarpTile& tile, const UpMaps& maps, const Work& work, int warp) {
  Rope rope;
  constexpr bool ROPE_FITS = sizeof(Accumulator) + sizeof(rope) <= 160 * 4;  // in registers, beside the accumulators
  if (ROPE_FITS) rope.load(tile);
  Fragment q[COLUMNS / 16];
  project_query(q, cursor, tile, work, warp);
  if (!ROPE_FITS) rope.load(tile);
  if constexpr (ROPE > 0) rope.apply(tile, q + NOPE / 16);

  if (tile.args.chunks == 0) {
    tile.store<min_of(NOPE, CHUNK) / 16>(maps.out, 0, q);
    if constexpr (NOPE > CHUNK) tile.store<(NOPE - CHUNK) / 16>(maps.out, CHUNK, q + min_of(NOPE, CHUNK) / 16);
  }
#pragma unroll 1
  for (int chunk = 0; chunk < tile.args.chunks; ++chunk) {
    float out[CHUNK / 2];
    cursor.consume(out, [&](u32 address) {
      const SmemDesc w_uk(address, ATOM_BYTES, CHUNK_BYTES / 2);
      wgmma_fence();
#pragma unroll
      for (int row = 0; row < NOPE; row += 16) wgmma<T, MN_MAJOR>(out, q[row / 16], w_uk.at(row * 128), row == 0);
    });
    Fragment packed[CHUNK / 16];
#pragma unroll
    for (int i = 0; i < CHUNK / 16; ++i) pack_fragment<T>(packed[i], out, i);
    tile.store<CHUNK / 16>(maps.out, chunk * CHUNK, packed);
  }
}

DEVICE void load(PipelineCursor& cursor, const UpArgs& args, const UpMaps& maps, int warp) {
  const u64 policy = l2_cache_policy(args.tiling.streams_weights());
  if (warp == WEIGHT_WARP) {
    args.tiling.for_each([&](const Work& work) {
      cursor.load_weights(maps.w_uq, work.column_tile * COLUMNS, work, policy);
      for (int chunk = 0; chunk < args.chunks; ++chunk)
        cursor.fill(CHUNK_BYTES, [&](u32 to, Mbarrier& full) {
#pragma unroll
          for (int atom = 0; atom < 2; ++atom) {
            const int box[5] = {chunk * CHUNK + 64 * atom, 0, work.column_tile, 0, 0};
            tma_load<1>(to + atom * CHUNK_BYTES / 2, maps.w_uk, box, full, policy);
          }
        });
    });
    cursor.producer_tail();
  } else if (warp == TOKEN_WARP) {
    pdl_wait();
    args.tiling.for_each([&](const Work& work) {
      cursor.load_tokens(maps.tokens, args.tiling, work);
      for (int chunk = 0; chunk < args.chunks; ++chunk) cursor.fill(0, [](u32, Mbarrier&) {});
    });
  }
}

CLUSTERED_KERNEL prolog_up_sm90(const __grid_constant__ UpArgs args, const __grid_constant__ UpMaps maps) {
  extern __shared__ __align__(ATOM_BYTES) u8 memory[];
  Shared& shared = *reinterpret_cast<Shared*>(memory);
  PipelineCursor cursor = {shared.pipeline};
  const int warp = warp_id();
  if (threadIdx.x == 32) maps.w_uq.prefetch(), maps.tokens.prefetch(), maps.w_uk.prefetch(), maps.out.prefetch();
  shared.pipeline.start();

  if (warp >= CONSUMER_WARPS) {
    if constexpr (THREADS > 256) set_registers<40>();
    load(cursor, args, maps, warp);
  } else {
    if constexpr (THREADS > 256) set_registers<232>();
    pdl_wait();
    args.tiling.for_each([&](const Work& work) {
      make_queries(cursor, {args, shared.staging[warp], work.first_token + 16 * warp, work.column_tile}, maps, work,
                   warp);
    });
    if (lane_id() == 0) tma_store_wait_read();
  }
}
