// Verification for speculative decoding, by rejection sampling. A block takes one request, and walks down its chain
// or tree of draft tokens (candidates).
//
// At each candidate that it reaches, the block loads that row of logits (distribution.cuh) and tries the children in
// order. Rows off the accepted path are never needed, though a small batch has them all summarised first. No
// probabilities are written: the residual distribution after some rejections is recomputed from the logits and the
// rejected drafts whenever it is needed.
//
// Shared memory: as in sampling.cu. Limits: 64 candidates in a tree; a vocabulary of up to 2^23.
// Parameters: those of sampling.cu; DRAFT_T (the type of the drafts' probabilities).
#include "sampling/distribution.cuh"

constexpr int LARGEST_TREE = 64;

struct AcceptArgs {
  Requests requests;
  Tensor draft_probs;  // [requests, drafts, vocabulary], or null for drafts chosen with certainty
  Table candidates, parents;
  Whole verify_lens, prefix_lens;
  int *num_correct, *trimmed, *commit_lens, *path;  // dense, as are the next three; those not wanted are null
  i64* bonus;
  float* log_probabilities;
  char* seq_lens;
  int length_bytes;
};

// The residual distribution: the target's at one candidate, minus the drafts that were rejected there.
struct Residual {
  struct Shared {
    int drafts[LARGEST_TREE];      // candidates, or their tokens where there are no draft probabilities
    float inverses[LARGEST_TREE];  // 1 / total, before each draft was subtracted
  };
  Shared& shared;
  Distribution& row;
  const AcceptArgs& args;
  Totals totals;
  int rejected = 0;

  DEVICE const char* draft_row(int candidate) const { return args.draft_probs.at(blockIdx.x, candidate - 1); }
  DEVICE float draft_probability(int draft, int token) const {
    return args.draft_probs.data ? to_float(reinterpret_cast<const DRAFT_T*>(draft_row(draft))[token]) : token == draft;
  }
  DEVICE float subtract(float weight, int rejection, float draft) const {
    return weight > 0.f ? __saturatef(__fmul_rn(weight, shared.inverses[rejection]) - draft) : 0.f;
  }

  DEVICE float probability(int token) const {
    float weight = row.weight(row.logits.at(token));
    for (int rejection = 0; rejection < rejected; ++rejection)
      weight = subtract(weight, rejection, draft_probability(shared.drafts[rejection], token));
    return weight * inverse_of(totals.all);
  }

  DEVICE void operator()(int first, Run& values) const {
    row.to_weights(values);
#pragma unroll 1
    for (int rejection = 0; rejection < rejected; ++rejection) {
      const int draft = shared.drafts[rejection];
      if (args.draft_probs.data) {
        if (const int ahead = first + 64 * RUN; ahead < row.logits.vocabulary)
          prefetch_l1(draft_row(draft) + ahead * sizeof(DRAFT_T));
        const auto run = fetch_run<DRAFT_T>(draft_row(draft), first, row.logits.vocabulary, 0.f);
#pragma unroll
        for (int i = 0; i < RUN; ++i) values[i] = subtract(values[i], rejection, to_float(run.items[i]));
      } else {
#pragma unroll
        for (int i = 0; i < RUN; ++i) values[i] = subtract(values[i], rejection, first + i == draft);
      }
    }
  }

  // Subtracts a rejected draft from the distribution, unless that would leave nothing.
  DEVICE void subtract_draft(int draft) {
    if (args.draft_probs.data) row.logits.prefetch<DRAFT_T>(draft_row(draft), row.threshold);
    if (threadIdx.x == 0) shared.drafts[rejected] = draft, shared.inverses[rejected] = inverse_of(totals.all);
    __syncthreads();
    ++rejected;
    const Totals left = row.total(*this);
    if (left.all) totals = left;
    else --rejected;
  }
};

// The first child of `node` that is accepted, or 0.
DEVICE int try_children(const AcceptArgs& args, Residual& residual, int node, u64 offset, int& token) {
  const Distribution& row = residual.row;
  const int request = blockIdx.x, count = args.requests.rows_each;
  for (int child = node + 1; child < (args.parents.exists() ? count : min(node + 2, count)); ++child) {
    if (args.parents.exists() && args.parents.at(request, child) != node) continue;
    const i64 given = args.candidates.at(request, child);
    if (given == -1) continue;  // padding, whose draft probabilities may be anything
    token = u64(given) < u64(row.logits.vocabulary) ? int(given) : -1;
    if (row.greedy_token >= 0) {
      if (token == row.greedy_token) return child;
      continue;
    }
    const int draft = args.draft_probs.data ? child : token;
    if (token >= 0) {
      const float q = residual.draft_probability(draft, token), p = residual.probability(token);
      if (p > 0.f && args.requests.uniform(request, offset, child - 1, child - 1, ACCEPTANCE) * q < p) return child;
    }
    residual.subtract_draft(draft);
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

extern "C" __global__ void __launch_bounds__(THREADS, 1) accept(const __grid_constant__ AcceptArgs args) {
  __shared__ Distribution::Shared shared;
  __shared__ Residual::Shared rejections;
  __shared__ u64 offset;
  const Requests& requests = args.requests;
  Distribution row(shared, requests.vocabulary);
  const int request = blockIdx.x, count = requests.rows_each;
  pdl_wait();
  const int cap = clamp(args.verify_lens.at(request), 1, count) - 1;
  if (threadIdx.x == THREADS - 1) offset = requests.offset(request);

  for (int node = 0, depth = 0;; ++depth) {
    row.load_row(requests, request, node);
    Residual residual = {rejections, row, args, row.totals};
    const i64 out_index = i64(request) * count + depth;
    const auto emit = [&](int token, bool is_bonus) {
      if (is_bonus) args.bonus[request] = token;
      if (args.log_probabilities) args.log_probabilities[out_index] = row.log_probability(token);
    };

    int token;
    const int child = try_children(args, residual, node, offset, token);
    if (depth <= cap) {
      if (threadIdx.x == 0 && args.path) args.path[out_index] = node;
      if (!child && row.greedy_token < 0) {
        const double u = requests.uniform(request, offset, count - 1, 0, BONUS);
        row.draw(residual.totals, u, residual, [&](int drawn) { emit(drawn, true); });
      } else if (threadIdx.x == 0) {
        emit(child ? token : row.greedy_token, !child || depth == cap);
      }
    }
    if (!child) {
      if (threadIdx.x == 0) write_lengths(args, request, depth, min(depth, cap));
      return;
    }
    node = child;
  }
}
