// Sparse decode on Hopper for up to 16 heads and a 16-bit cache, with one persistent block per SM.
//
// So few heads leave only the gathering to be fast. wgmma's layout would take cp.async, behind which every use of
// shared memory has to queue. Here each row is one bulk copy instead, and the GEMMs are mma's, which takes any layout.
// The ring has tiles of 32 rows, nearly all of which are in flight. A segment's queries come as its first tile.
//   QK        each of its four warps holds Q in registers, and scores eight of a tile's keys
//   PV        each of its warps repeats the small softmax, and holds a quarter of the output's columns
//   producer  each of its warps copies the rows that one QK warp scores
// Every warp steps through the plan (decode_plan.cuh) by itself.
//
// Shared memory: STAGES tiles of 32 * (2 * LATENT + 144) bytes, and 1 KB of bookkeeping.
// Limits: LATENT is 256 or 512; ROPE up to 64; the cache and T have the same 16-bit type.
// Parameters: those of decode_args.cuh; STAGES; CLUSTER (1); THREADS; SHARED_BYTES.
#include "decode/decode_plan.cuh"
#include "decode/decode_store.cuh"
#include "ptx/sm90.cuh"

constexpr int KEYS = 32, STEPS = (LATENT + ROPE) / 16, PV_COLUMNS = LATENT / 4;
constexpr int QK_REGISTERS = 224, PV_REGISTERS = 160, PRODUCER_REGISTERS = 120;
static_assert(SPARSE && ROWS == 16 && THREADS == 384 && CLUSTER == 1 && is_same<LATENT_T, T> && POOL_ALIGN == 16);

struct Row {
  u8 latent[2 * LATENT];
  u8 rope[128];    // after Q K^T, eight rows' hold their scores, as the QK warp's lanes had them
  u8 padding[16];  // against bank conflicts
};

struct Shared {
  Row tiles[STAGES][KEYS];
  uint4 zeros[PV_COLUMNS / 8];       // read instead of the values of a row that does not exist, which is not copied
  alignas(4) u8 present[STAGES][4];  // a bit for each row that does
  Mbarrier full[STAGES], scored[STAGES], empty[STAGES];

  DEVICE float4& scores(u32 stage, int warp) {
    return reinterpret_cast<float4*>(tiles[stage][8 * warp + lane_id() / 4].rope)[lane_id() % 4 * 2];
  }
};
static_assert(sizeof(Shared) <= SHARED_BYTES);

DEVICE void producer_warp(Shared& shared, const DecodeArgs& args, const Pool& pool, Plan<KEYS> plan, int warp) {
  PipelineState<STAGES> stage = {0, 1};
  const int own_row = 8 * warp + lane_id() % 8, own_tile = lane_id() / 8;  // of four tiles that are looked up at once
  const auto fill = [&](bool copies, const char* latent, const char* rope) {
    const u32 present = __ballot_sync(FULL_MASK, copies);
    Mbarrier& full = shared.full[stage.index];
    const Row& to = shared.tiles[stage.index][own_row];
    const bool fused = !warp_any(copies && ROPE && rope != latent + 2 * LATENT);
    shared.empty[stage.index].wait(stage.parity);
    if (lane_id() == 0) {
      shared.present[stage.index][warp] = present | present >> 8 | present >> 16 | present >> 24;
      full.arrive_expect_tx(__popc(present) * 2 * (LATENT + ROPE));
    }
    __syncwarp();
    if (copies) bulk_load(shared_address(to.latent), latent, 2 * (fused ? LATENT + ROPE : LATENT), full);
    if (copies && !fused) bulk_load(shared_address(to.rope), rope, 2 * ROPE, full);
    stage.advance();
  };

  for (Segment segment; plan.next(args, segment);) {
    if (warp == 0 && lane_id() == 0) plan.record_split(args, segment);
    int key = (segment.begin + own_tile) * KEYS + own_row;
    TableEntry entry = args.fetch(pool, segment, key);
    const int query = args.first_row(segment) + own_row;
    fill(own_tile == 0 && own_row < segment.rows, args.row_of(args.q_latent, query), args.row_of(args.q_rope, query));

    for (int first = segment.begin; first < segment.end; first += 4) {
      const Pool& from = args.pool_at(pool, segment, key);
      const RowLocation location = args.locate(pool, segment, key, entry);
      const char *latent = from.latent.at(location.page, location.row), *rope = from.rope.at(location.page, location.row);
      entry = args.fetch(pool, segment, key += 4 * KEYS);
#pragma unroll 1
      for (int tile = 0; tile < min(segment.end - first, 4); ++tile)
        fill(tile == own_tile && location.exists(), latent, rope);
    }
  }
}

DEVICE void qk_warp(Shared& shared, const DecodeArgs& args, Plan<KEYS> plan, int warp) {
  PipelineState<STAGES> stage;
  const auto hand_on = [&] {
    __syncwarp();
    shared.scored[stage.index].arrive(lane_id() == 0);
    stage.advance();
  };

  for (Segment segment; plan.next(args, segment);) {
    u32 q[STEPS][4];
    shared.full[stage.index].wait(stage.parity);
    const u32 queries = shared_address(&shared.tiles[stage.index][min(lane_id() % 16, segment.rows - 1)]);
#pragma unroll
    for (int step = 0; step < STEPS; ++step) ldmatrix_x4(q[step], queries + lane_id() / 16 * 16 + 32 * step);
    hand_on();

    for (int left = segment.end - segment.begin; left > 0; --left) {
      shared.full[stage.index].wait(stage.parity);
      const u32 keys = shared_address(&shared.tiles[stage.index][8 * warp + lane_id() % 8]) + lane_id() / 8 * 16;
      const u32 present = shared.present[stage.index][warp] >> lane_id() % 4 * 2;
      float sums[4][4] = {}, scores[4];  // several, as each mma waits for the last into the same sum
#pragma unroll
      for (int step = 0; step < STEPS; step += 2) {
        u32 b[4];
        ldmatrix_x4(b, keys + 32 * step);
        mma<T>(sums[step % 4], q[step], b[0], b[1]);
        if (step + 1 < STEPS) mma<T>(sums[step % 4 + 1], q[step + 1], b[2], b[3]);
      }
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const float sum = (sums[0][i] + sums[1][i]) + (sums[2][i] + sums[3][i]);
        scores[i] = present >> i % 2 & 1 ? sum * (args.scale * LOG2_E) : minus_infinity();
      }
      shared.scores(stage.index, warp) = {scores[0], scores[1], scores[2], scores[3]};
      fence_proxy_async();  // a later copy overwrites them
      hand_on();
    }
  }
}

DEVICE void pv_warp(Shared& shared, const DecodeArgs& args, Plan<KEYS> plan, int warp) {
  PipelineState<STAGES> stage;
  const auto release = [&] {
    __syncwarp();
    shared.empty[stage.index].arrive(lane_id() == 0);
    stage.advance();
  };

  for (Segment segment; plan.next(args, segment);) {
    shared.scored[stage.index].wait(stage.parity);
    release();  // the queries
    Softmax softmax;
    float out[PV_COLUMNS / 2] = {}, factors[2];

    for (int left = segment.end - segment.begin; left > 0; --left) {
      shared.scored[stage.index].wait(stage.parity);
      const u32 present = *reinterpret_cast<const u32*>(shared.present[stage.index]);
      float scores[16];
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const float4 four = shared.scores(stage.index, i);
        scores[4 * i] = four.x, scores[4 * i + 1] = four.y, scores[4 * i + 2] = four.z, scores[4 * i + 3] = four.w;
      }
      softmax.update<true>(scores, factors);
      if (changes_any_row(factors)) scale_rows(out, factors);
#pragma unroll
      for (int step = 0; step < KEYS / 16; ++step) {
        const int key = 16 * step + lane_id() % 16;
        const void* row = shared.tiles[stage.index][key].latent + 2 * PV_COLUMNS * warp;
        const u32 values = shared_address(present >> key & 1 ? row : shared.zeros) + lane_id() / 16 * 16;
        u32 weights[4];
        pack_fragment<T>(weights, scores, step);
#pragma unroll
        for (int column = 0; column < PV_COLUMNS; column += 16) {
          u32 b[4];
          ldmatrix_x4_trans(b, values + 2 * column);
          mma<T>(&out[column / 2], weights, b[0], b[1]);
          mma<T>(&out[column / 2 + 4], weights, b[2], b[3]);
        }
      }
      release();
    }
    finish_rows(args, segment, 0, softmax, factors, warp == 0);
    scale_rows(out, factors);
    store_output(args, segment, 0, PV_COLUMNS * warp, PV_COLUMNS, out);
  }
}

extern "C" __global__ void __launch_bounds__(THREADS, 1)
decode_gather_sm90(const __grid_constant__ DecodeArgs args, const __grid_constant__ Pool pool) {
  extern __shared__ __align__(128) u8 memory[];
  Shared& shared = *reinterpret_cast<Shared*>(memory);
  if (const u32 stage = threadIdx.x; stage < STAGES)
    shared.full[stage].init(4), shared.scored[stage].init(4), shared.empty[stage].init(4);
  if (threadIdx.x < sizeof(shared.zeros) / 16) shared.zeros[threadIdx.x] = {};
  sync_barrier_init<CLUSTER>();
  pdl_wait();
  Plan<KEYS>::prefetch(args);
  Plan<KEYS> plan;
  plan.start(args);

  const int warp = warp_id();
  if (warp < 4) {
    set_registers<QK_REGISTERS>();
    qk_warp(shared, args, plan, warp);
  } else if (warp < 8) {
    set_registers<PV_REGISTERS>();
    pv_warp(shared, args, plan, warp - 4);
  } else {
    set_registers<PRODUCER_REGISTERS>();
    if (threadIdx.x == 8 * 32) plan.clear_splits(args);
    producer_warp(shared, args, pool, plan, warp - 8);
  }
}
