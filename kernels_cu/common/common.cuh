// What every kernel needs: views of the caller's arrays, and reductions and scans over a warp or a block.
#pragma once
#include "ptx/sm80.cuh"
#include "ptx/sm90_grid.cuh"

// An array [outer, inner, width] whose last axis is contiguous. Strides are in bytes.
struct Tensor {
  char* data;
  i64 outer_stride, inner_stride;
  DEVICE char* at(i64 outer, i64 inner) const { return data + outer * outer_stride + inner * inner_stride; }
};

// An array [rows, width] whose last axis is contiguous.
struct Matrix {
  char* data;
  i64 stride;
  DEVICE char* at(i64 row) const { return data + row * stride; }
};

// A VOLATILE load may run while an earlier kernel still writes the value. It leaves no stale line in L1.
enum LoadKind { PLAIN, VOLATILE };

// A vector of int32 or int64. `data` is null for an optional one that was left out.
struct Integers {
  const char* data;
  i64 stride, item_bytes;
  template <LoadKind KIND = PLAIN> DEVICE i64 at(i64 index, i64 byte_offset = 0) const {
    const char* item = data + byte_offset + index * stride;
    if (KIND == VOLATILE)
      return item_bytes == 8 ? *reinterpret_cast<const volatile i64*>(item)
                             : *reinterpret_cast<const volatile int*>(item);
    return item_bytes == 8 ? *reinterpret_cast<const i64*>(item) : *reinterpret_cast<const int*>(item);
  }
  // Binary search in `count` + 1 cumulative lengths: the sequence that holds `position`, or `count` if none does.
  DEVICE int sequence_of(i64 position, int count) const {
    int low = 0;
    while (low < count) {
      const int middle = u32(low + count) / 2;
      if (at(middle + 1) > position) count = middle;
      else low = middle + 1;
    }
    return low;
  }
  DEVICE void prefetch(i64 index) const { prefetch_l1(data + index * stride); }
};

// An entry of a Table as it was loaded. Nothing waits for the load until the entry is used.
struct TableEntry {
  u32 low, high;  // `high` stays 0 in a table of int32
};

// A 2-D array of int32 or int64.
struct Table {
  Integers entries;
  i64 row_stride, width;
  DEVICE bool exists() const { return entries.data; }
  template <LoadKind KIND = PLAIN> DEVICE i64 at(i64 row, i64 column) const {
    return entries.at<KIND>(column, row * row_stride);
  }
  DEVICE const char* address(i64 row, i64 column) const {
    return entries.data + row * row_stride + column * entries.stride;
  }
  // Unless it `exists`, the entry's low word is -1.
  DEVICE TableEntry fetch(i64 row, i64 column, bool exists) const {
    const u32* words = reinterpret_cast<const u32*>(address(row, column));
    TableEntry entry = {~0u, 0};
    if (exists) entry.low = words[0];
    if (exists && entries.item_bytes == 8) entry.high = words[1];
    return entry;
  }
};

DEVICE int lane_id() { return threadIdx.x % 32; }
// The shuffle tells the compiler that all lanes agree, which keeps what follows in uniform registers.
// All lanes must call these three.
DEVICE int warp_uniform(int value) { return __shfl_sync(FULL_MASK, value, 0); }
DEVICE bool warp_any(bool value) { return __any_sync(FULL_MASK, value); }
DEVICE int warp_id() { return warp_uniform(threadIdx.x / 32); }

// Sum and maximum over each group of LANES adjacent lanes. Every lane gets the result.
template <int LANES, class Number> DEVICE Number warp_reduce_sum(Number value) {
  if constexpr (LANES == 32 && is_same<Number, u32>) {
    value = __reduce_add_sync(FULL_MASK, value);
  } else {
#pragma unroll
    for (int step = 1; step < LANES; step *= 2) value += __shfl_xor_sync(FULL_MASK, value, step);
  }
  return value;
}
template <int LANES, class Number> DEVICE Number warp_reduce_max(Number value) {
#pragma unroll
  for (int step = 1; step < LANES; step *= 2) value = max(value, __shfl_xor_sync(FULL_MASK, value, step));
  return value;
}

DEVICE int warp_max(int value) { return __reduce_max_sync(FULL_MASK, value); }

// Prefix sum: the sum over this lane and all lower ones.
template <class Number> DEVICE Number warp_prefix_sum(Number value) {
#pragma unroll
  for (int step = 1; step < 32; step *= 2) {
    const Number below = __shfl_up_sync(FULL_MASK, value, step);
    if (lane_id() >= step) value += below;
  }
  return value;
}

// The same over a block of up to 1024 threads, all of which call it. `total` is the last thread's result.
template <class Number> DEVICE Number block_prefix_sum(Number value, Number& total) {
  __shared__ Number warp_sums[32];
  const int warp = warp_id();
  value = warp_prefix_sum(value);
  __syncthreads();  // an earlier call has finished with warp_sums
  if (lane_id() == 31) warp_sums[warp] = value;
  __syncthreads();
  const Number theirs = lane_id() < blockDim.x / 32 ? warp_sums[lane_id()] : 0;
  total = warp_reduce_sum<32>(theirs);
  return value + warp_reduce_sum<32>(lane_id() < warp ? theirs : 0);
}

// A sum, or a maximum of non-negative numbers, over such a block. The order is fixed, so the result is reproducible.
template <class Number, class Reduce> DEVICE Number block_reduce(Number value, Reduce warp_reduce) {
  __shared__ Number per_warp[32];
  value = warp_reduce(value);
  __syncthreads();
  if (lane_id() == 0) per_warp[threadIdx.x / 32] = value;
  __syncthreads();
  return warp_reduce(lane_id() < blockDim.x / 32 ? per_warp[lane_id()] : Number(0));
}
template <class Number> DEVICE Number block_sum(Number value) {
  return block_reduce(value, [](Number each) { return warp_reduce_sum<32>(each); });
}
template <class Number> DEVICE Number block_max(Number value) {
  return block_reduce(value, [](Number each) { return warp_reduce_max<32>(each); });
}
