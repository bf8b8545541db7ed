// A small GEMM for each head, on few tokens: out[token, head] = rows[token, head] * weights[head].
//
// All that matters at this size is latency. So a block takes COLUMNS columns of one head and TOKENS tokens, its warps
// divide the inner axis, and each loads its operands straight into registers, all at once. The weights are mma's A
// operand. A sum does not depend on the order of the inner axis, so a lane takes eight adjacent elements of both
// operands; and it takes adjacent columns, where mma would give it every eighth.
//
// Shared memory: each warp's partial sums. Limits: INNER is a multiple of 32, and OUTER of COLUMNS.
// Parameters: T; INNER and OUTER (the weights' shape); INNER_MAJOR (whether INNER is their contiguous axis); TOKENS;
// COLUMNS (16 if so, otherwise 64); THREADS.
#pragma once
#include "common/numbers.cuh"

struct HeadGemm {
  Tensor rows, weights, out;
  int tokens, heads;
};

class HeadTile {
  static constexpr int WARPS = THREADS / 32, STEPS = ceil_div(INNER / 32, WARPS), LANE_COLUMNS = COLUMNS / 8;
  static constexpr int LOADS = INNER_MAJOR ? LANE_COLUMNS : 8;  // of 16 bytes, for each lane and step
  static_assert(INNER_MAJOR || LANE_COLUMNS == 8);
  using Words = Vector<u32, 4, 16>;

  const HeadGemm& gemm;
  const int first_column, head, first_token;

  static DEVICE int inner_of(int step) { return 32 * (step * WARPS + threadIdx.x / 32) + lane_id() % 4 * 8; }
  static DEVICE bool exists(int step) { return INNER % (32 * WARPS) == 0 || inner_of(step) < INNER; }

  DEVICE const char* weight_address(int step, int load) const {
    const int column = first_column + lane_id() / 4 * LANE_COLUMNS;
    return INNER_MAJOR ? gemm.weights.at(head, column + load) + 2 * inner_of(step)
                       : gemm.weights.at(head, inner_of(step) + load) + 2 * column;
  }

  // Elements 2 * pair and 2 * pair + 1 of this lane's eight, in one of its columns.
  static DEVICE u32 weight_pair(const Words (&loaded)[LOADS], int column, int pair) {
    if constexpr (INNER_MAJOR) return loaded[column].items[pair];
    else
      return __byte_perm(loaded[2 * pair % LOADS].items[column / 2], loaded[(2 * pair + 1) % LOADS].items[column / 2],
                         column % 2 ? 0x7632 : 0x5410);
  }

 public:
  DEVICE HeadTile(const HeadGemm& args, u32 index)
      : gemm(args), first_column(index % (OUTER / COLUMNS) * COLUMNS), head(index / (OUTER / COLUMNS) % args.heads),
        first_token(index / (OUTER / COLUMNS) / args.heads * TOKENS) {}

  // L2 stays coherent, so this may come before the wait for earlier kernels.
  DEVICE void prefetch() const {
#pragma unroll
    for (int i = 0; i < STEPS * LOADS; ++i)
      if (first_token == 0 && exists(i / LOADS)) prefetch_l2(weight_address(i / LOADS, i % LOADS));
  }

  DEVICE void multiply() const {
    __shared__ __align__(16) float partial[WARPS][TOKENS][COLUMNS + 4];
    Words weights[STEPS][LOADS] = {}, rows[STEPS][TOKENS / 8] = {};
#pragma unroll
    for (int step = 0; step < STEPS; ++step) {
      if (!exists(step)) continue;
#pragma unroll
      for (int i = 0; i < LOADS; ++i)
        weights[step][i].words[0] = *reinterpret_cast<const uint4*>(weight_address(step, i));
#pragma unroll
      for (int i = 0; i < TOKENS / 8; ++i)
        if (const int token = first_token + 8 * i + lane_id() / 4; token < gemm.tokens)
          rows[step][i].words[0] = *reinterpret_cast<const uint4*>(gemm.rows.at(token, head) + 2 * inner_of(step));
    }
#pragma unroll
    for (int i = 0; i < TOKENS / 8; ++i) {
      if (first_token + 8 * i >= gemm.tokens) break;
#pragma unroll
      for (int column = 0; column < LANE_COLUMNS; column += 2) {
        float sums[4] = {};
#pragma unroll
        for (int k = 0; k < 2 * STEPS; ++k) {
          const int step = k / 2, pair = k % 2 * 2;
          u32 a[4];
#pragma unroll
          for (int j = 0; j < 4; ++j) a[j] = weight_pair(weights[step], column + j % 2, pair + j / 2);
          mma<T>(sums, a, rows[step][i].items[pair], rows[step][i].items[pair + 1]);
        }
#pragma unroll
        for (int j = 0; j < 2; ++j) {
          float* row = partial[threadIdx.x / 32][8 * i + lane_id() % 4 * 2 + j];
          *reinterpret_cast<float2*>(row + lane_id() / 4 * LANE_COLUMNS + column) = {sums[j], sums[2 + j]};
        }
      }
    }
    __syncthreads();
    for (int item = threadIdx.x; item < min(TOKENS, gemm.tokens - first_token) * (COLUMNS / 4); item += THREADS) {
      const int token = item / (COLUMNS / 4), column = item % (COLUMNS / 4) * 4;
      float sums[4] = {};
#pragma unroll
      for (const auto& of_warp : partial) {
        const float4 four = *reinterpret_cast<const float4*>(&of_warp[token][column]);
        sums[0] += four.x, sums[1] += four.y, sums[2] += four.z, sums[3] += four.w;
      }
      store_floats<T, 8>(gemm.out.at(first_token + token, head) + 2 * (first_column + column), sums);
    }
  }
};
