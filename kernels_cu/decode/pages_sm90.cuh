// The TMA producer, for whole pages. Its last warp runs the scheduler and loads the tiles, one TMA box per lane. Each
// block of a cluster loads some of the boxes and multicasts them. See tiles_sm90.cuh, which includes this.
//
// That warp may also have wgmmas to issue, so it looks up several tiles at once, and most tiles cost it only the load.
//
// Planning is slow beside a small batch's work, so it is done while earlier kernels still run, and only checked after
// they have ended.
//
// With EARLY_SPLITS decode_combine is let start only once the block's splits are recorded, so that it can read them
// early. Where it fits beside this kernel it starts at once instead: later its blocks would crowd onto the idle SMs.
#pragma once

// A copy of the sequences, with one for each thread; or null for a larger batch.
struct Snapshot {
  Sequence* sequences;
  DEVICE Sequence at(const DecodeArgs& args, int index) const {
    return sequences ? sequences[index] : Sequence::read(args, index);
  }
};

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
    pipeline.cursor = {0, 0};
  }

  // Device memory would idle while the previous kernel ends and the plan is made. So each block prefetches a few rows
  // into L2, from positions spread evenly over the batch, for whichever block will read them. If that kernel is still
  // writing the lengths or the table, the wrong rows are prefetched, which does no harm.
  DEVICE void warm_up() const {
    constexpr int ROWS_EACH = 2 * KEYS / sizeof(LATENT_T);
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

  // Plans from a snapshot, and finds the first tiles' table entries. After the wait for earlier kernels, one round of
  // loads fetches those entries and shows whether the plan still holds.
  DEVICE void enter(void* room) {
    TileScheduler& scheduler = pipeline.scheduler;
    const Snapshot snapshot = {args.batch < THREADS ? static_cast<Sequence*>(room) : nullptr};
    const bool has_sequence = snapshot.sequences && threadIdx.x <= (args.batch | 31);
    Sequence own = {};
    if (has_sequence) snapshot.sequences[threadIdx.x] = own = Sequence::read<VOLATILE>(args, threadIdx.x);
    sync_barrier_init<CLUSTER>();
    if (CLUSTER == 1 && warp == 0) warm_up();  // clusters are bound by compute, not by memory
    if (!snapshot.sequences) pdl_wait_only(), Plan<KEYS>::prefetch(args);

    TableEntry entry;
    int key;
#pragma unroll 1
    for (bool is_checked = !snapshot.sequences;; is_checked = true) {
      const char* address = nullptr;
      if (warp == PLANNER) {
        scheduler.start(args, snapshot);
        const Segment& first = scheduler.segments[0];
        if (lane_id() == 0) pipeline.cursor.tile = first.begin;
        key = move_to(first, first.begin);
        if (key < first.length) address = args.table.address(first.sequence, u32(key) / pool.page_size);
      }
      pdl_wait_only();
      if (!EARLY_SPLITS) pdl_launch_dependents();
      const u32* words = reinterpret_cast<const u32*>(address);
      entry = {words ? words[0] : ~0u, words && args.table.entries.item_bytes == 8 ? words[1] : 0};
      if (threadIdx.x == THREADS / 2) Plan<KEYS>::clear_splits(args);
      const Sequence now = has_sequence && !is_checked ? Sequence::read(args, threadIdx.x) : own;
      const bool changed = now.first_token != own.first_token || now.queries != own.queries || now.length != own.length;
      if (!__syncthreads_or(changed)) break;
      if (has_sequence) snapshot.sequences[threadIdx.x] = own = now;
      __syncthreads();
    }
    // The queries would queue behind the tiles. Where memory is not the bound, only one tile goes ahead of them.
    const Segment& first = scheduler.segments[0];
    const bool streams = CLUSTER == 1 && first.end - first.begin > 8;
    pipeline.has_queries.arrive(streams & threadIdx.x == 0);
    scheduler.published[0].arrive(threadIdx.x == 0);
    if (warp != PLANNER) tiles = -1;
    else location = pool.find(entry, key);
    if (EARLY_SPLITS && warp == PLANNER && tiles < 0 && lane_id() == 0) pdl_fence_and_launch_dependents();
    __syncwarp();  // or ptxas takes all that follows for divergent, and runs out of registers
  }

  DEVICE void start() const {}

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
    if (stage.index == 1) pipeline.has_queries.wait(0);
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

  // Starts a run of tiles. Returns the first key of this lane's box.
  DEVICE int move_to(const Segment& segment, int tile) {
    tiles = warp_uniform(segment.end ? min(tiles_per_lookup(), segment.end - tile) : -1);
    row = (lane_id() * CLUSTER + blockIdx.x % CLUSTER) * maps.box_rows;
    evict_first = segment.queries * args.heads <= ROWS * CLUSTER;
    return tile * KEYS + row;
  }

  // Moves the cursor to the next run of tiles, publishes their segment if it is new, and looks up their pages.
  DEVICE void look_ahead() {
    TileScheduler& scheduler = pipeline.scheduler;
    auto& cursor = pipeline.cursor;
    __syncwarp();
    if (lane_id() == 0 && (cursor.tile += tiles_per_lookup()) >= scheduler.segments[cursor.slot].end) {
      scheduler.plan.record_split(args, scheduler.segments[cursor.slot]);
      const int slot = cursor.slot = cursor.slot + 1 == SEGMENT_SLOTS ? 0 : cursor.slot + 1;
      scheduler.compute(args, slot);
      scheduler.published[slot].arrive();
      cursor.tile = scheduler.segments[slot].begin;
      if (EARLY_SPLITS && scheduler.segments[slot].end == 0) pdl_fence_and_launch_dependents();
    }
    __syncwarp();
    const Segment& segment = scheduler.segments[cursor.slot];
    location = args.find(pool, segment, move_to(segment, cursor.tile));
  }
};
