// The two GEMMs of decode_transposed_sm90.cu, K Q^T and V^T P^T, on cached rows in any format.
//
// 16-bit rows go to wgmma as they are, and so do fp8 keys with FP8_QUERIES. Other 8-bit rows are converted in
// registers, to float16 whatever T is, since that takes a third of the instructions that bfloat16 does. To stay in
// float16's range, a row with group scales is multiplied only by their ratios to one "key scale", which follows from
// the largest of them. The key scale is applied to the row's scores and weights in float32.
//
// Rows with a bfloat16 tail are converted to bfloat16 instead, so that one P serves all their columns. Their scales are
// powers of two, which makes that exact, and the "ratios" are the scales themselves.
#pragma once
#include "decode/queries_sm90.cuh"
#include "decode/softmax_transposed.cuh"

using Fragment = u32[4];

// Many query rows leave few registers. Keys are converted KEY_RUN columns at a time and loaded KEYS_AHEAD columns
// ahead; values are loaded VALUES_AHEAD k-steps ahead.
constexpr int KEY_RUN = ROWS == 32 ? 64 : TAIL ? 32 : 16, KEYS_AHEAD = ROWS == 32 ? 256 : 128;
constexpr int VALUES_AHEAD = ROWS == 32 && LATENT_8BIT ? 2 : 1;

static_assert(!TAIL || TAIL == 64 && GROUP == 64 && LATENT == 512 && is_same<SCALE_T, e8m0> && is_same<T, bfloat16>);

// Four stored bytes as two pairs of MmaType, times a pair of ratios if the format has group scales.
DEVICE uint2 dequantise(u32 bytes, u32 ratios) {
  const uint2 pairs = is_same<LATENT_T, int8> ? int8_as_halves(bytes) : fp8_as_halves(bytes);
  if (TAIL) {
    const auto widened = [&](u32 pair) {
      const float low = to_float(float16{u16(pair)}), high = to_float(float16{u16(pair >> 16)});
      return mul_bf16x2(__byte_perm(__float_as_uint(low), __float_as_uint(high), 0x7632), ratios);
    };
    return {widened(pairs.x), widened(pairs.y)};
  }
  return GROUP ? uint2{mul_f16x2(pairs.x, ratios), mul_f16x2(pairs.y, ratios)} : pairs;
}

// ---- Keys

// A lane's view of a tile's keys: two of its warp's 16.
struct Keys {
  static constexpr int GROUP_COLUMNS = GROUP ? GROUP : 128, GROUPS = STORED_LATENT / GROUP_COLUMNS;
  float key_scales[2] = {1.f, 1.f};
  u32 ratios[GROUPS] = {};  // for each group, one for each of the two keys

  // Overwrites the warp's scales in the tile with the ratios, in the layout that Values reads. `count` keys exist.
  DEVICE Keys(Tile& tile, u32 thread, int count) {
#if GROUP
    const int first = thread / 32 * 16, own = thread % 32 / 4;
#if TAIL
    u32 exponents[2][2];
#pragma unroll
    for (int half = 0; half < 2; ++half)
      ld_shared(exponents[half], shared_address(tile.scales[first + own + 8 * half]));
#pragma unroll
    for (int i = 0; i < GROUPS; ++i)
      ratios[i] = __byte_perm(exponents[0][i / 4], exponents[1][i / 4], 0x0400 + 0x0101 * (i % 4)) << 7 & 0x7f807f80;
#else
    float group_scales[2][4];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      load_floats<float, 16>(group_scales[half], reinterpret_cast<const char*>(tile.scales[first + own + 8 * half]));
      float largest = 0x1p-73f;
#pragma unroll
      for (int i = 0; i < GROUPS; ++i) {
        if (first + own + 8 * half >= count) group_scales[half][i] = 0.f;
        largest = fmaxf(largest, fabsf(group_scales[half][i]));
      }
      key_scales[half] = largest / 128;  // 448 * 128 is still a float16
#pragma unroll
      for (float& group_scale : group_scales[half]) group_scale = __fdividef(group_scale, key_scales[half]);
    }
#pragma unroll
    for (int i = 0; i < GROUPS; ++i) ratios[i] = pack<float16>(group_scales[0][i], group_scales[1][i]);
#endif
    __syncwarp();
#pragma unroll
    for (int first_group = 0; first_group < GROUPS; first_group += 4) {
      const int group = first_group + thread % 4;
      u32 both = 0;
#pragma unroll
      for (int i = first_group; i < GROUPS && i < first_group + 4; ++i)
        if (i == group) both = ratios[i];
      u16* to = reinterpret_cast<u16*>(tile.scales[first]) + 16 * group + own / 2 * 4 + own % 2;
      to[0] = u16(both), to[2] = u16(both >> 16);
    }
#endif
  }

  // scores = keys * queries^T. `meanwhile` is called while the last wgmmas run.
  template <class Callback>
  DEVICE void wgmma_qk(Scores& scores, const Tile& tile, const Queries& queries, u32 thread, Callback meanwhile) const {
    const SmemDesc latent(shared_address(tile.latent), Tile::ROW_GROUP_BYTES),
        rope(shared_address(tile.rope), ATOM_BYTES);
    if constexpr (FP8_QUERIES) {
      wgmma_fence();
#pragma unroll
      for (int column = 0; column < LATENT + ROPE; column += 32)
        wgmma_e4m3(scores, column < LATENT ? latent.at(Tile::byte_offset(column)) : rope.at(column - LATENT),
                   queries.at(column), column == 0);
      wgmma_commit();
    } else if constexpr (LATENT_8BIT) {
      wgmma_qk_8bit(scores, tile, queries, thread);
    } else {
      wgmma_fence();
#pragma unroll
      for (int column = 0; column < LATENT; column += 16)
        wgmma<T, K_MAJOR>(scores, latent.at(Tile::byte_offset(2 * column)), queries.at(column), column == 0);
    }
    if constexpr (KEY_SCALES) {
      wgmma_wait<0>();
      fence_operands(scores);
      scale_rows(scores, key_scales);
      wgmma_begin(scores);
    }
#pragma unroll
    for (int column = 0; column < STORED_ROPE && !ROPE_8BIT; column += 16)
      wgmma<T, K_MAJOR>(scores, rope.at(2 * column), queries.at(STORED_LATENT + column));
    if (!LATENT_8BIT || (STORED_ROPE && !ROPE_8BIT)) wgmma_commit();  // an empty group would cost a wgmma
    meanwhile();
    wgmma_wait<0>();
    fence_operands(scores);
  }

 private:
  // The next columns are converted while the wgmmas on the previous ones run.
  DEVICE void wgmma_qk_8bit(Scores& scores, const Tile& tile, const Queries& queries, u32 thread) const {
    constexpr int WIDTH = STORED_LATENT + (ROPE_8BIT ? ROPE : 0), RUN = KEY_RUN;
    const u32 row = thread / 32 * 16 + thread % 16, piece = thread % 32 / 16;
    const u32 latent = shared_address(tile.latent) + Tile::piece_offset(row, piece);
    const u32 rope = shared_address(tile.rope) + swizzled(row, piece);
    u32 bytes[ceil_div(WIDTH, 32)][4];
    const auto load_run = [&](int first) {
#pragma unroll
      for (int column = first; column < first + RUN && column < WIDTH; column += 16)
        if (column % 32 == 0)
          ldmatrix_x4(bytes[column / 32],
                      column < LATENT ? (latent ^ column % 128) + column / 128 * ATOM_BYTES : rope ^ column % 128);
    };
#pragma unroll
    for (int first = 0; first < KEYS_AHEAD; first += RUN) load_run(first);
#pragma unroll
    for (int first = 0; first < WIDTH; first += RUN) {
      wgmma_wait<RUN == 16 ? 3 : 1>();
      Fragment keys[RUN / 16];
#pragma unroll
      for (int column = first; column < first + RUN && column < WIDTH; column += 16) {
#pragma unroll
        for (int half = 0; half < 2; ++half) {
          const u32 ratio = __byte_perm(ratios[column / GROUP_COLUMNS % GROUPS], 0, half ? 0x3232 : 0x1010);
          const uint2 four = dequantise(bytes[column / 32][column / 16 % 2 * 2 + half], ratio);
          keys[column % RUN / 16][half] = four.x, keys[column % RUN / 16][half + 2] = four.y;
        }
        fence_operands(keys[column % RUN / 16]);
      }
      wgmma_fence();
#pragma unroll
      for (int column = first; column < first + RUN && column < WIDTH; column += 16)
        wgmma<MmaType, K_MAJOR>(scores, keys[column % RUN / 16], queries.at(column), column == 0);
      wgmma_commit();
      load_run(first + KEYS_AHEAD);
    }
  }
};

// ---- Values

// Eight warps hold the output, and the lanes l with the same l / 4 hold COLUMNS adjacent columns of it. wgmma j of a
// k-step computes their columns 2j and 2j + 1, as its two row halves.
constexpr int COLUMNS = LATENT / 64;
using Output = Scores[COLUMNS / 2];

// A lane's columns of four of a k-step's 16 keys: key 2 * (lane % 4), the next, and the two eight further on.
struct Values {
  static constexpr int BYTES = COLUMNS * sizeof(LATENT_T);
  u32 words[4][BYTES / 4];
  uint2 ratios = {};

  // `thread` counts among the eight warps.
  DEVICE void load(const Tile& tile, int first_key, u32 thread) {
    const u32 byte = thread / 4 * BYTES;
    const u32 from = shared_address(tile.latent) + Tile::piece_offset(thread % 4 * 2, byte / 16) + byte % 16;
#pragma unroll
    for (int i = 0; i < 4; ++i)
      ld_shared(words[i], (from ^ i % 2 * 144) + (first_key / 8 + i / 2) * Tile::ROW_GROUP_BYTES);
#if GROUP
    ratios = reinterpret_cast<const uint2*>(tile.scales[first_key])[byte / GROUP * 4 + thread % 4];
#endif
  }

  DEVICE void make_fragment(Fragment& fragment, int j) const {
#pragma unroll
    for (int i = 0; i < 4; i += 2) {
      const u32 a = words[i][j * sizeof(LATENT_T) / 2], b = words[i + 1][j * sizeof(LATENT_T) / 2];
      const uint2 two = LATENT_8BIT
                            ? dequantise(__byte_perm(a, b, j % 2 ? 0x7362 : 0x5140), i ? ratios.y : ratios.x)
                            : uint2{__byte_perm(a, b, 0x5410), __byte_perm(a, b, 0x7632)};
      fragment[i] = two.x, fragment[i + 1] = two.y;
    }
    fence_operands(fragment);
  }
};

// The last of the eight warps has the tail's columns, and makes its fragments `first` and the next straight from them.
DEVICE void load_tail(Fragment (&fragments)[2], const Tile& tile, int first_key, int first, u32 thread) {
  const u32 from = shared_address(tile.rope) + swizzled(thread % 4 * 2, thread % 32 / 4) + 4 * first;
#pragma unroll
  for (int i = 0; i < 4; i += 2) {
    u32 a[2], b[2];
    ld_shared(a, from + (first_key / 8 + i / 2) * ATOM_BYTES);
    ld_shared(b, (from ^ 144) + (first_key / 8 + i / 2) * ATOM_BYTES);
#pragma unroll
    for (int j = 0; j < 2; ++j)
      fragments[j][i] = __byte_perm(a[j], b[j], 0x5410), fragments[j][i + 1] = __byte_perm(a[j], b[j], 0x7632);
  }
}

// out += V^T P^T, two wgmmas at a time.
DEVICE void wgmma_pv(Output& out, const Tile& tile, u32 thread) {
  const SmemDesc weights(tile.weights(), ATOM_BYTES);
  const bool is_tail = TAIL && warp_any(thread / 32 == 7);
  Values values[KEYS / 16];
#pragma unroll
  for (int step = 0; step < VALUES_AHEAD; ++step) values[step].load(tile, 16 * step, thread);
#pragma unroll
  for (int step = 0; step < KEYS / 16; ++step) {
#pragma unroll
    for (int first = 0; first < COLUMNS / 2; first += 2) {
      wgmma_wait<1>();
      Fragment fragments[2];
      if (is_tail) {
        load_tail(fragments, tile, 16 * step, first, thread);
      } else {
#pragma unroll
        for (int i = 0; i < 2; ++i) values[step].make_fragment(fragments[i], first + i);
      }
      if (TAIL) fence_operands(fragments[0]), fence_operands(fragments[1]);
      if (first + 2 == COLUMNS / 2 && step + VALUES_AHEAD < KEYS / 16)
        values[step + VALUES_AHEAD].load(tile, 16 * (step + VALUES_AHEAD), thread);
      wgmma_fence();
#pragma unroll
      for (int i = 0; i < 2; ++i) wgmma<MmaType, K_MAJOR>(out[first + i], fragments[i], weights.at(32 * step));
      wgmma_commit();
    }
  }
  wgmma_wait<0>();
#pragma unroll
  for (Scores& sums : out) fence_operands(sums);
}
