// Pools each group of RATIO tokens into one cached row, by a softmax over the tokens for each column. With OVERLAP a
// token has twice the columns: the first half goes into the next group's row, and the second into its own group's.
//
// A block takes one token, and keeps its values and logits in the sequence's ring for later steps. If the token ends a
// group, PARTS sets of threads each pool a share of the tokens, eight columns a thread. Warp 0 joins the shares,
// normalises and rotates the row, and writes it.
//
// Shared memory: a mean and a log-sum for each part and column; the angles.
// Limits: LATENT is a multiple of 8. The manager sees to it that no block writes a row of the ring that another reads.
// Parameters: those of pool.cuh and row_norm_rope.cuh; T; RATIO; OVERLAP; PARTS; THREADS.
#include "cache/rings.cuh"
#include "common/row_norm_rope.cuh"

struct CompressArgs {
  Matrix values, logits;  // float32 [tokens, WIDTH]
  Floats bias;            // [RATIO * WIDTH], added to the logits
  Floats gamma;
  Tensor ring;            // float32 [states, ring_length, values | logits]
  StepSequences sequences;
  Frequencies frequencies;
  int states, ring_length;
  float eps;
};

constexpr int WIDTH = (1 + OVERLAP) * LATENT, SPAN = (1 + OVERLAP) * RATIO;
static_assert(LATENT % 8 == 0 && ROPE == 0 && PARTS * LATENT_VECS <= THREADS);

// A token's inputs to eight columns. The logits have no bias yet.
struct Inputs {
  Vec8 values, logits;

  DEVICE void load_new(const CompressArgs& args, int token, int column) {
    load_vec8<float, WIDTH, 16>(values, args.values.at(token), column);
    load_vec8<float, WIDTH, 16>(logits, args.logits.at(token), column);
  }
  DEVICE void load_kept(const char* row, int column) {
    load_vec8<float, 2 * WIDTH, 16>(values, row, column);
    load_vec8<float, 2 * WIDTH, 16>(logits, row, WIDTH + column);
  }
  DEVICE void keep(char* row, int column) const {
    store_vec8<float, 2 * WIDTH, 16>(row, column, values);
    store_vec8<float, 2 * WIDTH, 16>(row, WIDTH + column, logits);
  }
};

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

extern "C" __global__ void __launch_bounds__(THREADS)
compress(const __grid_constant__ CompressArgs args, const __grid_constant__ Pool pool) {
  __shared__ float2 shares[PARTS][8][LATENT_VECS];
  __shared__ PairAngles angles;
  pdl_wait();
  const int token = blockIdx.x;
  const StepSequence sequence = args.sequences.of(token);
  if (!sequence.has(token) || u32(sequence.source) >= args.states || u32(sequence.target) >= args.states) return;
  const int index = sequence.index_of(token);

  if (sequence.length - index <= args.ring_length)
    for (int column = 8 * threadIdx.x; column < WIDTH; column += 8 * THREADS) {
      Inputs own;
      own.load_new(args, token, column);
      own.keep(args.ring.at(sequence.target, u32(index) % args.ring_length), column);
    }
  if ((index + 1) % RATIO) return;

  const int part = threadIdx.x / LATENT_VECS, vec = threadIdx.x % LATENT_VECS;
  if (part < PARTS) {
    RunningMean means[8];
#pragma unroll 4
    for (int place = part; place < SPAN; place += PARTS) {
      const int back = SPAN - 1 - place, its_index = index - back, column = place / RATIO * LATENT + 8 * vec;
      if (its_index < 0 || (its_index >= sequence.cached && back > token)) continue;
      Inputs its;
      if (its_index >= sequence.cached) its.load_new(args, token - back, column);
      else its.load_kept(args.ring.at(sequence.source, u32(its_index) % args.ring_length), column);
      Vec8 bias;
      args.bias.load<RATIO * WIDTH>(bias, place % RATIO * WIDTH + column, 0.f);
#pragma unroll
      for (int i = 0; i < 8; ++i) means[i].add(its.values[i], its.logits[i] + bias[i]);
    }
#pragma unroll
    for (int i = 0; i < 8; ++i) shares[part][i][vec] = {means[i].mean(), means[i].log_sum()};
  }
  if (warp_id() == THREADS / 32 - 1) angles.fill(args.frequencies, index + 1 - RATIO);
  __syncthreads();
  if (warp_id()) return;

  WarpRow<LATENT> row;
#pragma unroll
  for (int run = 0; run < row.RUNS; ++run) {
    if (row.column(run) >= LATENT) continue;
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      RunningMean all;
#pragma unroll
      for (const auto& share : shares) all.add(share[i][row.column(run) / 8].x, share[i][row.column(run) / 8].y);
      row.values[run][i] = all.mean();
    }
  }
  row.normalise(args.gamma, args.eps);
  row.rotate(angles);
  const RowLocation location =
      pool.find(args.sequences.pooled_slot(sequence.number, index, RATIO, pool.pages, pool.page_size));
  if (location.exists()) row.write<T>(pool, location);
}
