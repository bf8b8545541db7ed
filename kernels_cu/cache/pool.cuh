// The memory of a paged cache: where a token's row lies, and how it is read and written in any format.
//
// Parameters: LATENT and ROPE (widths), LATENT_T and ROPE_T (stored types), GROUP (latent columns
// that share a float32 scale, or 0) and POOL_ALIGN (what all row addresses are a multiple of).
#pragma once
#include "common/numbers.cuh"

// A row of the pool. One that does not exist has page -1, and reads as zeros.
struct Place {
  int page, row;
  DEVICE bool exists() const { return page >= 0; }
};
constexpr Place NOWHERE = {-1, 0};

constexpr int LATENT_OCTETS = ceil_div(LATENT, 8), ROW_OCTETS = LATENT_OCTETS + ceil_div(ROPE, 8);

struct Pool {
  Tensor latent, rope, scales;
  int pages, page_size;
  float scale;  // of the whole cache; 1 in every format but fp8

  // `Slot` may be u32 where the launcher sees that the pool has under 2^32.
  template <class Slot = i64> DEVICE Place find(i64 slot) const {
    if (slot < 0 || slot >= i64(pages) * page_size) return NOWHERE;
    return {int(Slot(slot) / Slot(page_size)), int(Slot(slot) % Slot(page_size))};
  }

  // Eight columns of a row, with their group's scale but without the cache's. There is no branch, so
  // several loads can be in flight: a row that does not exist reads page 0, and drops what it finds.
  template <bool OF_ROPE> DEVICE void load(Octet& values, Place place, int column) const {
    const int page = max(place.page, 0);
    float group_scale[1] = {1.f};
    if constexpr (OF_ROPE) load_octet<ROPE_T, ROPE, POOL_ALIGN>(values, rope.at(page, place.row), column);
    else load_octet<LATENT_T, LATENT, POOL_ALIGN>(values, latent.at(page, place.row), column);
#if GROUP
    if (!OF_ROPE) load_floats<float, POOL_ALIGN>(group_scale, scales.at(page, place.row) + u32(column) / GROUP * 4);
#endif
#pragma unroll
    for (float& value : values) value = place.exists() ? value * group_scale[0] : 0.f;
  }

  // The same for octet `index` of the row [latent | rope].
  DEVICE void load(Octet& values, Place place, int index) const {
    if (index < LATENT_OCTETS) load<false>(values, place, 8 * index);
    else load<true>(values, place, 8 * (index - LATENT_OCTETS));
  }

  // A value as it is stored, but for its rounding and its group's scale.
  DEVICE float unscaled(float value) const { return same<LATENT_T, float8_e4m3fn> && !GROUP ? value / scale : value; }

  // A whole warp stores 256 latent columns from a multiple of 256, eight a lane, so that neighbours hold a group.
  // Values past the row's end must be zeros.
  DEVICE void store_latent(Place place, int column, Octet& values) const {
#pragma unroll
    for (float& value : values) value = unscaled(value);
#if GROUP
    const float group_scale[1] = {quantise<LATENT_T>(values, __uint_as_float(lanes_max<GROUP / 8>(top_bits(values))))};
    if (column < LATENT && column % GROUP == 0)
      store_floats<float, POOL_ALIGN>(scales.at(place.page, place.row) + column / GROUP * 4, group_scale);
#endif
    if (column < LATENT) store_octet<LATENT_T, LATENT, POOL_ALIGN>(latent.at(place.page, place.row), column, values);
  }
};

// The pages of each sequence, [sequences, width].
struct BlockTable : Table {
  // `token` must be under width * page_size. A page number outside the pool gives NOWHERE.
  template <Reading HOW = SETTLED> DEVICE Place find(const Pool& pool, int sequence, u32 token) const {
    const u32 column = token / u32(pool.page_size);
    const i64 page = at<HOW>(sequence, column);
    return {u64(page) < u64(pool.pages) ? int(page) : -1, int(token - column * pool.page_size)};
  }
};
