// Q K^T and P V with mma, for a warp's 16 query rows against a tile in shared memory. A tile's rows are PITCH bytes
// apart: an odd multiple of 16, so that ldmatrix has no bank conflicts.
#pragma once
#include "ptx/sm80.cuh"
#include "common/softmax.cuh"

// scores += q * keys^T, for the 16 columns of the tile that start at address `tile`.
template <class Element, int PITCH, int N> DEVICE void mma_qk(float (&scores)[N], const u32 (&q)[4], u32 tile) {
  tile += (lane_id() % 8 + lane_id() / 16 * 8) * PITCH + lane_id() / 8 % 2 * 16;
#pragma unroll
  for (int key = 0; key < 2 * N; key += 16) {
    u32 keys[4];
    ldmatrix_x4(keys, tile + key * PITCH);
    mma<Element>(&scores[key / 2], q, keys[0], keys[1]);
    mma<Element>(&scores[key / 2 + 4], q, keys[2], keys[3]);
  }
}

// out += weights * values, for at most `columns` columns of the tile from address `tile`.
template <class Element, int PITCH, int OUT, int N>
DEVICE void mma_pv(float (&out)[OUT], const float (&weights)[N], u32 tile, int columns) {
  tile += lane_id() % 16 * PITCH + lane_id() / 16 * 16;
#pragma unroll
  for (int key = 0; key < 2 * N; key += 16) {
    u32 packed[4];
    pack_fragment<Element>(packed, weights, key / 16);
#pragma unroll
    for (int column = 0; column < 2 * OUT; column += 16) {
      if (column >= columns) break;
      u32 values[4];
      ldmatrix_x4_trans(values, tile + key * PITCH + 2 * column);
      mma<Element>(&out[column / 2], packed, values[0], values[1]);
      mma<Element>(&out[column / 2 + 4], packed, values[2], values[3]);
    }
  }
}

// Loads one row half of 16 query columns, which start at `from`, as mma's A operand.
DEVICE void load_query_step(u32 (&q)[4], int half, const char* from, bool exists) {
  const u32* pairs = reinterpret_cast<const u32*>(from) + lane_id() % 4;
  q[half] = exists ? pairs[0] : 0;
  q[half + 2] = exists ? pairs[4] : 0;
}
