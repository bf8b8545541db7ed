// The value at which a row's count (top-k) or probability mass (top-p), summed from the largest value down, reaches a
// target. Nothing is sorted.
//
// Each round spreads the remaining values over a histogram of equally wide bins, and keeps those of the bin in which
// the target is reached. The search ends when they are all equal, usually after one or two rounds. Counts and masses
// (see distribution.cuh) are integers, so the result does not depend on the order in which they are added.
#pragma once
#include "sampling/block.cuh"
#include "sampling/values.cuh"

// A bin for each thread. Shared memory has no native 64-bit atomic add, so a sum lies in two words.
struct Histogram {
  u32 low_words[THREADS], high_words[THREADS];

  DEVICE void clear() { low_words[threadIdx.x] = high_words[threadIdx.x] = 0; }
  DEVICE u64 own_bin() const { return u64(high_words[threadIdx.x]) << 32 | low_words[threadIdx.x]; }
  DEVICE void count(int bin) { atomicAdd(&low_words[bin], 1); }
  DEVICE void add(int bin, u64 mass) {
    const u32 before = atomicAdd(&low_words[bin], u32(mass)), high = (mass >> 32) + (before + u32(mass) < before);
    if (high) atomicAdd(&high_words[bin], high);
  }
};

// What a round has found out about a value.
struct Place {
  bool newly_kept, in_question;
};

// The values that are still in question, and how much of them must be kept.
struct Search {
  struct Shared {
    Histogram histogram;  // clear between rounds
    u64 above;            // the count or mass above the chosen bin
    int bin;
  };
  float low, high;
  u64 target;

  // One round, after which `low` and `high` are values of the row. Returns false, and changes nothing, if the target is
  // not reached. `values` has the methods
  //   for_each(visit)              calls visit(value)
  //   add(histogram, bin, value)   puts a value into its bin
  //   sort_out(place)              calls place(value), which returns a Place
  template <class Values> DEVICE bool narrow(Shared& shared, Block& block, Values& values) {
    // `high` and `low` fall into the first and the last bin even if their difference, or its inverse, is infinite.
    const float inverse = 1.f / fminf(high - low, 1e37f);
    const auto bin_of = [&](float value) {
      return __float_as_int(fmaf(__saturatef((high - value) * inverse), THREADS - 1, 0x1p23f)) & THREADS - 1;
    };
    values.for_each([&](float value) {
      if (value >= low && value <= high) values.add(shared.histogram, bin_of(value), value);
    });
    __syncthreads();
    const u64 within = shared.histogram.own_bin();
    shared.histogram.clear();
    const Totals totals = block.sum(within);
    if (totals.all < target) return false;
    if (target - 1 - totals.before < totals.own) {
      const u64 above = totals.before + warp_prefix_sum(within) - within;
      if (target - 1 - above < within) shared.bin = threadIdx.x, shared.above = above;
    }
    __syncthreads();

    const int bin = shared.bin;
    target -= shared.above;
    float least = high, most = low;
    values.sort_out([&](float value) {
      const int own = value >= low && value <= high ? bin_of(value) : THREADS;
      if (own == bin) least = fminf(least, value), most = fmaxf(most, value);
      return Place{own < bin, own == bin};
    });
    const int2 keys = block.max2(-key_of(least), key_of(most));
    low = value_of(-keys.x), high = value_of(keys.y);
    return true;
  }

  // Rounds until `low` is the smallest value to keep.
  template <class Values> DEVICE bool finish(Shared& shared, Block& block, Values& values) {
#pragma unroll 1
    while (narrow(shared, block, values))
      if (low == high) return true;
    return false;
  }
};
