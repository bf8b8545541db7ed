// A tile of the portable decode, with rows of T. Any other format is converted on its way in.
#pragma once
#include "decode/decode_store.cuh"
#include "common/rows_sm80.cuh"

constexpr int WIDTH = LATENT + ROPE;
constexpr int PV_SLICES = ROWS == 64 ? 8 : SLICES;  // warps that divide the output's columns
constexpr int QK_STEPS = ceil_div(WIDTH / 16, SLICES),
              PV_STEPS = ceil_div(LATENT / 16, PV_SLICES);  // steps of 16 columns per warp

struct Tile {
  static constexpr int PITCH = ceil_div(WIDTH, 64) * 128;
  static constexpr bool IS_COPIED = is_same<LATENT_T, T> && is_same<ROPE_T, T> && POOL_ALIGN == 16;
  u8 rows[KEYS][PITCH];

  // The ROW_THREADS threads that load a row call this with its location, for each of the load's `steps`.
  DEVICE void load(const Pool& pool, RowLocation location, int thread_in_row, int step = 0, int steps = 1) {
    const u32 row = threadIdx.x / ROW_THREADS, to = shared_address(rows[row]) + 16 * thread_in_row;
    if constexpr (IS_COPIED) {
      const auto is_due = [&](int byte) { return byte * steps / (2 * WIDTH) == step; };
      copy_part<2 * LATENT, PITCH>(to, pool.latent, location, thread_in_row, is_due);
      copy_part<2 * ROPE, PITCH>(to + 2 * LATENT, pool.rope, location, thread_in_row,
                                 [&](int byte) { return is_due(2 * LATENT + byte); });
    } else if (step == 0) {
#pragma unroll
      for (int first = 0; first < ROW_VECS; first += ROW_THREADS) {
        if (first + thread_in_row >= ROW_VECS) break;
        Vec8 values;
        pool.load(values, location, first + thread_in_row);
        store_floats<T, 16>(static_cast<char*>(__cvta_shared_to_generic(in_tile<PITCH>(to, 16 * first, row))), values);
      }
    }
  }

  // Loads one row half of the queries, for the warp's steps: slice, slice + SLICES, and so on.
  static DEVICE void load_queries(u32 (&q)[QK_STEPS][4], int half, const char* latent, const char* rope, bool exists,
                                  int slice) {
#pragma unroll
    for (int step = 0; step < QK_STEPS; ++step) {
      const int column = 16 * (SLICES * step + slice);
      load_query_step(q[step], half, column < LATENT ? latent + 2 * column : rope + 2 * (column - LATENT),
                      exists && column < WIDTH);
    }
  }

  DEVICE void qk(float (&scores)[16], const u32 (&q)[QK_STEPS][4], int slice) const {
    const u32 first = shared_address(rows) + 32 * slice;
#pragma unroll
    for (int step = 0; step < QK_STEPS; ++step)
      if (16 * (SLICES * step + slice) < WIDTH) mma_qk<T, PITCH>(scores, q[step], first, 32 * SLICES * step);
  }

  DEVICE void pv(float (&out)[8 * PV_STEPS], const float (&weights)[16], int slice) const {
    const int first = 16 * PV_STEPS * slice;
    mma_pv<T, PITCH>(out, weights, shared_address(rows) + 2 * first, columns_from(first), [](int) {});
  }

  // The same for several groups of 16 rows. weights(group, step) is this lane's address for ldmatrix to load their A
  // operand.
  template <int GROUPS, class Weights>
  DEVICE void pv(float (&out)[GROUPS][8 * PV_STEPS], Weights weights, int slice) const {
    const int first = 16 * PV_STEPS * slice;
    const u32 own = shared_address(rows[lane_id() % 16]) + lane_id() / 16 * 16 + 2 * first;
#pragma unroll
    for (int step = 0; step < KEYS / 16; ++step) {
      u32 packed[GROUPS][4];
#pragma unroll
      for (int group = 0; group < GROUPS; ++group) ldmatrix_x4(packed[group], weights(group, step));
#pragma unroll
      for (int column = 0; column < 16 * PV_STEPS; column += 16) {
        if (column >= columns_from(first)) break;
        u32 values[4];
        ldmatrix_x4_trans(values, in_tile<PITCH>(own, 16 * step * PITCH + 2 * column, lane_id()));
#pragma unroll
        for (int group = 0; group < GROUPS; ++group) {
          mma<T>(&out[group][column / 2], packed[group], values[0], values[1]);
          mma<T>(&out[group][column / 2 + 4], packed[group], values[2], values[3]);
        }
      }
    }
  }

  static DEVICE void store(const DecodeArgs& args, const Segment& segment, int first_row, int slice,
                           const float (&out)[8 * PV_STEPS]) {
    const int first = 16 * PV_STEPS * slice;
    store_output(args, segment, first_row, first, LATENT - first, out);
  }

 private:
  static DEVICE int columns_from(int first) { return LATENT % (16 * PV_SLICES) ? LATENT - first : LATENT; }
};
