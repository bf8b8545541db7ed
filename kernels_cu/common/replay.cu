// Copies the inputs of a replayed call to the buffers that its launches read, or its results out of them. Each array
// has its own run of blocks, and a thread takes 16 bytes, or 2 where the array is not aligned for that.
//
// Parameters: ARRAYS, the most that one launch copies. No shared memory. Targets are dense.
#include "common/common.cuh"

struct Span {
  i64 row_stride;  // of the source, in bytes
  int first_block, pieces, row_pieces, piece_bytes;
};

struct ReplayArgs {
  const char* from[10];
  char* to[10];
  Span spans[10];
};

extern "C" __global__ void __launch_bounds__(THREADS) copy_arrays(const __grid_constant__ ReplayArgs args) {
  int array = 0;
  while (array + 1 < ARRAYS && args.spans[array + 1].first_block <= int(blockIdx.x)) ++array;
  const Span span = args.spans[array];
  const int piece = (blockIdx.x - span.first_block) * THREADS + threadIdx.x;
  await_earlier_kernels();
  if (piece >= span.pieces) return;
  const char* from = args.from[array] + piece / span.row_pieces * span.row_stride;
  const int column = piece % span.row_pieces;
  if (span.piece_bytes == 16) {
    reinterpret_cast<uint4*>(args.to[array])[piece] = reinterpret_cast<const uint4*>(from)[column];
  } else {
    reinterpret_cast<u16*>(args.to[array])[piece] = reinterpret_cast<const u16*>(from)[column];
  }
}
