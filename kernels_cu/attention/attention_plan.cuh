// What the packed attention kernels share: their arguments, and the dynamic scheduler that hands out their work.
//
// A work item is ITEM_ROWS queries of one head of one sequence. The attention_plan kernel sorts the sequences by key
// count, longest first, and numbers their items; persistent blocks then claim numbers from an atomic counter until none
// is left. Within a sequence the heads are grouped into "sections" of about two waves of the GPU, so that a section's
// keys stay in L2. Within a section the last queries, which see the most keys, come first.
//
// Queries and keys each come in two parts, NOPE and ROPE wide. The RoPE keys have no head axis.
// Parameters: those widths, VALUE (the values' width), T (element type), OUT_ALIGN (the output's alignment), ITEM_ROWS.
#pragma once
#include "common/numbers.cuh"

struct Sequence {
  int first_query, queries, first_key, keys;
  int end_item;  // one past the number of its last item
};

struct Queue {
  int next_item, unused[3];
  Sequence sorted[1];  // batch + 1 entries: the extra one stands for the padding tokens, which see no key
};

struct Item {
  int head;
  int first_query, rows;  // first_query counts over all tokens; rows == 0 means that no work is left
  int first_key, keys;
  int causal_end;  // row r sees the keys below min(causal_end + r, keys)

  DEVICE int visible_keys(int row) const { return max(min(causal_end + row, keys), 0); }
};

struct AttentionArgs {
  Tensor q, q_rope, k, k_rope, v, out;
  float* lse;
  Queue* queue;
  Integers cu_q_lens, cu_kv_lens;
  int batch, tokens, key_tokens, heads, causal;
  int workers;  // blocks, or clusters, that work on items at the same time
  float scale;

  DEVICE int claim_item() const { return atomicAdd(&queue->next_item, 1); }

  // The item with this number. A whole warp calls this with increasing numbers, and a `cursor` that starts at 0.
  DEVICE Item find(int number, int& cursor) const {
    for (; cursor <= batch; cursor += 32) {
      const int index = cursor + lane_id();
      if (const u32 later = __ballot_sync(FULL_MASK, index <= batch && queue->sorted[index].end_item > number)) {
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
    const int causal_end = causal ? s.keys - s.queries + first_row + 1 : s.keys;
    return {int(first_head + within % its_heads), s.first_query + first_row, min(s.queries - first_row, ITEM_ROWS),
            s.first_key, s.keys, causal_end};
  }

  // Claims and finds the next item. The whole block calls this.
  DEVICE Item next_for_block(int& cursor) const {
    __shared__ int number;
    __syncthreads();
    if (threadIdx.x == 0) number = claim_item();
    __syncthreads();
    return find(number, cursor);
  }

  DEVICE void store_lse(const Item& item, int row, float lse_base2) const {
    if (row < item.rows) lse[i64(item.first_query + row) * heads + item.head] = lse_base2 * LN_2;
  }

  // The address of a column of the row [key | RoPE key | value].
  DEVICE const char* key_or_value(const Item& item, int key, int column) const {
    const i64 token = item.first_key + key;
    if (column < NOPE) return k.at(token, item.head) + column * sizeof(T);
    if (column < NOPE + ROPE) return k_rope.at(token, 0) + (column - NOPE) * sizeof(T);
    return v.at(token, item.head) + (column - NOPE - ROPE) * sizeof(T);
  }
};

// The caller's cumulative lengths are clamped here, and no other code reads them.
DEVICE Sequence read_sequence(const AttentionArgs& args, int index) {
  const bool real = index < args.batch;
  const int first_query = clamp(args.cu_q_lens.at(index), 0, args.tokens);
  const int first_key = clamp(args.cu_kv_lens.at(index), 0, args.key_tokens);
  const int end_query = real ? clamp(args.cu_q_lens.at(index + 1), first_query, args.tokens) : args.tokens;
  const int end_key = real ? clamp(args.cu_kv_lens.at(index + 1), first_key, args.key_tokens) : first_key;
  return {first_query, end_query - first_query, first_key, end_key - first_key, 0};
}

// Runs as one block. A counting sort by key count, with four buckets for each power of two. The order within a bucket
// varies from run to run, which changes no result.
extern "C" __global__ void __launch_bounds__(THREADS) attention_plan(const __grid_constant__ AttentionArgs args) {
  constexpr int BUCKETS = 128;
  static_assert(THREADS >= BUCKETS);
  __shared__ int bucket_offsets[BUCKETS];
  const auto bucket_of = [](const Sequence& s) {
    return BUCKETS - 1 - int((__float_as_uint(s.keys + 1.f) >> 21) - 4 * 127);
  };
  Sequence* sorted = args.queue->sorted;
  if (threadIdx.x < BUCKETS) bucket_offsets[threadIdx.x] = 0;
  __syncthreads();
  pdl_wait();

  for (int index = threadIdx.x; index <= args.batch; index += THREADS)
    atomicAdd(&bucket_offsets[bucket_of(read_sequence(args, index))], 1);
  __syncthreads();
  int all;
  const int count = threadIdx.x < BUCKETS ? bucket_offsets[threadIdx.x] : 0, end = block_prefix_sum(count, all);
  if (threadIdx.x < BUCKETS) bucket_offsets[threadIdx.x] = end - count;
  __syncthreads();
  for (int index = threadIdx.x; index <= args.batch; index += THREADS) {
    const Sequence s = read_sequence(args, index);
    sorted[min(atomicAdd(&bucket_offsets[bucket_of(s)], 1), args.batch)] = s;
  }
  __syncthreads();

  i64 before = 0, added;
  for (int first = 0; first <= args.batch; first += THREADS, before += added) {
    const int index = first + threadIdx.x;
    const i64 items = index <= args.batch ? i64(ceil_div(sorted[index].queries, ITEM_ROWS)) * args.heads : 0;
    const i64 end_item = before + block_prefix_sum(items, added);
    if (index <= args.batch) sorted[index].end_item = int(min_of<i64>(end_item, MAX_INT32 / 2));
  }
  if (threadIdx.x == 0) args.queue->next_item = 0;
}
