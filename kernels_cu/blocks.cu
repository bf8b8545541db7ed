// Copies runs of block table entries, with which the block manager updates the device's table: one block a run.
// No shared memory. The runs come from the manager, so they are in range, and no target is also a source.
#include "common.cuh"

struct CopyRunsArgs {
  const int* source;
  int* target;
  const i64* source_starts;
  const i64* target_starts;
  const i64* counts;
};

extern "C" __global__ void __launch_bounds__(THREADS) copy_runs(const __grid_constant__ CopyRunsArgs args) {
  await_earlier_kernels();
  const int* source = args.source + args.source_starts[blockIdx.x];
  int* target = args.target + args.target_starts[blockIdx.x];
  const i64 count = args.counts[blockIdx.x];
  for (i64 entry = threadIdx.x; entry < count; entry += THREADS) target[entry] = source[entry];
}
