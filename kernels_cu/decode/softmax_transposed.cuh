// Online softmax on scores that lie transposed: a warpgroup's accumulators hold 64 keys by ROWS query rows.
//
// Lane l of warp w holds keys 16w + l / 4 and that + 8, and of every eight rows the two from 2 * (l % 4): register i
// is key half i / 2 % 2, row 8 * (i / 4) + i % 2. A row's maximum would have to cross lanes and warps, so it is found
// only for a tile in which some weight would otherwise overflow float16.
#pragma once
#include "common/softmax.cuh"

constexpr int LANE_ROWS = ROWS / 4;
using Scores = float[2 * LANE_ROWS];

// Of a value for each row, those of rows 8 * eighth + 2 * (lane % 4) and the next.
DEVICE float2 lane_pair(const float (&of_rows)[ROWS], int eighth) {
  return reinterpret_cast<const float2*>(of_rows)[4 * eighth + lane_id() % 4];
}

// In shared memory. A weight is 2^(factor * score - top).
struct RowStates {
  struct alignas(16) {
    float factor[2], top[2];
  } pairs[ROWS / 2];
  float of_warps[4][ROWS];

  DEVICE float& factor(int row) { return pairs[row / 2].factor[row % 2]; }
  DEVICE float& top(int row) { return pairs[row / 2].top[row % 2]; }
};

// For the block's first warpgroup, all of whose threads make each call.
template <int BARRIER> struct TransposedSoftmax {
  // A new top makes the largest weight 2^7, which keeps small ones clear of float16's subnormals.
  static constexpr float LARGEST = 7.f, LIMIT = 15.f;

  RowStates& rows;
  float sums[LANE_ROWS] = {};  // over this lane's keys

  // Turns scores into weights, and for grouped rows multiplies those of key half h by gains[h].
  // Returns whether earlier output must be multiplied by `rescale`, which is otherwise not written.
  DEVICE bool update(Scores& scores, const float (&gains)[2], float (&rescale)[ROWS]) {
    const float logs[2] = {GROUP ? __log2f(gains[0]) : 0.f, GROUP ? __log2f(gains[1]) : 0.f};
    const float losses[2] = {GROUP ? fast_exp2(-logs[0]) : 1.f, GROUP ? fast_exp2(-logs[1]) : 1.f};
    Scores exponents;
    find_exponents(exponents, scores, logs);
    int peaks[2] = {};  // positive floats compare as their bits do, and three integers at once
#pragma unroll
    for (int i = 0; i < 2 * LANE_ROWS; i += 2)
      peaks[i / 2 % 2] = max(max(peaks[i / 2 % 2], __float_as_int(exponents[i])), __float_as_int(exponents[i + 1]));
    const bool raised = any_thread(BARRIER, 128, max(peaks[0], peaks[1]) > __float_as_int(LIMIT));
    if (raised) raise_tops(scores, logs, rescale);
    if (raised || ROWS > 32) find_exponents(exponents, scores, logs);  // there are no registers to keep more
#pragma unroll
    for (int i = 0; i < 2 * LANE_ROWS; ++i) {
      scores[i] = fast_exp2(exponents[i]);
      sums[i / 4 * 2 + i % 2] += scores[i] * losses[i / 2 % 2];
    }
    return raised;
  }

  // Has a thread for each row call done(row, normaliser, log-sum-exp in base 2).
  template <class Done> DEVICE void finish(Done done) {
    across_keys(sums, [](float a, float b) { return a + b; },
                [&](int row, float sum) { done(row, normaliser(sum), rows.top(row) + __log2f(sum)); });
  }

 private:
  DEVICE void find_exponents(Scores& exponents, const Scores& scores, const float (&logs)[2]) const {
#pragma unroll
    for (int first = 0; first < 2 * LANE_ROWS; first += 4) {
      const auto pair = rows.pairs[first + lane_id() % 4];
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        exponents[first + i] = scores[first + i] * pair.factor[i % 2] - pair.top[i % 2];
        if (GROUP) exponents[first + i] += logs[i / 2];
      }
    }
  }

  DEVICE void raise_tops(const Scores& scores, const float (&logs)[2], float (&rescale)[ROWS]) {
    float peaks[LANE_ROWS];
#pragma unroll
    for (int i = 0; i < LANE_ROWS; ++i) {
      const float factor = rows.pairs[i / 2 * 4 + lane_id() % 4].factor[i % 2], *two = &scores[i / 2 * 4 + i % 2];
      peaks[i] = fmaxf(two[0] * factor + logs[0], two[2] * factor + logs[1]);
    }
    across_keys(peaks, [](float a, float b) { return fmaxf(a, b); }, [&](int row, float peak) {
      const float top = fmaxf(rows.top(row), peak - LARGEST);
      rescale[row] = fast_exp2(rows.top(row) - top);
      rows.top(row) = top;
    });
#pragma unroll
    for (int i = 0; i < LANE_ROWS; i += 2) {
      const float2 pair = lane_pair(rescale, i / 2);
      sums[i] *= pair.x, sums[i + 1] *= pair.y;
    }
  }

  // Joins each row's values over all lanes and warps, and has one thread call use(row, result) between two barriers.
  template <class Join, class Use> DEVICE void across_keys(float (&values)[LANE_ROWS], Join join, Use use) const {
    const u32 thread = recomputed(threadIdx.x);
#pragma unroll
    for (int step = 0; step < 3; ++step) {  // two lanes trade halves, so that each keeps one
      const int apart = 16 >> step, kept = LANE_ROWS / 2 >> step;
#pragma unroll
      for (int i = 0; i < LANE_ROWS / 2; ++i) {
        if (i >= kept) continue;
        const float low = values[i], high = values[i + kept];
        values[i] = join(thread & apart ? high : low, __shfl_xor_sync(ALL_LANES, thread & apart ? low : high, apart));
      }
    }
#pragma unroll
    for (int i = 0; i < LANE_ROWS / 8; ++i) {
      const u32 index = thread % 32 / 4 * (LANE_ROWS / 8) + i;
      rows.of_warps[thread / 32][index / 2 * 8 + thread % 4 * 2 + index % 2] = values[i];
    }
    sync_threads(BARRIER, 128);
    const auto of = [&](int warp) { return rows.of_warps[warp][thread]; };
    if (thread < ROWS) use(thread, join(join(of(0), of(1)), join(of(2), of(3))));
    sync_threads(BARRIER, 128);
  }
};
