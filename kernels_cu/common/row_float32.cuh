// One query row's attention in plain float32 arithmetic, by one warp, against tiles of 16 rows in
// shared memory. A lane holds four of every 128 columns of the query and of the output.
#pragma once
#include "common/softmax.cuh"

// A tile's row holds its key in the first KEY_WIDTH columns, and its value from FIRST_VALUE on.
template <int KEY_WIDTH, int FIRST_VALUE, int VALUE_WIDTH> struct PlainRow {
  static constexpr int KEYS = 16, WIDTH = most(KEY_WIDTH, FIRST_VALUE + VALUE_WIDTH);
  static constexpr int SCORE_STEPS = ceil_div(KEY_WIDTH, 128), OUT_STEPS = ceil_div(VALUE_WIDTH, 128);
  using Tile = float[KEYS][WIDTH];

  float q[SCORE_STEPS][4] = {}, out[OUT_STEPS][4] = {}, top = NO_SCORE, sum = 0.f;

  static DEVICE int column_of(int step) { return 128 * step + 4 * lane_id(); }

  static DEVICE void read_four(float (&values)[4], const float* row, int width, int step) {
    load_floats<float, 16>(values, reinterpret_cast<const char*>(row + min(column_of(step), width - 4)));
  }

  // The query's first `split` columns lie at `front`, and the others at `back`.
  DEVICE void load_query(const char* front, const char* back, int split) {
#pragma unroll
    for (int step = 0; step < SCORE_STEPS; ++step) {
      const int column = column_of(step);
      if (column < KEY_WIDTH)
        load_floats<float, 16>(q[step], column < split ? front + 4 * column : back + 4 * (column - split));
    }
  }

  // `visible` says whether the row sees key lane % 16. `scale` is for base 2.
  DEVICE void attend(const Tile& tile, bool visible, float scale) {
    float score = 0.f, four[4];
#pragma unroll 4
    for (int key = 0; key < KEYS; ++key) {
      float dot = 0.f;
#pragma unroll
      for (int step = 0; step < SCORE_STEPS; ++step) {
        read_four(four, tile[key], KEY_WIDTH, step);
        dot += q[step][0] * four[0] + q[step][1] * four[1] + q[step][2] * four[2] + q[step][3] * four[3];
      }
      dot = lanes_sum<32>(dot);
      if (lane_id() % KEYS == key) score = dot;
    }
    score = visible ? score * scale : minus_infinity();
    const float peak = fmaxf(top, lanes_max<KEYS>(score)), rescale = fast_exp2(top - peak),
                weight = fast_exp2(score - peak);
    sum = sum * rescale + lanes_sum<KEYS>(weight);
    top = peak;

    float added[OUT_STEPS][4] = {};
#pragma unroll 4
    for (int key = 0; key < KEYS; ++key) {
      const float its_weight = __shfl_sync(ALL_LANES, weight, key);
#pragma unroll
      for (int step = 0; step < OUT_STEPS; ++step) {
        read_four(four, tile[key] + FIRST_VALUE, VALUE_WIDTH, step);
#pragma unroll
        for (int i = 0; i < 4; ++i) added[step][i] += its_weight * four[i];
      }
    }
#pragma unroll
    for (int i = 0; i < 4 * OUT_STEPS; ++i) out[i / 4][i % 4] = out[i / 4][i % 4] * rescale + added[i / 4][i % 4];
  }

  // Calls store(column, four values) on the normalised output times `factor`. Returns lse in base 2.
  template <class Store> DEVICE float finish(float factor, Store store) {
#pragma unroll
    for (int step = 0; step < OUT_STEPS; ++step) {
#pragma unroll
      for (float& value : out[step]) value *= normaliser(sum) * factor;
      if (column_of(step) < VALUE_WIDTH) store(column_of(step), out[step]);
    }
    return top + log2f(sum);
  }
};
