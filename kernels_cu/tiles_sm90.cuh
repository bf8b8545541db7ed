// A tile of 64 cached rows in shared memory, and the source that fills it from pages.
//
// The warps that compute know only Tile. Another row format, or another way to address rows, is
// another source with PagedSource's members: it must leave 16-bit rows in this layout, with zeros
// where no row exists, and complete the tile's barrier.
#pragma once
#include "decode_args.cuh"
#include "sm90.cuh"

struct alignas(ATOM_BYTES) Tile {
  static constexpr int KEYS = 64;
  static constexpr int DOWN = LATENT / 64 * ATOM_BYTES;  // from eight rows to the next

  u8 latent[KEYS / 8][DOWN];
  u8 rope[KEYS / 8 * ATOM_BYTES];  // once the scores are known, their weights take its place

  // Where row 0 has this column, from the start of `latent`.
  static DEVICE constexpr u32 column_offset(int column) { return column / 64 * ATOM_BYTES + column % 64 * 2; }
};

// Both maps see the pool as [page][8-row group][64-column atom][row][column], so that one box lands
// as whole rows of atoms. A box is `box_rows` rows of one page.
struct PoolMaps {
  TensorMap latent, rope;
  int box_rows;  // 8, 16 or 32, and a divisor of the page size
};

// Fills tiles by TMA, one lane a box. The blocks of a cluster each fetch some boxes for all of them.
struct PagedSource {
  static constexpr int ARRIVALS = 1;  // at a tile's barrier
  // Boxes past the end of a sequence arrive as zeros, but the box that holds the end brings whatever
  // the page held: rows from the end up to the next multiple of this must be cleared.
  static constexpr int STALE_ROWS = 32;

  const DecodeArgs& args;
  const Pool& pool;
  const PoolMaps& maps;

  DEVICE void prepare() const {
    maps.latent.prefetch();
    if (ROPE) maps.rope.prefetch();
  }

  // Device memory would idle for some 3 us while the plan is made. So a spare warp of each block brings
  // a few rows into L2, from places spread evenly over the batch: whichever block reads them gains.
  DEVICE void warm_up() const {
    constexpr int ROWS_EACH = 2 * Tile::KEYS;
    const float position = __fdividef(float(blockIdx.x) * args.batch, gridDim.x);
    const int sequence = int(position);
    if (sequence >= args.batch) return;
    const int length = clamp(args.seq_lens.at(sequence), 0, args.longest), row = lane_id() * maps.box_rows;
    const int key = int((position - sequence) * length) / Tile::KEYS * Tile::KEYS + row;
    const Place place = row < ROWS_EACH && key < length ? args.table.find(pool, sequence, key) : NOWHERE;
    if (!place.exists()) return;
    prefetch_box(maps.latent, {0, 0, 0, place.row >> 3, place.page});
    if (ROPE) prefetch_box(maps.rope, {0, 0, 0, place.row >> 3, place.page});
  }

  // A whole warp looks up reach() tiles at once, then calls fill for each in turn.
  struct Lookup {
    Place place;  // of this lane's box
    int row;      // at which the box starts, counted from the next tile to be filled
    bool once;    // no other cluster reads these rows
  };

  DEVICE int reach() const { return 32 * CLUSTER * u32(maps.box_rows) / Tile::KEYS; }

  DEVICE Lookup look_up(const Segment& segment, int first_tile) const {
    const int row = (lane_id() * CLUSTER + blockIdx.x % CLUSTER) * maps.box_rows, key = first_tile * Tile::KEYS + row;
    const Place place = key < segment.length ? args.table.find(pool, segment.sequence, key) : NOWHERE;
    return {place, row, segment.queries * args.heads <= ROWS * CLUSTER};
  }

  DEVICE void fill(Tile& tile, Barrier& landed, Lookup& lookup) const {
    const u32 row = lookup.row;
    const int box[5] = {0, 0, 0, lookup.place.row >> 3, lookup.place.page};
    const u64 policy = eviction_policy(lookup.once);
    if (lane_id() == 0) landed.arrive_expecting(sizeof(tile.latent) + (ROPE ? sizeof(tile.rope) : 0));
    __syncwarp();
    if (row < Tile::KEYS) {
      copy_box<CLUSTER>(shared_address(tile.latent[row / 8]), maps.latent, box, landed, policy);
      if (ROPE) copy_box<CLUSTER>(shared_address(tile.rope + row * 128), maps.rope, box, landed, policy);
    }
    __syncwarp();
    lookup.row -= Tile::KEYS;
  }
};
