// Copies rows of any number of caches, as they are stored, to dense arrays in pinned host memory; or back from there.
//
// A block takes one slice of one part (a cache's latents, RoPE keys or scales). Adjacent threads take words that are
// adjacent on the host, so the link carries whole lines however narrow the rows are.
//
// Shared memory: none. Limits: the slots come from the block manager, and are not checked. Parameters: THREADS.
#include "common/numbers.cuh"

// A row of the table that cuda/transfer.py makes. Every member has 64 bits, and sizes are in bytes.
struct TransferPart {
  char* pages;
  i64 page_stride, row_stride, page_size, width;
  i64 alignment;  // of `width`, and of each row in `pages` and in `packed`
  char* packed;
  i64 first_slot, rows;
};

struct TransferArgs {
  const char* parts;
  const i64* slots;
  int slices, to_pool;
};

template <int BYTES> DEVICE void copy_slice(const TransferArgs& args, const TransferPart& part) {
  using word = typename Word<BYTES>::type;
  constexpr int IN_FLIGHT = 4;
  const i64 row_words = part.width / BYTES, count = part.rows * row_words;
  const auto address = [&](i64 index, bool in_pool) {
    if (!in_pool) return reinterpret_cast<word*>(part.packed) + index;
    const i64 slot = args.slots[part.first_slot + index / row_words];
    char* row = part.pages + slot / part.page_size * part.page_stride + slot % part.page_size * part.row_stride;
    return reinterpret_cast<word*>(row) + index % row_words;
  };
  for (i64 first = i64(blockIdx.x % args.slices) * IN_FLIGHT * THREADS + threadIdx.x; first < count;
       first += i64(args.slices) * IN_FLIGHT * THREADS) {
    word words[IN_FLIGHT];
#pragma unroll
    for (int i = 0; i < IN_FLIGHT; ++i)
      if (first + i * THREADS < count) words[i] = *address(first + i * THREADS, !args.to_pool);
#pragma unroll
    for (int i = 0; i < IN_FLIGHT; ++i)
      if (first + i * THREADS < count) *address(first + i * THREADS, args.to_pool) = words[i];
  }
}

extern "C" __global__ void __launch_bounds__(THREADS) transfer_rows(const __grid_constant__ TransferArgs args) {
  pdl_wait();
  const TransferPart part = reinterpret_cast<const TransferPart*>(args.parts)[blockIdx.x / args.slices];
  if (part.alignment >= 16) copy_slice<16>(args, part);
  else if (part.alignment >= 4) copy_slice<4>(args, part);
  else copy_slice<1>(args, part);
}
