// Merges two attention states. Up to a warp of lanes share one head of one token, eight columns each at
// a time; as they all read its statistics before one writes them, it works in place.
//
// Parameters: COLUMNS; A_T, B_T and OUT_T, the outputs' types; IO_ALIGN, of all their rows; PAIRS, if the
// statistics are (max, sum) and not lse; ROW_LANES. No shared memory.
#include "numbers.cuh"

// float32 [tokens, heads] or [tokens, heads, 2], at any strides.
struct Statistics {
  Tensor rows;
  i64 sum_offset;

  DEVICE float& top(u32 token, u32 head) const { return *reinterpret_cast<float*>(rows.at(token, head)); }
  DEVICE float& sum(u32 token, u32 head) const { return *reinterpret_cast<float*>(rows.at(token, head) + sum_offset); }
};

struct MergeArgs {
  Tensor a, b, out;
  Statistics of_a, of_b, of_out;
  Integers cu_q_lens, ops;
  i64 tokens, heads, batch;
};

struct State {
  float top = minus_infinity(), sum = 0.f;

  DEVICE void load(const Statistics& from, u32 token, u32 head) {
    top = from.top(token, head);
    sum = top == minus_infinity() ? 0.f : PAIRS ? from.sum(token, head) : 1.f;
    if (sum == 0.f) top = minus_infinity();
  }
  DEVICE float weight(float peak) const { return sum == 0.f ? 0.f : sum * expf(top - peak); }
};

extern "C" __global__ void __launch_bounds__(THREADS) merge(const __grid_constant__ MergeArgs args) {
  await_earlier_kernels();
  const u32 row = blockIdx.x * (THREADS / ROW_LANES) + threadIdx.x / ROW_LANES, token = row / u32(args.heads), head = row % u32(args.heads);
  const bool exists = token < args.tokens;
  bool uses_a = exists, uses_b = exists;
  if (args.cu_q_lens.data) {
    const int sequence = args.cu_q_lens.part_holding(token, args.batch);
    const i64 op = sequence == args.batch || !args.ops.data ? 1 : args.ops.at(sequence);
    uses_a &= sequence < args.batch && op != 2;
    uses_b &= sequence < args.batch && op != 0;
  }

  State a, b;
  if (uses_a) a.load(args.of_a, token, head);
  if (uses_b) b.load(args.of_b, token, head);
  float peak, total;
#pragma unroll 4
  for (int first = 0; first < COLUMNS; first += 8 * ROW_LANES) {
    const int column = first + 8 * (threadIdx.x % ROW_LANES);
    Octet from_a = {}, from_b = {}, merged;
    if (uses_a && column < COLUMNS) load_octet<A_T, COLUMNS, IO_ALIGN>(from_a, args.a.at(token, head), column);
    if (uses_b && column < COLUMNS) load_octet<B_T, COLUMNS, IO_ALIGN>(from_b, args.b.at(token, head), column);
    peak = fmaxf(a.top, b.top);
    total = a.weight(peak) + b.weight(peak);
    const float share_a = a.weight(peak) / total, share_b = b.weight(peak) / total;
#pragma unroll
    for (int i = 0; i < 8; ++i)  // an empty side may hold anything
      merged[i] = (a.sum == 0.f ? 0.f : share_a * from_a[i]) + (b.sum == 0.f ? 0.f : share_b * from_b[i]);
    if (exists && column < COLUMNS) store_octet<OUT_T, COLUMNS, IO_ALIGN>(args.out.at(token, head), column, merged);
  }

  __syncwarp();
  if (!exists || threadIdx.x % ROW_LANES) return;
  args.of_out.top(token, head) = PAIRS ? peak : peak + logf(total);
  if (PAIRS) args.of_out.sum(token, head) = total;
}
