// The settings of each request, and its random numbers.
#pragma once
#include "sampling/groups.cuh"
#include "sampling/settings.cuh"

enum RandomStream : u32 { SAMPLE, ACCEPTANCE, BONUS };

// Philox4x32-10 (Salmon et al., 2011), keyed by the seed. The first 53 bits make a number in [0, 1).
DEVICE double philox_uniform(u64 seed, u64 offset, u32 position, RandomStream stream) {
  u32 a = offset, b = offset >> 32, c = position, d = stream, key_low = seed, key_high = seed >> 32;
#pragma unroll
  for (int round = 0; round < 10; ++round, key_low += 0x9e3779b9, key_high += 0xbb67ae85) {
    const u64 first = u64(a) * 0xd2511f53, second = u64(c) * 0xcd9e8d57;
    a = u32(second >> 32) ^ b ^ key_low, b = second, c = u32(first >> 32) ^ d ^ key_high, d = first;
  }
  return ((u64(a) << 32 | b) >> 11) * 0x1p-53;
}

// A counter that gives new Philox offsets on each replay of a CUDA graph, whose seed is fixed at capture.
__device__ u64 fresh_offsets;

struct Filters {
  float temperature, top_p, min_p;
  int top_k;

  DEVICE bool is_greedy() const { return !(temperature > 0.f); }
  // From a difference of logits to the base-2 logarithm of their weights' ratio.
  DEVICE float scale() const { return is_greedy() ? LOG2_E : fminf(fmaxf(LOG2_E / temperature, 1e-37f), -LOWEST); }
};

struct Requests {
  Tensor logits;       // [requests, rows_each, vocabulary]
  Summary* summaries;  // [requests, rows_each, groups] from summarise.cu, or null
  Reals temperature, top_p, min_p, uniforms;
  Whole top_k, greedy, seeds, offsets, seeded;
  i64 fresh_seed;  // for the requests that are not seeded
  int rows_each, vocabulary;

  DEVICE Filters filters(int request) const {
    const float own = temperature.at(request);
    return {greedy.at(request) ? 0.f : own, float(top_p.at(request)), float(min_p.at(request)),
            clamp(top_k.at(request), 0, MAX_INT32)};
  }

  DEVICE u32 groups() const { return ceil_div<u32>(vocabulary, GROUP_TOKENS); }
  DEVICE const Summary* summaries_of(int request, int position) const {
    return summaries ? summaries + (request * rows_each + position) * groups() : nullptr;
  }

  // The request's Philox offset, which is new on each call if it is not seeded.
  DEVICE u64 offset(int request) const {
    return seeded.at(request) ? offsets.at(request) : atomicAdd(&fresh_offsets, 1);
  }

  // A number in [0, 1): from `column` of the caller's `uniforms` if they were given, and otherwise from Philox.
  DEVICE double uniform(int request, u64 offset, int column, int position, RandomStream stream) const {
    if (uniforms.array.data) return uniforms.at(request, column);
    return philox_uniform(seeded.at(request) ? seeds.at(request) : fresh_seed, offset, position, stream);
  }
};
