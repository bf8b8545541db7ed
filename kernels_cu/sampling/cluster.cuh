// The blocks that work on one row together: a cluster of any size up to MOST_BLOCKS, or a lone block.
//
// Parameters: THREADS, MOST_BLOCKS (1 where there are no clusters).
#pragma once
#include "common/common.cuh"

constexpr int WARPS = THREADS / 32;

// A sum over the team's warps, in the order of their ranks.
struct Totals {
  u64 before, own, all;
};

struct Team {
  using Mailboxes = u64[2][MOST_BLOCKS * WARPS];
  Mailboxes& mailboxes;  // in shared memory. A warp may write one set while others still read the other.
  u32 blocks = 1, rank = 0, index = blockIdx.x;
  int turn = -1;

  DEVICE Team(Mailboxes& mailboxes) : mailboxes(mailboxes) {
    if constexpr (MOST_BLOCKS > 1) {
      asm("mov.u32 %0, %%cluster_nctarank; mov.u32 %1, %%cluster_ctarank; mov.u32 %2, %%clusterid.x;"
          : "=r"(blocks), "=r"(rank), "=r"(index));
      asm volatile("barrier.cluster.arrive.relaxed.aligned;");  // no block may be written to before it runs
    }
  }

  DEVICE int warps() const { return blocks * WARPS; }
  DEVICE int warp() const { return rank * WARPS + threadIdx.x / 32; }
  DEVICE bool leads() const { return rank == 0 && threadIdx.x == 0; }

  DEVICE void sync() const {
    __syncwarp();
    if constexpr (MOST_BLOCKS > 1) asm volatile("barrier.cluster.arrive.aligned; barrier.cluster.wait.aligned;" ::: "memory");
    else __syncthreads();
  }

  // The twin, in another block, of something in shared memory. That block must not end before a later sync().
  template <class Item> DEVICE Item& in_block(u32 other, Item& item) const {
    Item* twin = &item;
    if constexpr (MOST_BLOCKS > 1) asm("mapa.u64 %0, %1, %2;" : "=l"(twin) : "l"(&item), "r"(other));
    return *twin;
  }

  // Every warp gives a word, the same in all its lanes. Each lane then sees some as visit(word, its warp).
  template <class Visit> DEVICE void exchange(u64 word, Visit visit) {
    if constexpr (MOST_BLOCKS > 1)
      if (turn < 0) asm volatile("barrier.cluster.wait.aligned;" ::: "memory");
    u64* words = mailboxes[++turn % 2];
    if (lane_id() < blocks) in_block(lane_id(), words[warp()]) = word;
    sync();
    for (int from = lane_id(); from < warps(); from += 32) visit(words[from], from);
    __syncwarp();
  }

  DEVICE Totals sum(u64 of_lane) {
    Totals totals = {0, lanes_sum<32>(of_lane), 0};
    exchange(totals.own, [&](u64 word, int from) { totals.all += word, totals.before += from < warp() ? word : 0; });
    return {lanes_sum<32>(totals.before), totals.own, lanes_sum<32>(totals.all)};
  }

  // Two maxima at once.
  DEVICE int2 largest(int a, int b) {
    exchange(u64(u32(warp_max(a))) << 32 | u32(warp_max(b)),
             [&](u64 word, int) { a = max(a, int(word >> 32)), b = max(b, int(word)); });
    return {warp_max(a), warp_max(b)};
  }
};
