// head_gemm.cuh as a kernel of its own. Its weights come into L2 while the attention before it still runs.
//
// Parameters: those of head_gemm.cuh.
#include "gemm/head_gemm.cuh"

extern "C" __global__ void __launch_bounds__(THREADS, 1) head_gemm(const __grid_constant__ HeadGemm args) {
  const HeadTile tile(args, blockIdx.x);
  tile.prefetch();
  pdl_wait();
  tile.multiply();
}
