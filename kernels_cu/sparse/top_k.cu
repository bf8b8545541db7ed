// The positions of each row's k largest scores. A team of blocks takes a row (logits.cuh), finds the k-th largest
// (threshold.cuh), and lists those above it, then the first of those equal to it, then the first of the NaNs.
//
// Shared memory: as in sampling.cu. Limits: rows of up to 2^30 scores.
#include "sampling/threshold.cuh"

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

// Lists the chosen scores in the row's order, from `place` and up to k. Only some warps have any.
template <class Chosen> DEVICE void list_in_order(int* out, u32 place, u32 k, const Logits& row, Chosen chosen) {
  row.for_each([&](int first, const Run& values) {
    u32 count = 0;
#pragma unroll
    for (int i = 0; i < RUN; ++i) count += chosen(first + i, values[i]);
    if (!agreed(count)) return;
    const u32 through = running_sum(count);
    u32 own = place + through - count;
    place += __shfl_sync(ALL_LANES, through, 31);
#pragma unroll
    for (int i = 0; i < RUN; ++i)
      if (chosen(first + i, values[i]) && own < k) out[own++] = first + i;
  });
}

// Lists what is above `last` and what equals it, and returns how many. Each lane writes a run of its own.
DEVICE u32 list(int* out, u32 k, Team& team, const Logits& row, float last) {
  u32 above = 0, equal = 0;
  row.for_each([&](int, const Run& values) {
#pragma unroll
    for (float value : values) above += value > last, equal += value == last;
  });
  const Totals totals = team.sum(u64(equal) << 32 | above);
  u32 place = u32(totals.before) + running_sum(above) - above;
  row.for_each([&](int first, const Run& values) {
#pragma unroll
    for (int i = 0; i < RUN; ++i) {
      if (values[i] > last) out[place] = first + i;
      place += values[i] > last;
    }
  });
  place = u32(totals.all) + u32(totals.before >> 32);
  if (totals.own >> 32 && place < k) list_in_order(out, place, k, row, [&](int, float value) { return value == last; });
  return min(u32(totals.all) + u32(totals.all >> 32), k);
}

DEVICE u32 list_nans(int* out, u32 start, u32 k, Team& team, const Logits& row) {
  const auto is_nan = [&](int position, float value) { return value != value && position < row.vocabulary; };
  u32 count = 0;
  row.for_each([&](int first, const Run& values) {
#pragma unroll
    for (int i = 0; i < RUN; ++i) count += is_nan(first + i, values[i]);
  });
  const Totals totals = team.sum(count);
  list_in_order(out, start + u32(totals.before), k, row, is_nan);
  return min(start + u32(totals.all), k);
}

DEVICE int slot_of(const TopKArgs& args, int sequence, u32 position) {
  const u32 column = position / u32(args.page_size);
  const i64 page = args.table.at(sequence, column);
  return u64(page) < u64(args.pages) ? int((page - column) * args.page_size + position) : -1;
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
  int* out = args.out + i64(team.index) * args.k;
  int end = list(out, args.k, team, row, last);
  const int thread = team.rank * THREADS + threadIdx.x, threads = team.blocks * THREADS;
  if (args.table.exists()) {
    team.sync();
    for (int place = thread; place < end; place += threads)
      out[place] = slot_of(args, args.sequences[team.index], out[place]);
  } else if (end < min(length, args.k)) {
    end = list_nans(out, end, args.k, team, row);
  }
  for (int place = end + thread; place < args.k; place += threads) out[place] = -1;
}
