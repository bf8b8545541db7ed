// The prolog's second and third products on Hopper: c by one head of w_uq, then the result by that head of w_uk.
//
// The work is divided as in gemm_sm90.cuh, with a head for a tile of columns. A head's query never leaves
// the multiprocessor: its nope part is rounded into the registers that feed the next product, whose weights
// follow in the same pipeline, CHUNK latent columns a stage. Each warp then sends its 16 tokens out through a
// tray of its own, so no warp waits for another.
//
// The weights are read before the earlier kernel has ended. That is safe only behind the prolog's own kernels,
// which let this one start once everything before them has ended, and after a release fence.
//
// Shared memory: the stages, and 4 KB a warp. Limits: NOPE and ROPE multiples of 16, ROPE up to 64, and their sum
// a width of sm90.cuh; rows of a multiple of 16 bytes. Parameters: also T, NOPE, and those of rope.cuh.
#include "gemm/gemm_sm90.cuh"
#include "common/rope.cuh"

constexpr int CHUNK = 128, CHUNK_BYTES = NOPE * CHUNK * 2, TRAY_ATOM = 16 * 128;
static_assert(COLUMNS == NOPE + ROPE && !SHARE_WEIGHTS && ROPE <= 64 && STAGE_BYTES >= CHUNK_BYTES);

struct UpArgs {
  Tensor q_rope;
  Matrix cos, sin;
  const float *token_scales, *channel_scales;  // of an int8 product
  const float* factors;                        // of each token's query, or null
  Tiling tiling;
  int heads;
  int chunks;  // of latent columns; with none, the nope part itself goes out
};

struct UpMaps {
  TensorMap tokens, w_uq, w_uk, out;
};

struct Shared {
  alignas(ATOM_BYTES) u8 trays[MULTIPLIERS][2 * TRAY_ATOM];
  Pipeline pipeline;
};
static_assert(sizeof(Shared) == SHARED_BYTES);

using Fragment = u32[4];  // 16 tokens by 16 columns

// One warp's 16 tokens of one head.
struct Strip {
  const UpArgs& args;
  u8* tray;
  int first_token, head;

  DEVICE bool exists() const { return first_token < args.tiling.tokens && head < args.heads; }
  DEVICE int token(int row) const { return min(first_token + row, args.tiling.tokens - 1); }

  template <int COUNT> DEVICE void fill_tray(const Fragment* fragments) const {
    if (lane_id() == 0) await_stores_read();
    __syncwarp();
    const u32 address = shared_address(tray) + swizzled(lane_id() % 16, lane_id() / 16);
#pragma unroll
    for (int i = 0; i < COUNT; ++i) store_matrices((address ^ i % 4 * 32) + i / 4 * TRAY_ATOM, fragments[i]);
  }

  // Up to eight fragments, to the output's columns from `column`.
  template <int COUNT> DEVICE void send(const TensorMap& map, int column, const Fragment* fragments) const {
    if (!exists()) return;
    fill_tray<COUNT>(fragments);
    fence_for_async_reads();
    __syncwarp();
#pragma unroll
    for (int atom = 0; 4 * atom < COUNT; ++atom)
      if (lane_id() == 0)
        store_box(map, {column + 64 * atom, first_token, head, 0, 0}, shared_address(tray) + atom * TRAY_ATOM);
  }
};

// The rope part goes through the tray, so that a lane gets eight whole pairs of one token at a time.
struct Rotation {
  static constexpr int RUNS = most(ROPE / 16, 1), TURNS = ceil_div(ROPE, 32);  // runs of pairs a token; runs a lane
  Angles<8> angles[most(TURNS, 1)];

  DEVICE void load(const Strip& strip) {
#pragma unroll
    for (int turn = 0; turn < TURNS; ++turn) {
      const int item = 32 * turn + lane_id(), token = strip.token(item / RUNS);
      angles[turn].load(strip.args.cos.at(token), strip.args.sin.at(token), item % RUNS * 8);
    }
  }

  DEVICE void apply(const Strip& strip, const Fragment* fragments) const {
    if (!strip.exists()) return;
    strip.fill_tray<ROPE / 16>(fragments);
    __syncwarp();
#pragma unroll
    for (int turn = 0; turn < TURNS; ++turn) {
      const int item = 32 * turn + lane_id(), row = item / RUNS, run = item % RUNS;
      if (row >= min(16, strip.args.tiling.tokens - strip.first_token)) continue;
      Octet read[2], first, second;
#pragma unroll
      for (int i = 0; i < 2; ++i)
        load_floats<T, 16>(
            read[i], reinterpret_cast<char*>(strip.tray) + swizzled(row, INTERLEAVED ? 2 * run + i : run + i * RUNS));
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        first[i] = INTERLEAVED ? read[i / 4][2 * i % 8] : read[0][i];
        second[i] = INTERLEAVED ? read[i / 4][2 * i % 8 + 1] : read[1][i];
      }
      angles[turn].rotate(first, second);
      char* to = strip.args.q_rope.at(strip.first_token + row, strip.head) + 16 * run;
      store_floats<T, 16>(to, first);
      store_floats<T, 16>(to + ROPE, second);
    }
  }
};

// The head's query, scaled and rounded.
DEVICE void multiply_query(Fragment (&q)[COLUMNS / 16], Position& position, const Strip& strip, const Work& work,
                           int warp) {
  const UpArgs& args = strip.args;
  const float* channels = args.channel_scales + min(strip.head, args.heads - 1) * COLUMNS;
  float of_token[2], factor[2];
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    of_token[half] = same<IN_T, int8> ? args.token_scales[strip.token(fragment_row(half))] : 1.f;
    factor[half] = args.factors ? args.factors[strip.token(fragment_row(half))] : 1.f;
  }
  if (same<IN_T, int8> && 8 * lane_id() < COLUMNS) prefetch_line(channels + 8 * lane_id());

  Sums sums;
  position.multiply(sums, work, warp);
#pragma unroll
  for (int i = 0; i < COLUMNS / 2; i += 2) {
    const int half = i / 2 % 2;
    float2 scale = {1.f, 1.f};
    if constexpr (same<IN_T, int8>) scale = reinterpret_cast<const float2*>(channels)[i / 4 * 4 + lane_id() % 4];
    const float row_scale = of_token[half] * factor[half];
    q[i / 8][i % 8 / 2] = pack<T>(sums[i] * row_scale * scale.x, sums[i + 1] * row_scale * scale.y);
  }
}

DEVICE void make_queries(Position& position, const Strip& strip, const UpMaps& maps, const Work& work, int warp) {
  Rotation rotation;
  constexpr bool ROOM = sizeof(Sums) + sizeof(rotation) <= 160 * 4;  // in the registers, beside the sums
  if (ROOM) rotation.load(strip);
  Fragment q[COLUMNS / 16];
  multiply_query(q, position, strip, work, warp);
  if (!ROOM) rotation.load(strip);
  if constexpr (ROPE > 0) rotation.apply(strip, q + NOPE / 16);

  if (strip.args.chunks == 0) {
    strip.send<least(NOPE, CHUNK) / 16>(maps.out, 0, q);
    if constexpr (NOPE > CHUNK) strip.send<(NOPE - CHUNK) / 16>(maps.out, CHUNK, q + least(NOPE, CHUNK) / 16);
  }
#pragma unroll 1
  for (int chunk = 0; chunk < strip.args.chunks; ++chunk) {
    float out[CHUNK / 2];
    position.consume(out, [&](u32 address) {
      const Operand w_uk(address, ATOM_BYTES, CHUNK_BYTES / 2);
      fence_registers();
#pragma unroll
      for (int row = 0; row < NOPE; row += 16) product<T, AS_VALUES>(out, q[row / 16], w_uk.at(row * 128), row == 0);
    });
    Fragment packed[CHUNK / 16];
#pragma unroll
    for (int i = 0; i < CHUNK / 16; ++i) pack_weights<T>(packed[i], out, i);
    strip.send<CHUNK / 16>(maps.out, chunk * CHUNK, packed);
  }
}

DEVICE void load(Position& position, const UpArgs& args, const UpMaps& maps, int warp) {
  const u64 policy = eviction_policy(args.tiling.streams_weights());
  if (warp == WEIGHT_LOADER) {
    args.tiling.for_each([&](const Work& work) {
      position.load_weights(maps.w_uq, work.column_tile * COLUMNS, work, policy);
      for (int chunk = 0; chunk < args.chunks; ++chunk)
        position.fill(CHUNK_BYTES, [&](u32 to, Barrier& landed) {
#pragma unroll
          for (int atom = 0; atom < 2; ++atom) {
            const int box[5] = {chunk * CHUNK + 64 * atom, 0, work.column_tile, 0, 0};
            copy_box<1>(to + atom * CHUNK_BYTES / 2, maps.w_uk, box, landed, policy);
          }
        });
    });
    position.outlive_partner();
  } else if (warp == TOKEN_LOADER) {
    await_earlier_kernels();
    args.tiling.for_each([&](const Work& work) {
      position.load_tokens(maps.tokens, args.tiling, work);
      for (int chunk = 0; chunk < args.chunks; ++chunk) position.fill(0, [](u32, Barrier&) {});
    });
  }
}

CLUSTERED_KERNEL prolog_up_sm90(const __grid_constant__ UpArgs args, const __grid_constant__ UpMaps maps) {
  extern __shared__ __align__(ATOM_BYTES) u8 memory[];
  Shared& shared = *reinterpret_cast<Shared*>(memory);
  Position position = {shared.pipeline};
  const int warp = warp_id();
  if (threadIdx.x == 32) maps.w_uq.prefetch(), maps.tokens.prefetch(), maps.w_uk.prefetch(), maps.out.prefetch();
  shared.pipeline.start();

  if (warp >= MULTIPLIERS) {
    if constexpr (THREADS > 256) set_registers<40>();
    load(position, args, maps, warp);
  } else {
    if constexpr (THREADS > 256) set_registers<232>();
    await_earlier_kernels();
    args.tiling.for_each([&](const Work& work) {
      make_queries(position, {args, shared.trays[warp], work.first_token + 16 * warp, work.column_tile}, maps, work,
                   warp);
    });
    if (lane_id() == 0) await_stores_read();
  }
}
