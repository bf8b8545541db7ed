// RoPE in place, with cos and sin looked up by position. Adjacent lanes hold a head, eight columns each.
//
// Parameters: ROTATED (the columns that RoPE applies to: 16, 32, 64 or 128), INTERLEAVED (whether a pair's columns are
// adjacent, rather than ROTATED / 2 apart), ANGLE_T (the table's type).
#pragma once
#include "common/numbers.cuh"

struct RopeTable {
  Matrix rows;  // [count, cos of each pair | sin of each pair]
  i64 count;
  Integers positions;  // one outside the table takes its nearest row
};

// The cos and sin of one lane's columns. Columns from ROTATED on are left as they are.
struct LaneAngles {
  static constexpr int PAIRS = INTERLEAVED ? 4 : 8;
  float cos[PAIRS], sin[PAIRS];
  int column;

  DEVICE LaneAngles(const RopeTable& table, i64 token, int first_column) : column(first_column) {
    const int pair = INTERLEAVED ? column % ROTATED / 2 : column % (ROTATED / 2);
    const char* row = table.rows.at(clamp(table.positions.at(token), 0, table.count - 1)) + pair * sizeof(ANGLE_T);
    load_floats<ANGLE_T, 16>(cos, row);
    load_floats<ANGLE_T, 16>(sin, row + ROTATED / 2 * sizeof(ANGLE_T));
  }

  // All lanes must call this.
  DEVICE void rotate(Vec8& values) const {
    Vec8 partners;
#pragma unroll
    for (int i = 0; i < 8; ++i)
      partners[i] = INTERLEAVED ? values[i ^ 1] : __shfl_xor_sync(FULL_MASK, values[i], ROTATED / 16);
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const int pair = INTERLEAVED ? i / 2 : i;
      const bool is_first = INTERLEAVED ? i % 2 == 0 : column < ROTATED / 2;
      if (column < ROTATED) values[i] = values[i] * cos[pair] + (is_first ? -partners[i] : partners[i]) * sin[pair];
    }
  }
};
