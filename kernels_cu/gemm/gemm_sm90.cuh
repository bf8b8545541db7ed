// The main loop of the Hopper GEMMs. Persistent blocks multiply tiles of TOKENS rows of activations by COLUMNS rows of
// weights, in k-steps of 128 bytes.
//
// The last warpgroup is the producer. One of its warps loads weights and another activations, so that weights can
// stream in while the kernel that writes the activations still runs. Each other warpgroup is a consumer for 64 tokens.
// The two blocks of a cluster take the same tokens, or with SHARE_WEIGHTS the same weights, and each loads half of that
// shared operand and multicasts it.
//
// TMA zero-fills out-of-bounds rows far more slowly than it copies real ones. So the last tile of tokens overlaps the
// one before it, and if there is only one tile, it loads only the real rows and leaves the rest of the stage as it was.
//
// Parameters: IN_T (of 8 or 16 bits), TOKENS (64 or 128), COLUMNS, CLUSTER, SHARE_WEIGHTS, STAGES, STAGE_BYTES.
#pragma once
#include "ptx/sm90.cuh"
#include "common/softmax.cuh"

constexpr int CONSUMER_WARPS = TOKENS / 16, WEIGHT_WARP = CONSUMER_WARPS, TOKEN_WARP = CONSUMER_WARPS + 1;  // warps
constexpr int WEIGHT_BYTES = COLUMNS * 128, TOKEN_BYTES = TOKENS * 128;
constexpr int WEIGHT_MULTICAST = SHARE_WEIGHTS ? CLUSTER : 1, TOKEN_MULTICAST = CLUSTER / WEIGHT_MULTICAST;
static_assert(THREADS == 2 * TOKENS + 128 && STAGE_BYTES >= WEIGHT_BYTES + TOKEN_BYTES);

using Accumulator = conditional_t<is_same<IN_T, int8>, int, float>[COLUMNS / 2];

struct Work {
  int first_token, column_tile, split;
  int begin, end;  // k-steps
};

// The tile order. Token tiles are grouped into bands of `band`, and each band is walked one column tile after another,
// so that its activations stay in L2.
struct Tiling {
  int token_tiles, column_tiles;  // counted in tiles of a whole cluster
  int tokens, band, steps, splits;

  template <class Visit> DEVICE void for_each(Visit visit) const {
    const u32 tiles = token_tiles * column_tiles, rank = blockIdx.x % CLUSTER;
#pragma unroll 1
    for (u32 unit = blockIdx.x / CLUSTER; unit < tiles * splits; unit += gridDim.x / CLUSTER) {
      const u32 split = unit / tiles, tile = unit % tiles, band_start = tile / (band * column_tiles) * band;
      const u32 height = min(band, token_tiles - band_start), within = tile - band_start * column_tiles;
      const int token_tile = (band_start + within % height) * WEIGHT_MULTICAST + rank % WEIGHT_MULTICAST;
      visit(Work{min(token_tile * TOKENS, max(tokens - TOKENS, 0)),
                 int(within / height * TOKEN_MULTICAST + rank % TOKEN_MULTICAST), int(split),
                 int(steps * split / splits), int(steps * (split + 1) / splits)});
    }
  }
  // Whether every weight is read once only.
  DEVICE bool streams_weights() const { return token_tiles == 1; }
};

struct Pipeline {
  alignas(ATOM_BYTES) u8 stages[STAGES][STAGE_BYTES];  // weights, then activations
  Mbarrier full[STAGES], empty[STAGES];

  DEVICE void start(int producers = 2) {
    if (threadIdx.x < STAGES) full[threadIdx.x].init(producers), empty[threadIdx.x].init(CONSUMER_WARPS * CLUSTER);
    sync_barrier_init<CLUSTER>();
  }
};

// One warp's position in the pipeline. All its lanes call the methods.
struct PipelineCursor {
  Pipeline& pipeline;
  PipelineState<STAGES> stage;

  // Producer: waits until the next stage is empty, then one lane calls copy(address, barrier), which must load `bytes`.
  template <class Copy> DEVICE void fill(int bytes, Copy copy) {
    pipeline.empty[stage.index].wait(stage.parity ^ 1);
    if (elect_one()) {
      pipeline.full[stage.index].arrive_expect_tx(bytes);
      copy(shared_address(pipeline.stages[stage.index]), pipeline.full[stage.index]);
    }
    stage.advance();
  }

  // Waits for every stage's last release, since a block must outlive its partner's arrivals at its barriers.
  DEVICE void producer_tail() {
    for (int i = 0; i < STAGES && CLUSTER > 1; ++i, stage.advance()) pipeline.empty[stage.index].wait(stage.parity ^ 1);
  }

  DEVICE void load_weights(const TensorMap& map, int first_row, const Work& work, u64 policy) {
    const int row = blockIdx.x % WEIGHT_MULTICAST * (COLUMNS / WEIGHT_MULTICAST);
    for (int step = work.begin; step < work.end; ++step)
      fill(WEIGHT_BYTES, [&](u32 to, Mbarrier& full) {
        tma_load<WEIGHT_MULTICAST>(to + row * 128, map, {64 * step, first_row + row, 0, 0, 0}, full, policy);
      });
  }

  // Step 0 starts at `first_byte` of a token's row.
  DEVICE void load_tokens(const TensorMap& map, const Tiling& tiling, const Work& work, int first_byte = 0) {
    const int rows = min(tiling.tokens, TOKENS), box_rows = ceil_div(rows, TOKEN_MULTICAST);
    const int row = blockIdx.x % TOKEN_MULTICAST * (rows - box_rows);
    const u64 policy = l2_cache_policy(false);
    for (int step = work.begin; step < work.end; ++step)
      fill(TOKEN_MULTICAST * box_rows * 128, [&](u32 to, Mbarrier& full) {
        const int box[5] = {first_byte / 2 + 64 * step, work.first_token + row, 0, 0, 0};
        tma_load<TOKEN_MULTICAST>(to + WEIGHT_BYTES + row * 128, map, box, full, policy);
      });
  }

  // Consumer: waits until the next stage is full, has issue(address) start the wgmmas into `d`, and releases the stage.
  template <class Accumulators, class Issue> DEVICE void consume(Accumulators& d, Issue issue) {
    pipeline.full[stage.index].wait(stage.parity);
    issue(shared_address(pipeline.stages[stage.index]));
    wgmma_commit_and_wait(d);
    pipeline.empty[stage.index].arrive_cluster<CLUSTER>();
    stage.advance();
  }

  // For 16 bits and int8.
  DEVICE void multiply(Accumulator& sums, const Work& work, int warp) {
#pragma unroll
    for (auto& sum : sums) sum = 0;
#pragma unroll 1
    for (int step = work.begin; step < work.end; ++step)
      consume(sums, [&](u32 address) {
        const SmemDesc weights(address, ATOM_BYTES), tokens(address + WEIGHT_BYTES + warp / 4 * 64 * 128, ATOM_BYTES);
        wgmma_begin(sums);
#pragma unroll
        for (int byte = 0; byte < 128; byte += 32) wgmma<IN_T, K_MAJOR>(sums, tokens.at(byte), weights.at(byte));
      });
  }
};
