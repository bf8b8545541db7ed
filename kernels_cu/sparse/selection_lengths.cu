// Finds how many keys each query of a sparse decode has. The decode kernel divides its work by these lengths, and so
// spends nothing on padding. A warp takes one query.
//
// Shared memory: none. Parameters: THREADS.
#include "common/numbers.cuh"
#include "sparse/slot_list.cuh"

struct LengthsArgs {
  SlotList lists[2];  // the second is optional
  SelectionLengths* lengths;
  float* max_logits;  // optional, [tokens, heads]: set to -inf
  int tokens, heads;
};

extern "C" __global__ void __launch_bounds__(THREADS) selection_lengths(const __grid_constant__ LengthsArgs args) {
  pdl_wait();
  const int token = blockIdx.x * (THREADS / 32) + warp_id();
  if (token >= args.tokens) return;
  // With few queries, the decode kernel would wait for them to come from device memory.
  if (args.tokens <= 512) args.lists[0].prefetch(token), args.lists[1].prefetch(token);
  const auto lengths = SelectionLengths::of(args.lists[0].length_of(token), args.lists[1].length_of(token));
  if (lane_id() == 0) args.lengths[token] = lengths;
  for (int head = lane_id(); head < args.heads && args.max_logits; head += 32)
    args.max_logits[i64(token) * args.heads + head] = minus_infinity();
}
