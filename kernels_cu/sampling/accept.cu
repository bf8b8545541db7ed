// Speculative acceptance: a team of blocks takes one request, and walks down its chain or tree of candidates.
//
// At each candidate that it reaches, the team opens that row of logits (distribution.cuh) and tries the children
// in order. Rows off the accepted path are never read, and no probabilities are written: what is left of the
// target's distribution after some refusals is worked out from the logits and the refused drafts as it is needed.
//
// Shared memory: as in sampling.cu. Limits: 64 candidates in a tree; a vocabulary of up to 2^23.
// Parameters: also DRAFT_T, the type of the drafts' probabilities.
#include "sampling/requests.cuh"

constexpr int LARGEST_TREE = 64;

struct AcceptArgs {
  Requests requests;
  Tensor draft_probs;  // [requests, drafts, vocabulary], or no data for drafts chosen with certainty
  Table candidates, parents;
  Whole verify_lens, prefix_lens;
  int *num_correct, *trimmed, *commit_lens, *path;  // dense, as are the next; those not wanted are null
  i64* bonus;
  float* log_probabilities;
  char* seq_lens;
  int length_bytes;
  int reads_ahead;  // the batch is too small to keep device memory busy
};

// The target's distribution at one candidate, less the drafts that were refused there.
struct Residual {
  struct Shared {
    int drafts[LARGEST_TREE];      // candidates, or their tokens where there are no draft probabilities
    float inverses[LARGEST_TREE];  // of the total before each was taken off
  };
  Shared& shared;
  Distribution& row;
  const AcceptArgs& args;
  Totals totals;
  int refused = 0;

  DEVICE const char* draft_row(int candidate) const { return args.draft_probs.at(row.team.index, candidate - 1); }
  DEVICE float of_draft(int draft, int token) const {
    return args.draft_probs.data ? widen(reinterpret_cast<const DRAFT_T*>(draft_row(draft))[token]) : token == draft;
  }
  DEVICE float less(float weight, int refusal, float draft) const {
    return weight > 0.f ? __saturatef(__fmul_rn(weight, shared.inverses[refusal]) - draft) : 0.f;
  }

  DEVICE float probability(int token) const {
    float weight = row.weight(row.logits.at(token));
    for (int refusal = 0; refusal < refused; ++refusal)
      weight = less(weight, refusal, of_draft(shared.drafts[refusal], token));
    return weight * inverse_of(totals.all);
  }

  DEVICE void operator()(int first, Run& values) const {
    row.weigh(values);
#pragma unroll 1
    for (int refusal = 0; refusal < refused; ++refusal) {
      const int draft = shared.drafts[refusal];
      if (args.draft_probs.data) {
        const auto run = fetch_run<DRAFT_T>(draft_row(draft), first, row.logits.vocabulary, 0.f);
#pragma unroll
        for (int i = 0; i < RUN; ++i) values[i] = less(values[i], refusal, widen(run.items[i]));
      } else {
#pragma unroll
        for (int i = 0; i < RUN; ++i) values[i] = less(values[i], refusal, first + i == draft);
      }
    }
  }

  // If nothing would be left, nothing is taken off.
  DEVICE void take_off(int draft) {
    if (args.draft_probs.data) row.logits.prefetch<DRAFT_T>(draft_row(draft));
    if (threadIdx.x == 0) shared.drafts[refused] = draft, shared.inverses[refused] = inverse_of(totals.all);
    __syncthreads();
    ++refused;
    const Totals left = row.total(*this);
    if (left.all) totals = left;
    else --refused;
  }
};

// The first child of `node` that is accepted, or 0.
DEVICE int try_children(const AcceptArgs& args, Residual& residual, int node, u64 offset, int& token) {
  const Distribution& row = residual.row;
  const int request = row.team.index, count = args.requests.rows_each;
  for (int child = node + 1; child < (args.parents.exists() ? count : min(node + 2, count)); ++child) {
    if (args.parents.exists() && args.parents.at(request, child) != node) continue;
    const i64 given = args.candidates.at(request, child);
    token = u64(given) < u64(row.logits.vocabulary) ? int(given) : -1;
    if (row.best >= 0) {
      if (token == row.best) return child;
      continue;
    }
    const int draft = args.draft_probs.data ? child : token;
    if (token >= 0) {
      const float q = residual.of_draft(draft, token), p = residual.probability(token);
      if (p > 0.f && args.requests.uniform(request, offset, child - 1, child - 1, ACCEPTANCE) * q < p) return child;
    }
    residual.take_off(draft);
  }
  return 0;
}

DEVICE void write_lengths(const AcceptArgs& args, int request, int accepted, int correct) {
  const i64 count = args.requests.rows_each, length = args.prefix_lens.at(request) + correct + 1;
  args.num_correct[request] = correct, args.trimmed[request] = accepted - correct,
  args.commit_lens[request] = correct + 1;
  for (int byte = 0; byte < args.length_bytes; ++byte)
    args.seq_lens[i64(request) * args.length_bytes + byte] = length >> 8 * byte;
  for (int index = correct + 1; index < count; ++index) {
    if (args.path) args.path[request * count + index] = -1;
    if (args.log_probabilities) args.log_probabilities[request * count + index] = 0.f;
  }
}

extern "C" __global__ void __launch_bounds__(THREADS, RESIDENT) accept(const __grid_constant__ AcceptArgs args) {
  extern __shared__ uint4 held[];
  __shared__ Distribution::Shared shared;
  __shared__ Residual::Shared refusals;
  const Requests& requests = args.requests;
  Distribution row(shared, held, requests.vocabulary);
  const int request = row.team.index, count = requests.rows_each;
  await_earlier_kernels();
  const int cap = clamp(args.verify_lens.at(request), 1, count) - 1;
  const u64 offset = requests.offset(row.team, request);

  for (int node = 0, depth = 0;; ++depth) {
    if (args.reads_ahead && node + 1 < count) row.logits.prefetch<T>(requests.logits.at(request, node + 1));
    row.open(requests.logits.at(request, node), requests.filters(request));
    Residual residual = {refusals, row, args, row.best < 0 || args.log_probabilities ? row.total() : Totals{}};
    const u64 mass = residual.totals.all;
    const i64 place = i64(request) * count + depth;
    const auto emit = [&](int token, bool is_bonus) {
      if (is_bonus) args.bonus[request] = token;
      if (args.log_probabilities) args.log_probabilities[place] = row.log_probability(token, mass);
    };

    int token;
    const int child = try_children(args, residual, node, offset, token);
    if (depth <= cap) {
      if (row.team.leads() && args.path) args.path[place] = node;
      if (!child && row.best < 0) {
        const double u = requests.uniform(request, offset, count - 1, 0, BONUS);
        row.draw(residual.totals, u, residual, [&](int drawn) { emit(drawn, true); });
      } else if (row.team.leads()) {
        emit(child ? token : row.best, !child || depth == cap);
      }
    }
    if (!child) {
      if (row.team.leads()) write_lengths(args, request, depth, min(depth, cap));
      return;
    }
    node = child;
  }
}
