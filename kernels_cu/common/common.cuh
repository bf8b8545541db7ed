// What every kernel needs: integer types, views of the caller's arrays, and warp helpers.
// No kernel includes a CUDA header, so NVRTC alone can compile them.
#pragma once

// PORTABLE makes a newer GPU take the code paths of sm_80.
#define ARCH (PORTABLE ? 800 : __CUDA_ARCH__)
#define DEVICE __device__ __forceinline__

using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned int;
using u64 = unsigned long long;
using i64 = long long;

constexpr u32 ALL_LANES = 0xffffffffu;
constexpr int INT32_TOP = 0x7fffffff;

template <class A, class B> constexpr bool same = false;
template <class A> constexpr bool same<A, A> = true;
template <bool FIRST, class A, class B> struct Choice { using type = A; };
template <class A, class B> struct Choice<false, A, B> { using type = B; };
template <bool FIRST, class A, class B> using Either = typename Choice<FIRST, A, B>::type;

template <class Number> DEVICE constexpr Number ceil_div(Number a, Number b) { return (a + b - 1) / b; }
template <class Number> DEVICE constexpr Number least(Number a, Number b) { return a < b ? a : b; }
template <class Number> DEVICE constexpr Number most(Number a, Number b) { return a < b ? b : a; }
DEVICE int clamp(i64 value, int low, int high) { return int(least<i64>(most<i64>(value, low), high)); }

DEVICE void prefetch_line(const void* address) { asm volatile("prefetch.global.L1 [%0];" ::"l"(address)); }
DEVICE void prefetch_sector(const void* address) { asm volatile("prefetch.global.L2 [%0];" ::"l"(address)); }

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

// An UNSETTLED read may come while an earlier kernel still writes the value. It leaves no stale line in L1.
enum Reading { SETTLED, UNSETTLED };

// A vector of int32 or int64. An optional one that was left out has no data.
struct Integers {
  const char* data;
  i64 stride, item_bytes;
  template <Reading HOW = SETTLED> DEVICE i64 at(i64 index, i64 byte_offset = 0) const {
    const char* item = data + byte_offset + index * stride;
    if (HOW == UNSETTLED)
      return item_bytes == 8 ? *reinterpret_cast<const volatile i64*>(item)
                             : *reinterpret_cast<const volatile int*>(item);
    return item_bytes == 8 ? *reinterpret_cast<const i64*>(item) : *reinterpret_cast<const int*>(item);
  }
  // Of `count` + 1 running totals: the first part that ends after `position`, or `count` if none does.
  DEVICE int part_holding(i64 position, int count) const {
    int low = 0;
    while (low < count) {
      const int middle = u32(low + count) / 2;
      if (at(middle + 1) > position) count = middle;
      else low = middle + 1;
    }
    return low;
  }
  DEVICE void prefetch(i64 index) const { prefetch_line(data + index * stride); }
};

// Two axes of them.
struct Table {
  Integers entries;
  i64 row_stride, width;
  DEVICE bool exists() const { return entries.data; }
  template <Reading HOW = SETTLED> DEVICE i64 at(i64 row, i64 column) const {
    return entries.at<HOW>(column, row * row_stride);
  }
};

DEVICE int lane_id() { return threadIdx.x % 32; }
// The shuffle tells the compiler that all lanes agree, which keeps what follows in uniform registers.
// All lanes must call these three.
DEVICE int uniform(int value) { return __shfl_sync(ALL_LANES, value, 0); }
DEVICE bool agreed(bool value) { return __any_sync(ALL_LANES, value); }
DEVICE int warp_id() { return uniform(threadIdx.x / 32); }

// Hides a value from the compiler, so that what follows from it is worked out where it is used
// instead of being hoisted out of a loop that has no registers left to hold it.
DEVICE int recomputed(int value) {
  asm volatile("" : "+r"(value));
  return value;
}
DEVICE float recomputed_float(float value) { return __int_as_float(recomputed(__float_as_int(value))); }

// Sum and maximum over each run of LANES neighbouring lanes; every lane gets the result.
template <int LANES, class Number> DEVICE Number lanes_sum(Number value) {
#pragma unroll
  for (int step = 1; step < LANES; step *= 2) value += __shfl_xor_sync(ALL_LANES, value, step);
  return value;
}
template <int LANES, class Number> DEVICE Number lanes_max(Number value) {
#pragma unroll
  for (int step = 1; step < LANES; step *= 2) value = max(value, __shfl_xor_sync(ALL_LANES, value, step));
  return value;
}

DEVICE int warp_max(int value) { return __reduce_max_sync(ALL_LANES, value); }

// The sum over this lane and all lower ones.
template <class Number> DEVICE Number running_sum(Number value) {
#pragma unroll
  for (int step = 1; step < 32; step *= 2) {
    const Number below = __shfl_up_sync(ALL_LANES, value, step);
    if (lane_id() >= step) value += below;
  }
  return value;
}

// The same over a block of up to 1024 threads, all of which call it. `total` is the last thread's result.
template <class Number> DEVICE Number block_running_sum(Number value, Number& total) {
  __shared__ Number warp_sums[32];
  const int warp = warp_id();
  value = running_sum(value);
  __syncthreads();  // an earlier call has finished with them
  if (lane_id() == 31) warp_sums[warp] = value;
  __syncthreads();
  const Number theirs = lane_id() < blockDim.x / 32 ? warp_sums[lane_id()] : 0;
  total = lanes_sum<32>(theirs);
  return value + lanes_sum<32>(lane_id() < warp ? theirs : 0);
}

// A sum, or a maximum of numbers that are not negative, over such a block and in a fixed order.
template <class Number, class Reduce> DEVICE Number across_block(Number value, Reduce across_lanes) {
  __shared__ Number of_warps[32];
  value = across_lanes(value);
  __syncthreads();
  if (lane_id() == 0) of_warps[threadIdx.x / 32] = value;
  __syncthreads();
  return across_lanes(lane_id() < blockDim.x / 32 ? of_warps[lane_id()] : Number(0));
}
template <class Number> DEVICE Number block_sum(Number value) {
  return across_block(value, [](Number each) { return lanes_sum<32>(each); });
}
template <class Number> DEVICE Number block_max(Number value) {
  return across_block(value, [](Number each) { return lanes_max<32>(each); });
}

DEVICE u32 shared_address(const void* pointer) { return u32(__cvta_generic_to_shared(pointer)); }

// A barrier among `threads` threads of the block. Barrier 0 is __syncthreads().
DEVICE void sync_threads(int barrier, int threads) {
  asm volatile("bar.sync %0, %1;" ::"r"(barrier), "r"(threads) : "memory");
}

// The same barrier, which also says whether any of the threads gave true.
DEVICE bool any_thread(int barrier, int threads, bool value) {
  u32 any;
  asm volatile("{ .reg .pred p; setp.ne.u32 p, %3, 0; bar.red.or.pred p, %1, %2, p; selp.u32 %0, 1, 0, p; }"
               : "=r"(any) : "r"(barrier), "r"(threads), "r"(u32(value)) : "memory");
  return any;
}

// Counts toward such a barrier without waiting at it.
DEVICE void arrive_threads(int barrier, int threads) {
  asm volatile("bar.arrive %0, %1;" ::"r"(barrier), "r"(threads) : "memory");
}

// Programmatic dependent launch: a kernel may start before the one ahead of it in the stream has ended.
DEVICE void let_next_kernel_start() {
#if ARCH >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

// The same, for a next kernel that reads before its own wait: the fence makes every write that this thread can see
// visible there. One thread of each block is enough, and no other may let that kernel start without a fence.
DEVICE void release_to_next_kernel() {
#if ARCH >= 900
  asm volatile("fence.acq_rel.gpu; griddepcontrol.launch_dependents;" ::: "memory");
#endif
}

DEVICE void pdl_wait() {
#if ARCH >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

// Comes before a thread touches any global memory that an earlier kernel may still be using.
DEVICE void await_earlier_kernels() {
  pdl_wait();
  let_next_kernel_start();
}
