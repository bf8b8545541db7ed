// The split-KV combine: merges the splits that a decode kernel wrote, weighting each by its log-sum-exp.
//
// The grid is the decode kernel's. The block with the index of the one that computed split i of n merges the i-th n-th
// of the output's elements over all n splits. So every block reads about as much as was written to its own slots,
// whether there are two splits or one per SM.
//
// A thread takes an item, 16 bytes of a row, from several splits at once. Where there are more splits, they are divided
// among several "ways" of threads, whose results meet in shared memory.
//
// Batch-invariant pieces (DecodeArgs::piece_of) are merged in an order that their number alone decides. There the ways
// are lanes of a warp, and the grid may have any size.
//
// Shared memory: 36 bytes per thread. Limits: those of the decode kernel.
// Parameters: those of decode_args.cuh; THREADS; EARLY_SPLITS (the decode kernel records its splits before it lets this
// one start).
#include "decode/decode_plan.cuh"
#include "common/softmax.cuh"

constexpr int ITEM = 16 / sizeof(PARTIAL_T), ROW_ITEMS = LATENT / ITEM;

// Stores adjacent columns of a row's result, from their sums with the weights 2^(lse - row_max).
template <int N>
DEVICE void store(const DecodeArgs& args, u32 row, u32 column, float (&out)[N], float row_max, float sum) {
  const float factor = normaliser(sum) * args.finish_row(row, row_max + __log2f(sum), column == 0);
#pragma unroll
  for (float& value : out) value *= factor;
  store_floats<T, OUT_ALIGN>(args.row_of(args.out, row) + column * sizeof(T), out);
}

// The running merge of some splits, for one item.
struct State {
  float row_max = INITIAL_MAX, sum = 0.f, out[ITEM] = {};

  DEVICE void raise_max(float new_max) {
    const float rescale = fast_exp2(row_max - new_max);
    row_max = new_max;
    sum *= rescale;
#pragma unroll
    for (float& value : out) value *= rescale;
  }

  // Adds BATCH splits `index`, `index + step` and so on, all loaded before the first is used. Split i starts at
  // workspace row first_of(i).
  template <int BATCH, class First>
  DEVICE void add(const DecodeArgs& args, u32 row, u32 column, First first_of, int index, int step, int count) {
    float lse[BATCH], new_max = row_max;
    uint4 items[BATCH];
#pragma unroll
    for (int i = 0; i < BATCH; ++i) {
      const u32 partial = first_of(min(index + i * step, count - 1)) + row;  // a branch would serialise the loads
      lse[i] = args.partial_lse()[partial];
      items[i] = *reinterpret_cast<const uint4*>(args.partial_row(partial) + column * sizeof(PARTIAL_T));
    }
#pragma unroll
    for (float value : lse) new_max = fmaxf(new_max, value);
    raise_max(new_max);
#pragma unroll
    for (int i = 0; i < BATCH; ++i) {
      const float weight = index + i * step < count ? fast_exp2(lse[i] - row_max) : 0.f;
      PARTIAL_T values[ITEM];
      memcpy(values, &items[i], 16);
      sum += weight;
#pragma unroll
      for (int j = 0; j < ITEM; ++j) out[j] += weight * to_float(values[j]);
    }
  }

  // Merges the states of lanes that lie a multiple of `apart` from each other.
  DEVICE void merge_lanes(int apart) {
    float new_max = row_max;
    for (int step = apart; step < 32; step *= 2) new_max = fmaxf(new_max, __shfl_xor_sync(FULL_MASK, new_max, step));
    raise_max(new_max);
    for (int step = apart; step < 32; step *= 2) {
      sum += __shfl_xor_sync(FULL_MASK, sum, step);
#pragma unroll
      for (float& value : out) value += __shfl_xor_sync(FULL_MASK, value, step);
    }
  }

  DEVICE void store(const DecodeArgs& args, u32 row, u32 column) { ::store(args, row, column, out, row_max, sum); }
};

// A block's part of the rows of one split.
struct Part {
  u32 begin, end;  // items
  int first_row, count;
  int first_partial, partial_step;  // workspace rows: of the first block's first slot, and from split to split

  // Past L1 if the slot's Split is read early, since an earlier call's may still lie there.
  static DEVICE Part of(const DecodeArgs& args, int slot) {
    const Split* from = args.splits() + 2 * blockIdx.x + slot;
    const auto read = [](const auto* word) { return EARLY_SPLITS ? __ldcg(word) : *word; };
    const int4 first = read(reinterpret_cast<const int4*>(from));
    const Split split = {first.x, first.y, first.z, first.w, read(&from->block_step)};
    if (split.count == 0) return {};
    const u32 total = split.rows * ROW_ITEMS, each = ceil_quotient(total, 8 * split.count) * 8;  // whole cache lines
    return {split.index * each, min((split.index + 1) * each, total), split.first_row, split.count,
            2 * int(blockIdx.x - split.index * split.block_step) * ROWS, 2 * split.block_step * ROWS};
  }

  template <int BATCH> DEVICE void add(State& state, const DecodeArgs& args, u32 item, int index, int step) const {
    const auto first_of = [&](int at) { return first_partial + (at ? at * partial_step : ROWS); };
    state.add<BATCH>(args, item / ROW_ITEMS, item % ROW_ITEMS * ITEM, first_of, no_hoist(index), step, count);
  }
  DEVICE u32 row_of(u32 item) const { return first_row + item / ROW_ITEMS; }
};

// A thread takes two items at once, to keep as many loads in flight as with more splits.
DEVICE void combine_two(const DecodeArgs& args, const Part& part) {
  pdl_wait_only();
  for (u32 first = part.begin + threadIdx.x; first < part.end; first += 2 * THREADS) {
    State states[2];
#pragma unroll
    for (int i = 0; i < 2; ++i) part.add<2>(states[i], args, min(first + i * THREADS, part.end - 1), 0, 1);
#pragma unroll
    for (int i = 0; i < 2; ++i)
      if (const u32 item = first + i * THREADS; item < part.end)
        states[i].store(args, part.row_of(item), item % ROW_ITEMS * ITEM);
  }
}

// Thread way * items + i has a state for item i of the part. Each thread then merges the ways for four columns.
DEVICE void merge_ways(const DecodeArgs& args, const Part& part, const State& state, int ways) {
  constexpr int FOURS = ITEM / 4;
  __shared__ float4 outs[FOURS][THREADS];
  __shared__ float lses[THREADS];
  const u32 thread = no_hoist(threadIdx.x);
  const float factor = normaliser(state.sum);
#pragma unroll
  for (int i = 0; i < FOURS; ++i) {
    const float* four = &state.out[4 * i];
    outs[i][thread] = {four[0] * factor, four[1] * factor, four[2] * factor, four[3] * factor};
  }
  lses[thread] = state.row_max + __log2f(state.sum);
  __syncthreads();

  if (const u32 items = no_hoist(part.end) - part.begin, own = thread / FOURS, four = thread % FOURS; own < items) {
    float row_max = INITIAL_MAX, sum = 0.f, out[4] = {};
#pragma unroll 4
    for (int way = 0; way < ways; ++way) row_max = fmaxf(row_max, lses[way * items + own]);
#pragma unroll 4
    for (int way = 0; way < ways; ++way) {
      const float weight = fast_exp2(lses[way * items + own] - row_max);
      const float4 theirs = outs[four][way * items + own];
      sum += weight;
      out[0] += weight * theirs.x, out[1] += weight * theirs.y;
      out[2] += weight * theirs.z, out[3] += weight * theirs.w;
    }
    const u32 item = part.begin + own;
    store(args, part.row_of(item), item % ROW_ITEMS * ITEM + 4 * four, out, row_max, sum);
  }
  __syncthreads();
}

template <int BATCH> DEVICE void combine_many(const DecodeArgs& args, const Part& part) {
  const u32 width = min(part.end - part.begin, THREADS), way = quotient(threadIdx.x, width);
  const u32 ways = min(quotient<u32>(THREADS, width), ceil_div<u32>(part.count, BATCH));
  pdl_wait_only();
  for (u32 first = part.begin; first < part.end; first += width) {  // only once if there are several ways
    const u32 item = first + threadIdx.x - way * width;
    const bool works = way < ways && item < part.end;
    State state;
    for (int index = way; works && index < part.count; index += BATCH * ways)
      part.add<BATCH>(state, args, item, index, ways);
    if (ways > 1) merge_ways(args, part, state, no_hoist(ways));
    else if (works) state.store(args, part.row_of(item), item % ROW_ITEMS * ITEM);
  }
}

// Among how many lanes an item's pieces are divided.
template <int BATCH> DEVICE int ways_log2(u32 count) { return min(32 - __clz((count - 1) / BATCH), 5); }

// A task is what a warp merges at once. The tasks of all sequences are laid end to end, and dealt out to the warps.
// A dense call's lengths are read early: the decode kernel lets this one start only after its own wait for them.
DEVICE void combine_pieces(const DecodeArgs& args) {
  constexpr int BATCH = 4;
  const u32 warps = gridDim.x * (THREADS / 32), all_rows = args.tokens * args.heads;
  u32 task = warp_id() * gridDim.x + blockIdx.x;
  if (SPARSE) pdl_wait_only();
#pragma unroll 1
  for (int first = 0; first < args.batch; first += 32) {
    const Sequence own = Sequence::read<VOLATILE>(args, first + lane_id());
    const int own_count = ceil_div<u32>(own.length, args.piece_of(own.length));
    const u32 own_items = own_count < 2 ? 0 : own.queries * args.heads * ROW_ITEMS;
    const u32 tasks = ceil_div<u32>(own_items, 32 >> ways_log2<BATCH>(own_count)), end = warp_prefix_sum(tasks);
    for (u32 beyond; (beyond = __ballot_sync(FULL_MASK, end > task)); task += warps) {
      const auto its = [&](u32 value) { return __shfl_sync(FULL_MASK, value, __ffs(beyond) - 1); };
      const int count = its(own_count), ways_log = ways_log2<BATCH>(count), width = 32 >> ways_log;
      const u32 item = (task - its(end - tasks)) * width + (lane_id() & (width - 1)), items = its(own_items);
      const u32 row = its(own.first_token) * args.heads + min(item, items - 1) / ROW_ITEMS;
      const u32 column = item % ROW_ITEMS * ITEM;
      State state;
      pdl_wait_only();
      for (int index = lane_id() >> (5 - ways_log); index < count; index += BATCH << ways_log)
        state.add<BATCH>(args, row, column, [&](int piece) { return piece * all_rows; }, index, 1 << ways_log, count);
      state.merge_lanes(width);
      if (lane_id() < width && item < items) state.store(args, row, column);
    }
    task -= __shfl_sync(FULL_MASK, end, 31);
  }
}

extern "C" __global__ void __maxnreg__(THREADS == 256 ? 48 : 64)
    decode_combine(const __grid_constant__ DecodeArgs args) {
  pdl_launch_dependents();
  if (args.least_piece) return combine_pieces(args), pdl_wait_only();
  if (!EARLY_SPLITS) pdl_wait_only();
  __shared__ Part parts[2];
  if (threadIdx.x < 2) parts[threadIdx.x] = Part::of(args, threadIdx.x);
  __syncthreads();
#pragma unroll 1
  for (const Part& part : parts) {
    if (part.begin >= part.end) continue;
    if (part.count == 2) combine_two(args, part);
    else if (THREADS == 256 || part.count <= 4) combine_many<4>(args, part);
    else combine_many<8>(args, part);
  }
  pdl_wait_only();  // a block without work must not end before the decode kernel either
}
