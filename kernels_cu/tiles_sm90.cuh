// A tile of 64 cached rows in shared memory, and the source that fills it from pages.
//
// The warps that compute know only Tile. Another row format, or another way to address rows, is
// another source with PagedSource's members: it must leave 16-bit rows in this layout, with zeros
// where no row exists, and complete the tile's barriers.
#pragma once
#include "decode_args.cuh"
#include "sm90.cuh"

struct alignas(ATOM_BYTES) Tile {
  static constexpr int KEYS = 64;
  // The latent columns come in slabs, each with a barrier, so that the first product can start
  // before the whole tile has landed. The rope columns count toward the last slab.
  static constexpr int SLABS = TUNE_SLABS, SLAB_COLUMNS = LATENT / SLABS;
  static constexpr int DOWN = SLAB_COLUMNS / 64 * ATOM_BYTES;  // from eight rows to the next

  u8 latent[SLABS][KEYS / 8][DOWN];
  u8 rope[KEYS / 8 * ATOM_BYTES];  // once the scores are known, their weights take its place

  // Where row 0 has this column, from the start of `latent`.
  static DEVICE constexpr u32 column_offset(int column) {
    return column / SLAB_COLUMNS * (KEYS / 8 * DOWN) + column % SLAB_COLUMNS / 64 * ATOM_BYTES + column % 64 * 2;
  }
};

// Both maps see the pool as [page][8-row group][64-column atom][row][column], so that one box lands
// as whole rows of atoms. A box is `box_rows` rows of one page, and a slab wide.
struct PoolMaps {
  TensorMap latent, rope;
  int box_rows;  // 8, 16 or 32, and a divisor of the page size
};

// Fills tiles by TMA, one lane a box. The blocks of a cluster each fetch some boxes for all of them.
struct PagedSource {
  static constexpr int ARRIVALS = 1;  // at each of a tile's barriers
  // Boxes past the end of a sequence arrive as zeros, but the box that holds the end brings whatever
  // the page held: rows from the end up to the next multiple of this must be cleared.
  static constexpr int STALE_ROWS = 32;
  static constexpr int AHEAD = TUNE_AHEAD;  // tiles between a prefetch into L2 and the copy

  const DecodeArgs& args;
  const Pool& pool;
  const PoolMaps& maps;

  DEVICE void prepare() const {
    maps.latent.prefetch();
    if (ROPE) maps.rope.prefetch();
  }

  // A whole warp calls look_up and then, once the tile may be overwritten, fill. The lower half of
  // the lanes copy this tile's boxes; the upper half prefetch those of a later one.
  using Lookup = Place;

  DEVICE int box_row() const { return (lane_id() % 16 * CLUSTER + blockIdx.x % CLUSTER) * maps.box_rows; }

  DEVICE Lookup look_up(const Segment& segment, int index) const {
    const int key = (index + lane_id() / 16 * AHEAD) * Tile::KEYS + box_row();
    const bool has_rows = box_row() < Tile::KEYS && key < min(segment.length, segment.end * Tile::KEYS);
    return has_rows ? args.table.find(pool, segment.sequence, key) : NOWHERE;
  }

  DEVICE void fill(Tile& tile, Barrier (&landed)[Tile::SLABS], const Segment& segment, Lookup place) const {
    const bool prefetches = lane_id() >= 16;
    const int row = box_row(), group = u32(place.row) / 8;
    const u64 policy = eviction_policy(TUNE_EVICT && segment.queries * args.heads <= ROWS * CLUSTER);
    if (lane_id() < Tile::SLABS)
      landed[lane_id()].arrive_expecting(sizeof(tile.latent[0]) + (ROPE && lane_id() == Tile::SLABS - 1 ? sizeof(tile.rope) : 0));
    __syncwarp();
#pragma unroll
    for (int slab = 0; slab < Tile::SLABS; ++slab) {
      if (row < Tile::KEYS && !prefetches) {
        copy_box<CLUSTER>(shared_address(tile.latent[slab][row / 8]), maps.latent, slab * Tile::SLAB_COLUMNS / 64, group,
                          place.page, landed[slab], policy);
        if (ROPE && slab == Tile::SLABS - 1)
          copy_box<CLUSTER>(shared_address(tile.rope + row * 128), maps.rope, 0, group, place.page, landed[slab], policy);
      }
      __syncwarp();
    }
    if (AHEAD && prefetches && place.exists()) {
#pragma unroll
      for (int slab = 0; slab < Tile::SLABS; ++slab) prefetch_box(maps.latent, slab * Tile::SLAB_COLUMNS / 64, group, place.page);
      if (ROPE) prefetch_box(maps.rope, 0, group, place.page);
    }
    __syncwarp();
  }
};
