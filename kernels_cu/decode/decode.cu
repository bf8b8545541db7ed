// Decode on the tensor cores of any GPU from sm_80 up, for every cache format and page size.
//
// A persistent block takes its segments from decode_plan.cuh, and attends ROWS (16, 32 or 64) query rows
// to tiles of 32 cached rows. Four warps, or with 64 rows two, share each 16 query rows, so that queries and output
// both fit in registers: each multiplies its share of the columns, they add their scores up in shared memory,
// each repeats the small softmax, and each sums its share of the output's columns.
// While one tile is used the next arrives, by cp.async: see tile_sm80.cuh, or with NARROW narrow_tile_sm80.cuh.
//
// Shared memory: two tiles of up to 32 * (2 * (LATENT + ROPE) + 16) bytes and 2 KB a warp: at most 97 KB.
// Limits: widths are multiples of 16, up to 512 + 128; T has 16 bits.
#include "decode/decode_plan.cuh"
#include "common/rows_sm80.cuh"

constexpr int SHARERS = ROWS == 64 ? 2 : 4;  // warps of 16 query rows
constexpr int KEYS = 32, ROW_THREADS = THREADS / KEYS;  // that fetch one row
static_assert(THREADS == ROWS / 16 * SHARERS * 32 && CLUSTER == 1);

// Starts the copy of pieces `own`, `own` + ROW_THREADS and so on, of one part of a row. `to` is for the first.
template <int BYTES> DEVICE void copy_part(u32 to, const Tensor& part, Place place, int own) {
  const char* from = part.at(max(place.page, 0), place.row) + 16 * own;
#pragma unroll
  for (int first = 0; first < BYTES; first += 16 * ROW_THREADS)
    if (first + 16 * own < BYTES) copy_async(to + first, from + first, place.exists());
}

#if NARROW
#include "decode/narrow_tile_sm80.cuh"
#else
#include "decode/tile_sm80.cuh"
#endif

struct Shared {
  Tile tiles[2];
  float4 partial_scores[ROWS / 16][SHARERS][4][32];  // [row group][share][register / 4][lane]
};
static_assert(sizeof(Shared) == SHARED_BYTES);

DEVICE Place look_up(const DecodeArgs& args, const Pool& pool, const Segment& segment, int tile) {
  const int key = tile * KEYS + threadIdx.x / ROW_THREADS;
  return tile < segment.end ? args.find(pool, segment, key) : NOWHERE;
}

DEVICE void load_queries(u32 (&q)[SCORE_STEPS][4], const DecodeArgs& args, const Segment& segment, int first_row,
                         int share) {
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const int row = first_row + fragment_row(half), global_row = args.first_row(segment) + row;
    Tile::load_queries(q, half, args.row_of(args.q_latent, global_row), args.row_of(args.q_rope, global_row),
                       row < segment.rows, share);
  }
}

// All the warps add in the same order, so they go on with identical scores.
DEVICE void add_shares(float (&scores)[16], float4 (&partial)[SHARERS][4][32], int share, int barrier) {
#pragma unroll
  for (int i = 0; i < 4; ++i)
    partial[share][i][lane_id()] = {scores[4 * i], scores[4 * i + 1], scores[4 * i + 2], scores[4 * i + 3]};
  sync_threads(barrier, 32 * SHARERS);
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    float4 sum = {};
#pragma unroll
    for (int other = 0; other < SHARERS; ++other) {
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
  const int group = ROWS > 16 ? warp_id() / SHARERS : 0, share = warp_id() % u32(SHARERS);
  const int first_row = 16 * group;
  await_earlier_kernels();

  Plan<KEYS> plan;
  plan.start(args);
  if (threadIdx.x == 0) plan.clear_slots(args);
  int buffer = 0;
  for (Segment segment; plan.next(args, segment);) {
    if (threadIdx.x == 0) plan.record(args, segment);
    shared.tiles[buffer].fetch(pool, look_up(args, pool, segment, segment.begin));
    Place next = look_up(args, pool, segment, segment.begin + 1);
    u32 q[SCORE_STEPS][4];
    load_queries(q, args, segment, first_row, share);
    const int doubtful_key = args.first_doubtful_key(segment);
    Softmax softmax;
    float out[8 * OUT_STEPS] = {}, factors[2];

    for (int index = segment.begin; index < segment.end; ++index, buffer ^= 1) {
      await_copies();
      __syncthreads();  // this tile is whole, and nobody reads the last one any more
      if (index + 1 < segment.end) shared.tiles[buffer ^ 1].fetch(pool, next);
      next = look_up(args, pool, segment, index + 2);
      if (ROWS > 16 && first_row >= segment.rows) continue;

      const u32 present = SPARSE ? args.present_keys(pool, segment, index * KEYS) : ALL_LANES;
      float scores[16] = {};
      shared.tiles[buffer].score(scores, q, share);
      add_shares(scores, shared.partial_scores[group], share, 1 + group);
#pragma unroll
      for (float& score : scores) score *= args.scale * pool.scale * LOG2_E;
      if (SPARSE) {
        if (~present) mask_scores(scores, 0, present), mask_scores(scores, 1, present);
      } else if ((index + 1) * KEYS > doubtful_key) {
#pragma unroll
        for (int half = 0; half < 2; ++half)
          mask_scores(scores, half, args.visible_keys(segment, first_row + fragment_row(half), index * KEYS));
      }
      softmax.update<true>(scores, factors);
      if (changes_any_row(factors)) scale_rows(out, factors);
      shared.tiles[buffer].mix(out, scores, share);
    }

    const auto store_lse = [&](int row, float lse) {
      if (share == 0) args.store_lse(segment, first_row + row, lse);
    };
    softmax.normalise(out, store_lse, pool.scale);
    Tile::store(args, segment, first_row, share, out);
  }
}
