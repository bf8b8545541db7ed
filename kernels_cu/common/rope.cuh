// RoPE on pairs of columns.
//
// Parameters: ROTATED (the columns that RoPE applies to), INTERLEAVED (whether a pair's inputs are adjacent, rather
// than ROTATED / 2 apart), ANGLE_T (the type of cos and sin).
#pragma once
#include "common/numbers.cuh"

// The input columns of a pair. Its outputs go to columns `pair` and `pair + ROTATED / 2`.
DEVICE constexpr int first_of(int pair) { return INTERLEAVED ? 2 * pair : pair; }
DEVICE constexpr int second_of(int pair) { return INTERLEAVED ? 2 * pair + 1 : pair + ROTATED / 2; }

// One token's cos and sin for N adjacent pairs. They are converted only in rotate(), so that load() does not stall.
template <int N> struct Angles {
  using Items = Vector<ANGLE_T, N, 16>;
  Items cos[2], sin[2];

  DEVICE void load(const char* cos_row, const char* sin_row, int pair) {
#pragma unroll
    for (int side = 0; side < 2; ++side) {
      const int byte = (pair + side * ROTATED / 2) * sizeof(ANGLE_T);
#pragma unroll
      for (int i = 0; i < Items::WORDS; ++i) {
        cos[side].words[i] = reinterpret_cast<const typename Items::word*>(cos_row + byte)[i];
        sin[side].words[i] = reinterpret_cast<const typename Items::word*>(sin_row + byte)[i];
      }
    }
  }

  DEVICE void rotate(float (&first)[N], float (&second)[N]) const {
#pragma unroll
    for (int i = 0; i < N; ++i) {
      const float a = first[i], b = second[i];
      first[i] = a * to_float(cos[0].items[i]) - b * to_float(sin[0].items[i]);
      second[i] = b * to_float(cos[1].items[i]) + a * to_float(sin[1].items[i]);
    }
  }
};
