// The parts of the prolog that are not GEMMs. Here c is the query's low-rank latent, the input of the up-projection.
//
//   prolog_rows   two blocks per token sum the down-projection's splits, scale and round them, and apply RMSNorm.
//                 One writes c, in int8 if w_uq is; the other applies RoPE to the key and writes the KV cache.
//   prolog_heads  after an unfused up-projection, HEAD_LANES lanes scale and round a token's head, and apply RoPE
//
// Shared memory: the RoPE columns of one key, and a reduction's. Limits: ROPE up to 2 * THREADS.
// Parameters: those of pool.cuh and rope.cuh; T (the activations' type); HIDDEN, Q_RANK (if 0, c is x) and NOPE; DQ_T,
// DKV_T and UQ_T (the weights' types); SPLITS (how many splits are loaded at once); THREADS; HEAD_LANES (32, or
// fewer if the widths allow eight columns at once).
#include "gemm/block_row.cuh"
#include "cache/pool.cuh"
#include "common/rope.cuh"

constexpr int C_WIDTH = Q_RANK ? Q_RANK : HIDDEN, KV_WIDTH = LATENT + ROPE;

struct RowsArgs {
  GemmSums q, kv;
  Matrix x, cos, sin;
  Floats gamma_q, gamma_kv, smooth;
  QuantisedRows c;
  Matrix plain_c;  // if not null, also gets c in T when `c` is int8
  Integers slots;
  float q_eps, kv_eps, latent_factor;
  int fenced;  // the previous kernel is ours and has fenced all earlier writes: only the sums need the PDL wait
};

struct HeadsArgs {
  Tensor sums, q_nope, q_rope;  // q_nope is null where the sums can be used as they are
  Matrix cos, sin;
  const float *token_scales, *channel_scales, *factors;
  i64 rows, heads;
};

DEVICE void make_c(const RowsArgs& args, i64 token) {
  Row<C_WIDTH> c, gamma, smooth;
  if constexpr (is_same<UQ_T, int8>) smooth.load(args.smooth, 1.f);
  if constexpr (Q_RANK > 0) {
    gamma.load(args.gamma_q, 1.f);
    c.load_gemm_result<DQ_T, SPLITS>(args.q, token);
    c.rms_norm<C_WIDTH>(gamma, args.q_eps);
  } else {
    c.load(args.x.at(token));
    pdl_wait_only();
  }
  if constexpr (is_same<UQ_T, int8>) {
    if (args.plain_c.data) c.store<T>({args.plain_c}, token);
    c.for_each([&](float& value, int, int vec, int i) { value *= smooth.vecs[vec][i]; });
  }
  c.store<UQ_T>(args.c, token);
}

DEVICE void write_cache(const RowsArgs& args, const Pool& pool, i64 token) {
  __shared__ float rope[max_of(ROPE, 1)];
  const int pair = THREADS - 1 - threadIdx.x;  // the last warps have the least else to do
  const RowLocation location = pool.find(args.slots.at(token));
  Row<KV_WIDTH> kv, gamma;
  Angles<1> angles;
  if (pair < ROPE / 2) angles.load(args.cos.at(token), args.sin.at(token), pair);
  gamma.load<LATENT>(args.gamma_kv, 0.f);
  kv.load_gemm_result<DKV_T, SPLITS>(args.kv, token);
  if (!location.exists()) return;

  kv.for_each([&](float& value, int column, int, int) {
    if (column >= LATENT && column < KV_WIDTH) rope[column - LATENT] = value;
  });
  kv.rms_norm<LATENT>(gamma, args.kv_eps, args.latent_factor);  // its barriers also publish `rope`
#pragma unroll
  for (int vec = 0; vec < kv.VECS; ++vec)
    if (kv.column(vec) / 256 * 256 < LATENT) pool.store_latent(location, kv.column(vec), kv.vecs[vec]);
  if (pair < ROPE / 2) {
    float first[1] = {rope[first_of(pair)]}, second[1] = {rope[second_of(pair)]};
    angles.rotate(first, second);
    char* to = pool.rope.at(location.page, location.row) + pair * sizeof(ROPE_T);
    store_floats<ROPE_T, POOL_ALIGN>(to, {pool.unscaled(round_to<T>(first[0]))});
    store_floats<ROPE_T, POOL_ALIGN>(to + ROPE / 2 * sizeof(ROPE_T), {pool.unscaled(round_to<T>(second[0]))});
  }
}

extern "C" __global__ void __launch_bounds__(THREADS)
prolog_rows(const __grid_constant__ RowsArgs args, const __grid_constant__ Pool pool) {
  if (!args.fenced) pdl_wait();
  else if (threadIdx.x == THREADS - 1) pdl_fence_and_launch_dependents();  // it reads its weights early
  if (blockIdx.x % 2) write_cache(args, pool, blockIdx.x / 2);
  else make_c(args, blockIdx.x / 2);
}

// Columns that a lane of prolog_heads takes at once.
constexpr int RUN = HEAD_LANES < 32 ? 8 : 1;

// Scaled and rounded, from `column` on.
DEVICE void load_query(float* values, const HeadsArgs& args, u32 token, u32 head, int column, float factor) {
  using Sum = conditional_t<is_same<UQ_T, int8>, int, T>;
  using Sums = Vector<Sum, RUN, 16>;
  const Sums sums = *reinterpret_cast<const Sums*>(args.sums.at(token, head) + column * sizeof(Sum));
  const float* channel_scales = args.channel_scales + head * (NOPE + ROPE) + column;
  const auto scaled = [&](auto sum, int i) {
    if constexpr (is_same<decltype(sum), int>) return sum * factor * channel_scales[i];
    else return to_float(sum) * factor;
  };
#pragma unroll
  for (int i = 0; i < RUN; ++i) values[i] = round_to<T>(scaled(sums.items[i], i));
}

extern "C" __global__ void __launch_bounds__(THREADS) prolog_heads(const __grid_constant__ HeadsArgs args) {
  pdl_wait();
  const u32 row = blockIdx.x * (THREADS / HEAD_LANES) + threadIdx.x / HEAD_LANES;
  const u32 token = row / u32(args.heads), head = row % u32(args.heads);
  if (row >= args.rows) return;
  const float factor =
      (is_same<UQ_T, int8> ? args.token_scales[token] : 1.f) * (args.factors ? args.factors[token] : 1.f);
  const int own = threadIdx.x % HEAD_LANES * RUN;

  if (args.q_nope.data) {
    float values[ceil_div(NOPE, HEAD_LANES * RUN)][RUN];
#pragma unroll
    for (int i = 0; i * HEAD_LANES * RUN < NOPE; ++i)
      if (const int column = i * HEAD_LANES * RUN + own; column < NOPE)
        load_query(values[i], args, token, head, column, factor);
#pragma unroll
    for (int i = 0; i * HEAD_LANES * RUN < NOPE; ++i)
      if (const int column = i * HEAD_LANES * RUN + own; column < NOPE)
        store_floats<T, 16>(args.q_nope.at(token, head) + column * sizeof(T), values[i]);
  }
  for (int pair = own; pair < ROPE / 2; pair += HEAD_LANES * RUN) {
    Angles<RUN> angles;
    angles.load(args.cos.at(token), args.sin.at(token), pair);
    float both[2 * RUN], first[RUN], second[RUN];
    load_query(both, args, token, head, NOPE + first_of(pair), factor);
    load_query(both + RUN, args, token, head, NOPE + (INTERLEAVED ? first_of(pair) + RUN : second_of(pair)), factor);
#pragma unroll
    for (int i = 0; i < RUN; ++i) first[i] = both[first_of(i)], second[i] = both[INTERLEAVED ? second_of(i) : RUN + i];
    angles.rotate(first, second);
    store_floats<T, 16>(args.q_rope.at(token, head) + pair * sizeof(T), first);
    store_floats<T, 16>(args.q_rope.at(token, head) + (pair + ROPE / 2) * sizeof(T), second);
  }
}
