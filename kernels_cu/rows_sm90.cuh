// The source of tiles for rows that TMA cannot bring: picked one by one, on pages of any size, or of 8 bits.
//
// Each mixer warp looks after 16 rows of the columns that its own warpgroup multiplies, so it need not wait for
// the other to refill them. The second mixer also brings the rope, once both have used the weights that lay in its place.
// Copies are cp.async, which writes zeros for a row that does not exist.
//
// 16-bit rows go straight to their tile. 8-bit rows wait in the warp's own staging, two tiles ahead, and are
// widened to T, with their group's scale, when their tile is free. There is no room to stage a 16-bit rope beside
// them: it is brought into L2 with them, and copied when they are widened.
#pragma once
#include "tiles_sm90.cuh"

using PoolMaps = Pool;  // the kernel's third parameter, which this source does not read
constexpr bool STAGED_ROPE = sizeof(ROPE_T) == 1;
static_assert(CLUSTER == 1 && POOL_ALIGN == 16 && (!STAGED || STAGES == 2));

// 16 rows of COLUMNS 8-bit values. Lane l widens half l / 16 of row l % 16, whose pieces are swizzled.
template <int COLUMNS> struct StagedRows {
  static constexpr int PIECES = most(COLUMNS / 32, 1);  // of 16 bytes, a lane
  uint4 pieces[32 * PIECES];

  DEVICE u32 of_lane(u32 lane, u32 piece) const {
    return shared_address(pieces) + (lane * PIECES + (piece ^ (lane * PIECES / 8 % PIECES))) * 16;
  }
  DEVICE u32 of_row(u32 row, u32 piece) const { return of_lane(row + piece / PIECES * 16, piece % PIECES); }

  // To swizzled atoms that lie `down` bytes apart along the rows. `to` is that of the first row and column.
  template <class Stored> DEVICE void widen_to(u32 to, u32 down, u32 lane, float scale) const {
    const u32 column = lane / 16 * (COLUMNS / 2), from = of_lane(lane, 0);
    to += lane % 16 / 8 * down + column / 64 * ATOM_BYTES + swizzled(lane % 8, column % 64 / 8);
    uint4 next = load_shared(from);
#pragma unroll
    for (int piece = 0; piece < PIECES; ++piece) {
      const uint4 bytes = next;
      if (piece + 1 < PIECES) next = load_shared(from ^ (piece + 1) * 16);
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const uint2 low = widen_four<Stored, T, GROUP != 0>(half ? bytes.z : bytes.x, scale);
        const uint2 high = widen_four<Stored, T, GROUP != 0>(half ? bytes.w : bytes.y, scale);
        store_shared((to ^ (2 * piece + half) % 8 * 16) + piece / 4 * ATOM_BYTES, {low.x, low.y, high.x, high.y});
      }
    }
  }
};

// Of 16 rows of one tile.
struct alignas(128) Staging {
  StagedRows<MIXER_COLUMNS> latent[2];
  union {
    StagedRows<ROPE> rope;
    struct {
      float scales[2][32];
      const char* ropes[16];  // null for a row that does not exist
    };
    u8 room[1024];
  };
};

struct Source {
  static constexpr int PLANNER = 4;  // a warp of the first mixer, which runs ahead of the second
  static constexpr int MIXER_BARRIER = 2;
  static constexpr int BYTES = STAGED ? STAGES * 4 * sizeof(Staging) : 0, STALE_ROWS = 1;
  // One for each warp, and one for each lane that copies straight to the tile.
  static DEVICE constexpr int arrivals(int half) { return 4 + (!STAGED || (half && ROPE && !STAGED_ROPE) ? 128 : 0); }

  Shared& shared;
  const DecodeArgs& args;
  const Pool& pool;
  const PoolMaps& maps;
  int warp;

  Ring<POSTS> post = {POSTS - 1, 1};  // as if at the end of a segment before the first
  int next_tile = 0;                  // of that segment. After the block's last it counts down from -1.

  DEVICE void prepare() const {}

  // By every mixer warp, as is refill.
  DEVICE void start() {
    if (warp == PLANNER) shared.agenda.start(args);
#pragma unroll 1
    for (u32 tile = 0; tile < (STAGED ? 2 * STAGES : STAGES); ++tile) {
      if (STAGED && tile >= STAGES) widen(tile % STAGES);
      fetch(tile % STAGES, tile / STAGES);
    }
  }

  // This warp has finished with the stage, and has said so.
  DEVICE void refill(Ring<STAGES> stage) {
    if (ROPE && half()) shared.freed[stage.index].wait(stage.parity);
    else sync_threads(MIXER_BARRIER + half(), 128);
    if (STAGED) widen(stage.index);
    fetch(stage.index, STAGED ? stage.parity : stage.parity ^ 1);
  }

  DEVICE int half() const { return warp / 4 - 1; }
  DEVICE Staging& staging(int stage) const { return reinterpret_cast<Staging*>(&shared + 1)[4 * stage + warp % 4]; }
  DEVICE u32 latent_of(int stage) const {
    return shared_address(shared.tiles[stage].latent[warp % 4 * 2]) + Tile::column_offset(half() * MIXER_COLUMNS);
  }
  DEVICE u32 rope_of(int stage) const { return shared_address(shared.tiles[stage].rope) + warp % 4 * 2 * ATOM_BYTES; }

  // Copies PIECES pieces of each of the warp's rows, eight lanes to a row. Lane l gives the address of row l, or null.
  template <int PIECES, class To> DEVICE void copy_rows(const char* own, u32 lane, To to) const {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const u32 row = 4 * i + lane / 8;
      const char* from = reinterpret_cast<const char*>(__shfl_sync(ALL_LANES, u64(own), row));
#pragma unroll
      for (int first = 0; first < PIECES; first += 8)
        if (first + lane % 8 < PIECES) copy_async(to(row, first + lane % 8), from + 16 * (first + lane % 8), from);
    }
  }

  DEVICE void copy_rope(int stage, const char* own, u32 lane) const {
    copy_rows<ROPE / 8>(own, lane, [&](u32 row, u32 piece) { return rope_of(stage) + swizzled(row, piece); });
  }

  // Moves on to the next tile, if the block has one.
  DEVICE bool advance(u32 lane) {
    if (next_tile < 0) return --next_tile, false;
    if (next_tile < uniform(shared.agenda.segments[post.index].end)) return true;
    post.advance();
    if (warp == PLANNER && lane == 0) shared.agenda.post(args, post.index);
    __syncwarp();
    shared.agenda.posted[post.index].wait(post.parity);
    const Segment& segment = shared.agenda.segments[post.index];
    next_tile = uniform(segment.end ? segment.begin : -1);
    const int row = (warp - 4) * 8 + lane;  // the scorer will wait for its queries
    if (lane < 8 && row < segment.rows) prefetch_bytes(args.row_of(args.q_latent, args.first_row(segment) + row), 2 * LATENT);
    __syncwarp();
    return next_tile >= 0;
  }

  // Starts the copy of the next tile's rows. `lap` is the parity at which the scorer will meet them.
  DEVICE void fetch(int stage, int lap) {
    const u32 lane = recomputed(threadIdx.x) % 32u;
    if (advance(lane)) {
      const Segment& segment = shared.agenda.segments[post.index];
      const int key = next_tile++ * KEYS + warp % 4 * 16 + lane % 16;
      const Place place = args.find(pool, segment, key);
      if (SPARSE && key + KEYS < segment.length) args.table.prefetch(segment.sequence, key + KEYS);
      const u32 present = __ballot_sync(ALL_LANES, place.exists());
      if (SPARSE && !half() && lane == 0) reinterpret_cast<u16*>(&shared.present[lap][stage])[warp % 4] = present;

      const auto row_of = [&](const Tensor& part, int byte) { return place.exists() ? part.at(place.page, place.row) + byte : nullptr; };
      const char* latent = row_of(pool.latent, half() * MIXER_COLUMNS * sizeof(LATENT_T));
      if (STAGED) {
        Staging& own = staging(stage);
        copy_rows<MIXER_COLUMNS / 16>(latent, lane, [&](u32 row, u32 piece) { return own.latent[half()].of_row(row, piece); });
        if (GROUP) copy_word_async(shared_address(&own.scales[half()][lane]), row_of(pool.scales, (2 * half() + lane / 16) * LATENT / 512 * 4));
        if (ROPE && half()) stage_rope(own, row_of(pool.rope, 0), lane);
      } else {
        copy_rows<MIXER_COLUMNS / 8>(latent, lane, [&](u32 row, u32 piece) {
          return latent_of(stage) + row / 8 * Tile::DOWN + piece / 8 * ATOM_BYTES + swizzled(row % 8, piece % 8);
        });
        if (ROPE && half()) copy_rope(stage, row_of(pool.rope, 0), lane);
        shared.landed[stage][half()].arrive_after_copies();
        shared.landed[stage][half()].arrive(lane == 0);
      }
    }
    if (STAGED) commit_copies();
  }

  DEVICE void stage_rope(Staging& own, const char* rope, u32 lane) const {
    if (STAGED_ROPE) return copy_rows<ROPE / 16>(rope, lane, [&](u32 row, u32 piece) { return own.rope.of_row(row, piece); });
    if (lane < 16) own.ropes[lane] = rope;
#pragma unroll
    for (int byte = 0; byte <= 2 * ROPE; byte += 64)
      if (rope) prefetch_sector(rope + least<u32>(byte + lane / 16 * 32, 2 * ROPE - 1));
  }

  // Turns the older of the two staged tiles into a tile.
  DEVICE void widen(int stage) const {
    if (next_tile < -1) return;  // neither exists
    const u32 lane = recomputed(threadIdx.x) % 32u;
    const Staging& own = staging(stage);
    Barrier& landed = shared.landed[stage][half()];
    await_copies_but<1>();
    __syncwarp();
    if (ROPE && !STAGED_ROPE && half()) copy_rope(stage, own.ropes[lane % 16], lane), landed.arrive_after_copies();
    own.latent[half()].widen_to<LATENT_T>(latent_of(stage), Tile::DOWN, lane, GROUP ? own.scales[half()][lane] : 1.f);
    if (ROPE && STAGED_ROPE && half()) own.rope.widen_to<LATENT_T>(rope_of(stage), ATOM_BYTES, lane, 1.f);
    fence_for_async_reads();
    __syncwarp();
    landed.arrive(lane == 0);
  }
};
