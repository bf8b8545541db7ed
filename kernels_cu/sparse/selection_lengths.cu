// How much of each query's list of slots a sparse decode has to walk: up to the last slot that counts. The decode
// kernel divides its work by these lengths, and so spends nothing on padding.
//
// A block takes one query. Each of its two warps searches one cache's list, from its end.
//
// Shared memory: none. Parameters: THREADS.
#include "common/numbers.cuh"

static_assert(THREADS == 64);

// One cache's slots.
struct SlotList {
  Table slots;
  Integers lens;    // optional
  i64 capacity;     // of the cache
  int tokens_each;  // that share an entry of `lens`
};

struct LengthsArgs {
  SlotList lists[2];  // the second is optional
  int* lengths;       // [tokens, 2]: Segment's `length` and `first_length`, in decode_args.cuh
  float* max_logits;  // optional, [tokens, heads]: set to -inf
  int heads;
};

// Looks at the 32 * EACH slots before `end`. Returns one past the last that lies in the cache, or 0 if none does.
template <int EACH, class Slot> DEVICE int search(const SlotList& list, int token, int end) {
  Slot slots[EACH];
#pragma unroll
  for (int i = 0; i < EACH; ++i)
    slots[i] = *reinterpret_cast<const Slot*>(list.slots.address(token, max(end - 32 * (EACH - i) + lane_id(), 0)));
  int length = 0;
#pragma unroll
  for (int i = 0; i < EACH; ++i)
    if (u64(i64(slots[i])) < u64(list.capacity)) length = max(end - 32 * (EACH - i) + lane_id(), 0) + 1;
  return warp_max(length);
}

template <class Slot> DEVICE int trimmed(const SlotList& list, int token, int end) {
  int length = end ? search<1, Slot>(list, token, end) : 0;  // most lists are full
  for (end -= 32; !length && end > 0; end -= 1024) length = search<32, Slot>(list, token, end);
  return length;
}

extern "C" __global__ void __launch_bounds__(THREADS) selection_lengths(const __grid_constant__ LengthsArgs args) {
  __shared__ int found[2];
  pdl_wait();
  const int token = blockIdx.x, warp = warp_id();
  const SlotList& list = args.lists[warp];
  const int width = list.slots.width;
  const int end = list.lens.data ? clamp(list.lens.at(token / list.tokens_each), 0, width) : width;
  // With few queries, the decode kernel would wait for these to come from device memory.
  for (int first = 32 * lane_id(); first < end && gridDim.x <= 256; first += 1024)
    prefetch_l2(list.slots.address(token, first));
  const int length =
      list.slots.entries.item_bytes == 8 ? trimmed<i64>(list, token, end) : trimmed<int>(list, token, end);
  if (lane_id() == 0) found[warp] = length;
  for (int head = threadIdx.x; head < args.heads && args.max_logits; head += THREADS)
    args.max_logits[i64(token) * args.heads + head] = minus_infinity();
  __syncthreads();
  if (threadIdx.x == 0)
    reinterpret_cast<int2*>(args.lengths)[token] = {found[1] ? ceil_div(found[0], 64) * 64 + found[1] : found[0],
                                                    found[0]};
}
