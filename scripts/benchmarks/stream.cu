// Reads memory as fast as it comes, and does nothing with it: the streaming limit.
extern "C" __global__ void __launch_bounds__(512) stream(const uint4* data, long long count, unsigned* sink) {
  unsigned bits = 0;
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const long long index = (4ll * blockIdx.x + i) * blockDim.x + threadIdx.x;
    const uint4 word = index < count ? __ldcs(data + index) : uint4{};
    bits ^= word.x ^ word.y ^ word.z ^ word.w;
  }
  if (bits == 0x9e3779b9u) *sink = bits;  // so that the loads are not optimised away
}
