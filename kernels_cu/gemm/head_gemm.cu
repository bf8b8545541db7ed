// head_gemm.cuh as a kernel of its own. Its weights come into L2 while the attention before it still runs.
//
// Parameters: those of head_gemm.cuh.
#include "gemm/head_gemm.cuh"

struct Ahead {
  const char* data;
  i64 bytes;
  int late;
};

DEVICE void fetch(const Ahead& ahead) {
#if ARCH >= 900
  if (lane_id() == 0)
  for (i64 at = (blockIdx.x * 4 + threadIdx.x / 32) * 4096; at < ahead.bytes; at += gridDim.x * 4 * 4096)
    asm volatile("cp.async.bulk.prefetch.L2.global [%0], 4096;" ::"l"(ahead.data + at) : "memory");
#endif
}

extern "C" __global__ void __launch_bounds__(THREADS, 1) head_gemm(const __grid_constant__ HeadGemm args, const __grid_constant__ Ahead ahead) {
  const HeadTile tile(args, blockIdx.x);
  tile.prefetch();
  if (!ahead.late) fetch(ahead);
  pdl_wait();
  tile.multiply();
  if (ahead.late) fetch(ahead);
}
