// The memory of a paged KV cache: where a token's row lies, and how it is read and written in any format. A row is
// [latent | RoPE], and its slot is page * page_size + row.
//
// Parameters: LATENT and ROPE (widths), LATENT_T and ROPE_T (stored types), GROUP (latent columns that share a scale,
// or 0), SCALE_T (float32 or e8m0), POOL_ALIGN (what all row addresses are a multiple of) and TAIL (the latent's last
// columns, which have no scale and lie in `rope`, as ROPE_T).
#pragma once
#include "common/numbers.cuh"

// The page, and the row within it, of one token. A row that does not exist has page -1, and reads as zeros.
struct RowLocation {
  int page, row;
  DEVICE bool exists() const { return page >= 0; }
};
constexpr RowLocation NO_ROW = {-1, 0};

constexpr int LATENT_VECS = ceil_div(LATENT, 8), ROW_VECS = LATENT_VECS + ceil_div(ROPE, 8);
constexpr int STORED_LATENT = LATENT - TAIL, STORED_ROPE = ROPE + TAIL;  // the widths of the pool's two parts
constexpr int SCALE_BYTES = sizeof(SCALE_T);
#if TAIL
static_assert(ROPE == 0 && TAIL % 8 == 0 && STORED_LATENT % GROUP == 0);
#endif

struct Pool {
  Tensor latent, rope, scales;
  int pages, page_size;
  float scale;  // per-tensor scale; 1 in every format but fp8

  // `Slot` may be u32 where the launcher has checked that the pool has under 2^32 slots.
  template <class Slot = i64> DEVICE RowLocation find(i64 slot) const {
    if (slot < 0 || slot >= i64(pages) * page_size) return NO_ROW;
    return {int(Slot(slot) / Slot(page_size)), int(Slot(slot) % Slot(page_size))};
  }

  // Loads eight columns of a row, times their group's scale but not the per-tensor scale. Only a tail needs a
  // branch, so several loads can be in flight: for a row that does not exist it reads page 0, and discards the values.
  template <bool OF_ROPE> DEVICE void load(Vec8& values, RowLocation location, int column) const {
    const int page = max(location.page, 0);
    float group_scale[1] = {1.f};
    if constexpr (OF_ROPE) {
      load_vec8<ROPE_T, ROPE, POOL_ALIGN>(values, rope.at(page, location.row), column);
    } else if (TAIL && column >= STORED_LATENT) {
      load_vec8<ROPE_T, TAIL, POOL_ALIGN>(values, rope.at(page, location.row), column - STORED_LATENT);
    } else {
      load_vec8<LATENT_T, LATENT, POOL_ALIGN>(values, latent.at(page, location.row), column);
#if GROUP
      load_floats<SCALE_T, POOL_ALIGN>(group_scale, scales.at(page, location.row) + u32(column) / GROUP * SCALE_BYTES);
#endif
    }
#pragma unroll
    for (float& value : values) value = location.exists() ? value * group_scale[0] : 0.f;
  }

  // The same for vec `index` of the whole row [latent | RoPE].
  DEVICE void load(Vec8& values, RowLocation location, int index) const {
    if (index < LATENT_VECS) load<false>(values, location, 8 * index);
    else load<true>(values, location, 8 * (index - LATENT_VECS));
  }

  // Divides by the per-tensor scale, if the format has one. Group scaling and rounding come after.
  DEVICE float unscaled(float value) const {
    return is_same<LATENT_T, float8_e4m3fn> && !GROUP ? value / scale : value;
  }

  // A whole warp stores 256 latent columns from a multiple of 256, eight per lane, so that adjacent lanes hold a
  // quantisation group. Values past the row's end must be zeros.
  DEVICE void store_latent(RowLocation location, int column, Vec8& values) const {
#pragma unroll
    for (float& value : values) value = unscaled(value);
#if GROUP
    const float amax = __uint_as_float(warp_reduce_max<GROUP / 8>(amax_bits(values)));
    if (TAIL && column >= STORED_LATENT) {
      if (column < LATENT)
        store_vec8<ROPE_T, TAIL, POOL_ALIGN>(rope.at(location.page, location.row), column - STORED_LATENT, values);
      return;
    }
    const float group_scale[1] = {is_same<SCALE_T, e8m0> ? quantise_e8m0(values, amax)
                                                         : quantise<LATENT_T>(values, amax)};
    if (column < LATENT && column % GROUP == 0)
      store_floats<SCALE_T, POOL_ALIGN>(scales.at(location.page, location.row) + column / GROUP * SCALE_BYTES,
                                        group_scale);
#endif
    if (column < LATENT)
      store_vec8<LATENT_T, LATENT, POOL_ALIGN>(latent.at(location.page, location.row), column, values);
  }
};

// The pages of each sequence, [sequences, width].
struct BlockTable : Table {
  // `token` must be under width * page_size. A page number outside the pool gives NO_ROW.
  template <LoadKind KIND = PLAIN> DEVICE RowLocation find(const Pool& pool, int sequence, u32 token) const {
    const u32 column = token / u32(pool.page_size);
    const i64 page = at<KIND>(sequence, column);
    return {u64(page) < u64(pool.pages) ? int(page) : -1, int(token - column * pool.page_size)};
  }
};
