// Packed multi-head attention on the tensor cores of any GPU from sm_80 up.
//
// A persistent block takes work items of 128 queries from attention_plan.cuh. Each of its eight warps keeps 16 queries
// and their output in registers, and skips the tiles that are fully masked for them. A tile is KEYS keys. There are two
// stages in shared memory: while one is used, the next arrives by cp.async.
//
// A stage holds a tile's keys beside the values of the tile before, so the softmax needs neither stage. Half the warps
// change stages before it and half after it, and so one warp of each scheduler multiplies during the other's softmax.
//
// Shared memory: 2 * KEYS rows of NOPE + ROPE + VALUE columns, rounded up to 64, which the launcher keeps under 99 KB.
// Limits: widths are multiples of 16, with keys and values up to 256 each; T has 16 bits.
// Parameters: those of attention_plan.cuh; KEYS (per tile); THREADS; SHARED_BYTES.
#include "attention/attention_plan.cuh"
#include "common/rows_sm80.cuh"

constexpr int KEY_WIDTH = NOPE + ROPE, WIDTH = KEY_WIDTH + VALUE, PITCH = ceil_div(WIDTH, 64) * 128;
constexpr int ROW_THREADS = 8, ROWS_AT_ONCE = THREADS / ROW_THREADS;  // eight threads load a cache line of a row
static_assert(ITEM_ROWS == THREADS / 2 && SHARED_BYTES == 2 * KEYS * PITCH && ROWS_AT_ONCE == 32);

// Starts the copy of COLUMNS columns of a row to `to`, or of zeros if it is not among the first `visible`.
template <int COLUMNS>
DEVICE void load_row(u32 to, const Tensor& part, int head, const Item& item, int key, int visible) {
  const int own_byte = 16 * (threadIdx.x % ROW_THREADS);
  const char* from = part.at(item.first_key + min(key, visible - 1), head) + own_byte;
#pragma unroll
  for (int byte = 0; byte < 2 * COLUMNS; byte += 16 * ROW_THREADS)
    if (byte + own_byte < 2 * COLUMNS)
      cp_async_16(in_tile<PITCH>(to + own_byte, byte, threadIdx.x / ROW_THREADS), from + byte, key < visible);
}

// One of the KEYS / 16 parts of the load of a stage: the keys from `first_key`, and the values of the tile before.
DEVICE void load_part(u32 stage, const AttentionArgs& args, const Item& item, int first_key, int visible, int part) {
  const int row = part / 2 * ROWS_AT_ONCE + threadIdx.x / ROW_THREADS, key = first_key + row;
  const u32 to = stage + row * PITCH;
  if (part % 2) return load_row<VALUE>(to + 2 * KEY_WIDTH, args.v, item.head, item, key - KEYS, visible);
  load_row<NOPE>(to, args.k, item.head, item, key, visible);
  load_row<ROPE>(to + 2 * NOPE, args.k_rope, 0, item, key, visible);
}

DEVICE void load_stage(u32 stage, const AttentionArgs& args, const Item& item, int first_key, int visible) {
#pragma unroll
  for (int part = 0; part < KEYS / 16; ++part)
    if (first_key || part % 2 == 0) load_part(stage, args, item, first_key, visible, part);
}

extern "C" __global__ void __launch_bounds__(THREADS, 1) attention(const __grid_constant__ AttentionArgs args) {
  extern __shared__ __align__(128) u8 memory[];
  const auto stage_of = [&](int first_key) { return shared_address(memory) + first_key / KEYS % 2 * KEYS * PITCH; };
  const int first_row = 16 * warp_id();
  const bool waits_first = warp_id() >= THREADS / 64;
  const float scale = fmaxf(fabsf(args.scale) * LOG2_E, 1e-37f);  // the queries carry its sign
  pdl_wait();

  int cursor = 0;
  for (Item item; (item = args.next_for_block(cursor)).rows;) {
    const int keys = item.visible_keys(item.rows - 1),
              my_keys = first_row < item.rows ? item.visible_keys(first_row + 15) : 0;
    if (keys) load_stage(stage_of(0), args, item, 0, keys), load_stage(stage_of(KEYS), args, item, KEYS, keys);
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
#pragma unroll
    for (int i = 0; i < KEY_WIDTH / 4; ++i) q[i / 4][i % 4] ^= args.scale < 0.f ? 0x80008000 : 0;
    Softmax softmax;
    float out[VALUE / 2] = {}, factors[2];
    cp_async_wait_all();
    __syncthreads();

    for (int first_key = 0; first_key < keys; first_key += KEYS) {
      const auto next_stage = [&] {
        cp_async_wait_all();
        // After this the next stage has arrived, and no warp reads this one any more. The warps come here at two places
        // in the code, which an aligned barrier does not allow.
        __barrier_sync_count(1, THREADS);
      };
      const bool sees_tile = first_key < my_keys;
      float scores[KEYS / 2] = {};
      if (sees_tile) {
#pragma unroll
        for (int column = 0; column < KEY_WIDTH; column += 16)
          mma_qk<T, PITCH>(scores, q[column / 16], stage_of(first_key), 2 * column);
      }
      if (waits_first) next_stage();
      if (sees_tile) {
        if (first_key + KEYS > item.visible_keys(first_row)) {
#pragma unroll
          for (int half = 0; half < 2; ++half)
            mask_scores_from(scores, half, item.visible_keys(first_row + fragment_row(half)) - first_key);
        }
        softmax.update(scores, factors, scale);
        if (changes_any_row(factors)) scale_rows(out, factors);
      }
      if (!waits_first) next_stage();
      if (!sees_tile) {
        load_stage(stage_of(first_key), args, item, first_key + 2 * KEYS, keys);
        continue;
      }
      // In one burst the copies would hold the warp up, so they are spread over P V.
      mma_pv<T, PITCH>(out, scores, stage_of(first_key + KEYS) + 2 * KEY_WIDTH, VALUE, [&](int step) {
        load_part(stage_of(first_key), args, item, first_key + 2 * KEYS, keys, step);
      });
    }
    cp_async_wait_all();  // for the zeros after the last tile

    softmax.normalise(out, [&](int row, float lse) { args.store_lse(item, first_row + row, lse); });
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int row = first_row + fragment_row(half);
      store_row_half<T, OUT_ALIGN>(args.out.at(item.first_query + row, item.head), row < item.rows ? VALUE : 0, out,
                                   half);
    }
  }
}
