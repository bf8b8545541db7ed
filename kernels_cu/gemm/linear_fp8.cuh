// What both GEMMs on fp8 weights know of a linear layer. A launch takes one or two that share their input.
//
// Parameters: T (the activations' type, of 16 bits).
#pragma once
#include "common/numbers.cuh"

struct LinearFp8 {
  Matrix weights;  // e4m3 [outer, inner]
  Matrix scales;   // float32, one for each block of weights
  Matrix out;      // [tokens, outer]
  const char* bias;  // T [outer], or null
  int outer, inner;
  int group_rows;  // each run of so many rows has `inner` columns of a token to itself; `outer` if there are no groups
  int row_shift, column_shift;  // log2 of a block's sizes; 31 where it spans the axis
  int in_float32;               // whether `out` is float32, and not T

  DEVICE bool scales_by_step() const { return column_shift < 31; }
  DEVICE const float* scale_at(int row, int column) const {
    return reinterpret_cast<const float*>(scales.at(row >> row_shift)) + (column >> column_shift);
  }

  // The first column of a token that this row is multiplied by.
  DEVICE int first_input(int row) const { return group_rows < outer ? row / u32(group_rows) * inner : 0; }

  DEVICE float bias_at(int row) const { return to_float(reinterpret_cast<const T*>(bias)[row]); }

  template <int N> DEVICE void store(int token, int row, const float (&values)[N]) const {
    if (in_float32) store_floats<float, 4 * N>(out.at(token) + 4 * row, values);
    else store_floats<T, 2 * N>(out.at(token) + 2 * row, values);
  }
};
