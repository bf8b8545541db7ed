// The indexer's step between its GEMMs and its scores: RoPE in place on ROTATED columns of each query head;
// and LayerNorm, RoPE and the cache write for the key.
//
// A block takes one token. Warp 0 does the key, and the other warps share the query heads.
//
// Shared memory: one key.
// Limits: the key width is a multiple of 8, up to 256; ROTATED is at most 128.
// Parameters: those of pool.cuh, with the keys as its latent; those of rope.cuh; T; HEADS; THREADS;
// FIRST_ROTATED (the column at which RoPE starts, by default 0).
#include "cache/pool.cuh"
#include "common/rope.cuh"

#ifndef FIRST_ROTATED
#define FIRST_ROTATED 0
#endif

struct IndexerArgs {
  Tensor q;
  Matrix keys, cos, sin;
  Floats gamma, beta;
  Integers slots;
  float eps;
};

// A whole warp calls this.
template <class Item> DEVICE void rotate_in_place(Item* row, const Angles<1> (&angles)[2]) {
  float first[2][1] = {}, second[2][1] = {};
#pragma unroll
  for (int i = 0; i < 2; ++i) {
    const int pair = 32 * i + lane_id();
    if (pair < ROTATED / 2) first[i][0] = to_float(row[first_of(pair)]), second[i][0] = to_float(row[second_of(pair)]);
    angles[i].rotate(first[i], second[i]);
  }
  __syncwarp();
#pragma unroll
  for (int i = 0; i < 2; ++i) {
    const int pair = 32 * i + lane_id();
    if (pair < ROTATED / 2)
      row[pair] = from_float<Item>(first[i][0]), row[pair + ROTATED / 2] = from_float<Item>(second[i][0]);
  }
  __syncwarp();
}

// A whole warp calls this, with eight columns per lane.
DEVICE void write_key(const IndexerArgs& args, const Pool& pool, const Angles<1> (&angles)[2]) {
  __shared__ Vector<T, 8, 16> key[32];
  const int column = 8 * lane_id();
  const RowLocation location = pool.find(args.slots.at(blockIdx.x));
  Vec8 values = {}, gamma, beta;
  if (column < LATENT) load_floats<T, 16>(values, args.keys.at(blockIdx.x) + column * sizeof(T));
  args.gamma.load<LATENT>(gamma, column, 0.f), args.beta.load<LATENT>(beta, column, 0.f);
  float sum = 0.f, squares = 0.f;
#pragma unroll
  for (float value : values) sum += value;
  const float mean = warp_reduce_sum<32>(sum) / LATENT;
#pragma unroll
  for (float& value : values) value = column < LATENT ? value - mean : 0.f, squares += value * value;
  const float deviation = sqrtf(warp_reduce_sum<32>(squares) / LATENT + args.eps);
#pragma unroll
  for (int i = 0; i < 8; ++i) values[i] = column < LATENT ? values[i] / deviation * gamma[i] + beta[i] : 0.f;
  store_floats<T, 16>(reinterpret_cast<char*>(&key[lane_id()]), values);
  __syncwarp();
  rotate_in_place(reinterpret_cast<T*>(key) + FIRST_ROTATED, angles);
  load_floats<T, 16>(values, reinterpret_cast<char*>(&key[lane_id()]));
  if (location.exists()) pool.store_latent(location, column, values);
}

extern "C" __global__ void __launch_bounds__(THREADS)
    indexer(const __grid_constant__ IndexerArgs args, const __grid_constant__ Pool pool) {
  pdl_wait();
  Angles<1> angles[2] = {};
#pragma unroll
  for (int i = 0; i < 2; ++i)
    if (32 * i + lane_id() < ROTATED / 2)
      angles[i].load(args.cos.at(blockIdx.x), args.sin.at(blockIdx.x), 32 * i + lane_id());
  const int warp = warp_id();
  if (warp == 0) return write_key(args, pool, angles);
  for (int head = warp - 1; head < HEADS; head += THREADS / 32 - 1)
    rotate_in_place(reinterpret_cast<T*>(args.q.at(blockIdx.x, head)) + FIRST_ROTATED, angles);
}
