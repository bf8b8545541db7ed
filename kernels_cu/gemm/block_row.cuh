// One token's row in the registers of a block, eight adjacent columns per thread: the work between two GEMMs.
//
// Parameters: T, the type to which rows are rounded.
#pragma once
#include "common/numbers.cuh"

// The input of the next GEMM: [tokens, width] of T, or of int8 with a scale per token.
struct QuantisedRows {
  Matrix rows;
  float* scales;
};

// The raw split-K accumulators of a GEMM, and the scales and bias that are still to be applied.
struct GemmSums {
  Tensor sums;  // [splits, tokens, width], float32 or int32, in rows that are aligned to 16 bytes
  i64 splits;
  const float* token_scales;  // only for an int8 GEMM, as are channel_scales
  Floats channel_scales, bias;
};

template <int WIDTH> struct Row {
  static constexpr int VECS = ceil_div(WIDTH, 8 * THREADS);
  Vec8 vecs[VECS];

  static DEVICE int column(int vec) { return 8 * (vec * THREADS + threadIdx.x); }

  // visit(value, column, vec, i) for each value, those past WIDTH included.
  template <class Visit> DEVICE void for_each(Visit visit) {
#pragma unroll
    for (int vec = 0; vec < VECS; ++vec)
#pragma unroll
      for (int i = 0; i < 8; ++i) visit(vecs[vec][i], column(vec) + i, vec, i);
  }

  template <int COUNT = WIDTH> DEVICE void load(const Floats& vector, float fallback) {
#pragma unroll
    for (int vec = 0; vec < VECS; ++vec) vector.load<COUNT>(vecs[vec], column(vec), fallback);
  }

  DEVICE void load(const char* row) {
    for_each([](float& value, int, int, int) { value = 0.f; });
#pragma unroll
    for (int vec = 0; vec < VECS; ++vec)
      if (column(vec) < WIDTH) load_vec8<T, WIDTH, WIDTH % 8 ? sizeof(T) : 16>(vecs[vec], row, column(vec));
  }

  // Waits for the GEMM, whose weights have type Weight, then sums its splits (UNROLL loads at a time), applies scales
  // and bias, and rounds to T.
  template <class Weight, int UNROLL> DEVICE void load_gemm_result(const GemmSums& gemm, i64 token) {
    using Sum = conditional_t<is_same<Weight, int8>, int, float>;
    Row channels, bias;
    channels.load(gemm.channel_scales, 1.f), bias.load(gemm.bias, 0.f);
    pdl_wait_only();
    const float of_token = is_same<Weight, int8> ? gemm.token_scales[token] : 1.f;
    Sum sums[VECS][8] = {};
#pragma unroll 1
    for (int first = 0; first < gemm.splits; first += UNROLL) {
      Vector<Sum, 8, 16> loaded[VECS * UNROLL] = {};
#pragma unroll
      for (int i = 0; i < VECS * UNROLL; ++i) {
        const int split = first + i / VECS, start = column(i % VECS);
        const uint4* from = reinterpret_cast<const uint4*>(gemm.sums.at(split, token) + 4 * start);
        if (split < gemm.splits && start < WIDTH) loaded[i].words[0] = from[0], loaded[i].words[1] = from[1];
      }
#pragma unroll
      for (int i = 0; i < 8 * VECS * UNROLL; ++i) sums[i / 8 % VECS][i % 8] += loaded[i / 8].items[i % 8];
    }
    for_each([&](float& value, int column, int vec, int i) {
      value = __fmul_rn(sums[vec][i] * of_token, channels.vecs[vec][i]) + bias.vecs[vec][i];
      value = column < WIDTH ? round_to<T>(value) : 0.f;
    });
  }

  // RMSNorm over the first COUNT columns. The others become zeros.
  template <int COUNT> DEVICE void rms_norm(const Row& gamma, float eps, float factor = 1.f) {
    float squares = 0.f;
    for_each([&](float& value, int column, int, int) { squares += column < COUNT ? value * value : 0.f; });
    const float rms = sqrtf(block_sum(squares) / COUNT + eps);
    for_each([&](float& value, int column, int vec, int i) {
      value = column < COUNT ? round_to<T>(value / rms * (gamma.vecs[vec][i] * factor)) : 0.f;
    });
  }

  // Stores the row as the input of a GEMM whose weights have type Weight: for int8, it is quantised.
  template <class Weight> DEVICE void store(const QuantisedRows& to, i64 token) {
    if constexpr (is_same<Weight, int8>) {
      u32 amax = 0;
#pragma unroll
      for (const Vec8& vec : vecs) amax = max(amax, amax_bits(vec));
      amax = block_max(amax);
      float scale;
#pragma unroll
      for (Vec8& vec : vecs) scale = quantise<int8>(vec, __uint_as_float(amax));
      if (threadIdx.x == 0) to.scales[token] = scale;
    }
    constexpr int ALIGN = WIDTH % 8 ? sizeof(Weight) : min_of<int>(8 * sizeof(Weight), 16);
#pragma unroll
    for (int vec = 0; vec < VECS; ++vec)
      if (column(vec) < WIDTH) store_vec8<Weight, WIDTH, ALIGN>(to.rows.at(token), column(vec), vecs[vec]);
  }
};
