// Many tokens by fp8 weights on Hopper. The tokens are fp8 too, with a scale for each k-step of 128.
//
// The work is divided as in gemm_sm90.cuh. A third producer warp puts each step's scales into its stage. The tensor
// cores keep few bits of an fp8 sum, so every step starts a new one, which is scaled and added in float32. Scales that
// span the inner axis, of a channel or of the whole matrix, are applied once at the end.
//
// Shared memory: the stages, and 2 KB of staging per warp.
// Limits: the inner axis is a multiple of 128, and the outer one of 8. A block of scales spans the inner axis, or is at
// least 64 rows by 128 columns.
// Parameters: those of gemm_sm90.cuh and linear_fp8.cuh; THREADS; SHARED_BYTES.
#include "gemm/gemm_sm90.cuh"
#include "gemm/linear_fp8.cuh"

constexpr int SCALE_WARP = TOKEN_WARP + 1;
constexpr int PREFETCH_STEPS = 8;  // k-steps of weights brought into L2 while the previous kernel still runs
constexpr int GROUP = min_of(COLUMNS, 64), GROUPS = COLUMNS / GROUP;  // columns that are sure to share a scale
constexpr int WGMMA_COLUMNS = COLUMNS > 192 ? COLUMNS / 2 : COLUMNS;  // whose sums fit beside the running ones

struct StepScales {
  float of_tokens[TOKENS], of_weights[GROUPS];
};
static_assert(WEIGHT_BYTES + TOKEN_BYTES + sizeof(StepScales) <= STAGE_BYTES);

struct LinearFp8TilesArgs {
  LinearFp8 linears[2];
  Matrix token_scales;  // float32 [steps, tokens]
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

DEVICE StepScales& scales_of(const PipelineCursor& cursor) {
  return *reinterpret_cast<StepScales*>(cursor.pipeline.stages[cursor.stage.index] + WEIGHT_BYTES + TOKEN_BYTES);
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

DEVICE void load_scales(PipelineCursor cursor, const LinearFp8TilesArgs& args) {
  args.tiling.for_each([&](const Work& work) {
    const Columns columns(args, work);
    const LinearFp8& linear = args.linears[columns.matrix];
    const int row = min(columns.first + lane_id() * GROUP, linear.outer - 1);
#pragma unroll 1
    for (int step = 0; step < work.end; ++step, cursor.stage.advance()) {
      cursor.pipeline.empty[cursor.stage.index].wait(cursor.stage.parity ^ 1);
      StepScales& to = scales_of(cursor);
#pragma unroll
      for (int i = 0; i < TOKENS; i += 32) {
        const int token = min(work.first_token + i + lane_id(), args.tiling.tokens - 1);
        cp_async_4(shared_address(&to.of_tokens[i + lane_id()]), args.token_scales.at(step) + 4 * token, true);
      }
      if (lane_id() < GROUPS)
        cp_async_4(shared_address(&to.of_weights[lane_id()]), linear.scale_at(row, 128 * step), true);
      cursor.pipeline.full[cursor.stage.index].cp_async_arrive();
    }
  });
  cp_async_wait_all();
}

DEVICE void add_step(PipelineCursor& cursor, Accumulator& sums, bool scales_by_step, int warp) {
  cursor.pipeline.full[cursor.stage.index].wait(cursor.stage.parity);
  const StepScales& scales = scales_of(cursor);
  const u32 address = shared_address(cursor.pipeline.stages[cursor.stage.index]);
  const SmemDesc weights(address, ATOM_BYTES), tokens(address + WEIGHT_BYTES + warp / 4 * 64 * 128, ATOM_BYTES);
#pragma unroll
  for (int column = 0; column < COLUMNS; column += WGMMA_COLUMNS) {
    float of_step[WGMMA_COLUMNS / 2];
    wgmma_fence();
#pragma unroll
    for (int byte = 0; byte < 128; byte += 32)
      wgmma_e4m3(of_step, tokens.at(byte), weights.at(column * 128 + byte), byte == 0);
    wgmma_commit();
    float factors[WGMMA_COLUMNS / GROUP][2];
#pragma unroll
    for (int i = 0; i < 2 * WGMMA_COLUMNS / GROUP; ++i)
      factors[i / 2][i % 2] = scales.of_tokens[16 * warp + fragment_row(i % 2)] *
                              (scales_by_step ? scales.of_weights[column / GROUP + i / 2] : 1.f);
    wgmma_wait<0>();
    fence_operands(of_step);
    if (column + WGMMA_COLUMNS == COLUMNS) cursor.pipeline.empty[cursor.stage.index].arrive_cluster<CLUSTER>();
#pragma unroll
    for (int i = 0; i < WGMMA_COLUMNS / 2; ++i)
      sums[column / 2 + i] += of_step[i] * factors[2 * i / GROUP][i / 2 % 2];
    fence_operands(sums);  // or the next wgmma would start first, in registers that there are not
  }
  cursor.stage.advance();
}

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
  for (int column = 0; column + 64 <= COLUMNS; column += 64) {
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
  cursor.pipeline.start(2 + 32);  // each lane of the scales' warp arrives

  if (warp >= CONSUMER_WARPS) {
    if constexpr (TOKENS > 64) set_registers<40>();
    if (warp == WEIGHT_WARP) return load_weights(cursor, args, maps);
    pdl_wait();
    if (warp == TOKEN_WARP)
      args.tiling.for_each([&](const Work& work) { cursor.load_tokens(maps.tokens, args.tiling, work); });
    else if (warp == SCALE_WARP) load_scales(cursor, args);
    return;
  }
  if constexpr (TOKENS > 64) set_registers<232>();
  pdl_wait();
  args.tiling.for_each([&](const Work& work) {
    const Columns columns(args, work);
    const LinearFp8& linear = args.linears[columns.matrix];
    const bool scales_by_step = linear.column_shift < 31;
    Accumulator sums = {};
#pragma unroll 1
    for (int step = 0; step < work.end; ++step) add_step(cursor, sums, scales_by_step, warp);
    const int first_token = work.first_token + 16 * warp;
    if (first_token >= args.tiling.tokens) return;
    if (!scales_by_step)
      for_each_sum(sums, columns.first, linear.outer, [&](float& sum, int row) { sum *= *linear.scale_at(row, 0); });
    if (linear.bias)
      for_each_sum(sums, columns.first, linear.outer, [&](float& sum, int row) { sum += linear.bias_at(row); });
    if (COLUMNS < 64 || linear.in_float32) store_directly(sums, linear, columns.first, first_token, args.tiling.tokens);
    else
      store_by_tma(sums, maps.out[columns.matrix], shared_address(shared.staging[warp]), columns.first, first_token,
                   linear.outer);
  });
  if (lane_id() == 0) tma_store_wait_read();
}
