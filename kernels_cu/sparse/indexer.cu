// What the indexer does to one token between its products and its scores, a block to a token: it rotates the first
// ROTATED columns of each query head in place, and normalises, rotates and caches the key.
//
// Parameters: those of pool.cuh, with the keys as its latent; those of rope.cuh; T, HEADS.
// Shared memory: one key. Limits: keys of up to 256 columns, a multiple of 8, and up to 128 of them rotated.
#include "cache/pool.cuh"
#include "common/rope.cuh"

struct IndexerArgs {
  Tensor q;
  Matrix keys, cos, sin;
  Floats gamma, beta;
  Integers slots;
  float eps;
};

// By one warp.
template <class Item> DEVICE void rotate_in_place(Item* row, const Angles<1> (&angles)[2]) {
  float first[2][1] = {}, second[2][1] = {};
#pragma unroll
  for (int i = 0; i < 2; ++i) {
    const int pair = 32 * i + lane_id();
    if (pair < ROTATED / 2) first[i][0] = widen(row[first_of(pair)]), second[i][0] = widen(row[second_of(pair)]);
    angles[i].rotate(first[i], second[i]);
  }
  __syncwarp();
#pragma unroll
  for (int i = 0; i < 2; ++i) {
    const int pair = 32 * i + lane_id();
    if (pair < ROTATED / 2) row[pair] = narrow<Item>(first[i][0]), row[pair + ROTATED / 2] = narrow<Item>(second[i][0]);
  }
  __syncwarp();
}

// By one warp, eight columns a lane.
DEVICE void write_key(const IndexerArgs& args, const Pool& pool, const Angles<1> (&angles)[2]) {
  __shared__ Vector<T, 8, 16> key[32];
  const int column = 8 * lane_id();
  const Place place = pool.find(args.slots.at(blockIdx.x));
  Octet values = {}, gamma, beta;
  if (column < LATENT) load_floats<T, 16>(values, args.keys.at(blockIdx.x) + column * sizeof(T));
  args.gamma.load<LATENT>(gamma, column, 0.f), args.beta.load<LATENT>(beta, column, 0.f);
  float sum = 0.f, squares = 0.f;
#pragma unroll
  for (float value : values) sum += value;
  const float mean = lanes_sum<32>(sum) / LATENT;
#pragma unroll
  for (float& value : values) value = column < LATENT ? value - mean : 0.f, squares += value * value;
  const float size = sqrtf(lanes_sum<32>(squares) / LATENT + args.eps);
#pragma unroll
  for (int i = 0; i < 8; ++i) values[i] = column < LATENT ? values[i] / size * gamma[i] + beta[i] : 0.f;
  store_floats<T, 16>(reinterpret_cast<char*>(&key[lane_id()]), values);
  __syncwarp();
  rotate_in_place(key[0].items, angles);
  load_floats<T, 16>(values, reinterpret_cast<char*>(&key[lane_id()]));
  if (place.exists()) pool.store_latent(place, column, values);
}

extern "C" __global__ void __launch_bounds__(THREADS)
    indexer(const __grid_constant__ IndexerArgs args, const __grid_constant__ Pool pool) {
  await_earlier_kernels();
  Angles<1> angles[2] = {};
#pragma unroll
  for (int i = 0; i < 2; ++i)
    if (32 * i + lane_id() < ROTATED / 2)
      angles[i].load(args.cos.at(blockIdx.x), args.sin.at(blockIdx.x), 32 * i + lane_id());
  const int warp = warp_id();
  if (warp == 0) return write_key(args, pool, angles);
  for (int head = warp - 1; head < HEADS; head += THREADS / 32 - 1)
    rotate_in_place(reinterpret_cast<T*>(args.q.at(blockIdx.x, head)), angles);
}
