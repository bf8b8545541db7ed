// What follows the indexer's projections, where an engine does those itself. Sixteen lanes take one head of a query, or
// a key, to which they first apply LayerNorm. They apply RoPE to its first columns, and round it to fp8 under a scale
// that is a power of two, as in training. A query's scale goes into its weight, and a key goes to the cache.
//
// Limits: the cache's format is fp8_index, and all rows are aligned to 16 bytes.
// Parameters: those of pool.cuh and rope_table.cuh; T (the projections' type); THREADS.
#include "cache/pool.cuh"
#include "common/rope_table.cuh"

constexpr int LANES = LATENT / 8;
static_assert(LANES == 16 && GROUP == LATENT && ROTATED <= LATENT);

struct IndexNormRopeArgs {
  Tensor q;
  Matrix keys, weights;
  char* q_out;         // dense, as is weights_out
  float* weights_out;
  Floats gamma, beta;
  RopeTable table;
  Integers slots;
  int tokens, heads;
  int slotted;  // the tokens after these have no slot
  float eps;
};

// All lanes must call this.
DEVICE void layer_norm(Vec8& values, const IndexNormRopeArgs& args, int column, bool wanted) {
  Vec8 gamma, beta;
  args.gamma.load<LATENT>(gamma, column, 1.f), args.beta.load<LATENT>(beta, column, 0.f);
  float sum = 0.f, squares = 0.f;
#pragma unroll
  for (float value : values) sum += value;
  const float mean = warp_reduce_sum<LANES>(sum) / LATENT;
#pragma unroll
  for (float value : values) squares += (value - mean) * (value - mean);
  const float factor = rsqrtf(warp_reduce_sum<LANES>(squares) / LATENT + args.eps);
#pragma unroll
  for (int i = 0; i < 8; ++i) values[i] = wanted ? (values[i] - mean) * factor * gamma[i] + beta[i] : values[i];
}

extern "C" __global__ void __launch_bounds__(THREADS)
index_norm_rope(const __grid_constant__ IndexNormRopeArgs args, const __grid_constant__ Pool pool) {
  // A token has a row for each head, and then one for its key.
  const u32 row = blockIdx.x * (THREADS / LANES) + threadIdx.x / LANES, each = args.heads + 1;
  const u32 token = min(row / each, args.tokens - 1), head = row % each;
  const int column = threadIdx.x % LANES * 8;
  const bool is_key = head == args.heads;
  pdl_wait();

  Vec8 values;
  load_vec8<T, LATENT, 16>(values, is_key ? args.keys.at(token) : args.q.at(token, head), column);
  const float weight = is_key ? 0.f : to_float(reinterpret_cast<const T*>(args.weights.at(token))[head]);
  const RowLocation location = is_key && token < args.slotted ? pool.find(args.slots.at(token)) : NO_ROW;
  const LaneAngles angles(args.table, token, column);
  if (warp_any(is_key)) layer_norm(values, args, column, is_key);
  angles.rotate(values);
  const float scale[1] = {quantise_e8m0(values, __uint_as_float(warp_reduce_max<LANES>(amax_bits(values))))};

  if (row / each >= args.tokens) return;
  if (!is_key) {
    const i64 index = row - token;
    store_vec8<LATENT_T, LATENT, 8>(args.q_out + index * LATENT, column, values);
    if (column == 0) args.weights_out[index] = weight * scale[0];
  } else if (location.exists()) {
    store_vec8<LATENT_T, LATENT, POOL_ALIGN>(pool.latent.at(location.page, location.row), column, values);
    if (column == 0) store_floats<SCALE_T, POOL_ALIGN>(pool.scales.at(location.page, location.row), scale);
  }
}
