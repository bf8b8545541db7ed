// The two products of decode_transposed_sm90.cu, on rows in any format.
//
// 16-bit rows are multiplied as they are, and so are fp8 keys with FP8_QUERIES. Other 8-bit rows are widened in
// registers, to float16 whatever T is, since that takes a third of the instructions that bfloat16 does. To stay in its
// range, a grouped row is multiplied only by its scales' ratios to the largest. That one is the row's gain, and goes
// into its scores and its weights in float32.
#pragma once
#include "decode/queries_sm90.cuh"
#include "decode/softmax_transposed.cuh"

using Fragment = u32[4];

// Many rows leave few registers. Keys are widened KEY_RUN columns at a time, and loaded KEYS_AHEAD columns before;
// values are loaded VALUES_AHEAD steps before.
constexpr int KEY_RUN = ROWS == 32 ? 64 : 16, KEYS_AHEAD = ROWS == 32 ? 256 : 128;
constexpr int VALUES_AHEAD = ROWS == 32 && NARROW_LATENT ? 2 : 1;

// Four stored bytes as two pairs, times a pair of ratios if the format has groups.
DEVICE uint2 widened(u32 bytes, u32 ratios) {
  const uint2 pairs = same<LATENT_T, int8> ? int8_as_halves(bytes) : fp8_as_halves(bytes);
  return GROUP ? uint2{multiply_halves(pairs.x, ratios), multiply_halves(pairs.y, ratios)} : pairs;
}

// ---- Keys

// A lane's view of a tile's keys: two of its warp's 16.
struct Keys {
  static constexpr int GROUPS = LATENT / 128;
  float gains[2] = {1.f, 1.f};
  u32 ratios[GROUPS] = {};  // of both keys

  // Leaves the ratios in the place of the warp's scales, as Values reads them. `count` of the tile's keys exist.
  DEVICE Keys(Tile& tile, u32 thread, int count) {
#if GROUP
    const int first = thread / 32 * 16, own = thread % 32 / 4, group = thread % 4;
    float shares[2][4];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      load_floats<float, 16>(shares[half], reinterpret_cast<const char*>(tile.scales[first + own + 8 * half]));
      float largest = 0x1p-73f;
#pragma unroll
      for (int i = 0; i < GROUPS; ++i) {
        if (first + own + 8 * half >= count) shares[half][i] = 0.f;
        largest = fmaxf(largest, fabsf(shares[half][i]));
      }
      gains[half] = largest / 128;  // 448 * 128 is still a float16
#pragma unroll
      for (float& share : shares[half]) share = __fdividef(share, gains[half]);
    }
    u32 both = 0;
#pragma unroll
    for (int i = 0; i < GROUPS; ++i) {
      ratios[i] = pack<float16>(shares[0][i], shares[1][i]);
      if (i == group) both = ratios[i];
    }
    __syncwarp();
    u16* to = reinterpret_cast<u16*>(tile.scales[first]) + 16 * group + own / 2 * 4 + own % 2;
    to[0] = u16(both), to[2] = u16(both >> 16);
#endif
  }

  // scores = keys * queries^T
  DEVICE void multiply(Scores& scores, const Tile& tile, const Queries& queries, u32 thread) const {
    const Operand latent(shared_address(tile.latent), Tile::DOWN), rope(shared_address(tile.rope), ATOM_BYTES);
    if constexpr (FP8_QUERIES) {
      fence_registers();
#pragma unroll
      for (int column = 0; column < LATENT + ROPE; column += 32)
        fp8_product(scores, column < LATENT ? latent.at(Tile::byte_offset(column)) : rope.at(column - LATENT),
                    queries.at(column), column == 0);
      commit_products();
    } else if constexpr (NARROW_LATENT) {
      multiply_narrow(scores, tile, queries, thread);
    } else {
      fence_registers();
#pragma unroll
      for (int column = 0; column < LATENT; column += 16)
        product<T, AS_KEYS>(scores, latent.at(Tile::byte_offset(2 * column)), queries.at(column), column == 0);
    }
    if constexpr (GROUP != 0) {
      await_products<0>();
      pin(scores);
      scale_rows(scores, gains);
      begin_products(scores);
    }
#pragma unroll
    for (int column = 0; column < ROPE && !NARROW_ROPE; column += 16)
      product<T, AS_KEYS>(scores, rope.at(2 * column), queries.at(LATENT + column));
    if (!NARROW_LATENT || (ROPE && !NARROW_ROPE)) commit_products();  // an empty group would cost a product
    await_products<0>();
    pin(scores);
  }

 private:
  // The next columns are widened while the products of the last run.
  DEVICE void multiply_narrow(Scores& scores, const Tile& tile, const Queries& queries, u32 thread) const {
    constexpr int WIDTH = LATENT + (NARROW_ROPE ? ROPE : 0), RUN = KEY_RUN;
    const u32 row = thread / 32 * 16 + thread % 16, piece = thread % 32 / 16;
    const u32 latent = shared_address(tile.latent) + Tile::piece_offset(row, piece);
    const u32 rope = shared_address(tile.rope) + swizzled(row, piece);
    u32 bytes[ceil_div(WIDTH, 32)][4];
    const auto load_run = [&](int first) {
#pragma unroll
      for (int column = first; column < first + RUN && column < WIDTH; column += 16)
        if (column % 32 == 0) load_matrices(bytes[column / 32],
                      column < LATENT ? (latent ^ column % 128) + column / 128 * ATOM_BYTES : rope ^ column % 128);
    };
#pragma unroll
    for (int first = 0; first < KEYS_AHEAD; first += RUN) load_run(first);
#pragma unroll
    for (int first = 0; first < WIDTH; first += RUN) {
      await_products<RUN == 16 ? 3 : 1>();
      Fragment keys[RUN / 16];
#pragma unroll
      for (int column = first; column < first + RUN && column < WIDTH; column += 16) {
#pragma unroll
        for (int half = 0; half < 2; ++half) {
          const u32 ratio = __byte_perm(ratios[column / 128 % GROUPS], 0, half ? 0x3232 : 0x1010);
          const uint2 four = widened(bytes[column / 32][column / 16 % 2 * 2 + half], ratio);
          keys[column % RUN / 16][half] = four.x, keys[column % RUN / 16][half + 2] = four.y;
        }
        pin(keys[column % RUN / 16]);
      }
      fence_registers();
#pragma unroll
      for (int column = first; column < first + RUN && column < WIDTH; column += 16)
        product<Wide, AS_KEYS>(scores, keys[column % RUN / 16], queries.at(column), column == 0);
      commit_products();
      load_run(first + KEYS_AHEAD);
    }
  }
};

// ---- Values

// Eight warps hold the output, and the lanes l with the same l / 4 hold COLUMNS neighbouring columns of it. Product j
// makes their columns 2j and 2j + 1, as its two row halves.
constexpr int COLUMNS = LATENT / 64;
using Output = Scores[COLUMNS / 2];

// A lane's columns of four keys in 16: 2 * (lane % 4), the next, and the two eight further on.
struct Values {
  static constexpr int BYTES = COLUMNS * sizeof(LATENT_T);
  u32 words[4][BYTES / 4];
  uint2 ratios = {};

  // `thread` counts among the eight warps.
  DEVICE void load(const Tile& tile, int first_key, u32 thread) {
    const u32 byte = thread / 4 * BYTES;
    const u32 from = shared_address(tile.latent) + Tile::piece_offset(thread % 4 * 2, byte / 16) + byte % 16;
#pragma unroll
    for (int i = 0; i < 4; ++i) load_shared(words[i], (from ^ i % 2 * 144) + (first_key / 8 + i / 2) * Tile::DOWN);
#if GROUP
    ratios = reinterpret_cast<const uint2*>(tile.scales[first_key])[byte / GROUP * 4 + thread % 4];
#endif
  }

  DEVICE void make(Fragment& fragment, int product) const {
#pragma unroll
    for (int i = 0; i < 4; i += 2) {
      const u32 a = words[i][product * sizeof(LATENT_T) / 2], b = words[i + 1][product * sizeof(LATENT_T) / 2];
      const uint2 two = NARROW_LATENT
                            ? widened(__byte_perm(a, b, product % 2 ? 0x7362 : 0x5140), i ? ratios.y : ratios.x)
                            : uint2{__byte_perm(a, b, 0x5410), __byte_perm(a, b, 0x7632)};
      fragment[i] = two.x, fragment[i + 1] = two.y;
    }
    pin(fragment);
  }
};

// out += values^T * weights^T, two products at a time.
DEVICE void add_values(Output& out, const Tile& tile, u32 thread) {
  const Operand weights(shared_address(tile.rope), ATOM_BYTES);
  Values values[KEYS / 16];
#pragma unroll
  for (int step = 0; step < VALUES_AHEAD; ++step) values[step].load(tile, 16 * step, thread);
#pragma unroll
  for (int step = 0; step < KEYS / 16; ++step) {
#pragma unroll
    for (int first = 0; first < COLUMNS / 2; first += 2) {
      await_products<1>();
      Fragment fragments[2];
#pragma unroll
      for (int i = 0; i < 2; ++i) values[step].make(fragments[i], first + i);
      if (first + 2 == COLUMNS / 2 && step + VALUES_AHEAD < KEYS / 16)
        values[step + VALUES_AHEAD].load(tile, 16 * (step + VALUES_AHEAD), thread);
      fence_registers();
#pragma unroll
      for (int i = 0; i < 2; ++i) product<Wide, AS_KEYS>(out[first + i], fragments[i], weights.at(32 * step));
      commit_products();
    }
  }
  await_products<0>();
#pragma unroll
  for (Scores& sums : out) pin(sums);
}
