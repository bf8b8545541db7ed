// Rows into, out of and within a paged cache, in any format.
//
// cache_write  a warp quantises one row, eight columns a lane, so half a warp holds one group
// cache_read   a block finds the places of READ_ROWS rows, then all its threads convert octets
// cache_move   a block copies one chain of rows in order, each thread keeping to its own bytes
//
// Parameters: those of pool.cuh; IO_T and IO_ALIGN for the caller's arrays; READ_ROWS.
// Shared memory: READ_ROWS places. Slots and pages outside the pool are skipped, or read as zeros.
#include "cache/pool.cuh"

struct WriteArgs {
  Matrix latent, rope;
  Integers slots;
  i64 rows;
};

struct ReadArgs {
  Matrix latent, rope;
  Integers slots;  // or, without them, the three below
  BlockTable table;
  Integers cu_lens, offsets;
  i64 rows, batch, longest;  // longest: the tokens that a row of the table can hold
};

struct MoveArgs {
  Integers from, to;
  i64 chain;  // moves a block; a later one may overwrite the source of an earlier one
};

extern "C" __global__ void __launch_bounds__(THREADS)
cache_write(const __grid_constant__ WriteArgs args, const __grid_constant__ Pool pool) {
  await_earlier_kernels();
  const i64 row = i64(blockIdx.x) * (THREADS / 32) + warp_id();
  if (row >= args.rows) return;
  const Place place = pool.find(args.slots.at(row));
  if (!place.exists()) return;

#pragma unroll
  for (int start = 0; start < LATENT; start += 256) {
    const int column = start + 8 * lane_id();
    Octet values = {};
    if (column < LATENT) load_octet<IO_T, LATENT, IO_ALIGN>(values, args.latent.at(row), column);
    pool.store_latent(place, column, values);
  }
  for (int column = 8 * lane_id(); column < ROPE; column += 256) {
    Octet values;
    load_octet<IO_T, ROPE, IO_ALIGN>(values, args.rope.at(row), column);
#pragma unroll
    for (float& value : values) value = pool.unscaled(value);
    store_octet<ROPE_T, ROPE, POOL_ALIGN>(pool.rope.at(place.page, place.row), column, values);
  }
}

// The place of packed row `row`. Rows past the last total are padding.
DEVICE Place find_gathered(const ReadArgs& args, const Pool& pool, i64 row) {
  const int sequence = args.cu_lens.part_holding(row, args.batch);
  if (sequence == args.batch) return NOWHERE;
  const u64 token = u64(args.offsets.at(sequence)) + u64(row) - u64(args.cu_lens.at(sequence));
  return token < u64(args.longest) ? args.table.find(pool, sequence, u32(token)) : NOWHERE;
}

template <bool OF_ROPE, int COLUMNS>
DEVICE void read_part(const Matrix& to, i64 first, const Pool& pool, const Place* places, int rows) {
  constexpr u32 OCTETS = ceil_div(COLUMNS, 8), AT_ONCE = least<u32>(ceil_div<u32>(READ_ROWS * OCTETS, THREADS), 4);
  for (u32 start = threadIdx.x; start < rows * OCTETS; start += AT_ONCE * THREADS) {
    Octet values[AT_ONCE];
    u32 items[AT_ONCE];
#pragma unroll
    for (int i = 0; i < AT_ONCE; ++i) {  // past the end, a thread repeats its first
      items[i] = start + i * THREADS < rows * OCTETS ? start + i * THREADS : start;
      pool.load<OF_ROPE>(values[i], places[items[i] / OCTETS], items[i] % OCTETS * 8);
    }
#pragma unroll
    for (int i = 0; i < AT_ONCE; ++i) {
#pragma unroll
      for (float& value : values[i]) value *= pool.scale;
      store_octet<IO_T, COLUMNS, IO_ALIGN>(to.at(first + items[i] / OCTETS), items[i] % OCTETS * 8, values[i]);
    }
  }
}

extern "C" __global__ void __launch_bounds__(THREADS)
cache_read(const __grid_constant__ ReadArgs args, const __grid_constant__ Pool pool) {
  __shared__ Place places[READ_ROWS];
  await_earlier_kernels();
  const i64 first = i64(blockIdx.x) * READ_ROWS;
  const int rows = int(least<i64>(READ_ROWS, args.rows - first));
  if (threadIdx.x < rows) {
    const i64 row = first + threadIdx.x;
    places[threadIdx.x] = args.slots.data ? pool.find(args.slots.at(row)) : find_gathered(args, pool, row);
  }
  __syncthreads();

  read_part<false, LATENT>(args.latent, first, pool, places, rows);
  if constexpr (ROPE > 0) read_part<true, ROPE>(args.rope, first, pool, places, rows);
}

template <int BYTES> DEVICE void move_part(const Tensor& part, Place from, Place to) {
  constexpr int STEP = BYTES ? least(BYTES & -BYTES, POOL_ALIGN) : 1;
  using word = typename Word<STEP>::type;
  for (int i = threadIdx.x; i < BYTES / STEP; i += THREADS)
    reinterpret_cast<word*>(part.at(to.page, to.row))[i] =
        reinterpret_cast<const word*>(part.at(from.page, from.row))[i];
}

extern "C" __global__ void __launch_bounds__(THREADS)
cache_move(const __grid_constant__ MoveArgs args, const __grid_constant__ Pool pool) {
  await_earlier_kernels();
  for (i64 move = blockIdx.x * args.chain; move < (blockIdx.x + 1) * args.chain; ++move) {
    const Place from = pool.find(args.from.at(move)), to = pool.find(args.to.at(move));
    if (!from.exists() || !to.exists()) continue;
    move_part<LATENT * sizeof(LATENT_T)>(pool.latent, from, to);
    move_part<ROPE * sizeof(ROPE_T)>(pool.rope, from, to);
#if GROUP
#pragma unroll
    for (int byte = threadIdx.x; byte < ceil_div(LATENT, GROUP) * 4; byte += THREADS)
      pool.scales.at(to.page, to.row)[byte] = pool.scales.at(from.page, from.row)[byte];
#endif
  }
}
