// Few tokens by fp8 weights. This is a stream of weights, so they are widened in registers and the tokens stay exact.
//
// A block takes ROWS rows of weights and TOKENS tokens. Its warps take k-steps of 128 in turn, and load both operands
// straight into registers. The weights are mma's A operand, and each step's sums are scaled in float32. A sum does not
// depend on the order of the inner axis, so a lane takes 16 adjacent elements of both operands.
//
// Shared memory: each warp's partial sums.
// Limits: rows are a multiple of 16 bytes; a block of scales spans the inner axis, or a multiple of 128 columns.
// Parameters: those of linear_fp8.cuh; ROWS (a multiple of 16); TOKENS (of 8); RESIDENT (the blocks that must fit an
// SM); THREADS; SHARED_BYTES.
#include "gemm/linear_fp8.cuh"

constexpr int WARPS = THREADS / 32, STEP = 128;
constexpr int LANE_ROWS = ROWS / 8, PIECES = STEP / 64;  // a lane's rows, and its loads of 16 bytes in each

struct LinearFp8Args {
  LinearFp8 linears[2];
  Matrix x;
  int tokens;
  int first_tiles, tiles;  // of ROWS rows: those of the first matrix, and of both
};

using Words = Vector<u32, 4, 16>;
using Sums = float[ROWS / 16][TOKENS / 8][4];
using PartialSums = float[WARPS][TOKENS][ROWS + 4];
static_assert(sizeof(PartialSums) == SHARED_BYTES);

struct Tile {
  const LinearFp8Args& args;
  const LinearFp8& linear;
  int first_row, first_token;

  // Rows and tokens past the end repeat the last one, and are not stored.
  DEVICE int row(int index) const { return min(first_row + index, linear.outer - 1); }
  DEVICE int token(int index) const { return min(first_token + index, args.tokens - 1); }

  DEVICE void prefetch(int step) const {
#pragma unroll
    for (int i = 0; i < ROWS; i += 32)
      if (step < linear.inner && i + lane_id() < ROWS) prefetch_l2(linear.weights.at(row(i + lane_id())) + step);
  }

  DEVICE void multiply(Sums& sums, int step, int first_input) const {
    Words weights[PIECES][LANE_ROWS] = {}, x[PIECES][TOKENS / 8][2] = {};
    const auto column = [&](int piece) { return step + 64 * piece + lane_id() % 4 * 16; };
#pragma unroll
    for (int i = 0; i < LANE_ROWS * PIECES; ++i)
      if (column(i % PIECES) < linear.inner)
        weights[i % PIECES][i / PIECES].words[0] =
            ld_global_once(linear.weights.at(row(i / PIECES * 8 + lane_id() / 4)) + column(i % PIECES));
#pragma unroll
    for (int piece = 0; piece < PIECES; ++piece)
#pragma unroll
      for (int i = 0; i < TOKENS / 4; ++i) {
        const char* from = args.x.at(token(i / 2 * 8 + lane_id() / 4)) + 2 * (first_input + column(piece));
        if (column(piece) < linear.inner) x[piece][i / 2][i % 2].words[0] = reinterpret_cast<const uint4*>(from)[i % 2];
      }
    float scales[LANE_ROWS];
#pragma unroll
    for (int i = 0; i < LANE_ROWS; ++i) scales[i] = *linear.scale_at(row(8 * i + lane_id() / 4), step);

#pragma unroll
    for (int m = 0; m < ROWS / 16; ++m) {
      float unscaled[TOKENS / 8][4] = {};
#pragma unroll
      for (int k = 0; k < 4 * PIECES; ++k) {
        const int piece = k / 4, word = k % 4;
        u32 a[4];
#pragma unroll
        for (int half = 0; half < 2; ++half) {
          const uint2 pairs = dequantise4<float8_e4m3fn, T, false>(weights[piece][2 * m + half].items[word]);
          a[half] = pairs.x, a[half + 2] = pairs.y;
        }
#pragma unroll
        for (int n = 0; n < TOKENS / 8; ++n) {
          const u32* b = x[piece][n][word / 2].items + word % 2 * 2;
          mma<T>(unscaled[n], a, b[0], b[1]);
        }
      }
#pragma unroll
      for (int i = 0; i < TOKENS / 2; ++i) sums[m][i / 4][i % 4] += unscaled[i / 4][i % 4] * scales[2 * m + i % 4 / 2];
    }
  }

  // Adds up the warps' sums in a fixed order.
  DEVICE void store(const Sums& sums, PartialSums& partial) const {
#pragma unroll
    for (int m = 0; m < ROWS / 16; ++m)
#pragma unroll
      for (int i = 0; i < TOKENS / 2; ++i)
        partial[threadIdx.x / 32][i / 4 * 8 + lane_id() % 4 * 2 + i % 2][16 * m + i % 4 / 2 * 8 + lane_id() / 4] =
            sums[m][i / 4][i % 4];
    __syncthreads();
    for (int item = threadIdx.x; item < min(TOKENS, args.tokens - first_token) * ROWS; item += THREADS) {
      if (first_row + item % ROWS >= linear.outer) continue;
      float sum[1] = {linear.bias ? linear.bias_at(first_row + item % ROWS) : 0.f};
#pragma unroll
      for (const auto& of_warp : partial) sum[0] += of_warp[item / ROWS][item % ROWS];
      linear.store(first_token + item / ROWS, first_row + item % ROWS, sum);
    }
  }
};

extern "C" __global__ void __launch_bounds__(THREADS, RESIDENT) linear_fp8(const __grid_constant__ LinearFp8Args args) {
  extern __shared__ __align__(16) u8 memory[];
  const int index = blockIdx.x % args.tiles, first_step = warp_id() * STEP;
  const bool second = index >= args.first_tiles;
  const Tile tile = {args, args.linears[second], (index - second * args.first_tiles) * ROWS,
                     int(blockIdx.x / args.tiles * TOKENS)};
  const int first_input = tile.linear.first_input(tile.first_row);
  tile.prefetch(first_step);  // L2 stays coherent, so this may come before the wait
  pdl_wait();
  Sums sums = {};
#pragma unroll 1
  for (int step = first_step; step < tile.linear.inner; step += WARPS * STEP) tile.multiply(sums, step, first_input);
  tile.store(sums, *reinterpret_cast<PartialSums*>(memory));
}
