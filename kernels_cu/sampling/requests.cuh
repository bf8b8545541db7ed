// The settings of each request, and its random numbers.
#pragma once
#include "sampling/distribution.cuh"

// One value for all requests, or an array [requests] or [requests, n].
struct Reals {
  enum Type : i64 { FLOAT32, FLOAT16, BFLOAT16, FLOAT64, INT64 };
  Tensor array;
  Type type;
  double otherwise;

  DEVICE double at(i64 request, i64 index = 0) const {
    if (!array.data) return otherwise;
    const char* item = array.at(request, index);
    if (type == FLOAT64) return *reinterpret_cast<const double*>(item);
    if (type == INT64) return *reinterpret_cast<const i64*>(item);
    if (type == FLOAT32) return *reinterpret_cast<const float*>(item);
    return type == FLOAT16 ? widen(*reinterpret_cast<const float16*>(item))
                           : widen(*reinterpret_cast<const bfloat16*>(item));
  }
};

struct Whole {
  Integers array;
  i64 otherwise;
  DEVICE i64 at(i64 request) const { return array.data ? array.at(request) : otherwise; }
};

enum Purpose : u32 { SAMPLE, ACCEPTANCE, BONUS };

// Philox4x32-10 (Salmon et al., 2011), keyed by the seed. The first 53 bits make a number in [0, 1).
DEVICE double philox_uniform(u64 seed, u64 offset, u32 position, Purpose purpose) {
  u32 a = offset, b = offset >> 32, c = position, d = purpose, key_low = seed, key_high = seed >> 32;
#pragma unroll
  for (int round = 0; round < 10; ++round, key_low += 0x9e3779b9, key_high += 0xbb67ae85) {
    const u64 first = u64(a) * 0xd2511f53, second = u64(c) * 0xcd9e8d57;
    a = u32(second >> 32) ^ b ^ key_low, b = second, c = u32(first >> 32) ^ d ^ key_high, d = first;
  }
  return ((u64(a) << 32 | b) >> 11) * 0x1p-53;
}

// Counts on through the replays of a graph, whose seed stays what it was.
__device__ u64 fresh_offsets;

struct Requests {
  Tensor logits;  // [requests, rows_each, vocabulary]
  Reals temperature, top_p, min_p, uniforms;
  Whole top_k, greedy, seeds, offsets;
  int rows_each, vocabulary, fresh;

  DEVICE Filters filters(int request) const {
    const float own = temperature.at(request);
    return {greedy.at(request) ? 0.f : own, float(top_p.at(request)), float(min_p.at(request)),
            clamp(top_k.at(request), 0, INT32_TOP)};
  }

  // The whole team calls this.
  DEVICE u64 offset(Team& team, int request) const {
    return fresh ? team.sum(team.leads() ? atomicAdd(&fresh_offsets, 1) : 0).all : offsets.at(request);
  }

  // `column` is that of `uniforms`, if they were given.
  DEVICE double uniform(int request, u64 offset, int column, int position, Purpose purpose) const {
    return uniforms.array.data ? uniforms.at(request, column)
                               : philox_uniform(seeds.at(request), offset, position, purpose);
  }
};
