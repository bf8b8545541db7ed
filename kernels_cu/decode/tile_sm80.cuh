// A tile of the portable decode, with rows of T. Any other format is converted on its way in.
#pragma once
#include "decode/decode_store.cuh"
#include "common/rows_sm80.cuh"

constexpr int WIDTH = LATENT + ROPE;
constexpr int SCORE_STEPS = ceil_div(WIDTH / 16, SHARERS),
              OUT_STEPS = ceil_div(LATENT / 16, SHARERS);  // of 16 columns, a warp

struct Tile {
  static constexpr int PITCH = 2 * WIDTH + 16;
  u8 rows[KEYS][PITCH];

  // The ROW_THREADS threads of a row call this with its place.
  DEVICE void fetch(const Pool& pool, Place place) {
    const int own = threadIdx.x % ROW_THREADS;
    u8* to = rows[threadIdx.x / ROW_THREADS] + 16 * own;
    if constexpr (same<LATENT_T, T> && same<ROPE_T, T> && POOL_ALIGN == 16) {
      copy_part<2 * LATENT>(shared_address(to), pool.latent, place, own);
      copy_part<2 * ROPE>(shared_address(to) + 2 * LATENT, pool.rope, place, own);
    } else {
#pragma unroll
      for (int first = 0; first < ROW_OCTETS; first += ROW_THREADS) {
        if (first + own >= ROW_OCTETS) break;
        Octet values;
        pool.load(values, place, first + own);
        store_floats<T, 16>(reinterpret_cast<char*>(to + 16 * first), values);
      }
    }
  }

  // One row half of the warp's steps, which are share, share + SHARERS, and so on.
  static DEVICE void load_queries(u32 (&q)[SCORE_STEPS][4], int half, const char* latent, const char* rope, bool exists,
                                  int share) {
#pragma unroll
    for (int step = 0; step < SCORE_STEPS; ++step) {
      const int column = 16 * (SHARERS * step + share);
      load_query_step(q[step], half, column < LATENT ? latent + 2 * column : rope + 2 * (column - LATENT),
                      exists && column < WIDTH);
    }
  }

  DEVICE void score(float (&scores)[16], const u32 (&q)[SCORE_STEPS][4], int share) const {
    const u32 first = shared_address(rows) + 32 * share;
#pragma unroll
    for (int step = 0; step < SCORE_STEPS; ++step)
      if (16 * (SHARERS * step + share) < WIDTH) add_scores<T, PITCH>(scores, q[step], first + 32 * SHARERS * step);
  }

  DEVICE void mix(float (&out)[8 * OUT_STEPS], const float (&weights)[16], int share) const {
    const int first = 16 * OUT_STEPS * share;
    add_values<T, PITCH>(out, weights, shared_address(rows) + 2 * first,
                         LATENT % (16 * SHARERS) ? LATENT - first : LATENT);
  }

  static DEVICE void store(const DecodeArgs& args, const Segment& segment, int first_row, int share,
                           const float (&out)[8 * OUT_STEPS]) {
    const int first = 16 * OUT_STEPS * share;
    store_output(args, segment, first_row, first, LATENT - first, out);
  }
};
