// The positions of each row's k largest scores.
//
// A cluster takes one row (logits.cuh) and finds the k-th largest score by radix select (threshold.cuh), so nothing is
// sorted. It lists the scores above that, then the earliest of those equal to it, then the earliest NaNs.
//
// Shared memory: as in sampling.cu. Limits: rows of up to 2^30 scores. Parameters: as in sampling.cu.
#include "sampling/threshold.cuh"

struct TopKArgs {
  Matrix scores;
  Integers lens;  // optional
  int* out;       // [rows, k]
  // With `table` and `sequences`, the result is cache slots instead of positions, and a NaN score is never chosen.
  Table table;
  const int* sequences;  // [rows]
  int pages, page_size;
  int width, k;
};

// Lists the positions of the chosen scores in row order, from out[out_index] and up to k. Only some warps have any.
template <class Chosen> DEVICE void list_in_order(int* out, u32 out_index, u32 k, const Logits& row, Chosen chosen) {
  row.for_each([&](int first, const Run& values) {
    u32 count = 0;
#pragma unroll
    for (int i = 0; i < RUN; ++i) count += chosen(first + i, values[i]);
    if (!warp_any(count)) return;
    const u32 inclusive = warp_prefix_sum(count);
    u32 own = out_index + inclusive - count;
    out_index += __shfl_sync(FULL_MASK, inclusive, 31);
#pragma unroll
    for (int i = 0; i < RUN; ++i)
      if (chosen(first + i, values[i]) && own < k) out[own++] = first + i;
  });
}

// Lists the scores above `kth`, then those equal to it, and returns how many. Each lane writes a range of its own.
DEVICE u32 list(int* out, u32 k, Cluster& cluster, const Logits& row, float kth) {
  u32 above = 0, equal = 0;
  row.for_each([&](int, const Run& values) {
#pragma unroll
    for (float value : values) above += value > kth, equal += value == kth;
  });
  const Totals totals = cluster.sum(u64(equal) << 32 | above);
  u32 out_index = u32(totals.before) + warp_prefix_sum(above) - above;
  row.for_each([&](int first, const Run& values) {
#pragma unroll
    for (int i = 0; i < RUN; ++i) {
      if (values[i] > kth) out[out_index] = first + i;
      out_index += values[i] > kth;
    }
  });
  out_index = u32(totals.all) + u32(totals.before >> 32);
  if (totals.own >> 32 && out_index < k)
    list_in_order(out, out_index, k, row, [&](int, float value) { return value == kth; });
  return min(u32(totals.all) + u32(totals.all >> 32), k);
}

DEVICE u32 list_nans(int* out, u32 start, u32 k, Cluster& cluster, const Logits& row) {
  const auto is_nan = [&](int position, float value) { return value != value && position < row.vocabulary; };
  u32 count = 0;
  row.for_each([&](int first, const Run& values) {
#pragma unroll
    for (int i = 0; i < RUN; ++i) count += is_nan(first + i, values[i]);
  });
  const Totals totals = cluster.sum(count);
  list_in_order(out, start + u32(totals.before), k, row, is_nan);
  return min(start + u32(totals.all), k);
}

DEVICE int slot_of(const TopKArgs& args, int sequence, u32 position) {
  const u32 column = position / u32(args.page_size);
  const i64 page = args.table.at(sequence, column);
  return u64(page) < u64(args.pages) ? int((page - column) * args.page_size + position) : -1;
}

extern "C" __global__ void __launch_bounds__(THREADS, RESIDENT) top_k(const __grid_constant__ TopKArgs args) {
  extern __shared__ uint4 cached[];
  __shared__ Cluster::ExchangeBuffers exchange_buffers;
  __shared__ RadixSelect::Shared histograms;
  Cluster cluster(exchange_buffers);
  RadixSelect select(histograms);
  pdl_wait();
  const int length = args.lens.data ? clamp(args.lens.at(cluster.index), 0, args.width) : args.width;
  Logits row(cluster, cached, length);
  row.load(args.scores.at(cluster.index));

  float kth = minus_infinity();
  if (length > args.k) {
    const float row_max = value_of(cluster.max2(key_of(row.lane_max()), 0).x);
    kth = select.kth_largest(cluster, row, args.k, minus_infinity(), row_max);
  }
  int* out = args.out + i64(cluster.index) * args.k;
  int end = list(out, args.k, cluster, row, kth);
  const int thread = cluster.rank * THREADS + threadIdx.x, threads = cluster.blocks * THREADS;
  if (args.table.exists()) {
    cluster.sync();
    for (int out_index = thread; out_index < end; out_index += threads)
      out[out_index] = slot_of(args, args.sequences[cluster.index], out[out_index]);
  } else if (end < min(length, args.k)) {
    end = list_nans(out, end, args.k, cluster, row);
  }
  for (int out_index = end + thread; out_index < args.k; out_index += threads) out[out_index] = -1;
}
