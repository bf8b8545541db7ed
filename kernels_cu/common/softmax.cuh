// Online softmax on tensor-core accumulators.
//
// mma and wgmma lay out a warp's 16 rows alike. Lane l holds rows l / 4 and l / 4 + 8, called its two "halves", and of
// every eight columns the two from 2 * (l % 4): register i is half i / 2 % 2, column 8 * (i / 4) + i % 2. "Scores" are
// S = Q K^T, and "weights" are the unnormalised probabilities P.
#pragma once
#include "common/numbers.cuh"

// The running maximum starts finite, so that a row which sees no key never computes inf - inf.
constexpr float INITIAL_MAX = -3e38f;

DEVICE int fragment_row(int half) { return lane_id() / 4 + 8 * half; }

// 1 / sum, or 0 for a row that saw no key.
DEVICE float normaliser(float row_sum) { return __fdividef(1.f, row_sum == 0.f ? -minus_infinity() : row_sum); }

template <int N> DEVICE void scale_rows(float (&values)[N], const float (&factor)[2]) {
#pragma unroll
  for (int i = 0; i < N; ++i) values[i] *= factor[i / 2 % 2];
}

// Late in a sequence the maximum seldom changes, so a warp can often skip the rescaling.
DEVICE bool changes_any_row(const float (&factor)[2]) {
  return __any_sync(FULL_MASK, factor[0] != 1.f || factor[1] != 1.f);
}

// In one row half, sets to -inf each score whose column's bit in `visible` is clear, even if it was NaN.
template <int N> DEVICE void mask_scores(float (&scores)[N], int half, u64 visible) {
  visible >>= 2 * (lane_id() % 4);
#pragma unroll
  for (int i = 0; i < N; ++i)
    if (i / 2 % 2 == half && !(visible >> (8 * (i / 4) + i % 2) & 1)) scores[i] = minus_infinity();
}

// The same for the columns from `count` on.
template <int N> DEVICE void mask_scores_from(float (&scores)[N], int half, int count) {
  count -= 2 * (lane_id() % 4);
#pragma unroll
  for (int i = 0; i < N; ++i)
    if (i / 2 % 2 == half && 8 * (i / 4) + i % 2 >= count) scores[i] = minus_infinity();
}

struct Softmax {
  float row_max[2] = {INITIAL_MAX, INITIAL_MAX};
  float row_sum[2] = {0.f, 0.f};  // this lane's columns only, until finish()
  // The largest scaled score so far in this lane's columns. A lazy row_max may lie below it.
  float largest[2] = {minus_infinity(), minus_infinity()};

  // Turns scores into the weights 2^(scale * score - row_max), for a positive `scale`. The output so far must then be
  // multiplied by `rescale`. With LAZY, row_max is raised only when a weight would exceed 2^6. With VOTES too, the warp
  // first finds out whether any would, which spares shuffles that could queue behind other warps' cp.async.
  template <bool LAZY = false, bool VOTES = false, int N>
  DEVICE void update(float (&scores)[N], float (&rescale)[2], float scale = 1.f) {
    float new_max[2] = {scores[0], scores[2]};
#pragma unroll
    for (int i = 0; i < N; ++i) new_max[i / 2 % 2] = fmaxf(new_max[i / 2 % 2], scores[i]);
    const auto suffices = [&](int half, float score) { return LAZY && score <= row_max[half] + 6.f; };
#pragma unroll
    for (int half = 0; half < 2; ++half) largest[half] = fmaxf(largest[half], new_max[half] * scale);
    rescale[0] = rescale[1] = 1.f;
    if (!VOTES || warp_any(!suffices(0, new_max[0] * scale) || !suffices(1, new_max[1] * scale))) {
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        new_max[half] = fmaxf(row_max[half], warp_reduce_max<4>(new_max[half]) * scale);
        if (suffices(half, new_max[half])) new_max[half] = row_max[half];
        rescale[half] = fast_exp2(row_max[half] - new_max[half]);
        row_max[half] = new_max[half];
        row_sum[half] *= rescale[half];
      }
    }
#pragma unroll
    for (int i = 0; i < N; ++i) {
      scores[i] = fast_exp2(scores[i] * scale - row_max[i / 2 % 2]);
      row_sum[i / 2 % 2] += scores[i];
    }
  }

  // Returns 1 / sum for one row half, and sets `lse` to its log-sum-exp in base 2.
  DEVICE float finish(int half, float& lse) const {
    const float total = warp_reduce_sum<4>(row_sum[half]);
    lse = row_max[half] + __log2f(total);
    return normaliser(total);
  }

  // Normalises `out`, times `factor`, and has one lane of each row call store_lse(row, lse in base 2).
  template <int N, class Store> DEVICE void normalise(float (&out)[N], Store store_lse, float factor = 1.f) const {
    float factors[2], lse;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      factors[half] = finish(half, lse) * factor;
      if (lane_id() % 4 == 0) store_lse(fragment_row(half), lse);
    }
    scale_rows(out, factors);
  }
};

// Packs 16 columns of accumulators, from column 16 * step, as the A operand of the next mma or wgmma.
template <class Element, int N> DEVICE void pack_fragment(u32 (&operand)[4], const float (&weights)[N], int step) {
#pragma unroll
  for (int i = 0; i < 4; ++i) operand[i] = pack<Element>(weights[8 * step + 2 * i], weights[8 * step + 2 * i + 1]);
}

// Stores the first `columns` columns of one row half to a row of 16-bit Elements. All lanes call it.
template <class Element, int ALIGN, int N>
DEVICE void store_row_half(char* row, int columns, const float (&values)[N], int half) {
  const int lane = lane_id() % 4;
#pragma unroll
  for (int column = 0; column < 2 * N; column += 16) {
    const float* v = &values[column / 2 + 2 * half];  // a pair, and at v[4] the pair eight columns on
    char* to = row + 2 * column;
    if constexpr (ALIGN >= 8) {
      // Adjacent lanes swap pairs, so that each stores four columns and four lanes fill a 32-byte sector.
      const bool odd = lane % 2;
      const u32 a = pack<Element>(v[0], v[1]), b = pack<Element>(v[4], v[5]);
      const u32 theirs = __shfl_xor_sync(FULL_MASK, odd ? a : b, 1);
      if (column < columns) reinterpret_cast<uint2*>(to)[2 * odd + lane / 2] = {odd ? theirs : a, odd ? b : theirs};
    } else if (column < columns) {
      store_floats<Element, ALIGN>(to + 4 * lane, {v[0], v[1]});
      store_floats<Element, ALIGN>(to + 4 * lane + 16, {v[4], v[5]});
    }
  }
}
