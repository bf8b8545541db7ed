// The source of tiles for rows that TMA cannot bring: those picked one by one, or on pages of any size. See
// tiles_sm90.cuh, which includes this.
//
// Each warp copies its share of a tile's rows by cp.async, which writes zeros for a row that does not exist.
#pragma once

using PoolMaps = Pool;  // the kernel's third parameter, which this source does not read

struct Source {
  static constexpr int OWN_ROWS = KEYS / FETCHERS, PLANNER = 0, STALE_ROWS = 1;
  static constexpr int ARRIVALS = FETCHERS * 33;  // each warp's, and each lane's copies'
  static_assert(CLUSTER == 1);

  Tile* ring;
  Supply& supply;
  const DecodeArgs& args;
  const Pool& pool;
  int warp;     // among the source's
  Place place;  // of this lane's row
  // In one register.
  u32 post : 3, lap : 1;
  int next_tile : 28;  // of that segment; -1 after the block's last

  DEVICE Source(Tile* ring, Supply& supply, const DecodeArgs& args, const Pool& pool, const PoolMaps&, int warp)
      : ring(ring), supply(supply), args(args), pool(pool), warp(warp), post(POSTS - 1), lap(1), next_tile(0) {}

  DEVICE void prepare() const { supply.prepare(ARRIVALS); }
  DEVICE void warm_up() const {}

  DEVICE void start() {
    if (warp == PLANNER) supply.agenda.start(args);
  }

  // Moves on to the next segment if this one has no more tiles.
  DEVICE bool ready() {
    if (!has_more()) return false;
    if (agreed(next_tile < segment().end)) return true;
    if (++post == POSTS) post = 0, lap ^= 1;
    if (warp == PLANNER && lane() == 0) supply.agenda.post(args, post);
    __syncwarp();
    supply.agenda.posted[post].wait(lap);
    next_tile = uniform(segment().end ? segment().begin : -1);
    if (lane() < OWN_ROWS) prefetch_query(args, segment(), warp * OWN_ROWS + lane());
    __syncwarp();
    return has_more();
  }

  DEVICE void look_up() {
    place = args.find(pool, segment(), next_tile * KEYS + warp * OWN_ROWS + lane() % OWN_ROWS);
  }

  DEVICE void fill(Ring<STAGES> stage) {
    if (!has_more()) return;
    look_up();
    const u32 lane = this->lane();
    ++next_tile;
    const u32 present = __ballot_sync(ALL_LANES, place.exists());
    const auto row_of = [&](const Tensor& part) { return place.exists() ? part.at(place.page, place.row) : nullptr; };

    supply.freed[stage.index].wait(stage.parity);
    Tile& tile = ring[stage.index];
    using Bits = typename Word<OWN_ROWS / 8>::type;
    if (SPARSE && lane == 0) reinterpret_cast<Bits*>(&supply.present[stage.parity ^ 1][stage.index])[warp] = present;
    copy_rows<LATENT_BYTES / 16>(row_of(pool.latent), lane, [&](u32 row, u32 piece) {
      return shared_address(tile.latent[warp * OWN_ROWS / 8]) + Tile::piece_offset(row, piece);
    });
    copy_rows<ROPE_BYTES / 16>(row_of(pool.rope), lane, [&](u32 row, u32 piece) {
      return shared_address(tile.rope + warp * OWN_ROWS * 128) + swizzled(row, piece);
    });
#if GROUP
    const char* scales = row_of(pool.scales);
#pragma unroll
    for (int first = 0; first < LATENT / GROUP; first += 32 / OWN_ROWS) {
      const int group = first + lane / OWN_ROWS;
      copy_word_async(shared_address(&tile.scales[warp * OWN_ROWS + lane % OWN_ROWS][group]), scales + 4 * group,
                      scales);
    }
#endif
    supply.landed[stage.index].arrive_after_copies();
    supply.landed[stage.index].arrive(lane == 0);
  }

  static DEVICE u32 lane() { return recomputed(threadIdx.x) % 32u; }
  DEVICE const Segment& segment() const { return supply.agenda.segments[post]; }
  DEVICE bool has_more() const { return agreed(next_tile >= 0); }

  // Copies PIECES pieces of each of the warp's rows, eight lanes to a row. Lane l gives the address of row l, or null.
  template <int PIECES, class To> DEVICE void copy_rows(const char* own, u32 lane, To to) const {
#pragma unroll
    for (int first_row = 0; first_row < OWN_ROWS && PIECES; first_row += 4) {
      const u32 row = first_row + lane / 8;
      const char* from = reinterpret_cast<const char*>(__shfl_sync(ALL_LANES, u64(own), row));
#pragma unroll
      for (int first = 0; first < PIECES; first += 8)
        if (first + int(lane % 8) < PIECES) copy_async(to(row, first + lane % 8), from + 16 * (first + lane % 8), from);
    }
  }
};
