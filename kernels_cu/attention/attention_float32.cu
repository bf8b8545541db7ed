// Packed multi-head attention for float32, without tensor cores, which would round the inputs.
//
// A persistent block takes work items of 16 queries from attention_plan.cuh. All threads copy a tile of 16 rows [key |
// value] into shared memory; then each warp runs one query against it.
//
// Shared memory: 16 * 4 * (NOPE + ROPE + VALUE) bytes, at most 32 KB.
// Limits: widths are multiples of 16.
// Parameters: those of attention_plan.cuh; THREADS; SHARED_BYTES.
#include "attention/attention_plan.cuh"
#include "common/row_float32.cuh"

using Row = Float32Row<NOPE + ROPE, NOPE + ROPE, VALUE>;
static_assert(THREADS == 32 * ITEM_ROWS && ITEM_ROWS == Row::KEYS && is_same<T, float> &&
              SHARED_BYTES == sizeof(Row::Tile));

extern "C" __global__ void __launch_bounds__(THREADS, 1) attention_float32(const __grid_constant__ AttentionArgs args) {
  extern __shared__ __align__(16) u8 memory[];
  Row::Tile& tile = *reinterpret_cast<Row::Tile*>(memory);
  const int row = warp_id();
  pdl_wait();

  int cursor = 0;
  for (Item item; (item = args.next_for_block(cursor)).rows;) {
    const bool exists = row < item.rows;
    const i64 token = item.first_query + row;
    Row state;
    if (exists) state.load_query(args.q.at(token, item.head), args.q_rope.at(token, item.head), NOPE);

    for (int first_key = 0; first_key < item.visible_keys(item.rows - 1); first_key += Row::KEYS) {
      __syncthreads();
      for (int column = 4 * lane_id(); column < Row::WIDTH; column += 128) {
        const float4* from = reinterpret_cast<const float4*>(args.key_or_value(item, first_key + row, column));
        *reinterpret_cast<float4*>(&tile[row][column]) = first_key + row < item.keys ? *from : float4{};
      }
      __syncthreads();
      if (exists) state.attend(tile, first_key + lane_id() % Row::KEYS < item.visible_keys(row), args.scale * LOG2_E);
    }

    if (!exists) continue;
    const float lse = state.finish(1.f, [&](int column, const float (&four)[4]) {
      store_floats<float, OUT_ALIGN>(args.out.at(token, item.head) + 4 * column, four);
    });
    if (lane_id() == 0) args.store_lse(item, row, lse);
  }
}
