// RoPE's cos and sin for the positions of a step, and the position-dependent factor by which some models scale a query.
//
// A thread computes one frequency of one token.
//
// Shared memory: none. Limits: none on the position, as there is no table. Parameters: T (type of cos and sin),
// THREADS.
#include "common/numbers.cuh"

struct RopeArgs {
  Integers positions, seq_lens, cu_q_lens;
  const float* frequencies;  // [2, pairs]: for sequences of up to `original` tokens, and for longer ones
  T *cos, *sin;              // [tokens, 2 * pairs]
  float* factors;            // [tokens], or null
  i64 tokens, pairs, batch, original;
  float amplitude, growth;
  int has_long;
};

extern "C" __global__ void __launch_bounds__(THREADS) rope_angles(const __grid_constant__ RopeArgs args) {
  pdl_wait();
  const i64 item = i64(blockIdx.x) * THREADS + threadIdx.x, token = item / args.pairs, pair = item % args.pairs;
  if (token >= args.tokens) return;
  const i64 position = args.positions.at(token);
  const int sequence = args.has_long ? args.cu_q_lens.sequence_of(token, args.batch) : args.batch;
  const bool is_long = sequence < args.batch && args.seq_lens.at(sequence) > args.original;
  float sin, cos;
  sincosf(float(position) * args.frequencies[is_long * args.pairs + pair], &sin, &cos);
  const i64 first = 2 * token * args.pairs + pair;
  args.cos[first] = args.cos[first + args.pairs] = from_float<T>(cos * args.amplitude);
  args.sin[first] = args.sin[first + args.pairs] = from_float<T>(sin * args.amplitude);
  if (args.factors && pair == 0)
    args.factors[token] = 1.f + args.growth * logf(1.f + max_of<i64>(position, 0) / args.original);
}
