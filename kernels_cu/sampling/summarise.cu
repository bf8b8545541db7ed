// The summaries of all groups (groups.cuh) of a batch too small to fill the GPU with a block for each row. A warp takes
// one group.
//
// Shared memory: none. Limits: those of sampling.cu. Parameters: those of groups.cuh; THREADS.
#include "sampling/requests.cuh"

extern "C" __global__ void __launch_bounds__(THREADS) summarise(const __grid_constant__ Requests requests) {
  const u32 groups = requests.groups(), blocks_each = ceil_div<u32>(groups, THREADS / 32);
  const u32 row = blockIdx.x / blocks_each, index = blockIdx.x % blocks_each * (THREADS / 32) + warp_id();
  const u32 request = row / requests.rows_each;
  pdl_wait();
  if (index >= groups) return;
  const Group group(requests.logits.at(request, row % requests.rows_each), index, requests.vocabulary);
  const Summary summary = group.summary(requests.filters(request).scale());
  if (lane_id() == 0) requests.summaries[row * groups + index] = summary;
}
