// softmax and sample, with temperature, top-k, top-p and min-p.
//
// A cluster takes one row, so that the row fits in shared memory and is read from device memory once (logits.cuh). It
// finds the threshold logit that the filters set (threshold.cuh), then writes the probabilities or draws a token
// (distribution.cuh).
//
// Shared memory: HELD_TURNS * 16 bytes per thread, and 10 KB. On Hopper three blocks share an SM, so that the loads of
// one overlap the passes of another.
// Limits: a vocabulary of up to 2^23.
// Parameters: those of logits.cuh and cluster.cuh; RESIDENT (blocks per SM).
#include "sampling/requests.cuh"

struct SamplingArgs {
  Requests requests;
  float* probabilities;  // dense, as are the others
  i64* tokens;
  float* log_probabilities;  // or null
};

extern __shared__ uint4 cached[];

extern "C" __global__ void __launch_bounds__(THREADS, RESIDENT) softmax(const __grid_constant__ SamplingArgs args) {
  __shared__ Distribution::Shared shared;
  const Requests& requests = args.requests;
  const int vocabulary = requests.vocabulary;
  Distribution row(shared, cached, vocabulary);
  const u32 request = row.cluster.index / requests.rows_each, position = row.cluster.index % requests.rows_each;
  pdl_wait();
  row.load_row(requests.logits.at(request, position), requests.filters(request));

  const float inverse = row.greedy_token < 0 ? inverse_of(row.total().all) : 0.f;
  float* out = args.probabilities + i64(row.cluster.index) * vocabulary;
  row.logits.for_each([&](int first, Run& values) {
#pragma unroll
    for (int i = 0; i < RUN; ++i)
      values[i] = row.greedy_token < 0 ? row.weight(values[i]) * inverse : first + i == row.greedy_token;
    if (first + RUN <= vocabulary && u64(out) % 16 == 0)
      return store_floats<float, 16>(reinterpret_cast<char*>(out + first), values);
#pragma unroll
    for (int i = 0; i < RUN; ++i)
      if (first + i < vocabulary) out[first + i] = values[i];
  });
}

extern "C" __global__ void __launch_bounds__(THREADS, RESIDENT) sample(const __grid_constant__ SamplingArgs args) {
  __shared__ Distribution::Shared shared;
  const Requests& requests = args.requests;
  Distribution row(shared, cached, requests.vocabulary);
  const u32 request = row.cluster.index / requests.rows_each, position = row.cluster.index % requests.rows_each;
  pdl_wait();
  row.load_row(requests.logits.at(request, position), requests.filters(request));

  const double u = requests.uniform(request, requests.offset(row.cluster, request), position, position, SAMPLE);
  const Totals totals = row.greedy_token < 0 || args.log_probabilities ? row.total() : Totals{};
  const auto found = [&](int token) {
    args.tokens[row.cluster.index] = token;
    if (args.log_probabilities) args.log_probabilities[row.cluster.index] = row.log_probability(token, totals.all);
  };
  if (row.greedy_token < 0) row.draw(totals, u, [&](int, Run& values) { row.to_weights(values); }, found);
  else if (row.cluster.is_leader()) found(row.greedy_token);
}
