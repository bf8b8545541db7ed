// From a row of logits and a request's settings to its distribution, and draws from that.
//
// A token's weight is exp((logit - top) / temperature), or 0 under the floor that the filters set. Weights are
// summed in fixed point. Such sums do not depend on their order, so neither does a request's result depend on
// the size of its team, which follows the batch.
//
// NaN counts as -inf, and a row whose largest logit is not finite is taken greedily.
#pragma once
#include "sampling/threshold.cuh"

constexpr float LOWEST = -3.4028234664e38f, MASS_OF_ONE = 0x1p40f;  // which leaves room for 2^23 tokens

// Rounded up, so that only a weight of 0 can never be drawn.
DEVICE u64 mass_of(float weight) { return __float2ull_ru(weight * MASS_OF_ONE); }
DEVICE u64 mass_of(const Run& weights) {
  float sum = 0.f;
#pragma unroll
  for (float weight : weights) sum = __fadd_rn(sum, weight);
  return mass_of(sum);
}
DEVICE float inverse_of(u64 mass) { return MASS_OF_ONE / float(mass); }

struct Filters {
  float temperature, top_p, min_p;
  int top_k;
};

struct Distribution {
  struct Shared {
    Team::Mailboxes mailboxes;
    Search::Shared search;
  };
  Team team;
  Search search;
  Logits logits;
  float top, scale, floor;
  int best;  // the token of a greedy row, otherwise -1. Its weights are those of temperature 1, with no filter.

  DEVICE Distribution(Shared& shared, void* memory, int vocabulary)
      : team(shared.mailboxes), search(shared.search), logits(team, memory, vocabulary) {}

  DEVICE float exponent(float logit) const { return (logit - top) * scale; }
  DEVICE float weight(float logit) const { return logit >= floor ? fast_exp2(exponent(logit)) : 0.f; }
  DEVICE void weigh(Run& values) const {
#pragma unroll
    for (float& value : values) value = weight(value);
  }
  // `mass` is that of all weights. A row with +inf gives 0, and one that is all -inf gives -inf.
  DEVICE float log_probability(int token, u64 mass) const {
    return isfinite(top) ? exponent(logits.at(token)) * LN_2 + logf(inverse_of(mass)) : fminf(top, 0.f);
  }

  DEVICE void open(const char* row, const Filters& filters) {
    logits.load(row);
    const float peak = logits.peak();
    // So many values reach the least of the warps' peaks, or of the lanes', as there are warps or lanes.
    const int owners = ceil_div<u32>(logits.vocabulary, 32 * RUN * logits.turns) - 1;  // warps with a whole share
    const int reached = filters.top_k <= owners ? warp_max(key_of(peak)) : key_of(peak);
    const int2 keys = team.largest(key_of(peak), team.warp() < owners ? -reached : -INT32_TOP);
    top = value_of(keys.x), floor = LOWEST, best = -1;
    if (!(filters.temperature > 0.f) || !isfinite(top)) return choose_best();

    scale = fminf(fmaxf(LOG2_E / filters.temperature, 1e-37f), -LOWEST);
    if (filters.top_k > 0 && filters.top_k < logits.vocabulary) {
      const float bound = filters.top_k <= 32 * owners ? fmaxf(value_of(-keys.y), LOWEST) : LOWEST;
      floor = fmaxf(floor, search.kth_largest(team, logits, filters.top_k, bound, top));
    }
    if (filters.top_p < 1.f) keep_top_p(fmaxf(filters.top_p, 0.f));
    if (filters.min_p > 0.f) floor = fmaxf(floor, logit_of(fminf(filters.min_p, 1.f)));
  }

  // convert(first token, values) turns a run of logits into weights of at most 1.
  template <class Convert> DEVICE Totals total(Convert convert) {
    u64 mass = 0;
    logits.for_each([&](int first, Run& values) { convert(first, values), mass += mass_of(values); });
    return team.sum(mass);
  }
  DEVICE Totals total() {
    return total([&](int, Run& values) { weigh(values); });
  }

  // The first token whose running total exceeds u * total. One lane of the team calls found(token).
  template <class Convert, class Found>
  DEVICE void draw(const Totals& totals, double u, Convert convert, Found found) const {
    u64 left = least(__double2ull_rd(u * totals.all), totals.all - 1) - totals.before;
    if (left >= totals.own) return;
    int token = -1;
    logits.for_each([&](int first, Run& values) {
      convert(first, values);
      const u64 mass = mass_of(values), through = running_sum(mass), into = left - (through - mass);
      left -= __shfl_sync(ALL_LANES, through, 31);  // which wraps around once the token is passed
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
  // The least logit of at least this weight.
  DEVICE float logit_of(float weight) const { return __fadd_ru(top, log2f(weight) / scale); }

  DEVICE void choose_best() {
    int lowest = INT32_TOP;
    logits.for_each([&](int first, const Run& values) {
#pragma unroll
      for (int i = 0; i < RUN; ++i) lowest = values[i] == top ? min(lowest, first + i) : lowest;
    });
    best = top == minus_infinity() ? 0 : -team.largest(-lowest, 0).x;
    scale = LOG2_E;
  }

  // Tokens too light to make up 1 - p even all together stay out of the bins, and only count toward the total.
  DEVICE void keep_top_p(float p) {
    const auto fill = [&](Histogram& histogram, float low, float high, auto bin_of, bool is_first) {
      const bool has_rest = is_first && low > floor;
      u64 rest = 0;
      logits.for_each([&](int, Run& values) {
        if (!any_within(values, has_rest ? floor : low, high)) return;
#pragma unroll
        for (float& value : values) {
          const bool binned = value >= low && value <= high;
          if (binned) histogram.count(bin_of(value)), histogram.add(bin_of(value), mass_of(weight(value)));
          value = binned ? minus_infinity() : value;
        }
        if (has_rest) weigh(values), rest += mass_of(values);
      });
      if (has_rest) rest = lanes_sum<32>(rest);
      if (has_rest && lane_id() == 0) histogram.add(Histogram::REST, rest);
    };
    const float bound = fmaxf(floor, logit_of((1.f - p) / (2.f * logits.vocabulary)));
    floor = fmaxf(floor, search.run<true>(team, bound, top, fill,
                                          [&](u64 total) { return most(__double2ull_ru(double(p) * total), 1ull); }));
  }
};
