// What the attention kernels share: their arguments, and the queue from which blocks take their work.
//
// An item is ITEM_ROWS queries of one head of one sequence. attention_plan sorts the sequences by their
// keys, longest first, and numbers their items; persistent blocks then draw numbers until none is left.
// Within a sequence the heads come in sections that occupy the GPU about twice over, so that a
// section's keys stay in L2, and within a section the last queries, which see most keys, come first.
//
// Queries and keys each come in two parts, NOPE and ROPE wide. The rope keys have no head axis.
// Parameters: those widths, VALUE (the values' width), T, OUT_ALIGN and ITEM_ROWS.
#pragma once
#include "common/numbers.cuh"

struct Sequence {
  int first_query, queries, first_key, keys;
  int end_item;  // one past the number of its last
};

struct Queue {
  int next_item, unused[3];
  Sequence sorted[1];  // batch + 1 of them: the last stands for the padding tokens, which see no key
};

struct Item {
  int head;
  int first_query, rows;  // among all tokens; no rows ends a block's work
  int first_key, keys;
  int horizon;            // row r sees the keys under min(horizon + r, keys)

  DEVICE int seen_by(int row) const { return max(min(horizon + row, keys), 0); }
};

struct AttentionArgs {
  Tensor q, q_rope, k, k_rope, v, out;
  float* lse;
  Queue* queue;
  Integers cu_q_lens, cu_kv_lens;
  int batch, tokens, key_tokens, heads, causal;
  int workers;  // that take items at once
  float scale;

  DEVICE int draw() const { return atomicAdd(&queue->next_item, 1); }

  // A whole warp calls this with rising numbers, and with a `cursor` that starts at 0.
  DEVICE Item find(int number, int& cursor) const {
    for (; cursor <= batch; cursor += 32) {
      const int index = cursor + lane_id();
      if (const u32 later = __ballot_sync(ALL_LANES, index <= batch && queue->sorted[index].end_item > number)) {
        cursor += __ffs(later) - 1;
        break;
      }
    }
    if (cursor > batch) return {};
    const Sequence s = queue->sorted[cursor];
    const u32 blocks = ceil_div<u32>(s.queries, ITEM_ROWS), section = ceil_div<u32>(2 * workers, blocks);
    const u32 from_end = s.end_item - 1 - number;  // so that a short section comes first
    const u32 first_head = from_end / (section * blocks) * section, within = from_end - first_head * blocks;
    const u32 its_heads = min(section, heads - first_head);
    const int first_row = within / its_heads * ITEM_ROWS;
    const int horizon = causal ? s.keys - s.queries + first_row + 1 : s.keys;
    return {int(first_head + within % its_heads), s.first_query + first_row, min(s.queries - first_row, ITEM_ROWS),
            s.first_key, s.keys, horizon};
  }

  // The same for a whole block.
  DEVICE Item next_for_block(int& cursor) const {
    __shared__ int number;
    __syncthreads();
    if (threadIdx.x == 0) number = draw();
    __syncthreads();
    return find(number, cursor);
  }

  DEVICE void store_lse(const Item& item, int row, float lse_base2) const {
    if (row < item.rows) lse[i64(item.first_query + row) * heads + item.head] = lse_base2 * LN_2;
  }

  // Where a column of the row [key | rope key | value] lies.
  DEVICE const char* key_or_value(const Item& item, int key, int column) const {
    const i64 token = item.first_key + key;
    if (column < NOPE) return k.at(token, item.head) + column * sizeof(T);
    if (column < NOPE + ROPE) return k_rope.at(token, 0) + (column - NOPE) * sizeof(T);
    return v.at(token, item.head) + (column - NOPE - ROPE) * sizeof(T);
  }
};

// Totals are clamped here, and nothing downstream trusts the caller's.
DEVICE Sequence read_sequence(const AttentionArgs& args, int index) {
  const bool real = index < args.batch;
  const int first_query = clamp(args.cu_q_lens.at(index), 0, args.tokens);
  const int first_key = clamp(args.cu_kv_lens.at(index), 0, args.key_tokens);
  const int end_query = real ? clamp(args.cu_q_lens.at(index + 1), first_query, args.tokens) : args.tokens;
  const int end_key = real ? clamp(args.cu_kv_lens.at(index + 1), first_key, args.key_tokens) : first_key;
  return {first_query, end_query - first_query, first_key, end_key - first_key, 0};
}

// One block. A counting sort into four classes of length for each power of two; the order within a
// class varies from run to run, which changes no result.
extern "C" __global__ void __launch_bounds__(THREADS) attention_plan(const __grid_constant__ AttentionArgs args) {
  constexpr int CLASSES = 128;
  static_assert(THREADS >= CLASSES);
  __shared__ int places[CLASSES];
  const auto class_of = [](const Sequence& s) {
    return CLASSES - 1 - int((__float_as_uint(s.keys + 1.f) >> 21) - 4 * 127);
  };
  Sequence* sorted = args.queue->sorted;
  if (threadIdx.x < CLASSES) places[threadIdx.x] = 0;
  __syncthreads();
  await_earlier_kernels();

  for (int index = threadIdx.x; index <= args.batch; index += THREADS)
    atomicAdd(&places[class_of(read_sequence(args, index))], 1);
  __syncthreads();
  int all;
  const int count = threadIdx.x < CLASSES ? places[threadIdx.x] : 0, end = block_running_sum(count, all);
  if (threadIdx.x < CLASSES) places[threadIdx.x] = end - count;
  __syncthreads();
  for (int index = threadIdx.x; index <= args.batch; index += THREADS) {
    const Sequence s = read_sequence(args, index);
    sorted[min(atomicAdd(&places[class_of(s)], 1), args.batch)] = s;
  }
  __syncthreads();

  i64 before = 0, added;
  for (int first = 0; first <= args.batch; first += THREADS, before += added) {
    const int index = first + threadIdx.x;
    const i64 items = index <= args.batch ? i64(ceil_div(sorted[index].queries, ITEM_ROWS)) * args.heads : 0;
    const i64 end_item = before + block_running_sum(items, added);
    if (index <= args.batch) sorted[index].end_item = int(least<i64>(end_item, INT32_TOP / 2));
  }
  if (threadIdx.x == 0) args.queue->next_item = 0;
}
