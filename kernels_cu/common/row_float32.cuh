// One query row's attention without tensor cores, in float32, by one warp, against tiles of 16 rows in shared memory. A
// lane holds four of every 128 columns of the query and of the output.
#pragma once
#include "common/softmax.cuh"

// A tile's row holds its key in the first KEY_WIDTH columns, and its value from FIRST_VALUE on.
template <int KEY_WIDTH, int FIRST_VALUE, int VALUE_WIDTH> struct Float32Row {
  static constexpr int KEYS = 16, WIDTH = max_of(KEY_WIDTH, FIRST_VALUE + VALUE_WIDTH);
  static constexpr int QK_STEPS = ceil_div(KEY_WIDTH, 128), PV_STEPS = ceil_div(VALUE_WIDTH, 128);
  using Tile = float[KEYS][WIDTH];

  float q[QK_STEPS][4] = {}, out[PV_STEPS][4] = {}, row_max = INITIAL_MAX, row_sum = 0.f;

  static DEVICE int column_of(int step) { return 128 * step + 4 * lane_id(); }

  static DEVICE void read_four(float (&values)[4], const float* row, int width, int step) {
    load_floats<float, 16>(values, reinterpret_cast<const char*>(row + min(column_of(step), width - 4)));
  }

  // The query's first `split` columns lie at `front`, and the others at `back`.
  template <class Item = float> DEVICE void load_query(const char* front, const char* back, int split) {
    constexpr int BYTES = sizeof(Item);
#pragma unroll
    for (int step = 0; step < QK_STEPS; ++step) {
      const int column = column_of(step);
      if (column < KEY_WIDTH)
        load_floats<Item, 16>(q[step], column < split ? front + BYTES * column : back + BYTES * (column - split));
    }
  }

  // `visible` says whether the query sees key lane % 16. `scale` includes log2(e).
  DEVICE void attend(const Tile& tile, bool visible, float scale) {
    float score = 0.f, four[4];
#pragma unroll 4
    for (int key = 0; key < KEYS; ++key) {
      float dot = 0.f;
#pragma unroll
      for (int step = 0; step < QK_STEPS; ++step) {
        read_four(four, tile[key], KEY_WIDTH, step);
        dot += q[step][0] * four[0] + q[step][1] * four[1] + q[step][2] * four[2] + q[step][3] * four[3];
      }
      dot = warp_reduce_sum<32>(dot);
      if (lane_id() % KEYS == key) score = dot;
    }
    score = visible ? score * scale : minus_infinity();
    const float new_max = fmaxf(row_max, warp_reduce_max<KEYS>(score)), rescale = fast_exp2(row_max - new_max),
                weight = fast_exp2(score - new_max);
    row_sum = row_sum * rescale + warp_reduce_sum<KEYS>(weight);
    row_max = new_max;

    float added[PV_STEPS][4] = {};
#pragma unroll 4
    for (int key = 0; key < KEYS; ++key) {
      const float its_weight = __shfl_sync(FULL_MASK, weight, key);
#pragma unroll
      for (int step = 0; step < PV_STEPS; ++step) {
        read_four(four, tile[key] + FIRST_VALUE, VALUE_WIDTH, step);
#pragma unroll
        for (int i = 0; i < 4; ++i) added[step][i] += its_weight * four[i];
      }
    }
#pragma unroll
    for (int i = 0; i < 4 * PV_STEPS; ++i) out[i / 4][i % 4] = out[i / 4][i % 4] * rescale + added[i / 4][i % 4];
  }

  DEVICE float lse() const { return row_max + log2f(row_sum); }

  // Calls store(column, four values) on the normalised output times `factor`. Returns lse in base 2.
  template <class Store> DEVICE float finish(float factor, Store store) {
#pragma unroll
    for (int step = 0; step < PV_STEPS; ++step) {
#pragma unroll
      for (float& value : out[step]) value *= normaliser(row_sum) * factor;
      if (column_of(step) < VALUE_WIDTH) store(column_of(step), out[step]);
    }
    return lse();
  }
};
