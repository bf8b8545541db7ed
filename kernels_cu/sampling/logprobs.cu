// The log-probabilities of chosen tokens, and of each row's likeliest ones. The log-softmax itself is never written.
//
// A row is cut into at most THREADS groups of adjacent tokens, by its length alone, so its results do not depend on the
// batch. In `logprobs_groups` a warp reads one group, and leaves its maximum and its sum of exponentials. In `logprobs`
// a block takes one row, and adds those up. The `top` likeliest tokens lie in the `top` groups of the largest maxima,
// so only these are read again. A warp lists the contenders of each, and their ranks are found by counting.
//
// NaN counts as -inf, and of equal logits the first ranks highest.
//
// Shared memory: none, and 45 KB. Limits: LARGEST_TOP tokens; a vocabulary of up to 2^23.
// Parameters: T (the logits' type); THREADS; TURN (the tokens that a warp loads at once); LARGEST_TOP.
#include "sampling/values.cuh"

constexpr int WARPS = THREADS / 32, RUN = 16 / sizeof(T), LANE_TOKENS = TURN / 32;

struct LogprobsArgs {
  Tensor logits;  // [rows / rows_each, rows_each, vocabulary]
  Table tokens;   // [rows / rows_each, rows_each], or null
  float2* sums;   // [rows, groups]: the maximum, and the sum of exp(logit - maximum)
  float *chosen, *top_values;  // dense, as is the next
  i64* top_tokens;
  int rows, rows_each, vocabulary, top;
  int groups, group_tokens;  // a multiple of TURN
};

// The tokens of one turn that a lane holds. Those past the row's end are -inf.
struct LaneLogits {
  float values[LANE_TOKENS];
  int first;

  DEVICE int token(int index) const { return first + index / RUN * 32 * RUN + index % RUN; }

  DEVICE LaneLogits(const char* row, int turn_start, int vocabulary) : first(turn_start + lane_id() * RUN) {
    const Runs<T, RUN, LANE_TOKENS / RUN, 32 * RUN> runs(row, first, vocabulary, minus_infinity());
#pragma unroll
    for (int i = 0; i < LANE_TOKENS; ++i) values[i] = fmaxf(runs.at(i / RUN, i % RUN), minus_infinity());
  }
};

DEVICE const char* row_of(const LogprobsArgs& args, u32 row) {
  return args.logits.at(row / args.rows_each, row % args.rows_each);
}

// exp(logit - maximum), which is 0 where both are -inf.
DEVICE float weight_of(float logit, float maximum) {
  return fast_exp2((logit - (maximum == minus_infinity() ? 0.f : maximum)) * LOG2_E);
}

DEVICE float warp_largest(float value) { return value_of(warp_max(key_of(value))); }

extern "C" __global__ void __launch_bounds__(THREADS, 3) logprobs_groups(const __grid_constant__ LogprobsArgs args) {
  const u32 index = blockIdx.x * WARPS + warp_id(), row = index / args.groups;
  const int start = index % args.groups * args.group_tokens;
  pdl_wait();
  if (row >= args.rows) return;

  float maximum = minus_infinity(), sum = 0.f;
#pragma unroll 1
  for (int turn_start = start; turn_start < start + args.group_tokens; turn_start += TURN) {
    const LaneLogits logits(row_of(args, row), turn_start, args.vocabulary);
    const float before = maximum;
#pragma unroll
    for (float value : logits.values) maximum = fmaxf(maximum, value);
    maximum = warp_largest(maximum);
    sum *= weight_of(before, maximum);
#pragma unroll
    for (float value : logits.values) sum += weight_of(value, maximum);
  }
  sum = warp_reduce_sum<32>(sum);
  if (lane_id() == 0) args.sums[index] = {maximum, sum};
}

// A logit with its token, or a maximum with its group, as one number. The better of two is the larger, and none is 0.
using Entry = u64;
DEVICE Entry entry_of(float logit, int index) { return u64(u32(key_of(logit)) ^ 0x80000000u) << 32 | ~u32(index); }
DEVICE float logit_in(Entry entry) { return value_of(u32(entry >> 32) ^ 0x80000000u); }
DEVICE int index_in(Entry entry) { return ~u32(entry); }

DEVICE int rank_among(const Entry* entries, int count, Entry entry) {
  int better = 0;
#pragma unroll 8
  for (int i = 0; i < count; ++i) better += entries[i] > entry;
  return better;
}

// A group's best token among those that are worse than `previous`, or 0 if there is none. All lanes call this.
DEVICE Entry next_best(const LogprobsArgs& args, const char* row, int group, Entry previous) {
  Entry best = 0;
#pragma unroll 1
  for (int offset = 0; offset < args.group_tokens; offset += TURN) {
    const LaneLogits logits(row, group * args.group_tokens + offset, args.vocabulary);
#pragma unroll
    for (int i = 0; i < LANE_TOKENS; ++i) {
      const Entry entry = entry_of(logits.values[i], logits.token(i));
      if (logits.token(i) < args.vocabulary && entry < previous) best = max_of(best, entry);
    }
  }
  return warp_reduce_max<32>(best);
}

extern "C" __global__ void __launch_bounds__(THREADS, 2) logprobs(const __grid_constant__ LogprobsArgs args) {
  __shared__ Entry maxima[THREADS], best_groups[LARGEST_TOP], contenders[LARGEST_TOP * (LARGEST_TOP + 1) / 2];
  __shared__ int listed;
  const u32 row = blockIdx.x;
  const char* logits = row_of(args, row);
  const bool has_group = threadIdx.x < args.groups;
  pdl_wait();
  const float2 own = has_group ? args.sums[i64(row) * args.groups + threadIdx.x] : float2{minus_infinity(), 0.f};
  maxima[threadIdx.x] = entry_of(own.x, threadIdx.x);
  if (threadIdx.x == 0) listed = 0;
  __syncthreads();

  float row_max = minus_infinity();
  for (int group = lane_id(); group < args.groups; group += 32) row_max = fmaxf(row_max, logit_in(maxima[group]));
  row_max = warp_largest(row_max);
  const float log_sum = logf(block_sum(own.y * weight_of(own.x, row_max)));
  const auto log_probability = [&](float logit) {
    if (isfinite(row_max)) return logit - row_max - log_sum;
    return logit == row_max ? fminf(row_max, 0.f) : minus_infinity();
  };

  if (args.tokens.exists() && threadIdx.x == THREADS - 1) {
    const i64 token = args.tokens.at(row / args.rows_each, row % args.rows_each);
    const bool known = u64(token) < u64(args.vocabulary);
    const float logit = known ? to_float(reinterpret_cast<const T*>(logits)[token]) : minus_infinity();
    args.chosen[row] = token == -1 ? 0.f : log_probability(fmaxf(logit, minus_infinity()));
  }
  if (args.top == 0) return;

  if (has_group) {
    const int rank = rank_among(maxima, args.groups, maxima[threadIdx.x]);
    if (rank < args.top) best_groups[rank] = maxima[threadIdx.x];
  }
  __syncthreads();

  // The maxima of `rank` groups beat all of a group's tokens, which leaves it top - rank places. And nothing has a
  // place that is less than the maxima of `top` groups.
  const float least = args.groups >= args.top ? logit_in(best_groups[args.top - 1]) : minus_infinity();
  for (int rank = warp_id(); rank < min(args.top, args.groups); rank += WARPS) {
    Entry entry = ~0ull;
#pragma unroll 1
    for (int place = rank; place < args.top; ++place) {
      entry = next_best(args, logits, index_in(best_groups[rank]), entry);
      if (entry == 0 || logit_in(entry) < least) break;
      if (lane_id() == 0) contenders[atomicAdd(&listed, 1)] = entry;
    }
  }
  __syncthreads();

  for (int index = threadIdx.x; index < listed; index += THREADS) {
    const Entry entry = contenders[index];
    const int rank = rank_among(contenders, listed, entry);
    if (rank >= args.top) continue;
    args.top_tokens[i64(row) * args.top + rank] = index_in(entry);
    args.top_values[i64(row) * args.top + rank] = log_probability(logit_in(entry));
  }
}
