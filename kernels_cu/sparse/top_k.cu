// The positions of each row's k largest scores, in ascending order.
//
// A cluster takes one row, and each of its blocks a contiguous part. A radix select finds the k-th largest score in up
// to three rounds, of 12, 12 and 8 bits, so nothing is sorted. Then each thread lists what it holds of the result.
// A block keeps THREADS * 32 scores in registers. If its part is longer, it takes that in turns, and each pass over
// it reads it again.
//
// Shared memory: two histograms, 33 KB. Limits: rows of up to 2^30 scores.
// Parameters: T (the scores' type); THREADS; MOST_BLOCKS (of a cluster; 1 where there are no clusters).
#include "common/numbers.cuh"

constexpr int WARPS = THREADS / 32, WARP_SCORES = 32 * 32, BINS = 64 * 64;

struct TopKArgs {
  Matrix scores;
  Integers lens;  // optional
  int* out;       // [rows, k]
  // With `table` and `sequences`, the result is cache slots instead of positions.
  Table table;
  const int* sequences;  // [rows]
  int pages, page_size;
  int width, k;
  int skips_nan;  // whether a NaN is never chosen, instead of ranking last
  int unshared;   // a row of up to this length is left to the cluster's first block
};

// Maps scores to integers that rise as the scores fall. The subtraction merges -0 with +0, and all NaNs into the last.
DEVICE u32 key_of(float score) {
  const int bits = __float_as_int(__fsub_rn(0.f, score));
  return bits ^ (bits >> 31 | 0x80000000);
}

// A warp's 1,024 adjacent scores, as keys. Positions past the row's end count as NaN, and so lose every tie.
// Eight lanes share 256 of them, and load 32 at a time.
struct WarpScores {
  u32 keys[32];

  DEVICE void load(const char* row, int first, int length) {
    using Four = Vector<T, 4, 16>;
    const int own = first + lane_id() / 8 * 256 + lane_id() % 8 * 4;
    const T* from = reinterpret_cast<const T*>(row) + own;
    Four fours[8];
    if (first + WARP_SCORES <= length && u64(row) % sizeof(Four) == 0) {
#pragma unroll
      for (int i = 0; i < 8; ++i) fours[i].words[0] = *reinterpret_cast<const Four::word*>(from + 32 * i);
    } else {
#pragma unroll
      for (int i = 0; i < 32; ++i) {
        const int offset = i / 4 * 32 + i % 4;
        fours[i / 4].items[i % 4] = own + offset < length ? from[offset] : from_float<T>(not_a_number());
      }
    }
#pragma unroll
    for (int i = 0; i < 32; ++i) keys[i] = key_of(to_float(fours[i / 4].items[i % 4]));
  }

  // Bit i says whether test(key) holds at the warp's position 32 * lane + i. All lanes call this.
  template <class Test> DEVICE u32 bits(Test test) const {
    u32 own = 0;
#pragma unroll
    for (int i = 0; i < 32; ++i)
      if (test(keys[i])) own |= 1u << i;
#pragma unroll
    for (int apart = 1; apart < 8; apart *= 2) {  // transposes eight lanes' eight nibbles
      const u32 low = apart == 1 ? 0x0f0f0f0f : apart == 2 ? 0x00ff00ff : 0x0000ffff;
      const u32 theirs = __shfl_xor_sync(FULL_MASK, own, apart);
      own = lane_id() & apart ? own & ~low | theirs >> 4 * apart & low : own & low | theirs << 4 * apart & ~low;
    }
    return own;
  }
};

// The blocks that share a row.
struct Team {
  u32 blocks = 1, rank = 0, row = blockIdx.x;

  DEVICE Team() {
    if constexpr (MOST_BLOCKS > 1) read_cluster_registers(blocks, rank, row);
  }
  DEVICE bool is_cluster() const { return MOST_BLOCKS > 1 && blocks > 1; }
  DEVICE void sync() const {
    if (!is_cluster()) __syncthreads();
    else if constexpr (MOST_BLOCKS > 1) cluster_sync();
  }
};

// Keys, counted over the whole row, and over the parts of the blocks before this one.
struct Count {
  u32 all, earlier;
};

// The bin in which a running count reaches a target, with the keys in the bins below it, and in itself.
struct Bin {
  u32 index;
  Count below, within;
};

// A whole warp calls this on 64 counts in shared memory, which it sums over the team.
DEVICE Bin find_bin(const Team& team, const u32* counts, u32 target) {
  const uint2* own = reinterpret_cast<const uint2*>(counts) + lane_id();
  uint2 all = {}, earlier = {};
#pragma unroll 8
  for (u32 block = 0; block < team.blocks; ++block) {
    const uint2* from = own;
    if constexpr (MOST_BLOCKS > 1) from = mapa(own, block);
    const uint2 two = *from;
    all.x += two.x, all.y += two.y;
    if (block < team.rank) earlier.x += two.x, earlier.y += two.y;
  }
  const u32 inclusive = warp_prefix_sum(all.x + all.y);
  const u32 index = __reduce_add_sync(FULL_MASK, (inclusive - all.y < target) + (inclusive < target));
  const auto sum = [&](uint2 two, u32 first, u32 end) {
    const u32 bin = 2 * lane_id();
    return __reduce_add_sync(FULL_MASK, (bin - first < end - first ? two.x : 0) +
                                            (bin + 1 - first < end - first ? two.y : 0));
  };
  return {index, {sum(all, 0, index), sum(earlier, 0, index)},
          {sum(all, index, index + 1), sum(earlier, index, index + 1)}};
}

// It is searched in two steps, so that a block reads only 128 counts of each of the others.
struct alignas(16) Histogram {
  u32 counts[BINS + 2], of_groups[64];  // counts past BINS are never read
  Bin found;

  DEVICE void clear() {
#pragma unroll
    for (int first = 0; first < BINS / 4; first += THREADS) reinterpret_cast<uint4*>(counts)[first + threadIdx.x] = {};
  }

  // The whole team calls this once its threads have added their keys.
  DEVICE Bin search(const Team& team, u32 target) {
    __syncthreads();
#pragma unroll
    for (int first = 0; first < BINS / 4; first += THREADS) {
      const uint4 four = reinterpret_cast<const uint4*>(counts)[first + threadIdx.x];
      const u32 sum = warp_reduce_sum<16>(four.x + four.y + four.z + four.w);
      if (threadIdx.x % 16 == 0) of_groups[(first + threadIdx.x) / 16] = sum;
    }
    team.sync();
    if (warp_id() == 0) {
      const Bin group = find_bin(team, of_groups, target);
      const Bin bin = find_bin(team, counts + 64 * group.index, target - group.below.all);
      if (lane_id() == 0)
        found = {64 * group.index + bin.index,
                 {group.below.all + bin.below.all, group.below.earlier + bin.below.earlier}, bin.within};
    }
    __syncthreads();
    return found;
  }
};

// Turns rising positions into results, and looks each page up only once.
struct Results {
  const TopKArgs& args;
  int sequence, page_end = 0, offset = 0;
  bool exists = true;

  DEVICE int at(u32 position) {
    if (args.table.exists() && position >= page_end) {
      const u32 column = position / u32(args.page_size);
      const i64 page = args.table.at(sequence, column);
      exists = u64(page) < u64(args.pages);
      offset = u32(page - column) * args.page_size, page_end = min((column + 1) * args.page_size, MAX_INT32);
    }
    return exists ? int(offset + position) : -1;
  }
};

// What the select decides: keys up to `last` are taken, and so are the first `ties` keys that equal last + 1.
struct Threshold {
  u32 last, ties;
  u32 total;                        // of all that are taken
  u32 taken_earlier, ties_earlier;  // keys up to `last`, and equal to last + 1, in the blocks before this one
};

extern "C" __global__ void __launch_bounds__(THREADS, 1024 / THREADS) top_k(const __grid_constant__ TopKArgs args) {
  __shared__ Histogram histograms[2];  // other blocks may still read one while the other is filled
  Team team;
  for (Histogram& each : histograms) each.clear();
  __syncthreads();
  pdl_wait();
  const int length = args.lens.data ? clamp(args.lens.at(team.row), 0, args.width) : args.width;
  Results results = {args, args.table.exists() ? args.sequences[team.row] : 0};
  int* out = args.out + i64(team.row) * args.k;
  if (length == 0 || args.k >= length && !args.skips_nan) {
    for (int index = team.rank * THREADS + threadIdx.x; index < args.k; index += team.blocks * THREADS)
      out[index] = index < length ? results.at(index) : -1;
    return;
  }
  if (length <= args.unshared) team.blocks = 1;
  if (team.rank >= team.blocks) return;

  const int part = ceil_div<u32>(length, team.blocks * WARP_SCORES) * WARP_SCORES;
  const int begin = team.rank * part + warp_id() * WARP_SCORES, end = min((team.rank + 1) * part, length);
  const int turns = ceil_div<u32>(part, WARPS * WARP_SCORES);
  WarpScores scores;
  int loaded = -1;
  // Calls visit(the warp's first position, whether it has any) in each turn.
  const auto for_each_turn = [&](auto visit) {
#pragma unroll 1
    for (int turn = 0, first = begin; turn < turns; ++turn, first += WARPS * WARP_SCORES) {
      if (first < end && loaded != turn) scores.load(args.scores.at(team.row), first, length), loaded = turn;
      visit(first, first < end);
    }
  };

  for_each_turn([&](int, bool any) {
    if (!any) return;
#pragma unroll
    for (u32 key : scores.keys) atomicAdd(&histograms[0].counts[key >> 20], 1);
  });
  if (args.table.exists() && begin + 32 * lane_id() < end)
    prefetch_l1(args.table.address(results.sequence, u32(begin + 32 * lane_id()) / u32(args.page_size)));

  const u32 wanted = min(args.k, length);
  Threshold threshold = {0, wanted, wanted, 0, 0};
  u32 low = 0;  // the keys still in question start here
#pragma unroll 1
  for (int round = 0, shift = 20;; ++round, shift = max(shift - 12, 0)) {
    const Bin bin = histograms[round % 2].search(team, threshold.ties);
    low += bin.index << shift;
    threshold.last = low - 1, threshold.ties -= bin.below.all;
    threshold.taken_earlier += bin.below.earlier, threshold.ties_earlier = bin.within.earlier;
    if (args.skips_nan && low >> 20 == BINS - 1) {
      threshold.total -= threshold.ties, threshold.ties = 0;
      break;
    }
    if (threshold.ties == bin.within.all) {
      threshold.last += 1 << shift, threshold.taken_earlier += bin.within.earlier, threshold.ties = 0;
      break;
    }
    if (shift == 0) break;
    if (round == 1) histograms[0].clear(), __syncthreads();
    // Keys that are out of question fall into later bins than the others, which is quicker than a branch.
    u32* counts = histograms[(round + 1) % 2].counts;
    const int next_shift = max(shift - 12, 0);
    for_each_turn([&](int, bool any) {
      if (!any) return;
#pragma unroll
      for (u32 key : scores.keys) atomicAdd(&counts[min((key - low) >> next_shift, BINS)], 1);
    });
  }
  if constexpr (MOST_BLOCKS > 1)
    if (team.is_cluster()) cluster_arrive_relaxed();

  for_each_turn([&](int first, bool any) {
    u32 taken = any ? scores.bits([&](u32 key) { return key <= threshold.last; }) : 0;
    const u32 tied = any && threshold.ties ? scores.bits([&](u32 key) { return key == threshold.last + 1; }) : 0;
    const u32 own = __popc(tied) << 16 | __popc(taken);
    u32 total;
    const u32 before = block_prefix_sum(own, total) - own, ties_before = threshold.ties_earlier + (before >> 16);
    int* to = out + threshold.taken_earlier + u16(before) + min(ties_before, threshold.ties);
    threshold.taken_earlier += u16(total), threshold.ties_earlier += total >> 16;
    for (u32 left = tied, tie = ties_before; left && tie < threshold.ties; left &= left - 1, ++tie)
      taken |= left & -left;
    for (; taken; taken &= taken - 1) *to++ = results.at(first + 32 * lane_id() + __ffs(taken) - 1);
  });
  for (int index = threshold.total + team.rank * THREADS + threadIdx.x; index < args.k; index += team.blocks * THREADS)
    out[index] = -1;
  if constexpr (MOST_BLOCKS > 1)
    if (team.is_cluster()) __syncwarp(), cluster_wait();  // no block exits while another may read its histograms
}
