// A row of logits is read in groups of tokens, each by one warp. A group's summary says whether to read it again.
//
// Parameters: T (the logits' type); GROUP_TOKENS.
#pragma once
#include "sampling/values.cuh"

constexpr float LOWEST = -3.4028234664e38f;
constexpr int RUN = 16 / sizeof(T), GROUP_RUNS = GROUP_TOKENS / (32 * RUN);
using Run = float[RUN];  // adjacent tokens, which a lane loads at once

struct alignas(8) Summary {
  float largest = minus_infinity();  // ignores NaN
  float sum = 0.f;                   // of the weights, where the largest logit has weight 1

  // 0 for -inf and NaN.
  DEVICE float weight(float logit, float scale) const {
    return __saturatef(fast_exp2((logit - fmaxf(largest, LOWEST)) * scale));
  }

  DEVICE Summary merged(const Summary& other, float scale) const {
    Summary both = {fmaxf(largest, other.largest)};
    both.sum = fmaf(sum, both.weight(largest, scale), __fmul_rn(other.sum, both.weight(other.largest, scale)));
    return both;
  }
};

// A lane's part of a group. Values past the row's end are NaN.
struct Group {
  int first;
  Runs<T, RUN, GROUP_RUNS, 32 * RUN> runs;

  DEVICE Group(const char* row, int index, int vocabulary)
      : first(index * GROUP_TOKENS + lane_id() * RUN), runs(row, first, vocabulary, not_a_number()) {}

  // Calls visit(first token, values).
  template <class Visit> DEVICE void for_each_run(Visit visit) const {
#pragma unroll
    for (int run = 0; run < GROUP_RUNS; ++run) {
      Run values;
#pragma unroll
      for (int i = 0; i < RUN; ++i) values[i] = runs.at(run, i);
      visit(first + run * 32 * RUN, values);
    }
  }

  template <class Visit> DEVICE void for_each_value(Visit visit) const {
#pragma unroll
    for (int i = 0; i < GROUP_RUNS * RUN; ++i) visit(runs.at(i / RUN, i % RUN));
  }

  // Its order of additions is fixed, so it does not matter which kernel computes it.
  DEVICE Summary summary(float scale) const {
    Summary made;
    for_each_value([&](float value) { made.largest = fmaxf(made.largest, value); });
    made.largest = value_of(warp_max(key_of(made.largest)));
    for_each_value([&](float value) { made.sum = __fadd_rn(made.sum, made.weight(value, scale)); });
    made.sum = warp_reduce_sum<32>(made.sum);
    return made;
  }
};
