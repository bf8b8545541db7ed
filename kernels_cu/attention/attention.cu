// Packed multi-head attention on the tensor cores of any GPU from sm_80 up.
//
// A persistent block takes work items of 128 queries from attention_plan.cuh. Each of its eight warps keeps 16 queries
// and their output in registers, and skips the tiles that are fully masked for them. Tiles of KEYS rows [key | value]
// are double-buffered: while one is used, the next arrives by cp.async.
//
// Shared memory: 2 * KEYS * (2 * (NOPE + ROPE + VALUE) + 16) bytes, which the launcher keeps under 99 KB.
// Limits: widths are multiples of 16, with keys and values up to 256 each; T has 16 bits.
// Parameters: those of attention_plan.cuh; KEYS (per tile); THREADS; SHARED_BYTES.
#include "attention/attention_plan.cuh"
#include "common/rows_sm80.cuh"

constexpr int KEY_WIDTH = NOPE + ROPE, WIDTH = KEY_WIDTH + VALUE, PITCH = 2 * WIDTH + 16;
constexpr int ROW_THREADS = THREADS / KEYS;  // threads that load one row
static_assert(ITEM_ROWS == THREADS / 2 && SHARED_BYTES == 2 * KEYS * PITCH);

DEVICE void load_tile(u32 tile, const AttentionArgs& args, const Item& item, int first_key) {
  const int row = threadIdx.x / ROW_THREADS;
  const bool exists = first_key + row < item.keys;
#pragma unroll
  for (int first = 0; first < WIDTH; first += 8 * ROW_THREADS) {
    const int column = first + 8 * (threadIdx.x % ROW_THREADS);
    if (column < WIDTH)
      cp_async_16(tile + row * PITCH + 2 * column, args.key_or_value(item, exists ? first_key + row : 0, column),
                  exists);
  }
}

extern "C" __global__ void __launch_bounds__(THREADS, 1) attention(const __grid_constant__ AttentionArgs args) {
  extern __shared__ __align__(128) u8 memory[];
  const auto tile_of = [&](int first_key) { return shared_address(memory) + first_key / KEYS % 2 * KEYS * PITCH; };
  const int first_row = 16 * warp_id();
  pdl_wait();

  int cursor = 0;
  for (Item item; (item = args.next_for_block(cursor)).rows;) {
    const int keys = item.visible_keys(item.rows - 1),
              my_keys = first_row < item.rows ? item.visible_keys(first_row + 15) : 0;
    if (keys) load_tile(tile_of(0), args, item, 0);
    u32 q[KEY_WIDTH / 16][4];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int row = first_row + fragment_row(half);
      const char *nope = args.q.at(item.first_query + row, item.head),
                 *rope = args.q_rope.at(item.first_query + row, item.head);
#pragma unroll
      for (int column = 0; column < KEY_WIDTH; column += 16)
        load_query_step(q[column / 16], half, column < NOPE ? nope + 2 * column : rope + 2 * (column - NOPE),
                        row < item.rows);
    }
    Softmax softmax;
    float out[VALUE / 2] = {}, factors[2];

    for (int first_key = 0; first_key < keys; first_key += KEYS) {
      cp_async_wait_all();
      __syncthreads();  // this tile has arrived, and no warp reads the previous one any more
      if (first_key + KEYS < keys) load_tile(tile_of(first_key + KEYS), args, item, first_key + KEYS);
      if (first_key >= my_keys) continue;

      float scores[KEYS / 2] = {};
#pragma unroll
      for (int column = 0; column < KEY_WIDTH; column += 16)
        mma_qk<T, PITCH>(scores, q[column / 16], tile_of(first_key) + 2 * column);
#pragma unroll
      for (float& value : scores) value *= args.scale * LOG2_E;
      if (first_key + KEYS > item.visible_keys(first_row)) {
#pragma unroll
        for (int half = 0; half < 2; ++half)
          mask_scores_from(scores, half, item.visible_keys(first_row + fragment_row(half)) - first_key);
      }
      softmax.update(scores, factors);
      scale_rows(out, factors);
      mma_pv<T, PITCH>(out, scores, tile_of(first_key) + 2 * KEY_WIDTH, VALUE);
    }

    softmax.normalise(out, [&](int row, float lse) { args.store_lse(item, first_row + row, lse); });
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int row = first_row + fragment_row(half);
      store_row_half<T, OUT_ALIGN>(args.out.at(item.first_query + row, item.head), row < item.rows ? VALUE : 0, out,
                                   half);
    }
  }
}
