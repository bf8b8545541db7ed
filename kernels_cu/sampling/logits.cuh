// One row of logits, spread over a cluster: read from device memory once, and then passed over in shared memory.
//
// Each warp owns a contiguous range of the vocabulary. In each iteration a lane takes one "run": 16 bytes of adjacent
// logits. A lane reads back only what it copied itself, so that needs no barrier.
//
// Parameters: those of cluster.cuh; T (the logits' type); HELD_TURNS (how many iterations are kept in shared memory;
// later ones are read again through L2).
#pragma once
#include "common/numbers.cuh"
#include "sampling/cluster.cuh"

constexpr int RUN = 16 / sizeof(T);  // tokens per lane and iteration
using Run = float[RUN];

// Loads RUN values from token `first` of a row that need only be aligned to its elements, with `padding` past its end.
template <class Item> DEVICE Vector<Item, RUN, 16> fetch_run(const char* row, int first, int count, float padding) {
  using Items = Vector<Item, RUN, 16>;
  Items run;
  const Item* from = reinterpret_cast<const Item*>(row) + first;
  if (first + RUN <= count && u64(row) % Items::WORD_BYTES == 0) {
#pragma unroll
    for (int i = 0; i < Items::WORDS; ++i) run.words[i] = reinterpret_cast<const typename Items::word*>(from)[i];
  } else {
#pragma unroll
    for (int i = 0; i < RUN; ++i) run.items[i] = first + i < count ? from[i] : from_float<Item>(padding);
  }
  return run;
}

DEVICE float largest_of(const Run& values) {  // ignores NaN
  float maximum = minus_infinity();
#pragma unroll
  for (float value : values) maximum = fmaxf(maximum, value);
  return maximum;
}

struct Logits {
  using Raw = Vector<T, RUN, 16>;
  Raw* cached;  // this lane's first run in shared memory; its next is 32 further on
  const char* data;
  int vocabulary, iters, start;

  DEVICE Logits(const Cluster& cluster, void* memory, int vocabulary) : vocabulary(vocabulary) {
    cached = static_cast<Raw*>(memory) + threadIdx.x / 32 * 32 * HELD_TURNS + lane_id();
    iters = ceil_div<u32>(vocabulary, 32 * RUN * cluster.warps());
    start = (cluster.warp() * iters * 32 + lane_id()) * RUN;
  }

  DEVICE int first_of(int iter) const { return start + iter * 32 * RUN; }
  DEVICE float at(int token) const { return to_float(reinterpret_cast<const T*>(data)[token]); }
  DEVICE Raw fetch(int iter) const { return fetch_run<T>(data, first_of(iter), vocabulary, not_a_number()); }

  DEVICE void load(const char* row) {
    data = row;
#pragma unroll 2
    for (int iter = 0; iter < min(iters, HELD_TURNS); ++iter) {
      if (first_of(iter) + RUN <= vocabulary && u64(row) % 16 == 0)
        cp_async_16(shared_address(cached + 32 * iter), row + first_of(iter) * sizeof(T), true);
      else cached[32 * iter] = fetch(iter);
    }
    cp_async_wait_all();
  }

  // Starts to bring this lane's part of another row into L2.
  template <class Item> DEVICE void prefetch(const char* row) const {
    for (int iter = 0; iter < iters && first_of(iter) < vocabulary; ++iter)
      prefetch_l2(row + first_of(iter) * sizeof(Item));
  }

  // All lanes of a warp call visit(first token, values) together, in vocabulary order. Values past the end are NaN.
  template <class Visit> DEVICE void for_each(Visit visit) const {
    const auto take = [&](int iter, Raw raw) {
      Run values;
#pragma unroll
      for (int i = 0; i < RUN; ++i) values[i] = to_float(raw.items[i]);
      visit(first_of(iter), values);
    };
#pragma unroll 2
    for (int iter = 0; iter < min(iters, HELD_TURNS); ++iter) take(iter, cached[32 * iter]);

    constexpr int UNROLL = MOST_BLOCKS > 1 ? 1 : 4;  // without clusters, most of a large vocabulary comes from L2
#pragma unroll 1
    for (int iter = HELD_TURNS; iter < iters; iter += UNROLL) {
      Raw raw[UNROLL];
#pragma unroll
      for (int i = 0; i < UNROLL; ++i) raw[i] = fetch(iter + i);
#pragma unroll
      for (int i = 0; i < UNROLL; ++i)
        if (iter + i < iters) take(iter + i, raw[i]);
    }
  }

  // The largest of this lane's logits.
  DEVICE float lane_max() const {
    float maximum = minus_infinity();
    for_each([&](int, const Run& values) { maximum = fmaxf(maximum, largest_of(values)); });
    return maximum;
  }
};
