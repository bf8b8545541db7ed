// One row of logits, as the block that works on it sees it.
//
// Each warp owns a range of adjacent groups (groups.cuh), and its lanes keep their summaries: lane i that of group i,
// merged with those of groups i + 32 and so on in a very long row. A later pass reads only the groups that reach some
// bound. The filters need several such passes, so the values that reach their bound are first listed in shared memory.
// That list is only a cache: a warp whose part overflows reads its remaining groups from the row.
//
// Parameters: those of groups.cuh and block.cuh; SHARED_BYTES (for the list).
#pragma once
#include "sampling/block.cuh"
#include "sampling/groups.cuh"

// Loads RUN values from token `first` of a row that need only be aligned to its elements, with `padding` past its end.
template <class Item> DEVICE Vector<Item, RUN, 16> fetch_run(const char* row, int first, int count, float padding) {
  using Items = Vector<Item, RUN, 16>;
  Items run;
  const Item* from = reinterpret_cast<const Item*>(row) + first;
  if (first + RUN <= count && u64(row) % Items::WORD_BYTES == 0) {
#pragma unroll
    for (int i = 0; i < Items::WORDS; ++i) run.words[i] = reinterpret_cast<const typename Items::word*>(from)[i];
  } else {
#pragma unroll
    for (int i = 0; i < RUN; ++i) run.items[i] = first + i < count ? from[i] : from_float<Item>(padding);
  }
  return run;
}

// A thread's list, whose entries lie a row of the block's threads apart. It is held as addresses, because the compiler
// would compute an array's own anew for every access.
struct List {
  static constexpr u32 STEP = 4 * THREADS;
  u32 begin, end;

  DEVICE List() {
    extern __shared__ float memory[];
    begin = end = no_hoist(shared_address(memory + threadIdx.x));
  }
  static DEVICE float& at(u32 address) { return *static_cast<float*>(__cvta_shared_to_generic(address)); }

  // Two at a time, so that their latencies overlap. The last may be NaN.
  template <class Visit> DEVICE void for_each(Visit visit) const {
#pragma unroll 1
    for (u32 address = begin; address < end; address += 2 * STEP) {
      const float first = at(address), second = address + STEP < end ? at(address + STEP) : not_a_number();
      visit(first), visit(second);
    }
  }

  // An entry for which there is no room is only counted.
  DEVICE void append_if(bool wanted, float value) {
    const u32 address = end;
    end = no_hoist(wanted ? end + STEP : end);  // or both steps go into a branch
    if (wanted & address < begin + SHARED_BYTES) at(address) = value;
  }
  DEVICE bool has_overflowed() const { return end > begin + SHARED_BYTES; }
};

struct Logits {
  const char* data;
  int vocabulary;
  int groups_each, first_group;  // of a warp, and of this one
  Summary summary;
  float listed_from;  // the list's bound
  bool is_whole;      // whether it covers all values from there up
  List entries;
  int unlisted;       // the first of the warp's groups that the list does not cover

  DEVICE Logits(int vocabulary) : vocabulary(vocabulary) {
    groups_each = ceil_div<u32>(vocabulary, GROUP_TOKENS * WARPS);
    first_group = warp_id() * groups_each;
  }

  DEVICE float at(int token) const { return to_float(reinterpret_cast<const T*>(data)[token]); }
  DEVICE void fetch(Run& values, int first) const {
    const auto run = fetch_run<T>(data, first, vocabulary, not_a_number());
#pragma unroll
    for (int i = 0; i < RUN; ++i) values[i] = to_float(run.items[i]);
  }

  // `summaries` are those of the row's groups, or null if they are still to be made.
  DEVICE void load(const char* row, const Summary* summaries, float scale) {
    data = row, summary = {}, is_whole = false;
    if (summaries) {
      for (int i = lane_id(); i < groups_each && exists(i); i += 32)
        summary = summary.merged(summaries[first_group + i], scale);
      return;
    }
    walk(FULL_MASK, 0, [&](int i, const Group& group) {
      const Summary merged = summary.merged(group.summary(scale), scale);
      if (lane_id() == i % 32) summary = merged;
      return true;
    });
  }

  // All lanes of a warp call visit(first token, values) together. Runs that lie wholly below `bound` may be left out.
  template <class Visit> DEVICE void for_each_run(float bound, Visit visit) const {
    walk(reaching(bound), 0, [&](int, const Group& group) { return group.for_each_run(visit), true; });
  }

  // Starts to bring the same runs of another row into L2.
  template <class Item> DEVICE void prefetch(const char* row, float bound) const {
    const u32 wanted = reaching(bound);
    for (int i = 0; i < groups_each; ++i) prefetch_group<Item>(row, wanted, i);
  }

  // Makes the list cover all values from `bound` up.
  DEVICE void list(float bound) {
    if (is_whole && bound >= listed_from) return;
    is_whole = true, listed_from = bound, entries.end = entries.begin;
    unlisted = walk(reaching(bound), 0, [&](int, const Group& group) {
      List longer = entries;
      group.for_each_value([&](float value) { longer.append_if(value >= bound, value); });
      if (warp_any(longer.has_overflowed())) return false;
      entries.end = longer.end;
      return true;
    });
  }

  // Calls visit(value) for all that the list covers, and perhaps for lower ones and NaN.
  template <class Visit> DEVICE void for_each_listed(Visit visit) const {
    entries.for_each(visit);
    walk(reaching(listed_from), unlisted, [&](int, const Group& group) { return group.for_each_value(visit), true; });
  }

  // The same, but a value for which stays(value) is false leaves the list. The caller then knows what the list covers,
  // and list() starts anew.
  template <class Stays> DEVICE void filter_listed(Stays stays) {
    const List before = entries;
    entries.end = entries.begin, is_whole = false;
    before.for_each([&](float value) { entries.append_if(stays(value), value); });
    List longer = entries;
    walk(reaching(listed_from), unlisted, [&](int, const Group& group) {
      return group.for_each_value([&](float value) { longer.append_if(stays(value), value); }), true;
    });
    if (!warp_any(longer.has_overflowed())) entries.end = longer.end, unlisted = groups_each;
  }

 private:
  DEVICE bool exists(int group) const { return (first_group + group) * GROUP_TOKENS < vocabulary; }
  DEVICE u32 reaching(float bound) const { return __ballot_sync(FULL_MASK, summary.largest >= bound); }

  template <class Item> DEVICE void prefetch_group(const char* row, u32 wanted, int i) const {
    const int token = (first_group + i) * GROUP_TOKENS + lane_id() * (GROUP_TOKENS / 32);
    if (wanted >> i % 32 & 1 && token < vocabulary) prefetch_l2(row + token * sizeof(Item));
  }

  // Calls visit(i, group) for the warp's groups from `i` on whose bit i % 32 is `wanted`, until that returns false.
  // Returns where it stopped.
  template <class Visit> DEVICE int walk(u32 wanted, int i, Visit visit) const {
#pragma unroll 1
    for (; i < groups_each && exists(i); ++i) {
      if (!(wanted >> i % 32 & 1)) continue;
      const Group group(data, first_group + i, vocabulary);
      if (i + 1 < groups_each) prefetch_group<T>(data, wanted, i + 1);
      if (!visit(i, group)) break;
    }
    return i;
  }
};
