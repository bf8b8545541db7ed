// What follows the projections that an engine does itself, in one launch. Its blocks have three roles, in this order:
//
//   1. only in norm_rope_absorb: tiles of head_gemm.cuh multiply the queries' nope part by w_uk
//   2. a warp applies RMSNorm to one token's latent, and writes it to the KV cache
//   3. ROPE / 8 lanes apply RoPE to one head of a query, in place, or to a key, which they write to the KV cache
//
// Limits: all rows are aligned to 16 bytes.
// Parameters: those of pool.cuh, rope_table.cuh and head_gemm.cuh.
#include "cache/pool.cuh"
#include "common/rope_table.cuh"
#include "gemm/head_gemm.cuh"

struct NormRopeArgs {
  Tensor q_rope;
  Matrix kv;            // [tokens, latent | RoPE]
  Matrix latent, rope;  // if not null, these also get what the cache gets
  Floats gamma;
  RopeTable table;
  Integers slots;
  int tokens, heads;
  int slotted;  // the tokens after these have no slot
  float eps;

  DEVICE RowLocation location(const Pool& pool, int token) const {
    return token < slotted ? pool.find(slots.at(token)) : NO_ROW;
  }
};

DEVICE void normalise(const NormRopeArgs& args, const Pool& pool, int token) {
  constexpr int VECS = ceil_div(LATENT, 256);
  if (token >= args.tokens) return;
  Vec8 values[VECS] = {}, gamma[VECS];
  float squares = 0.f;
#pragma unroll
  for (int vec = 0; vec < VECS; ++vec) {
    const int column = 256 * vec + 8 * lane_id();
    if (column < LATENT) load_vec8<T, LATENT, 16>(values[vec], args.kv.at(token), column);
    args.gamma.load<LATENT>(gamma[vec], column, 0.f);
  }
  const RowLocation location = args.location(pool, token);
#pragma unroll
  for (int i = 0; i < 8 * VECS; ++i) squares += values[i / 8][i % 8] * values[i / 8][i % 8];
  const float factor = rsqrtf(warp_reduce_sum<32>(squares) / LATENT + args.eps);
#pragma unroll
  for (int vec = 0; vec < VECS; ++vec) {
    const int column = 256 * vec + 8 * lane_id();
#pragma unroll
    for (int i = 0; i < 8; ++i)
      values[vec][i] = column < LATENT ? round_to<T>(values[vec][i] * factor * gamma[vec][i]) : 0.f;
    if (args.latent.data && column < LATENT) store_vec8<T, LATENT, 16>(args.latent.at(token), column, values[vec]);
    if (location.exists()) pool.store_latent(location, column, values[vec]);
  }
}

// A token has a row for each head, and then one for its key.
DEVICE void rotate(const NormRopeArgs& args, const Pool& pool, u32 row) {
  const u32 each = args.heads + 1, token = min(row / each, args.tokens - 1), head = row % each;
  const int column = threadIdx.x % (ROPE / 8) * 8;
  const bool is_key = head == args.heads, exists = row / each < args.tokens;
  char* source = is_key ? args.kv.at(token) + LATENT * sizeof(T) : args.q_rope.at(token, head);
  Vec8 values = {};
  if (exists) load_vec8<T, ROPE, 16>(values, source, column);
  const RowLocation location = is_key ? args.location(pool, token) : NO_ROW;
  LaneAngles(args.table, token, column).rotate(values);
  if (!exists) return;
  if (!is_key || args.rope.data) store_vec8<T, ROPE, 16>(is_key ? args.rope.at(token) : source, column, values);
  if (!location.exists()) return;
#pragma unroll
  for (float& value : values) value = pool.unscaled(round_to<T>(value));
  store_vec8<ROPE_T, ROPE, POOL_ALIGN>(pool.rope.at(location.page, location.row), column, values);
}

DEVICE void normalise_or_rotate(const NormRopeArgs& args, const Pool& pool, u32 block) {
  const u32 norm_blocks = ceil_div(args.tokens, THREADS / 32);
  pdl_wait();
  if (block < norm_blocks) normalise(args, pool, block * (THREADS / 32) + warp_id());
  else rotate(args, pool, (block - norm_blocks) * (8 * THREADS / ROPE) + threadIdx.x / (ROPE / 8));
}

extern "C" __global__ void __launch_bounds__(THREADS)
norm_rope(const __grid_constant__ NormRopeArgs args, const __grid_constant__ Pool pool) {
  normalise_or_rotate(args, pool, blockIdx.x);
}

extern "C" __global__ void __launch_bounds__(THREADS)
norm_rope_absorb(const __grid_constant__ NormRopeArgs args, const __grid_constant__ Pool pool,
                 const __grid_constant__ HeadGemm gemm) {
  const u32 tiles = OUTER / COLUMNS * gemm.heads * ceil_div(gemm.tokens, TOKENS);
  if (blockIdx.x >= tiles) return normalise_or_rotate(args, pool, blockIdx.x - tiles);
  const HeadTile tile(gemm, blockIdx.x);
  tile.prefetch();
  pdl_wait();
  tile.multiply();
}
