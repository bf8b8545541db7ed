// A mixer's columns of the output, which fill nearly all its registers.
//
// 64 rows lie along wgmma's long axis, and two mixers hold half the columns each. With 32 rows the product is
// transposed, so that one mixer holds them all.
#pragma once
#include "decode_store.cuh"
#include "tiles_sm90.cuh"

#if ROWS == 64
struct Output {
  static constexpr int FACTORS = 2;
  float values[MIXER_COLUMNS / 2] = {};

  // `first` is 16 times the warp's place in its warpgroup.
  static DEVICE int row_of(int first, int factor) { return first + fragment_row(factor); }
  DEVICE void rescale(const float (&factors)[FACTORS]) { scale_rows(values, factors); }

  DEVICE void add(const Operand& weights, const Operand& rows) {
#pragma unroll
    for (int key = 0; key < KEYS; key += 16)
      product<T, AS_VALUES>(values, weights.at(2 * key), rows.at(key / 8 * Tile::DOWN));
  }

  DEVICE void store(const DecodeArgs& args, const Segment& segment, int first, int first_column) const {
    store_output(args, segment, first, first_column, MIXER_COLUMNS, values);
  }
};
#else
// Each 16 registers are one product's: 64 columns, of which the warp holds 16, by the 32 rows.
struct Output {
  static constexpr int FACTORS = 8;
  float values[LATENT / 4] = {};

  static DEVICE int row_of(int, int factor) { return factor / 2 * 8 + lane_id() % 4 * 2 + factor % 2; }
  DEVICE void rescale(const float (&factors)[FACTORS]) {
#pragma unroll
    for (int i = 0; i < LATENT / 4; ++i) values[i] *= factors[i % 16 / 4 * 2 + i % 2];
  }

  DEVICE void add(const Operand& weights, const Operand& rows) {
#pragma unroll
    for (int key = 0; key < KEYS; key += 16)
#pragma unroll
      for (int column = 0; column < LATENT; column += 64)
        transposed_product<T>(values + column / 4, rows.at(key / 8 * Tile::DOWN + Tile::column_offset(column)),
                              weights.at(2 * key));
  }

  // Lanes four apart trade values, so that each has pairs of neighbouring columns of one row.
  DEVICE void store(const DecodeArgs& args, const Segment& segment, int first, int) const {
    const int lane = recomputed(threadIdx.x) % 32u, own = first + lane / 8 * 2;
    const bool odd = lane / 4 % 2;
#pragma unroll
    for (int first_row = 0; first_row < ROWS; first_row += 8) {
      if (first_row >= segment.rows) break;
      const int row = first_row + lane % 4 * 2 + odd;
      char* to = args.row_of(args.out, args.first_row(segment) + row);
#pragma unroll
      for (int column = 0; column < LATENT; column += 64) {
        const float* v = values + column / 4 + first_row / 2;
        const float a = __shfl_xor_sync(ALL_LANES, odd ? v[0] : v[1], 4),
                    b = __shfl_xor_sync(ALL_LANES, odd ? v[2] : v[3], 4);
        const float4 four = odd ? float4{a, v[1], b, v[3]} : float4{v[0], a, v[2], b};
        if (row >= segment.rows) continue;
        if (segment.slot >= 0) {
          args.slots[segment.slot].four(row, own + column) = four;
        } else {
          store_floats<T, OUT_ALIGN>(to + 2 * (own + column), {four.x, four.y});
          store_floats<T, OUT_ALIGN>(to + 2 * (own + column + 8), {four.z, four.w});
        }
      }
    }
  }
};
#endif
