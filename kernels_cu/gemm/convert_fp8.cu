// The conversions around a GEMM on fp8 weights. A thread takes 8 or 16 adjacent elements.
//
//   quantise_groups    tokens to e4m3, with a scale for each 128 columns. Their width is a multiple of that.
//   dequantise_blocks  weights to T, for cuBLAS. Any shape and any blocks of scales will do.
//
// Parameters: T, THREADS.
#include "common/numbers.cuh"

struct QuantiseGroupsArgs {
  Matrix rows, values;
  Matrix scales;  // float32 [groups, tokens]
  int tokens, groups;
};

struct DequantiseBlocksArgs {
  Matrix values, scales, out;
  int first_row, rows, columns;  // `out` starts with the first row
  int block_rows, block_columns;
  int in_vectors;  // whether eight elements are always aligned, and share their scale
};

extern "C" __global__ void __launch_bounds__(THREADS) quantise_groups(const __grid_constant__ QuantiseGroupsArgs args) {
  const u32 index = blockIdx.x * (THREADS / 8) + threadIdx.x / 8, token = index / args.groups;
  const int group = index % args.groups, column = 128 * group + threadIdx.x % 8 * 16;
  pdl_wait();
  Vec8 vecs[2] = {};
#pragma unroll
  for (int i = 0; i < 2; ++i)
    if (token < args.tokens) load_floats<T, 16>(vecs[i], args.rows.at(token) + (column + 8 * i) * sizeof(T));
  const float amax = __uint_as_float(warp_reduce_max<8>(max(amax_bits(vecs[0]), amax_bits(vecs[1]))));
  if (token >= args.tokens) return;
  // One step of Newton's method makes a product with the reciprocal as good as a division, and is quicker.
  const float scale = amax / E4M3_MAX, inverse = scale < 0x1p-126f ? 0.f : 1.f / scale;
  float values[16];
#pragma unroll
  for (int i = 0; i < 16; ++i) {
    const float value = vecs[i / 8][i % 8], guess = value * inverse;
    values[i] = fmaf(fmaf(-guess, scale, value), inverse, guess);
  }
  store_floats<float8_e4m3fn, 16>(args.values.at(token) + column, values);
  if (threadIdx.x % 8 == 0) reinterpret_cast<float*>(args.scales.at(group))[token] = scale;
}

template <int N> DEVICE void dequantise(const DequantiseBlocksArgs& args, int row, int column) {
  const char* scales = args.scales.at((args.first_row + row) / args.block_rows);
  const float scale = reinterpret_cast<const float*>(scales)[column / args.block_columns];
  float values[N];
  load_floats<float8_e4m3fn, N>(values, args.values.at(args.first_row + row) + column);
#pragma unroll
  for (float& value : values) value *= scale;
  store_floats<T, min_of<int>(N * sizeof(T), 16)>(args.out.at(row) + column * sizeof(T), values);
}

extern "C" __global__ void __launch_bounds__(THREADS)
dequantise_blocks(const __grid_constant__ DequantiseBlocksArgs args) {
  const u32 index = blockIdx.x * THREADS + threadIdx.x, vectors = ceil_div(args.columns, 8);
  const int row = index / vectors, column = index % vectors * 8;
  pdl_wait();
  if (row >= args.rows) return;
  if (args.in_vectors) return dequantise<8>(args, row, column);
  for (int each = column; each < min(column + 8, args.columns); ++each) dequantise<1>(args, row, each);
}
