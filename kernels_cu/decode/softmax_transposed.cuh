// Online softmax on scores that lie transposed: a warpgroup's accumulators hold 64 keys by ROWS query rows.
//
// Lane l of warp w holds keys 16w + l / 4 and that + 8, and of every eight rows the two from 2 * (l % 4): register i is
// key half i / 2 % 2, row 8 * (i / 4) + i % 2. Finding a row's maximum takes a reduction across lanes and warps, so it
// is done only for a tile in which some weight would otherwise overflow float16.
#pragma once
#include "common/softmax.cuh"

constexpr int LANE_ROWS = ROWS / 4;
constexpr bool KEY_SCALES = GROUP && !TAIL;  // see operands_sm90.cuh
using Scores = float[2 * LANE_ROWS];

// From an array with a value per row, this lane's two: rows 8 * eighth + 2 * (lane % 4) and the next.
DEVICE float2 lane_pair(const float (&of_rows)[ROWS], int eighth) {
  return reinterpret_cast<const float2*>(of_rows)[4 * eighth + lane_id() % 4];
}

// Each row's softmax state, in shared memory. A weight is 2^(factor * score - row_max).
struct RowStates {
  struct alignas(16) Pair {
    float factor[2], row_max[2];
  } pairs[ROWS / 2];
  float per_warp[4][ROWS];

  DEVICE float& factor(int row) { return pairs[row / 2].factor[row % 2]; }
  DEVICE float& row_max(int row) { return pairs[row / 2].row_max[row % 2]; }
};

// For the block's first warpgroup, all of whose threads make each call.
template <int BARRIER> struct TransposedSoftmax {
  // row_max is set HEADROOM below the true maximum, so that the largest weight is 2^7 and small ones stay clear of
  // float16's subnormals. It is raised again when a weight would exceed 2^LIMIT.
  static constexpr float HEADROOM = 7.f, LIMIT = 15.f;
  // So many of a lane's exponents become weights before the warps vote on raising row_max, which hides the vote.
  static constexpr int EARLY_WEIGHTS = 16;

  RowStates& rows;
  float sums[LANE_ROWS] = {};  // over this lane's keys
  RowStates::Pair states[LANE_ROWS / 2];

  // Must precede each update, and can do so by enough to hide the loads.
  DEVICE void load_states() {
#pragma unroll
    for (int i = 0; i < LANE_ROWS / 2; ++i) states[i] = rows.pairs[4 * i + lane_id() % 4];
  }

  // Turns scores into weights. With KEY_SCALES, the weights of key half h are also multiplied by key_scales[h].
  // Returns whether the output so far must be multiplied by `rescale`, which is otherwise not written.
  DEVICE bool update(Scores& scores, const float (&key_scales)[2], float (&rescale)[ROWS]) {
    const float log_scales[2] = {KEY_SCALES ? __log2f(key_scales[0]) : 0.f, KEY_SCALES ? __log2f(key_scales[1]) : 0.f};
    const float inverse_scales[2] = {KEY_SCALES ? fast_exp2(-log_scales[0]) : 1.f,
                                     KEY_SCALES ? fast_exp2(-log_scales[1]) : 1.f};
    Scores exponents;
    find_exponents(exponents, scores, log_scales);
    int maxima[2] = {};  // positive floats order as their bits do, and one instruction takes the max of three integers
#pragma unroll
    for (int i = 0; i < 2 * LANE_ROWS; i += 2)
      maxima[i / 2 % 2] = max(max(maxima[i / 2 % 2], __float_as_int(exponents[i])), __float_as_int(exponents[i + 1]));
#pragma unroll
    for (int i = 0; i < EARLY_WEIGHTS; ++i) exponents[i] = no_hoist_float(fast_exp2(exponents[i]));
    const bool raised = named_barrier_any(BARRIER, 128, max(maxima[0], maxima[1]) > __float_as_int(LIMIT));
    if (raised) {
      raise_max(scores, log_scales, rescale);
      load_states();
      find_exponents(exponents, scores, log_scales);
#pragma unroll
      for (int i = 0; i < EARLY_WEIGHTS; ++i) exponents[i] = fast_exp2(exponents[i]);
    }
#pragma unroll
    for (int i = 0; i < 2 * LANE_ROWS; ++i) {
      scores[i] = i < EARLY_WEIGHTS ? exponents[i] : fast_exp2(exponents[i]);
      sums[i / 4 * 2 + i % 2] += scores[i] * inverse_scales[i / 2 % 2];
    }
    return raised;
  }

  // One thread for each row calls done(row, 1 / sum, log-sum-exp in base 2).
  template <class Done> DEVICE void finish(Done done) {
    reduce_over_keys(sums, [](float a, float b) { return a + b; },
                     [&](int row, float sum) { done(row, normaliser(sum), rows.row_max(row) + __log2f(sum)); });
  }

 private:
  DEVICE void find_exponents(Scores& exponents, const Scores& scores, const float (&log_scales)[2]) const {
#pragma unroll
    for (int first = 0; first < 2 * LANE_ROWS; first += 4) {
      const RowStates::Pair& pair = states[first / 4];
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        exponents[first + i] = scores[first + i] * pair.factor[i % 2] - pair.row_max[i % 2];
        if (KEY_SCALES) exponents[first + i] += log_scales[i / 2];
      }
    }
  }

  DEVICE void raise_max(const Scores& scores, const float (&log_scales)[2], float (&rescale)[ROWS]) {
    float maxima[LANE_ROWS];
#pragma unroll
    for (int i = 0; i < LANE_ROWS; ++i) {
      const float factor = rows.pairs[i / 2 * 4 + lane_id() % 4].factor[i % 2], *two = &scores[i / 2 * 4 + i % 2];
      maxima[i] = fmaxf(two[0] * factor + log_scales[0], two[2] * factor + log_scales[1]);
    }
    reduce_over_keys(maxima, [](float a, float b) { return fmaxf(a, b); }, [&](int row, float tile_max) {
      const float row_max = fmaxf(rows.row_max(row), tile_max - HEADROOM);
      rescale[row] = fast_exp2(rows.row_max(row) - row_max);
      rows.row_max(row) = row_max;
    });
#pragma unroll
    for (int i = 0; i < LANE_ROWS; i += 2) {
      const float2 pair = lane_pair(rescale, i / 2);
      sums[i] *= pair.x, sums[i + 1] *= pair.y;
    }
  }

  // Reduces each row's values over all lanes and warps. One thread per row calls use(row, result) between two barriers.
  template <class Op, class Use> DEVICE void reduce_over_keys(float (&values)[LANE_ROWS], Op op, Use use) const {
    const u32 thread = no_hoist(threadIdx.x);
#pragma unroll
    for (int step = 0; step < 3; ++step) {  // two lanes swap halves, so that each keeps one
      const int apart = 16 >> step, kept = LANE_ROWS / 2 >> step;
#pragma unroll
      for (int i = 0; i < LANE_ROWS / 2; ++i) {
        if (i >= kept) continue;
        const float low = values[i], high = values[i + kept];
        values[i] = op(thread & apart ? high : low, __shfl_xor_sync(FULL_MASK, thread & apart ? low : high, apart));
      }
    }
#pragma unroll
    for (int i = 0; i < LANE_ROWS / 8; ++i) {
      const u32 index = thread % 32 / 4 * (LANE_ROWS / 8) + i;
      rows.per_warp[thread / 32][index / 2 * 8 + thread % 4 * 2 + index % 2] = values[i];
    }
    named_barrier_sync(BARRIER, 128);
    const auto of = [&](int warp) { return rows.per_warp[warp][thread]; };
    if (thread < ROWS) use(thread, op(op(of(0), of(1)), op(of(2), of(3))));
    named_barrier_sync(BARRIER, 128);
  }
};
