// Merges two attention states (output and softmax statistics) over disjoint keys.
//
// ROW_LANES lanes, at most a warp, share one head of one token, and each takes eight columns at a time. They all read
// the statistics before one of them writes the result, so the merge may be in place.
//
// Shared memory: none. Limits: tokens * heads is under 2^32.
// Parameters: COLUMNS (the width); A_T, B_T and OUT_T (element types of the inputs and the output); IO_ALIGN (alignment
// of all their rows); PAIRS (whether the statistics are (max, sum) rather than lse); ROW_LANES; THREADS.
#include "common/numbers.cuh"

// float32 [tokens, heads] or [tokens, heads, 2], at any strides.
struct Statistics {
  Tensor rows;
  i64 sum_offset;

  DEVICE float& row_max(u32 token, u32 head) const { return *reinterpret_cast<float*>(rows.at(token, head)); }
  DEVICE float& sum(u32 token, u32 head) const { return *reinterpret_cast<float*>(rows.at(token, head) + sum_offset); }
};

struct MergeArgs {
  Tensor a, b, out;
  Statistics of_a, of_b, of_out;
  Integers cu_q_lens, ops;
  i64 tokens, heads, batch;
};

constexpr int VECS = ceil_div(COLUMNS, 8), UNROLL = 1;

struct State {
  float row_max, sum;  // -inf and 0 for a side that is empty or not used

  DEVICE State(const Statistics& from, u32 token, u32 head, bool used)
      : row_max(from.row_max(token, head)), sum(PAIRS ? from.sum(token, head) : 1.f) {
    const bool empty = !used | row_max == minus_infinity() | sum == 0.f;
    row_max = empty ? minus_infinity() : row_max;
    sum = empty ? 0.f : sum;
  }
  DEVICE float weight(float new_max) const { return sum * fast_exp2((row_max - fmaxf(new_max, -3e38f)) * LOG2_E); }
};

extern "C" __global__ void __launch_bounds__(THREADS, 1) merge(const __grid_constant__ MergeArgs args) {
  pdl_wait();
  const u32 row = blockIdx.x * (THREADS / ROW_LANES) + threadIdx.x / ROW_LANES, token = row / u32(args.heads),
            head = row % u32(args.heads);
  const int lane = threadIdx.x % ROW_LANES;
  if (token >= args.tokens) return;
  bool uses_a = true, uses_b = true;
  if (args.cu_q_lens.data) {
    const int sequence = args.cu_q_lens.sequence_of(token, args.batch);
    const i64 op = sequence == args.batch || !args.ops.data ? 1 : args.ops.at(sequence);
    uses_a = sequence < args.batch && op != 2;
    uses_b = sequence < args.batch && op != 0;
  }

  // Loads inside branches would be serialised, so a side that is not used reads its first token instead.
  const u32 token_a = uses_a ? token : 0, token_b = uses_b ? token : 0;
  const State a(args.of_a, token_a, head, uses_a), b(args.of_b, token_b, head, uses_b);
  const float new_max = fmaxf(a.row_max, b.row_max), total = a.weight(new_max) + b.weight(new_max);
  const float share_a = __fdividef(a.weight(new_max), total), share_b = __fdividef(b.weight(new_max), total);
#pragma unroll
  for (int first = 0; first < VECS; first += UNROLL * ROW_LANES) {
    Vec8 from_a[UNROLL], from_b[UNROLL];
#pragma unroll
    for (int step = 0; step < UNROLL; ++step) {
      const int column = 8 * min(first + step * ROW_LANES + lane, VECS - 1);
      load_vec8<A_T, COLUMNS, IO_ALIGN>(from_a[step], args.a.at(token_a, head), column);
      load_vec8<B_T, COLUMNS, IO_ALIGN>(from_b[step], args.b.at(token_b, head), column);
    }
#pragma unroll
    for (int step = 0; step < UNROLL; ++step) {
      const int vec = first + step * ROW_LANES + lane;
      Vec8 merged;
#pragma unroll
      for (int i = 0; i < 8; ++i)  // an empty side may hold anything
        merged[i] = (a.sum == 0.f ? 0.f : share_a * from_a[step][i]) + (b.sum == 0.f ? 0.f : share_b * from_b[step][i]);
      if (vec < VECS) store_vec8<OUT_T, COLUMNS, IO_ALIGN>(args.out.at(token, head), 8 * vec, merged);
    }
  }

  __syncwarp();
  if (lane) return;
  args.of_out.row_max(token, head) = PAIRS ? new_max : new_max + logf(total);
  if (PAIRS) args.of_out.sum(token, head) = total;
}
