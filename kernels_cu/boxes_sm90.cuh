// The source of tiles for 8-bit pages of a multiple of 16 rows, which are staged by TMA.
//
// Widening is divided as in halves_sm90.cuh, and leaves the mixers little time. The first has the rope to see to,
// so the second fetches for both: a warp looks up 32 tiles at once, and each lane then copies the box that it found.
#pragma once
#include "halves_sm90.cuh"

// Each sees the pool as [page][128-byte run][row][16-bit column]. A box is 16 whole rows.
struct PoolMaps {
  TensorMap latent, rope, scales;
};

struct Source : MixerWarp {
  static constexpr int STALE_ROWS = 16;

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
    for (Barrier& staged : shared.staged) staged.init(4);
  }

  DEVICE void start() {
    if (warp == PLANNER) shared.agenda.start(args);
#pragma unroll 1
    for (u32 tile = 0; tile < 2 * STAGES; ++tile) {
      if (tile >= STAGES && has_staged()) shared.staged[tile % STAGES].wait(0), unstage({tile % STAGES, 1});
      fetch(tile % STAGES, tile < STAGES);
    }
  }

  DEVICE void meanwhile(Ring<STAGES> stage) const {
    if (has_staged()) shared.staged[stage.index].wait(stage.parity ^ 1);
  }

  DEVICE void refill(Ring<STAGES> stage) {
    if (has_staged()) unstage(stage);
    fetch(stage.index, stage.parity ^ 1);
  }

  // Into staging whose last tile has the `earlier` parity.
  DEVICE void fetch(int stage, u32 earlier) {
    if (agreed(tiles == 0)) {
      if (!advance()) return;
      tiles = uniform(min(segment().end - next_tile, 32));
      next_tile += tiles;
      const int key = max(next_tile - 1 - int(lane()), 0) * KEYS + warp % 4 * 16;
      const Place place = half() ? args.find(pool, segment(), key) : NOWHERE;
      page = place.page, box_index = place.row / 16;
    }
    --tiles;
    if (!half()) return;
    shared.landed[stage][ROPE ? PARTS - 1 : 0].wait(earlier);  // the first mixer has widened its share too
    if (lane() == tiles) {
      Staging& own = staging(stage);
      Barrier& staged = shared.staged[stage];
      const int box[5] = {0, 16 * box_index, 0, page, 0};
      const u64 policy = eviction_policy(!GROUP && i64(args.tokens) * args.heads <= i64(ROWS) * args.batch);
      if (LATE_ROPE) own.place = {page, box[1]};
      staged.arrive_expecting(sizeof(own.latent) + (GROUP ? sizeof(own.scales) : 16 * ROPE));
      copy_box<1>(shared_address(own.latent), maps.latent, box, staged, policy);
      if (GROUP) copy_box<1>(shared_address(own.scales), maps.scales, box, staged, policy);
      if (STAGED_ROPE) copy_box<1>(shared_address(&own.rope), maps.rope, box, staged, policy);
      if (LATE_ROPE) prefetch_box(maps.rope, box);
    }
    __syncwarp();
  }

  // A late rope comes from L2 by cp.async, eight lanes to a row.
  DEVICE void unstage(Ring<STAGES> stage) const {
    widen(stage, [&](int index) {
      const u32 lane = this->lane();
      const Place place = staging(index).place;
      const char* from = pool.rope.at(max(place.page, 0), place.row + lane / 8) + lane % 8 * 16;
#pragma unroll
      for (int row = 0; row < 16; row += 4, from += 4 * pool.rope.inner_stride)
        if (int(lane % 8) < ROPE / 8)
          copy_async(rope_of(index) + swizzled(row + lane / 8, lane % 8), from, place.exists());
    });
  }
};
