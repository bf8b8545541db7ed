// From a row of logits and a request's settings to its distribution, and draws from that.
//
// A token's weight is exp((logit - row_max) / temperature), or 0 if its logit is below the threshold that the filters
// set. A "mass" is a weight, or a sum of weights, in 64-bit fixed point. Such sums do not depend on their order, so a
// request's result does not depend on the cluster size, which varies with the batch.
//
// NaN counts as -inf, and a row whose largest logit is not finite is sampled greedily.
#pragma once
#include "sampling/threshold.cuh"

constexpr float LOWEST = -3.4028234664e38f, FIXED_POINT_ONE = 0x1p40f;  // 2^40 leaves room for 2^23 tokens

// Rounded up, so that every nonzero weight can be drawn.
DEVICE u64 mass_of(float weight) { return __float2ull_ru(weight * FIXED_POINT_ONE); }
DEVICE u64 mass_of(const Run& weights) {
  float sum = 0.f;
#pragma unroll
  for (float weight : weights) sum = __fadd_rn(sum, weight);
  return mass_of(sum);
}
DEVICE float inverse_of(u64 mass) { return FIXED_POINT_ONE / float(mass); }

struct Filters {
  float temperature, top_p, min_p;
  int top_k;
};

struct Distribution {
  struct Shared {
    Cluster::ExchangeBuffers exchange_buffers;
    RadixSelect::Shared select;
  };
  Cluster cluster;
  RadixSelect select;
  Logits logits;
  float row_max, scale, threshold;
  // The argmax of a greedy row, otherwise -1. A greedy row has the weights of temperature 1, unfiltered..
  int greedy_token;

  DEVICE Distribution(Shared& shared, void* memory, int vocabulary)
      : cluster(shared.exchange_buffers), select(shared.select), logits(cluster, memory, vocabulary) {}

  DEVICE float exponent(float logit) const { return (logit - row_max) * scale; }
  DEVICE float weight(float logit) const { return logit >= threshold ? fast_exp2(exponent(logit)) : 0.f; }
  DEVICE void to_weights(Run& values) const {
#pragma unroll
    for (float& value : values) value = weight(value);
  }
  // `mass` is that of all weights. A row with +inf gives 0, and one that is all -inf gives -inf.
  DEVICE float log_probability(int token, u64 mass) const {
    return isfinite(row_max) ? exponent(logits.at(token)) * LN_2 + logf(inverse_of(mass)) : fminf(row_max, 0.f);
  }

  DEVICE void load_row(const char* row, const Filters& filters) {
    logits.load(row);
    const float lane_max = logits.lane_max();
    // A lower bound for top-k: each warp has a value of at least the smallest of the warps' maxima. So if there are k
    // warps, the k-th largest is no less than that. For a larger k, the same holds with lanes.
    const int full_warps = ceil_div<u32>(logits.vocabulary, 32 * RUN * logits.iters) - 1;  // warps with a whole share
    const int reached = filters.top_k <= full_warps ? warp_max(key_of(lane_max)) : key_of(lane_max);
    const int2 keys = cluster.max2(key_of(lane_max), cluster.warp() < full_warps ? -reached : -MAX_INT32);
    row_max = value_of(keys.x), threshold = LOWEST, greedy_token = -1;
    if (!(filters.temperature > 0.f) || !isfinite(row_max)) return argmax();

    scale = fminf(fmaxf(LOG2_E / filters.temperature, 1e-37f), -LOWEST);
    if (filters.top_k > 0 && filters.top_k < logits.vocabulary) {
      const float bound = filters.top_k <= 32 * full_warps ? fmaxf(value_of(-keys.y), LOWEST) : LOWEST;
      threshold = fmaxf(threshold, select.kth_largest(cluster, logits, filters.top_k, bound, row_max));
    }
    if (filters.top_p < 1.f) keep_top_p(fmaxf(filters.top_p, 0.f));
    if (filters.min_p > 0.f) threshold = fmaxf(threshold, logit_of(fminf(filters.min_p, 1.f)));
  }

  // convert(first token, values) turns a run of logits into weights of at most 1.
  template <class Convert> DEVICE Totals total(Convert convert) {
    u64 mass = 0;
    logits.for_each([&](int first, Run& values) { convert(first, values), mass += mass_of(values); });
    return cluster.sum(mass);
  }
  DEVICE Totals total() {
    return total([&](int, Run& values) { to_weights(values); });
  }

  // Inverse-CDF sampling: the first token whose prefix sum exceeds u * total. One lane of the cluster calls
  // found(token).
  template <class Convert, class Found>
  DEVICE void draw(const Totals& totals, double u, Convert convert, Found found) const {
    u64 left = min_of(__double2ull_rd(u * totals.all), totals.all - 1) - totals.before;
    if (left >= totals.own) return;
    int token = -1;
    logits.for_each([&](int first, Run& values) {
      convert(first, values);
      const u64 mass = mass_of(values), inclusive = warp_prefix_sum(mass), into = left - (inclusive - mass);
      left -= __shfl_sync(FULL_MASK, inclusive, 31);  // which wraps around once the token is passed
      if (into >= mass) return;
      float sum = 0.f;
#pragma unroll
      for (int i = 0; i < RUN; ++i) {
        if (mass_of(sum) <= into) token = first + i;
        sum = __fadd_rn(sum, values[i]);
      }
    });
    if (token >= 0) found(token);
  }

 private:
  // The smallest logit that has at least this weight.
  DEVICE float logit_of(float weight) const { return __fadd_ru(row_max, log2f(weight) / scale); }

  DEVICE void argmax() {
    int lowest = MAX_INT32;
    logits.for_each([&](int first, const Run& values) {
#pragma unroll
      for (int i = 0; i < RUN; ++i) lowest = values[i] == row_max ? min(lowest, first + i) : lowest;
    });
    greedy_token = row_max == minus_infinity() ? 0 : -cluster.max2(-lowest, 0).x;
    scale = LOG2_E;
  }

  // Tokens so unlikely that even all together they cannot make up 1 - p are not binned, and only count toward the
  // total.
  DEVICE void keep_top_p(float p) {
    const auto fill = [&](Histogram& histogram, float low, float high, auto bin_of, bool is_first) {
      const bool has_rest = is_first && low > threshold;
      u64 rest = 0;
      logits.for_each([&](int, Run& values) {
        if (!any_within(values, has_rest ? threshold : low, high)) return;
#pragma unroll
        for (float& value : values) {
          const bool binned = value >= low && value <= high;
          if (binned) histogram.count(bin_of(value)), histogram.add(bin_of(value), mass_of(weight(value)));
          value = binned ? minus_infinity() : value;
        }
        if (has_rest) to_weights(values), rest += mass_of(values);
      });
      if (has_rest) rest = warp_reduce_sum<32>(rest);
      if (has_rest && lane_id() == 0) histogram.add(Histogram::REST, rest);
    };
    const float bound = fmaxf(threshold, logit_of((1.f - p) / (2.f * logits.vocabulary)));
    threshold = fmaxf(threshold, select.run<true>(cluster, bound, row_max, fill,
                                          [&](u64 total) { return max_of(__double2ull_ru(double(p) * total), 1ull); }));
  }
};
