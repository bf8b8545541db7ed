// Merges two attention states. Up to a warp of lanes share one head of one token, eight columns each at
// a time; as they all read its statistics before one writes them, it works in place.
//
// Parameters: COLUMNS; A_T, B_T and OUT_T, the outputs' types; IO_ALIGN, of all their rows; PAIRS, if the
// statistics are (max, sum) and not lse; ROW_LANES. No shared memory.
#include "common/numbers.cuh"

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

constexpr int OCTETS = ceil_div(COLUMNS, 8), AT_ONCE = 1;

struct State {
  float top, sum;  // -inf and 0 for a side that is empty or not used

  DEVICE State(const Statistics& from, u32 token, u32 head, bool used)
      : top(from.top(token, head)), sum(PAIRS ? from.sum(token, head) : 1.f) {
    const bool empty = !used | top == minus_infinity() | sum == 0.f;
    top = empty ? minus_infinity() : top;
    sum = empty ? 0.f : sum;
  }
  DEVICE float weight(float peak) const { return sum * fast_exp2((top - fmaxf(peak, -3e38f)) * LOG2_E); }
};

extern "C" __global__ void __launch_bounds__(THREADS, 1) merge(const __grid_constant__ MergeArgs args) {
  await_earlier_kernels();
  const u32 row = blockIdx.x * (THREADS / ROW_LANES) + threadIdx.x / ROW_LANES, token = row / u32(args.heads),
            head = row % u32(args.heads);
  const int lane = threadIdx.x % ROW_LANES;
  if (token >= args.tokens) return;
  bool uses_a = true, uses_b = true;
  if (args.cu_q_lens.data) {
    const int sequence = args.cu_q_lens.part_holding(token, args.batch);
    const i64 op = sequence == args.batch || !args.ops.data ? 1 : args.ops.at(sequence);
    uses_a = sequence < args.batch && op != 2;
    uses_b = sequence < args.batch && op != 0;
  }

  // Loads in branches would wait for each other, so a side that is not used reads its first token.
  const u32 token_a = uses_a ? token : 0, token_b = uses_b ? token : 0;
  const State a(args.of_a, token_a, head, uses_a), b(args.of_b, token_b, head, uses_b);
  const float peak = fmaxf(a.top, b.top), total = a.weight(peak) + b.weight(peak);
  const float share_a = __fdividef(a.weight(peak), total), share_b = __fdividef(b.weight(peak), total);
#pragma unroll
  for (int first = 0; first < OCTETS; first += AT_ONCE * ROW_LANES) {
    Octet from_a[AT_ONCE], from_b[AT_ONCE];
#pragma unroll
    for (int step = 0; step < AT_ONCE; ++step) {
      const int column = 8 * min(first + step * ROW_LANES + lane, OCTETS - 1);
      load_octet<A_T, COLUMNS, IO_ALIGN>(from_a[step], args.a.at(token_a, head), column);
      load_octet<B_T, COLUMNS, IO_ALIGN>(from_b[step], args.b.at(token_b, head), column);
    }
#pragma unroll
    for (int step = 0; step < AT_ONCE; ++step) {
      const int octet = first + step * ROW_LANES + lane;
      Octet merged;
#pragma unroll
      for (int i = 0; i < 8; ++i)  // an empty side may hold anything
        merged[i] = (a.sum == 0.f ? 0.f : share_a * from_a[step][i]) + (b.sum == 0.f ? 0.f : share_b * from_b[step][i]);
      if (octet < OCTETS) store_octet<OUT_T, COLUMNS, IO_ALIGN>(args.out.at(token, head), 8 * octet, merged);
    }
  }

  __syncwarp();
  if (lane) return;
  args.of_out.top(token, head) = PAIRS ? peak : peak + logf(total);
  if (PAIRS) args.of_out.sum(token, head) = total;
}
