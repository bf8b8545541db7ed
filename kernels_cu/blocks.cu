// Applies the block manager's edits to the device's copy of its table: one thread an edit.
// No shared memory. The edits come from the manager, so they are in range and distinct.
#include "common.cuh"

struct EditArgs {
  int* table;
  const i64* indices;  // into the flattened table
  const int* pages;
  i64 count;
};

extern "C" __global__ void __launch_bounds__(THREADS) edit_table(const __grid_constant__ EditArgs args) {
  await_earlier_kernels();
  const i64 edit = i64(blockIdx.x) * THREADS + threadIdx.x;
  if (edit < args.count) args.table[args.indices[edit]] = args.pages[edit];
}
