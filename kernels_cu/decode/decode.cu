// Decode on the tensor cores of any GPU from sm_80 up, for every cache format and page size.
//
// A persistent block takes its segments from decode_plan.cuh, and runs ROWS (16, 32 or 64) query rows against tiles of
// 32 cached rows. Each 16 query rows are shared by four warps (two with 64 rows), so that queries and output both fit
// in registers. Each of these warps computes Q K^T over its slice of the columns; they sum their scores through shared
// memory; each repeats the small softmax; and each computes P V for its slice of the output's columns. Tiles are
// double-buffered with cp.async: see tile_sm80.cuh, or with NARROW narrow_tile_sm80.cuh.
//
// With 64 rows, shared memory could not deliver the values four times. There the two warps each take the softmax of
// eight rows, the weights P go through shared memory, and each warp computes an eighth of the columns for all rows.
//
// Shared memory: two tiles of 32 rows of LATENT + ROPE columns, rounded up to 64, and 2 KB per warp: up to 96 KB.
// Limits: widths are multiples of 16, up to 512 + 128; T has 16 bits.
// Parameters: those of decode_args.cuh; NARROW (8-bit rows stay 8-bit in shared memory); CLUSTER (1); THREADS;
// SHARED_BYTES.
#include "decode/decode_plan.cuh"
#include "common/rows_sm80.cuh"

constexpr int SLICES = ROWS == 64 ? 2 : 4;              // warps that share 16 query rows
constexpr int HALVES = ROWS == 64 ? 1 : 2;              // of those rows, whose softmax a warp takes
constexpr int KEYS = 32, ROW_THREADS = THREADS / KEYS;  // threads that load one row
static_assert(THREADS == ROWS / 16 * SLICES * 32 && CLUSTER == 1);

// Starts the copy of a row's latent or RoPE part. This thread takes every ROW_THREADS-th 16 bytes, from number
// `thread_in_row`, whose destination is `to`. is_due(byte) says which of those copies to start.
template <int BYTES, int PITCH, class IsDue>
DEVICE void copy_part(u32 to, const Tensor& part, RowLocation location, int thread_in_row, IsDue is_due) {
  const char* from = part.at(max(location.page, 0), location.row) + u32(16 * thread_in_row);
#pragma unroll
  for (int first = 0; first < BYTES; first += 16 * ROW_THREADS)
    if (is_due(first) && (first + 16 * ROW_THREADS <= BYTES || first + 16 * thread_in_row < BYTES))
      cp_async_16(in_tile<PITCH>(to, first, threadIdx.x / ROW_THREADS), from + first, location.exists());
}

#if NARROW
#include "decode/narrow_tile_sm80.cuh"
#else
#include "decode/tile_sm80.cuh"
#endif

// In one burst a tile's copies hold a warp up. With 16 rows a second block fills that gap.
constexpr int LOAD_STEPS = !Tile::IS_COPIED || ROWS == 16 ? 1 : ROWS == 32 ? 2 : 3;

struct Shared {
  Tile tiles[2];
  float4 partial_scores[ROWS / 16][SLICES][4][32];  // [row group][slice][register / 4][lane]
};
static_assert(sizeof(Shared) == SHARED_BYTES);

// The key of a tile whose row this thread helps to load.
DEVICE int own_key(int tile) { return tile * KEYS + threadIdx.x / ROW_THREADS; }

// Where a warp takes the softmax of one half, that becomes its first.
DEVICE void load_queries(u32 (&q)[QK_STEPS][4], const DecodeArgs& args, const Segment& segment, int first_row,
                         int slice) {
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const int row = first_row + fragment_row(HALVES == 1 ? half ^ slice : half);
    const int global_row = args.first_row(segment) + row;
    Tile::load_queries(q, half, args.row_of(args.q_latent, global_row), args.row_of(args.q_rope, global_row),
                       row < segment.rows, slice);
  }
}

#if ROWS < 64
// Sums the slices' scores. All the warps add the same pairs, so they go on with identical scores.
DEVICE void reduce_scores(float (&scores)[16], float4 (&partial)[SLICES][4][32], int slice, int barrier) {
#pragma unroll
  for (int i = 0; i < 4; ++i)
    partial[slice][i][lane_id()] = {scores[4 * i], scores[4 * i + 1], scores[4 * i + 2], scores[4 * i + 3]};
  named_barrier_sync(barrier, 32 * SLICES);
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const auto plus = [](float4 a, float4 b) { return float4{a.x + b.x, a.y + b.y, a.z + b.z, a.w + b.w}; };
    const auto of = [&](int other) { return partial[slice ^ other][i][lane_id()]; };
    const float4 own = {scores[4 * i], scores[4 * i + 1], scores[4 * i + 2], scores[4 * i + 3]};
    const float4 sum = plus(plus(own, of(1)), plus(of(2), of(3)));
    scores[4 * i] = sum.x, scores[4 * i + 1] = sum.y, scores[4 * i + 2] = sum.z, scores[4 * i + 3] = sum.w;
  }
}

// The output of the warp's own 16 rows, for its slice of the columns.
struct Output {
  float out[8 * PV_STEPS] = {};

  DEVICE void add(Shared&, const Tile& tile, const float (&weights)[16], const float (&rescale)[2], int, int slice,
                  bool is_idle) {
    if (is_idle) return;
    if (changes_any_row(rescale)) scale_rows(out, rescale);
    tile.pv(out, weights, slice);
  }

  DEVICE void store(Shared&, const DecodeArgs& args, const Segment& segment, const float (&factors)[2],
                    int group, int slice) {
    scale_rows(out, factors);
    Tile::store(args, segment, 16 * group, slice, out);
  }
};
#else
// Gives the second half of the scores to the other warp, and adds what that gives to the first.
DEVICE void reduce_scores(float (&scores)[16], float4 (&partial)[SLICES][4][32], int slice, int barrier) {
#pragma unroll
  for (int i = 0; i < 2; ++i)
    partial[slice][i][lane_id()] = {scores[8 * i + 2], scores[8 * i + 3], scores[8 * i + 6], scores[8 * i + 7]};
  named_barrier_sync(barrier, 32 * SLICES);
#pragma unroll
  for (int i = 0; i < 2; ++i) {
    const float4 theirs = partial[slice ^ 1][i][lane_id()];
    float* own = &scores[8 * i];
    own[0] += theirs.x, own[1] += theirs.y, own[4] += theirs.z, own[5] += theirs.w;
    own[2] = own[3] = own[6] = own[7] = 0.f;
  }
}

// The output of all rows, for an eighth of the columns. A warp sends its rows' weights and factors through the half of
// its partial scores that is unused.
struct Output {
  static constexpr int GROUPS = ROWS / 16, WEIGHTS = 2, FACTORS = 3;
  float out[GROUPS][8 * PV_STEPS] = {};

  static DEVICE float* sent(Shared& shared, int group, int slice, int what) {
    return reinterpret_cast<float*>(shared.partial_scores[group][slice][what]);
  }

  // Has a barrier.
  DEVICE void scale(Shared& shared, float own, int group, int slice) {
    sent(shared, group, 0, FACTORS)[2 * lane_id() + slice] = own;
    if (!warp_any(__syncthreads_or(own != 1.f))) return;  // the vote tells ptxas that the warp stays together
#pragma unroll
    for (int each = 0; each < GROUPS; ++each) {
      const float2 both = reinterpret_cast<const float2*>(sent(shared, each, 0, FACTORS))[lane_id()];
      if (const float factors[2] = {both.x, both.y}; changes_any_row(factors)) scale_rows(out[each], factors);
    }
  }

  DEVICE void add(Shared& shared, const Tile& tile, const float (&weights)[16], const float (&rescale)[2], int group,
                  int slice, bool) {
    u32* matrices = reinterpret_cast<u32*>(sent(shared, group, slice, WEIGHTS));  // of 8 rows by 8 keys
#pragma unroll
    for (int i = 0; i < KEYS / 8; ++i) matrices[32 * i + lane_id()] = pack<T>(weights[4 * i], weights[4 * i + 1]);
    scale(shared, rescale[0], group, slice);
    const auto address = [&](int each, int step) {
      return shared_address(sent(shared, each, lane_id() / 8 % 2, WEIGHTS)) + (2 * step + lane_id() / 16) * 128 +
             lane_id() % 8 * 16;
    };
    tile.pv(out, address, 2 * group + slice);
  }

  DEVICE void store(Shared& shared, const DecodeArgs& args, const Segment& segment, const float (&factors)[2],
                    int group, int slice) {
    __syncthreads();  // no warp reads the last tile's factors any more
    scale(shared, factors[0], group, slice);
#pragma unroll
    for (int each = 0; each < GROUPS; ++each) Tile::store(args, segment, 16 * each, 2 * group + slice, out[each]);
  }
};
#endif

extern "C" __global__ void __launch_bounds__(THREADS, 1)
decode(const __grid_constant__ DecodeArgs args, const __grid_constant__ Pool pool) {
  extern __shared__ __align__(128) u8 memory[];
  Shared& shared = *reinterpret_cast<Shared*>(memory);
  const int group = ROWS > 16 ? warp_id() / SLICES : 0, slice = warp_id() % u32(SLICES);
  const int first_row = 16 * group, softmax_row = HALVES == 1 ? first_row + 8 * slice : first_row;
  pdl_wait();

  Plan<KEYS> plan;
  plan.start(args);
  if (threadIdx.x == 0) plan.clear_splits(args);
  int buffer = 0;
  for (Segment segment; plan.next(args, segment);) {
    if (threadIdx.x == 0) plan.record_split(args, segment);
    RowLocation next = args.find(pool, segment, own_key(segment.begin + 1));
    shared.tiles[buffer].load(args.pool_at(pool, segment, segment.begin * KEYS),
                              args.find(pool, segment, own_key(segment.begin)), no_hoist(threadIdx.x % ROW_THREADS));
    u32 q[QK_STEPS][4];
    load_queries(q, args, segment, first_row, slice);
    const int mask_from = args.first_masked_key(segment);
    const bool is_idle = ROWS > 16 && first_row >= segment.rows;
    Softmax softmax;
    Output output;

    for (int index = segment.begin; index < segment.end; ++index, buffer ^= 1) {
      cp_async_wait_all();
      __syncthreads();  // this tile has arrived, and no warp reads the previous one any more
      // After the last tile, a load in steps writes zeros, which spares them a branch.
      const bool has_next = index + 1 < segment.end;
      const int thread_in_row = no_hoist(threadIdx.x % ROW_THREADS);
      const auto load_next = [&](int step) {
        if (step < LOAD_STEPS && (has_next || LOAD_STEPS > 1))
          shared.tiles[buffer ^ 1].load(args.pool_at(pool, segment, (index + 1) * KEYS), has_next ? next : NO_ROW,
                                        thread_in_row, step, LOAD_STEPS);
      };
      load_next(0);

      // A look-up is a load between two divisions, so it is started early.
      const TableEntry entry = args.fetch(pool, segment, own_key(index + 2));
      const TableEntry slot = SPARSE ? args.fetch(pool, segment, index * KEYS + lane_id()) : TableEntry{};
      float scores[16] = {}, rescale[2] = {1.f, 1.f};
      if (!is_idle) shared.tiles[buffer].qk(scores, q, slice);
      load_next(1);
      reduce_scores(scores, shared.partial_scores[group], slice, 1 + group);
      load_next(2);
#pragma unroll
      for (float& score : scores) score *= args.scale * pool.scale * LOG2_E;
      if (SPARSE) {
        const RowLocation key = args.locate(pool, segment, index * KEYS + lane_id(), slot);
        const u32 present = __ballot_sync(FULL_MASK, key.exists());
        if (~present) mask_scores(scores, 0, present), mask_scores(scores, 1, present);
      } else if ((index + 1) * KEYS > mask_from) {
#pragma unroll
        for (int half = 0; half < HALVES; ++half)
          mask_scores(scores, half, args.visible_keys(segment, softmax_row + fragment_row(half), index * KEYS));
      }
      softmax.update<true>(scores, rescale);
      next = args.locate(pool, segment, own_key(index + 2), entry);
      output.add(shared, shared.tiles[buffer], scores, rescale, group, slice, is_idle);
    }
    cp_async_wait_all();

    float factors[2] = {};
    finish_rows<HALVES>(args, segment, softmax_row, softmax, factors, HALVES == 1 || slice == 0);
    output.store(shared, args, segment, {factors[0] * pool.scale, factors[1] * pool.scale}, group, slice);
  }
}
