// Decode on Hopper for few query rows, and for 8-bit caches: ROWS (32 or 64) query rows against tiles of 64 cached
// rows, with one persistent block per SM.
//
// Both GEMMs are transposed, so that the cached rows are wgmma's A operand. That puts the query rows on the N axis,
// where few cost little, and lets 8-bit rows be dequantised in registers (operands_sm90.cuh). Four warpgroups:
//   QK        computes K Q^T and the softmax for a tile, and writes the weights P into that tile
//   2 x PV    each holds half the latent columns of the LATENT x ROWS float32 output, and adds V^T P^T
//   producer  steps through the plan (decode_plan.cuh), and refills the KV pipeline (tiles_sm90.cuh)
//
// With 64 rows the QK warpgroup sets the pace. It hands over a tile's weights late, as K Q^T of the next tile ends, so
// that V^T P^T runs during its softmax and does not compete with it for the tensor cores.
//
// With 32 rows and TMA loads, the SM has registers left for decode_combine. This kernel's next launch can then start
// beside that (PDL), and plan and warm L2 while it waits.
//
// Shared memory: STAGES tiles, (LATENT + 64) * 2 bytes for each query row, and up to 5 KB of bookkeeping: up to 227 KB.
// Limits: LATENT is 256 or 512; ROPE up to 64; T has 16 bits; no max_logits.
// Parameters: those of decode_args.cuh and tiles_sm90.cuh; REGISTERS (per thread, at launch); FP8_QUERIES (see
// queries_sm90.cuh); CLUSTER (1); THREADS; SHARED_BYTES.
#define PRODUCER_WARPS 4
#define QUERIES_IN_RING 0
#define RELEASING_LANES (BY_ROWS ? 32 : 1)  // racecheck follows cp.async, and lets no lane speak for its warp
#include "decode/operands_sm90.cuh"

constexpr int QK_BARRIER = 1;
constexpr bool HANDS_OVER_LATE = ROWS == 64;
constexpr int PRODUCER_REGISTERS = 40, PV_REGISTERS = ROWS == 64 ? 176 : BY_ROWS ? 144 : 128;
constexpr int QK_REGISTERS = 4 * REGISTERS - 2 * PV_REGISTERS - PRODUCER_REGISTERS;
static_assert((ROWS == 32 || ROWS == 64) && THREADS == 512 && CLUSTER == 1 && sizeof(T) == 2);

// Factors for the rows of the output, sent from the QK to the PV warpgroups with each tile's weights.
struct RowScales {
  float rescale[ROWS];      // applied before this tile's P V, if a row_max was `raised`
  float normalisers[ROWS];  // applied after it, if the tile is a segment's last
  int raised;
  Mbarrier full;
};

struct Shared {
  Tile tiles[STAGES];
  Queries queries;
  RowStates rows;
  RowScales row_scales[STAGES];
  KvPipeline pipeline;
};
static_assert(sizeof(Shared) <= SHARED_BYTES && sizeof(Queries) >= ENTRY_BYTES);

// ---- QK warpgroup

DEVICE void start_segment(Shared& shared, const DecodeArgs& args, const Segment& segment, float scale, bool is_first) {
  const u32 thread = no_hoist(threadIdx.x);
  if (!is_first && segment.begin) {  // the next piece, for the same queries
    if (thread < ROWS) shared.rows.row_max(thread) = INITIAL_MAX;
    named_barrier_sync(QK_BARRIER, 128);
    return;
  }
#pragma unroll 1
  for (int row = thread / 4; row < ROWS; row += 32) {
    const float factor = shared.queries.load(args, segment, row, thread % 4);
    if (thread % 4 == 0)
      shared.rows.factor(row) = fmaxf(factor * scale, 1e-37f), shared.rows.row_max(row) = INITIAL_MAX;
  }
  fence_proxy_async();
  named_barrier_sync(QK_BARRIER, 128);
}

// Sets masked scores to -inf, even if they were NaN. visible(row) has a bit for each key of the tile.
template <class Visible> DEVICE void mask(Scores& scores, Visible visible) {
  const u32 thread = no_hoist(threadIdx.x);
  u32 own = 0;  // bits of the warp's 16 keys, for this lane's row and the row 32 further on
#pragma unroll 1
  for (int first = 0; first < ROWS; first += 32)
    own |= u32(u16(visible(first + thread % 32) >> thread / 32 * 16)) << first / 2;
#pragma unroll
  for (int i = 0; i < 2 * LANE_ROWS; ++i) {
    const u32 bits = __shfl_sync(FULL_MASK, own, i / 4 % 4 * 8 + thread % 4 * 2 + i % 2) >> thread % 32 / 4;
    if (!(bits >> (i / 16 * 16 + i / 2 % 2 * 8) & 1)) scores[i] = minus_infinity();
  }
}

DEVICE void store_weights(Tile& tile, const Scores& weights) {
  const u32 thread = no_hoist(threadIdx.x);
  const u32 to =
      tile.weights() + swizzled(thread % 32 / 16 * 8 + thread % 8, thread / 32 * 2 + thread / 8 % 2);
#pragma unroll
  for (int step = 0; step < ROWS / 16; ++step) {
    Fragment packed;
    pack_fragment<MmaType>(packed, weights, step);
    stmatrix_x4_trans(to + step * 16 * 128, packed);
  }
}

DEVICE void qk_warpgroup(Shared& shared, const DecodeArgs& args, const Pool& pool) {
  PipelineState<STAGES> stage;
  bool is_first = true;
  shared.pipeline.scheduler.for_each([&](const Segment& segment) {
    const float scale = fabsf(no_hoist_float(args.scale)) * pool.scale * LOG2_E;  // the queries carry its sign
    start_segment(shared, args, segment, scale, is_first);
    is_first = false;
    shared.pipeline.note_queries();
    const int begin = warp_uniform(segment.begin), end = warp_uniform(segment.end),
              length = warp_uniform(segment.length);
    const int mask_from = warp_uniform(args.first_masked_key(segment));
    TransposedSoftmax<QK_BARRIER> softmax = {shared.rows};

    for (int index = begin; index < end; ++index, stage.advance()) {
      Tile& tile = shared.tiles[stage.index];
      RowScales& scales = shared.row_scales[stage.index];
      bool unsent = index > begin;
      const auto hand_over = [&] {
        if (HANDS_OVER_LATE) shared.row_scales[stage.index ? stage.index - 1 : STAGES - 1].full.arrive(unsent);
        unsent = false;
      };
      if (!HANDS_OVER_LATE || !shared.pipeline.full[stage.index].test_wait(stage.parity)) {
        hand_over();  // do not keep the PV warpgroups waiting while this one is idle
        shared.pipeline.full[stage.index].wait(stage.parity);
      }
      if (BY_ROWS) fence_proxy_async();  // the threads that issued cp.async cannot fence it themselves
      const int count = length - index * KEYS;
      const Keys keys(tile, no_hoist(threadIdx.x), count);
      Scores scores;
      keys.wgmma_qk(scores, tile, shared.queries, no_hoist(threadIdx.x), [&] { softmax.load_states(), hand_over(); });

      if (SPARSE) {
        const u64 present = shared.pipeline.present[stage.parity][stage.index];
        if (warp_any(~present)) mask(scores, [&](int) { return present; });
      } else if ((index + 1) * KEYS > mask_from) {
        mask(scores, [&](int row) { return args.visible_keys(segment, row, index * KEYS); });
      }
      const bool raised = softmax.update(scores, keys.key_scales, scales.rescale);  // no warp reads the keys after this
      store_weights(tile, scores);
      if (count < KEYS) tile.clear_stale_rows<Producer::STALE_ROWS>(count);

      if (threadIdx.x == 0) scales.raised = raised && index > begin;
      if (index + 1 == end)
        softmax.finish([&](int row, float normaliser, float lse) {
          scales.normalisers[row] = normaliser * pool.scale * args.finish_row(segment, row, lse, true);
        });
      scales.full.arrive(!HANDS_OVER_LATE || index + 1 == end);
    }
  });
}

// ---- PV warpgroups

DEVICE void scale_output(Output& out, const float (&factors)[ROWS]) {
#pragma unroll
  for (int first = 0; first < 2 * LANE_ROWS; first += 4) {
    const float2 pair = lane_pair(factors, first / 4);
#pragma unroll
    for (Scores& sums : out)
      sums[first] *= pair.x, sums[first + 1] *= pair.y, sums[first + 2] *= pair.x, sums[first + 3] *= pair.y;
  }
}

DEVICE void store_output(const DecodeArgs& args, const Segment& segment, const Output& out) {
  const u32 thread = no_hoist(threadIdx.x - 128);
  const int rows = warp_uniform(segment.rows);
  u64 address = 0;  // of one of 32 rows, since finding it takes a division
#pragma unroll
  for (int i = 0; i < LANE_ROWS; ++i) {
    if (i / 2 * 8 >= rows) break;
    if (i % 8 == 0) address = u64(args.result_row(segment, 4 * i + thread % 32));
    const int row = i / 2 * 8 + thread % 4 * 2 + i % 2;
    char* to = reinterpret_cast<char*>(__shfl_sync(FULL_MASK, address, row));
    float values[COLUMNS];
#pragma unroll
    for (int column = 0; column < COLUMNS; ++column)
      values[column] = out[column / 2][i / 2 * 4 + column % 2 * 2 + i % 2];
    if (row < rows) args.store_result(segment, to, thread / 4 * COLUMNS, values);
  }
}

DEVICE void pv_warpgroup(Shared& shared, const DecodeArgs& args) {
  PipelineState<STAGES> stage;
  shared.pipeline.scheduler.for_each([&](const Segment& segment) {
    Output out = {};
    for (int left = warp_uniform(segment.end - segment.begin); left > 0; --left, stage.advance()) {
      RowScales& scales = shared.row_scales[stage.index];
      scales.full.wait(stage.parity);
      fence_proxy_async();  // for the weights; here, where there is time for it
      if (warp_any(scales.raised)) scale_output(out, scales.rescale);
#pragma unroll
      for (Scores& sums : out) fence_operands(sums);
      wgmma_pv(out, shared.tiles[stage.index], no_hoist(threadIdx.x - 128));
      if (left == 1) scale_output(out, scales.normalisers);
      __syncwarp();
      shared.pipeline.empty[stage.index].arrive(lane_id() < RELEASING_LANES);
    }
    store_output(args, segment, out);
    __syncwarp();
  });
}

// ---- Producer warpgroup

DEVICE void load(Producer& producer) {
  producer.start();
  for (PipelineState<STAGES> stage = {0, 1}; producer.ready(); stage.advance())
    producer.locate(), producer.fill(stage);
  if (BY_ROWS) cp_async_wait_all();
}

extern "C" __global__ void __maxnreg__(REGISTERS)
decode_transposed_sm90(const __grid_constant__ DecodeArgs args, const __grid_constant__ Pool pool,
                       const __grid_constant__ PoolMaps maps) {
  extern __shared__ __align__(ATOM_BYTES) u8 memory[];
  Shared& shared = *reinterpret_cast<Shared*>(memory);
  const int warp = warp_id();
  Producer producer = {shared.tiles, shared.pipeline, args, pool, maps, warp - 12};

  if (threadIdx.x == 0) {
    producer.prepare();
    for (RowScales& scales : shared.row_scales) scales.full.init(128);
  }
  producer.enter(&shared.queries);

  if (warp < 4) {
    set_registers<QK_REGISTERS, REGISTERS>();
    qk_warpgroup(shared, args, pool);
  } else if (warp < 12) {
    set_registers<PV_REGISTERS, REGISTERS>();
    pv_warpgroup(shared, args);
  } else {
    set_registers<PRODUCER_REGISTERS, REGISTERS>();
    load(producer);
  }
}
