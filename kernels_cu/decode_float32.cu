// Decode for float32 queries, in plain arithmetic, since tensor cores would round them.
//
// A persistent block takes its segments from decode_plan.cuh. All threads widen a tile of 16 cached
// rows into shared memory; then each warp attends one query row to it, a lane holding four of every
// 128 columns of the query and of the output.
//
// Shared memory: 16 * 4 * (LATENT + ROPE) bytes, at most 40 KB. Limits: widths are multiples of 16.
#include "decode_plan.cuh"
#include "softmax.cuh"

constexpr int KEYS = 16, WIDTH = LATENT + ROPE;
constexpr int SCORE_STEPS = ceil_div(WIDTH, 128), OUT_STEPS = ceil_div(LATENT, 128);
static_assert(THREADS == 32 * ROWS && CLUSTER == 1 && same<T, float> && SHARED_BYTES == KEYS * WIDTH * 4);

using Tile = float[KEYS][WIDTH];

DEVICE int column_of(int step) { return 128 * step + 4 * lane_id(); }

DEVICE void read_four(float (&values)[4], const Tile& tile, int key, int step) {
  load_floats<float, 16>(values, reinterpret_cast<const char*>(&tile[key][min(column_of(step), WIDTH - 4)]));
}

DEVICE void fetch(Tile& tile, const DecodeArgs& args, const Pool& pool, const Segment& segment, int first_key) {
  for (int key = warp_id(); key < KEYS; key += ROWS) {
    const Place place = first_key + key < segment.length ? args.table.find(pool, segment.sequence, first_key + key) : NOWHERE;
    for (int index = lane_id(); index < ROW_OCTETS; index += 32) {
      Octet values;
      pool.load(values, place, index);
      store_floats<float, 16>(reinterpret_cast<char*>(&tile[key][8 * index]), values);
    }
  }
}

extern "C" __global__ void __launch_bounds__(THREADS, 1)
decode_float32(const __grid_constant__ DecodeArgs args, const __grid_constant__ Pool pool) {
  extern __shared__ __align__(16) u8 memory[];
  Tile& tile = *reinterpret_cast<Tile*>(memory);
  const int row = warp_id();
  await_earlier_kernels();

  Plan<KEYS> plan;
  plan.start(args, threadIdx.x == 0);
  for (Segment segment; plan.next(args, segment, threadIdx.x == 0);) {
    const bool exists = row < segment.rows;
    float q[SCORE_STEPS][4] = {}, out[OUT_STEPS][4] = {}, top = NO_SCORE, sum = 0.f;
#pragma unroll
    for (int step = 0; step < SCORE_STEPS; ++step) {
      const int column = column_of(step), rope = column >= LATENT;
      if (exists && column < WIDTH)
        load_floats<float, 16>(q[step], args.row_of(rope ? args.q_rope : args.q_latent, args.first_row(segment) + row) + 4 * (column - rope * LATENT));
    }

    for (int index = segment.begin; index < segment.end; ++index) {
      __syncthreads();
      fetch(tile, args, pool, segment, index * KEYS);
      __syncthreads();
      if (!exists) continue;

      // Lane k ends up with the score of key k.
      float score = 0.f, four[4];
#pragma unroll 4
      for (int key = 0; key < KEYS; ++key) {
        float dot = 0.f;
#pragma unroll
        for (int step = 0; step < SCORE_STEPS; ++step) {
          read_four(four, tile, key, step);
          dot += q[step][0] * four[0] + q[step][1] * four[1] + q[step][2] * four[2] + q[step][3] * four[3];
        }
        dot = lanes_sum<32>(dot);
        if (lane_id() % KEYS == key) score = dot;
      }
      const bool visible = args.visible_keys(segment, row, index * KEYS) >> lane_id() % KEYS & 1;
      score = visible ? score * (args.scale * pool.scale * LOG2_E) : minus_infinity();
      const float peak = fmaxf(top, lanes_max<KEYS>(score)), rescale = fast_exp2(top - peak), weight = fast_exp2(score - peak);
      sum = sum * rescale + lanes_sum<KEYS>(weight);
      top = peak;

      float added[OUT_STEPS][4] = {};
#pragma unroll 4
      for (int key = 0; key < KEYS; ++key) {
        const float its_weight = __shfl_sync(ALL_LANES, weight, key);
#pragma unroll
        for (int step = 0; step < OUT_STEPS; ++step) {
          read_four(four, tile, key, step);
#pragma unroll
          for (int i = 0; i < 4; ++i) added[step][i] += its_weight * four[i];
        }
      }
#pragma unroll
      for (int i = 0; i < 4 * OUT_STEPS; ++i) out[i / 4][i % 4] = out[i / 4][i % 4] * rescale + added[i / 4][i % 4];
    }

    if (!exists) continue;
    if (lane_id() == 0) args.store_lse(segment, row, top + log2f(sum));
#pragma unroll
    for (int step = 0; step < OUT_STEPS; ++step) {
      const int column = column_of(step);
      if (column >= LATENT) break;
#pragma unroll
      for (float& value : out[step]) value *= normaliser(sum) * pool.scale;
      if (segment.slot < 0) {
        store_floats<float, OUT_ALIGN>(args.row_of(args.out, args.first_row(segment) + row) + 4 * column, out[step]);
      } else {
        args.slots[segment.slot].pair(row, column) = {out[step][0], out[step][1]};
        args.slots[segment.slot].pair(row, column + 2) = {out[step][2], out[step][3]};
      }
    }
  }
}
