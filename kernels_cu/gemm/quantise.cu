// Quantises rows to int8 with one scale each: the tokens before an int8 GEMM, or the channels of a weight matrix. A
// block takes one row and holds it in registers, so it is read only once.
//
// Shared memory: 32 words, for the maximum. Limits: rows are aligned to 16 bytes if COLUMNS is a multiple of 8.
// Parameters: T (the input's type), COLUMNS (the width), THREADS.
#include "gemm/block_row.cuh"

struct QuantiseArgs {
  Matrix rows;
  QuantisedRows out;
};

extern "C" __global__ void __launch_bounds__(THREADS) quantise_rows(const __grid_constant__ QuantiseArgs args) {
  pdl_wait();
  Row<COLUMNS> row;
  row.load(args.rows.at(blockIdx.x));
  row.store<int8>(args.out, blockIdx.x);
}
