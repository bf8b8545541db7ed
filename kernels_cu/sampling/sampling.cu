// softmax and sample, with temperature, top-k, top-p and min-p.
//
// A block takes one row. Its first pass over the row leaves a summary of each group of tokens (groups.cuh); for a small
// batch, summarise.cu has made that pass on the whole GPU. With those the block reads again only what the filters and
// the draw can need (distribution.cuh). In softmax several blocks may find a row's distribution, and each write a part.
//
// Shared memory: the list of logits.cuh, and 9 KB.
// Limits: a vocabulary of up to 2^23.
// Parameters: those of logits.cuh.
#include "sampling/distribution.cuh"

struct SamplingArgs {
  Requests requests;
  float* probabilities;  // dense, as are the others
  i64* tokens;
  float* log_probabilities;  // or null
  int blocks_each;           // of a row
};

extern "C" __global__ void __launch_bounds__(THREADS, 1) softmax(const __grid_constant__ SamplingArgs args) {
  __shared__ Distribution::Shared shared;
  const Requests& requests = args.requests;
  const int vocabulary = requests.vocabulary;
  Distribution row(shared, vocabulary);
  const u32 index = blockIdx.x / args.blocks_each, part = blockIdx.x % args.blocks_each;
  pdl_wait();
  row.load_row(requests, index / requests.rows_each, index % requests.rows_each);

  const float inverse = inverse_of(row.totals.all);
  float* out = args.probabilities + i64(index) * vocabulary;
  // A warp's last groups are the likeliest to be still in L2.
#pragma unroll 1
  for (int i = row.logits.groups_each - 1 - part; i >= 0; i -= args.blocks_each) {
    Group(row.logits.data, row.logits.first_group + i, vocabulary).for_each_run([&](int first, Run& values) {
#pragma unroll
      for (int j = 0; j < RUN; ++j)
        values[j] = row.greedy_token < 0 ? row.weight(values[j]) * inverse : first + j == row.greedy_token;
      if (first + RUN <= vocabulary && u64(out) % 16 == 0)
        return store_floats<float, 16>(reinterpret_cast<char*>(out + first), values);
#pragma unroll
      for (int j = 0; j < RUN; ++j)
        if (first + j < vocabulary) out[first + j] = values[j];
    });
  }
}

extern "C" __global__ void __launch_bounds__(THREADS, 1) sample(const __grid_constant__ SamplingArgs args) {
  __shared__ Distribution::Shared shared;
  __shared__ double u;
  const Requests& requests = args.requests;
  Distribution row(shared, requests.vocabulary);
  const u32 request = blockIdx.x / requests.rows_each, position = blockIdx.x % requests.rows_each;
  pdl_wait();
  if (threadIdx.x == THREADS - 1) u = requests.uniform(request, requests.offset(request), position, position, SAMPLE);
  row.load_row(requests, request, position);

  const auto found = [&](int token) {
    args.tokens[blockIdx.x] = token;
    if (args.log_probabilities) args.log_probabilities[blockIdx.x] = row.log_probability(token);
  };
  if (row.greedy_token < 0) row.draw(row.totals, u, [&](int, Run& values) { row.to_weights(values); }, found);
  else if (threadIdx.x == 0) found(row.greedy_token);
}
