// The source of tiles for 8-bit pages of a multiple of 16 rows: each mixer warp stages its rows by TMA.
//
// The work is divided as in halves_sm90.cuh. Widening leaves a mixer little time, so a warp looks up 32 tiles at
// once, and each lane then copies the box that it found.
#pragma once
#include "halves_sm90.cuh"

// Each sees the pool as [page][128-byte run][row][16-bit column]. A box is 16 rows, and one mixer's runs.
struct PoolMaps {
  TensorMap latent, rope, scales;
};

struct Source : MixerWarp {
  static constexpr int STALE_ROWS = 16;
  static DEVICE constexpr int arrivals(int half) { return half && LATE_ROPE ? 8 : 4; }

  const Pool& pool;
  const PoolMaps& maps;
  int page = 0;        // of this lane's box,
  u32 box_index : 26;  // and which of the page's it is
  u32 tiles : 6;       // looked up and not yet fetched. The next is lane tiles - 1's.

  DEVICE Source(Shared& shared, const DecodeArgs& args, const Pool& pool, const PoolMaps& maps, int warp)
      : MixerWarp{shared, args, warp}, pool(pool), maps(maps), box_index(0), tiles(0) {}

  DEVICE void prepare() const {
    maps.latent.prefetch();
    if (ROPE) maps.rope.prefetch();
    if (GROUP) maps.scales.prefetch();
    for (Barrier& staged : shared.staged) staged.init(8);
  }

  DEVICE void start() {
    if (warp == PLANNER) shared.agenda.start(args);
#pragma unroll 1
    for (u32 tile = 0; tile < 2 * STAGES; ++tile) {
      if (tile >= STAGES && has_staged()) shared.staged[tile % STAGES].wait(0), unstage(tile % STAGES);
      if (tile < 2 * STAGES - 1) fetch(tile % STAGES);
    }
  }

  DEVICE void meanwhile(Ring<STAGES> stage) {
    fetch(stage.index ^ 1);
    if (has_staged()) shared.staged[stage.index].wait(stage.parity ^ 1);
  }

  DEVICE void refill(Ring<STAGES> stage) {
    await_readers(stage);
    if (has_staged()) unstage(stage.index);
  }

  DEVICE void fetch(int stage) {
    if (agreed(tiles == 0)) {
      if (!advance()) return;
      tiles = uniform(min(segment().end - next_tile, 32));
      next_tile += tiles;
      const Place place = args.find(pool, segment(), max(next_tile - 1 - int(lane()), 0) * KEYS + warp % 4 * 16);
      page = place.page, box_index = place.row / 16;
    }
    if (lane() == --tiles) {
      const Place place = {page, 16 * box_index};
      Staging& own = staging(stage);
      Barrier& staged = shared.staged[stage];
      const int box[5] = {0, place.row, 0, place.page, 0};
      const u64 policy = eviction_policy(!GROUP && i64(args.tokens) * args.heads <= i64(ROWS) * args.batch);
      staged.arrive_expecting(16 * MIXER_COLUMNS + (GROUP ? sizeof(own.scales[0]) : 0) + (STAGED_ROPE && half() ? 16 * ROPE : 0));
      copy_box<1>(shared_address(&own.latent[half()]), maps.latent, {0, place.row, half() * MIXER_COLUMNS / 128, place.page, 0}, staged, policy);
      if (GROUP) copy_box<1>(shared_address(own.scales[half()]), maps.scales, box, staged, policy);
      if (STAGED_ROPE && half()) copy_box<1>(shared_address(&own.rope), maps.rope, box, staged, policy);
      if (LATE_ROPE && half()) prefetch_box(maps.rope, box), own.place = place;
    }
    __syncwarp();
  }

  DEVICE void unstage(int stage) const {
    if (LATE_ROPE && half() && lane() == 0) {
      const Place rope = staging(stage).place;
      shared.landed[stage][1].arrive_expecting(2 * ATOM_BYTES);
      copy_box<1>(rope_of(stage), maps.rope, {0, rope.row, 0, rope.page, 0}, shared.landed[stage][1], eviction_policy(false));
    }
    __syncwarp();
    widen(stage);
  }
};
