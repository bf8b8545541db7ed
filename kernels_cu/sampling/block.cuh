// Sums and maxima over the block that works on one row, with one barrier each.
//
// Parameters: THREADS.
#pragma once
#include "common/common.cuh"

constexpr int WARPS = THREADS / 32;
static_assert(WARPS == 32, "each lane reads one warp's word");

// Sums over the block's warps, in their order: of the warps before this one, of this one, and of all.
struct Totals {
  u64 before, own, all;
};

DEVICE u64 warp_sum(u64 value) {
  const auto part = [&](int shift) {
    return u64(__reduce_add_sync(FULL_MASK, u32(value >> shift) % (1 << 22))) << shift;
  };
  return part(0) + part(22) + part(44);
}

struct Block {
  using Words = u64[2][WARPS];
  Words& words;  // in shared memory; two sets, so a warp may write one while others still read the other
  int round = 0;

  // Every warp gives one word, the same in all its lanes. Lane i of every warp gets that of warp i.
  DEVICE u64 exchange(u64 word) {
    round ^= 1;
    if (lane_id() == 0) words[round][threadIdx.x / 32] = word;
    __syncthreads();
    return words[round][lane_id()];
  }

  DEVICE Totals sum(u64 of_lane) {
    const u64 own = warp_sum(of_lane), theirs = exchange(own);
    return {warp_sum(lane_id() < threadIdx.x / 32 ? theirs : 0), own, warp_sum(theirs)};
  }

  // Two maxima at once.
  DEVICE int2 max2(int a, int b) {
    const u64 theirs = exchange(u64(u32(warp_max(a))) << 32 | u32(warp_max(b)));
    return {warp_max(int(theirs >> 32)), warp_max(int(theirs))};
  }
};
