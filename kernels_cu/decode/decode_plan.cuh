// Divides decode's work evenly among the blocks of the grid (stream-K style), from the lengths on the device.
//
//   group  ROWS * CLUSTER rows of a sequence, which one cluster attends at once
//   team   where every sequence has several groups, that many clusters (or a divisor of it) take groups side by
//          side, so that they read the same keys together and hit in L2. Otherwise a team is one cluster.
//   pass   one team's walk over all the key tiles of a sequence. It costs its tiles plus a fixed OVERHEAD.
//   share  all passes are laid end to end by cost, and each team takes an equal, contiguous share
//
// So only a team's first and last passes can be split, and two workspace slots per block are enough at any length.
//
// With `least_piece`, a pass is instead cut into pieces that depend only on its own length, and a piece goes to the
// share in which it starts. Each piece is then a segment, with partial rows of its own. After a block's first segment,
// one that does not begin at tile 0 is the next piece of the same pass, and so has the same queries.
//
// A small sparse batch would take longer to plan than balance can save. With `fixed_splits`, each query has so many
// teams, which find its length themselves and divide its tiles.
//
// There is no planning kernel: one warp of each block reads all the lengths and finds its own share. Lengths and
// cumulative lengths are clamped here, so that nothing downstream has to trust the caller's values.
#pragma once
#include "decode/decode_args.cuh"

// Planning is one warp's chain of dependent instructions, mostly divisions, and no load starts before it ends. For the
// usual small numbers, float32 gives the exact quotient in a third of the instructions.
template <class Number> DEVICE Number quotient(Number a, u32 b) {
  return a >> 20 ? a / b : u32(__fdividef(u32(a) + .5f, b));
}
template <class Number> DEVICE Number ceil_quotient(Number a, u32 b) { return quotient<Number>(a + b - 1, b); }

// For numbers under 2^54.
DEVICE u64 warp_sum(u64 value) {
  return (u64(__reduce_add_sync(FULL_MASK, u32(value >> 27))) << 27) +
         __reduce_add_sync(FULL_MASK, u32(value) % (1 << 27));
}

struct Sequence {
  int first_token, queries, length;

  // Sequence `batch` stands for the padding tokens after the last of cu_q_lens.
  template <LoadKind KIND = PLAIN> static DEVICE Sequence read(const DecodeArgs& args, int index) {
    const bool real = index < args.batch;
    const int length = real ? args.length_of<KIND>(index) : 0;
    if (SPARSE || !args.cu_q_lens.data) return {index * args.queries_each, real ? args.queries_each : 0, length};
    const int first = clamp(args.cu_q_lens.at<KIND>(min(index, args.batch)), 0, args.tokens);
    const int end = real ? clamp(args.cu_q_lens.at<KIND>(index + 1), first, args.tokens) : args.tokens;
    return {first, index > args.batch ? 0 : end - first, length};
  }
};

// Reads a plan's sequences straight from global memory. The alternative is Snapshot, in pages_sm90.cuh.
struct GlobalSequences {
  DEVICE Sequence at(const DecodeArgs& args, int index) const { return Sequence::read(args, index); }
};

template <int TILE> class Plan {  // for tiles of TILE keys
  // In tiles: loading queries and storing results. The queries for 8-bit rows are also converted.
  static constexpr int OVERHEAD = ROWS < 64 ? 1 : sizeof(LATENT_T) == 1 && !SPARSE ? 4 : 3;
  static constexpr int MIN_SHARE =
      ROWS < 64 && TILE == 64 ? 1 : 2;  // shorter splits cost more to combine than they save
  static constexpr int AT_ONCE = SPARSE ? 4 : 1;  // lengths that a lane loads; a sparse prefill has thousands

  int team_size, member, share;
  int even_cost;  // if all passes are equal, the cost of each without OVERHEAD; otherwise 0
  int sequence, pass, offset, left;
#if SPARSE
  SelectionLengths own;  // with fixed_splits
#endif

  static DEVICE u32 groups_of(const DecodeArgs& args, const Sequence& s) {
    return ceil_div<u32>(s.queries * args.heads, ROWS * CLUSTER);
  }
  // A sequence without keys still has a tile, wholly masked, so that its rows get their zeros the usual way.
  static DEVICE int tiles_of(const Sequence& s) { return max(1u, ceil_div<u32>(s.length, TILE)); }
  DEVICE int cost(const Sequence& s) const { return even_cost ? even_cost : tiles_of(s) + OVERHEAD; }

  // Sets team_size, share and even_cost, and returns the number of teams.
  template <class From> DEVICE u32 partition(const DecodeArgs& args, const From& from) {
    u64 passes = 0, total_cost = 0;
    u32 fewest_tiles = ~0u, most_tiles = 0, fewest_groups = ~0u, group_bits = 0;
#pragma unroll AT_ONCE
    for (int index = no_hoist(lane_id()); index <= args.batch; index += 32) {
      const Sequence s = from.at(args, index);
      const u32 groups = groups_of(args, s), tiles = tiles_of(s);
      passes += groups;
      total_cost += u64(groups) * (tiles + OVERHEAD);
      group_bits |= groups;
      if (groups) fewest_tiles = min(fewest_tiles, tiles), most_tiles = max(most_tiles, tiles);
      if (groups) fewest_groups = min(fewest_groups, groups);
    }
    group_bits = __reduce_or_sync(FULL_MASK, group_bits);
    fewest_groups = __reduce_min_sync(FULL_MASK, fewest_groups);
    fewest_tiles = __reduce_min_sync(FULL_MASK, fewest_tiles);
    most_tiles = __reduce_max_sync(FULL_MASK, most_tiles);
    passes = warp_sum(passes), total_cost = warp_sum(total_cost);

    // Each lane tries one team size. It must divide every sequence's groups, and idle at most 4% of the GPU.
    const u32 divisor = group_bits == fewest_groups ? group_bits : group_bits & -group_bits;
    const u32 clusters = gridDim.x / CLUSTER, size = lane_id() + 1, fitting = quotient(clusters, size);
    const bool suits = quotient(divisor, size) * size == divisor && (clusters - fitting * size) * 25 <= clusters;
    team_size = 32 - __clz(__ballot_sync(FULL_MASK, suits));
    const u32 teams = __shfl_sync(FULL_MASK, fitting, team_size - 1), working = teams * team_size;
    share = int(min_of<u64>(max_of<u64>(ceil_quotient(total_cost, working), MIN_SHARE), MAX_INT32 / 2));

    // Equal passes can be assigned whole, or in equal splits. That may idle a few SMs, but it avoids most partial
    // results, so it is worth a slightly longer share.
    even_cost = 0;
    if (fewest_tiles != most_tiles) return teams;
    const u64 each = passes > working ? ceil_quotient(passes, working) : 1;
    const u32 split_tiles =
        each > 1 ? most_tiles : max_of<u32>(ceil_quotient(most_tiles, quotient(working, passes)), MIN_SHARE);
    if (each * (split_tiles + OVERHEAD) > share + min(share / 32, 8) + 1 + OVERHEAD) return teams;
    share = int(each) * split_tiles;
    even_cost = ceil_quotient(most_tiles, split_tiles) * split_tiles;
    return teams;
  }

  // Sets `member`, this cluster's index in its team, and sequence, pass and offset to the start of the team's share.
  template <class From> DEVICE void seek(const DecodeArgs& args, const From& from, u32 teams) {
    const u32 index = quotient(blockIdx.x / CLUSTER, team_size);
    member = blockIdx.x / CLUSTER - index * team_size;
    left = pass = offset = sequence = 0;
    i64 ahead = i64(index) * share * team_size;  // counts the cost of each member's passes separately
    int first = 0;
    for (; AT_ONCE > 1 && first + 32 * AT_ONCE <= args.batch; first += 32 * AT_ONCE) {
      u64 size = 0;
#pragma unroll
      for (int i = 0; i < AT_ONCE; ++i) {
        const Sequence s = from.at(args, first + 32 * i + lane_id());
        size += u64(groups_of(args, s)) * cost(s);
      }
      if ((size = warp_sum(size)) > ahead) break;
      ahead -= size;
    }
    for (; first <= args.batch && index < teams; first += 32) {
      const Sequence s = from.at(args, first + lane_id());
      const i64 size = i64(groups_of(args, s)) * cost(s), end = warp_prefix_sum(size);
      if (const u32 beyond = __ballot_sync(FULL_MASK, end > ahead)) {
        const int owner = __ffs(beyond) - 1;
        const u64 within = quotient<u64>(ahead - __shfl_sync(FULL_MASK, end - size, owner), team_size);
        const u32 its_cost = __shfl_sync(FULL_MASK, cost(s), owner);
        sequence = first + owner;
        pass = int(quotient(within, its_cost));
        offset = int(within - u64(pass) * its_cost);
        left = share;
        return;
      }
      ahead -= __shfl_sync(FULL_MASK, end, 31);
    }
  }

#if SPARSE
  DEVICE void take_fixed_split(const DecodeArgs& args) {
    team_size = ceil_div<u32>(args.heads, ROWS);
    const u32 index = quotient(blockIdx.x, team_size);
    member = blockIdx.x - index * team_size, sequence = quotient(index, args.fixed_splits), pass = 0;
    args.lists[0].prefetch(sequence);
    if (EXTRA_CACHE) args.lists[1].prefetch(sequence);
    int lengths[2] = {};
#pragma unroll 1
    for (int list = 0; list <= EXTRA_CACHE; ++list) {
      const int length = args.lists[list].length_of(sequence);
      if (list) lengths[1] = length;
      else lengths[0] = length;
    }
    own = SelectionLengths::of(lengths[0], lengths[1]);
    left = share = max_of<int>(ceil_quotient(tiles_of({0, 0, own.all}), args.fixed_splits), MIN_SHARE);
    even_cost = share * args.fixed_splits, offset = (index - sequence * args.fixed_splits) * share;
  }
#endif

 public:
  // The planning warp reads 32 lengths at a time. Other threads can bring the later ones into L1 meanwhile.
  static DEVICE void prefetch(const DecodeArgs& args) {
    if (SPARSE && args.lengths && 16 * threadIdx.x < args.batch) prefetch_l1(args.lengths + 16 * threadIdx.x);
    if (threadIdx.x < args.batch && args.seq_lens.data) args.seq_lens.prefetch(threadIdx.x);
    if (threadIdx.x <= args.batch && args.cu_q_lens.data) args.cu_q_lens.prefetch(threadIdx.x);
  }

  // All lanes of a warp call this.
  template <class From = GlobalSequences> DEVICE void start(const DecodeArgs& args, const From& from = {}) {
#if SPARSE
    if (args.fixed_splits) return take_fixed_split(args);
#endif
    seek(args, from, partition(args, from));
  }

  // Gives the block's next segment; false when there is none.
  template <class From = GlobalSequences>
  DEVICE bool next(const DecodeArgs& args, Segment& segment, const From& from = {}) {
    while (left > 0 && sequence <= args.batch) {
#if SPARSE
      if (sequence == args.batch) break;
      const SelectionLengths lengths = args.fixed_splits ? own : args.lengths[sequence];
      const Sequence s = {sequence, 1, lengths.all};
#else
      const Sequence s = from.at(args, sequence);
#endif
      if (pass * team_size >= groups_of(args, s)) {
        ++sequence;
        pass = 0;
        continue;
      }
      const int tiles = tiles_of(s), first = offset - (even_cost ? 0 : OVERHEAD), group = pass * team_size + member;
      int taken = min(left, cost(s) - offset), begin = max(first, 0), end = min(first + taken, tiles), piece = 0;
      if (args.least_piece) {
        const int piece_tiles = args.piece_of(s.length) / TILE;
        piece = ceil_quotient(begin, piece_tiles);
        begin = piece * piece_tiles;
        if (begin + piece_tiles < end) taken = begin + piece_tiles - first;
        if (begin < end) end = min(begin + piece_tiles, tiles);
      }
      left -= taken;
      offset += taken;
      if (offset == cost(s)) offset = 0, ++pass;
      if (begin >= end) continue;

      const int first_row = (group * CLUSTER + blockIdx.x % CLUSTER) * ROWS;
      const int rows = min(max(s.queries * args.heads - first_row, 0), ROWS);
      segment = {sequence, s.first_token, s.queries, s.length, first_row, rows, begin, end, -1};
#if EXTRA_CACHE
      segment.first_length = lengths.first;
#endif
      if (end - begin < tiles && args.least_piece) {
        segment.partial = piece * args.tokens * args.heads + args.first_row(segment);
      } else if (end - begin < tiles) {
        segment.partial = (2 * blockIdx.x + (begin == 0)) * ROWS;
      }
      if (args.causal && s.queries > 1) {  // skip the tiles that the group's last query cannot see
        const int keys = s.length - s.queries + int(ceil_quotient((group + 1) * CLUSTER * ROWS, args.heads));
        segment.end = max(begin + 1, min(end, ceil_div(keys, TILE)));
        segment.masked_tiles = end - segment.end;
      }
      return true;
    }
    return false;
  }

  // One thread of the block describes its two workspace slots: it clears them first, then records each split.
  static DEVICE void clear_splits(const DecodeArgs& args) {
    args.splits()[2 * blockIdx.x].count = args.splits()[2 * blockIdx.x + 1].count = 0;
  }
  DEVICE void record_split(const DecodeArgs& args, const Segment& segment) const {
    if (segment.partial < 0 || args.least_piece) return;
    const int index = ceil_quotient(segment.begin, share);
    const int later = ceil_quotient(tiles_of({0, 0, segment.length}) - segment.end - segment.masked_tiles, share);
    args.splits()[u32(segment.partial) / ROWS] = {args.first_row(segment), segment.rows, index, index + 1 + later,
                                                  team_size * CLUSTER};
  }
};
