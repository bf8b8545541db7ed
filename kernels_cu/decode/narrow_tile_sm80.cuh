// A tile of the portable decode that keeps 8-bit rows as they are stored, and dequantises them in registers.
//
// That moves a third as many bytes through shared memory as 16-bit tiles do, but each 16 query rows repeat the
// conversion. ldmatrix knows only 16-bit elements, so a lane gets four adjacent columns where mma expects two pairs;
// queries and output are permuted to match. A warp's quarter of the columns lies in one quantisation group.
//
// Limits: LATENT 128, 256 or 512; ROPE up to 64, of 8 bits or of T; rows aligned to 16 bytes.
#pragma once
#include "decode/decode_store.cuh"
#include "common/rows_sm80.cuh"

// Steps of 16 columns per warp; the last of Q K^T is for the RoPE columns.
constexpr int PV_STEPS = LATENT / 64, QK_STEPS = PV_STEPS + 1;
constexpr bool ROPE_8BIT = sizeof(ROPE_T) == 1;
static_assert(sizeof(LATENT_T) == 1 && 512 % LATENT == 0 && ROPE <= 64 && POOL_ALIGN == 16);

struct Tile {
  static constexpr int SCALES_AT = LATENT + ROPE * sizeof(ROPE_T), PITCH = (SCALES_AT / 16 + 1 | 1) * 16;
  static constexpr bool IS_COPIED = true;
  u8 rows[KEYS][PITCH];  // latent, rope, scales

  // The ROW_THREADS threads that load a row call this with its location.
  DEVICE void load(const Pool& pool, RowLocation location, int thread_in_row, int = 0, int = 1) {
    const int page = max(location.page, 0);
    const auto all = [](int) { return true; };
    const u32 row = shared_address(rows[threadIdx.x / ROW_THREADS]);
    copy_part<LATENT, PITCH>(row + 16 * thread_in_row, pool.latent, location, thread_in_row, all);
    copy_part<SCALES_AT - LATENT, PITCH>(row + LATENT + 16 * thread_in_row, pool.rope, location, thread_in_row, all);
    if (GROUP && thread_in_row < LATENT / 128)
      cp_async_4(row + SCALES_AT + 4 * thread_in_row, pool.scales.at(page, location.row) + 4 * thread_in_row,
                 location.exists());
  }

  // Loads one row half of the queries, for each of the warp's steps.
  static DEVICE void load_queries(u32 (&q)[QK_STEPS][4], int half, const char* latent, const char* rope, bool exists,
                                  int quarter) {
    const auto load_four = [&](u32(&to)[4], const char* from, bool wanted) {
      const uint2 four = wanted ? reinterpret_cast<const uint2*>(from)[lane_id() % 4] : uint2{};
      to[half] = four.x, to[half + 2] = four.y;
    };
#pragma unroll
    for (int step = 0; step < PV_STEPS; ++step) load_four(q[step], latent + 32 * (PV_STEPS * quarter + step), exists);
    if (ROPE_8BIT) load_four(q[PV_STEPS], rope + 32 * quarter, exists && 16 * quarter < ROPE);
    else load_query_step(q[PV_STEPS], half, rope + 32 * quarter, exists && 16 * quarter < ROPE);
  }

  // The group scale of key `first` + 2 * (lane % 4), for the warp's columns.
  DEVICE float scale(int first, int quarter) const {
    return GROUP ? reinterpret_cast<const float*>(rows[first + lane_id() % 4 * 2] + SCALES_AT)[quarter * LATENT / 512]
                 : 1.f;
  }

  DEVICE void qk_step(float (&scores)[16], const u32 (&q)[4], int byte) const {
    u32 keys[4];
    ldmatrix_x4(keys, shared_address(rows[lane_id()] + byte));
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const uint2 wide = dequantise4<LATENT_T, T, false>(keys[i]);
      mma<T>(&scores[4 * i], q, wide.x, wide.y);
    }
  }

  DEVICE void qk(float (&scores)[16], const u32 (&q)[QK_STEPS][4], int quarter) const {
#pragma unroll
    for (int step = 0; step < PV_STEPS; ++step) qk_step(scores, q[step], 16 * (PV_STEPS * quarter + step));
#pragma unroll
    for (int i = 0; i < 16; ++i) scores[i] *= scale(i / 4 * 8 + i % 2, quarter);
    if (16 * quarter >= ROPE) return;
    if (ROPE_8BIT) qk_step(scores, q[PV_STEPS], LATENT + 16 * quarter);
    else mma_qk<T, PITCH>(scores, q[PV_STEPS], shared_address(rows) + LATENT + 32 * quarter);
  }

  // Of each eight registers of `out`, the first four are a step's even columns and the others its odd ones.
  DEVICE void pv(float (&out)[8 * PV_STEPS], const float (&weights)[16], int quarter) const {
    // float16 holds any fp8 value, and is the fastest to convert to.
    using MmaType = conditional_t<GROUP != 0, T, float16>;
#pragma unroll
    for (int key = 0; key < KEYS; key += 16) {
      u32 packed[4];
      pack_fragment<MmaType>(packed, weights, key / 16);
      const float scales[2][2] = {{scale(key, quarter), scale(key + 1, quarter)},
                                  {scale(key + 8, quarter), scale(key + 9, quarter)}};
#pragma unroll
      for (int step = 0; step < PV_STEPS; step += 2) {
        u32 values[4];
        ldmatrix_x4_trans(
            values, shared_address(rows[key + lane_id() % 16]) + 16 * (PV_STEPS * quarter + step + lane_id() / 16));
#pragma unroll
        for (int i = 0; i < 2; ++i) {
          const uint2 low = dequantise4<LATENT_T, MmaType, GROUP != 0, true>(values[2 * i], scales[0][0], scales[0][1]);
          const uint2 high =
              dequantise4<LATENT_T, MmaType, GROUP != 0, true>(values[2 * i + 1], scales[1][0], scales[1][1]);
          mma<MmaType>(&out[8 * (step + i)], packed, low.x, high.x);
          mma<MmaType>(&out[8 * (step + i) + 4], packed, low.y, high.y);
        }
      }
    }
  }

  static DEVICE void store(const DecodeArgs& args, const Segment& segment, int first_row, int quarter,
                           const float (&out)[8 * PV_STEPS]) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int row = first_row + fragment_row(half);
      if (row >= segment.rows) break;
      const int first = no_hoist(16 * PV_STEPS * quarter + lane_id() % 4 * 4);
      char* to = args.result_row(segment, row);
#pragma unroll
      for (int step = 0; step < PV_STEPS; ++step) {
        const float* v = &out[8 * step + 2 * half];
        args.store_result(segment, to, first + 16 * step, {v[0], v[4], v[1], v[5]});
      }
    }
  }
};
