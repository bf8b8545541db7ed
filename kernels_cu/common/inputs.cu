// Copies an array of up to three axes at any strides, for inputs whose layout or integer type the other kernels do not
// take. Each thread copies one element, since neither side need be contiguous or aligned.
//
// Shared memory: none. Limits: three axes. Parameters: FROM_T and TO_T (integer types), THREADS.
#include "common/common.cuh"

struct Strided {
  char* data;
  i64 strides[3];
  DEVICE char* at(i64 i, i64 j, i64 k) const { return data + i * strides[0] + j * strides[1] + k * strides[2]; }
};

struct CopyArgs {
  Strided source, target;
  i64 shape[3];
};

extern "C" __global__ void __launch_bounds__(THREADS) copy_strided(const __grid_constant__ CopyArgs args) {
  pdl_wait();
  const i64 item = i64(blockIdx.x) * THREADS + threadIdx.x, row = item / args.shape[2];
  const i64 i = row / args.shape[1], j = row % args.shape[1], k = item % args.shape[2];
  if (i >= args.shape[0]) return;
  FROM_T value;  // either array may not even be aligned to its elements
  memcpy(&value, args.source.at(i, j, k), sizeof(value));
  const TO_T converted = value;
  memcpy(args.target.at(i, j, k), &converted, sizeof(converted));
}
