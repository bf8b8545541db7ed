// All of the prolog that is not a product.
//
// prolog_rows   two blocks a token add up the first product's parts, scale and round them, and normalise.
//               One leaves c, perhaps as int8; the other rotates the rope and writes the cache.
// prolog_heads  a warp scales, rounds and rotates one head of one token, where cuBLAS made the second product
//
// Parameters: those of pool.cuh and rope.cuh; T; HIDDEN, Q_RANK (0: c is x) and NOPE; DQ_T, DKV_T and UQ_T,
// the types of the matrices; SPLITS, the parts to load at once.
// Shared memory: one rope part. Limits: ROPE up to 2 * THREADS.
#include "gemm/block_row.cuh"
#include "cache/pool.cuh"
#include "common/rope.cuh"

constexpr int C_WIDTH = Q_RANK ? Q_RANK : HIDDEN, KV_WIDTH = LATENT + ROPE;

struct RowsArgs {
  GemmSums q, kv;
  Matrix x, cos, sin;
  Floats gamma_q, gamma_kv, smooth;
  QuantisedRows c;
  Matrix plain_c;  // beside an int8 one, if it has data
  Integers slots;
  float q_eps, kv_eps, latent_factor;
  int settled;  // only the sums are still being written: the kernel before is ours, and released all other writes to us
};

struct HeadsArgs {
  Tensor sums, q_nope, q_rope;  // q_nope has no data where the sums serve as they are
  Matrix cos, sin;
  const float *token_scales, *channel_scales, *factors;
  i64 rows, heads;
};

DEVICE void make_c(const RowsArgs& args, i64 token) {
  Row<C_WIDTH> c, gamma, smooth;
  if constexpr (same<UQ_T, int8>) smooth.load(args.smooth, 1.f);
  if constexpr (Q_RANK > 0) {
    gamma.load(args.gamma_q, 1.f);
    c.finish<DQ_T, SPLITS>(args.q, token);
    c.normalise<C_WIDTH>(gamma, args.q_eps);
  } else {
    c.load(args.x.at(token));
    pdl_wait();
  }
  if constexpr (same<UQ_T, int8>) {
    if (args.plain_c.data) c.store<T>({args.plain_c}, token);
    c.for_each([&](float& value, int, int octet, int i) { value *= smooth.octets[octet][i]; });
  }
  c.store<UQ_T>(args.c, token);
}

DEVICE void write_cache(const RowsArgs& args, const Pool& pool, i64 token) {
  __shared__ float rope[most(ROPE, 1)];
  const int pair = THREADS - 1 - threadIdx.x;  // the last warps have the least else to do
  const Place place = pool.find(args.slots.at(token));
  Row<KV_WIDTH> kv, gamma;
  Angles<1> angles;
  if (pair < ROPE / 2) angles.load(args.cos.at(token), args.sin.at(token), pair);
  gamma.load<LATENT>(args.gamma_kv, 0.f);
  kv.finish<DKV_T, SPLITS>(args.kv, token);
  if (!place.exists()) return;

  kv.for_each([&](float& value, int column, int, int) {
    if (column >= LATENT && column < KV_WIDTH) rope[column - LATENT] = value;
  });
  kv.normalise<LATENT>(gamma, args.kv_eps, args.latent_factor);  // whose barriers also publish `rope`
#pragma unroll
  for (int octet = 0; octet < kv.OCTETS; ++octet)
    if (kv.column(octet) / 256 * 256 < LATENT) pool.store_latent(place, kv.column(octet), kv.octets[octet]);
  if (pair < ROPE / 2) {
    float first[1] = {rope[first_of(pair)]}, second[1] = {rope[second_of(pair)]};
    angles.rotate(first, second);
    char* to = pool.rope.at(place.page, place.row) + pair * sizeof(ROPE_T);
    store_floats<ROPE_T, POOL_ALIGN>(to, {pool.unscaled(rounded<T>(first[0]))});
    store_floats<ROPE_T, POOL_ALIGN>(to + ROPE / 2 * sizeof(ROPE_T), {pool.unscaled(rounded<T>(second[0]))});
  }
}

extern "C" __global__ void __launch_bounds__(THREADS)
prolog_rows(const __grid_constant__ RowsArgs args, const __grid_constant__ Pool pool) {
  if (!args.settled) await_earlier_kernels();
  else if (threadIdx.x == THREADS - 1) release_to_next_kernel();  // which reads its weights early
  if (blockIdx.x % 2) write_cache(args, pool, blockIdx.x / 2);
  else make_c(args, blockIdx.x / 2);
}

extern "C" __global__ void __launch_bounds__(THREADS) prolog_heads(const __grid_constant__ HeadsArgs args) {
  await_earlier_kernels();
  const u32 row = blockIdx.x * (THREADS / 32) + warp_id(), token = row / u32(args.heads), head = row % u32(args.heads);
  if (row >= args.rows) return;
  const float factor = (same<UQ_T, int8> ? args.token_scales[token] : 1.f) * (args.factors ? args.factors[token] : 1.f);
  const auto query = [&](int column) {
    const char* sums = args.sums.at(token, head);
    if constexpr (same<UQ_T, int8>)
      return rounded<T>(reinterpret_cast<const int*>(sums)[column] * factor *
                        args.channel_scales[head * (NOPE + ROPE) + column]);
    else return rounded<T>(widen(reinterpret_cast<const T*>(sums)[column]) * factor);
  };

  if (args.q_nope.data) {
    float values[ceil_div(NOPE, 32)];
#pragma unroll
    for (int i = 0; 32 * i < NOPE; ++i) values[i] = query(min(32 * i + lane_id(), NOPE - 1));
#pragma unroll
    for (int i = 0; 32 * i < NOPE; ++i)
      if (32 * i + lane_id() < NOPE)
        reinterpret_cast<T*>(args.q_nope.at(token, head))[32 * i + lane_id()] = narrow<T>(values[i]);
  }
  for (int pair = lane_id(); pair < ROPE / 2; pair += 32) {
    Angles<1> angles;
    angles.load(args.cos.at(token), args.sin.at(token), pair);
    float first[1] = {query(NOPE + first_of(pair))}, second[1] = {query(NOPE + second_of(pair))};
    angles.rotate(first, second);
    T* to = reinterpret_cast<T*>(args.q_rope.at(token, head));
    to[pair] = narrow<T>(first[0]), to[pair + ROPE / 2] = narrow<T>(second[0]);
  }
}
