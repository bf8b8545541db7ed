// Loading the values of a row, and ordering them.
#pragma once
#include "common/numbers.cuh"

// COUNT runs of N adjacent values, each STEP tokens after the one before, from a row that need only be aligned to its
// elements. Past its end they are `padding`. They stay packed in 32-bit words until they are used: with separate 16-bit
// elements the compiler would unpack each load, and so wait for it, before it starts the next.
template <class Item, int N, int COUNT, int STEP> struct Runs {
  static constexpr int PER_WORD = 4 / sizeof(Item);
  using Words = Vector<u32, N / PER_WORD, 16>;
  static_assert(Words::WORDS == 1);
  Words runs[COUNT];

  DEVICE Runs(const char* row, int first, int count, float padding) {
    const Item* from = reinterpret_cast<const Item*>(row) + first;
    if (u64(row) % sizeof(Words) == 0 && first + (COUNT - 1) * STEP + N <= count) {
#pragma unroll
      for (int run = 0; run < COUNT; ++run)
        runs[run].words[0] = *reinterpret_cast<const typename Words::word*>(from + run * STEP);
      return;
    }
#pragma unroll
    for (int run = 0; run < COUNT; ++run) {
      const auto bits = [&](int i) {
        const Item item = first + run * STEP + i < count ? from[run * STEP + i] : from_float<Item>(padding);
        if constexpr (PER_WORD == 1) return __float_as_uint(item);
        else return u32(item.bits);
      };
#pragma unroll
      for (int i = 0; i < N; i += PER_WORD)
        runs[run].items[i / PER_WORD] = PER_WORD == 1 ? bits(i) : bits(i) | bits(i + 1) << 16;
    }
  }

  DEVICE float at(int run, int i) const {
    const u32 word = runs[run].items[i / PER_WORD];
    if constexpr (PER_WORD == 1) return __uint_as_float(word);
    else return to_float(Item{u16(word >> i % 2 * 16)});
  }
};

// Maps floats to integers of the same order. -0 and +0 get the same key.
DEVICE int key_of(float value) {
  const int bits = __float_as_int(value), size = bits & MAX_INT32;
  return bits < 0 ? -size : size;
}
DEVICE float value_of(int key) { return key < 0 ? -__int_as_float(-key) : __int_as_float(key); }
