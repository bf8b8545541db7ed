// Copies an input that the other kernels cannot take as it is into a dense array: one thread an element.
//
// Parameters: FROM_T and TO_T, integer types. No shared memory.
#include "common.cuh"

struct CopyArgs {
  TO_T* to;
  const char* from;
  i64 shape[3], strides[3];
};

extern "C" __global__ void __launch_bounds__(THREADS) copy_dense(const __grid_constant__ CopyArgs args) {
  await_earlier_kernels();
  const i64 item = i64(blockIdx.x) * THREADS + threadIdx.x;
  const i64 row = item / args.shape[2], outer = row / args.shape[1];
  if (outer >= args.shape[0]) return;
  FROM_T value;  // the source may not even be aligned to its elements
  memcpy(&value, args.from + outer * args.strides[0] + row % args.shape[1] * args.strides[1] + item % args.shape[2] * args.strides[2],
         sizeof(value));
  args.to[item] = value;
}
