// Decode on Hopper: ROWS query rows against tiles of 64 cached rows, one persistent block a multiprocessor.
//
// For 64 rows, three warpgroups:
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
// 8-bit rows leave room for only two tiles, so a mixer must widen the tile after next between its product with
// this one and the scorer's next turn. The first mixer therefore gets the weights at once, and the scorer starts
// on its columns while the second still widens its own. With ROWS = 32 one mixer holds the whole output, which
// leaves registers for two warpgroups that only widen.
//
// Shared memory: STAGES tiles of (LATENT + 64) * 128 bytes, 10 KB of queries, 1 KB of bookkeeping and the source's
// own: all 227 KB at 512 + 64. Limits: LATENT 256 or 512, ROPE up to 64, T of 16 bits.
#include "output_sm90.cuh"
#if BY_ROWS
#include "rows_sm90.cuh"
#elif STAGED
#include "boxes_sm90.cuh"
#else
#include "pages_sm90.cuh"
#endif

constexpr int SCORER_BARRIER = 1;
// ptxas keeps 26 of a thread's registers from wgmma. That leaves the scorer room for the scores and
// all latent columns but the last 16, which stay in shared memory with the rope columns.
constexpr int SCORER_REGISTERS = 184, MIXER_REGISTERS = 160, HELD_COLUMNS = LATENT - 16;
static_assert((ROWS == 64 && THREADS == 384 || STAGED && ROWS == 32 && THREADS == 512) && ROPE <= 64 && sizeof(T) == 2);
static_assert(sizeof(Shared) + Source::BYTES == SHARED_BYTES);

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

// scores = queries * tile^T, once the tile's first part has landed. `near_end` is called shortly before the products
// end.
template <class Callback>
DEVICE void multiply_scores(float (&scores)[32], const Queries& q, Shared& shared, Ring<STAGES> stage,
                            Callback near_end) {
  const Tile& tile = shared.tiles[stage.index];
  const Operand keys(shared_address(tile.latent), Tile::DOWN), keys_rope(shared_address(tile.rope), ATOM_BYTES);
  const Operand q_rope(shared_address(shared.q_rope), ATOM_BYTES);
#pragma unroll
  for (int part = 0; part < PARTS; ++part) {
    if (part > 0) shared.landed[stage.index][part].wait(stage.parity);
    if ((BY_ROWS || GROUP) && part == PARTS - 1) fence_for_async_reads();  // cp.async's threads cannot
    fence_registers();
#pragma unroll
    for (int column = 0; column < HELD_COLUMNS; column += 16) {
      if (Tile::part_of(column) != part) continue;
      product<T, AS_KEYS>(scores, q[column / 16], keys.at(Tile::column_offset(column)), column == 0);
      if (column == HELD_COLUMNS - 48) near_end();
    }
  }
  product<T, AS_KEYS>(scores, narrow_operand(shared_address(shared.q_last)),
                      keys.at(Tile::column_offset(HELD_COLUMNS)));
#pragma unroll
  for (int column = 0; column < ROPE; column += 16)
    product<T, AS_KEYS>(scores, q_rope.at(2 * column), keys_rope.at(2 * column));
  finish_products(scores);
}

// A weight of 0 does not cancel a NaN. Boxes past the end of a sequence arrive as zeros, but the one that holds the
// end brings whatever the page held, up to the next multiple of STALE_ROWS.
DEVICE void clear_stale_rows(Tile& tile, int rows) {
  constexpr int PIECES = LATENT / 8;
  const int end = ceil_div(rows, Source::STALE_ROWS) * Source::STALE_ROWS;
#pragma unroll 1
  for (u32 item = rows * PIECES + recomputed(threadIdx.x); item < end * PIECES; item += 128) {
    const u32 row = item / PIECES, column = item % PIECES * 8;
    *reinterpret_cast<uint4*>(tile.latent[row / 8] + Tile::column_offset(column) + row % 8 * 128) = {};
  }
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

DEVICE void score(Shared& shared, const DecodeArgs& args, const Pool& pool, int first_row) {
  const float cache_scale = STAGED && !GROUP ? pool.scale : 1.f;
  const float scale = fmaxf(fabsf(args.scale) * cache_scale * LOG2_E, 1e-37f);  // the queries carry its sign
  Ring<STAGES> stage;
  Ring<2> note;
  bool unsent = false;
  const auto write_note = [&](const float (&factors)[2]) {
    shared.notes[note.index].read.wait(note.parity ^ 1);
#pragma unroll
    for (int half = 0; half < 2; ++half)
      if (lane_id() % 4 == 0) shared.notes[note.index].factors[first_row + fragment_row(half)] = factors[half];
    __syncwarp();
    if (STAGED) shared.notes[note.index].sent[0].arrive(lane_id() == 0);
    note.advance();
    unsent = true;
  };
  const auto send_note = [&] {
    if (MIXERS > 1)
      shared.notes[note.index ^ 1].sent[STAGED && MIXERS > 1].arrive(unsent && lane_id() == 0);
    unsent = false;
  };

  shared.agenda.for_each([&](const Segment& segment) {
    Queries q;
    load_queries(q, shared, args, segment);
    const int end = uniform(segment.end), doubtful_key = uniform(args.first_doubtful_key(segment));
    Softmax softmax;
    float factors[2];

    for (int index = uniform(segment.begin); index < end; ++index, stage.advance()) {
      Tile& tile = shared.tiles[stage.index];
      if (!shared.landed[stage.index][0].has_passed(stage.parity)) {
        send_note();  // never hold it while idle
        shared.landed[stage.index][0].wait(stage.parity);
      }
      float scores[32];
      multiply_scores(scores, q, shared, stage, send_note);
      sync_threads(SCORER_BARRIER, 128);  // no warp reads the tile's keys any more

      if (SPARSE) {
        const u64 present = shared.present[stage.parity][stage.index];
        if (~present) mask_scores(scores, 0, present), mask_scores(scores, 1, present);
      } else if ((index + 1) * KEYS > doubtful_key) {
#pragma unroll
        for (int half = 0; half < 2; ++half)
          mask_scores(scores, half,
                      args.visible_keys(segment, recomputed(first_row + fragment_row(half)), index * KEYS));
        if (Source::STALE_ROWS > 1) clear_stale_rows(tile, min(segment.length - index * KEYS, KEYS));
      }
      softmax.update<true>(scores, factors, scale);
      store_weights(tile, scores, first_row);
      write_note(factors);
    }
    send_note();

#pragma unroll
    for (int half = 0; half < 2; ++half) {
      float lse;
      factors[half] = softmax.finish(half, lse) * cache_scale;
      if (lane_id() % 4 == 0) args.store_lse(segment, recomputed(first_row + fragment_row(half)), lse);
    }
    write_note(factors);
    send_note();
  });
}

// ---- Mixers

DEVICE void mix(Shared& shared, const DecodeArgs& args, Source source, int first_row, int half) {
  const int first_column = half * MIXER_COLUMNS;
  if (MIXERS > 1) source.start();
  Ring<STAGES> stage;
  struct {
    u32 notes : 2, tiles_left : 30;
  } count = {};  // in one register

  shared.agenda.for_each([&](const Segment& segment) {
    Output out;
    const auto apply_note = [&] {
      Note& received = shared.notes[count.notes % 2];
      received.sent[STAGED && half].wait(count.notes / 2);
      float factors[Output::FACTORS];
#pragma unroll
      for (int i = 0; i < Output::FACTORS; ++i) factors[i] = received.factors[Output::row_of(first_row, i)];
      const bool matters = changes_any_row(factors);
      received.read.arrive(lane_id() == 0);
      ++count.notes;
      if (matters) out.rescale(factors);
    };

    count.tiles_left = uniform(segment.end - segment.begin);
    for (; agreed(count.tiles_left); --count.tiles_left, stage.advance()) {
      const Tile& tile = shared.tiles[stage.index];
      const Operand weights(shared_address(tile.rope), ATOM_BYTES);
      const Operand values(shared_address(tile.latent) + Tile::column_offset(first_column), Tile::DOWN);
      apply_note();
      begin_products(out.values);
      out.add(weights, values);
      commit_products();
      if (MIXERS > 1) source.meanwhile(stage);
      await_products<0>();
      pin(out.values);

      shared.freed[stage.index].arrive_everywhere<CLUSTER>();
      if (MIXERS > 1) source.refill(stage);
    }
    apply_note();
    out.store(args, segment, recomputed(first_row), first_column);
  });
}

#if ROWS < 64
constexpr int WIDENER_REGISTERS = 80;

DEVICE void only_widen(Source source) {
  source.start();
  for (Ring<STAGES> stage; source.has_staged(); stage.advance()) source.meanwhile(stage), source.refill(stage);
  await_copies();
}
#endif

CLUSTERED_KERNEL decode_sm90(const __grid_constant__ DecodeArgs args, const __grid_constant__ Pool pool,
                             const __grid_constant__ PoolMaps maps) {
  extern __shared__ __align__(ATOM_BYTES) u8 memory[];
  Shared& shared = *reinterpret_cast<Shared*>(memory);
  const int warp = warp_id(), first_row = warp % 4 * 16;
  const Source source = {shared, args, pool, maps, warp};

  if (threadIdx.x == 0) {
    source.prepare();
    shared.agenda.segments[POSTS - 1].end = 0;
    for (Barrier& posted : shared.agenda.posted) posted.init(1);
    for (Barrier& freed : shared.freed) freed.init(4 * MIXERS * CLUSTER);
    for (Note& note : shared.notes) note.read.init(4 * MIXERS);
    for (Note& note : shared.notes)
      for (Barrier& sent : note.sent) sent.init(4);
    for (auto& landed : shared.landed)
      for (int part = 0; part < PARTS; ++part) landed[part].init(Source::arrivals(part));
  }
  publish_barriers<CLUSTER>();
  await_earlier_kernels();
  Plan<KEYS>::prefetch(args);

  if (warp < 4) {
    take_registers<SCORER_REGISTERS>();
    score(shared, args, pool, first_row);
#if ROWS == 64
  } else {
    give_up_registers<MIXER_REGISTERS>();
    mix(shared, args, source, first_row, warp / 4 - 1);
#else
  } else if (warp >= 12) {
    take_registers<MIXER_REGISTERS>();
    mix(shared, args, source, first_row, 0);
  } else {
    give_up_registers<WIDENER_REGISTERS>();
    only_widen(source);
#endif
  }
}
