// Decode without tensor cores: for float32 queries, which those would round, and for latents wider than 512.
//
// A persistent block takes its segments from decode_plan.cuh. All threads convert a tile of 16 cached rows to float32
// in shared memory; then each warp runs one query row against it.
//
// Shared memory: 16 * 4 * (LATENT + ROPE) bytes, at most 72 KB.
// Limits: widths are multiples of 16.
// Parameters: those of decode_args.cuh; CLUSTER (1); THREADS; SHARED_BYTES.
#include "decode/decode_plan.cuh"
#include "common/row_float32.cuh"

using Row = Float32Row<LATENT + ROPE, 0, LATENT>;
using Tile = Row::Tile;
constexpr int KEYS = Row::KEYS;
static_assert(THREADS == 32 * ROWS && CLUSTER == 1 && SHARED_BYTES == sizeof(Tile));

DEVICE void load_tile(Tile& tile, const DecodeArgs& args, const Pool& pool, const Segment& segment, int first_key) {
  for (int key = warp_id(); key < KEYS; key += ROWS) {
    const RowLocation location = args.find(pool, segment, first_key + key);
    for (int index = lane_id(); index < ROW_VECS; index += 32) {
      Vec8 values;
      args.pool_at(pool, segment, first_key).load(values, location, index);
      store_floats<float, 16>(reinterpret_cast<char*>(&tile[key][8 * index]), values);
    }
  }
}

extern "C" __global__ void __launch_bounds__(THREADS, 1)
decode_float32(const __grid_constant__ DecodeArgs args, const __grid_constant__ Pool pool) {
  extern __shared__ __align__(16) u8 memory[];
  Tile& tile = *reinterpret_cast<Tile*>(memory);
  const int row = warp_id();
  pdl_wait();

  Plan<KEYS> plan;
  plan.start(args);
  if (threadIdx.x == 0) plan.clear_splits(args);
  for (Segment segment; plan.next(args, segment);) {
    if (threadIdx.x == 0) plan.record_split(args, segment);
    const bool exists = row < segment.rows;
    const int global_row = args.first_row(segment) + row;
    Row state;
    if (exists)
      state.load_query<T>(args.row_of(args.q_latent, global_row), args.row_of(args.q_rope, global_row), LATENT);

    for (int index = segment.begin; index < segment.end; ++index) {
      __syncthreads();
      load_tile(tile, args, pool, segment, index * KEYS);
      __syncthreads();
      const u64 visible =
          SPARSE ? args.present_keys(pool, segment, index * KEYS) : args.visible_keys(segment, row, index * KEYS);
      if (exists) state.attend(tile, visible >> lane_id() % KEYS & 1, args.scale * pool.scale * LOG2_E);
    }

    if (!exists) continue;
    char* to = args.result_row(segment, row);
    state.finish(pool.scale * args.finish_row(segment, row, state.lse(), lane_id() == 0),
                 [&](int column, const float (&four)[4]) { args.store_result(segment, to, column, four); });
    if (lane_id() == 0 && state.row_sum != 0.f) args.report_max(segment, row, state.row_max);
  }
}
