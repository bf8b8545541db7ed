// The source of tiles for whole pages: its last warp plans, and fills them by TMA, one lane a box. The blocks of
// a cluster each fetch some boxes for all of them. See tiles_sm90.cuh, which includes this.
//
// That warp may have products to make too, so most tiles cost it only the copy itself.
#pragma once

// The maps see the pool as [page][8-row group][128-byte atom][row][16-bit column], so that one box lands
// as whole rows of atoms. A box is `box_rows` rows of one page.
struct PoolMaps {
  TensorMap latent, rope, scales;
  int box_rows;  // 8, 16 or 32, and a divisor of the page size
};

struct Source {
  static constexpr int PLANNER = FETCHERS - 1, ARRIVALS = 1, STALE_ROWS = 32;

  Tile* ring;
  Supply& supply;
  const DecodeArgs& args;
  const Pool& pool;
  const PoolMaps& maps;
  int warp;  // among the source's

  // The planner looks up reach() tiles at once.
  Place place = {};   // of this lane's box
  int row = 0;        // at which the box starts, counted from the next tile to be filled
  bool once = false;  // no other cluster reads these rows
  int tiles = 0;      // looked up and not yet fetched; -1 when this warp has no more to fetch

  DEVICE void prepare() const {
    maps.latent.prefetch();
    if (ROPE) maps.rope.prefetch();
    if (GROUP) maps.scales.prefetch();
    supply.prepare(ARRIVALS);
    supply.cursor = {POSTS - 1, 0};
  }

  // Device memory would idle while the kernel before this one ends and the plan is made. So each block brings
  // a few rows into L2, from places spread evenly over the batch: whichever block reads them gains. If that
  // kernel is still writing the lengths or the table, the wrong rows come, which does no harm.
  DEVICE void warm_up() const {
    constexpr int ROWS_EACH = 4 * KEYS / sizeof(LATENT_T);
    const float step = __fdividef(args.batch, gridDim.x), position = blockIdx.x * step;
    const int sequence = int(position);
    if (sequence >= args.batch) return;
    const int length = args.length_of<UNSETTLED>(sequence), first = lane_id() * maps.box_rows;
    const int key = int((position - sequence) * length) / KEYS * KEYS + first;
    const int next_blocks = int((position - sequence + step) * length + KEYS) / KEYS * KEYS;
    if (first >= ROWS_EACH || key >= min(length, next_blocks)) return;
    const Place box = args.table.find<UNSETTLED>(pool, sequence, key);
    if (!box.exists()) return;
    prefetch_box(maps.latent, {0, 0, 0, box.row >> 3, box.page});
    if (ROPE) prefetch_box(maps.rope, {0, 0, 0, box.row >> 3, box.page});
  }

  DEVICE void start() {
    if (warp == PLANNER) supply.agenda.start(args);
    else tiles = -1;
  }

  DEVICE bool ready() {
    if (tiles == 0) look_ahead();
    return tiles > 0;
  }

  DEVICE void fill(Ring<STAGES> stage) {
    if (warp != PLANNER) return;
    supply.freed[stage.index].wait(stage.parity);  // after the last tile too: the block outlives its partner's arrivals
    if (tiles < 0) return;
    if (ROWS == 32) {  // more in flight than this would only queue, and hold up the tile that is needed first
      constexpr u32 IN_FLIGHT = 2 / sizeof(LATENT_T);
      supply.landed[(stage.index + STAGES - IN_FLIGHT) % STAGES].wait(stage.parity ^ (stage.index >= IN_FLIGHT));
    }
    Tile& tile = ring[stage.index];
    Barrier& landed = supply.landed[stage.index];
    const int box[5] = {0, 0, 0, place.row >> 3, place.page};
    const u64 policy = eviction_policy(once);
    if (lane_id() == 0) landed.arrive_expecting(sizeof(tile) - (ROPE ? 0 : sizeof(tile.rope)));
    __syncwarp();
    if (u32(row) < KEYS) {
      copy_box<CLUSTER>(shared_address(tile.latent[u32(row) / 8]), maps.latent, box, landed, policy);
      if (ROPE) copy_box<CLUSTER>(shared_address(tile.rope + row * 128), maps.rope, box, landed, policy);
#if GROUP
      copy_box<CLUSTER>(shared_address(tile.scales[row]), maps.scales, box, landed, policy);
#endif
    }
    __syncwarp();
    row -= KEYS;
    --tiles;
  }

  DEVICE int reach() const { return 32 * CLUSTER * u32(maps.box_rows) / KEYS; }

  // Moves the cursor to the next run of tiles, posting their segment if that is new, and looks them up.
  DEVICE void look_ahead() {
    auto& cursor = supply.cursor;
    __syncwarp();
    if (lane_id() == 0 && (cursor.tile += reach()) >= supply.agenda.segments[cursor.post].end) {
      const int post = cursor.post = cursor.post + 1 == POSTS ? 0 : cursor.post + 1;
      supply.agenda.post(args, post);
      cursor.tile = supply.agenda.segments[post].begin;
    }
    __syncwarp();
    const Segment& segment = supply.agenda.segments[cursor.post];
    tiles = uniform(segment.end ? min(reach(), segment.end - cursor.tile) : -1);
    row = (lane_id() * CLUSTER + blockIdx.x % CLUSTER) * maps.box_rows;
    place = args.find(pool, segment, cursor.tile * KEYS + row);
    once = segment.queries * args.heads <= ROWS * CLUSTER;
  }
};
