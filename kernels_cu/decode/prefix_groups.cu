// Lets two decodes serve a batch in which groups of sequences share prefixes. The first takes each group's queries as
// those of one sequence, on the pages of the group's leader. The second takes each sequence on the rest of its pages.
//
//   split_groups  a block takes one sequence, and writes its metadata for both decodes; or one token, and copies its
//                 queries to its place among those of its group
//   join_groups   a warp merges one head's result on the prefix into its result on the rest
//
// Shared memory: a sum for each warp. Limits: none.
// Parameters: T; LATENT and ROPE (widths); OUT_ALIGN (the output's alignment); THREADS.
#include "common/numbers.cuh"

struct SplitGroupsArgs {
  Tensor q_latent, q_rope, grouped_latent, grouped_rope;
  Table table;
  Integers seq_lens, cu_q_lens;
  Integers groups;                       // for each sequence, its leader or -1, and the tokens that they share
  int *group_totals, *group_lens;        // [batch + 1] and [batch]; a sequence that leads no group has no queries
  int *rest_table, *rest_lens, *places;  // like `table`; [batch]; and [tokens], which is -1 outside every group
  int batch, tokens, heads, queries_each, page_size;

  DEVICE int first_token(int sequence) const {
    return cu_q_lens.data ? clamp(cu_q_lens.at(sequence), 0, tokens) : sequence * queries_each;
  }
  DEVICE int leader_of(int sequence) const {
    const i64 leader = sequence < batch ? groups.at(2 * i64(sequence)) : -1;
    return u64(leader) < u64(batch) ? int(leader) : -1;
  }
  DEVICE int pages_led_by(int leader) const {
    if (leader < 0) return 0;
    return int(min_of<i64>(clamp(groups.at(2 * i64(leader) + 1), 0, 1 << 30) / page_size, table.width));
  }
};

struct JoinGroupsArgs {
  Tensor out, of_prefix;
  float* lse;
  const float* lse_of_prefix;
  const int* places;
  int tokens, heads;
};

// Where the queries of a group's members start, from `member` on. The groups lie at the end of the grouped queries,
// since a decode would spend time on padding after them, and spends none before. All threads call this.
DEVICE u32 first_place(const SplitGroupsArgs& args, int leader, int member) {
  u32 count = 0;
  for (int other = threadIdx.x; other < args.batch; other += THREADS) {
    const int its = args.leader_of(other);
    if (its >= 0 && (its > leader || (its == leader && other >= member)))
      count += max(args.first_token(other + 1) - args.first_token(other), 0);
  }
  return args.tokens - min(block_sum(count), u32(args.tokens));
}

DEVICE void describe_sequence(const SplitGroupsArgs& args, int sequence) {
  const int skipped = args.pages_led_by(args.leader_of(sequence));
  const int length = clamp(args.seq_lens.at(sequence), 0, int(min_of<i64>(args.table.width * args.page_size, 1 << 30)));
  const int rest = max(length - skipped * args.page_size, 0);
  for (int column = threadIdx.x; column < ceil_div(rest, args.page_size); column += THREADS)
    args.rest_table[sequence * args.table.width + column] =
        clamp(args.table.at(sequence, skipped + column), -1, MAX_INT32);
  const u32 start = first_place(args, sequence, 0);
  if (threadIdx.x) return;
  args.rest_lens[sequence] = rest, args.group_lens[sequence] = args.pages_led_by(sequence) * args.page_size;
  args.group_totals[sequence] = start;
  if (sequence == 0) args.group_totals[args.batch] = args.tokens;
}

template <int WIDTH> DEVICE void copy_heads(const Tensor& to, int place, const Tensor& from, int token, int heads) {
  constexpr int VECS = ceil_div(WIDTH, 8);
  for (int item = threadIdx.x; item < heads * VECS; item += THREADS) {
    Vec8 values;
    load_vec8<T, WIDTH, WIDTH % 8 ? sizeof(T) : 16>(values, from.at(token, item / VECS), item % VECS * 8);
    store_vec8<T, WIDTH, WIDTH % 8 ? sizeof(T) : 16>(to.at(place, item / VECS), item % VECS * 8, values);
  }
}

extern "C" __global__ void __launch_bounds__(THREADS) split_groups(const __grid_constant__ SplitGroupsArgs args) {
  pdl_wait();
  if (blockIdx.x < args.batch) return describe_sequence(args, blockIdx.x);
  const int token = blockIdx.x - args.batch;
  const int sequence = args.cu_q_lens.data ? args.cu_q_lens.sequence_of(token, args.batch) : token / args.queries_each;
  const int leader = args.leader_of(sequence);
  const u32 place = leader < 0 ? ~0u : first_place(args, leader, sequence) + (token - args.first_token(sequence));
  if (threadIdx.x == 0) args.places[token] = place < args.tokens ? int(place) : -1;
  if (place >= args.tokens) return;
  copy_heads<LATENT>(args.grouped_latent, place, args.q_latent, token, args.heads);
  if constexpr (ROPE > 0) copy_heads<ROPE>(args.grouped_rope, place, args.q_rope, token, args.heads);
}

extern "C" __global__ void __launch_bounds__(THREADS) join_groups(const __grid_constant__ JoinGroupsArgs args) {
  pdl_wait();
  const u32 row = blockIdx.x * (THREADS / 32) + warp_id(), token = row / args.heads, head = row % args.heads;
  const int place = token < args.tokens ? args.places[token] : -1;
  if (place < 0) return;
  const float own = args.lse[row], shared = args.lse_of_prefix[place * args.heads + head];
  if (shared == minus_infinity()) return;
  const float row_max = fmaxf(own, shared), weights[2] = {__expf(own - row_max), __expf(shared - row_max)};
  const float total = weights[0] + weights[1];
  for (int column = 8 * lane_id(); column < LATENT; column += 256) {
    Vec8 merged, other;
    load_vec8<T, LATENT, OUT_ALIGN>(merged, args.out.at(token, head), column);
    load_vec8<T, LATENT, OUT_ALIGN>(other, args.of_prefix.at(place, head), column);
#pragma unroll
    for (int i = 0; i < 8; ++i) merged[i] = merged[i] * (weights[0] / total) + other[i] * (weights[1] / total);
    store_vec8<T, LATENT, OUT_ALIGN>(args.out.at(token, head), column, merged);
  }
  __syncwarp();  // every lane has read the lse
  if (lane_id() == 0) args.lse[row] = row_max + logf(total);
}
