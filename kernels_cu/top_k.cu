// The positions of each row's k largest scores. A team of blocks takes a row (logits.cuh), finds the k-th largest
// (threshold.cuh), and lists those above it, then those equal to it, then the NaNs, each in the row's order.
//
// Shared memory: as in sampling.cu. Limits: rows of up to 2^30 scores.
#include "threshold.cuh"

struct TopKArgs {
  Matrix scores;
  Integers lens;  // optional
  int* out;       // [rows, k]
  // With these two the result is slots instead of positions, and NaN marks a key that must not be chosen.
  Table table;
  const int* sequences;  // [rows]
  int pages, page_size;
  int width, k;
};

DEVICE int result_for(const TopKArgs& args, int row, u32 position) {
  if (!args.table.exists()) return position;
  const u32 column = position / u32(args.page_size);
  const i64 page = args.table.at(args.sequences[row], column);
  return u64(page) < u64(args.pages) ? int((page - column) * args.page_size + position) : -1;
}

// Lists, from `start` and up to k, the scores whose kind_of is 0 and then those whose is 1. Returns the end of the list.
template <class Kind> DEVICE int list(const TopKArgs& args, Team& team, const Logits& row, int start, Kind kind_of) {
  const auto counts_of = [&](int first, const Run& values) {  // of both kinds, in 16 bits each
    u32 counts = 0;
#pragma unroll
    for (int i = 0; i < RUN; ++i) counts += kind_of(first + i, values[i]) == 0 ? 1 : kind_of(first + i, values[i]) == 1 ? 1 << 16 : 0;
    return counts;
  };
  u64 own = 0;
  row.for_each([&](int first, const Run& values) {
    const u32 counts = counts_of(first, values);
    own += u64(counts >> 16) << 32 | counts & 0xffff;
  });
  const Totals totals = team.sum(own);
  u32 next[2] = {start + u32(totals.before), start + u32(totals.all) + u32(totals.before >> 32)};
  int* out = args.out + i64(team.index) * args.k;
  row.for_each([&](int first, const Run& values) {
    const u32 counts = counts_of(first, values), through = running_sum(counts), before = through - counts;
    u32 places[2] = {next[0] + (before & 0xffff), next[1] + (before >> 16)};
    const u32 all = __shfl_sync(ALL_LANES, through, 31);
    next[0] += all & 0xffff, next[1] += all >> 16;
#pragma unroll
    for (int i = 0; i < RUN; ++i) {
      const int kind = kind_of(first + i, values[i]);
      const u32 place = kind == 0 ? places[0]++ : kind == 1 ? places[1]++ : args.k;
      if (place < args.k) out[place] = result_for(args, team.index, first + i);
    }
  });
  return least<u32>(start + u32(totals.all) + u32(totals.all >> 32), args.k);
}

extern "C" __global__ void __launch_bounds__(THREADS, RESIDENT) top_k(const __grid_constant__ TopKArgs args) {
  extern __shared__ uint4 held[];
  __shared__ Team::Mailboxes mailboxes;
  __shared__ Search::Shared histograms;
  Team team(mailboxes);
  Search search(histograms);
  await_earlier_kernels();
  const int length = args.lens.data ? clamp(args.lens.at(team.index), 0, args.width) : args.width;
  Logits row(team, held, length);
  row.load(args.scores.at(team.index));

  float last = minus_infinity();
  if (length > args.k) {
    const float top = value_of(team.largest(key_of(row.peak()), 0).x);
    last = search.kth_largest(team, row, args.k, minus_infinity(), top);
  }
  int end = list(args, team, row, 0, [&](int, float value) { return value > last ? 0 : value == last ? 1 : 2; });
  if (end < min(length, args.k) && !args.table.exists())
    end = list(args, team, row, end, [&](int position, float value) { return value != value && position < length ? 0 : 2; });
  for (i64 place = end + team.rank * THREADS + threadIdx.x; place < args.k; place += team.blocks * THREADS)
    args.out[i64(team.index) * args.k + place] = -1;
}
