// The cp.async producer, for rows that TMA cannot load: those gathered one by one, or on pages of any size. See
// tiles_sm90.cuh, which includes this.
//
// Each warp copies its share of a tile's rows by cp.async, which writes zeros for a row that does not exist. A load
// from the table queues behind those copies, so it is made for several tiles at once, and a tile before it is used.
#pragma once

struct Producer {
  static constexpr int OWN_ROWS = KEYS / PRODUCER_WARPS, PLANNER = 0, STALE_ROWS = 1;
  static constexpr int LOOKUP_TILES = 32 / OWN_ROWS;    // whose rows a warp's lanes look up together
  static constexpr int ARRIVALS = PRODUCER_WARPS * 33;  // per warp: one arrival, and one for each lane's cp.async
  static_assert(CLUSTER == 1 && SEGMENT_SLOTS <= 16);

  Tile* ring;
  KvPipeline& pipeline;
  const DecodeArgs& args;
  const Pool& pool;
  int warp;          // among the producer's warps
  TableEntry entry;  // of this lane's row
  // The position in the scheduler's ring, and the next tile, packed into one register.
  u32 slot : 4, parity : 1;
  int next_tile : 27;  // of the current segment; -1 after the block's last

  DEVICE Producer(Tile* ring, KvPipeline& pipeline, const DecodeArgs& args, const Pool& pool, const PoolMaps&, int warp)
      : ring(ring),
        pipeline(pipeline),
        args(args),
        pool(pool),
        warp(warp),
        slot(SEGMENT_SLOTS - 1),
        parity(1),
        next_tile(0) {}

  DEVICE void prepare() const { pipeline.prepare(ARRIVALS); }
  DEVICE void warm_up() const {}

  DEVICE void start() {
    if (warp == PLANNER) pipeline.scheduler.start(args);
  }

  // Moves on to the next segment if this one has no more tiles.
  DEVICE bool ready() {
    if (!has_more()) return false;
    if (warp_any(next_tile < segment().end)) return true;
    if (++slot == SEGMENT_SLOTS) slot = 0, parity ^= 1;
    if (warp == PLANNER && lane() == 0) pipeline.scheduler.publish(args, slot);
    __syncwarp();
    pipeline.scheduler.published[slot].wait(parity);
    next_tile = warp_uniform(segment().end ? segment().begin : -1);
    if (!has_more()) return false;
    look_up();
    if (lane() < 64 / PRODUCER_WARPS) prefetch_query(args, segment(), warp * (64 / PRODUCER_WARPS) + lane());
    __syncwarp();
    return true;
  }

  DEVICE void fill(PipelineState<STAGES> stage) {
    if (!has_more()) return;
    const u32 lane = this->lane(), first_lane = u32(next_tile) % LOOKUP_TILES * OWN_ROWS;
    const Pool& from = args.pool_at(pool, segment(), next_tile * KEYS);
    const RowLocation location = args.locate(pool, segment(), next_tile * KEYS + own_row(), entry);
    if (u32(++next_tile) % LOOKUP_TILES == 0) look_up();
    const u32 present = __ballot_sync(FULL_MASK, location.exists()) >> first_lane;
    const auto row_of = [&](const Tensor& part) {
      return location.exists() ? part.at(location.page, location.row) : nullptr;
    };

    pipeline.empty[stage.index].wait(stage.parity);
    Tile& tile = ring[stage.index];
    using Bits = typename Word<8 / PRODUCER_WARPS>::type;
    if (SPARSE && lane == 0)
      reinterpret_cast<Bits*>(&pipeline.present[stage.parity ^ 1][stage.index])[warp] = present | ~0u << OWN_ROWS;
    copy_rows<LATENT_BYTES / 16>(row_of(from.latent), first_lane, lane, [&](u32 row, u32 piece) {
      return shared_address(tile.latent) + Tile::piece_offset(row, piece);
    });
    copy_rows<ROPE_BYTES / 16>(row_of(from.rope), first_lane, lane,
                               [&](u32 row, u32 piece) { return shared_address(tile.rope) + swizzled(row, piece); });
#if GROUP
    const char* scales = shuffle(row_of(from.scales), first_lane + lane % OWN_ROWS);
#pragma unroll
    for (int first = 0; 4 * first < STORED_LATENT / GROUP * SCALE_BYTES; first += 32 / OWN_ROWS) {
      const int word = first + lane / OWN_ROWS;
      cp_async_4(shared_address(&tile.scales[own_row()][word]), scales + 4 * word, scales);
    }
#endif
    pipeline.full[stage.index].cp_async_arrive();
    pipeline.full[stage.index].arrive(lane == 0);
  }

 private:
  static DEVICE u32 lane() { return no_hoist(threadIdx.x) % 32u; }
  DEVICE u32 own_row() const { return warp * OWN_ROWS + lane() % OWN_ROWS; }
  DEVICE const Segment& segment() const { return pipeline.scheduler.segments[slot]; }
  DEVICE bool has_more() const { return warp_any(next_tile >= 0); }

  DEVICE void look_up() {
    const int tile = u32(next_tile) / LOOKUP_TILES * LOOKUP_TILES + lane() / OWN_ROWS;
    entry = args.fetch(pool, segment(), tile * KEYS + own_row());
  }

  static DEVICE const char* shuffle(const char* address, u32 lane) {
    return reinterpret_cast<const char*>(__shfl_sync(FULL_MASK, u64(address), lane));
  }

  // Copies PIECES * 16 bytes of each of the warp's rows, eight lanes per row. The lanes from `first_lane` give the
  // rows' addresses, or null.
  template <int PIECES, class To> DEVICE void copy_rows(const char* own, u32 first_lane, u32 lane, To to) const {
#pragma unroll
    for (int first_row = 0; first_row < OWN_ROWS && PIECES; first_row += 4) {
      const u32 row = first_row + lane / 8;
      const char* from = shuffle(own, first_lane + row);
#pragma unroll
      for (int first = 0; first < PIECES; first += 8)
        if (first + int(lane % 8) < PIECES)
          cp_async_16(to(warp * OWN_ROWS + row, lane % 8) + first / 8 * ATOM_BYTES, from + 16 * (first + lane % 8),
                      from);
    }
  }
};
