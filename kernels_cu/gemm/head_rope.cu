// RoPE in place on the last columns of each head: of DeepSeek-V4's queries, and backwards on its attention's output.
//
//   normalise_heads  a warp takes a head, and first applies an RMSNorm without weights
//   rotate_heads     a thread takes eight of a head's rotated columns, and no other is touched
//
// A block takes some heads of one token.
//
// Shared memory: the angles. Limits: HEAD and ROTATED are multiples of 8.
// Parameters: those of row_norm_rope.cuh; T; HEAD (its width); THREADS.
#include "common/row_norm_rope.cuh"

struct HeadRopeArgs {
  Tensor heads;
  Integers positions;
  Frequencies frequencies;
  int count, blocks_each;  // of heads, and of blocks, for a token
  float sign, eps;
};

static_assert(HEAD % 8 == 0 && ROTATED % 8 == 0 && ROTATED > 0);

// All threads call this.
DEVICE const PairAngles& angles_of(const HeadRopeArgs& args, int token) {
  __shared__ PairAngles angles;
  if (warp_id() == 0) angles.fill(args.frequencies, args.positions.at(token), args.sign);
  __syncthreads();
  return angles;
}

extern "C" __global__ void __launch_bounds__(THREADS) normalise_heads(const __grid_constant__ HeadRopeArgs args) {
  pdl_wait();
  const int token = blockIdx.x / args.blocks_each, head = blockIdx.x % args.blocks_each * (THREADS / 32) + warp_id();
  WarpRow<HEAD> row;
  if (head < args.count) row.load<T>(args.heads.at(token, head));
  const PairAngles& angles = angles_of(args, token);
  if (head >= args.count) return;
  row.normalise({}, args.eps);
  row.rotate(angles);
  row.store<T>(args.heads.at(token, head));
}

extern "C" __global__ void __launch_bounds__(THREADS) rotate_heads(const __grid_constant__ HeadRopeArgs args) {
  pdl_wait();
  const int token = blockIdx.x / args.blocks_each, item = blockIdx.x % args.blocks_each * THREADS + threadIdx.x;
  const int head = item / (ROTATED / 8), column = item % (ROTATED / 8) * 8;
  Vec8 values;
  if (head < args.count) load_vec8<T, HEAD, 16>(values, args.heads.at(token, head), HEAD - ROTATED + column);
  const PairAngles& angles = angles_of(args, token);
  if (head >= args.count) return;
  angles.rotate(values, column);
  store_vec8<T, HEAD, 16>(args.heads.at(token, head), HEAD - ROTATED + column, values);
}
