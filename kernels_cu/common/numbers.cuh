// Element types, their conversions to and from float, and vector loads at any alignment.
#pragma once
#include "common/common.cuh"
#include "ptx/sm89.cuh"

constexpr float E4M3_MAX = 448.f;
constexpr float LOG2_E = 1.4426950408889634f;
constexpr float LN_2 = 0.6931471805599453f;
DEVICE float minus_infinity() { return __uint_as_float(0xff800000u); }
DEVICE float not_a_number() { return __uint_as_float(0x7fffffffu); }

DEVICE float power_of_two(int exponent) { return __int_as_float(127 + exponent << 23); }

DEVICE float to_float(float x) { return x; }
DEVICE float to_float(int8 x) { return float(x); }
DEVICE float to_float(bfloat16 x) { return __uint_as_float(u32(x.bits) << 16); }
DEVICE float to_float(float16 x) { return cvt_f32_f16(x.bits); }
DEVICE float to_float(float8_e4m3fn x) {
#if ARCH >= 890
  return to_float(float16{u16(cvt_f16x2_e4m3x2(x.bits))});
#else
  // Read as a float16, the same exponent and mantissa bits give 1/256 of the value, subnormals included.
  const u32 magnitude = x.bits & 0x7f, sign = x.bits & 0x80;
  return to_float(float16{u16(magnitude == 0x7f ? 0x7fff : sign << 8 | magnitude << 7)}) * 256.f;
#endif
}
// The mantissa's top bit turns the exponent 0 into 2^-127, and 255 into NaN.
DEVICE float to_float(e8m0 x) { return __uint_as_float(u32(x.bits) << 23 | (u8(x.bits + 1) < 2 ? 1 << 22 : 0)); }

// Round to nearest, ties to even. The 8-bit types saturate; NaN stays NaN, or becomes 0 in int8. For e8m0,
// `x` must be a power of two or NaN.
template <class Item> DEVICE Item from_float(float x) {
  if constexpr (is_same<Item, float>) {
    return x;
  } else if constexpr (is_same<Item, int8>) {
    return int8(min(max(__float2int_rn(x), -127), 127));
  } else if constexpr (is_same<Item, e8m0>) {
    return {u8(__float_as_uint(x) >> 23)};
  } else if constexpr (is_same<Item, float8_e4m3fn>) {
#if ARCH >= 890
    return {u8(cvt_e4m3x2(x))};
#else
    const float magnitude = fminf(fabsf(x), E4M3_MAX);
    const u32 bits = __float_as_uint(magnitude), sign = __float_as_uint(x) >> 24 & 0x80;
    const u32 normal = ((bits + 0x7ffff + (bits >> 20 & 1)) >> 20) - ((127 - 7) << 3);
    return {u8(x != x ? 0x7f : sign | (magnitude < 0x1p-6f ? __float2int_rn(magnitude * 512.f) : normal))};
#endif
  } else {
    return {u16(pack<Item>(x, 0.f))};
  }
}

template <class Item> DEVICE float round_to(float x) { return to_float(from_float<Item>(x)); }

// Four e4m3 values as two pairs of float16, which is exact.
DEVICE uint2 fp8_as_halves(u32 bytes) {
#if ARCH >= 890
  return cvt_f16x4_e4m3x4(bytes);
#else
  u32 pairs[2];
#pragma unroll
  for (int i = 0; i < 2; ++i) {  // as in to_float; only a NaN's magnitude carries into the exponent's top bit
    const u32 spread = __byte_perm(bytes, 0, i ? 0x3424 : 0x1404), magnitudes = spread >> 1 & 0x3f803f80;
    const u32 bits = spread & 0x80008000 | magnitudes | magnitudes + 0x00800080 & 0x40004000;
    pairs[i] = mul_f16x2(bits, 0x5c005c00);  // 256
  }
  return {pairs[0], pairs[1]};
#endif
}

// Four int8 values as two pairs of float16. Each byte, plus 128, goes into the mantissa of 1024; then 1152 is
// subtracted.
DEVICE uint2 int8_as_halves(u32 bytes) {
  u32 pairs[2];
#pragma unroll
  for (int i = 0; i < 2; ++i)
    pairs[i] = sub_f16x2(__byte_perm(bytes ^ 0x80808080, 0x64, i ? 0x4342 : 0x4140), 0x64806480);
  return {pairs[0], pairs[1]};
}

// Four 8-bit values as two pairs of a 16-bit type: the first two and the last two, or with EVEN_ODD the even and the
// odd ones. With SCALED, the first two are multiplied by `first` and the others by `second`, in float32.
template <class Stored, class Item, bool SCALED, bool EVEN_ODD = false>
DEVICE uint2 dequantise4(u32 bytes, float first = 1.f, float second = 1.f) {
  [[maybe_unused]] const auto pairs = [](const float (&v)[4]) {
    return uint2{pack<Item>(v[0], v[EVEN_ODD ? 2 : 1]), pack<Item>(v[EVEN_ODD ? 1 : 2], v[3])};
  };
  [[maybe_unused]] float values[4];
  if constexpr (is_same<Stored, int8>) {
    // Integer-to-float conversion is slow, so each byte goes into the mantissa of 2^15, and one FMA removes the offset
    // and scales. The scale is truncated to 15 bits, far more than the result has, so that scale * offset is exact.
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const float short_scale = __uint_as_float(__float_as_uint(i < 2 ? first : second) & ~0x1ff);
      values[i] = fmaf(__uint_as_float(__byte_perm(bytes ^ 0x80808080, 0x47000000, 0x7404 + 16 * i)), short_scale,
                       -32896.f * short_scale);
    }
    return pairs(values);
  } else if constexpr (is_same<Item, float16> && !SCALED) {
    if constexpr (EVEN_ODD) bytes = __byte_perm(bytes, 0, 0x3120);
    return fp8_as_halves(bytes);
  } else {
    const uint2 halves = fp8_as_halves(bytes);
#pragma unroll
    for (int i = 0; i < 4; ++i)
      values[i] = to_float(float16{u16((i < 2 ? halves.x : halves.y) >> i % 2 * 16)}) * (i < 2 ? first : second);
    return pairs(values);
  }
}

template <int BYTES> struct Word;
template <> struct Word<1> { using type = u8; };
template <> struct Word<2> { using type = u16; };
template <> struct Word<4> { using type = u32; };
template <> struct Word<8> { using type = uint2; };
template <> struct Word<16> { using type = uint4; };

// N elements at an address that is a multiple of ALIGN, moved in the widest words that this alignment allows.
template <class Item, int N, int ALIGN> union Vector {
  static constexpr int WORD_BYTES = min_of<int>(sizeof(Item) * N, ALIGN), WORDS = sizeof(Item) * N / WORD_BYTES;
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
  for (int i = 0; i < N; ++i) values[i] = to_float(vector.items[i]);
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
    for (int i = 0; i < N; ++i) vector.items[i] = from_float<Item>(values[i]);
  }
#pragma unroll
  for (int i = 0; i < V::WORDS; ++i) reinterpret_cast<typename V::word*>(to)[i] = vector.words[i];
}

// Eight adjacent columns of a row, as floats: the unit in which rows are converted. Such a unit is called a "vec".
using Vec8 = float[8];

// Columns past WIDTH read as zeros and are not written.
template <class Item, int WIDTH, int ALIGN> DEVICE void load_vec8(Vec8& values, const char* row, int column) {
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

template <class Item, int WIDTH, int ALIGN> DEVICE void store_vec8(char* row, int column, const Vec8& values) {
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

// The largest magnitude among the values, as bits. Compared as integers a NaN wins, so it reaches the scale of them
// all.
DEVICE u32 amax_bits(const Vec8& values) {
  u32 amax = 0;
#pragma unroll
  for (float value : values) amax = max(amax, __float_as_uint(value) & 0x7fffffffu);
  return amax;
}

// Scales values whose largest magnitude is `amax` to the range of an 8-bit type, and returns their scale.
template <class Stored> DEVICE float quantise(Vec8& values, float amax) {
  const float scale = amax / (is_same<Stored, int8> ? 127.f : E4M3_MAX), factor = 127.f / amax;
#pragma unroll
  for (float& value : values) value = scale == 0.f ? 0.f : is_same<Stored, int8> ? value * factor : value / scale;
  return scale;
}

// The same for e4m3 under the least power of two that is at least max(amax, 1e-4) / 448. As 448 is 1.75 * 2^8, a
// mantissa above 1.75 has to carry into the exponent. With an infinity or a NaN, the scale and all values become NaN.
DEVICE float quantise_e8m0(Vec8& values, float amax) {
  const u32 bits = max(__float_as_uint(amax), __float_as_uint(1e-4f));
  const int exponent = int(bits + 0x1fffff >> 23) - 127 - 8;
  const bool finite = bits < 0x7f800000u;
  const float factor = finite ? power_of_two(-exponent) : not_a_number();
#pragma unroll
  for (float& value : values) value *= factor;
  return finite ? power_of_two(exponent) : not_a_number();
}

// A dense vector of any floating type, aligned to 16 bytes. `data` is null for one that was left out.
struct Floats {
  enum Type : i64 { FLOAT32, FLOAT16, BFLOAT16 };
  const char* data;
  Type type;

  // A whole warp calls this.
  template <int WIDTH> DEVICE void prefetch() const {
    for (int byte = 128 * lane_id(); data && byte < WIDTH * (type == FLOAT32 ? 4 : 2); byte += 128 * 32)
      prefetch_l1(data + byte);
  }

  template <int WIDTH> DEVICE void load(Vec8& values, int column, float fallback) const {
#pragma unroll
    for (float& value : values) value = fallback;
    if (!data || column >= WIDTH) return;
    if (type == FLOAT32) load_vec8<float, WIDTH, 16>(values, data, column);
    else if (type == FLOAT16) load_vec8<float16, WIDTH, 16>(values, data, column);
    else load_vec8<bfloat16, WIDTH, 16>(values, data, column);
  }
};
