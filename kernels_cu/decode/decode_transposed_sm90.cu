// Decode on Hopper for few query rows, and for 8-bit caches: ROWS (32 or 64) query rows against tiles of 64 cached
// rows, one persistent block a multiprocessor.
//
// Both products are transposed, so that the cached rows are wgmma's first operand. That puts the query rows on its
// short axis, where few cost little; and it lets 8-bit rows be widened in registers (operands_sm90.cuh). Four
// warpgroups:
//   scorer    multiplies a tile's keys by the queries, and leaves softmax weights in the tile
//   2 mixers  each hold half the columns of the LATENT x ROWS float32 output, and add tile^T * weights
//   loader    steps through the plan (decode_plan.cuh), and refills the ring of tiles (tiles_sm90.cuh)
//
// With 32 rows on whole pages, registers stay free for decode_combine. This kernel's next launch can then start
// beside that, and plan and warm L2 while it waits.
//
// Shared memory: STAGES tiles, (LATENT + 64) * 2 bytes for each query row, and 7 KB of bookkeeping: up to 227 KB.
// Limits: LATENT 256 or 512, ROPE up to 64, T of 16 bits.
#define FETCHERS 4
#include "decode/operands_sm90.cuh"

constexpr int SCORER_BARRIER = 1;
constexpr int LOADER_REGISTERS = 40, MIXER_REGISTERS = ROWS == 64 ? 176 : STARTS_EARLY ? 128 : 144;
constexpr int SCORER_REGISTERS = 4 * REGISTERS - 2 * MIXER_REGISTERS - LOADER_REGISTERS;
static_assert((ROWS == 32 || ROWS == 64) && THREADS == 512 && CLUSTER == 1 && sizeof(T) == 2);

// From scorer to mixers, with a tile's weights.
struct Note {
  float rescale[ROWS];      // of what was summed before this tile, if `raised`
  float normalisers[ROWS];  // of what was summed with it, if it is a segment's last
  int raised;
  Barrier sent;
};

struct Shared {
  Tile tiles[STAGES];
  Queries queries;
  RowStates rows;
  Note notes[STAGES];
  Supply supply;
};
static_assert(sizeof(Shared) <= SHARED_BYTES);

// ---- Scorer

DEVICE void start_segment(Shared& shared, const DecodeArgs& args, const Segment& segment, float scale) {
  const u32 thread = recomputed(threadIdx.x);
#pragma unroll 1
  for (int row = thread / 4; row < ROWS; row += 32) {
    const float factor = shared.queries.load(args, segment, row, thread % 4);
    if (thread % 4 == 0) shared.rows.factor(row) = fmaxf(factor * scale, 1e-37f), shared.rows.top(row) = NO_SCORE;
  }
  fence_for_async_reads();
  sync_threads(SCORER_BARRIER, 128);
}

// Sets to -inf the scores that are not visible, whatever they held. visible(row) has a bit for each key of the tile.
template <class Visible> DEVICE void mask(Scores& scores, Visible visible) {
  const u32 thread = recomputed(threadIdx.x);
  u32 own = 0;  // the warp's keys, for this lane's row and the one 32 on
#pragma unroll 1
  for (int first = 0; first < ROWS; first += 32)
    own |= u32(u16(visible(first + thread % 32) >> thread / 32 * 16)) << first / 2;
#pragma unroll
  for (int i = 0; i < 2 * LANE_ROWS; ++i) {
    const u32 bits = __shfl_sync(ALL_LANES, own, i / 4 % 4 * 8 + thread % 4 * 2 + i % 2) >> thread % 32 / 4;
    if (!(bits >> (i / 16 * 16 + i / 2 % 2 * 8) & 1)) scores[i] = minus_infinity();
  }
}

DEVICE void store_weights(Tile& tile, const Scores& weights) {
  const u32 thread = recomputed(threadIdx.x);
  const u32 to =
      shared_address(tile.rope) + swizzled(thread % 32 / 16 * 8 + thread % 8, thread / 32 * 2 + thread / 8 % 2);
#pragma unroll
  for (int step = 0; step < ROWS / 16; ++step) {
    Fragment packed;
    pack_weights<Wide>(packed, weights, step);
    store_matrices_transposed(to + step * 16 * 128, packed);
  }
  fence_for_async_reads();
}

DEVICE void score(Shared& shared, const DecodeArgs& args, const Pool& pool) {
  Ring<STAGES> stage;
  shared.supply.agenda.for_each([&](const Segment& segment) {
    const float scale = fabsf(recomputed_float(args.scale)) * pool.scale * LOG2_E;  // the queries carry its sign
    start_segment(shared, args, segment, scale);
    const int begin = uniform(segment.begin), end = uniform(segment.end), length = uniform(segment.length);
    const int doubtful_key = uniform(args.first_doubtful_key(segment));
    TransposedSoftmax<SCORER_BARRIER> softmax = {shared.rows};

    for (int index = begin; index < end; ++index, stage.advance()) {
      Tile& tile = shared.tiles[stage.index];
      Note& note = shared.notes[stage.index];
      shared.supply.landed[stage.index].wait(stage.parity);
      if (BY_ROWS) fence_for_async_reads();  // cp.async's threads cannot
      const int count = length - index * KEYS;
      const Keys keys(tile, recomputed(threadIdx.x), count);
      Scores scores;
      keys.multiply(scores, tile, shared.queries, recomputed(threadIdx.x));

      if (SPARSE) {
        const u64 present = shared.supply.present[stage.parity][stage.index];
        if (agreed(~present)) mask(scores, [&](int) { return present; });
      } else if ((index + 1) * KEYS > doubtful_key) {
        mask(scores, [&](int row) { return args.visible_keys(segment, row, index * KEYS); });
      }
      const bool raised = softmax.update(scores, keys.gains, note.rescale);  // after which no warp reads the keys
      if (count < KEYS) tile.clear_stale_rows<Source::STALE_ROWS>(count);
      store_weights(tile, scores);

      if (threadIdx.x == 0) note.raised = raised && index > begin;
      if (index + 1 == end)
        softmax.finish([&](int row, float normaliser, float lse) {
          note.normalisers[row] = normaliser * pool.scale;
          args.store_lse(segment, row, lse);
        });
      note.sent.arrive();
    }
  });
}

// ---- Mixers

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
  const u32 thread = recomputed(threadIdx.x - 128);
#pragma unroll
  for (int i = 0; i < LANE_ROWS; ++i) {
    const int row = i / 2 * 8 + thread % 4 * 2 + i % 2;
    if (row >= segment.rows) break;
    float values[COLUMNS];
#pragma unroll
    for (int column = 0; column < COLUMNS; ++column)
      values[column] = out[column / 2][i / 2 * 4 + column % 2 * 2 + i % 2];
    store_floats<T, OUT_ALIGN>(args.result_row(segment, row) + thread / 4 * COLUMNS * sizeof(T), values);
  }
}

DEVICE void mix(Shared& shared, const DecodeArgs& args) {
  Ring<STAGES> stage;
  shared.supply.agenda.for_each([&](const Segment& segment) {
    Output out = {};
    for (int left = uniform(segment.end - segment.begin); left > 0; --left, stage.advance()) {
      Note& note = shared.notes[stage.index];
      note.sent.wait(stage.parity);
      if (agreed(note.raised)) scale_output(out, note.rescale);
#pragma unroll
      for (Scores& sums : out) pin(sums);
      add_values(out, shared.tiles[stage.index], recomputed(threadIdx.x - 128));
      if (left == 1) scale_output(out, note.normalisers);
      __syncwarp();
      shared.supply.freed[stage.index].arrive(lane_id() == 0);
    }
    store_output(args, segment, out);
    __syncwarp();
  });
}

// ---- Loader

DEVICE void load(Source& source) {
  source.start();
  for (Ring<STAGES> stage = {0, 1}; source.ready(); stage.advance()) source.fill(stage);
  if (BY_ROWS) await_copies();
}

extern "C" __global__ void __maxnreg__(REGISTERS)
decode_transposed_sm90(const __grid_constant__ DecodeArgs args, const __grid_constant__ Pool pool,
                       const __grid_constant__ PoolMaps maps) {
  extern __shared__ __align__(ATOM_BYTES) u8 memory[];
  Shared& shared = *reinterpret_cast<Shared*>(memory);
  const int warp = warp_id();
  Source source = {shared.tiles, shared.supply, args, pool, maps, warp - 12};

  if (threadIdx.x == 0) {
    source.prepare();
    for (Note& note : shared.notes) note.sent.init(128);
  }
  publish_barriers<CLUSTER>();
  if (warp == 4) source.warm_up();
  if (warp != 12 + Source::PLANNER) await_earlier_kernels();  // which does so in Agenda::start
  if (warp < 12 && !Snapshot::fits(args)) Plan<KEYS>::prefetch(args);

  if (warp < 4) {
    set_registers<SCORER_REGISTERS, REGISTERS>();
    score(shared, args, pool);
  } else if (warp < 12) {
    set_registers<MIXER_REGISTERS, REGISTERS>();
    mix(shared, args);
  } else {
    set_registers<LOADER_REGISTERS, REGISTERS>();
    load(source);
  }
}
