// Other work on the GPU. Each block holds a multiprocessor, by its shared memory, until it is released or its time is up.
struct State {
  int released, started, timed_out;
};

__device__ unsigned long long nanoseconds() {
  unsigned long long now;
  asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now));
  return now;
}

extern "C" __global__ void spin(State* state, unsigned long long limit) {
  const unsigned long long start = nanoseconds();
  atomicAdd(&state->started, 1);
  while (!atomicAdd(&state->released, 0)) {
    if (nanoseconds() - start > limit) {
      atomicAdd(&state->timed_out, 1);
      return;
    }
    __nanosleep(10000);
  }
}
