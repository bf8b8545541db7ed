// The queries of decode_transposed_sm90.cu, in shared memory and in the type in which wgmma gets the keys.
//
// Most 8-bit keys are converted to float16 (operands_sm90.cuh). A bfloat16 query is then scaled by a power of two so
// that its largest element is near 2^14, which makes its conversion to float16 exact down to 2^-31 of that element.
// With FP8_QUERIES it is rounded to e4m3 instead.
//
// For DeepSeek-V4's rows, which have a TAIL, a `query_eps` asks for an RMSNorm without weights. That is a factor on the
// scores, and so saves a pass over the queries.
#pragma once
#include "decode/tiles_sm90.cuh"

constexpr bool LATENT_8BIT = sizeof(LATENT_T) == 1, ROPE_8BIT = sizeof(ROPE_T) == 1;
using MmaType = conditional_t<LATENT_8BIT && !TAIL, float16, T>;
static_assert(!FP8_QUERIES || ROPE_8BIT && ROPE % 32 == 0 && ROWS == 64);

// The B operand of K Q^T, in slabs that hold 128 bytes of every row. The last slab has the RoPE columns.
struct Queries {
  static constexpr int ATOMS = LATENT / 64, BYTES = FP8_QUERIES ? 1 : 2;  // BYTES per element
  using Runs = u32[ATOMS + 1][8];                                         // a lane's part of a row
  alignas(ATOM_BYTES) u8 atoms[LATENT * BYTES / 128 + 1][ROWS * 128];

  DEVICE u64 at(int column) const {
    return SmemDesc(shared_address(atoms), ATOM_BYTES).at(column * BYTES / 128 * ROWS * 128 + column * BYTES % 128);
  }

  // Four adjacent lanes load a row, 16 columns each at a time. Returns the factor by which its scores must be
  // multiplied. The sign of the softmax scale is folded into the queries.
  DEVICE float load(const DecodeArgs& args, const Segment& segment, int row, int quarter) {
    Runs runs = {};
    if (row < segment.rows) {
      const auto load_run = [&](u32(&run)[8], const Tensor& part, int atom) {
        const char* from = args.row_of(part, args.first_row(segment) + row) + 128 * atom + 32 * quarter;
        const uint4 both[2] = {reinterpret_cast<const uint4*>(from)[0], reinterpret_cast<const uint4*>(from)[1]};
        memcpy(run, both, 32);
      };
#pragma unroll
      for (int atom = 0; atom < ATOMS; ++atom) load_run(runs[atom], args.q_latent, atom);
      if (16 * quarter < ROPE) load_run(runs[ATOMS], args.q_rope, 0);
    }
    const float norm = TAIL && args.query_eps > 0.f ? inverse_rms(runs, args.query_eps) : 1.f;
    if constexpr (FP8_QUERIES) return store_fp8(runs, row, quarter, args.scale);
    else return norm * store_16bit(runs, row, quarter, args.scale);
  }

 private:
  static DEVICE float inverse_rms(const Runs& runs, float eps) {
    float squares[2] = {};
#pragma unroll
    for (int i = 0; i < 16 * ATOMS; ++i) {
      const float value = to_float(T{u16(runs[i / 16][i / 2 % 8] >> i % 2 * 16)});
      squares[i % 2] += value * value;
    }
    return rsqrtf(warp_reduce_sum<4>(squares[0] + squares[1]) / LATENT + eps);
  }

  // The largest magnitude in the row, ignoring NaN.
  static DEVICE float amax(const Runs& runs) {
    u32 magnitudes[2] = {};
#pragma unroll
    for (int i = 0; i < 8 * (ATOMS + 1); ++i) magnitudes[i % 2] = max_abs_x2<T>(magnitudes[i % 2], runs[i / 8][i % 8]);
    const u32 both = max_abs_x2<T>(magnitudes[0], magnitudes[1]);
    return warp_reduce_max<4>(fmaxf(fabsf(to_float(T{u16(both)})), fabsf(to_float(T{u16(both >> 16)}))));
  }

  DEVICE float store_16bit(Runs& runs, int row, int quarter, float sign) {
    const int shift = is_same<MmaType, T> ? 0 : min(127 + 14 - (__float_as_int(amax(runs)) >> 23), 100);
    const float factor = copysignf(power_of_two(shift), sign);
#pragma unroll
    for (int atom = 0; atom < ATOMS + (ROPE > 0); ++atom) {
      const bool is_8bit = atom < STORED_LATENT / 64 ? LATENT_8BIT : ROPE_8BIT;
      u32(&run)[8] = runs[atom];
#pragma unroll
      for (u32& pair : run) {
        const float low = __uint_as_float(pair << 16) * factor, high = __uint_as_float(pair & 0xffff0000) * factor;
        if (is_same<MmaType, T>) pair ^= sign < 0.f ? 0x80008000 : 0;
        else pair = is_8bit ? pack<MmaType>(low, high) : pack<T>(low, high);
      }
      // A lane reads four adjacent bytes of an 8-bit key, where wgmma expects two columns and the two eight further on.
      // The queries' columns are permuted to match.
#pragma unroll
      for (int i = 0; i < 2; ++i)
        st_shared(shared_address(atoms[atom]) + swizzled(row, 2 * quarter + i),
                  is_8bit ? uint4{run[i], run[i + 2], run[i + 4], run[i + 6]}
                          : uint4{run[4 * i], run[4 * i + 1], run[4 * i + 2], run[4 * i + 3]});
    }
    return power_of_two(-shift);
  }

  // Quantises the row to e4m3, so that its largest element becomes 448.
  DEVICE float store_fp8(const Runs& runs, int row, int quarter, float sign) {
    const float step = fmaxf(amax(runs) / E4M3_MAX, 0x1p-100f), factor = copysignf(__fdividef(1.f, step), sign);
#pragma unroll
    for (int atom = 0; atom <= ATOMS; ++atom) {
      u32 words[4];
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        float four[4];
#pragma unroll
        for (int j = 0; j < 4; ++j) four[j] = to_float(T{u16(runs[atom][2 * i + j / 2] >> j % 2 * 16)}) * factor;
        words[i] = cvt_e4m3x4(four);
      }
      st_shared(shared_address(atoms[atom / 2]) + swizzled(row, atom % 2 * 4 + quarter),
                {words[0], words[1], words[2], words[3]});
    }
    return step;
  }
};
