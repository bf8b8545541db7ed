// Copies runs of entries between the device's block table and an array in which they lie end to end. Each block copies
// one run.
//
// Shared memory: none. Parameters: THREADS.
// Limits: runs are not checked. They come from the block manager, so they are in range and disjoint.
#include "common/common.cuh"

struct CopyRunsArgs {
  int *table, *packed;
  const i64* places;   // [runs], where each starts in the flattened table
  const i64* offsets;  // [runs + 1], where each starts in `packed`
  int to_table;
};

extern "C" __global__ void __launch_bounds__(THREADS) copy_runs(const __grid_constant__ CopyRunsArgs args) {
  pdl_wait();
  const i64 offset = args.offsets[blockIdx.x], count = args.offsets[blockIdx.x + 1] - offset;
  int *in_table = args.table + args.places[blockIdx.x], *packed = args.packed + offset;
  int *source = args.to_table ? packed : in_table, *target = args.to_table ? in_table : packed;
  for (i64 entry = threadIdx.x; entry < count; entry += THREADS) target[entry] = source[entry];
}
