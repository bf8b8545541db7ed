// A tile of the portable decode, with rows of T. Any other format is converted on its way in.
#pragma once
#include "decode/decode_store.cuh"
#include "common/rows_sm80.cuh"

constexpr int WIDTH = LATENT + ROPE;
constexpr int QK_STEPS = ceil_div(WIDTH / 16, SLICES),
              PV_STEPS = ceil_div(LATENT / 16, SLICES);  // steps of 16 columns per warp

struct Tile {
  static constexpr int PITCH = 2 * WIDTH + 16;
  u8 rows[KEYS][PITCH];

  // The ROW_THREADS threads that load a row call this with its location.
  DEVICE void load(const Pool& pool, RowLocation location) {
    const int thread_in_row = threadIdx.x % ROW_THREADS;
    u8* to = rows[threadIdx.x / ROW_THREADS] + 16 * thread_in_row;
    if constexpr (is_same<LATENT_T, T> && is_same<ROPE_T, T> && POOL_ALIGN == 16) {
      copy_part<2 * LATENT>(shared_address(to), pool.latent, location, thread_in_row);
      copy_part<2 * ROPE>(shared_address(to) + 2 * LATENT, pool.rope, location, thread_in_row);
    } else {
#pragma unroll
      for (int first = 0; first < ROW_VECS; first += ROW_THREADS) {
        if (first + thread_in_row >= ROW_VECS) break;
        Vec8 values;
        pool.load(values, location, first + thread_in_row);
        store_floats<T, 16>(reinterpret_cast<char*>(to + 16 * first), values);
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
      if (16 * (SLICES * step + slice) < WIDTH) mma_qk<T, PITCH>(scores, q[step], first + 32 * SLICES * step);
  }

  DEVICE void pv(float (&out)[8 * PV_STEPS], const float (&weights)[16], int slice) const {
    const int first = 16 * PV_STEPS * slice;
    mma_pv<T, PITCH>(out, weights, shared_address(rows) + 2 * first,
                     LATENT % (16 * SLICES) ? LATENT - first : LATENT);
  }

  static DEVICE void store(const DecodeArgs& args, const Segment& segment, int first_row, int slice,
                           const float (&out)[8 * PV_STEPS]) {
    const int first = 16 * PV_STEPS * slice;
    store_output(args, segment, first_row, first, LATENT - first, out);
  }
};
