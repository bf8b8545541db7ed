// Sparse decode on Hopper for up to 16 heads and a 16-bit cache, with one persistent block per SM.
//
// So few heads leave only the gathering to be fast. wgmma's layout would take cp.async, behind which every use of
// shared memory has to queue. Here TMA loads whole rows instead, and the GEMMs are mma's, which takes any layout. The
// ring has tiles of 32 rows, nearly all of which are in flight. A segment's queries come as its first tile.
//   QK        each of its four warps holds Q in registers, and scores eight of a tile's keys
//   PV        each of its warps repeats the small softmax, and holds a quarter of the output's columns
//   producer  each of its warps loads the rows that one QK warp scores
// Every warp steps through the plan (decode_plan.cuh) by itself.
//
// Shared memory: STAGES tiles of 32 * (2 * LATENT + 128) bytes, and 1 KB of bookkeeping.
// Limits: LATENT is 256 or 512; ROPE up to 64; the cache and T have the same 16-bit type.
// Parameters: those of decode_args.cuh; STAGES; CLUSTER (1); THREADS; SHARED_BYTES.
#include "decode/decode_plan.cuh"
#include "decode/decode_store.cuh"
#include "ptx/sm90.cuh"

constexpr int KEYS = 32, STEPS = (LATENT + ROPE) / 16, PV_COLUMNS = LATENT / 4;
constexpr int AT_ONCE = 4;  // rows whose loads a producer warp issues together
constexpr int QK_REGISTERS = 224, PV_REGISTERS = 160, PRODUCER_REGISTERS = 120;
static_assert(SPARSE && ROWS == 16 && THREADS == 384 && CLUSTER == 1 && is_same<LATENT_T, T> && POOL_ALIGN == 16);

// For each cache, views as [page][row][128-byte line][16-bit column]. A box is one row.
struct RowMaps {
  TensorMap latent[2], rope[2];
};

// A row is an odd number of lines of 128 bytes, the last for its RoPE key. TMA swizzles each line by its address, so
// eight rows have any one piece in different banks. Padding would do that too, but a copy that is not aligned to lines
// takes more than twice the requests to L2. Only the queries are padded.
constexpr int LINES = LATENT / 64 + 1, ROW_BYTES = 128 * LINES, QUERY_PITCH = ROW_BYTES + 16;
DEVICE u32 piece_offset(u32 row, u32 line, u32 piece) { return swizzled(row * LINES + line, piece); }

struct Shared {
  u8 tiles[STAGES][KEYS * ROW_BYTES];
  u8 present[STAGES][4];  // a bit for each row that exists; the others are zeros
  Mbarrier full[STAGES];
  Mbarrier scored[STAGES], empty[STAGES];  // every lane arrives, since racecheck does not let one speak for its warp
  Plan<KEYS> plan;  // at its start

  // A QK warp's scores overwrite its RoPE keys. Each PV lane reads what the QK lane of the same number wrote.
  DEVICE float4& scores(u32 stage, int warp) {
    const u32 offset = piece_offset(8 * warp + lane_id() / 4, LINES - 1, lane_id() % 4 * 2);
    return reinterpret_cast<float4&>(tiles[stage][offset]);
  }
};
static_assert(sizeof(Shared) <= SHARED_BYTES);

DEVICE void producer_warp(Shared& shared, const DecodeArgs& args, const Pool& pool, const RowMaps& maps,
                          Plan<KEYS> plan, int warp) {
  PipelineState<STAGES> stage = {0, 1};
  const int own_row = 8 * warp + lane_id() % 8;  // each eight lanes look up another of four tiles

  for (Segment segment; plan.next(args, segment);) {
    if (warp == 0 && lane_id() == 0) plan.record_split(args, segment);
    int key = (segment.begin + lane_id() / 8) * KEYS + own_row;
    TableEntry entry = args.fetch(pool, segment, key);

    const int rows = clamp(segment.rows - 8 * warp, 0, 8), query = args.first_row(segment) + own_row;
    const u32 queries = shared_address(shared.tiles[stage.index]) + own_row * QUERY_PITCH;
    shared.empty[stage.index].wait(stage.parity);
    if (lane_id() == 0) shared.full[stage.index].arrive_expect_tx(rows * 2 * (LATENT + ROPE));
    __syncwarp();
    if (lane_id() < rows) {
      bulk_load(queries, args.row_of(args.q_latent, query), 2 * LATENT, shared.full[stage.index]);
      if (ROPE) bulk_load(queries + 2 * LATENT, args.row_of(args.q_rope, query), 2 * ROPE, shared.full[stage.index]);
    }
    __syncwarp();
    stage.advance();

    for (int first = segment.begin; first < segment.end; first += 4) {
      const RowLocation own = args.locate(pool, segment, key, entry);
      const u32 present = __ballot_sync(FULL_MASK, own.exists());
      entry = args.fetch(pool, segment, key += 4 * KEYS);
#pragma unroll 1
      for (int tile = 0; tile < min(segment.end - first, 4); ++tile, stage.advance()) {
        const int cache = warp_uniform(args.extra_column(segment, (first + tile) * KEYS) >= 0);
        const u32 to = shared_address(shared.tiles[stage.index]) + 8 * warp * ROW_BYTES;
        Mbarrier& full = shared.full[stage.index];
        shared.empty[stage.index].wait(stage.parity);
        if (lane_id() == 0) {
          shared.present[stage.index][warp] = present >> 8 * tile;
          full.arrive_expect_tx(8 * (ROPE ? ROW_BYTES : 2 * LATENT));
        }
#pragma unroll 1
        for (int row = 0; row < 8; row += AT_ONCE) {
          int pages[AT_ONCE], rows[AT_ONCE];
#pragma unroll
          for (int i = 0; i < AT_ONCE; ++i) {
            pages[i] = __shfl_sync(FULL_MASK, own.page, 8 * tile + row + i);
            rows[i] = __shfl_sync(FULL_MASK, own.row, 8 * tile + row + i);
          }
          if (!elect_one()) continue;
#pragma unroll
          for (int i = 0; i < AT_ONCE; ++i) {
            const u32 at = to + (row + i) * ROW_BYTES;
            tma_load_4d(at, maps.latent[cache], rows[i], pages[i], full);
            if (ROPE) tma_load_4d(at + 2 * LATENT, maps.rope[cache], rows[i], pages[i], full);
          }
        }
        __syncwarp();
      }
    }
  }
}

DEVICE void qk_warp(Shared& shared, const DecodeArgs& args, Plan<KEYS> plan, int warp) {
  PipelineState<STAGES> stage;
  const auto hand_on = [&] {
    shared.scored[stage.index].arrive();
    stage.advance();
  };

  for (Segment segment; plan.next(args, segment);) {
    u32 q[STEPS][4];
    shared.full[stage.index].wait(stage.parity);
    const u32 queries = shared_address(shared.tiles[stage.index]) + min(lane_id() % 16, segment.rows - 1) * QUERY_PITCH;
#pragma unroll
    for (int step = 0; step < STEPS; ++step) ldmatrix_x4(q[step], queries + lane_id() / 16 * 16 + 32 * step);
    hand_on();

    for (int left = segment.end - segment.begin; left > 0; --left) {
      shared.full[stage.index].wait(stage.parity);
      const u32 keys = shared_address(shared.tiles[stage.index]) + 8 * warp * ROW_BYTES;
      const u32 present = shared.present[stage.index][warp] >> lane_id() % 4 * 2;
      float sums[4][4] = {}, scores[4];  // several, as each mma waits for the last into the same sum
#pragma unroll
      for (int step = 0; step < STEPS; step += 2) {
        u32 b[4];
        ldmatrix_x4(b, keys + (piece_offset(lane_id() % 8, step / 4, lane_id() / 8) ^ step % 4 * 32));
        mma<T>(sums[step % 4], q[step], b[0], b[1]);
        if (step + 1 < STEPS) mma<T>(sums[step % 4 + 1], q[step + 1], b[2], b[3]);
      }
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const float sum = (sums[0][i] + sums[1][i]) + (sums[2][i] + sums[3][i]);
        scores[i] = present >> i % 2 & 1 ? sum * (args.scale * LOG2_E) : minus_infinity();
      }
      __syncwarp();
      shared.scores(stage.index, warp) = {scores[0], scores[1], scores[2], scores[3]};
      fence_proxy_async();  // a later copy overwrites them
      hand_on();
    }
  }
}

DEVICE void pv_warp(Shared& shared, const DecodeArgs& args, Plan<KEYS> plan, int warp) {
  PipelineState<STAGES> stage;
  const auto release = [&] {
    shared.empty[stage.index].arrive();
    stage.advance();
  };

  for (Segment segment; plan.next(args, segment);) {
    shared.scored[stage.index].wait(stage.parity);
    release();  // the queries
    Softmax softmax;
    float out[PV_COLUMNS / 2] = {}, factors[2];

    for (int left = segment.end - segment.begin; left > 0; --left) {
      shared.scored[stage.index].wait(stage.parity);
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
        const u32 values = shared_address(shared.tiles[stage.index]) + 16 * step * ROW_BYTES;
        u32 weights[4];
        pack_fragment<T>(weights, scores, step);
#pragma unroll
        for (int column = 0; column < PV_COLUMNS; column += 16) {
          u32 b[4];
          const u32 line = PV_COLUMNS / 64 * warp + column / 64;
          ldmatrix_x4_trans(b, values + piece_offset(lane_id() % 16, line, column % 64 / 8 + lane_id() / 16));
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
decode_gather_sm90(const __grid_constant__ DecodeArgs args, const __grid_constant__ Pool pool,
                   const __grid_constant__ RowMaps maps) {
  extern __shared__ __align__(ATOM_BYTES) u8 memory[];
  Shared& shared = *reinterpret_cast<Shared*>(memory);
  if (const u32 stage = threadIdx.x; stage < STAGES)
    shared.full[stage].init(4), shared.scored[stage].init(128), shared.empty[stage].init(128);
  if (threadIdx.x <= EXTRA_CACHE) maps.latent[threadIdx.x].prefetch();
  if (threadIdx.x <= EXTRA_CACHE && ROPE) maps.rope[threadIdx.x].prefetch();
  pdl_wait();
  Plan<KEYS>::prefetch(args);
  const int warp = warp_id();
  if (warp == 0) {
    Plan<KEYS> plan;
    plan.start(args);
    if (lane_id() == 0) shared.plan = plan, plan.clear_splits(args);
  }
  sync_barrier_init<CLUSTER>();

  if (warp < 4) {
    set_registers<QK_REGISTERS>();
    qk_warp(shared, args, shared.plan, warp);
  } else if (warp < 8) {
    set_registers<PV_REGISTERS>();
    pv_warp(shared, args, shared.plan, warp - 4);
  } else {
    set_registers<PRODUCER_REGISTERS>();
    producer_warp(shared, args, pool, maps, shared.plan, warp - 8);
  }
}
