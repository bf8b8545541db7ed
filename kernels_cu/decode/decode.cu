// Decode on the tensor cores of any GPU from sm_80 up, for every cache format and page size.
//
// A persistent block takes its segments from decode_plan.cuh, and runs ROWS (16, 32 or 64) query rows against tiles of
// 32 cached rows. Each 16 query rows are shared by four warps (two with 64 rows), so that queries and output both fit
// in registers. Each of these warps computes Q K^T over its slice of the columns; they sum their scores through shared
// memory; each repeats the small softmax; and each computes P V for its slice of the output's columns. Tiles are
// double-buffered with cp.async: see tile_sm80.cuh, or with NARROW narrow_tile_sm80.cuh.
//
// Shared memory: two tiles of up to 32 * (2 * (LATENT + ROPE) + 16) bytes, and 2 KB per warp: at most 97 KB.
// Limits: widths are multiples of 16, up to 512 + 128; T has 16 bits.
// Parameters: those of decode_args.cuh; NARROW (8-bit rows stay 8-bit in shared memory); CLUSTER (1); THREADS;
// SHARED_BYTES.
#include "decode/decode_plan.cuh"
#include "common/rows_sm80.cuh"

constexpr int SLICES = ROWS == 64 ? 2 : 4;              // warps that share 16 query rows
constexpr int KEYS = 32, ROW_THREADS = THREADS / KEYS;  // threads that load one row
static_assert(THREADS == ROWS / 16 * SLICES * 32 && CLUSTER == 1);

// Starts the copy of a row's latent or RoPE part. This thread takes every ROW_THREADS-th 16 bytes, from number
// `thread_in_row`, whose destination is `to`.
template <int BYTES> DEVICE void copy_part(u32 to, const Tensor& part, RowLocation location, int thread_in_row) {
  const char* from = part.at(max(location.page, 0), location.row) + 16 * thread_in_row;
#pragma unroll
  for (int first = 0; first < BYTES; first += 16 * ROW_THREADS)
    if (first + 16 * thread_in_row < BYTES) cp_async_16(to + first, from + first, location.exists());
}

#if NARROW
#include "decode/narrow_tile_sm80.cuh"
#else
#include "decode/tile_sm80.cuh"
#endif

struct Shared {
  Tile tiles[2];
  float4 partial_scores[ROWS / 16][SLICES][4][32];  // [row group][slice][register / 4][lane]
};
static_assert(sizeof(Shared) == SHARED_BYTES);

DEVICE RowLocation look_up(const DecodeArgs& args, const Pool& pool, const Segment& segment, int tile) {
  const int key = tile * KEYS + threadIdx.x / ROW_THREADS;
  return tile < segment.end ? args.find(pool, segment, key) : NO_ROW;
}

DEVICE void load_queries(u32 (&q)[QK_STEPS][4], const DecodeArgs& args, const Segment& segment, int first_row,
                         int slice) {
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const int row = first_row + fragment_row(half), global_row = args.first_row(segment) + row;
    Tile::load_queries(q, half, args.row_of(args.q_latent, global_row), args.row_of(args.q_rope, global_row),
                       row < segment.rows, slice);
  }
}

// Sums the slices' scores. All the warps add in the same order, so they go on with identical scores.
DEVICE void reduce_scores(float (&scores)[16], float4 (&partial)[SLICES][4][32], int slice, int barrier) {
#pragma unroll
  for (int i = 0; i < 4; ++i)
    partial[slice][i][lane_id()] = {scores[4 * i], scores[4 * i + 1], scores[4 * i + 2], scores[4 * i + 3]};
  named_barrier_sync(barrier, 32 * SLICES);
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    float4 sum = {};
#pragma unroll
    for (int other = 0; other < SLICES; ++other) {
      const float4 part = partial[other][i][lane_id()];
      sum = other ? float4{sum.x + part.x, sum.y + part.y, sum.z + part.z, sum.w + part.w} : part;
    }
    scores[4 * i] = sum.x, scores[4 * i + 1] = sum.y, scores[4 * i + 2] = sum.z, scores[4 * i + 3] = sum.w;
  }
}

extern "C" __global__ void __launch_bounds__(THREADS, 1)
decode(const __grid_constant__ DecodeArgs args, const __grid_constant__ Pool pool) {
  extern __shared__ __align__(128) u8 memory[];
  Shared& shared = *reinterpret_cast<Shared*>(memory);
  const int group = ROWS > 16 ? warp_id() / SLICES : 0, slice = warp_id() % u32(SLICES);
  const int first_row = 16 * group;
  pdl_wait();

  Plan<KEYS> plan;
  plan.start(args);
  if (threadIdx.x == 0) plan.clear_splits(args);
  int buffer = 0;
  for (Segment segment; plan.next(args, segment);) {
    if (threadIdx.x == 0) plan.record_split(args, segment);
    shared.tiles[buffer].load(args.pool_at(pool, segment, segment.begin * KEYS),
                              look_up(args, pool, segment, segment.begin));
    RowLocation next = look_up(args, pool, segment, segment.begin + 1);
    u32 q[QK_STEPS][4];
    load_queries(q, args, segment, first_row, slice);
    const int mask_from = args.first_masked_key(segment);
    Softmax softmax;
    float out[8 * PV_STEPS] = {}, factors[2];

    for (int index = segment.begin; index < segment.end; ++index, buffer ^= 1) {
      cp_async_wait_all();
      __syncthreads();  // this tile has arrived, and no warp reads the previous one any more
      if (index + 1 < segment.end) shared.tiles[buffer ^ 1].load(args.pool_at(pool, segment, (index + 1) * KEYS), next);
      next = look_up(args, pool, segment, index + 2);
      if (ROWS > 16 && first_row >= segment.rows) continue;

      const u32 present = SPARSE ? args.present_keys(pool, segment, index * KEYS) : FULL_MASK;
      float scores[16] = {};
      shared.tiles[buffer].qk(scores, q, slice);
      reduce_scores(scores, shared.partial_scores[group], slice, 1 + group);
#pragma unroll
      for (float& score : scores) score *= args.scale * pool.scale * LOG2_E;
      if (SPARSE) {
        if (~present) mask_scores(scores, 0, present), mask_scores(scores, 1, present);
      } else if ((index + 1) * KEYS > mask_from) {
#pragma unroll
        for (int half = 0; half < 2; ++half)
          mask_scores(scores, half, args.visible_keys(segment, first_row + fragment_row(half), index * KEYS));
      }
      softmax.update<true>(scores, factors);
      if (changes_any_row(factors)) scale_rows(out, factors);
      shared.tiles[buffer].pv(out, scores, slice);
    }

    finish_rows(args, segment, first_row, softmax, factors, slice == 0);
    scale_rows(out, {factors[0] * pool.scale, factors[1] * pool.scale});
    Tile::store(args, segment, first_row, slice, out);
  }
}
