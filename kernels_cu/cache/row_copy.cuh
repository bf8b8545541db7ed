// Copies a row as it is stored, between any two places that have its three parts.
#pragma once
#include "cache/pool.cuh"

struct RowParts {
  char *latent, *rope, *scales;
};

DEVICE RowParts parts_of(const Pool& pool, RowLocation at) {
  return {pool.latent.at(at.page, at.row), pool.rope.at(at.page, at.row), pool.scales.at(at.page, at.row)};
}

// Both addresses are multiples of ALIGN, or of the largest power of two in BYTES if that is less.
template <int BYTES, int ALIGN> DEVICE void warp_copy(char* to, const char* from) {
  constexpr int STEP = BYTES ? min_of(BYTES & -BYTES, ALIGN) : 1;
  using word = typename Word<STEP>::type;
#pragma unroll 4
  for (int i = lane_id(); i < BYTES / STEP; i += 32)
    reinterpret_cast<word*>(to)[i] = reinterpret_cast<const word*>(from)[i];
}

// A whole warp calls this.
DEVICE void copy_row(RowParts to, RowParts from) {
  warp_copy<STORED_LATENT * sizeof(LATENT_T), POOL_ALIGN>(to.latent, from.latent);
  warp_copy<STORED_ROPE * sizeof(ROPE_T), POOL_ALIGN>(to.rope, from.rope);
#if GROUP
  warp_copy<ceil_div(STORED_LATENT, GROUP) * SCALE_BYTES, 1>(to.scales, from.scales);
#endif
}
