// Decode on Hopper for many query rows and 16-bit caches: 64 query rows against tiles of 64 cached rows, one
// persistent block a multiprocessor. decode_transposed_sm90.cu takes the other cases.
//
// Three warpgroups:
//   scorer    holds the queries in registers, multiplies them by a tile, and leaves softmax weights in it
//   2 mixers  each hold half the columns of the 64 x LATENT float32 output, and add weights * tile
// Between their products the mixers also step through the plan (decode_plan.cuh) and refill the ring of tiles
// from a source (tiles_sm90.cuh). A fourth warpgroup would not fit the registers.
//
// Queries in registers leave shared memory to whole tiles, and halve what the first product
// reads from it. The scorer hands a tile's weights on late, while it multiplies the next tile, so that
// the mixers' products fill the tensor cores during its softmax. With CLUSTER = 2, two blocks take
// 128 rows of one sequence and share every copy, which halves the traffic from L2.
//
// Shared memory: STAGES tiles of (LATENT + 64) * 128 bytes, 10 KB of queries and 1 KB of bookkeeping: all 227 KB at
// 512 + 64. Limits: LATENT 256 or 512, ROPE up to 64, rows and T of the same 16 bits.
#define FETCHERS 8
#include "decode/decode_store.cuh"
#include "decode/tiles_sm90.cuh"

constexpr int MIXER_COLUMNS = LATENT / 2;
constexpr int SCORER_BARRIER = 1;
// ptxas keeps 26 of a thread's registers from wgmma. That leaves the scorer room for the scores and
// all latent columns but the last 16, which stay in shared memory with the rope columns.
constexpr int SCORER_REGISTERS = 184, MIXER_REGISTERS = 160, HELD_COLUMNS = LATENT - 16;
static_assert(ROWS == 64 && THREADS == 384 && same<LATENT_T, T> && sizeof(T) == 2);

// A factor for each row of the output, from scorer to mixers. One comes with each tile's weights, to
// rescale what was summed so far, and one after a segment's last tile, to normalise.
struct Note {
  float factors[ROWS];
  Barrier sent, read;
};

struct Shared {
  Tile tiles[STAGES];
  u8 q_rope[ROWS * 128], q_last[ROWS * 32];
  Note notes[2];
  Supply supply;
};
static_assert(sizeof(Shared) <= SHARED_BYTES);

// ---- Scorer

using Queries = u32[LATENT / 16][4];

// Loads the warp's 16 rows in whole cache lines, then turns them into wgmma fragments, 64 columns at a
// time, through its own rows of `q_rope`. The rope columns come last and stay there.
DEVICE void load_queries(Queries& q, Shared& shared, const DecodeArgs& args, const Segment& segment) {
  constexpr int ATOMS = LATENT / 64;
  const int thread = recomputed(threadIdx.x), first_row = thread / 32 * 16, lane = thread % 32, piece = lane % 8;
  uint4 lines[ATOMS + 1][4] = {};
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const int row = first_row + 4 * i + lane / 8;
    if (row >= segment.rows) continue;
    const uint4* latent = reinterpret_cast<const uint4*>(args.row_of(args.q_latent, args.first_row(segment) + row));
    const uint4* rope = reinterpret_cast<const uint4*>(args.row_of(args.q_rope, args.first_row(segment) + row));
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
      load_matrices(q[4 * atom + step],
                    shared_address(shared.q_rope) + swizzled(first_row + lane % 16, 2 * step + lane / 16));
  }
  store_matrices(shared_address(shared.q_last) + narrow_operand_offset(first_row + lane % 16, lane / 16),
                 q[HELD_COLUMNS / 16]);
  fence_for_async_reads();
  sync_threads(SCORER_BARRIER, 128);
}

// scores = queries * tile^T. `near_end` is called shortly before the products end.
template <class Callback>
DEVICE void multiply_scores(float (&scores)[32], const Queries& q, Shared& shared, Ring<STAGES> stage,
                            Callback near_end) {
  const Tile& tile = shared.tiles[stage.index];
  const Operand keys(shared_address(tile.latent), Tile::DOWN), keys_rope(shared_address(tile.rope), ATOM_BYTES);
  const Operand q_rope(shared_address(shared.q_rope), ATOM_BYTES);
  if (BY_ROWS) fence_for_async_reads();  // cp.async's threads cannot
  fence_registers();
#pragma unroll
  for (int column = 0; column < HELD_COLUMNS; column += 16) {
    product<T, AS_KEYS>(scores, q[column / 16], keys.at(Tile::byte_offset(2 * column)), column == 0);
    if (column == HELD_COLUMNS - 48) near_end();
  }
  product<T, AS_KEYS>(scores, narrow_operand(shared_address(shared.q_last)),
                      keys.at(Tile::byte_offset(2 * HELD_COLUMNS)));
#pragma unroll
  for (int column = 0; column < ROPE; column += 16)
    product<T, AS_KEYS>(scores, q_rope.at(2 * column), keys_rope.at(2 * column));
  finish_products(scores);
}

DEVICE void store_weights(Tile& tile, const float (&weights)[32], int first_row) {
  const u32 address = shared_address(tile.rope) + swizzled(first_row + lane_id() % 16, lane_id() / 16);
#pragma unroll
  for (int step = 0; step < KEYS / 16; ++step) {
    u32 packed[4];
    pack_weights<T>(packed, weights, step);
    store_matrices(address ^ 32 * step, packed);
  }
  fence_for_async_reads();
}

DEVICE void score(Shared& shared, const DecodeArgs& args, int first_row) {
  const float scale = fmaxf(fabsf(args.scale) * LOG2_E, 1e-37f);  // the queries carry its sign
  Ring<STAGES> stage;
  Ring<2> note;
  bool unsent = false;
  const auto write_note = [&](const float (&factors)[2]) {
    shared.notes[note.index].read.wait(note.parity ^ 1);
#pragma unroll
    for (int half = 0; half < 2; ++half)
      if (lane_id() % 4 == 0) shared.notes[note.index].factors[first_row + fragment_row(half)] = factors[half];
    note.advance();
    unsent = true;
  };
  const auto send_note = [&] {
    shared.notes[note.index ^ 1].sent.arrive(unsent);
    unsent = false;
  };

  shared.supply.agenda.for_each([&](const Segment& segment) {
    Queries q;
    load_queries(q, shared, args, segment);
    const int end = uniform(segment.end), doubtful_key = uniform(args.first_doubtful_key(segment));
    Softmax softmax;
    float factors[2];

    for (int index = uniform(segment.begin); index < end; ++index, stage.advance()) {
      Tile& tile = shared.tiles[stage.index];
      if (!shared.supply.landed[stage.index].has_passed(stage.parity)) {
        send_note();  // never hold it while idle
        shared.supply.landed[stage.index].wait(stage.parity);
      }
      float scores[32];
      multiply_scores(scores, q, shared, stage, send_note);
      sync_threads(SCORER_BARRIER, 128);  // no warp reads the tile's keys any more

      if (SPARSE) {
        const u64 present = shared.supply.present[stage.parity][stage.index];
        if (~present) mask_scores(scores, 0, present), mask_scores(scores, 1, present);
      } else if ((index + 1) * KEYS > doubtful_key) {
#pragma unroll
        for (int half = 0; half < 2; ++half)
          mask_scores(scores, half,
                      args.visible_keys(segment, recomputed(first_row + fragment_row(half)), index * KEYS));
        tile.clear_stale_rows<Source::STALE_ROWS>(min(segment.length - index * KEYS, KEYS));
      }
      softmax.update<true>(scores, factors, scale);
      store_weights(tile, scores, first_row);
      write_note(factors);
    }
    send_note();

#pragma unroll
    for (int half = 0; half < 2; ++half) {
      float lse;
      factors[half] = softmax.finish(half, lse);
      if (lane_id() % 4 == 0) args.store_lse(segment, recomputed(first_row + fragment_row(half)), lse);
    }
    write_note(factors);
    send_note();
  });
}

// ---- Mixers

DEVICE void mix(Shared& shared, const DecodeArgs& args, Source source, int first_row, int half) {
  const int first_column = half * MIXER_COLUMNS;
  source.start();
#pragma unroll 1
  for (u32 first = 0; source.ready() && first < STAGES; ++first) source.fill({first, 1});
  Ring<STAGES> stage;
  struct {
    u32 notes : 2, tiles_left : 30;
  } count = {};  // in one register

  shared.supply.agenda.for_each([&](const Segment& segment) {
    float out[MIXER_COLUMNS / 2] = {};
    const auto apply_note = [&] {
      Note& received = shared.notes[count.notes % 2];
      received.sent.wait(count.notes / 2);
      const float factors[2] = {received.factors[first_row + fragment_row(0)],
                                received.factors[first_row + fragment_row(1)]};
      const bool matters = changes_any_row(factors);
      received.read.arrive();
      ++count.notes;
      if (matters) scale_rows(out, factors);
    };

    count.tiles_left = uniform(segment.end - segment.begin);
    for (; agreed(count.tiles_left); --count.tiles_left, stage.advance()) {
      const Tile& tile = shared.tiles[stage.index];
      const Operand weights(shared_address(tile.rope), ATOM_BYTES);
      const Operand values(shared_address(tile.latent) + Tile::byte_offset(2 * first_column), Tile::DOWN);
      apply_note();
      begin_products(out);
#pragma unroll
      for (int key = 0; key < KEYS; key += 16)
        product<T, AS_VALUES>(out, weights.at(2 * key), values.at(key / 8 * Tile::DOWN));
      finish_products(out);

      shared.supply.freed[stage.index].arrive_everywhere<CLUSTER>();
      source.fill(stage);
      source.ready();
    }
    apply_note();
    store_output(args, segment, recomputed(first_row), first_column, MIXER_COLUMNS, out);
  });
}

CLUSTERED_KERNEL decode_sm90(const __grid_constant__ DecodeArgs args, const __grid_constant__ Pool pool,
                             const __grid_constant__ PoolMaps maps) {
  extern __shared__ __align__(ATOM_BYTES) u8 memory[];
  Shared& shared = *reinterpret_cast<Shared*>(memory);
  const int warp = warp_id(), first_row = warp % 4 * 16;
  const Source source = {shared.tiles, shared.supply, args, pool, maps, warp - 4};

  if (threadIdx.x == 0) {
    source.prepare();
    for (Note& note : shared.notes) note.sent.init(128), note.read.init(256);
  }
  publish_barriers<CLUSTER>();
  if (CLUSTER == 1 && warp == 6) source.warm_up();  // clusters wait for the tensor cores, not for memory
  await_earlier_kernels();
  Plan<KEYS>::prefetch(args);

  if (warp < 4) {
    set_registers<SCORER_REGISTERS>();
    score(shared, args, first_row);
  } else {
    set_registers<MIXER_REGISTERS>();
    mix(shared, args, source, first_row, warp / 4 - 1);
  }
}
