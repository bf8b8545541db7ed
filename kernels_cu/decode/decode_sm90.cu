// Decode on Hopper for many query rows and 16-bit caches: 64 query rows against tiles of 64 cached rows, with one
// persistent block per SM. decode_transposed_sm90.cu and decode_gather_sm90.cu take the other cases.
//
// Three warpgroups:
//   QK      holds Q in registers, computes Q K^T and the softmax for a tile, and writes the weights P into that tile
//   2 x PV  each holds half the columns of the 64 x LATENT float32 output, and adds P V
// Between their wgmmas the PV warpgroups also act as the producer: they step through the plan (decode_plan.cuh) and
// refill the KV pipeline (tiles_sm90.cuh). There are no registers for a fourth warpgroup.
//
// With Q in registers, shared memory is left to whole tiles, and Q K^T reads half as much from it. The QK warpgroup
// hands over a tile's weights late, during Q K^T of the next tile, so that P V keeps the tensor cores busy during its
// softmax. With CLUSTER = 2, two blocks take 128 rows of one sequence and multicast every load, which halves the
// traffic from L2.
//
// With BY_ROWS the PV warps issue a tile's cp.async, and any other use of shared memory queues behind that burst. So
// it is made under Q K^T, which needs none: the weights are handed over as it starts, and the PV warps then refill the
// previous stage before they multiply. A segment's queries come through the ring, and TMA stores its predecessor's
// output from the same stage.
//
// Shared memory: STAGES tiles of (LATENT + 64) * 128 bytes, 10 KB of queries and 1 KB of bookkeeping: all 227 KB at 512
// + 64.
// Limits: LATENT is 256 or 512; ROPE up to 64; the cache and T have the same 16-bit type.
// Parameters: those of decode_args.cuh and tiles_sm90.cuh; CLUSTER; THREADS; SHARED_BYTES.
#define PRODUCER_WARPS 8
#define QUERIES_IN_RING BY_ROWS
#define RELEASING_LANES 1
#include "decode/decode_store.cuh"
#include "decode/tiles_sm90.cuh"

constexpr int PV_COLUMNS = LATENT / 2;
constexpr int QK_BARRIER = 1;
// ptxas does not let wgmma use 26 of a thread's registers. That leaves the QK warpgroup room for the scores and all of
// Q's latent columns but the last 16, which stay in shared memory with the RoPE columns.
constexpr int QK_REGISTERS = 184, PV_REGISTERS = 160, Q_REGISTER_COLUMNS = LATENT - 16;
static_assert(ROWS == 64 && THREADS == 384 && is_same<LATENT_T, T> && sizeof(T) == 2);

// A factor for each row of the output, sent from the QK to the PV warpgroups. One set comes with each tile's weights,
// to rescale the output so far, and one after a segment's last tile, to normalise it.
struct RowScales {
  float factors[ROWS];
  Mbarrier full, empty;
};

struct Shared {
  Tile tiles[STAGES];
  u8 q_rope[ROWS * 128], q_last[ROWS * 32];
  RowScales row_scales[2];
  KvPipeline pipeline;
};
static_assert(sizeof(Shared) <= SHARED_BYTES && sizeof(Shared::q_rope) >= ENTRY_BYTES);

// ---- QK warpgroup

using Queries = u32[LATENT / 16][4];

// Loads the warp's 16 rows in whole cache lines, then turns them into wgmma fragments, 64 columns at a
// time, through its own rows of `q_rope`. The RoPE columns come last and stay there.
DEVICE void load_queries(Queries& q, Shared& shared, const DecodeArgs& args, const Segment& segment) {
  constexpr int ATOMS = LATENT / 64;
  const int thread = no_hoist(threadIdx.x), first_row = thread / 32 * 16, lane = thread % 32, piece = lane % 8;
  const int last_row = args.tokens * args.heads - 1;  // the second block of a cluster may have none of its own
  uint4 lines[ATOMS + 1][4] = {};
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    // Rows after the last repeat it, since a branch would serialise the loads.
    const int row = min(args.first_row(segment) + min(first_row + 4 * i + lane / 8, segment.rows - 1), last_row);
    const uint4* latent = reinterpret_cast<const uint4*>(args.row_of(args.q_latent, row));
    const uint4* rope = reinterpret_cast<const uint4*>(args.row_of(args.q_rope, row));
#pragma unroll
    for (int atom = 0; atom < ATOMS; ++atom) lines[atom][i] = latent[8 * atom + piece];
    if (8 * piece < ROPE) lines[ATOMS][i] = rope[piece];
  }
#pragma unroll
  for (int atom = 0; atom <= ATOMS; ++atom) {
    const u32 signs = args.scale < 0.f ? 0x80008000 : 0;
#pragma unroll
    for (uint4& line : lines[atom]) line = {line.x ^ signs, line.y ^ signs, line.z ^ signs, line.w ^ signs};
    __syncwarp();
#pragma unroll
    for (int i = 0; i < 4; ++i)
      *reinterpret_cast<uint4*>(shared.q_rope + swizzled(first_row + 4 * i + lane / 8, piece)) = lines[atom][i];
    __syncwarp();
#pragma unroll
    for (int step = 0; step < 4 && atom < ATOMS; ++step)
      ldmatrix_x4(q[4 * atom + step],
                  shared_address(shared.q_rope) + swizzled(first_row + lane % 16, 2 * step + lane / 16));
  }
  stmatrix_x4(shared_address(shared.q_last) + unswizzled_offset(first_row + lane % 16, lane / 16),
              q[Q_REGISTER_COLUMNS / 16]);
  fence_proxy_async();
  named_barrier_sync(QK_BARRIER, 128);
}

// In place of the eight PV warps.
DEVICE void release_queries(Shared& shared, PipelineState<STAGES> stage) {
  __syncwarp();
  shared.pipeline.empty[stage.index].arrive_many(2, lane_id() == 0);
}

// As load_queries, where the producer has copied them into a tile.
DEVICE void take_queries(Queries& q, Shared& shared, const DecodeArgs& args, PipelineState<STAGES> stage) {
  const int thread = no_hoist(threadIdx.x), first_row = thread / 32 * 16, lane = thread % 32;
  const Tile& tile = shared.tiles[stage.index];
  const u32 signs = args.scale < 0.f ? 0x80008000 : 0;
  shared.pipeline.full[stage.index].wait(stage.parity);
#pragma unroll
  for (int i = 0; i < 4 && ROPE; ++i) {
    const int piece = first_row * 8 + 32 * i + lane;
    const uint4 line = reinterpret_cast<const uint4*>(tile.rope)[piece];
    reinterpret_cast<uint4*>(shared.q_rope)[piece] = {line.x ^ signs, line.y ^ signs, line.z ^ signs, line.w ^ signs};
  }
  const u32 own = shared_address(tile.latent) + Tile::piece_offset(first_row + lane % 16, lane / 16);
#pragma unroll
  for (int step = 0; step < LATENT / 16; ++step) ldmatrix_x4(q[step], (own ^ step % 4 * 32) + step / 4 * ATOM_BYTES);
#pragma unroll
  for (int i = 0; i < LATENT / 4; ++i) q[i / 4][i % 4] ^= signs;
  stmatrix_x4(shared_address(shared.q_last) + unswizzled_offset(first_row + lane % 16, lane / 16),
              q[Q_REGISTER_COLUMNS / 16]);
  release_queries(shared, stage);
  fence_proxy_async();
  named_barrier_sync(QK_BARRIER, 128);
}

// scores = Q K^T. `hand_over` is called shortly before the last wgmmas are issued, or with BY_ROWS after the first.
template <class Callback>
DEVICE void wgmma_qk(float (&scores)[32], const Queries& q, Shared& shared, PipelineState<STAGES> stage,
                     Callback hand_over) {
  const Tile& tile = shared.tiles[stage.index];
  const SmemDesc keys(shared_address(tile.latent), Tile::ROW_GROUP_BYTES),
      keys_rope(shared_address(tile.rope), ATOM_BYTES);
  const SmemDesc q_rope(shared_address(shared.q_rope), ATOM_BYTES);
  if (BY_ROWS) fence_proxy_async();  // the threads that issued cp.async cannot fence it themselves
  wgmma_fence();
#pragma unroll
  for (int column = 0; column < Q_REGISTER_COLUMNS; column += 16) {
    wgmma<T, K_MAJOR>(scores, q[column / 16], keys.at(Tile::byte_offset(2 * column)), column == 0);
    if (column == (BY_ROWS ? 0 : Q_REGISTER_COLUMNS - 48)) hand_over();
  }
  wgmma<T, K_MAJOR>(scores, unswizzled_desc(shared_address(shared.q_last)),
                    keys.at(Tile::byte_offset(2 * Q_REGISTER_COLUMNS)));
#pragma unroll
  for (int column = 0; column < ROPE; column += 16)
    wgmma<T, K_MAJOR>(scores, q_rope.at(2 * column), keys_rope.at(2 * column));
  wgmma_commit_and_wait(scores);
}

DEVICE void store_weights(Tile& tile, const float (&weights)[32]) {
  const u32 thread = SPARSE ? no_hoist(threadIdx.x) : threadIdx.x;
  const u32 address = tile.weights() + swizzled(thread / 32 * 16 + thread % 16, thread % 32 / 16);
#pragma unroll
  for (int step = 0; step < KEYS / 16; ++step) {
    u32 packed[4];
    pack_fragment<T>(packed, weights, step);
    stmatrix_x4(address ^ 32 * step, packed);
  }
  fence_proxy_async();
}

DEVICE void qk_warpgroup(Shared& shared, const DecodeArgs& args, int first_row) {
  const float scale = fmaxf(fabsf(args.scale) * LOG2_E, 1e-37f);  // the queries carry its sign
  PipelineState<STAGES> stage;
  PipelineState<2> slot;
  bool unsent = false;
  const auto write_scales = [&](const float (&factors)[2]) {
    shared.row_scales[slot.index].empty.wait(slot.parity ^ 1);
#pragma unroll
    for (int half = 0; half < 2; ++half)
      if (lane_id() % 4 == 0) shared.row_scales[slot.index].factors[first_row + fragment_row(half)] = factors[half];
    slot.advance();
    unsent = true;
  };
  const auto send_scales = [&] {
    shared.row_scales[slot.index ^ 1].full.arrive(unsent);
    unsent = false;
  };

  Queries q;  // which stay for the next piece of the same pass
  bool is_first = true;
  shared.pipeline.scheduler.for_each([&](const Segment& segment) {
    if (BY_ROWS) take_queries(q, shared, args, stage), stage.advance();
    else if (is_first || warp_uniform(segment.begin) == 0) load_queries(q, shared, args, segment);
    is_first = false;
    shared.pipeline.note_queries();
    const int end = warp_uniform(segment.end), mask_from = warp_uniform(args.first_masked_key(segment));
    Softmax softmax;
    float factors[2];

    for (int index = warp_uniform(segment.begin); index < end; ++index, stage.advance()) {
      Tile& tile = shared.tiles[stage.index];
      if (!shared.pipeline.full[stage.index].test_wait(stage.parity)) {
        send_scales();  // do not keep the PV warpgroups waiting while this one is idle
        shared.pipeline.full[stage.index].wait(stage.parity);
      }
      float scores[32];
      wgmma_qk(scores, q, shared, stage, send_scales);
      named_barrier_sync(QK_BARRIER, 128);  // no warp reads the tile's keys any more

      if (SPARSE) {
        const u64 present = shared.pipeline.present[stage.parity][stage.index];
        if (~present) mask_scores(scores, 0, present), mask_scores(scores, 1, present);
      } else if ((index + 1) * KEYS > mask_from) {
#pragma unroll
        for (int half = 0; half < 2; ++half)
          mask_scores(scores, half,
                      args.visible_keys(segment, no_hoist(first_row + fragment_row(half)), index * KEYS));
        tile.clear_stale_rows<Producer::STALE_ROWS>(min(segment.length - index * KEYS, KEYS));
      }
      softmax.update<true, BY_ROWS>(scores, factors, scale);
      write_scales(factors);
      store_weights(tile, scores);
    }
    send_scales();

    finish_rows(args, segment, first_row, softmax, factors);
    write_scales(factors);
    send_scales();
  });
  if (!BY_ROWS) return;
  shared.pipeline.empty[stage.index].wait(stage.parity ^ 1);  // no phase may pass unseen, and no fill awaits this one
  release_queries(shared, stage);  // there are no more, but the last output leaves through this stage
}

// ---- PV warpgroups

// Stores a PV warp's 16-bit results by TMA, through the eight rows of `tile` that the same warp will fill next.
DEVICE void store_through(Tile& tile, const DecodeArgs& args, const Segment& segment,
                          const float (&out)[PV_COLUMNS / 2]) {
  constexpr int PITCH = 2 * PV_COLUMNS + 32, IN_LATENT = Tile::ROW_GROUP_BYTES / PITCH;
  static_assert((15 - IN_LATENT) * PITCH + 2 * PV_COLUMNS <= ATOM_BYTES);
  const u32 thread = no_hoist(threadIdx.x) - 128, warp = thread / 32, row = thread % 16;
  const u32 own = row < IN_LATENT ? shared_address(tile.latent[warp]) + row * PITCH
                                  : shared_address(tile.rope) + warp * ATOM_BYTES + (row - IN_LATENT) * PITCH;
#pragma unroll
  for (int step = 0; step < PV_COLUMNS / 16; ++step) {
    u32 packed[4];
    pack_fragment<T>(packed, out, step);
    stmatrix_x4(own + (thread & 16) + 32 * step, packed);
  }
  fence_proxy_async();
  __syncwarp();
  if (const int at = warp % 4 * 16 + row; thread % 32 < 16 && at < segment.rows)
    bulk_store(args.result_row(segment, at) + warp / 4 * 2 * PV_COLUMNS, own, 2 * PV_COLUMNS);
  tma_store_wait_read();
  __syncwarp();
}

DEVICE void pv_warpgroup(Shared& shared, const DecodeArgs& args, Producer producer, int first_row, int half) {
  const int first_column = half * PV_COLUMNS;
  producer.start();
#pragma unroll 1
  for (u32 first = 0; producer.ready() && first < STAGES + BY_ROWS; ++first) {
    producer.locate();
    if (BY_ROWS && first == STAGES) break;
    producer.fill({first, 1});
  }
  PipelineState<STAGES> stage;  // with BY_ROWS, until it is refilled, the one before the tile's
  struct {
    u32 received : 2, tiles_left : 30;
  } count = {};  // in one register

  shared.pipeline.scheduler.for_each([&](const Segment& segment) {
    float out[PV_COLUMNS / 2] = {};
    const auto apply_scales = [&] {
      RowScales& received = shared.row_scales[count.received % 2];
      received.full.wait(count.received / 2);
      const float factors[2] = {received.factors[first_row + fragment_row(0)],
                                received.factors[first_row + fragment_row(1)]};
      const bool matters = changes_any_row(factors);
      received.empty.arrive();
      ++count.received;
      if (matters) scale_rows(out, factors);
    };

    count.tiles_left = warp_uniform(segment.end - segment.begin);
    for (; warp_any(count.tiles_left); --count.tiles_left) {
      apply_scales();
      if (BY_ROWS) producer.fill(stage), stage.advance();
      const Tile& tile = shared.tiles[stage.index];
      const SmemDesc weights(tile.weights(), ATOM_BYTES);
      const SmemDesc values(shared_address(tile.latent) + Tile::byte_offset(2 * first_column), Tile::ROW_GROUP_BYTES);
      wgmma_begin(out);
#pragma unroll
      for (int key = 0; key < KEYS; key += 16)
        wgmma<T, MN_MAJOR>(out, weights.at(2 * key), values.at(key / 8 * Tile::ROW_GROUP_BYTES));
      wgmma_commit();
      if (BY_ROWS) producer.ready();
      producer.locate();
      wgmma_wait<0>();
      fence_operands(out);

      shared.pipeline.empty[stage.index].arrive_cluster<CLUSTER>();
      if (!BY_ROWS) producer.fill(stage), producer.ready(), stage.advance();
    }
    if (BY_ROWS) producer.fill(stage), stage.advance(), shared.pipeline.empty[stage.index].wait(stage.parity);
    apply_scales();
    if (BY_ROWS && (is_same<PARTIAL_T, T> || warp_any(segment.partial < 0)))
      store_through(shared.tiles[stage.index], args, segment, out);
    else store_output(args, segment, no_hoist(first_row), first_column, PV_COLUMNS, out);
    if (BY_ROWS) producer.ready(), producer.locate();
  });
}

CLUSTERED_KERNEL decode_sm90(const __grid_constant__ DecodeArgs args, const __grid_constant__ Pool pool,
                             const __grid_constant__ PoolMaps maps) {
  extern __shared__ __align__(ATOM_BYTES) u8 memory[];
  Shared& shared = *reinterpret_cast<Shared*>(memory);
  const int warp = warp_id(), first_row = warp % 4 * 16;
  Producer producer = {shared.tiles, shared.pipeline, args, pool, maps, warp - 4};

  if (threadIdx.x == 0) {
    producer.prepare();
    for (RowScales& each : shared.row_scales) each.full.init(128), each.empty.init(256);
  }
  producer.enter(shared.q_rope);

  if (warp < 4) {
    set_registers<QK_REGISTERS>();
    qk_warpgroup(shared, args, first_row);
  } else {
    set_registers<PV_REGISTERS>();
    pv_warpgroup(shared, args, producer, first_row, warp / 4 - 1);
  }
}
