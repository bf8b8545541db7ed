// Packed multi-head attention for float32, in plain arithmetic, since tensor cores would round it.
//
// A persistent block takes items of 16 queries from attention_plan.cuh. All threads copy a tile of 16
// rows [key | value] into shared memory; then each warp attends one query to it.
//
// Shared memory: 16 * 4 * (NOPE + ROPE + VALUE) bytes, at most 32 KB. Limits: widths are multiples of 16.
#include "attention/attention_plan.cuh"
#include "common/row_float32.cuh"

using Row = PlainRow<NOPE + ROPE, NOPE + ROPE, VALUE>;
static_assert(THREADS == 32 * ITEM_ROWS && ITEM_ROWS == Row::KEYS && same<T, float> &&
              SHARED_BYTES == sizeof(Row::Tile));

extern "C" __global__ void __launch_bounds__(THREADS, 1) attention_float32(const __grid_constant__ AttentionArgs args) {
  extern __shared__ __align__(16) u8 memory[];
  Row::Tile& tile = *reinterpret_cast<Row::Tile*>(memory);
  const int row = warp_id();
  await_earlier_kernels();

  int cursor = 0;
  for (Item item; (item = args.next_for_block(cursor)).rows;) {
    const bool exists = row < item.rows;
    const i64 token = item.first_query + row;
    Row state;
    if (exists) state.load_query(args.q.at(token, item.head), args.q_rope.at(token, item.head), NOPE);

    for (int first_key = 0; first_key < item.seen_by(item.rows - 1); first_key += Row::KEYS) {
      __syncthreads();
      for (int column = 4 * lane_id(); column < Row::WIDTH; column += 128) {
        const float4* from = reinterpret_cast<const float4*>(args.key_or_value(item, first_key + row, column));
        *reinterpret_cast<float4*>(&tile[row][column]) = first_key + row < item.keys ? *from : float4{};
      }
      __syncthreads();
      if (exists) state.attend(tile, first_key + lane_id() % Row::KEYS < item.seen_by(row), args.scale * LOG2_E);
    }

    if (!exists) continue;
    const float lse = state.finish(1.f, [&](int column, const float (&four)[4]) {
      store_floats<float, OUT_ALIGN>(args.out.at(token, item.head) + 4 * column, four);
    });
    if (lane_id() == 0) args.store_lse(item, row, lse);
  }
}
