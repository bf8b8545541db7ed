// softmax and sample: a team of blocks takes one row (logits.cuh), finds its filters' floor (threshold.cuh),
// and writes its probabilities or draws from them (distribution.cuh).
//
// Shared memory: HELD_TURNS * 16 bytes a thread, and 10 KB. On Hopper three blocks share a multiprocessor, so
// that one's loads overlap another's passes. Limits: a vocabulary of up to 2^23.
#include "sampling/requests.cuh"

struct SamplingArgs {
  Requests requests;
  float* probabilities;  // dense, as are the others
  i64* tokens;
  float* log_probabilities;  // or null
};

extern __shared__ uint4 held[];

extern "C" __global__ void __launch_bounds__(THREADS, RESIDENT) softmax(const __grid_constant__ SamplingArgs args) {
  __shared__ Distribution::Shared shared;
  const Requests& requests = args.requests;
  const int vocabulary = requests.vocabulary;
  Distribution row(shared, held, vocabulary);
  const u32 request = row.team.index / requests.rows_each, position = row.team.index % requests.rows_each;
  await_earlier_kernels();
  row.open(requests.logits.at(request, position), requests.filters(request));

  const float inverse = row.best < 0 ? inverse_of(row.total().all) : 0.f;
  float* out = args.probabilities + i64(row.team.index) * vocabulary;
  row.logits.for_each([&](int first, Run& values) {
#pragma unroll
    for (int i = 0; i < RUN; ++i) values[i] = row.best < 0 ? row.weight(values[i]) * inverse : first + i == row.best;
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
  Distribution row(shared, held, requests.vocabulary);
  const u32 request = row.team.index / requests.rows_each, position = row.team.index % requests.rows_each;
  await_earlier_kernels();
  row.open(requests.logits.at(request, position), requests.filters(request));

  const double u = requests.uniform(request, requests.offset(row.team, request), position, position, SAMPLE);
  const Totals totals = row.best < 0 || args.log_probabilities ? row.total() : Totals{};
  const auto found = [&](int token) {
    args.tokens[row.team.index] = token;
    if (args.log_probabilities) args.log_probabilities[row.team.index] = row.log_probability(token, totals.all);
  };
  if (row.best < 0) row.draw(totals, u, [&](int, Run& values) { row.weigh(values); }, found);
  else if (row.team.leads()) found(row.best);
}
