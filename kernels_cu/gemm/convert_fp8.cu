// The conversions around a GEMM on fp8 weights. A thread takes eight adjacent elements.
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
  const u32 index = blockIdx.x * (THREADS / 16) + threadIdx.x / 16, token = index / args.groups;
  const int group = index % args.groups, column = 128 * group + threadIdx.x % 16 * 8;
  pdl_wait();
  Vec8 values = {};
  if (token < args.tokens) load_floats<T, 16>(values, args.rows.at(token) + column * sizeof(T));
  const float scale = quantise<float8_e4m3fn>(values, __uint_as_float(warp_reduce_max<16>(amax_bits(values))));
  if (token >= args.tokens) return;
  store_floats<float8_e4m3fn, 8>(args.values.at(token) + column, values);
  if (threadIdx.x % 16 == 0) reinterpret_cast<float*>(args.scales.at(group))[token] = scale;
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
