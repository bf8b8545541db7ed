// Index keys that each stand for a pool of `size` adjacent tokens. A page holds whole pools, so a pool's slots are
// adjacent, and the slot of its last token is one less than a multiple of `size`.
//
//   close_pools   if a token is the last of its pool, its key is replaced by the mean of the pool's keys under a
//                 softmax for each column. No other token of the step reads or writes that pool's rows.
//   list_pools    from the pools that a query chose to their tokens' slots, after those of the query's own open pool
//
// A block takes one token, and a thread every THREADS-th column.
//
// Shared memory: none. Limits: the cache has under 2^31 slots. Parameters: T (of the cache); THREADS.
#include "common/numbers.cuh"

struct ClosePoolsArgs {
  Tensor keys, logits;  // [pages, page_size, width]
  Matrix bias;          // float32 [size, width], added to the logits
  Integers slots;
  int capacity, page_size, size, width;
};

struct ListPoolsArgs {
  const int* chosen;  // [tokens, count]: the slot of a pool's first token, over `size`; or -1
  Integers slots;
  int* out;  // [tokens, tail + count * size]
  int capacity, size, count;
  int tail;  // size - 1, or 0 to leave the open pool out
};

extern "C" __global__ void __launch_bounds__(THREADS) close_pools(const __grid_constant__ ClosePoolsArgs args) {
  pdl_wait();
  const i64 slot = args.slots.at(blockIdx.x);
  if (u64(slot) >= u64(args.capacity) || (int(slot) + 1) % args.size) return;
  const int page = int(slot) / args.page_size, last = int(slot) % args.page_size, first = last + 1 - args.size;
  for (int column = threadIdx.x; column < args.width; column += THREADS) {
    const auto logit = [&](int i) {
      return to_float(reinterpret_cast<const T*>(args.logits.at(page, first + i))[column]) +
             reinterpret_cast<const float*>(args.bias.at(i))[column];
    };
    float largest = minus_infinity(), sum = 0.f, weighted = 0.f;
    for (int i = 0; i < args.size; ++i) largest = fmaxf(largest, logit(i));
    for (int i = 0; i < args.size; ++i) {
      const float weight = expf(logit(i) - largest);
      sum += weight;
      weighted += weight * to_float(reinterpret_cast<const T*>(args.keys.at(page, first + i))[column]);
    }
    reinterpret_cast<T*>(args.keys.at(page, last))[column] = from_float<T>(weighted / sum);
  }
}

extern "C" __global__ void __launch_bounds__(THREADS) list_pools(const __grid_constant__ ListPoolsArgs args) {
  pdl_wait();
  const i64 token = blockIdx.x, slot = args.slots.at(token);
  const int open = u64(slot) < u64(args.capacity) ? (int(slot) + 1) % args.size : 0;
  const int width = args.tail + args.count * args.size;
  for (int column = threadIdx.x; column < width; column += THREADS) {
    int listed = -1;
    if (column >= args.tail) {
      const int place = column - args.tail, pool = args.chosen[token * args.count + place / args.size];
      if (pool >= 0) listed = pool * args.size + place % args.size;
    } else if (column < open) {
      listed = int(slot) + 1 - open + column;
    }
    args.out[token * width + column] = listed;
  }
}
