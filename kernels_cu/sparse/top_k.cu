// The positions of each row's k largest scores, in ascending order.
//
// A cluster takes one row, and each of its blocks a contiguous part. A radix select finds the k-th largest score in up
// to three rounds, of 12, 12 and 8 bits, so nothing is sorted. Then each thread lists what it holds of the result
// in shared memory, from where the block writes it out. A block keeps THREADS * 32 scores in registers.
// If its part is longer, it takes that in turns, and reads it again in each pass.
//
// Shared memory: two histograms, and what the other blocks send of theirs: 37 KB. Limits: rows of up to 2^30 scores.
// Parameters: T (the scores' type); THREADS; MOST_BLOCKS (of a cluster; 1 where there are no clusters).
#include "common/numbers.cuh"
#if MOST_BLOCKS > 1
#include "ptx/sm90.cuh"
#endif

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

  // Bit i says whether the key at the warp's position 32 * lane + i is at most `last`. All lanes call this.
  DEVICE u32 up_to(u32 last) const {
    u32 own = 0;
#pragma unroll
    for (int i = 31; i >= 0; --i) own = shift_in_carry(own, keys[i], ~last);
#pragma unroll
    for (int apart = 1; apart < 8; apart *= 2) {  // transposes eight lanes' eight nibbles
      const u32 low = apart == 1 ? 0x0f0f0f0f : apart == 2 ? 0x00ff00ff : 0x0000ffff;
      const u32 theirs = __shfl_xor_sync(FULL_MASK, own, apart);
      own = lane_id() & apart ? own & ~low | theirs >> 4 * apart & low : own & low | theirs << 4 * apart & ~low;
    }
    return ~own;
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

// The blocks that share a row. They send each other counts, as a cluster's barrier would take several times as long.
struct Team {
  struct Inbox {
    uint2 counts[MOST_BLOCKS][32];
#if MOST_BLOCKS > 1
    Mbarrier full;
#endif
  };
  Inbox (&inboxes)[2];  // another block may be one exchange ahead
  u32 blocks = 1, rank = 0, row = blockIdx.x, exchanges = 0;

  DEVICE Team(Inbox (&inboxes)[2]) : inboxes(inboxes) {
#if MOST_BLOCKS > 1
    read_cluster_registers(blocks, rank, row);
    if (threadIdx.x < 2) inboxes[threadIdx.x].full.init(1);
    sync_barrier_init<MOST_BLOCKS>();
#else
    __syncthreads();
#endif
  }

  // One warp of each block calls this on 64 counts in shared memory, which it sums over the team.
  DEVICE Bin find_bin(const u32* counts, u32 target) {
    uint2 all = reinterpret_cast<const uint2*>(counts)[lane_id()], earlier = {};
#if MOST_BLOCKS > 1
    if (blocks > 1) {
      Inbox& inbox = inboxes[exchanges % 2];
      if (lane_id() == 0) inbox.full.arrive_expect_tx(blocks * sizeof(inbox.counts[0]));
#pragma unroll
      for (u32 block = 0; block < MOST_BLOCKS; ++block)
        if (block < blocks) st_async(block, &inbox.counts[rank][lane_id()], all, inbox.full);
      inbox.full.wait(exchanges++ / 2 % 2);
      all = {};
#pragma unroll
      for (u32 block = 0; block < MOST_BLOCKS; ++block) {
        const uint2 two = block < blocks ? inbox.counts[block][lane_id()] : uint2{};
        if (block == rank) earlier = all;
        all.x += two.x, all.y += two.y;
      }
    }
#endif
    const Count end = {warp_prefix_sum(all.x + all.y), warp_prefix_sum(earlier.x + earlier.y)};
    const int owner = __popc(__ballot_sync(FULL_MASK, end.all < target));
    const bool second = end.all - all.y < target;
    const auto its = [&](u32 value) { return __shfl_sync(FULL_MASK, value, owner); };
    return {2 * owner + its(second),
            {its(end.all - all.y - (second ? 0 : all.x)), its(end.earlier - earlier.y - (second ? 0 : earlier.x))},
            {its(second ? all.y : all.x), its(second ? earlier.y : earlier.x)}};
  }
};

// It is searched in two steps, so that a block sends only 128 counts.
struct alignas(16) Histogram {
  u32 counts[BINS + 2], of_groups[64];  // counts past BINS are never read
  Bin found;

  DEVICE void clear() {
#pragma unroll
    for (int first = 0; first < BINS / 4; first += THREADS) reinterpret_cast<uint4*>(counts)[first + threadIdx.x] = {};
  }

  // The whole team calls this once its threads have added their keys.
  DEVICE Bin search(Team& team, u32 target) {
    __syncthreads();
    if (threadIdx.x < 256) {
      u32 sum = 0;
#pragma unroll
      for (int i = 0; i < 4; ++i) {  // in an order that avoids bank conflicts
        const uint4 four = reinterpret_cast<const uint4*>(counts)[4 * threadIdx.x + (i + threadIdx.x / 2) % 4];
        sum += four.x + four.y + four.z + four.w;
      }
      sum = warp_reduce_sum<4>(sum);
      if (threadIdx.x % 4 == 0) of_groups[threadIdx.x / 4] = sum;
    }
    __syncthreads();
    if (warp_id() == 0) {
      const Bin group = team.find_bin(of_groups, target);
      const Bin bin = team.find_bin(counts + 64 * group.index, target - group.below.all);
      if (lane_id() == 0)
        found = {64 * group.index + bin.index,
                 {group.below.all + bin.below.all, group.below.earlier + bin.below.earlier}, bin.within};
    }
    __syncthreads();
    return found;
  }
};

// A chosen position, or its slot.
DEVICE int result_of(const TopKArgs& args, int sequence, u32 position) {
  if (!args.table.exists()) return position;
  const u32 column = position / u32(args.page_size);
  const i64 page = args.table.at(sequence, column);
  return u64(page) < u64(args.pages) ? int(u32(page - column) * args.page_size + position) : -1;
}

// What the select decides: keys up to `last` are taken, and so are the first `ties` keys that equal last + 1.
struct Threshold {
  u32 last, ties;
  u32 total;                        // of all that are taken
  u32 taken_earlier, ties_earlier;  // keys up to `last`, and equal to last + 1, in the blocks before this one
};

extern "C" __global__ void __launch_bounds__(THREADS, 1024 / THREADS) top_k(const __grid_constant__ TopKArgs args) {
  __shared__ union {
    Histogram histograms[2];
    u16 chosen[THREADS * 32];  // in one turn, counted from its first position
  } shared;
  Histogram(&histograms)[2] = shared.histograms;
  __shared__ Team::Inbox inboxes[2];
  for (Histogram& each : histograms) each.clear();
  Team team(inboxes);
  pdl_wait();
  const int length = args.lens.data ? clamp(args.lens.at(team.row), 0, args.width) : args.width;
  const int sequence = args.table.exists() ? args.sequences[team.row] : 0;
  int* out = args.out + i64(team.row) * args.k;
  if (length == 0 || args.k >= length && !args.skips_nan) {
    for (int index = team.rank * THREADS + threadIdx.x; index < args.k; index += team.blocks * THREADS)
      out[index] = index < length ? result_of(args, sequence, index) : -1;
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
    prefetch_l1(args.table.address(sequence, u32(begin + 32 * lane_id()) / u32(args.page_size)));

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
      for (u32 key : scores.keys) atomicAdd(&counts[min(key - low, BINS << next_shift) >> next_shift], 1);
    });
  }

  for_each_turn([&](int first, bool any) {
    u32 taken = any ? scores.up_to(threshold.last) : 0;
    const u32 tied = any && threshold.ties ? scores.up_to(threshold.last + 1) & ~taken : 0;
    const u32 own = __popc(tied) << 16 | __popc(taken);
    u32 total;
    const u32 before = block_prefix_sum(own, total) - own, ties_before = threshold.ties_earlier + (before >> 16);
    const auto ties_taken = [&](u32 ties) { return min(ties, threshold.ties); };
    const u32 earlier = ties_taken(threshold.ties_earlier);
    for (u32 left = tied, tie = ties_before; left && tie < threshold.ties; left &= left - 1, ++tie)
      taken |= left & -left;
    u16* to = shared.chosen + u16(before) + ties_taken(ties_before) - earlier;
#pragma unroll 1
    for (; taken; taken &= taken - 1) *to++ = 32 * threadIdx.x + __ffs(taken) - 1;
    __syncthreads();

    threshold.ties_earlier += total >> 16;
    const int count = u16(total) + ties_taken(threshold.ties_earlier) - earlier;
    first -= threadIdx.x / 32 * WARP_SCORES;
#pragma unroll 2
    for (int index = threadIdx.x; index < count; index += THREADS)
      out[threshold.taken_earlier + earlier + index] = result_of(args, sequence, first + shared.chosen[index]);
    threshold.taken_earlier += u16(total);
  });
  for (int index = threshold.total + team.rank * THREADS + threadIdx.x; index < args.k; index += team.blocks * THREADS)
    out[index] = -1;
}
