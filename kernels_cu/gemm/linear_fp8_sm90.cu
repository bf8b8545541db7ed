// Many tokens by fp8 weights on Hopper. The tokens are fp8 too, with a scale for each k-step of 128.
//
// The work is divided as in gemm_sm90.cuh. A third producer warp puts each step's scales into its stage. The tensor
// cores keep few bits of an fp8 sum, so every step starts a new one, which is scaled and added in float32. Scales that
// span the inner axis, of a channel or of the whole matrix, are applied once at the end.
//
// Shared memory: the stages, and 2 KB of staging per warp.
// Limits: the inner axis is a multiple of 128, and the outer one of 8. A block of scales spans the inner axis, or is at
// least 64 rows by 128 columns. COLUMNS is a multiple of 64, and a cluster shares its weights.
// Parameters: those of gemm_sm90.cuh and linear_fp8.cuh; THREADS; SHARED_BYTES.
#include "gemm/gemm_sm90.cuh"
#include "gemm/linear_fp8.cuh"

constexpr int SCALE_WARP = TOKEN_WARP + 1;
constexpr int PREFETCH_STEPS = 8;  // k-steps of weights brought into L2 while the previous kernel still runs
constexpr int GROUP = 64, GROUPS = COLUMNS / GROUP;  // columns that are sure to share a scale
constexpr int WGMMA_COLUMNS = COLUMNS > 192 ? COLUMNS / 2 : COLUMNS;  // whose sums fit beside the running ones
constexpr int DEPTH = TOKENS == 64 ? 2 : 1;  // a lone consumer has no other's wgmmas to hide its own latency
constexpr int UNROLL = 4;

struct alignas(16) WeightScales {
  float groups[GROUPS];
};

struct StepScales {
  float of_tokens[TOKENS + 4];  // from the last multiple of 4 up to the tile's first token
  WeightScales of_weights;
};
static_assert(WEIGHT_BYTES + TOKEN_BYTES + sizeof(StepScales) <= STAGE_BYTES);

struct LinearFp8TilesArgs {
  LinearFp8 linears[2];
  Matrix token_scales;  // float32 [groups of 128 columns, tokens], in rows of a multiple of 16 bytes
  Tiling tiling;
  int first_tiles;  // column tiles that belong to the first matrix
};

struct LinearFp8Maps {
  TensorMap tokens, weights[2], out[2];  // `out` is left out where it is float32
};

struct Shared {
  alignas(ATOM_BYTES) u8 staging[CONSUMER_WARPS][16 * 128];
  Pipeline pipeline;
};
static_assert(sizeof(Shared) == SHARED_BYTES);

// A tile's place within its matrix. A cluster's last tile may lie past the end.
struct Columns {
  int matrix, first;
  DEVICE Columns(const LinearFp8TilesArgs& args, const Work& work)
      : matrix(work.column_tile >= args.first_tiles), first((work.column_tile - matrix * args.first_tiles) * COLUMNS) {}
};

DEVICE StepScales& scales_of(Pipeline& pipeline, PipelineState<STAGES> stage) {
  return *reinterpret_cast<StepScales*>(pipeline.stages[stage.index] + WEIGHT_BYTES + TOKEN_BYTES);
}

DEVICE void load_weights(PipelineCursor cursor, const LinearFp8TilesArgs& args, const LinearFp8Maps& maps) {
  bool first = true;
  args.tiling.for_each([&](const Work& work) {
    const Columns columns(args, work);
    if (first) {  // L2 stays coherent, so this may run ahead of a kernel that is still writing the weights
      if (lane_id() < min(PREFETCH_STEPS, work.end))
        tma_prefetch(maps.weights[columns.matrix], {64 * lane_id(), columns.first, 0, 0, 0});
      __syncwarp();
      pdl_wait();
    }
    first = false;
    cursor.load_weights(maps.weights[columns.matrix], columns.first, work,
                        l2_cache_policy(args.tiling.streams_weights()));
  });
  cursor.producer_tail();
}

// Each lane has the weights' scales for one of 32 steps, and fills that step's stage.
DEVICE void load_scales(PipelineCursor cursor, const LinearFp8TilesArgs& args) {
  args.tiling.for_each([&](const Work& work) {
    const Columns columns(args, work);
    const LinearFp8& linear = args.linears[columns.matrix];
    const int first_token = work.first_token / 4 * 4, first_group = linear.first_input(columns.first) / 128;
    const int bytes = 16 * ceil_div(min(work.first_token + TOKENS, args.tiling.tokens) - first_token, 4);
#pragma unroll 1
    for (int first = 0; first < work.end; first += 32) {
      const int own = min(first + lane_id(), work.end - 1);
      const char* of_tokens = args.token_scales.at(first_group + own) + 4 * first_token;
      WeightScales of_weights;
#pragma unroll
      for (int i = 0; i < GROUPS; ++i) {
        const int row = min(columns.first + i * GROUP, linear.outer - 1);
        of_weights.groups[i] = linear.scales_by_step() ? *linear.scale_at(row, 128 * own) : 1.f;
      }
#pragma unroll 1
      for (int lane = 0; lane < min(work.end - first, 32); ++lane, cursor.stage.advance()) {
        cursor.pipeline.empty[cursor.stage.index].wait(cursor.stage.parity ^ 1);
        StepScales& to = scales_of(cursor.pipeline, cursor.stage);
        Mbarrier& full = cursor.pipeline.full[cursor.stage.index];
        if (lane == lane_id()) {
          to.of_weights = of_weights;
          full.arrive_expect_tx(bytes);
          bulk_load(shared_address(to.of_tokens), of_tokens, bytes, full);
        }
        __syncwarp();
      }
    }
  });
}

// A consumer's main loop. A k-step has PARTS runs of wgmmas, each on WGMMA_COLUMNS. Up to DEPTH runs are in flight,
// each into registers of its own. The wait for the next stage comes under the wgmmas of the one before.
struct Consumer {
  static constexpr int PARTS = COLUMNS / WGMMA_COLUMNS;
  using PartSums = float[WGMMA_COLUMNS / 2];

  Pipeline& pipeline;
  int warp;
  PipelineState<STAGES> issuing, adding;
  PartSums in_flight[DEPTH];
  int own_token;  // this lane's first place in StepScales::of_tokens

  DEVICE void issue(PartSums& d, int part, bool more_steps) {
    const u32 address = shared_address(pipeline.stages[issuing.index]);
    const SmemDesc weights(address, ATOM_BYTES), tokens(address + WEIGHT_BYTES + warp / 4 * 64 * 128, ATOM_BYTES);
    const int first_byte = part * WGMMA_COLUMNS * 128;
    wgmma_begin(d);
    wgmma_e4m3_reusing(d, tokens.at(0), weights.at(first_byte));
#pragma unroll
    for (int byte = 32; byte < 128; byte += 32) wgmma_e4m3(d, tokens.at(byte), weights.at(first_byte + byte), false);
    wgmma_commit();
    if (part < PARTS - 1) return;
    issuing.advance();
    if (more_steps) pipeline.full[issuing.index].wait(issuing.parity);
  }

  // Waits until only PENDING later parts are in flight, and adds this one to the sums.
  template <int PENDING> DEVICE void add(Accumulator& sums, PartSums& d, int part) {
    const StepScales& scales = scales_of(pipeline, adding);
    const int first = part * WGMMA_COLUMNS;
    float factors[GROUPS][2];
#pragma unroll
    for (int i = first / GROUP * 2; i < (first + WGMMA_COLUMNS) / GROUP * 2; ++i)
      factors[i / 2][i % 2] = scales.of_tokens[own_token + i % 2 * 8] * scales.of_weights.groups[i / 2];
    wgmma_wait<PENDING>();
    fence_operands(d);
    if (part == PARTS - 1) pipeline.empty[adding.index].arrive_cluster<CLUSTER>(), adding.advance();
#pragma unroll
    for (int i = 0; i < WGMMA_COLUMNS / 2; ++i)
      sums[first / 2 + i] += d[i] * factors[(first + 2 * i) / GROUP][i / 2 % 2];
    fence_operands(sums);  // or the next wgmma would start first, in registers that there are not
  }

  template <int STEPS> DEVICE void add_steps(Accumulator& sums, bool more_steps) {
    constexpr int COUNT = STEPS * PARTS, AHEAD = min_of(DEPTH, COUNT) - 1;
#pragma unroll
    for (int i = 0; i < COUNT; ++i) {
      issue(in_flight[i % (AHEAD + 1)], i % PARTS, more_steps || i < COUNT - 1);
      if (i >= AHEAD) add<AHEAD>(sums, in_flight[(i - AHEAD) % (AHEAD + 1)], (i - AHEAD) % PARTS);
    }
    if constexpr (AHEAD > 0) add<0>(sums, in_flight[(COUNT - 1) % (AHEAD + 1)], (COUNT - 1) % PARTS);
  }

  DEVICE void multiply(Accumulator& sums, const Work& work) {
    own_token = work.first_token % 4 + 16 * warp + fragment_row(0);
    pipeline.full[issuing.index].wait(issuing.parity);
    int left = work.end;
#pragma unroll 1
    for (; left >= UNROLL; left -= UNROLL) add_steps<UNROLL>(sums, left > UNROLL);
#pragma unroll 1
    for (; left > 0; --left) add_steps<1>(sums, left > 1);
  }
};

// The column of a lane's i-th sum, within the tile. Its token is fragment_row(i / 2 % 2).
DEVICE int column_of(int i) { return i / 4 * 8 + no_hoist(lane_id()) % 4 * 2 + i % 2; }

// Calls change(sum, its row of weights) on all of a lane's sums.
template <class Change> DEVICE void for_each_sum(Accumulator& sums, int first_column, int outer, Change change) {
#pragma unroll
  for (int i = 0; i < COLUMNS / 2; ++i) change(sums[i], min(first_column + column_of(i), outer - 1));
}

DEVICE void store_directly(const Accumulator& sums, const LinearFp8& linear, int first_column, int first_token,
                           int tokens) {
#pragma unroll
  for (int i = 0; i < COLUMNS / 2; i += 2) {
    const int token = first_token + fragment_row(i / 2 % 2), column = first_column + column_of(i);
    const float pair[2] = {sums[i], sums[i + 1]};
    if (token < tokens && column < linear.outer) linear.store(token, column, pair);
  }
}

DEVICE void store_by_tma(const Accumulator& sums, const TensorMap& map, u32 staging, int first_column, int first_token,
                         int outer) {
#pragma unroll
  for (int column = 0; column < COLUMNS; column += 64) {
    if (first_column + column >= outer) break;
    if (lane_id() == 0) tma_store_wait_read();
    __syncwarp();
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const float* v = sums + column / 2 + 8 * i;
      stmatrix_x4((staging + swizzled(lane_id() % 16, lane_id() / 16)) ^ i * 32,
                  {pack<T>(v[0], v[1]), pack<T>(v[2], v[3]), pack<T>(v[4], v[5]), pack<T>(v[6], v[7])});
    }
    fence_proxy_async();
    __syncwarp();
    if (lane_id() == 0) tma_store(map, {first_column + column, first_token, 0, 0, 0}, staging);
  }
}

CLUSTERED_KERNEL linear_fp8_sm90(const __grid_constant__ LinearFp8TilesArgs args,
                                 const __grid_constant__ LinearFp8Maps maps) {
  extern __shared__ __align__(ATOM_BYTES) u8 memory[];
  Shared& shared = *reinterpret_cast<Shared*>(memory);
  PipelineCursor cursor = {shared.pipeline};
  const int warp = warp_id();
  if (threadIdx.x == 32) maps.tokens.prefetch(), maps.weights[0].prefetch(), maps.weights[1].prefetch();
  cursor.pipeline.start(3);

  if (warp >= CONSUMER_WARPS) {
    if constexpr (TOKENS > 64) set_registers<40>();
    if (warp == WEIGHT_WARP) return load_weights(cursor, args, maps);
    pdl_wait();
    if (warp == TOKEN_WARP)
      args.tiling.for_each([&](const Work& work) {
        const Columns columns(args, work);
        cursor.load_tokens(maps.tokens, args.tiling, work, args.linears[columns.matrix].first_input(columns.first));
      });
    else if (warp == SCALE_WARP) load_scales(cursor, args);
    return;
  }
  if constexpr (TOKENS > 64) set_registers<232>();
  pdl_wait();
  Consumer consumer = {shared.pipeline, warp};
  args.tiling.for_each([&](const Work& work) {
    const Columns columns(args, work);
    const LinearFp8& linear = args.linears[columns.matrix];
    Accumulator sums = {};
    consumer.multiply(sums, work);
    const int first_token = work.first_token + 16 * warp;
    if (first_token >= args.tiling.tokens) return;
    if (!linear.scales_by_step())
      for_each_sum(sums, columns.first, linear.outer, [&](float& sum, int row) { sum *= *linear.scale_at(row, 0); });
    if (linear.bias)
      for_each_sum(sums, columns.first, linear.outer, [&](float& sum, int row) { sum += linear.bias_at(row); });
    if (linear.in_float32) store_directly(sums, linear, columns.first, first_token, args.tiling.tokens);
    else
      store_by_tma(sums, maps.out[columns.matrix], shared_address(shared.staging[warp]), columns.first, first_token,
                   linear.outer);
  });
  if (lane_id() == 0) tma_store_wait_read();
}
