// What Hopper's decode kernels share: a ring of tiles of 64 cached rows, as they are stored, and the list of segments.
//
// The warps that compute know only Tile. A source fills the tiles: pages_sm90.cuh, or with BY_ROWS rows_sm90.cuh.
// It leaves zeros where no row exists, and completes the tile's barrier. Its warps call:
//   prepare()      one thread, before the block's first barrier
//   warm_up()      one warp, before earlier kernels have ended
//   start()        all of them, as with the next two
//   ready()        finds the next tile's rows; false if the block has no more
//   fill(stage)    starts their copy, if there are any, once that lap of the stage is freed
// It also has ARRIVALS at a tile's barrier, and STALE_ROWS, for which see Tile::clear_stale_rows.
//
// Parameters: STAGES, BY_ROWS; and FETCHERS, the warps of the source.
#pragma once
#include "decode/decode_plan.cuh"
#include "ptx/sm90.cuh"

constexpr int KEYS = 64, LATENT_BYTES = LATENT * sizeof(LATENT_T), ROPE_BYTES = ROPE * sizeof(ROPE_T);
constexpr int POSTS = STAGES + 3;  // a source is some tiles, so at most as many segments, ahead
constexpr bool STARTS_EARLY = ROWS == 32 && !BY_ROWS;  // the others take all of a multiprocessor's registers
static_assert(POOL_ALIGN == 16 && ROPE <= 64);

struct alignas(ATOM_BYTES) Tile {
  static constexpr int DOWN = LATENT_BYTES / 128 * ATOM_BYTES;  // from eight rows to the next

  u8 latent[KEYS / 8][DOWN];
  u8 rope[KEYS / 8 * ATOM_BYTES];  // once the scores are known, their weights take its place
#if GROUP
  float scales[KEYS][4];
#endif

  // Where row 0 has this byte, and where any row has this piece of 16, from the start of `latent`.
  static DEVICE constexpr u32 byte_offset(int byte) { return byte / 128 * ATOM_BYTES + byte % 128; }
  static DEVICE u32 piece_offset(u32 row, u32 piece) {
    return row / 8 * DOWN + piece / 8 * ATOM_BYTES + swizzled(row % 8, piece % 8);
  }

  // A weight of 0 does not cancel a NaN. Boxes past the end of a sequence arrive as zeros, but the one that holds the
  // end brings whatever the page held, up to the next multiple of STALE. The block's first 128 threads call this.
  template <int STALE> DEVICE void clear_stale_rows(int rows) {
    constexpr int PIECES = LATENT_BYTES / 16;
    const int end = ceil_div(rows, STALE) * STALE;
#pragma unroll 1
    for (u32 item = rows * PIECES + recomputed(threadIdx.x); STALE > 1 && item < end * PIECES; item += 128)
      store_shared(shared_address(latent) + piece_offset(item / PIECES, item % PIECES), {});
  }
};

// A copy of a small batch's sequences. A kernel that starts while an earlier one still runs plans from this, and need
// only see afterwards that nothing has changed.
struct Snapshot {
  static constexpr int SIZE = STARTS_EARLY ? 256 : 1;
  Sequence sequences[SIZE];

  static DEVICE bool fits(const DecodeArgs& args) { return STARTS_EARLY && args.batch < SIZE; }
  DEVICE Sequence at(const DecodeArgs& args, int index) const {
    return fits(args) ? sequences[index] : Sequence::read(args, index);
  }

  // By a whole warp. Returns whether it differs from the last.
  DEVICE bool take(const DecodeArgs& args) {
    bool changed = false;
#pragma unroll 1
    for (int index = recomputed(lane_id()); index <= (args.batch | 31); index += 32) {
      const Sequence now = Sequence::read<UNSETTLED>(args, index), before = sequences[index];
      changed |= now.first_token != before.first_token | now.queries != before.queries | now.length != before.length;
      sequences[index] = now;
    }
    __syncwarp();
    return agreed(changed);
  }
};

// The segments that the plan has given so far. One without tiles ends the list.
struct Agenda {
  Segment segments[POSTS];
  Barrier posted[POSTS];
  Plan<KEYS> plan;  // no warp has registers to spare for it
  Snapshot snapshot;

  // By a whole warp, which need not have waited for earlier kernels. Drafts the first segment.
  DEVICE void start(const DecodeArgs& args) {
#pragma unroll 1
    for (bool early = Snapshot::fits(args);; early = false) {
      if (!early) await_earlier_kernels();
      if (Snapshot::fits(args) && !snapshot.take(args) && !early) break;
      Plan<KEYS> started;
      started.start(args, snapshot);
      if (lane_id() == 0) plan = started, draft(args, 0);
      __syncwarp();
      if (!early) break;
    }
  }

  // These two by one lane of that warp.
  DEVICE void draft(const DecodeArgs& args, int index) {
    Segment segment = {};
    segment.partial = -1;
    plan.next(args, segment, snapshot);
    segments[index] = segment;
  }
  DEVICE void post(const DecodeArgs& args, int index) {
    if (index || segments[POSTS - 1].end) draft(args, index);
    else plan.clear_slots(args);
    posted[index].arrive();
    plan.record(args, segments[index]);
  }

  template <class Attend> DEVICE void for_each(Attend attend) {
    for (u32 post = 0;; post = post == 2 * POSTS - 1 ? 0 : post + 1) {  // over two laps, which takes one register
      posted[post % POSTS].wait(post / POSTS);
      if (uniform(segments[post % POSTS].end) == 0) return;
      attend(segments[post % POSTS]);
    }
  }
};

// What lies between a source and the warps that compute, beside the tiles.
struct Supply {
  Agenda agenda;
  Barrier landed[STAGES], freed[STAGES];
  struct Cursor {
    int post, tile;
  };
  union {
    Cursor cursor;           // of the pages' source
    u64 present[2][STAGES];  // of the rows' source: which rows of a tile exist, by the parity of its lap
  };

  // A tile is freed by the eight warps of each block that multiply its values.
  DEVICE void prepare(int arrivals) {
    agenda.segments[POSTS - 1].end = 0;  // a source starts as if at the end of a segment before the first
    for (Barrier& each : agenda.posted) each.init(1);
    for (Barrier& each : landed) each.init(arrivals);
    for (Barrier& each : freed) each.init(8 * CLUSTER);
  }
};

// Into L2, since the scorer will wait for them.
DEVICE void prefetch_query(const DecodeArgs& args, const Segment& segment, int row) {
  if (row >= segment.rows) return;
  prefetch_bytes(args.row_of(args.q_latent, args.first_row(segment) + row), 2 * LATENT);
}

#if BY_ROWS
#include "decode/rows_sm90.cuh"
#else
#include "decode/pages_sm90.cuh"
#endif
