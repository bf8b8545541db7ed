// The cp.async producer, for rows that TMA cannot load as wgmma needs them: those gathered one by one, or on pages
// of any size. See tiles_sm90.cuh, which includes this.
//
// Each warp copies its share of a tile's rows by cp.async, which writes zeros for a row that does not exist. A load
// from the table queues behind those copies, so it is made for several tiles at once, and well ahead.
//
// If the including kernel defines QUERIES_IN_RING as 1, each segment's queries come as a tile before its keys.
#pragma once

struct Producer {
  static constexpr int OWN_ROWS = KEYS / PRODUCER_WARPS, PLANNER = 0, STALE_ROWS = 1;
  static constexpr int LOOKUP_TILES = 32 / OWN_ROWS;    // whose rows a warp's lanes look up together
  static constexpr int ARRIVALS = PRODUCER_WARPS * 33;  // per warp: one arrival, and one for each lane's cp.async
  static_assert(CLUSTER == 1 && SEGMENT_SLOTS <= 8);

  Tile* ring;
  KvPipeline& pipeline;
  const DecodeArgs& args;
  const Pool& pool;
  int warp;                            // among the producer's warps
  const char *latent, *rope, *scales;  // of this lane's row, or null
  TableEntry entry;                    // of its next
  // Packed into one register: the position in the scheduler's ring, whether `entry` or the queries are due, and the
  // next tile.
  u32 slot : 3, parity : 1, entry_due : 1, queries_due : 1;
  int next_tile : 26;  // of the current segment; -1 after the block's last

  DEVICE Producer(Tile* ring, KvPipeline& pipeline, const DecodeArgs& args, const Pool& pool, const PoolMaps&, int warp)
      : ring(ring),
        pipeline(pipeline),
        args(args),
        pool(pool),
        warp(warp),
        slot(SEGMENT_SLOTS - 1),
        parity(1),
        entry_due(false),
        queries_due(false),
        next_tile(0) {}

  DEVICE void prepare() const {
    pipeline.prepare(ARRIVALS);
    pipeline.scheduler.segments[SEGMENT_SLOTS - 1].end = 0;  // as if an earlier segment had just been finished
  }

  DEVICE void enter(void*) const {
    sync_barrier_init<CLUSTER>();
    pdl_wait();
    Plan<KEYS>::prefetch(args);
  }

  DEVICE void start() {
    if (warp == PLANNER) pipeline.scheduler.start(args);
  }

  // Moves on to the next segment if this one has no more tiles.
  DEVICE bool ready() {
    if (!has_more()) return false;
    entry_due = u32(next_tile) % LOOKUP_TILES == 0 || at_queries(), queries_due = false;
    if (warp_any(next_tile < segment().end)) return true;
    if (++slot == SEGMENT_SLOTS) slot = 0, parity ^= 1;
    if (warp == PLANNER && lane() == 0) publish();
    __syncwarp();
    pipeline.scheduler.published[slot].wait(parity);
    next_tile = warp_uniform(segment().end ? segment().begin : -1);
    entry_due = next_tile >= 0;
    latent = rope = scales = nullptr, entry = {};  // so that the planner above can have their registers
    if (!has_more()) return false;
    entry = args.fetch(pool, segment(), own_key());
    queries_due = true;
    if (!QUERIES_IN_RING && lane() < OWN_ROWS) prefetch_query(args, segment(), own_row());
    __syncwarp();
    return true;
  }

  DEVICE void locate() {
    if (!warp_any(entry_due)) return;
    entry_due = false;
    if (QUERIES_IN_RING && warp_any(queries_due)) locate_query();
    else locate_keys();
    __syncwarp();  // or ptxas takes the caller's loop for divergent, and runs out of registers
  }

  DEVICE void fill(PipelineState<STAGES> stage) {
    if (!has_more()) return;
    const u32 lane = this->lane(), first_lane = u32(next_tile) % LOOKUP_TILES * OWN_ROWS;
    next_tile += !at_queries();
    const u32 present = __ballot_sync(FULL_MASK, latent != nullptr) >> first_lane;
    pipeline.empty[stage.index].wait(stage.parity);
    Tile& tile = ring[stage.index];
    using Bits = typename Word<OWN_ROWS / 8>::type;
    if (SPARSE && lane == 0) reinterpret_cast<Bits*>(&pipeline.present[stage.parity ^ 1][stage.index])[warp] = present;
    // A shuffle queues behind the copies too, so as many as the registers allow are made first.
#pragma unroll
    for (int first = 0; first < OWN_ROWS; first += 8) {
      const char* from[2][2];
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        from[i][0] = shuffle(latent, first_lane + first + 4 * i + lane / 8);
        if (ROPE_BYTES) from[i][1] = shuffle(rope, first_lane + first + 4 * i + lane / 8);
      }
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        const u32 row = 4 * i + lane / 8, group = (warp * OWN_ROWS + first) / 8, offset = swizzled(row, lane % 8);
        copy_row<LATENT_BYTES>(shared_address(tile.latent[group]) + offset, from[i][0], lane % 8);
        copy_row<ROPE_BYTES>(shared_address(tile.rope) + group * ATOM_BYTES + offset, from[i][1], lane % 8);
      }
    }
#if GROUP
    const char* from = shuffle(scales, first_lane + lane % OWN_ROWS);
#pragma unroll
    for (int first = 0; 4 * first < STORED_LATENT / GROUP * SCALE_BYTES; first += 32 / OWN_ROWS) {
      const int word = first + lane / OWN_ROWS;
      cp_async_4(shared_address(&tile.scales[own_row()][word]), from + 4 * word, from);
    }
#endif
    pipeline.full[stage.index].cp_async_arrive();
    pipeline.full[stage.index].arrive(lane == 0);
  }

 private:
  static DEVICE u32 lane() { return no_hoist(threadIdx.x) % 32u; }
  DEVICE u32 own_row() const { return warp * OWN_ROWS + lane() % OWN_ROWS; }
  DEVICE const Segment& segment() const { return pipeline.scheduler.segments[slot]; }
  DEVICE bool at_queries() const { return QUERIES_IN_RING && queries_due; }
  DEVICE bool has_more() const { return warp_any(next_tile >= 0); }

  DEVICE void publish() const {
    TileScheduler& scheduler = pipeline.scheduler;
    if (slot || scheduler.segments[SEGMENT_SLOTS - 1].end) scheduler.compute(args, slot);
    else scheduler.plan.clear_splits(args);
    scheduler.published[slot].arrive();
    scheduler.plan.record_split(args, segment());
  }

  DEVICE int own_key() const {
    return (u32(next_tile) / LOOKUP_TILES * LOOKUP_TILES + lane() / OWN_ROWS) * KEYS + own_row();
  }

  DEVICE void locate_query() {
    const bool exists = own_row() < segment().rows;
    latent = exists ? args.row_of(args.q_latent, args.first_row(segment()) + own_row()) : nullptr;
    rope = exists ? args.row_of(args.q_rope, args.first_row(segment()) + own_row()) : nullptr;
  }

  DEVICE void locate_keys() {
    const int key = own_key();
    const Pool& from = args.pool_at(pool, segment(), key);
    const RowLocation location = args.locate(pool, segment(), key, entry);
    const auto address_in = [&](const Tensor& part) {
      return location.exists() ? part.at(location.page, location.row) : nullptr;
    };
    latent = address_in(from.latent), rope = address_in(from.rope), scales = address_in(from.scales);
    entry = args.fetch(pool, segment(), key + LOOKUP_TILES * KEYS);
  }

  static DEVICE const char* shuffle(const char* address, u32 lane) {
    return reinterpret_cast<const char*>(__shfl_sync(FULL_MASK, u64(address), lane));
  }

  // Eight lanes copy BYTES of a row, or write zeros if `from` is null. Each takes the same piece of every atom.
  template <int BYTES> static DEVICE void copy_row(u32 to, const char* from, int piece) {
#pragma unroll
    for (int byte = 0; byte < BYTES; byte += 128)
      if (byte + 16 * piece < BYTES) cp_async_16(to + byte / 128 * ATOM_BYTES, from + byte + 16 * piece, from);
  }
};
