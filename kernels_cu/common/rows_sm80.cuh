// Q K^T and P V with mma, for a warp's 16 query rows against a tile in shared memory. A tile's rows are PITCH bytes
// apart. ldmatrix has no bank conflicts if that is an odd multiple of 16, or a multiple of 128 with a swizzle. The
// latter is better for cp.async, which fetches a sector twice if its place is not aligned like its source.
#pragma once
#include "ptx/sm80.cuh"
#include "common/softmax.cuh"

// Where the byte at `address` + `offset` of a tile's `row` lies. `offset` should be a constant.
template <int PITCH> DEVICE u32 in_tile(u32 address, int offset, u32 row) {
  return PITCH % 128 ? address + offset : (address + offset % 128 ^ row % 8 * 16) + offset / 128 * 128;
}

// scores += q * keys^T, for the 16 columns of the tile that start at address `tile` + `offset`.
template <class Element, int PITCH, int N>
DEVICE void mma_qk(float (&scores)[N], const u32 (&q)[4], u32 tile, int offset = 0) {
  tile += (lane_id() % 8 + lane_id() / 16 * 8) * PITCH + lane_id() / 8 % 2 * 16;
#pragma unroll
  for (int key = 0; key < 2 * N; key += 16) {
    u32 keys[4];
    ldmatrix_x4(keys, in_tile<PITCH>(tile, key * PITCH + offset, lane_id()));
    mma<Element>(&scores[key / 2], q, keys[0], keys[1]);
    mma<Element>(&scores[key / 2 + 4], q, keys[2], keys[3]);
  }
}

// out += weights * values, for at most `columns` columns of the tile from address `tile`. meanwhile(step) is
// called early in each step of 16 keys.
template <class Element, int PITCH, int OUT, int N, class Meanwhile>
DEVICE void mma_pv(float (&out)[OUT], const float (&weights)[N], u32 tile, int columns, Meanwhile meanwhile) {
  tile += lane_id() % 16 * PITCH + lane_id() / 16 * 16;
#pragma unroll
  for (int key = 0; key < 2 * N; key += 16) {
    u32 packed[4];
    pack_fragment<Element>(packed, weights, key / 16);
#pragma unroll
    for (int column = 0; column < 2 * OUT; column += 16) {
      if (column >= columns) break;
      u32 values[4];
      ldmatrix_x4_trans(values, in_tile<PITCH>(tile, key * PITCH + 2 * column, lane_id()));
      if (column == (OUT > 24 ? 48 : 0)) meanwhile(key / 16);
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
