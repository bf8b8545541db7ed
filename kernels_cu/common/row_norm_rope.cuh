// RMSNorm of a row that one warp holds, and RoPE on adjacent pairs of its last columns, which keep their places.
//
// Parameters: ROTATED (the columns that RoPE applies to).
#pragma once
#include "common/numbers.cuh"

struct Frequencies {
  const float* values;  // [ROTATED / 2]
  float amplitude;
};

// The cos and sin of one position, in shared memory.
struct PairAngles {
  float2 pairs[ROTATED / 2];

  // A whole warp calls this. A barrier must follow before they are used.
  DEVICE void fill(const Frequencies& frequencies, i64 position, float sign = 1.f) {
    for (int pair = lane_id(); pair < ROTATED / 2; pair += 32) {
      float sin, cos;
      sincosf(float(position) * frequencies.values[pair], &sin, &cos);
      pairs[pair] = {cos * frequencies.amplitude, sign * sin * frequencies.amplitude};
    }
  }

  // `column` counts from the first rotated one, so it may be negative.
  DEVICE void rotate(Vec8& values, int column) const {
#pragma unroll
    for (int i = 0; i < 8; i += 2) {
      if (column + i < 0 || column + i >= ROTATED) continue;
      const float2 angle = pairs[(column + i) / 2];
      const float a = values[i], b = values[i + 1];
      values[i] = a * angle.x - b * angle.y, values[i + 1] = b * angle.x + a * angle.y;
    }
  }
};

// A lane has eight columns of each 256. Those past the row's end are zeros.
template <int COLUMNS> struct WarpRow {
  static constexpr int RUNS = ceil_div(COLUMNS, 256);
  Vec8 values[RUNS] = {};

  static DEVICE int column(int run) { return 256 * run + 8 * lane_id(); }

  template <class Item> DEVICE void load(const char* row) {
#pragma unroll
    for (int run = 0; run < RUNS; ++run)
      if (column(run) < COLUMNS) load_vec8<Item, COLUMNS, 16>(values[run], row, column(run));
  }
  template <class Item> DEVICE void store(char* row) const {
#pragma unroll
    for (int run = 0; run < RUNS; ++run)
      if (column(run) < COLUMNS) store_vec8<Item, COLUMNS, 16>(row, column(run), values[run]);
  }

  // `gamma` may be null.
  DEVICE void normalise(const Floats& gamma, float eps) {
    float squares = 0.f;
#pragma unroll
    for (const Vec8& vec : values)
#pragma unroll
      for (float value : vec) squares += value * value;
    const float factor = 1.f / sqrtf(warp_reduce_sum<32>(squares) / COLUMNS + eps);
#pragma unroll
    for (int run = 0; run < RUNS; ++run) {
      Vec8 weights;
      gamma.load<COLUMNS>(weights, column(run), 1.f);
#pragma unroll
      for (int i = 0; i < 8; ++i)
        values[run][i] = column(run) + i < COLUMNS ? values[run][i] * factor * weights[i] : 0.f;
    }
  }

  DEVICE void rotate(const PairAngles& angles) {
#pragma unroll
    for (int run = 0; run < RUNS; ++run) angles.rotate(values[run], column(run) - (COLUMNS - ROTATED));
  }

  // As `PagedCache.write` would store the row, had it been given in `Item`.
  template <class Item, class Cache, class Location> DEVICE void write(const Cache& pool, Location location) const {
#pragma unroll
    for (int run = 0; run < RUNS; ++run) {
      Vec8 rounded;
#pragma unroll
      for (int i = 0; i < 8; ++i) rounded[i] = round_to<Item>(values[run][i]);
      pool.store_latent(location, column(run), rounded);
    }
  }
};
