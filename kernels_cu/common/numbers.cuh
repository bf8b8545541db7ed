// Element types, their conversions to and from float, and vector loads at any alignment.
#pragma once
#include "common/common.cuh"

using float32 = float;
using int8 = signed char;
struct float16 { u16 bits; };
struct bfloat16 { u16 bits; };
struct float8_e4m3fn { u8 bits; };

constexpr float E4M3_TOP = 448.f;
constexpr float LOG2_E = 1.4426950408889634f;
constexpr float LN_2 = 0.6931471805599453f;
DEVICE float minus_infinity() { return __uint_as_float(0xff800000u); }
DEVICE float not_a_number() { return __uint_as_float(0x7fffffffu); }

DEVICE float power_of_two(int exponent) { return __int_as_float(127 + exponent << 23); }

DEVICE float fast_exp2(float x) {
  float y;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(x));
  return y;
}

DEVICE float widen(float x) { return x; }
DEVICE float widen(int8 x) { return float(x); }
DEVICE float widen(bfloat16 x) { return __uint_as_float(u32(x.bits) << 16); }
DEVICE float widen(float16 x) {
  float y;
  asm("cvt.f32.f16 %0, %1;" : "=f"(y) : "h"(x.bits));
  return y;
}
DEVICE float widen(float8_e4m3fn x) {
#if ARCH >= 890
  u32 pair;
  asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(pair) : "h"(u16(x.bits)));
  return widen(float16{u16(pair)});
#else
  // The same exponent and mantissa bits in a float16 mean 1/256 of the value, subnormals included.
  const u32 size = x.bits & 0x7f, sign = x.bits & 0x80;
  return widen(float16{u16(size == 0x7f ? 0x7fff : sign << 8 | size << 7)}) * 256.f;
#endif
}

// Two floats rounded to a 16-bit type, in one register.
template <class Item> DEVICE u32 pack(float low, float high) {
  u32 pair;
  if constexpr (same<Item, bfloat16>) asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  else asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  return pair;
}

// Round to nearest, ties to even. The 8-bit types saturate; NaN stays NaN, or becomes 0 in int8.
template <class Item> DEVICE Item narrow(float x) {
  if constexpr (same<Item, float>) {
    return x;
  } else if constexpr (same<Item, int8>) {
    return int8(min(max(__float2int_rn(x), -127), 127));
  } else if constexpr (same<Item, float8_e4m3fn>) {
#if ARCH >= 890
    u16 pair;
    asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %1;" : "=h"(pair) : "f"(x));
    return {u8(pair)};
#else
    const float size = fminf(fabsf(x), E4M3_TOP);
    const u32 bits = __float_as_uint(size), sign = __float_as_uint(x) >> 24 & 0x80;
    const u32 normal = ((bits + 0x7ffff + (bits >> 20 & 1)) >> 20) - ((127 - 7) << 3);
    return {u8(x != x ? 0x7f : sign | (size < 0x1p-6f ? __float2int_rn(size * 512.f) : normal))};
#endif
  } else {
    return {u16(pack<Item>(x, 0.f))};
  }
}

template <class Item> DEVICE float rounded(float x) { return widen(narrow<Item>(x)); }

// Four e4m3 values as two pairs of float16, which is exact.
DEVICE uint2 fp8_as_halves(u32 bytes) {
  u32 pairs[2];
#if ARCH >= 890
  asm("{ .reg .b16 a, b; mov.b32 {a, b}, %2; cvt.rn.f16x2.e4m3x2 %0, a; cvt.rn.f16x2.e4m3x2 %1, b; }"
      : "=r"(pairs[0]), "=r"(pairs[1]) : "r"(bytes));
#else
#pragma unroll
  for (int i = 0; i < 2; ++i) {  // as in widen; only a NaN's size carries into the top bit of the exponent
    const u32 spread = __byte_perm(bytes, 0, i ? 0x3424 : 0x1404), sizes = spread >> 1 & 0x3f803f80;
    const u32 bits = spread & 0x80008000 | sizes | sizes + 0x00800080 & 0x40004000;
    asm("mul.rn.f16x2 %0, %1, %2;" : "=r"(pairs[i]) : "r"(bits), "r"(0x5c005c00));
  }
#endif
  return {pairs[0], pairs[1]};
}

DEVICE u32 multiply_halves(u32 a, u32 b) {
  asm("mul.rn.f16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
  return a;
}

// Four int8 values as two pairs of float16. Each byte goes into the bits of 1024, which is then taken off.
DEVICE uint2 int8_as_halves(u32 bytes) {
  u32 pairs[2];
#pragma unroll
  for (int i = 0; i < 2; ++i)
    asm("sub.rn.f16x2 %0, %1, %2;"
        : "=r"(pairs[i]) : "r"(__byte_perm(bytes ^ 0x80808080, 0x64, i ? 0x4342 : 0x4140)), "r"(0x64806480));
  return {pairs[0], pairs[1]};
}

// Of two pairs, the larger sizes, with any sign. NaN is passed over.
template <class Item> DEVICE u32 larger_sizes(u32 a, u32 b) {  // from sm_86 up
  if constexpr (same<Item, bfloat16>) asm("max.xorsign.abs.bf16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
  else asm("max.xorsign.abs.f16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
  return a;
}

DEVICE u32 pack_fp8(const float (&v)[4]) {  // from sm_89 up
  u32 word;
  asm("{ .reg .b16 a, b; cvt.rn.satfinite.e4m3x2.f32 a, %2, %1; cvt.rn.satfinite.e4m3x2.f32 b, %4, %3; mov.b32 %0, {a, b}; }"
      : "=r"(word) : "f"(v[0]), "f"(v[1]), "f"(v[2]), "f"(v[3]));
  return word;
}

// Four 8-bit values as two pairs of a 16-bit type: the first two and the last two, or if CROSSED the even and
// the odd ones. If they are SCALED, the first two are multiplied by `first` and the others by `second`, in float32.
template <class Stored, class Item, bool SCALED, bool CROSSED = false>
DEVICE uint2 widen_four(u32 bytes, float first = 1.f, float second = 1.f) {
  [[maybe_unused]] const auto pairs = [](const float (&v)[4]) {
    return uint2{pack<Item>(v[0], v[CROSSED ? 2 : 1]), pack<Item>(v[CROSSED ? 1 : 2], v[3])};
  };
  [[maybe_unused]] float values[4];
  if constexpr (same<Stored, int8>) {
    // A conversion from an integer is slow, so each byte goes into the bits of 2^15, and one FMA does the rest. Cut
    // to 15 bits, far more than the result has, the scale multiplies the offset exactly.
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const float cut = __uint_as_float(__float_as_uint(i < 2 ? first : second) & ~0x1ff);
      values[i] =
          fmaf(__uint_as_float(__byte_perm(bytes ^ 0x80808080, 0x47000000, 0x7404 + 16 * i)), cut, -32896.f * cut);
    }
    return pairs(values);
  } else if constexpr (same<Item, float16> && !SCALED) {
    if constexpr (CROSSED) bytes = __byte_perm(bytes, 0, 0x3120);
    return fp8_as_halves(bytes);
  } else {
    const uint2 halves = fp8_as_halves(bytes);
#pragma unroll
    for (int i = 0; i < 4; ++i)
      values[i] = widen(float16{u16((i < 2 ? halves.x : halves.y) >> i % 2 * 16)}) * (i < 2 ? first : second);
    return pairs(values);
  }
}

template <int BYTES> struct Word;
template <> struct Word<1> { using type = u8; };
template <> struct Word<2> { using type = u16; };
template <> struct Word<4> { using type = u32; };
template <> struct Word<8> { using type = uint2; };
template <> struct Word<16> { using type = uint4; };

// N elements at an address that is a multiple of ALIGN, moved in the widest words which that allows.
template <class Item, int N, int ALIGN> union Vector {
  static constexpr int WORD_BYTES = least<int>(sizeof(Item) * N, ALIGN), WORDS = sizeof(Item) * N / WORD_BYTES;
  using word = typename Word<WORD_BYTES>::type;
  Item items[N];
  word words[WORDS];
};

template <class Item, int ALIGN, int N> DEVICE void load_floats(float (&values)[N], const char* from) {
  using V = Vector<Item, N, ALIGN>;
  V vector;
#pragma unroll
  for (int i = 0; i < V::WORDS; ++i) vector.words[i] = reinterpret_cast<const typename V::word*>(from)[i];
#pragma unroll
  for (int i = 0; i < N; ++i) values[i] = widen(vector.items[i]);
}

template <class Item, int ALIGN, int N> DEVICE void store_floats(char* to, const float (&values)[N]) {
  using V = Vector<Item, N, ALIGN>;
  V vector;
  if constexpr (sizeof(Item) == 2 && N % 2 == 0) {
#pragma unroll
    for (int i = 0; i < N; i += 2) {
      const u32 pair = pack<Item>(values[i], values[i + 1]);
      memcpy(&vector.items[i], &pair, 4);
    }
  } else {
#pragma unroll
    for (int i = 0; i < N; ++i) vector.items[i] = narrow<Item>(values[i]);
  }
#pragma unroll
  for (int i = 0; i < V::WORDS; ++i) reinterpret_cast<typename V::word*>(to)[i] = vector.words[i];
}

// Eight neighbouring columns of a row, the unit in which rows are converted.
using Octet = float[8];

// Columns past WIDTH read as zeros and are not written.
template <class Item, int WIDTH, int ALIGN> DEVICE void load_octet(Octet& values, const char* row, int column) {
  if constexpr (WIDTH % 8 == 0) {
    load_floats<Item, ALIGN>(values, row + column * sizeof(Item));
  } else {
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      float one[1] = {};
      if (column + i < WIDTH) load_floats<Item, ALIGN>(one, row + (column + i) * sizeof(Item));
      values[i] = one[0];
    }
  }
}

template <class Item, int WIDTH, int ALIGN> DEVICE void store_octet(char* row, int column, const Octet& values) {
  if constexpr (WIDTH % 8 == 0) {
    store_floats<Item, ALIGN>(row + column * sizeof(Item), values);
  } else {
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const float one[1] = {values[i]};
      if (column + i < WIDTH) store_floats<Item, ALIGN>(row + (column + i) * sizeof(Item), one);
    }
  }
}

// The largest size among values, as bits. Compared as integers, a NaN wins and marks them all.
DEVICE u32 top_bits(const Octet& values) {
  u32 top = 0;
#pragma unroll
  for (float value : values) top = max(top, __float_as_uint(value) & 0x7fffffffu);
  return top;
}

// Turns values whose largest size is `top` into what an 8-bit type stores, and returns their scale.
template <class Stored> DEVICE float quantise(Octet& values, float top) {
  const float scale = top / (same<Stored, int8> ? 127.f : E4M3_TOP), factor = 127.f / top;
#pragma unroll
  for (float& value : values) value = scale == 0.f ? 0.f : same<Stored, int8> ? value * factor : value / scale;
  return scale;
}

// A dense vector of any floating type, aligned to 16 bytes. One that was left out has no data.
struct Floats {
  enum Type : i64 { FLOAT32, FLOAT16, BFLOAT16 };
  const char* data;
  Type type;

  template <int WIDTH> DEVICE void load(Octet& values, int column, float otherwise) const {
#pragma unroll
    for (float& value : values) value = otherwise;
    if (!data || column >= WIDTH) return;
    if (type == FLOAT32) load_octet<float, WIDTH, 16>(values, data, column);
    else if (type == FLOAT16) load_octet<float16, WIDTH, 16>(values, data, column);
    else load_octet<bfloat16, WIDTH, 16>(values, data, column);
  }
};
