// Inline PTX of sm_90 and later for working across blocks and kernels. Unlike sm90.cuh, any kernel may include this.
#pragma once
#include "common/types.cuh"

// ---- Programmatic dependent launch (PDL). Before sm_90 these do nothing, and kernels do not overlap.

// Lets the next kernel in the stream start before this one has ended.
DEVICE void pdl_launch_dependents() {
#if ARCH >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

// The same, for a next kernel that reads before its own wait: the fence makes every write that this thread can see
// visible there. One thread of each block is enough, and no other thread may trigger the launch without a fence.
DEVICE void pdl_fence_and_launch_dependents() {
#if ARCH >= 900
  asm volatile("fence.acq_rel.gpu; griddepcontrol.launch_dependents;" ::: "memory");
#endif
}

// Waits for the earlier kernels in the stream, without letting the next one start.
DEVICE void pdl_wait_only() {
#if ARCH >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

// Waits for the earlier kernels in the stream, then lets the next one start. A thread calls this before it touches any
// global memory that an earlier kernel may still be using.
DEVICE void pdl_wait() {
  pdl_wait_only();
  pdl_launch_dependents();
}

// ---- Thread block clusters. Call these only from sm_90 up.

// The cluster's size, this block's rank in it, and the cluster's index in the grid.
DEVICE void read_cluster_registers(u32& blocks, u32& rank, u32& index) {
  asm("mov.u32 %0, %%cluster_nctarank; mov.u32 %1, %%cluster_ctarank; mov.u32 %2, %%clusterid.x;"
      : "=r"(blocks), "=r"(rank), "=r"(index));
}

DEVICE void cluster_sync() {
  asm volatile("barrier.cluster.arrive.aligned; barrier.cluster.wait.aligned;" ::: "memory");
}

// The address of the same shared-memory object in block `rank` of the cluster.
template <class Item> DEVICE Item* mapa(Item* item, u32 rank) {
  Item* remote;
  asm("mapa.u64 %0, %1, %2;" : "=l"(remote) : "l"(item), "r"(rank));
  return remote;
}
