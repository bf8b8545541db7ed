// From a row of logits and a request's settings to its distribution, and draws from that. One block does all this.
//
// A token's weight is exp((logit - row_max) / temperature), or 0 if its logit is below the threshold that the filters
// set. A "mass" is a weight, or a sum of weights, in 64-bit fixed point, and such sums do not depend on their order.
//
// NaN counts as -inf, and a row whose largest logit is not finite is sampled greedily.
#pragma once
#include "sampling/logits.cuh"
#include "sampling/requests.cuh"
#include "sampling/threshold.cuh"

constexpr float FIXED_POINT_ONE = 0x1p40f;  // leaves room for 2^23 tokens

// Rounded up, so that every nonzero weight can be drawn.
DEVICE u64 mass_of(float weight) { return __float2ull_ru(weight * FIXED_POINT_ONE); }
DEVICE u64 mass_of(const Run& weights) {
  float sum = 0.f;
#pragma unroll
  for (float weight : weights) sum = __fadd_rn(sum, weight);
  return mass_of(sum);
}
DEVICE float inverse_of(u64 mass) { return FIXED_POINT_ONE / float(mass); }

struct Distribution {
  struct Shared {
    Block::Words words;
    Search::Shared search;
    int drawn_warp;  // in whose range a draw falls
    u64 drawn_mass, warp_mass;  // how far into that range, and of how much
  };
  Shared& shared;
  Block block;
  Logits logits;
  float row_max, scale, threshold;
  // The argmax of a greedy row, otherwise -1. A greedy row has the weights of temperature 1, unfiltered.
  int greedy_token;
  Totals totals;  // the mass of all weights

  DEVICE Distribution(Shared& shared, int vocabulary) : shared(shared), block{shared.words}, logits(vocabulary) {
    shared.search.histogram.clear();
  }

  DEVICE float exponent(float logit) const { return (logit - row_max) * scale; }
  DEVICE float weight(float logit) const { return logit >= threshold ? fast_exp2(exponent(logit)) : 0.f; }
  DEVICE void to_weights(Run& values) const {
#pragma unroll
    for (float& value : values) value = weight(value);
  }
  // A row with +inf gives 0, and one that is all -inf gives -inf.
  DEVICE float log_probability(int token) const {
    return isfinite(row_max) ? exponent(logits.at(token)) * LN_2 + logf(inverse_of(totals.all)) : fminf(row_max, 0.f);
  }

  DEVICE void load_row(const Requests& requests, int request, int position) {
    const Filters filters = requests.filters(request);
    scale = filters.scale(), threshold = LOWEST, greedy_token = -1;
    logits.load(requests.logits.at(request, position), requests.summaries_of(request, position), scale);
    const int key = key_of(logits.summary.largest);
    const int2 keys = block.max2(key, logits.summary.largest >= LOWEST ? -key : -MAX_INT32);
    row_max = value_of(keys.x);
    u64 mass = mass_of(logits.summary.sum * weight(logits.summary.largest));  // this lane's share

    if (filters.is_greedy() || !isfinite(row_max)) {
      argmax();
    } else {
      if (filters.top_k > 0 && filters.top_k < logits.vocabulary)
        keep_top_k(filters.top_k, value_of(-keys.y)), mass = kept_mass();
      if (filters.top_p < 1.f) mass = keep_top_p(fmaxf(filters.top_p, 0.f), block.sum(mass).all);
      if (filters.min_p > 0.f && logit_of(filters.min_p) > threshold)
        threshold = logit_of(filters.min_p), mass = kept_mass();
    }
    totals = block.sum(mass);
  }

  // The mass of other weights: convert(first token, values) makes them of a run of logits. They are at most 1, and 0
  // below the threshold.
  template <class Convert> DEVICE Totals total(Convert convert) {
    u64 mass = 0;
    logits.for_each_run(threshold, [&](int first, Run& values) { convert(first, values), mass += mass_of(values); });
    return block.sum(mass);
  }

  // Inverse-CDF sampling: the first token whose prefix sum exceeds u * total. `sums` say in which warp's range it
  // lies, and the whole block then reads that range. One thread calls found(token).
  template <class Convert, class Found> DEVICE void draw(const Totals& sums, double u, Convert convert, Found found) {
    const u64 into_warp = min_of(__double2ull_rd(u * sums.all), sums.all - 1) - sums.before;
    if (into_warp < sums.own && lane_id() == 0)
      shared.drawn_warp = threadIdx.x / 32, shared.drawn_mass = into_warp, shared.warp_mass = sums.own;
    __syncthreads();

    const int range = logits.groups_each * GROUP_TOKENS, each = ceil_div<u32>(range, THREADS * RUN) * RUN;
    const int begin = shared.drawn_warp * range + threadIdx.x * each;
    const int end = min(begin + each, (shared.drawn_warp + 1) * range);
    const auto weights_at = [&](int first, Run& values) { logits.fetch(values, first), convert(first, values); };
    Run weights;
    u64 mass = 0;
#pragma unroll 1
    for (int first = begin; first < end; first += RUN) weights_at(first, weights), mass += mass_of(weights);
    // This sum was rounded otherwise than the warp's own, so the draw keeps its fraction of the range.
    const Totals of_range = block.sum(mass);
    const u64 drawn = __double2ull_rd(shared.drawn_mass * (double(of_range.all) / shared.warp_mass));
    u64 into = min_of(drawn, of_range.all - 1) - of_range.before;
    if (into >= of_range.own) return;
    into -= warp_prefix_sum(mass) - mass;
    if (into >= mass) return;

    int first = begin, token;
#pragma unroll 1
    for (; each > RUN && (weights_at(first, weights), into >= mass_of(weights)); first += RUN) into -= mass_of(weights);
    float sum = 0.f;
#pragma unroll
    for (int i = 0; i < RUN; ++i) {
      if (i == 0 || mass_of(sum) <= into) token = first + i;
      sum = __fadd_rn(sum, weights[i]);
    }
    found(token);
  }

 private:
  // The smallest logit that has at least this weight, or the row's maximum.
  DEVICE float logit_of(float weight) const { return __fadd_ru(row_max, log2f(fminf(weight, 1.f)) / scale); }

  DEVICE void argmax() {
    int lowest = MAX_INT32;
    logits.for_each_run(fmaxf(row_max, LOWEST), [&](int first, const Run& values) {
#pragma unroll
      for (int i = 0; i < RUN; ++i) lowest = values[i] == row_max ? min(lowest, first + i) : lowest;
    });
    greedy_token = row_max == minus_infinity() ? 0 : -block.max2(-lowest, 0).x;
  }

  DEVICE u64 kept_mass() {
    u64 mass = 0;
    logits.list(threshold);
    logits.for_each_listed([&](float value) { mass += mass_of(weight(value)); });
    return mass;
  }

  // The three kinds of values that a Search takes.
  struct Maxima {
    float own;
    template <class Visit> DEVICE void for_each(Visit visit) const { visit(own); }
    DEVICE void add(Histogram& histogram, int bin, float) const { histogram.count(bin); }
    template <class Sort> DEVICE void sort_out(Sort place) const { place(own); }
  };
  struct Counted {
    const Logits& logits;
    template <class Visit> DEVICE void for_each(Visit visit) const { logits.for_each_listed(visit); }
    DEVICE void add(Histogram& histogram, int bin, float) const { histogram.count(bin); }
    template <class Sort> DEVICE void sort_out(Sort place) const { for_each(place); }
  };
  struct Weighed {  // these may be thousands, so only those in question stay in the list
    Distribution& row;
    u64 kept = 0;
    DEVICE u64 mass(float value) const { return mass_of(fast_exp2(row.exponent(value))); }
    template <class Visit> DEVICE void for_each(Visit visit) const { row.logits.for_each_listed(visit); }
    DEVICE void add(Histogram& histogram, int bin, float value) const { histogram.add(bin, mass(value)); }
    template <class Sort> DEVICE void sort_out(Sort place) {
      row.logits.filter_listed([&](float value) {
        const Place found = place(value);
        kept += found.newly_kept ? mass(value) : 0;
        return found.in_question;
      });
    }
  };

  // Sets the threshold where the target is reached. It first looks only at the values from `likely` up, which are few.
  // If they fall short it goes down to `surely`, which is the threshold if those fall short too. Returns the largest
  // value that was still in question.
  template <class Values> DEVICE float keep(Values& values, u64 target, float likely, float surely) {
#pragma unroll 1
    for (float bound = likely;; bound = surely) {
      logits.list(bound);
      Search search = {bound, row_max, target};
      const bool reached = search.finish(shared.search, block, values);
      threshold = search.low;
      if (reached || bound <= surely) return search.high;
    }
  }

  // The k-th largest of the groups' maxima is a bound. With fewer than k groups, the least of them often is.
  DEVICE void keep_top_k(int k, float least_maximum) {
    Maxima maxima = {logits.summary.largest};
    Search among_maxima = {least_maximum, row_max, u64(k)};
    among_maxima.narrow(shared.search, block, maxima);
    Counted values = {logits};
    keep(values, k, among_maxima.low, LOWEST);
  }

  // Returns this lane's share of the mass that is kept. If every token had half the weight `even`, they would together
  // not make up 1 - p. Most lie far lower, so four times `even` is usually a bound too.
  DEVICE u64 keep_top_p(float p, u64 mass) {
    const float even = (1.f - p) / (inverse_of(mass) * logits.vocabulary);
    Weighed values = {*this};
    const float last = keep(values, max_of(__double2ull_ru(double(p) * mass), 1ull),
                            fmaxf(threshold, logit_of(4.f * even)), fmaxf(threshold, logit_of(.5f * even)));
    values.for_each([&](float value) { values.kept += value <= last ? mass_of(weight(value)) : 0; });
    return values.kept;
  }
};
