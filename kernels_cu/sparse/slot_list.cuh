// The lists of slots of a sparse decode, and how much of each has to be walked: up to the last slot that counts.
#pragma once
#include "common/common.cuh"

// Each query's slots in one cache.
struct SlotList {
  Table slots;
  Integers lens;    // optional
  i64 capacity;     // of the cache
  int tokens_each;  // that share an entry of `lens`

  // A whole warp calls each of these.
  DEVICE void prefetch(int token) const {
    for (int first = 16 * lane_id(); first < slots.width; first += 16 * 32) prefetch_l2(slots.address(token, first));
  }
  DEVICE int length_of(int token) const {
    const int end = lens.data ? clamp(lens.at(token / tokens_each), 0, slots.width) : slots.width;
    return slots.entries.item_bytes == 8 ? trimmed<i64>(token, end) : trimmed<int>(token, end);
  }

 private:
  template <class Slot> DEVICE int trimmed(int token, int end) const {
    constexpr int EACH = 64 / sizeof(Slot);
    int length = end ? search<1, Slot>(token, end) : 0;  // most lists are full
    for (end -= 32; !length && end > 0; end -= 32 * EACH) length = search<EACH, Slot>(token, end);
    return length;
  }

  // Looks at the 32 * EACH slots before `end`. Returns one past the last that lies in the cache, or 0 if none does.
  template <int EACH, class Slot> DEVICE int search(int token, int end) const {
    const auto column = [&](int i) { return max(end - 32 * (EACH - i) + lane_id(), 0); };
    Slot own[EACH];
#pragma unroll
    for (int i = 0; i < EACH; ++i) own[i] = *reinterpret_cast<const Slot*>(slots.address(token, column(i)));
    int last = -1;
#pragma unroll
    for (int i = 0; i < EACH; ++i)
      if (u64(i64(own[i])) < u64(capacity)) last = i;
    return warp_max(last < 0 ? 0 : column(last) + 1);
  }
};

// A query's keys are its slots in the first cache and then, from the next multiple of 64, those in the second.
struct alignas(8) SelectionLengths {
  int all, first;
  static DEVICE SelectionLengths of(int first, int second) {
    return {second ? (first + 63 & ~63) + second : first, first};
  }
};
