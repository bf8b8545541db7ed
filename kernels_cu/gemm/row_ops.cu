// The steps that some models add around attention, each on the rows of an array [tokens, heads, width]:
//
//   norm_rows   RMSNorm, or with a bias LayerNorm
//   rope_rows   RoPE. A pair's results go to columns `pair` and `pair + width / 2`, as in the prolog
//   scale_rows  in place, by slope * ln(position + 1) + offset of the row's head
//   gate_rows   in place, by the keys' share of a softmax that also has a sink, and by the sigmoid of a gate
//
// A warp takes one row, and a lane every 32nd column.
//
// Shared memory: none. Limits: under 2^31 rows. Parameters: T; IO_ALIGN (of all rows); THREADS.
#include "common/numbers.cuh"

struct RowShape {
  int rows, heads, width;
};

struct NormRowsArgs {
  RowShape shape;
  Tensor source, out;
  Floats gamma, beta;  // beta is optional
  float eps, factor;
};

struct RopeRowsArgs {
  RowShape shape;
  Tensor source, out;  // which do not overlap
  Matrix cos, sin;
  int interleaved;
};

struct ScaleRowsArgs {
  RowShape shape;
  Tensor values;
  Integers positions;
  Floats slopes, offsets;
};

struct GateRowsArgs {
  RowShape shape;
  Tensor values, gates;  // gates are optional
  int gate_step;         // 1 if each column has a gate, and 0 if a row has one
  Floats sinks;          // optional
  float* lse;            // [rows]; with sinks, which then join it
};

// The warp's row.
struct RowIndex {
  int row, token, head;
  DEVICE RowIndex(const RowShape& shape)
      : row(blockIdx.x * (THREADS / 32) + threadIdx.x / 32), token(row / shape.heads), head(row % shape.heads) {}
  DEVICE char* of(const Tensor& tensor) const { return tensor.at(token, head); }
};

DEVICE float element(const char* row, int column) {
  float value[1];
  load_floats<T, IO_ALIGN>(value, row + column * sizeof(T));
  return value[0];
}

DEVICE float element(const Floats& vector, int index) {
  if (vector.type == Floats::FLOAT32) return reinterpret_cast<const float*>(vector.data)[index];
  if (vector.type == Floats::FLOAT16) return to_float(reinterpret_cast<const float16*>(vector.data)[index]);
  return to_float(reinterpret_cast<const bfloat16*>(vector.data)[index]);
}

DEVICE void set_element(char* row, int column, float value) {
  store_floats<T, IO_ALIGN>(row + column * sizeof(T), {value});
}

extern "C" __global__ void __launch_bounds__(THREADS) norm_rows(const __grid_constant__ NormRowsArgs args) {
  pdl_wait();
  const RowIndex index(args.shape);
  if (index.row >= args.shape.rows) return;
  const char* source = index.of(args.source);
  const int width = args.shape.width;
  float mean = 0.f, squares = 0.f;
  if (args.beta.data) {
    for (int column = lane_id(); column < width; column += 32) mean += element(source, column);
    mean = warp_reduce_sum<32>(mean) / width;
  }
  for (int column = lane_id(); column < width; column += 32) {
    const float centred = element(source, column) - mean;
    squares += centred * centred;
  }
  const float deviation = sqrtf(warp_reduce_sum<32>(squares) / width + args.eps);
  for (int column = lane_id(); column < width; column += 32) {
    const float value = (element(source, column) - mean) / deviation * (element(args.gamma, column) * args.factor);
    set_element(index.of(args.out), column, args.beta.data ? value + element(args.beta, column) : value);
  }
}

extern "C" __global__ void __launch_bounds__(THREADS) rope_rows(const __grid_constant__ RopeRowsArgs args) {
  pdl_wait();
  const RowIndex index(args.shape);
  if (index.row >= args.shape.rows) return;
  const char *source = index.of(args.source), *cos = args.cos.at(index.token), *sin = args.sin.at(index.token);
  const int pairs = args.shape.width / 2;
  for (int pair = lane_id(); pair < pairs; pair += 32) {
    const float a = element(source, args.interleaved ? 2 * pair : pair);
    const float b = element(source, args.interleaved ? 2 * pair + 1 : pair + pairs);
    set_element(index.of(args.out), pair, a * element(cos, pair) - b * element(sin, pair));
    set_element(index.of(args.out), pair + pairs, b * element(cos, pair + pairs) + a * element(sin, pair + pairs));
  }
}

extern "C" __global__ void __launch_bounds__(THREADS) scale_rows(const __grid_constant__ ScaleRowsArgs args) {
  pdl_wait();
  const RowIndex index(args.shape);
  if (index.row >= args.shape.rows) return;
  const float logarithm = logf(float(max_of<i64>(args.positions.at(index.token), 0)) + 1.f);
  const float factor = element(args.slopes, index.head) * logarithm + element(args.offsets, index.head);
  char* values = index.of(args.values);
  for (int column = lane_id(); column < args.shape.width; column += 32)
    set_element(values, column, element(values, column) * factor);
}

extern "C" __global__ void __launch_bounds__(THREADS) gate_rows(const __grid_constant__ GateRowsArgs args) {
  pdl_wait();
  const RowIndex index(args.shape);
  if (index.row >= args.shape.rows) return;
  float share = 1.f;
  if (args.sinks.data) {
    const float of_keys = args.lse[index.row], sink = element(args.sinks, index.head);
    const float ratio = sink == of_keys ? 1.f : expf(-fabsf(sink - of_keys));  // both may be infinite
    share = (of_keys < sink ? ratio : 1.f) / (1.f + ratio);
    __syncwarp();  // every lane has read lse
    if (lane_id() == 0) args.lse[index.row] = fmaxf(sink, of_keys) + log1pf(ratio);
  }
  char* values = index.of(args.values);
  for (int column = lane_id(); column < args.shape.width; column += 32) {
    const float divisor = args.gates.data ? 1.f + expf(-element(index.of(args.gates), column * args.gate_step)) : 1.f;
    set_element(values, column, element(values, column) * (share / divisor));
  }
}
