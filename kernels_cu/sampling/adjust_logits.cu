// A request's bias, penalties and grammar mask, applied to its logits in one pass.
//
// A block takes one tile of one row. While the tile's logits are on their way to its registers, it goes through the
// request's histories and bias, and notes in shared memory what falls into the tile. So no counts are kept in device
// memory, and in return every tile reads the histories again, from L2. A thread writes only the logits that it has
// read, so `out` may be the input.
//
// Shared memory: 8 bytes and a bit for each token of the tile, 65 KB, so that three blocks share an SM of Hopper.
// Limits: a vocabulary of up to 2^23; histories and biases of up to 2^30 entries.
// Parameters: T and OUT_T (the types of the logits and of the result); THREADS.
#include "sampling/settings.cuh"
#include "sampling/values.cuh"

constexpr int TILE = 32 * THREADS, RUN = 4, RUNS = TILE / (RUN * THREADS);  // a thread has RUNS runs of adjacent tokens
constexpr int RESIDENT = ARCH == 900 ? 3 : 2;  // the most blocks that an SM's shared memory holds
constexpr u32 IN_PROMPT = 1u << 31;

struct AdjustArgs {
  Tensor logits, out;  // [requests, rows_each, vocabulary]
  Tensor bitmask;      // [requests, rows_each, words], or null
  Table prompt_tokens, output_tokens, bias_tokens;  // of width 0 if they are not given
  Reals bias_values;
  Reals penalties[3];  // for repetition, presence and frequency
  int rows_each, vocabulary;
};

struct alignas(16) Notes {
  float biases[TILE];
  u32 counts[TILE];  // in the output, with the bit IN_PROMPT
  u32 allowed[TILE / 32];
};
static_assert(sizeof(Notes) == SHARED_BYTES);

struct Penalties {
  float repetition, inverse, presence, frequency;

  // All lanes call this. They share the loads, which would otherwise wait for each other.
  DEVICE Penalties(const AdjustArgs& args, int request) {
    const float own = args.penalties[lane_id() % 3].at(request);
    repetition = __shfl_sync(FULL_MASK, own, 0), inverse = 1.f / repetition;
    presence = __shfl_sync(FULL_MASK, own, 1), frequency = __shfl_sync(FULL_MASK, own, 2);
  }

  DEVICE float applied(float logit, u32 noted) const {
    const u32 count = noted & ~IN_PROMPT;
    if (noted) logit = __fmul_rn(logit, logit > 0.f ? inverse : repetition);
    return count ? fmaf(-frequency, float(count), logit) - presence : logit;
  }
};

DEVICE bool in_tile(TableEntry token, int start) { return token.high == 0 && token.low - start < TILE; }

// Calls note(place in the tile) for those of a request's first `count` entries that lie in the tile.
template <class Note> DEVICE void for_each_in_tile(const Table& tokens, int request, int count, int start, Note note) {
  constexpr int IN_FLIGHT = 8;
#pragma unroll 1
  for (int first = threadIdx.x; first < count; first += IN_FLIGHT * THREADS) {
    TableEntry entries[IN_FLIGHT];
#pragma unroll
    for (int i = 0; i < IN_FLIGHT; ++i)
      entries[i] = tokens.fetch(request, first + i * THREADS, first + i * THREADS < count);
#pragma unroll
    for (const TableEntry& token : entries)
      if (in_tile(token, start)) note(token.low - start);
  }
}

// Warps and lanes take turns, since the sum for a token that is listed several times depends on the order.
DEVICE void note_biases(const AdjustArgs& args, Notes& notes, int request, int start) {
  const int count = int(args.bias_tokens.width), warp = warp_id();
#pragma unroll 1
  for (int first = 0; first < count; first += THREADS) {
    const int column = first + threadIdx.x;
    const TableEntry token = args.bias_tokens.fetch(request, column, column < count);
    const float value = column < count ? args.bias_values.at(request, column) : 0.f;
    const u32 hits = __ballot_sync(FULL_MASK, in_tile(token, start));
#pragma unroll 1
    for (int turn = 0; 32 * turn < min(count - first, THREADS); ++turn) {
      if (first + turn) __syncthreads();
      for (u32 left = turn == warp ? hits : 0; left; left &= left - 1) {
        if (lane_id() == __ffs(left) - 1) notes.biases[token.low - start] += value;
        __syncwarp();
      }
    }
  }
}

DEVICE void store_run(char* row, int first, int count, const float (&values)[RUN]) {
  OUT_T* to = reinterpret_cast<OUT_T*>(row) + first;
  if (first + RUN <= count && u64(row) % (RUN * sizeof(OUT_T)) == 0)
    return store_floats<OUT_T, 16>(reinterpret_cast<char*>(to), values);
#pragma unroll
  for (int i = 0; i < RUN; ++i)
    if (first + i < count) to[i] = from_float<OUT_T>(values[i]);
}

extern "C" __global__ void __launch_bounds__(THREADS, RESIDENT) adjust_logits(const __grid_constant__ AdjustArgs args) {
  extern __shared__ uint4 memory[];
  Notes& notes = *reinterpret_cast<Notes*>(memory);
  const u32 tiles = ceil_div(args.vocabulary, TILE), row = blockIdx.x / tiles;
  const int start = blockIdx.x % tiles * TILE, request = row / args.rows_each, position = row % args.rows_each;
  const auto place_of = [](int run) { return int(run * THREADS + threadIdx.x) * RUN; };
#pragma unroll
  for (int run = 0; run < RUNS; ++run) {
    *reinterpret_cast<uint4*>(notes.biases + place_of(run)) = {};
    *reinterpret_cast<uint4*>(notes.counts + place_of(run)) = {};
  }
  __syncthreads();
  pdl_wait();

  const char* source = args.logits.at(request, position);
  const Runs<T, RUN, RUNS, RUN * THREADS> logits(source, start + place_of(0), args.vocabulary, 0.f);
  const int word = start / 32 + threadIdx.x;
  const bool masked = args.bitmask.data && 32 * word < args.vocabulary;
  const u32 allowed = masked ? reinterpret_cast<const u32*>(args.bitmask.at(request, position))[word] : ~0u;
  const Penalties penalties(args, request);

  note_biases(args, notes, request, start);
  if (penalties.repetition != 1.f)
    for_each_in_tile(args.prompt_tokens, request, args.prompt_tokens.width, start,
                     [&](u32 place) { atomicOr(&notes.counts[place], IN_PROMPT); });
  const int later_drafts = args.rows_each - 1 - position;
  if (penalties.repetition != 1.f || penalties.presence != 0.f || penalties.frequency != 0.f)
    for_each_in_tile(args.output_tokens, request, args.output_tokens.width - later_drafts, start,
                     [&](u32 place) { atomicAdd(&notes.counts[place], 1u); });
  notes.allowed[threadIdx.x] = allowed;
  __syncthreads();

#pragma unroll
  for (int run = 0; run < RUNS; ++run) {
    const int place = place_of(run);
    const u32 bits = notes.allowed[place / 32] >> place % 32;
    Vector<u32, RUN, 16> counts;
    counts.words[0] = *reinterpret_cast<const uint4*>(notes.counts + place);
    float values[RUN];
    load_floats<float, 16>(values, reinterpret_cast<const char*>(notes.biases + place));
#pragma unroll
    for (int i = 0; i < RUN; ++i) {
      const float value = penalties.applied(logits.at(run, i) + values[i], counts.items[i]);
      values[i] = bits >> i & 1 ? value : minus_infinity();
    }
    store_run(args.out.at(request, position), start + place, args.vocabulary, values);
  }
}
