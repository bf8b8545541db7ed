// One row of logits, spread over a team: read from device memory once, and then passed over in shared memory.
//
// Each warp owns a run of the vocabulary, and takes it in turns of 16 bytes a lane. A lane reads back only what
// it copied itself, so that needs no barrier. Turns past the first HELD_TURNS are read again through L2.
//
// Parameters: T, HELD_TURNS, and those of cluster.cuh.
#pragma once
#include "ptx/sm80.cuh"
#include "sampling/cluster.cuh"

constexpr int RUN = 16 / sizeof(T);  // tokens of one lane in one turn
using Run = float[RUN];

// RUN values from token `first` of a row at any alignment of its elements, with `padding` past its end.
template <class Item> DEVICE Vector<Item, RUN, 16> fetch_run(const char* row, int first, int count, float padding) {
  using Items = Vector<Item, RUN, 16>;
  Items run;
  const Item* from = reinterpret_cast<const Item*>(row) + first;
  if (first + RUN <= count && u64(row) % Items::WORD_BYTES == 0) {
#pragma unroll
    for (int i = 0; i < Items::WORDS; ++i) run.words[i] = reinterpret_cast<const typename Items::word*>(from)[i];
  } else {
#pragma unroll
    for (int i = 0; i < RUN; ++i) run.items[i] = first + i < count ? from[i] : narrow<Item>(padding);
  }
  return run;
}

DEVICE float largest_of(const Run& values) {  // NaN never is
  float top = minus_infinity();
#pragma unroll
  for (float value : values) top = fmaxf(top, value);
  return top;
}

struct Logits {
  using Raw = Vector<T, RUN, 16>;
  Raw* held;  // this lane's first; its next is 32 further on
  const char* data;
  int vocabulary, turns, start;

  DEVICE Logits(const Team& team, void* memory, int vocabulary) : vocabulary(vocabulary) {
    held = static_cast<Raw*>(memory) + threadIdx.x / 32 * 32 * HELD_TURNS + lane_id();
    turns = ceil_div<u32>(vocabulary, 32 * RUN * team.warps());
    start = (team.warp() * turns * 32 + lane_id()) * RUN;
  }

  DEVICE int first_of(int turn) const { return start + turn * 32 * RUN; }
  DEVICE float at(int token) const { return widen(reinterpret_cast<const T*>(data)[token]); }
  DEVICE Raw fetch(int turn) const { return fetch_run<T>(data, first_of(turn), vocabulary, not_a_number()); }

  DEVICE void load(const char* row) {
    data = row;
#pragma unroll 2
    for (int turn = 0; turn < min(turns, HELD_TURNS); ++turn) {
      if (first_of(turn) + RUN <= vocabulary && u64(row) % 16 == 0)
        copy_async(shared_address(held + 32 * turn), row + first_of(turn) * sizeof(T), true);
      else held[32 * turn] = fetch(turn);
    }
    await_copies();
  }

  // Starts to bring this lane's part of another row into L2.
  template <class Item> DEVICE void prefetch(const char* row) const {
    for (int turn = 0; turn < turns && first_of(turn) < vocabulary; ++turn)
      prefetch_sector(row + first_of(turn) * sizeof(Item));
  }

  // visit(first token, values) by all lanes of a warp together, in the vocabulary's order. Past its end, values are
  // NaN.
  template <class Visit> DEVICE void for_each(Visit visit) const {
    const auto take = [&](int turn, Raw raw) {
      Run values;
#pragma unroll
      for (int i = 0; i < RUN; ++i) values[i] = widen(raw.items[i]);
      visit(first_of(turn), values);
    };
#pragma unroll 2
    for (int turn = 0; turn < min(turns, HELD_TURNS); ++turn) take(turn, held[32 * turn]);

    constexpr int AT_ONCE = MOST_BLOCKS > 1 ? 1 : 4;  // a lone block holds little of a large vocabulary
#pragma unroll 1
    for (int turn = HELD_TURNS; turn < turns; turn += AT_ONCE) {
      Raw raw[AT_ONCE];
#pragma unroll
      for (int i = 0; i < AT_ONCE; ++i) raw[i] = fetch(turn + i);
#pragma unroll
      for (int i = 0; i < AT_ONCE; ++i)
        if (turn + i < turns) take(turn + i, raw[i]);
    }
  }

  // The largest of this lane's.
  DEVICE float peak() const {
    float top = minus_infinity();
    for_each([&](int, const Run& values) { top = fmaxf(top, largest_of(values)); });
    return top;
  }
};
