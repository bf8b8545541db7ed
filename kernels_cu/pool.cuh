// The memory of a paged cache: where a token's row lies, and how it is read in any format.
//
// Parameters: LATENT and ROPE (widths), LATENT_T and ROPE_T (stored types), GROUP (latent columns
// that share a float32 scale, or 0) and POOL_ALIGN (what all row addresses are a multiple of).
#pragma once
#include "numbers.cuh"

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

  DEVICE Place find(i64 slot) const {
    if (slot < 0 || slot >= i64(pages) * page_size) return NOWHERE;
    return {int(slot / page_size), int(slot % page_size)};
  }

  // Octet `index` of the row [latent | rope], with its group's scale but without the cache's.
  DEVICE void load(Octet& values, Place place, int index) const {
    if (!place.exists()) {
#pragma unroll
      for (float& value : values) value = 0.f;
    } else if (index >= LATENT_OCTETS) {
      load_octet<ROPE_T, ROPE, POOL_ALIGN>(values, rope.at(place.page, place.row), 8 * (index - LATENT_OCTETS));
    } else {
      load_octet<LATENT_T, LATENT, POOL_ALIGN>(values, latent.at(place.page, place.row), 8 * index);
#if GROUP
      float group_scale[1];
      load_floats<float, POOL_ALIGN>(group_scale, scales.at(place.page, place.row) + 8 * index / GROUP * 4);
#pragma unroll
      for (float& value : values) value *= group_scale[0];
#endif
    }
  }
};

// The pages of each sequence, [sequences, width].
struct BlockTable {
  Integers entries;
  i64 row_stride, width;

  // `token` must be under width * page_size. A page number outside the pool gives NOWHERE.
  DEVICE Place find(const Pool& pool, int sequence, u32 token) const {
    const u32 column = token / u32(pool.page_size);
    const i64 page = entries.at(column, sequence * row_stride);
    return {u64(page) < u64(pool.pages) ? int(page) : -1, int(token - column * pool.page_size)};
  }
};
