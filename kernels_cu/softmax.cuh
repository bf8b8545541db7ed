// Online softmax on tensor-core accumulators.
//
// mma and wgmma lay a warp's 16 rows out alike. Lane l holds rows l / 4 and l / 4 + 8, and of every
// eight columns the two from 2 * (l % 4): register i is row half i / 2 % 2, column 8 * (i / 4) + i % 2.
#pragma once
#include "numbers.cuh"

// The running maximum starts finite, so that a row which sees no key never computes inf - inf.
constexpr float NO_SCORE = -3e38f;

DEVICE int fragment_row(int half) { return lane_id() / 4 + 8 * half; }

// 1 / sum, or 0 for a row that saw no key.
DEVICE float normaliser(float sum) { return sum == 0.f ? 0.f : __fdividef(1.f, sum); }

template <int N> DEVICE void scale_rows(float (&values)[N], const float (&factor)[2]) {
#pragma unroll
  for (int i = 0; i < N; ++i) values[i] *= factor[i / 2 % 2];
}

// Sets to -inf the scores of one row half whose column's bit is clear, whatever they held.
template <int N> DEVICE void mask_scores(float (&scores)[N], int half, u64 visible) {
  visible >>= 2 * (lane_id() % 4);
#pragma unroll
  for (int i = 0; i < N; ++i)
    if (i / 2 % 2 == half && !(visible >> (8 * (i / 4) + i % 2) & 1)) scores[i] = minus_infinity();
}

struct Softmax {
  float top[2] = {NO_SCORE, NO_SCORE};
  float sum[2] = {0.f, 0.f};  // this lane's columns only, until finish()

  // Turns scores, scaled for base 2, into weights. `rescale` is what earlier output must be multiplied by.
  template <int N> DEVICE void update(float (&scores)[N], float (&rescale)[2]) {
    float peak[2] = {top[0], top[1]};
#pragma unroll
    for (int i = 0; i < N; ++i) peak[i / 2 % 2] = fmaxf(peak[i / 2 % 2], scores[i]);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      peak[half] = lanes_max<4>(peak[half]);
      rescale[half] = fast_exp2(top[half] - peak[half]);
      top[half] = peak[half];
      sum[half] *= rescale[half];
    }
#pragma unroll
    for (int i = 0; i < N; ++i) {
      scores[i] = fast_exp2(scores[i] - top[i / 2 % 2]);
      sum[i / 2 % 2] += scores[i];
    }
  }

  // Returns a row's normaliser, and gives its log-sum-exp in base 2.
  DEVICE float finish(int half, float& lse) const {
    const float total = lanes_sum<4>(sum[half]);
    lse = top[half] + __log2f(total);
    return normaliser(total);
  }
};

// Sixteen columns of weights, from column 16 * step, as the A operand of the next product.
template <class Element, int N> DEVICE void pack_weights(u32 (&operand)[4], const float (&weights)[N], int step) {
#pragma unroll
  for (int i = 0; i < 4; ++i) operand[i] = pack<Element>(weights[8 * step + 2 * i], weights[8 * step + 2 * i + 1]);
}
