// Radix select: the value at which a row's count (top-k) or probability mass (top-p), summed from the largest value
// down, reaches a target. Nothing is sorted.
//
// Each round spreads the remaining candidates over the bins of a histogram, and keeps the bin in which the target is
// reached. The search ends as soon as that bin's lower edge separates the values to keep from the rest. Counts and
// masses (see distribution.cuh) are integers, so the result does not depend on how the row is divided.
#pragma once
#include "sampling/logits.cuh"
#include "sampling/values.cuh"

DEVICE bool any_within(const Run& values, float low, float high) {
  bool any = false;
#pragma unroll
  for (float value : values) any |= value >= low & value <= high;
  return any;
}

struct Histogram {
  static constexpr int BITS = 8, BINS = 1 << BITS, REST = BINS;  // the extra bin is for values below the range
  u32 counts[BINS + 1], low_words[BINS + 1], high_words[BINS + 1];

  DEVICE void clear() {
    if (threadIdx.x <= BINS) counts[threadIdx.x] = low_words[threadIdx.x] = high_words[threadIdx.x] = 0;
  }
  DEVICE void count(u32 bin, bool wanted = true) { red_shared_increment(shared_address(counts) + 4 * bin, wanted); }
  DEVICE void add(int bin, u64 mass) {  // shared memory has no native 64-bit atomic add
    const u32 before = atomicAdd(&low_words[bin], u32(mass)), high = (mass >> 32) + (before + u32(mass) < before);
    if (high) atomicAdd(&high_words[bin], high);
  }
};
static_assert(THREADS > Histogram::BINS);

struct RadixSelect {
  struct Shared {
    Histogram histograms[2];  // one is cleared while other blocks may still read the other
    u64 above, within;        // the count or mass above the chosen bin, and within it
    u32 bin, count;
  };
  Shared& shared;
  int round = 0;

  // The cluster must sync once between this and the first search.
  DEVICE RadixSelect(Shared& shared) : shared(shared) { shared.histograms[0].clear(); }

  // Returns the smallest value to keep, if it lies from `low` to `high`, or -inf if the target is not reached there.
  // fill(histogram, low, high, bin_of, is_first) adds the values in a range, and target_of(total) gives the target.
  template <bool BY_MASS, class Fill, class Target>
  DEVICE float run(const Cluster& cluster, float low, float high, Fill fill, Target target_of) {
    int lower = key_of(low), upper = key_of(high);
    u64 target = 0;
#pragma unroll 1
    for (bool is_first = true;; is_first = false) {
      const int shift = max(32 - Histogram::BITS - __clz(u32(upper) - u32(lower)), 0);
      Histogram& histogram = shared.histograms[round++ % 2];
      fill(
          histogram, value_of(lower), value_of(upper),
          [&](float value) { return (u32(upper) - u32(key_of(value))) >> shift; }, is_first);
      cluster.sync();
      shared.histograms[round % 2].clear();
      if (threadIdx.x == 0) shared.bin = Histogram::REST;

      u32 count = 0;
      u64 mass = 0, total;
      if (threadIdx.x <= Histogram::BINS) {
#pragma unroll 8
        for (u32 block = 0; block < cluster.blocks; ++block) {
          const Histogram& theirs = cluster.map_shared(block, histogram);
          count += theirs.counts[threadIdx.x];
          if (BY_MASS) mass += u64(theirs.high_words[threadIdx.x]) << 32 | theirs.low_words[threadIdx.x];
        }
      }
      const u64 within = BY_MASS ? mass : count, inclusive = block_prefix_sum(within, total);
      if (is_first) target = target_of(total);
      if (inclusive - within < target && target <= inclusive)
        shared.bin = threadIdx.x, shared.count = count, shared.above = inclusive - within, shared.within = within;
      __syncthreads();

      if (shared.bin == Histogram::REST) return minus_infinity();
      upper -= shared.bin << shift;
      lower = max_of<i64>(lower, i64(upper) - (1 << shift) + 1);
      target -= shared.above;
      if (upper == lower || shared.count == 1 || target == shared.within) return value_of(lower);
    }
  }

  // Returns the k-th largest value, or a lower threshold that keeps the same values. `upper` is the row's maximum, and
  // values below `bound` are not counted.
  DEVICE float kth_largest(const Cluster& cluster, const Logits& row, int k, float bound, float upper) {
    const auto fill = [&](Histogram& histogram, float low, float high, auto bin_of, bool) {
      row.for_each([&](int, const Run& values) {
        if (!any_within(values, low, high)) return;
#pragma unroll
        for (float value : values)
          histogram.count(bin_of(value), value >= low && value <= high);
      });
    };
    // The result is usually within a factor of 16 of the maximum, so that range is tried first. Over a wider range
    // nearly all values would fall into a few bins.
    float low = value_of(max_of<i64>(key_of(bound), i64(key_of(upper)) - (1 << 25)));
#pragma unroll 1
    for (;; low = bound) {
      const float found = run<false>(cluster, low, upper, fill, [&](u64) { return k; });
      if (found > minus_infinity() || low == bound) return found;
    }
  }
};
