// The source of tiles for 16-bit pages: one mixer warp, the feeder, fills them by TMA, one lane a box. The blocks of
// a cluster each fetch some boxes for all of them.
//
// The feeder's next product waits for whatever it does here, so most tiles cost it only the copy itself.
#pragma once
#include "tiles_sm90.cuh"

// Both maps see the pool as [page][8-row group][64-column atom][row][column], so that one box lands
// as whole rows of atoms. A box is `box_rows` rows of one page.
struct PoolMaps {
  TensorMap latent, rope;
  int box_rows;  // 8, 16 or 32, and a divisor of the page size
};

struct Source {
  static constexpr int FEEDER = 11, SPARE = 6;  // warps
  static constexpr int BYTES = 0, STALE_ROWS = 32;
  static DEVICE constexpr int arrivals(int) { return 1; }

  Shared& shared;
  const DecodeArgs& args;
  const Pool& pool;
  const PoolMaps& maps;
  int warp;

  // The feeder looks up reach() tiles at once.
  Place place = {};   // of this lane's box
  int row = 0;        // at which the box starts, counted from the next tile to be filled
  bool once = false;  // no other cluster reads these rows
  int tiles = 0;      // looked up and not yet fetched; 0 when the block's work has all been fetched

  DEVICE void prepare() const {
    maps.latent.prefetch();
    if (ROPE) maps.rope.prefetch();
    shared.cursor = {POSTS - 1, 0};  // as if at the end of a segment before the first
  }

  DEVICE void start() {
    if (CLUSTER == 1 && warp == SPARE) warm_up();  // clusters wait for the tensor cores, not for memory
    if (warp != FEEDER) return;
    shared.agenda.start(args);
    look_ahead();
#pragma unroll 1
    for (int stage = 0; stage < STAGES; ++stage) feed(stage);
  }

  DEVICE void meanwhile(Ring<STAGES>) const {}

  DEVICE void refill(Ring<STAGES> stage) {
    if (warp != FEEDER) return;
    shared.freed[stage.index].wait(stage.parity);  // after the last tile too: the block outlives its partner's arrivals
    feed(stage.index);
  }

  // Device memory would idle for some 3 us while the plan is made. So a spare warp of each block brings
  // a few rows into L2, from places spread evenly over the batch: whichever block reads them gains.
  DEVICE void warm_up() const {
    constexpr int ROWS_EACH = 2 * KEYS;
    const float position = __fdividef(float(blockIdx.x) * args.batch, gridDim.x);
    const int sequence = int(position);
    if (sequence >= args.batch) return;
    const int length = clamp(args.seq_lens.at(sequence), 0, args.longest), first = lane_id() * maps.box_rows;
    const int key = int((position - sequence) * length) / KEYS * KEYS + first;
    const Place box = first < ROWS_EACH && key < length ? args.table.find(pool, sequence, key) : NOWHERE;
    if (!box.exists()) return;
    prefetch_box(maps.latent, {0, 0, 0, box.row >> 3, box.page});
    if (ROPE) prefetch_box(maps.rope, {0, 0, 0, box.row >> 3, box.page});
  }

  DEVICE int reach() const { return 32 * CLUSTER * u32(maps.box_rows) / KEYS; }

  // Moves the cursor to the next run of tiles, posting their segment if that is new, and looks them up.
  DEVICE void look_ahead() {
    auto& cursor = shared.cursor;
    __syncwarp();
    if (lane_id() == 0 && (cursor.tile += reach()) >= shared.agenda.segments[cursor.post].end) {
      const int post = cursor.post = cursor.post + 1 == POSTS ? 0 : cursor.post + 1;
      shared.agenda.post(args, post);
      cursor.tile = shared.agenda.segments[post].begin;
    }
    __syncwarp();
    const Segment& segment = shared.agenda.segments[cursor.post];
    tiles = uniform(min(reach(), segment.end - cursor.tile));
    row = (lane_id() * CLUSTER + blockIdx.x % CLUSTER) * maps.box_rows;
    place = args.find(pool, segment, cursor.tile * KEYS + row);
    once = segment.queries * args.heads <= ROWS * CLUSTER;
  }

  // Starts the copy of the next tile, if there is one, into a stage that nobody reads any more.
  DEVICE void feed(int stage) {
    if (tiles == 0) return;
    Tile& tile = shared.tiles[stage];
    Barrier& landed = shared.landed[stage][0];
    const int box[5] = {0, 0, 0, place.row >> 3, place.page};
    const u64 policy = eviction_policy(once);
    if (lane_id() == 0) landed.arrive_expecting(sizeof(tile.latent) + (ROPE ? sizeof(tile.rope) : 0));
    __syncwarp();
    if (u32(row) < KEYS) {
      copy_box<CLUSTER>(shared_address(tile.latent[u32(row) / 8]), maps.latent, box, landed, policy);
      if (ROPE) copy_box<CLUSTER>(shared_address(tile.rope + row * 128), maps.rope, box, landed, policy);
    }
    __syncwarp();
    row -= KEYS;
    if (--tiles == 0) look_ahead();
  }
};
