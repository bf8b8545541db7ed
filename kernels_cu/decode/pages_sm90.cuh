// The TMA producer, for whole pages. Its last warp runs the scheduler and loads the tiles, one TMA box per lane. Each
// block of a cluster loads some of the boxes and multicasts them. See tiles_sm90.cuh, which includes this.
//
// That warp may also have wgmmas to issue, so it looks up several tiles at once, and most tiles cost it only the load.
#pragma once

struct Producer {
  static constexpr int PLANNER = PRODUCER_WARPS - 1, ARRIVALS = 1, STALE_ROWS = 32;

  Tile* ring;
  KvPipeline& pipeline;
  const DecodeArgs& args;
  const Pool& pool;
  const PoolMaps& maps;
  int warp;  // among the producer's warps

  // The result of the last look-up, which covers tiles_per_lookup() tiles.
  RowLocation location = {};  // of this lane's box
  int row = 0;                // at which the box starts, counted from the next tile to be filled
  bool evict_first = false;   // no other cluster reads these rows
  int tiles = 0;              // looked up and not yet loaded; -1 when this warp has no more to load

  DEVICE void prepare() const {
    maps.latent.prefetch();
    if (ROPE) maps.rope.prefetch();
    if (GROUP) maps.scales.prefetch();
    pipeline.prepare(ARRIVALS);
    pipeline.cursor = {SEGMENT_SLOTS - 1, 0};
  }

  // Device memory would idle while the previous kernel ends and the plan is made. So each block prefetches a few rows
  // into L2, from positions spread evenly over the batch, for whichever block will read them. If that kernel is still
  // writing the lengths or the table, the wrong rows are prefetched, which does no harm.
  DEVICE void warm_up() const {
    constexpr int ROWS_EACH = 4 * KEYS / sizeof(LATENT_T);
    const float step = __fdividef(args.batch, gridDim.x), position = blockIdx.x * step;
    const int sequence = int(position);
    if (sequence >= args.batch) return;
    const int length = args.length_of<VOLATILE>(sequence), first = lane_id() * maps.box_rows;
    const int key = int((position - sequence) * length) / KEYS * KEYS + first;
    const int next_blocks = int((position - sequence + step) * length + KEYS) / KEYS * KEYS;
    if (first >= ROWS_EACH || key >= min(length, next_blocks)) return;
    const RowLocation box = args.table.find<VOLATILE>(pool, sequence, key);
    if (!box.exists()) return;
    tma_prefetch(maps.latent, {0, 0, 0, box.row >> 3, box.page});
    if (ROPE) tma_prefetch(maps.rope, {0, 0, 0, box.row >> 3, box.page});
  }

  DEVICE void start() {
    if (warp == PLANNER) pipeline.scheduler.start(args);
    else tiles = -1;
  }

  DEVICE bool ready() {
    if (tiles == 0) look_ahead();
    return tiles > 0;
  }

  DEVICE void locate() const {}

  DEVICE void fill(PipelineState<STAGES> stage) {
    if (warp != PLANNER) return;
    // Also after the last tile: a block must outlive its partner's arrivals.
    pipeline.empty[stage.index].wait(stage.parity);
    if (tiles < 0) return;
    if (ROWS == 32) {  // more loads in flight would only queue, and delay the tile that is needed first
      constexpr u32 IN_FLIGHT = 2 / sizeof(LATENT_T);
      pipeline.full[(stage.index + STAGES - IN_FLIGHT) % STAGES].wait(stage.parity ^ (stage.index >= IN_FLIGHT));
    }
    Tile& tile = ring[stage.index];
    Mbarrier& full = pipeline.full[stage.index];
    const int box[5] = {0, 0, 0, location.row >> 3, location.page};
    const u64 policy = l2_cache_policy(evict_first);
    if (lane_id() == 0) full.arrive_expect_tx(sizeof(tile) - (ROPE ? 0 : sizeof(tile.rope)));
    __syncwarp();
    if (u32(row) < KEYS) {
      tma_load<CLUSTER>(shared_address(tile.latent[u32(row) / 8]), maps.latent, box, full, policy);
      if (ROPE) tma_load<CLUSTER>(shared_address(tile.rope + row * 128), maps.rope, box, full, policy);
#if GROUP
      tma_load<CLUSTER>(shared_address(tile.scales[row]), maps.scales, box, full, policy);
#endif
    }
    __syncwarp();
    row -= KEYS;
    --tiles;
  }

  DEVICE int tiles_per_lookup() const { return 32 * CLUSTER * u32(maps.box_rows) / KEYS; }

  // Moves the cursor to the next run of tiles, publishes their segment if it is new, and looks up their pages.
  DEVICE void look_ahead() {
    auto& cursor = pipeline.cursor;
    __syncwarp();
    if (lane_id() == 0 && (cursor.tile += tiles_per_lookup()) >= pipeline.scheduler.segments[cursor.slot].end) {
      const int slot = cursor.slot = cursor.slot + 1 == SEGMENT_SLOTS ? 0 : cursor.slot + 1;
      pipeline.scheduler.publish(args, slot);
      cursor.tile = pipeline.scheduler.segments[slot].begin;
    }
    __syncwarp();
    const Segment& segment = pipeline.scheduler.segments[cursor.slot];
    tiles = warp_uniform(segment.end ? min(tiles_per_lookup(), segment.end - cursor.tile) : -1);
    row = (lane_id() * CLUSTER + blockIdx.x % CLUSTER) * maps.box_rows;
    location = args.find(pool, segment, cursor.tile * KEYS + row);
    evict_first = segment.queries * args.heads <= ROWS * CLUSTER;
  }
};
