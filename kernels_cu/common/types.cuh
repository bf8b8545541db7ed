// Integer and element types, and compile-time helpers: what the headers in ptx/ build on.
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

using float32 = float;
using int8 = signed char;
struct float16 { u16 bits; };
struct bfloat16 { u16 bits; };
struct float8_e4m3fn { u8 bits; };
struct e8m0 { u8 bits; };  // a scale of 2^(bits - 127), or NaN if they are 255

constexpr u32 FULL_MASK = 0xffffffffu;
constexpr int MAX_INT32 = 0x7fffffff;

template <class A, class B> constexpr bool is_same = false;
template <class A> constexpr bool is_same<A, A> = true;
template <bool FIRST, class A, class B> struct conditional { using type = A; };
template <class A, class B> struct conditional<false, A, B> { using type = B; };
template <bool FIRST, class A, class B> using conditional_t = typename conditional<FIRST, A, B>::type;

template <class Number> DEVICE constexpr Number ceil_div(Number a, Number b) { return (a + b - 1) / b; }
template <class Number> DEVICE constexpr Number min_of(Number a, Number b) { return a < b ? a : b; }
template <class Number> DEVICE constexpr Number max_of(Number a, Number b) { return a < b ? b : a; }
DEVICE int clamp(i64 value, int low, int high) { return int(min_of<i64>(max_of<i64>(value, low), high)); }
