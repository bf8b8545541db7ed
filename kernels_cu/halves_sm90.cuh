// What the sources share in which a tile lands in halves: rows_sm90.cuh and boxes_sm90.cuh.
//
// Each mixer warp looks after 16 rows of the columns that its own warpgroup multiplies, so it need not wait for
// the other to refill them. The second mixer also brings the rope, once both have used the weights in its place.
//
// 8-bit rows wait in the warp's own staging, two tiles ahead, and are widened to T, with their group's scale,
// when their tile is free. There is no room to stage a 16-bit rope beside them: it is brought into L2 with them,
// and copied when they are widened.
#pragma once
#include "tiles_sm90.cuh"

constexpr bool STAGED_ROPE = ROPE && sizeof(ROPE_T) == 1, LATE_ROPE = ROPE && STAGED && !STAGED_ROPE;
static_assert(CLUSTER == 1 && POOL_ALIGN == 16 && (!STAGED || STAGES == 2));

// 16 rows of COLUMNS 8-bit values, in runs of up to 128 columns that are swizzled as TMA does it.
template <int COLUMNS> struct StagedRows {
  static constexpr int RUN = least(most(COLUMNS, 32), 128) / 16, PIECES = most(COLUMNS / 32, 1);  // a run; half a row
  uint4 pieces[32 * PIECES];

  DEVICE u32 address(u32 row, u32 piece) const {
    return shared_address(pieces) + ((piece / RUN * 16 + row) * RUN + (piece % RUN ^ row * RUN / 8 % RUN)) * 16;
  }

  // Lane l widens half l / 16 of row l % 16, to atoms that lie `down` bytes apart along the rows from `to`.
  DEVICE void widen_to(u32 to, u32 down, u32 lane, float scale) const {
    const u32 column = lane / 16 * (COLUMNS / 2), from = address(lane % 16, column / 16);
    to += lane % 16 / 8 * down + column / 64 * ATOM_BYTES + swizzled(lane % 8, column % 64 / 8);
    uint4 next = load_shared(from);
#pragma unroll
    for (int piece = 0; piece < PIECES; ++piece) {
      const uint4 bytes = next;
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        if (half == (GROUP != 0) && piece + 1 < PIECES) next = load_shared(from ^ (piece + 1) * 16);  // as early as registers allow
        const uint2 low = widen_four<LATENT_T, T, GROUP != 0>(half ? bytes.z : bytes.x, scale);
        const uint2 high = widen_four<LATENT_T, T, GROUP != 0>(half ? bytes.w : bytes.y, scale);
        store_shared((to ^ (2 * piece + half) % 8 * 16) + piece / 4 * ATOM_BYTES, {low.x, low.y, high.x, high.y});
      }
    }
  }
};

// Of 16 rows of one tile.
struct alignas(ATOM_BYTES) Staging {
  StagedRows<MIXER_COLUMNS> latent[2];
  union {
    StagedRows<ROPE> rope;
    struct {
      float scales[2][16][4];  // each mixer's own copy
      union {                  // of a late rope
        const char* addresses[16];
        Place place;
      };
    };
  };
};

struct MixerWarp {
  static constexpr int PLANNER = 4;  // a warp of the first mixer, which runs ahead of the second
  static constexpr int MIXER_BARRIER = 2, BYTES = STAGED ? STAGES * 4 * sizeof(Staging) : 0;

  Shared& shared;
  const DecodeArgs& args;
  int warp;
  // In one register. It starts as if at the end of a segment before the first.
  u32 post : 3, lap : 1;
  int next_tile : 28;  // of that segment. After the block's last it counts down from -1.

  DEVICE MixerWarp(Shared& shared, const DecodeArgs& args, int warp)
      : shared(shared), args(args), warp(warp), post(POSTS - 1), lap(1), next_tile(0) {}

  static DEVICE u32 lane() { return recomputed(threadIdx.x) % 32u; }
  DEVICE int half() const { return warp / 4 - 1; }
  DEVICE const Segment& segment() const { return shared.agenda.segments[post]; }
  DEVICE Staging& staging(int stage) const { return reinterpret_cast<Staging*>(&shared + 1)[4 * stage + warp % 4]; }
  DEVICE u32 latent_of(int stage) const {
    return shared_address(shared.tiles[stage].latent[warp % 4 * 2]) + Tile::column_offset(half() * MIXER_COLUMNS);
  }
  DEVICE u32 rope_of(int stage) const { return shared_address(shared.tiles[stage].rope) + warp % 4 * 2 * ATOM_BYTES; }
  DEVICE int group_of(u32 lane) const { return (2 * half() + lane / 16) * LATENT / 512; }

  // Until nobody reads this warp's part of the tile.
  DEVICE void await_readers(Ring<STAGES> stage) const {
    if (ROPE && half()) shared.freed[stage.index].wait(stage.parity);
    else sync_threads(MIXER_BARRIER + half(), 128);
  }

  // Moves on to the next segment if this one has no more tiles. False if the block has none.
  DEVICE bool advance() {
    if (agreed(next_tile < 0)) return --next_tile, false;
    if (agreed(next_tile < segment().end)) return true;
    if (++post == POSTS) post = 0, lap ^= 1;
    if (warp == PLANNER && lane() == 0) shared.agenda.post(args, post);
    __syncwarp();
    shared.agenda.posted[post].wait(lap);
    next_tile = uniform(segment().end ? segment().begin : -1);
    const int row = (warp - 4) * 8 + lane();  // the scorer will wait for its queries
    if (lane() < 8 && row < segment().rows) prefetch_bytes(args.row_of(args.q_latent, args.first_row(segment()) + row), 2 * LATENT);
    __syncwarp();
    return agreed(next_tile >= 0);
  }

  DEVICE bool has_staged() const { return agreed(next_tile >= -1); }

  // Turns staged rows that have landed into this warp's part of a tile.
  DEVICE void widen(int stage) const {
    const u32 lane = this->lane();
    const Staging& own = staging(stage);
    own.latent[half()].widen_to(latent_of(stage), Tile::DOWN, lane, GROUP ? own.scales[half()][lane % 16][group_of(lane)] : 1.f);
    if (STAGED_ROPE && half()) own.rope.widen_to(rope_of(stage), ATOM_BYTES, lane, 1.f);
    fence_for_async_reads();
    __syncwarp();
    shared.landed[stage][half()].arrive(lane == 0);
  }
};
