// What the sources share in which every mixer warp fetches: rows_sm90.cuh and boxes_sm90.cuh.
//
// Each mixer warp looks after 16 rows of the columns that its own warpgroup multiplies, so it need not wait for
// the other to refill them. The first mixer also brings the rope, once both have used the weights in its place.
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
  // It calls `await_room` before its first store, and `halfway`.
  template <class Wait, class Callback>
  DEVICE void widen_to(u32 to, u32 down, u32 lane, float scale, Wait await_room, Callback halfway) const {
    // Beside wgmma a load takes hundreds of clocks, so they run as many half pieces ahead as there are registers for.
    constexpr int AHEAD = MIXERS == 1 ? (GROUP ? 6 : 16) : GROUP ? 1 : 2;
    const u32 column = lane / 16 * (COLUMNS / 2), from = address(lane % 16, column / 16);
    to += lane % 16 / 8 * down + column / 64 * ATOM_BYTES + swizzled(lane % 8, column % 64 / 8);
    uint4 bytes[PIECES];
#pragma unroll
    for (int step = -AHEAD; step < 2 * PIECES; ++step) {
      if (step == 0) await_room();
      if (const int next = step + AHEAD; next % 2 == 0 && next < 2 * PIECES)
        bytes[next / 2] = load_shared(from ^ next * 8);
      if (step < 0) continue;
      const uint2 low =
          widen_four<LATENT_T, T, GROUP != 0>(step % 2 ? bytes[step / 2].z : bytes[step / 2].x, scale, scale);
      const uint2 high =
          widen_four<LATENT_T, T, GROUP != 0>(step % 2 ? bytes[step / 2].w : bytes[step / 2].y, scale, scale);
      store_shared((to ^ step % 8 * 16) + step / 8 * ATOM_BYTES, {low.x, low.y, high.x, high.y});
      if (step + 1 == PIECES) halfway();
    }
  }
};

// Of 16 rows of one tile.
struct alignas(ATOM_BYTES) Staging {
  StagedRows<MIXER_COLUMNS> latent[2];
  union {
    StagedRows<ROPE> rope;
    struct {
      float scales[16][4];
      union {  // of a late rope
        const char* addresses[16];
        Place place;
      };
    };
  };
};

struct MixerWarp {
  static constexpr int PLANNER = 4;  // a warp of the first mixer, which runs ahead of the second
  static constexpr int MIXER_BARRIER = 2, BYTES = STAGED ? STAGES * 4 * sizeof(Staging) : 0;
  // One for each warp, and one for each lane that copies straight to the tile.
  static DEVICE constexpr int arrivals(int part) {
    return !STAGED ? 8 + 256 : part < 2 || !ROPE ? 4 : LATE_ROPE ? 4 + 128 : 8;
  }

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

  DEVICE bool brings_rope() const { return ROPE && !half(); }

  // Until nobody reads this warp's part of a tile.
  DEVICE void await_latent_readers(Ring<STAGES> stage) const {
    if (MIXERS == 1) await_rope_readers(stage);
    else sync_threads(MIXER_BARRIER + half(), 128);
  }
  DEVICE void await_rope_readers(Ring<STAGES> stage) const { shared.freed[stage.index].wait(stage.parity); }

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
    if (lane() < 8 && row < segment().rows)
      prefetch_bytes(args.row_of(args.q_latent, args.first_row(segment()) + row), 2 * LATENT);
    __syncwarp();
    return agreed(next_tile >= 0);
  }

  DEVICE bool has_staged() const { return agreed(next_tile >= -1); }

  DEVICE void publish(int stage, int part) const {
    fence_for_async_reads();
    __syncwarp();
    shared.landed[stage][part].arrive(lane() == 0);
  }

  // Turns staged rows that have landed into this warp's part of a tile, once the products of the stage's `earlier`
  // lap are done. copy_rope(stage) starts the cp.async of a late rope.
  template <class Copy> DEVICE void widen(Ring<STAGES> earlier, Copy copy_rope) const {
    const u32 lane = this->lane(), stage = earlier.index;
    const Staging& own = staging(stage);
    const float scale = GROUP ? own.scales[lane % 16][group_of(lane)] : 1.f;
    own.latent[half()].widen_to(latent_of(stage), Tile::DOWN, lane, scale, [&] { await_latent_readers(earlier); }, [&] {
      if (half()) publish(stage, 1);
    });
    publish(stage, 2 * half());
    if (!brings_rope()) return;
    earlier.index = recomputed(stage);
    if (LATE_ROPE) {
      await_rope_readers(earlier);
      copy_rope(earlier.index);
      return shared.landed[earlier.index][PARTS - 1].arrive_after_copies();
    }
    own.rope.widen_to(rope_of(stage), ATOM_BYTES, this->lane(), 1.f, [&] { await_rope_readers(earlier); }, [] {});
    publish(stage, PARTS - 1);
  }
};
