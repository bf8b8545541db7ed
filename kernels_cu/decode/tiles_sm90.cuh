// What Hopper's decode kernels share: the KV pipeline, a ring of tiles of 64 cached rows as they are stored, and the
// tile scheduler, which lists the block's segments.
//
// The QK and PV warpgroups know only Tile. A Producer fills the tiles: pages_sm90.cuh, or with BY_ROWS rows_sm90.cuh.
// It writes zeros where no row exists, and completes the stage's `full` barrier. Its methods are:
//   prepare()    called by one thread, before the block's first barrier
//   enter(room)  called by the whole block: that barrier, and the wait for earlier kernels. It may use ENTRY_BYTES of
//                shared memory at `room` until the first segment is published.
//   start()      called by all the producer's warps, as are the next three
//   ready()      moves to the next tile; false if the block has no more
//   locate()     works out its rows' addresses, which can be done under a wgmma
//   fill(stage)  waits for that phase of the stage's `empty` barrier, then starts the tile's loads, if there is a tile
// Its constants are ARRIVALS (at a `full` barrier), PLANNER (the warp that runs the scheduler) and STALE_ROWS (see
// Tile::clear_stale_rows).
//
// Parameters: STAGES; BY_ROWS; EARLY_SPLITS; and from the including kernel, PRODUCER_WARPS, QUERIES_IN_RING and
// RELEASING_LANES (of a PV warp, that arrive at a stage's `empty` barrier).
#pragma once
#include "decode/decode_plan.cuh"
#include "ptx/sm90.cuh"

constexpr int KEYS = 64;
constexpr int LATENT_BYTES = STORED_LATENT * sizeof(LATENT_T), ROPE_BYTES = STORED_ROPE * sizeof(ROPE_T);
constexpr int SEGMENT_SLOTS = STAGES + 3;  // the producer runs a few tiles ahead, so at most as many segments
constexpr int ENTRY_BYTES = THREADS * sizeof(Sequence);
static_assert(POOL_ALIGN == 16 && STORED_ROPE <= 64 && (BY_ROWS || !TAIL));

struct alignas(ATOM_BYTES) Tile {
  static constexpr int ROW_GROUP_BYTES = ceil_div(LATENT_BYTES, 128) * ATOM_BYTES;  // from eight rows to the next

  u8 latent[KEYS / 8][ROW_GROUP_BYTES];
  u8 rope[KEYS / 8 * ATOM_BYTES];  // or the latent's tail
#if TAIL
  u8 after_tail[KEYS / 8 * ATOM_BYTES];
#endif
#if GROUP
  float scales[KEYS][4];
#endif

  // Where the softmax weights P go. They overwrite the RoPE keys, but a tail is still needed as values.
  DEVICE u32 weights() const { return shared_address(rope) + (TAIL ? sizeof(rope) : 0); }

  // Offsets from the start of `latent`: of a byte of row 0, and of a 16-byte piece of any row.
  static DEVICE constexpr u32 byte_offset(int byte) { return byte / 128 * ATOM_BYTES + byte % 128; }
  static DEVICE u32 piece_offset(u32 row, u32 piece) {
    return row / 8 * ROW_GROUP_BYTES + piece / 8 * ATOM_BYTES + swizzled(row % 8, piece % 8);
  }

  // Zeroes the rows after the first `rows`, because a weight of 0 does not cancel a NaN. TMA boxes past the end of a
  // sequence arrive as zeros, but the box that holds the end brings whatever the page held, up to the next multiple of
  // STALE. The block's first 128 threads call this.
  template <int STALE> DEVICE void clear_stale_rows(int rows) {
    constexpr int PIECES = LATENT_BYTES / 16;
    const int end = ceil_div(rows, STALE) * STALE;
#pragma unroll 1
    for (u32 item = rows * PIECES + no_hoist(threadIdx.x); STALE > 1 && item < end * PIECES; item += 128)
      st_shared(shared_address(latent) + piece_offset(item / PIECES, item % PIECES), {});
  }
};

// A ring of the segments that the plan has given so far. A segment with end == 0 ends the list.
struct TileScheduler {
  Segment segments[SEGMENT_SLOTS];
  Mbarrier published[SEGMENT_SLOTS];
  Plan<KEYS> plan;  // in shared memory, as no warp has registers to spare for it

  // A whole warp calls this. It computes the first segment, which is not yet published.
  template <class From = GlobalSequences> DEVICE void start(const DecodeArgs& args, const From& from = {}) {
    Plan<KEYS> started = {};
    started.start(args, from);
    if (lane_id() == 0) plan = started, compute(args, 0, from);
    __syncwarp();
  }

  // One lane of that warp calls this.
  template <class From = GlobalSequences> DEVICE void compute(const DecodeArgs& args, int slot, const From& from = {}) {
    Segment segment = {};
    segment.partial = -1;
    plan.next(args, segment, from);
    segments[slot] = segment;
  }

  template <class Visit> DEVICE void for_each(Visit visit) {
    for (u32 slot = 0;; slot = slot == 2 * SEGMENT_SLOTS - 1 ? 0 : slot + 1) {  // index and parity in one register
      published[slot % SEGMENT_SLOTS].wait(slot / SEGMENT_SLOTS);
      if (warp_uniform(segments[slot % SEGMENT_SLOTS].end) == 0) return;
      visit(segments[slot % SEGMENT_SLOTS]);
    }
  }
};

// The state that the producer and the consumers share, apart from the tiles.
struct KvPipeline {
  TileScheduler scheduler;
  Mbarrier full[STAGES], empty[STAGES];
  Mbarrier has_queries;  // completes once, for pages_sm90.cuh
  struct Cursor {
    int slot, tile;
  };
  union {
    Cursor cursor;           // for pages_sm90.cuh
    u64 present[2][STAGES];  // for rows_sm90.cuh: a bit for each row of a tile that exists, by phase parity
  };

  // A stage is released by the eight PV warps of each block.
  DEVICE void prepare(int arrivals) {
    for (Mbarrier& each : scheduler.published) each.init(1);
    for (Mbarrier& each : full) each.init(arrivals);
    for (Mbarrier& each : empty) each.init(8 * RELEASING_LANES * CLUSTER);
    has_queries.init(1);
  }

  // The QK warpgroup calls this when it has loaded a segment's queries.
  DEVICE void note_queries() {
    if (!BY_ROWS) has_queries.arrive((no_hoist(threadIdx.x) == 0) & !has_queries.test_wait(0));
  }
};

// Into L2, since the QK warpgroup will wait for the queries.
DEVICE void prefetch_query(const DecodeArgs& args, const Segment& segment, int row) {
  if (row >= segment.rows) return;
  bulk_prefetch_l2(args.row_of(args.q_latent, args.first_row(segment) + row), 2 * LATENT);
}

// The tensor maps view the pool as [page][8-row group][128-byte atom][row][16-bit column], so that one box arrives as
// whole rows of swizzle atoms. A box is `box_rows` rows of one page. The producer of single rows reads none.
struct PoolMaps {
  TensorMap latent, rope, scales;
  int box_rows;  // 8, 16 or 32, and a divisor of the page size
};

#if BY_ROWS
#include "decode/rows_sm90.cuh"
#else
#include "decode/pages_sm90.cuh"
#endif
