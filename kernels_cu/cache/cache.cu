// Copies rows into, out of and within a paged KV cache, in any format.
//
//   cache_write  a warp quantises one row, eight columns per lane, so adjacent lanes hold a quantisation group
//   cache_read   a block looks up READ_ROWS rows, then all its threads convert them, eight columns at a time
//   cache_move   a block does one chain of moves in order; each thread always copies the same bytes of a row, so
//                the moves need no barrier between them
//
// Shared memory: READ_ROWS row locations.
// Limits: slots and pages outside the pool are skipped, or read as zeros.
// Parameters: those of pool.cuh; IO_T and IO_ALIGN (type and alignment of the caller's arrays); READ_ROWS; THREADS.
#include "cache/pool.cuh"

struct WriteArgs {
  Matrix latent, rope;
  Integers slots;
  i64 rows;
};

struct ReadArgs {
  Matrix latent, rope;
  Integers slots;  // if null, rows are found through the three fields below
  BlockTable table;
  Integers cu_lens, offsets;
  i64 rows, batch, longest;  // longest: the tokens that a row of the table can hold
};

struct MoveArgs {
  Integers sources, targets;
  i64 chain;  // moves per block; a later one may overwrite the source of an earlier one
};

extern "C" __global__ void __launch_bounds__(THREADS)
cache_write(const __grid_constant__ WriteArgs args, const __grid_constant__ Pool pool) {
  pdl_wait();
  const i64 row = i64(blockIdx.x) * (THREADS / 32) + warp_id();
  if (row >= args.rows) return;
  const RowLocation location = pool.find(args.slots.at(row));
  if (!location.exists()) return;

#pragma unroll
  for (int start = 0; start < LATENT; start += 256) {
    const int column = start + 8 * lane_id();
    Vec8 values = {};
    if (column < LATENT) load_vec8<IO_T, LATENT, IO_ALIGN>(values, args.latent.at(row), column);
    pool.store_latent(location, column, values);
  }
  for (int column = 8 * lane_id(); column < ROPE; column += 256) {
    Vec8 values;
    load_vec8<IO_T, ROPE, IO_ALIGN>(values, args.rope.at(row), column);
#pragma unroll
    for (float& value : values) value = pool.unscaled(value);
    store_vec8<ROPE_T, ROPE, POOL_ALIGN>(pool.rope.at(location.page, location.row), column, values);
  }
}

// Where row `row` of the packed output comes from. Rows past the last of cu_lens are padding.
DEVICE RowLocation find_gathered(const ReadArgs& args, const Pool& pool, i64 row) {
  const int sequence = args.cu_lens.sequence_of(row, args.batch);
  if (sequence == args.batch) return NO_ROW;
  const u64 token = u64(args.offsets.at(sequence)) + u64(row) - u64(args.cu_lens.at(sequence));
  return token < u64(args.longest) ? args.table.find(pool, sequence, u32(token)) : NO_ROW;
}

template <bool OF_ROPE, int COLUMNS>
DEVICE void read_part(const Matrix& to, i64 first, const Pool& pool, const RowLocation* locations, int rows) {
  constexpr u32 VECS = ceil_div(COLUMNS, 8), UNROLL = min_of<u32>(ceil_div<u32>(READ_ROWS * VECS, THREADS), 4);
  for (u32 start = threadIdx.x; start < rows * VECS; start += UNROLL * THREADS) {
    Vec8 values[UNROLL];
    u32 items[UNROLL];
#pragma unroll
    for (int i = 0; i < UNROLL; ++i) {  // past the end, a thread repeats its first item
      items[i] = start + i * THREADS < rows * VECS ? start + i * THREADS : start;
      pool.load<OF_ROPE>(values[i], locations[items[i] / VECS], items[i] % VECS * 8);
    }
#pragma unroll
    for (int i = 0; i < UNROLL; ++i) {
#pragma unroll
      for (float& value : values[i]) value *= pool.scale;
      store_vec8<IO_T, COLUMNS, IO_ALIGN>(to.at(first + items[i] / VECS), items[i] % VECS * 8, values[i]);
    }
  }
}

extern "C" __global__ void __launch_bounds__(THREADS)
cache_read(const __grid_constant__ ReadArgs args, const __grid_constant__ Pool pool) {
  __shared__ RowLocation locations[READ_ROWS];
  pdl_wait();
  const i64 first = i64(blockIdx.x) * READ_ROWS;
  const int rows = int(min_of<i64>(READ_ROWS, args.rows - first));
  if (threadIdx.x < rows) {
    const i64 row = first + threadIdx.x;
    locations[threadIdx.x] = args.slots.data ? pool.find(args.slots.at(row)) : find_gathered(args, pool, row);
  }
  __syncthreads();

  read_part<false, LATENT>(args.latent, first, pool, locations, rows);
  if constexpr (ROPE > 0) read_part<true, ROPE>(args.rope, first, pool, locations, rows);
}

template <int BYTES> DEVICE void move_part(const Tensor& part, RowLocation from, RowLocation to) {
  constexpr int STEP = BYTES ? min_of(BYTES & -BYTES, POOL_ALIGN) : 1;
  using word = typename Word<STEP>::type;
  for (int i = threadIdx.x; i < BYTES / STEP; i += THREADS)
    reinterpret_cast<word*>(part.at(to.page, to.row))[i] =
        reinterpret_cast<const word*>(part.at(from.page, from.row))[i];
}

extern "C" __global__ void __launch_bounds__(THREADS)
cache_move(const __grid_constant__ MoveArgs args, const __grid_constant__ Pool pool) {
  pdl_wait();
  for (i64 move = blockIdx.x * args.chain; move < (blockIdx.x + 1) * args.chain; ++move) {
    const RowLocation from = pool.find(args.sources.at(move)), to = pool.find(args.targets.at(move));
    if (!from.exists() || !to.exists()) continue;
    move_part<STORED_LATENT * sizeof(LATENT_T)>(pool.latent, from, to);
    move_part<STORED_ROPE * sizeof(ROPE_T)>(pool.rope, from, to);
#if GROUP
#pragma unroll
    for (int byte = threadIdx.x; byte < ceil_div(STORED_LATENT, GROUP) * SCALE_BYTES; byte += THREADS)
      pool.scales.at(to.page, to.row)[byte] = pool.scales.at(from.page, from.row)[byte];
#endif
  }
}
