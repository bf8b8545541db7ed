// What the prolog's two Hopper kernels share: persistent blocks that multiply tiles of TOKENS rows of
// activations by COLUMNS rows of weights, in steps of 128 bytes along both.
//
// The last warpgroup loads. One of its warps copies weights and another activations, so that weights can
// stream while the kernel that makes the activations still runs. Each other warpgroup multiplies 64 tokens.
// The two blocks of a cluster take the same tokens, or with SHARE_WEIGHTS the same weights, and each copies
// half of those for both.
//
// TMA fills in rows that do not exist far more slowly than it copies those that do. So a last tile of tokens
// overlaps the one before, and a lone one copies only its own rows and leaves the others as they were.
//
// Parameters: IN_T (16 bits, or int8), TOKENS (64 or 128), COLUMNS, CLUSTER, SHARE_WEIGHTS, STAGES, STAGE_BYTES.
#pragma once
#include "ptx/sm90.cuh"
#include "common/softmax.cuh"

constexpr int MULTIPLIERS = TOKENS / 16, WEIGHT_LOADER = MULTIPLIERS, TOKEN_LOADER = MULTIPLIERS + 1;  // warps
constexpr int WEIGHT_BYTES = COLUMNS * 128, TOKEN_BYTES = TOKENS * 128;
constexpr int WEIGHT_SHARERS = SHARE_WEIGHTS ? CLUSTER : 1, TOKEN_SHARERS = CLUSTER / WEIGHT_SHARERS;
static_assert(THREADS == 2 * TOKENS + 128 && STAGE_BYTES >= WEIGHT_BYTES + TOKEN_BYTES);

using Sums = Either<same<IN_T, int8>, int, float>[COLUMNS / 2];

struct Work {
  int first_token, column_tile, split;
  int begin, end;  // steps
};

// Tiles are taken a band of token tiles at a time, down each of the band's columns, so that the band stays in L2.
struct Tiling {
  int token_tiles, column_tiles;  // of a whole cluster
  int tokens, band, steps, splits;

  template <class Visit> DEVICE void for_each(Visit visit) const {
    const u32 tiles = token_tiles * column_tiles, rank = blockIdx.x % CLUSTER;
#pragma unroll 1
    for (u32 unit = blockIdx.x / CLUSTER; unit < tiles * splits; unit += gridDim.x / CLUSTER) {
      const u32 split = unit / tiles, tile = unit % tiles, top = tile / (band * column_tiles) * band;
      const u32 height = min(band, token_tiles - top), within = tile - top * column_tiles;
      const int token_tile = (top + within % height) * WEIGHT_SHARERS + rank % WEIGHT_SHARERS;
      visit(Work{min(token_tile * TOKENS, max(tokens - TOKENS, 0)),
                 int(within / height * TOKEN_SHARERS + rank % TOKEN_SHARERS), int(split), int(steps * split / splits),
                 int(steps * (split + 1) / splits)});
    }
  }
  // Whether every weight is read once only.
  DEVICE bool streams_weights() const { return token_tiles == 1; }
};

struct Pipeline {
  alignas(ATOM_BYTES) u8 stages[STAGES][STAGE_BYTES];  // weights, then activations
  Barrier landed[STAGES], freed[STAGES];

  DEVICE void start() {
    if (threadIdx.x < STAGES) landed[threadIdx.x].init(2), freed[threadIdx.x].init(MULTIPLIERS * CLUSTER);
    publish_barriers<CLUSTER>();
  }
};

// Where one warp has come to in the pipeline. All its lanes call these.
struct Position {
  Pipeline& pipeline;
  Ring<STAGES> stage;

  // A loader's part of the next stage: once that is free, one lane calls copy(address, barrier) for `bytes`.
  template <class Copy> DEVICE void fill(int bytes, Copy copy) {
    pipeline.freed[stage.index].wait(stage.parity ^ 1);
    if (elected()) {
      pipeline.landed[stage.index].arrive_expecting(bytes);
      copy(shared_address(pipeline.stages[stage.index]), pipeline.landed[stage.index]);
    }
    stage.advance();
  }

  // A block must outlive its partner's arrivals at its barriers.
  DEVICE void outlive_partner() {
    for (int i = 0; i < STAGES && CLUSTER > 1; ++i, stage.advance()) pipeline.freed[stage.index].wait(stage.parity ^ 1);
  }

  DEVICE void load_weights(const TensorMap& map, int first_row, const Work& work, u64 policy) {
    const int row = blockIdx.x % WEIGHT_SHARERS * (COLUMNS / WEIGHT_SHARERS);
    for (int step = work.begin; step < work.end; ++step)
      fill(WEIGHT_BYTES, [&](u32 to, Barrier& landed) {
        copy_box<WEIGHT_SHARERS>(to + row * 128, map, {64 * step, first_row + row, 0, 0, 0}, landed, policy);
      });
  }

  DEVICE void load_tokens(const TensorMap& map, const Tiling& tiling, const Work& work) {
    const int rows = min(tiling.tokens, TOKENS), box_rows = ceil_div(rows, TOKEN_SHARERS);
    const int row = blockIdx.x % TOKEN_SHARERS * (rows - box_rows);
    const u64 policy = eviction_policy(false);
    for (int step = work.begin; step < work.end; ++step)
      fill(TOKEN_SHARERS * box_rows * 128, [&](u32 to, Barrier& landed) {
        const int box[5] = {64 * step, work.first_token + row, 0, 0, 0};
        copy_box<TOKEN_SHARERS>(to + WEIGHT_BYTES + row * 128, map, box, landed, policy);
      });
  }

  // A multiplier's use of the next stage: issue(address) starts the products that give `d`.
  template <class Accumulators, class Issue> DEVICE void consume(Accumulators& d, Issue issue) {
    pipeline.landed[stage.index].wait(stage.parity);
    issue(shared_address(pipeline.stages[stage.index]));
    finish_products(d);
    pipeline.freed[stage.index].arrive_everywhere<CLUSTER>();
    stage.advance();
  }

  DEVICE void multiply(Sums& sums, const Work& work, int warp) {
#pragma unroll
    for (auto& sum : sums) sum = 0;
#pragma unroll 1
    for (int step = work.begin; step < work.end; ++step)
      consume(sums, [&](u32 address) {
        const Operand weights(address, ATOM_BYTES), tokens(address + WEIGHT_BYTES + warp / 4 * 64 * 128, ATOM_BYTES);
        begin_products(sums);
#pragma unroll
        for (int byte = 0; byte < 128; byte += 32) product<IN_T, AS_KEYS>(sums, tokens.at(byte), weights.at(byte));
      });
  }
};
