// Where, from the largest value down, a row's count or mass reaches a target: a radix search, with no sort.
//
// Each round spreads the values that are still in doubt over the bins of a histogram, and keeps the bin in
// which the target is reached. The search ends as soon as the edge of that bin divides the values rightly.
// Counts and masses are integers, so the result does not depend on how the row is divided.
#pragma once
#include "sampling/logits.cuh"

// Integers in the order of the floats, with one zero.
DEVICE int key_of(float value) {
  const int bits = __float_as_int(value), size = bits & INT32_TOP;
  return bits < 0 ? -size : size;
}
DEVICE float value_of(int key) { return key < 0 ? -__int_as_float(-key) : __int_as_float(key); }

DEVICE bool any_within(const Run& values, float low, float high) {
  bool any = false;
#pragma unroll
  for (float value : values) any |= value >= low & value <= high;
  return any;
}

struct Histogram {
  static constexpr int BITS = 8, BINS = 1 << BITS, REST = BINS;  // the last bin is for what lies under the range
  u32 counts[BINS + 1], low_words[BINS + 1], high_words[BINS + 1];

  DEVICE void clear() {
    if (threadIdx.x <= BINS) counts[threadIdx.x] = low_words[threadIdx.x] = high_words[threadIdx.x] = 0;
  }
  DEVICE void count(u32 bin, bool wanted = true) { increment_shared(shared_address(counts) + 4 * bin, wanted); }
  DEVICE void add(int bin, u64 mass) {  // shared memory has no native sum of 64 bits
    const u32 before = atomicAdd(&low_words[bin], u32(mass)), high = (mass >> 32) + (before + u32(mass) < before);
    if (high) atomicAdd(&high_words[bin], high);
  }
};
static_assert(THREADS > Histogram::BINS);

struct Search {
  struct Shared {
    Histogram histograms[2];  // one is cleared while other blocks may still read the other
    u64 above, within;        // of the bin that was chosen
    u32 bin, count;
  };
  Shared& shared;
  int round = 0;

  // The team must sync once between this and the first search.
  DEVICE Search(Shared& shared) : shared(shared) { shared.histograms[0].clear(); }

  // The least value to keep, given that it lies from `low` to `high`; or -inf if the target is not reached there.
  // fill(histogram, low, high, bin_of, is_first) adds the values in a range, and target_of(total) is the target.
  template <bool BY_MASS, class Fill, class Target>
  DEVICE float run(const Team& team, float low, float high, Fill fill, Target target_of) {
    int bottom = key_of(low), top = key_of(high);
    u64 target = 0;
#pragma unroll 1
    for (bool is_first = true;; is_first = false) {
      const int shift = max(32 - Histogram::BITS - __clz(u32(top) - u32(bottom)), 0);
      Histogram& histogram = shared.histograms[round++ % 2];
      fill(
          histogram, value_of(bottom), value_of(top),
          [&](float value) { return (u32(top) - u32(key_of(value))) >> shift; }, is_first);
      team.sync();
      shared.histograms[round % 2].clear();
      if (threadIdx.x == 0) shared.bin = Histogram::REST;

      u32 count = 0;
      u64 mass = 0, total;
      if (threadIdx.x <= Histogram::BINS) {
#pragma unroll 8
        for (u32 block = 0; block < team.blocks; ++block) {
          const Histogram& theirs = team.in_block(block, histogram);
          count += theirs.counts[threadIdx.x];
          if (BY_MASS) mass += u64(theirs.high_words[threadIdx.x]) << 32 | theirs.low_words[threadIdx.x];
        }
      }
      const u64 within = BY_MASS ? mass : count, through = block_running_sum(within, total);
      if (is_first) target = target_of(total);
      if (through - within < target && target <= through)
        shared.bin = threadIdx.x, shared.count = count, shared.above = through - within, shared.within = within;
      __syncthreads();

      if (shared.bin == Histogram::REST) return minus_infinity();
      top -= shared.bin << shift;
      bottom = most<i64>(bottom, i64(top) - (1 << shift) + 1);
      target -= shared.above;
      if (top == bottom || shared.count == 1 || target == shared.within) return value_of(bottom);
    }
  }

  // Or a lower value that no other lies between. Values under `bound` are not counted.
  DEVICE float kth_largest(const Team& team, const Logits& row, int k, float bound, float top) {
    const auto fill = [&](Histogram& histogram, float low, float high, auto bin_of, bool) {
      row.for_each([&](int, const Run& values) {
        if (!any_within(values, low, high)) return;
#pragma unroll
        for (float value : values)
          histogram.count(bin_of(value), value >= low && value <= high);
      });
    };
    // It mostly lies within four octaves of the top. Over a wider range nearly all values would meet in a few bins.
    float low = value_of(most<i64>(key_of(bound), i64(key_of(top)) - (1 << 25)));
#pragma unroll 1
    for (;; low = bound) {
      const float found = run<false>(team, low, top, fill, [&](u64) { return k; });
      if (found > minus_infinity() || low == bound) return found;
    }
  }
};
