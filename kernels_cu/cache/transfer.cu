// Packs rows of a cache, as they are stored, into a dense array for each of their parts; or puts such rows back.
//
// A warp copies one row.
//
// Shared memory: none. Limits: slots outside the pool are skipped. Parameters: those of pool.cuh; THREADS.
#include "cache/row_copy.cuh"

struct TransferArgs {
  Matrix packed[3];  // latent, RoPE and scales, each from a multiple of 16 bytes
  Integers slots;
  i64 rows;
  int to_pool;
};

extern "C" __global__ void __launch_bounds__(THREADS)
transfer_rows(const __grid_constant__ TransferArgs args, const __grid_constant__ Pool pool) {
  pdl_wait();
  const i64 row = i64(blockIdx.x) * (THREADS / 32) + warp_id();
  if (row >= args.rows) return;
  const RowLocation location = pool.find(args.slots.at(row));
  if (!location.exists()) return;
  const RowParts paged = parts_of(pool, location);
  const RowParts packed = {args.packed[0].at(row), args.packed[1].at(row), args.packed[2].at(row)};
  if (args.to_pool) copy_row(paged, packed);
  else copy_row(packed, paged);
}
