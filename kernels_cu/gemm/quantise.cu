// Rows as int8 with a scale each, a block to a row: tokens before an int8 product, or a matrix's channels.
//
// Parameters: T and COLUMNS. No shared memory but a reduction's.
#include "gemm/block_row.cuh"

struct QuantiseArgs {
  Matrix rows;
  QuantisedRows out;
};

extern "C" __global__ void __launch_bounds__(THREADS) quantise_rows(const __grid_constant__ QuantiseArgs args) {
  await_earlier_kernels();
  Row<COLUMNS> row;
  row.load(args.rows.at(blockIdx.x));
  row.store<int8>(args.out, blockIdx.x);
}
