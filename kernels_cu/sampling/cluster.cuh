// The blocks that work on one row together: a thread block cluster of up to MOST_BLOCKS, or a single block.
//
// Parameters: THREADS, MOST_BLOCKS (1 where there are no clusters).
#pragma once
#include "common/common.cuh"

constexpr int WARPS = THREADS / 32;

// Sums over the cluster's warps, in rank order: of the warps before this one, of this one, and of all.
struct Totals {
  u64 before, own, all;
};

struct Cluster {
  using ExchangeBuffers = u64[2][MOST_BLOCKS * WARPS];
  ExchangeBuffers& buffers;  // in shared memory; two sets, so a warp may write one while others still read the other
  u32 blocks = 1, rank = 0, index = blockIdx.x;
  int round = -1;

  DEVICE Cluster(ExchangeBuffers& buffers) : buffers(buffers) {
    if constexpr (MOST_BLOCKS > 1) {
      read_cluster_registers(blocks, rank, index);
      cluster_arrive_relaxed();  // no block may be written to before it has started
    }
  }

  DEVICE int warps() const { return blocks * WARPS; }
  DEVICE int warp() const { return rank * WARPS + threadIdx.x / 32; }
  DEVICE bool is_leader() const { return rank == 0 && threadIdx.x == 0; }

  DEVICE void sync() const {
    __syncwarp();
    if constexpr (MOST_BLOCKS > 1) cluster_sync();
    else __syncthreads();
  }

  // The same shared-memory object in block `other` of the cluster. That block must not exit before a later sync().
  template <class Item> DEVICE Item& map_shared(u32 other, Item& item) const {
    Item* remote = &item;
    if constexpr (MOST_BLOCKS > 1) remote = mapa(&item, other);
    return *remote;
  }

  // Every warp gives one word, the same in all its lanes. In every warp, the lanes then divide all the words among
  // them, and call visit(word, the warp that gave it).
  template <class Visit> DEVICE void exchange(u64 word, Visit visit) {
    if constexpr (MOST_BLOCKS > 1)
      if (round < 0) cluster_wait();
    u64* words = buffers[++round % 2];
    if (lane_id() < blocks) map_shared(lane_id(), words[warp()]) = word;
    sync();
    for (int from = lane_id(); from < warps(); from += 32) visit(words[from], from);
    __syncwarp();
  }

  DEVICE Totals sum(u64 of_lane) {
    Totals totals = {0, warp_reduce_sum<32>(of_lane), 0};
    exchange(totals.own, [&](u64 word, int from) { totals.all += word, totals.before += from < warp() ? word : 0; });
    return {warp_reduce_sum<32>(totals.before), totals.own, warp_reduce_sum<32>(totals.all)};
  }

  // Two maxima at once.
  DEVICE int2 max2(int a, int b) {
    exchange(u64(u32(warp_max(a))) << 32 | u32(warp_max(b)),
             [&](u64 word, int) { a = max(a, int(word >> 32)), b = max(b, int(word)); });
    return {warp_max(a), warp_max(b)};
  }
};
