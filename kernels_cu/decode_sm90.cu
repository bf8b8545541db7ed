// Decode on Hopper: 64 query rows against tiles of 64 cached rows, one persistent block a multiprocessor.
//
// Three warpgroups:
//   scorer    holds the queries in registers, multiplies them by a tile, and leaves softmax weights in it
//   2 mixers  each hold half the columns of the 64 x LATENT float32 output, and add weights * tile
// One mixer warp is also the feeder: between its products it steps through the plan (decode_plan.cuh),
// posts the segments, and refills the ring of tiles. A fourth warpgroup would not fit the registers.
//
// Queries in registers leave shared memory to three whole tiles, and halve what the first product
// reads from it. The scorer hands a tile's weights on late, while it multiplies the next tile, so that
// the mixers' products fill the tensor cores during its softmax. With CLUSTER = 2, two blocks take
// 128 rows of one sequence and share every copy, which halves the traffic from L2.
//
// Shared memory: STAGES tiles of (LATENT + 64) * 128 bytes, 10 KB of queries and 1 KB of bookkeeping:
// all 227 KB at 512 + 64. Limits: LATENT 256 or 512, ROPE up to 64, T of 16 bits.
#include "decode_plan.cuh"
#include "decode_store.cuh"
#include "tiles_sm90.cuh"

using Source = PagedSource;
constexpr int KEYS = Tile::KEYS, MIXER_COLUMNS = LATENT / 2;
constexpr int POSTS = STAGES + 3;  // the cursor is STAGES + 1 tiles, so at most as many segments, ahead
constexpr int SCORER_BARRIER = 1, FEEDER = 11, SPARE = 6;
// ptxas keeps 26 of a thread's registers from wgmma. That leaves the scorer room for the scores and
// all latent columns but the last 16, which stay in shared memory with the rope columns.
constexpr int SCORER_REGISTERS = 184, MIXER_REGISTERS = 160, HELD_COLUMNS = LATENT - 16;
static_assert(ROWS == 64 && THREADS == 384 && ROPE <= 64 && sizeof(T) == 2);

// The first of the tiles that were last looked up. It lives in shared memory because the feeder has no registers to
// spare.
struct Cursor {
  Plan<KEYS> plan;
  int post, tile;
};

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
  Segment segments[POSTS];  // one without tiles ends the list
  Cursor cursor;
  Barrier posted[POSTS], landed[STAGES], freed[STAGES];
};
static_assert(sizeof(Shared) == SHARED_BYTES);

// Calls `attend` on each segment that the feeder posts.
template <class Attend> DEVICE void for_each_segment(Shared& shared, Attend attend) {
  for (Ring<POSTS> post;; post.advance()) {
    shared.posted[post.index].wait(post.parity);
    if (uniform(shared.segments[post.index].end) == 0) return;
    attend(shared.segments[post.index]);
  }
}

// ---- Feeder

// Its warp's next product waits for whatever it does, so most tiles cost it only the copy itself.
struct Feeder {
  Source::Lookup lookup;
  int tiles;  // looked up and not yet fetched; 0 when the block's work has all been fetched

  // Moves the cursor to the next run of tiles, posting their segment if that is new, and looks them up.
  DEVICE void look_ahead(Shared& shared, const DecodeArgs& args, const Source& source) {
    Cursor& cursor = shared.cursor;
    __syncwarp();
    if (lane_id() == 0 && (cursor.tile += source.reach()) >= shared.segments[cursor.post].end) {
      const int post = cursor.post = cursor.post + 1 == POSTS ? 0 : cursor.post + 1;
      Segment segment = {};
      cursor.plan.next(args, segment, true);
      shared.segments[post] = segment;
      shared.posted[post].arrive();
      cursor.tile = segment.begin;
    }
    __syncwarp();
    const Segment& segment = shared.segments[cursor.post];
    tiles = uniform(min(source.reach(), segment.end - cursor.tile));
    lookup = source.look_up(segment, cursor.tile);
  }

  // Starts the copy of the next tile, if there is one, into a stage that nobody reads any more.
  DEVICE void feed(Shared& shared, const DecodeArgs& args, const Source& source, int stage) {
    if (tiles == 0) return;
    source.fill(shared.tiles[stage], shared.landed[stage], lookup);
    if (--tiles == 0) look_ahead(shared, args, source);
  }

  DEVICE void start(Shared& shared, const DecodeArgs& args, const Source& source) {
    Plan<KEYS> plan;
    plan.start(args, lane_id() == 0);
    if (lane_id() == 0) {
      shared.cursor = {plan, POSTS - 1, 0};  // as if at the end of a segment before the first
      shared.segments[POSTS - 1].end = 0;
    }
    look_ahead(shared, args, source);
#pragma unroll 1
    for (int stage = 0; stage < STAGES; ++stage) feed(shared, args, source, stage);
  }
};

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
DEVICE void multiply_scores(float (&scores)[32], const Queries& q, Shared& shared, const Tile& tile,
                            Callback near_end) {
  const Operand keys(shared_address(tile.latent), Tile::DOWN), keys_rope(shared_address(tile.rope), ATOM_BYTES);
  const Operand q_rope(shared_address(shared.q_rope), ATOM_BYTES);
  fence_registers();
#pragma unroll
  for (int column = 0; column < HELD_COLUMNS; column += 16) {
    product<T, AS_KEYS>(scores, q[column / 16], keys.at(Tile::column_offset(column)), column == 0);
    if (column == HELD_COLUMNS - 48) near_end();
  }
  product<T, AS_KEYS>(scores, narrow_operand(shared_address(shared.q_last)),
                      keys.at(Tile::column_offset(HELD_COLUMNS)));
#pragma unroll
  for (int column = 0; column < ROPE; column += 16)
    product<T, AS_KEYS>(scores, q_rope.at(2 * column), keys_rope.at(2 * column));
  finish_products(scores);
}

// A weight of 0 does not cancel a NaN, so what a page holds past the sequence's end is overwritten.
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

DEVICE void score(Shared& shared, const DecodeArgs& args, int first_row) {
  Ring<STAGES> stage;
  Ring<2> note;
  bool unsent = false;
  const auto write_note = [&](const float (&factors)[2]) {
    shared.notes[note.index].read.wait(note.parity ^ 1);
#pragma unroll
    for (int half = 0; half < 2; ++half)
      if (lane_id() % 4 == 0) shared.notes[note.index].factors[first_row + fragment_row(half)] = factors[half];
    __syncwarp();
    note.advance();
    unsent = true;
  };
  const auto send_note = [&] {
    shared.notes[note.index ^ 1].sent.arrive(unsent && lane_id() == 0);
    unsent = false;
  };

  for_each_segment(shared, [&](const Segment& segment) {
    Queries q;
    load_queries(q, shared, args, segment);
    const int end = uniform(segment.end), doubtful_key = uniform(args.first_doubtful_key(segment));
    Softmax softmax;
    float factors[2];

    for (int index = uniform(segment.begin); index < end; ++index, stage.advance()) {
      Tile& tile = shared.tiles[stage.index];
      if (!shared.landed[stage.index].has_passed(stage.parity)) {
        send_note();  // never hold it while idle
        shared.landed[stage.index].wait(stage.parity);
      }
      float scores[32];
      multiply_scores(scores, q, shared, tile, send_note);
      sync_threads(SCORER_BARRIER, 128);  // no warp reads the tile's keys any more

#pragma unroll
      for (float& value : scores) value *= args.scale * LOG2_E;
      if ((index + 1) * KEYS > doubtful_key) {
#pragma unroll
        for (int half = 0; half < 2; ++half)
          mask_scores(scores, half,
                      args.visible_keys(segment, recomputed(first_row + fragment_row(half)), index * KEYS));
        clear_stale_rows(tile, min(segment.length - index * KEYS, KEYS));
      }
      softmax.update(scores, factors);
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

DEVICE void mix(Shared& shared, const DecodeArgs& args, const Source& source, int first_row, int first_column,
                bool feeds) {
  Feeder feeder = {};
  if (feeds) feeder.start(shared, args, source);
  Ring<STAGES> stage;
  Ring<2> note;

  for_each_segment(shared, [&](const Segment& segment) {
    float out[MIXER_COLUMNS / 2] = {};
    const auto apply_note = [&] {
      Note& received = shared.notes[note.index];
      received.sent.wait(note.parity);
      const float factors[2] = {received.factors[first_row + fragment_row(0)],
                                received.factors[first_row + fragment_row(1)]};
      const bool matters = changes_any_row(factors);
      received.read.arrive(lane_id() == 0);
      note.advance();
      if (matters) scale_rows(out, factors);
    };

    for (int left = uniform(segment.end - segment.begin); left > 0; --left, stage.advance()) {
      const Tile& tile = shared.tiles[stage.index];
      const Operand weights(shared_address(tile.rope), ATOM_BYTES);
      const Operand values(shared_address(tile.latent) + Tile::column_offset(first_column), Tile::DOWN);
      apply_note();
      begin_products(out);
#pragma unroll
      for (int key = 0; key < KEYS; key += 16)
        product<T, AS_VALUES>(out, weights.at(2 * key), values.at(key / 8 * Tile::DOWN));
      finish_products(out);

      shared.freed[stage.index].arrive_everywhere<CLUSTER>();
      if (feeds) {  // waiting after the last tile too, the block outlives its partner's arrivals here
        shared.freed[stage.index].wait(stage.parity);
        feeder.feed(shared, args, source, stage.index);
      }
    }
    apply_note();
    store_output(args, segment, recomputed(first_row), first_column, MIXER_COLUMNS, out);
  });
}

extern "C" __global__ void __launch_bounds__(THREADS, 1)
#if CLUSTER > 1
    __cluster_dims__(CLUSTER)
#endif
        decode_sm90(const __grid_constant__ DecodeArgs args, const __grid_constant__ Pool pool,
                    const __grid_constant__ PoolMaps maps) {
  extern __shared__ __align__(ATOM_BYTES) u8 memory[];
  Shared& shared = *reinterpret_cast<Shared*>(memory);
  const Source source = {args, pool, maps};
  const int warp = warp_id(), first_row = warp % 4 * 16;

  if (threadIdx.x == 0) {
    source.prepare();
    for (Barrier& posted : shared.posted) posted.init(1);
    for (Note& note : shared.notes) note.sent.init(4), note.read.init(8);
    for (int stage = 0; stage < STAGES; ++stage) {
      shared.landed[stage].init(Source::ARRIVALS);
      shared.freed[stage].init(8 * CLUSTER);
    }
  }
  publish_barriers<CLUSTER>();
  await_earlier_kernels();
  Plan<KEYS>::prefetch(args);
  if (CLUSTER == 1 && warp == SPARE) source.warm_up();  // clusters wait for the tensor cores, not for memory

  if (warp < 4) {
    take_registers<SCORER_REGISTERS>();
    score(shared, args, first_row);
  } else {
    give_up_registers<MIXER_REGISTERS>();
    mix(shared, args, source, first_row, (warp / 4 - 1) * MIXER_COLUMNS, warp == FEEDER);
  }
}
