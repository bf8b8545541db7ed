// Pools each group of RATIO tokens into one cached row, by a softmax over the tokens for each column. With OVERLAP a
// token has twice the columns: the first half goes into the next group's row, and the second into its own group's.
//
// A block takes `tokens_each` adjacent tokens, and a warp keeps each one's values and logits in the sequence's ring for
// later steps. Where a token ends a group, its whole cluster pools that: a thread takes one column over one of PARTS
// shares of the group. The first block's warp 0, which pools nothing, normalises, rotates and writes the row.
//
// It reads nothing that ring_rows.cu or another compress writes, so straight after those it runs beside them.
//
// Shared memory: a mean and a log-sum for each part and column; the row; the angles.
// Limits: LATENT is a multiple of 8. The manager sees to it that no block writes a row of the ring that another reads.
// Parameters: those of pool.cuh and row_norm_rope.cuh; T; BIAS_T; RATIO; OVERLAP; PARTS; CLUSTER; THREADS.
#include "cache/rings.cuh"
#include "common/row_norm_rope.cuh"

struct CompressArgs {
  Matrix values, logits;  // float32 [tokens, WIDTH]
  const char* bias;       // BIAS_T [RATIO, WIDTH], added to the logits
  Floats gamma;
  Tensor ring;            // float32 [states, ring_length, values | logits]
  StepSequences sequences;
  Frequencies frequencies;
  int tokens, tokens_each, states, ring_length;
  float eps;
  int fenced;  // whether the kernel before is ring_rows or compress, which have fenced all earlier writes
};

constexpr int WIDTH = (1 + OVERLAP) * LATENT, SPAN = (1 + OVERLAP) * RATIO, COLUMNS = LATENT / CLUSTER;
static_assert(LATENT % 8 == 0 && ROPE == 0 && 8 % CLUSTER == 0 && THREADS > 32);

// A weighted mean under a softmax, taken one term at a time.
struct RunningMean {
  float row_max = minus_infinity(), sum = 0.f, weighted = 0.f;

  DEVICE void add(float value, float logit) {
    if (logit == minus_infinity()) return;
    const float next = fmaxf(row_max, logit), before = __expf(row_max - next), weight = __expf(logit - next);
    row_max = next, sum = sum * before + weight, weighted = weighted * before + value * weight;
  }
  DEVICE float mean() const { return weighted / sum; }
  DEVICE float log_sum() const { return row_max + __logf(sum); }
};

DEVICE int first_column() { return blockIdx.x % CLUSTER * COLUMNS; }

DEVICE void sync_cluster() {
  if constexpr (CLUSTER > 1) cluster_sync();
  else __syncthreads();
}

DEVICE bool is_served(const CompressArgs& args, const StepSequence& sequence, int token) {
  return token < args.tokens && sequence.has(token) && u32(sequence.source) < args.states &&
         u32(sequence.target) < args.states;
}

// A whole warp calls this.
DEVICE void keep(const CompressArgs& args, int token) {
  const StepSequence sequence = args.sequences.of(token);
  const int index = sequence.index_of(token);
  if (!is_served(args, sequence, token) || sequence.length - index > args.ring_length) return;
  uint4* to = reinterpret_cast<uint4*>(args.ring.at(sequence.target, u32(index) % args.ring_length));
  constexpr int WORDS = WIDTH / 4, IN_FLIGHT = min_of(ceil_div(WORDS, 32), 4);
#pragma unroll 1
  for (int first = lane_id(); first < WORDS; first += 32 * IN_FLIGHT) {
    uint4 words[IN_FLIGHT][2];
#pragma unroll
    for (int i = 0; i < 2 * IN_FLIGHT; ++i) {
      const char* from = (i % 2 ? args.logits : args.values).at(token);
      words[i / 2][i % 2] = reinterpret_cast<const uint4*>(from)[min(first + i / 2 * 32, WORDS - 1)];
    }
#pragma unroll
    for (int i = 0; i < 2 * IN_FLIGHT; ++i)
      if (first + i / 2 * 32 < WORDS) to[i % 2 * WORDS + first + i / 2 * 32] = words[i / 2][i % 2];
  }
}

// One column of the group that `token` ends, over every PARTS-th token. No load depends on a branch or on another.
DEVICE RunningMean pool_share(const CompressArgs& args, const StepSequence& sequence, int token, int part, int own) {
  constexpr int IN_FLIGHT = min_of(ceil_div(SPAN, PARTS), 8);
  const int index = sequence.index_of(token), ring_row = u32(index) % args.ring_length;
  RunningMean mean;
#pragma unroll 1
  for (int first = part; first < SPAN; first += IN_FLIGHT * PARTS) {
    float values[IN_FLIGHT], logits[IN_FLIGHT];
#pragma unroll
    for (int i = 0; i < IN_FLIGHT; ++i) {
      const int place = min(first + i * PARTS, SPAN - 1), back = SPAN - 1 - place;
      const int column = place / RATIO * LATENT + own;
      const bool is_new = index - back >= sequence.cached;
      const int new_token = max(token - back, 0), row = max(ring_row - back + (back > ring_row) * args.ring_length, 0);
      const char* kept = args.ring.at(sequence.source, row);
      values[i] = reinterpret_cast<const float*>(is_new ? args.values.at(new_token) : kept)[column];
      const float logit = reinterpret_cast<const float*>(is_new ? args.logits.at(new_token) : kept + 4 * WIDTH)[column];
      const float bias = to_float(reinterpret_cast<const BIAS_T*>(args.bias)[place % RATIO * WIDTH + column]);
      logits[i] = first + i * PARTS < SPAN && back <= index ? logit + bias : minus_infinity();
    }
#pragma unroll
    for (int i = 0; i < IN_FLIGHT; ++i) mean.add(values[i], logits[i]);
  }
  return mean;
}

// All of a cluster's threads call this.
DEVICE void close_group(const CompressArgs& args, const Pool& pool, const StepSequence& sequence, int token) {
  __shared__ float2 shares[PARTS][COLUMNS];
  __shared__ __align__(16) float pooled[LATENT];
  __shared__ PairAngles angles;
  const int index = sequence.index_of(token), thread = int(threadIdx.x) - 32;
  const bool writes = thread < 0 && blockIdx.x % CLUSTER == 0;
  RowLocation location = NO_ROW;
  if (writes) {
    location = pool.find(args.sequences.pooled_slot(sequence.number, index, RATIO, pool.pages, pool.page_size));
    args.gamma.prefetch<LATENT>();
    angles.fill(args.frequencies, index + 1 - RATIO);
  }
#pragma unroll 1
  for (int item = thread; item >= 0 && item < PARTS * COLUMNS; item += THREADS - 32) {
    const RunningMean share = pool_share(args, sequence, token, item / COLUMNS, first_column() + item % COLUMNS);
    shares[item / COLUMNS][item % COLUMNS] = {share.mean(), share.log_sum()};
  }
  sync_cluster();  // the first block has also started, and has finished with the row before
#pragma unroll 1
  for (int column = threadIdx.x; column < COLUMNS; column += THREADS) {
    RunningMean all;
#pragma unroll
    for (const auto& share : shares) all.add(share[column].x, share[column].y);
    float* to = pooled + first_column() + column;
    if constexpr (CLUSTER > 1) to = mapa(to, 0);
    *to = all.mean();
  }
  sync_cluster();
  if (!writes) return;
  WarpRow<LATENT> row;
  row.load<float>(reinterpret_cast<const char*>(pooled));
  row.normalise(args.gamma, args.eps);
  row.rotate(angles);
  if (location.exists()) row.write<T>(pool, location);
  __syncwarp();
}

extern "C" __global__ void __launch_bounds__(THREADS, 1)
compress(const __grid_constant__ CompressArgs args, const __grid_constant__ Pool pool) {
  if (!args.fenced) pdl_wait_only();
  if (threadIdx.x == 0) pdl_fence_and_launch_dependents();
  const int start = blockIdx.x / CLUSTER * CLUSTER * args.tokens_each, end = start + CLUSTER * args.tokens_each;
#pragma unroll 1
  for (int first = start; first < end; first += 32) {
    const int token = first + lane_id() < end ? first + lane_id() : args.tokens;
    const StepSequence its = args.sequences.of(token);
    const bool closes = is_served(args, its, token) && (its.index_of(token) + 1) % RATIO == 0;
#pragma unroll 1
    for (u32 left = __ballot_sync(FULL_MASK, closes); left; left &= left - 1)
      close_group(args, pool, args.sequences.of(first + __ffs(left) - 1), first + __ffs(left) - 1);
  }
#pragma unroll 1
  for (int own = THREADS / 32 - 1 - warp_id(); own < args.tokens_each; own += THREADS / 32)  // warp 0 has the fewest
    keep(args, blockIdx.x * args.tokens_each + own);
  if (blockIdx.x == 0) pdl_wait_only();  // the next kernel waits only for this one
}
