// One token's row in the registers of a block, eight neighbouring columns to a thread, between two products.
//
// Parameters: T, the type to which rows are rounded.
#pragma once
#include "common/numbers.cuh"

// Rows for the next product: [tokens, width] of T, or of int8 with a scale each.
struct QuantisedRows {
  Matrix rows;
  float* scales;
};

// What a product left, and what it still needs.
struct GemmSums {
  Tensor sums;  // [splits, tokens, width], float32 or int32, in rows that are aligned to 16 bytes
  i64 splits;
  const float* token_scales;  // of an int8 product, as are the next
  Floats channel_scales, bias;
};

template <int WIDTH> struct Row {
  static constexpr int OCTETS = ceil_div(WIDTH, 8 * THREADS);
  Octet octets[OCTETS];

  static DEVICE int column(int octet) { return 8 * (octet * THREADS + threadIdx.x); }

  // visit(value, column, octet, i) for each value, those past WIDTH included.
  template <class Visit> DEVICE void for_each(Visit visit) {
#pragma unroll
    for (int octet = 0; octet < OCTETS; ++octet)
#pragma unroll
      for (int i = 0; i < 8; ++i) visit(octets[octet][i], column(octet) + i, octet, i);
  }

  template <int COUNT = WIDTH> DEVICE void load(const Floats& vector, float otherwise) {
#pragma unroll
    for (int octet = 0; octet < OCTETS; ++octet) vector.load<COUNT>(octets[octet], column(octet), otherwise);
  }

  DEVICE void load(const char* row) {
    for_each([](float& value, int, int, int) { value = 0.f; });
#pragma unroll
    for (int octet = 0; octet < OCTETS; ++octet)
      if (column(octet) < WIDTH) load_octet<T, WIDTH, WIDTH % 8 ? sizeof(T) : 16>(octets[octet], row, column(octet));
  }

  // Awaits the product of a Weight matrix, and rounds it. AT_ONCE splits are loaded together.
  template <class Weight, int AT_ONCE> DEVICE void finish(const GemmSums& product, i64 token) {
    using Sum = Either<same<Weight, int8>, int, float>;
    Row channels, bias;
    channels.load(product.channel_scales, 1.f), bias.load(product.bias, 0.f);
    pdl_wait();
    const float of_token = same<Weight, int8> ? product.token_scales[token] : 1.f;
    Sum sums[OCTETS][8] = {};
#pragma unroll 1
    for (int first = 0; first < product.splits; first += AT_ONCE) {
      Vector<Sum, 8, 16> parts[OCTETS * AT_ONCE] = {};
#pragma unroll
      for (int i = 0; i < OCTETS * AT_ONCE; ++i) {
        const int split = first + i / OCTETS, start = column(i % OCTETS);
        const uint4* from = reinterpret_cast<const uint4*>(product.sums.at(split, token) + 4 * start);
        if (split < product.splits && start < WIDTH) parts[i].words[0] = from[0], parts[i].words[1] = from[1];
      }
#pragma unroll
      for (int i = 0; i < 8 * OCTETS * AT_ONCE; ++i) sums[i / 8 % OCTETS][i % 8] += parts[i / 8].items[i % 8];
    }
    for_each([&](float& value, int column, int octet, int i) {
      value = __fmul_rn(sums[octet][i] * of_token, channels.octets[octet][i]) + bias.octets[octet][i];
      value = column < WIDTH ? rounded<T>(value) : 0.f;
    });
  }

  // Of the first COUNT columns. The others become zeros.
  template <int COUNT> DEVICE void normalise(const Row& gamma, float eps, float factor = 1.f) {
    float squares = 0.f;
    for_each([&](float& value, int column, int, int) { squares += column < COUNT ? value * value : 0.f; });
    const float size = sqrtf(block_sum(squares) / COUNT + eps);
    for_each([&](float& value, int column, int octet, int i) {
      value = column < COUNT ? rounded<T>(value / size * (gamma.octets[octet][i] * factor)) : 0.f;
    });
  }

  // For a product with a Weight matrix.
  template <class Weight> DEVICE void store(const QuantisedRows& to, i64 token) {
    if constexpr (same<Weight, int8>) {
      u32 top = 0;
#pragma unroll
      for (const Octet& octet : octets) top = max(top, top_bits(octet));
      top = block_max(top);
      float scale;
#pragma unroll
      for (Octet& octet : octets) scale = quantise<int8>(octet, __uint_as_float(top));
      if (threadIdx.x == 0) to.scales[token] = scale;
    }
    constexpr int ALIGN = WIDTH % 8 ? sizeof(Weight) : least<int>(8 * sizeof(Weight), 16);
#pragma unroll
    for (int octet = 0; octet < OCTETS; ++octet)
      if (column(octet) < WIDTH) store_octet<Weight, WIDTH, ALIGN>(to.rows.at(token), column(octet), octets[octet]);
  }
};
