// Loading the values of a row, and ordering them.
#pragma once
#include "common/numbers.cuh"

// Loads N values from token `first` of a row that need only be aligned to its elements, with `padding` past its end.
template <class Item, int N>
DEVICE Vector<Item, N, 16> fetch_run(const char* row, int first, int count, float padding) {
  using Items = Vector<Item, N, 16>;
  Items run;
  const Item* from = reinterpret_cast<const Item*>(row) + first;
  if (first + N <= count && u64(row) % Items::WORD_BYTES == 0) {
#pragma unroll
    for (int i = 0; i < Items::WORDS; ++i) run.words[i] = reinterpret_cast<const typename Items::word*>(from)[i];
  } else {
#pragma unroll
    for (int i = 0; i < N; ++i) run.items[i] = first + i < count ? from[i] : from_float<Item>(padding);
  }
  return run;
}

// Maps floats to integers of the same order. -0 and +0 get the same key.
DEVICE int key_of(float value) {
  const int bits = __float_as_int(value), size = bits & MAX_INT32;
  return bits < 0 ? -size : size;
}
DEVICE float value_of(int key) { return key < 0 ? -__int_as_float(-key) : __int_as_float(key); }
