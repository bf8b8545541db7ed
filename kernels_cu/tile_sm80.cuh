// A tile of the portable decode, with rows of T. Any other format is converted on its way in.
#pragma once
#include "decode_store.cuh"
#include "rows_sm80.cuh"

constexpr int WIDTH = LATENT + ROPE;
constexpr int SCORE_STEPS = ceil_div(WIDTH / 16, 4), OUT_STEPS = ceil_div(LATENT / 16, 4);  // of 16 columns, a warp

struct Tile {
  static constexpr int PITCH = 2 * WIDTH + 16;
  u8 rows[KEYS][PITCH];

  // The ROW_THREADS threads of a row call this with its place.
  DEVICE void fetch(const Pool& pool, Place place) {
    u8* row = rows[threadIdx.x / ROW_THREADS];
#pragma unroll
    for (int first = 0; first < ROW_OCTETS; first += ROW_THREADS) {
      const int index = first + threadIdx.x % ROW_THREADS;
      if (index >= ROW_OCTETS) break;
      if constexpr (same<LATENT_T, T> && same<ROPE_T, T> && POOL_ALIGN == 16) {
        const bool rope = index >= LATENT_OCTETS;
        const char* from = (rope ? pool.rope : pool.latent).at(max(place.page, 0), place.row);
        copy_async(shared_address(row + 16 * index), from + 16 * (rope ? index - LATENT_OCTETS : index),
                   place.exists());
      } else {
        Octet values;
        pool.load(values, place, index);
        store_floats<T, 16>(reinterpret_cast<char*>(row + 16 * index), values);
      }
    }
  }

  // One row half of the warp's steps, which are quarter, quarter + 4, and so on.
  static DEVICE void load_queries(u32 (&q)[SCORE_STEPS][4], int half, const char* latent, const char* rope, bool exists,
                                  int quarter) {
#pragma unroll
    for (int step = 0; step < SCORE_STEPS; ++step) {
      const int column = 16 * (4 * step + quarter);
      load_query_step(q[step], half, column < LATENT ? latent + 2 * column : rope + 2 * (column - LATENT),
                      exists && column < WIDTH);
    }
  }

  DEVICE void score(float (&scores)[16], const u32 (&q)[SCORE_STEPS][4], int quarter) const {
#pragma unroll
    for (int step = 0; step < SCORE_STEPS; ++step)
      if (16 * (4 * step + quarter) < WIDTH)
        add_scores<T, PITCH>(scores, q[step], shared_address(rows) + 32 * (4 * step + quarter));
  }

  DEVICE void mix(float (&out)[8 * OUT_STEPS], const float (&weights)[16], int quarter) const {
    const int first = 16 * OUT_STEPS * quarter;
    add_values<T, PITCH>(out, weights, shared_address(rows) + 2 * first, LATENT % 64 ? LATENT - first : LATENT);
  }

  static DEVICE void store(const DecodeArgs& args, const Segment& segment, int first_row, int quarter,
                           const float (&out)[8 * OUT_STEPS]) {
    const int first = 16 * OUT_STEPS * quarter;
    store_output(args, segment, first_row, first, LATENT - first, out);
  }
};
