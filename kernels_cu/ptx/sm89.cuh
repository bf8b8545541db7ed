// Inline PTX that sm_89 and later have: fp8 conversions, and packed arithmetic. Any kernel may include this, but may
// call it only for such a GPU. numbers.cuh has the conversions that also run on sm_80.
#pragma once
#include "common/types.cuh"

DEVICE u32 cvt_f16x2_e4m3x2(u16 bytes) {
  u32 pair;
  asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(pair) : "h"(bytes));
  return pair;
}

DEVICE uint2 cvt_f16x4_e4m3x4(u32 bytes) {
  u32 pairs[2];
  asm("{ .reg .b16 a, b; mov.b32 {a, b}, %2; cvt.rn.f16x2.e4m3x2 %0, a; cvt.rn.f16x2.e4m3x2 %1, b; }"
      : "=r"(pairs[0]), "=r"(pairs[1]) : "r"(bytes));
  return {pairs[0], pairs[1]};
}

// `x` as e4m3 in both bytes. This and the next round to nearest, and saturate.
DEVICE u16 cvt_e4m3x2(float x) {
  u16 pair;
  asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %1;" : "=h"(pair) : "f"(x));
  return pair;
}

DEVICE u32 cvt_e4m3x4(const float (&v)[4]) {
  u32 word;
  asm("{ .reg .b16 a, b; cvt.rn.satfinite.e4m3x2.f32 a, %2, %1;"
      " cvt.rn.satfinite.e4m3x2.f32 b, %4, %3; mov.b32 %0, {a, b}; }"
      : "=r"(word) : "f"(v[0]), "f"(v[1]), "f"(v[2]), "f"(v[3]));
  return word;
}

DEVICE u32 mul_bf16x2(u32 a, u32 b) {  // from sm_90 up
  asm("mul.rn.bf16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
  return a;
}

// The elementwise maximum of two pairs by magnitude, with an arbitrary sign. NaN is ignored.
template <class Item> DEVICE u32 max_abs_x2(u32 a, u32 b) {  // from sm_86 up
  if constexpr (is_same<Item, bfloat16>) asm("max.xorsign.abs.bf16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
  else asm("max.xorsign.abs.f16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
  return a;
}
