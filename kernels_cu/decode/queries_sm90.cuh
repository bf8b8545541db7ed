// The queries of decode_transposed_sm90.cu, in shared memory and in the type of the keys that they meet.
//
// 8-bit keys are widened to float16 (operands_sm90.cuh). A bfloat16 query is then scaled by a power of two, so that its
// largest element is near 2^14, which is exact down to 2^-31 of that. With FP8_QUERIES it is rounded to e4m3 instead.
#pragma once
#include "decode/tiles_sm90.cuh"

constexpr bool NARROW_LATENT = sizeof(LATENT_T) == 1, NARROW_ROPE = sizeof(ROPE_T) == 1;
using Wide = Either<NARROW_LATENT, float16, T>;
static_assert(!FP8_QUERIES || NARROW_ROPE && ROPE % 32 == 0 && ROWS == 64);

// The second operand of the scores: 128 bytes of each row at a time, and the rope last.
struct Queries {
  static constexpr int ATOMS = LATENT / 64, BYTES = FP8_QUERIES ? 1 : 2;  // of an element
  using Runs = u32[ATOMS + 1][8];                                          // a lane's part of a row
  alignas(ATOM_BYTES) u8 atoms[LATENT * BYTES / 128 + 1][ROWS * 128];

  DEVICE u64 at(int column) const {
    return Operand(shared_address(atoms), ATOM_BYTES).at(column * BYTES / 128 * ROWS * 128 + column * BYTES % 128);
  }

  // Four neighbouring lanes take a row, 16 columns at a time. Returns what its scores must be multiplied by.
  // The queries take the sign of the scale.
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
    if constexpr (FP8_QUERIES) return store_rounded(runs, row, quarter, args.scale);
    else return store_exactly(runs, row, quarter, args.scale);
  }

 private:
  // Of the row's elements, but for NaN.
  static DEVICE float largest_size(const Runs& runs) {
    u32 sizes[2] = {};
#pragma unroll
    for (int i = 0; i < 8 * (ATOMS + 1); ++i) sizes[i % 2] = larger_sizes<T>(sizes[i % 2], runs[i / 8][i % 8]);
    const u32 both = larger_sizes<T>(sizes[0], sizes[1]);
    return lanes_max<4>(fmaxf(fabsf(widen(T{u16(both)})), fabsf(widen(T{u16(both >> 16)}))));
  }

  DEVICE float store_exactly(Runs& runs, int row, int quarter, float sign) {
    const int shift = same<Wide, T> ? 0 : min(127 + 14 - (__float_as_int(largest_size(runs)) >> 23), 100);
    const float factor = copysignf(power_of_two(shift), sign);
#pragma unroll
    for (int atom = 0; atom < ATOMS + (ROPE > 0); ++atom) {
      const bool narrow = atom < ATOMS ? NARROW_LATENT : NARROW_ROPE;
      u32(&run)[8] = runs[atom];
#pragma unroll
      for (u32& pair : run) {
        const float low = __uint_as_float(pair << 16) * factor, high = __uint_as_float(pair & 0xffff0000) * factor;
        if (same<Wide, T>) pair ^= sign < 0.f ? 0x80008000 : 0;
        else pair = narrow ? pack<Wide>(low, high) : pack<T>(low, high);
      }
      // A lane reads four neighbouring bytes of a key where wgmma expects two columns and the two eight further on.
#pragma unroll
      for (int i = 0; i < 2; ++i)
        store_shared(shared_address(atoms[atom]) + swizzled(row, 2 * quarter + i),
                     narrow ? uint4{run[i], run[i + 2], run[i + 4], run[i + 6]}
                            : uint4{run[4 * i], run[4 * i + 1], run[4 * i + 2], run[4 * i + 3]});
    }
    return power_of_two(-shift);
  }

  // The row's largest element becomes 448.
  DEVICE float store_rounded(const Runs& runs, int row, int quarter, float sign) {
    const float step = fmaxf(largest_size(runs) / E4M3_TOP, 0x1p-100f), factor = copysignf(__fdividef(1.f, step), sign);
#pragma unroll
    for (int atom = 0; atom <= ATOMS; ++atom) {
      u32 words[4];
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        float four[4];
#pragma unroll
        for (int j = 0; j < 4; ++j) four[j] = widen(T{u16(runs[atom][2 * i + j / 2] >> j % 2 * 16)}) * factor;
        words[i] = pack_fp8(four);
      }
      store_shared(shared_address(atoms[atom / 2]) + swizzled(row, atom % 2 * 4 + quarter),
                   {words[0], words[1], words[2], words[3]});
    }
    return step;
  }
};
