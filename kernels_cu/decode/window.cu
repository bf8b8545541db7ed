// A sliding window as a list of slots for the sparse decode: the latest `width` of the keys that each query sees.
//
// A block takes one query, and a thread every THREADS-th column of its list. The keys ascend, and -1 pads.
//
// Shared memory: none. Limits: the cache has under 2^31 slots. Parameters: THREADS.
#include "common/common.cuh"

struct WindowArgs {
  Table table;
  Integers seq_lens, cu_q_lens, tree_mask;
  int* slots;  // [blocks, width]
  int first_token, width, batch;
  int queries_each;  // queries per sequence, where there is no cu_q_lens
  int longest;       // the tokens that a row of the table can hold
  int pages, page_size, causal;
};

// A query sees the first `run` keys of its sequence, and key run + i if bit i of `bits` is set.
struct Visible {
  int sequence, length, run;
  u64 bits;
};

DEVICE Visible visible_to(const WindowArgs& args, int token) {
  const bool ragged = args.cu_q_lens.data;
  const int sequence = ragged ? args.cu_q_lens.sequence_of(token, args.batch) : token / args.queries_each;
  if (sequence >= args.batch) return {};
  const int first = ragged ? clamp(args.cu_q_lens.at(sequence), 0, token) : sequence * args.queries_each;
  const int queries = ragged ? clamp(args.cu_q_lens.at(sequence + 1), first, 1 << 30) - first : args.queries_each;
  const int length = clamp(args.seq_lens.at(sequence), 0, args.longest), older = length - queries;
  if (!args.tree_mask.data)
    return {sequence, length, args.causal ? clamp(i64(older) + (token - first) + 1, 0, length) : length, 0};
  u64 bits = args.tree_mask.at(token);
  if (queries < 64) bits &= (1ull << queries) - 1;
  if (older < 0) bits = older <= -64 ? 0 : bits >> -older;
  return {sequence, length, max(older, 0), bits};
}

extern "C" __global__ void __launch_bounds__(THREADS) window_slots(const __grid_constant__ WindowArgs args) {
  pdl_wait();
  const Visible visible = visible_to(args, args.first_token + blockIdx.x);
  const int count = visible.run + __popcll(visible.bits), skipped = max(count - args.width, 0);
  for (int column = threadIdx.x; column < args.width; column += THREADS) {
    int key = skipped + column, slot = -1;
    if (key < count) {
      if (key >= visible.run) {
        u64 bits = visible.bits;
        for (int before = visible.run; before < key; ++before) bits &= bits - 1;
        key = visible.run + __ffsll(bits) - 1;
      }
      const i64 page = key < visible.length ? args.table.at(visible.sequence, key / args.page_size) : -1;
      if (u64(page) < u64(args.pages)) slot = int(page) * args.page_size + key % args.page_size;
    }
    args.slots[i64(blockIdx.x) * args.width + column] = slot;
  }
}
