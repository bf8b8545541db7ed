// plan_tiles: lists the tiles of each sequence's cached tokens. It takes two kernels, so that any batch size works.
//
//   count_tiles  one block makes prefix sums of the sequences' tokens and tiles, THREADS sequences at a time
//   list_tiles   each thread finds the sequence of one entry of the lists, by binary search in those sums
//
// Shared memory: 32 partial sums. Limits: lengths are clamped, so the lists never overflow. Parameters: THREADS.
#include "common/common.cuh"

struct TileArgs {
  Integers cached_lens, new_lens;
  int *cu_kv_lens, *batch_ids, *tile_ids, *num_tiles, *num_tokens;
  int* cu_tiles;  // workspace
  i64 batch, room, max_cached_len, tile_size;
};

extern "C" __global__ void __launch_bounds__(THREADS) count_tiles(const __grid_constant__ TileArgs args) {
  pdl_wait();
  i64 tokens = 0, tiles = 0, added_tokens, added_tiles;
  for (i64 first = 0; first < args.batch; first += THREADS, tokens += added_tokens, tiles += added_tiles) {
    const i64 index = first + threadIdx.x;
    const i64 fresh = index < args.batch ? clamp(args.new_lens.at(index), 0, MAX_INT32) : 0;
    const i64 cached = fresh ? clamp(args.cached_lens.at(index), 0, args.max_cached_len) : 0;
    const i64 my_tokens = tokens + block_prefix_sum(cached + fresh, added_tokens);
    const i64 my_tiles = tiles + block_prefix_sum(ceil_div(cached, args.tile_size), added_tiles);
    if (index >= args.batch) continue;
    args.cu_kv_lens[index + 1] = clamp(my_tokens, 0, MAX_INT32);
    args.cu_tiles[index + 1] = int(my_tiles);
  }
  if (threadIdx.x) return;
  args.cu_kv_lens[0] = args.cu_tiles[0] = 0;
  *args.num_tokens = clamp(tokens, 0, MAX_INT32);
  *args.num_tiles = int(tiles);
}

extern "C" __global__ void __launch_bounds__(THREADS) list_tiles(const __grid_constant__ TileArgs args) {
  pdl_wait();
  const i64 entry = i64(blockIdx.x) * THREADS + threadIdx.x;
  if (entry >= args.room) return;
  const int sequence = Integers{reinterpret_cast<const char*>(args.cu_tiles), 4, 4}.sequence_of(entry, args.batch);
  args.batch_ids[entry] = sequence < args.batch ? sequence : -1;
  args.tile_ids[entry] = sequence < args.batch ? int(entry) - args.cu_tiles[sequence] : -1;
}
