// The source of tiles for rows that TMA cannot bring: those picked one by one, or on pages of any size.
//
// The work is divided as in halves_sm90.cuh. Copies are cp.async, which writes zeros for a row that does not exist.
#pragma once
#include "halves_sm90.cuh"

using PoolMaps = Pool;  // the kernel's third parameter, which this source does not read

struct Source : MixerWarp {
  static constexpr int STALE_ROWS = 1;

  const Pool& pool;

  DEVICE Source(Shared& shared, const DecodeArgs& args, const Pool& pool, const PoolMaps&, int warp)
      : MixerWarp{shared, args, warp}, pool(pool) {}

  DEVICE void prepare() const {}

  DEVICE void start() {
    if (warp == PLANNER) shared.agenda.start(args);
#pragma unroll 1
    for (u32 tile = 0; tile < (STAGED ? 2 * STAGES : STAGES); ++tile) {
      if (STAGED && tile >= STAGES) unstage({tile % STAGES, 1});
      if (!STAGED || tile < 2 * STAGES - 1) fetch(tile % STAGES, tile / STAGES);
    }
  }

  DEVICE void meanwhile(Ring<STAGES> stage) {
    if (STAGED) fetch(stage.index ^ 1, stage.parity ^ stage.index ^ 1);
  }

  DEVICE void refill(Ring<STAGES> stage) {
    if (STAGED) return unstage(stage);
    if (brings_rope()) await_rope_readers(stage);
    else await_latent_readers(stage);
    fetch(stage.index, stage.parity ^ 1);
  }

  // Copies PIECES pieces of each of the warp's rows, eight lanes to a row. Lane l gives the address of row l, or null.
  template <int PIECES, class To> DEVICE void copy_rows(const char* own, u32 lane, To to) const {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const u32 row = 4 * i + lane / 8;
      const char* from = reinterpret_cast<const char*>(__shfl_sync(ALL_LANES, u64(own), row));
#pragma unroll
      for (int first = 0; first < PIECES; first += 8)
        if (first + int(lane % 8) < PIECES) copy_async(to(row, first + lane % 8), from + 16 * (first + lane % 8), from);
    }
  }

  DEVICE void copy_rope(int stage, const char* own, u32 lane) const {
    copy_rows<ROPE / 8>(own, lane, [&](u32 row, u32 piece) { return rope_of(stage) + swizzled(row, piece); });
  }

  // Starts the copy of the next tile's rows. `parity` is that at which the scorer will meet them.
  DEVICE void fetch(int stage, int parity) {
    if (advance()) {
      const u32 lane = this->lane();
      const int key = next_tile++ * KEYS + warp % 4 * 16 + lane % 16;
      const Place place = args.find(pool, segment(), key);
      if (SPARSE && key + KEYS < segment().length) args.table.prefetch(segment().sequence, key + KEYS);
      const u32 present = __ballot_sync(ALL_LANES, place.exists());
      if (SPARSE && !half() && lane == 0) reinterpret_cast<u16*>(&shared.present[parity][stage])[warp % 4] = present;

      const auto row_of = [&](const Tensor& part, int byte) {
        return place.exists() ? part.at(place.page, place.row) + byte : nullptr;
      };
      const char* latent = row_of(pool.latent, half() * MIXER_COLUMNS * sizeof(LATENT_T));
      if (STAGED) {
        Staging& own = staging(stage);
        copy_rows<MIXER_COLUMNS / 16>(latent, lane,
                                      [&](u32 row, u32 piece) { return own.latent[half()].address(row, piece); });
        if (GROUP && (LATENT == 512 || lane < 16))
          copy_word_async(shared_address(&own.scales[lane % 16][group_of(lane)]),
                          row_of(pool.scales, 4 * group_of(lane)));
        if (brings_rope()) stage_rope(own, row_of(pool.rope, 0), lane);
      } else {
        copy_rows<MIXER_COLUMNS / 8>(latent, lane, [&](u32 row, u32 piece) {
          return latent_of(stage) + row / 8 * Tile::DOWN + piece / 8 * ATOM_BYTES + swizzled(row % 8, piece % 8);
        });
        if (brings_rope()) copy_rope(stage, row_of(pool.rope, 0), lane);
        shared.landed[stage][0].arrive_after_copies();
        shared.landed[stage][0].arrive(lane == 0);
      }
    }
    if (STAGED) commit_copies();
  }

  DEVICE void stage_rope(Staging& own, const char* rope, u32 lane) const {
    if (STAGED_ROPE)
      return copy_rows<ROPE / 16>(rope, lane, [&](u32 row, u32 piece) { return own.rope.address(row, piece); });
    if (lane < 16) own.addresses[lane] = rope;
#pragma unroll
    for (int byte = 0; byte <= 2 * ROPE; byte += 64)
      if (rope) prefetch_sector(rope + least<int>(byte + lane / 16 * 32, 2 * ROPE - 1));
  }

  DEVICE void unstage(Ring<STAGES> stage) const {
    if (!has_staged()) return;
    await_copies_but<1>();
    __syncwarp();
    widen(stage, [&](int index) { copy_rope(index, staging(index).addresses[lane() % 16], lane()); });
  }
};
