// Divides decode's work evenly among the blocks of the grid, from the lengths on the device.
//
// A group is ROWS * CLUSTER rows of a sequence, which one cluster attends at once. Where every
// sequence has several groups, a team of clusters takes as many side by side, so that they meet the
// same keys in L2. What a team does for one sequence in one go is a pass. All passes are laid end to
// end on a line, each as long as its tiles plus a lead for the cost of starting, and each team takes
// an equal stretch. So only a team's first and last passes can be split, and two workspace slots a
// block are enough at any length.
//
// There is no planning kernel: a warp of each block reads all the lengths and finds its own stretch.
// Lengths and totals are clamped here, and nothing downstream trusts the caller's values.
#pragma once
#include "decode_args.cuh"

template <int KEYS> class Plan {
  static constexpr int LEAD = 1;        // in tiles
  static constexpr int LEAST_SHARE = 2;  // shorter parts cost more to combine than they save
  static constexpr int LARGEST_TEAM = 8;  // times 3

  struct Sequence {
    int first_token, queries, length, groups, tiles;
  };

  int team, share;
  int even_span;       // of every pass, without a lead, where all are equal; otherwise 0
  int sequence, pass, offset, left;

  // Sequence `batch` stands for the padding tokens after the last total. A sequence without keys
  // still has a tile, wholly masked, so that its rows get their zeros the usual way.
  static DEVICE Sequence read(const DecodeArgs& args, int index) {
    Sequence s;
    const bool real = index < args.batch;
    s.length = !real ? 0 : SPARSE ? args.longest : clamp(args.seq_lens.at(index), 0, args.longest);
    if (!SPARSE && args.cu_q_lens.data) {
      s.first_token = clamp(args.cu_q_lens.at(min(index, args.batch)), 0, args.tokens);
      const int end = real ? clamp(args.cu_q_lens.at(index + 1), s.first_token, args.tokens) : args.tokens;
      s.queries = index > args.batch ? 0 : end - s.first_token;
    } else {
      s.first_token = index * args.queries_each;
      s.queries = real ? args.queries_each : 0;
    }
    s.groups = ceil_div<u32>(s.queries * args.heads, ROWS * CLUSTER);
    s.tiles = max(1u, ceil_div<u32>(s.length, KEYS));
    return s;
  }

  DEVICE int span(const Sequence& s) const { return even_span ? even_span : s.tiles + LEAD; }

  // Sets team, share and even_span.
  DEVICE void divide(const DecodeArgs& args) {
    i64 passes = 0, line = 0;
    int fewest = INT32_TOP, most_tiles = 0;
    u32 factors = LARGEST_TEAM;  // its lowest bit divides every sequence's groups
    bool threes = true;
#pragma unroll 1
    for (int index = lane_id(); index <= args.batch; index += 32) {
      const Sequence s = read(args, index);
      passes += s.groups;
      line += i64(s.groups) * (s.tiles + LEAD);
      fewest = s.groups ? min(fewest, s.tiles) : fewest;
      most_tiles = s.groups ? max(most_tiles, s.tiles) : most_tiles;
      factors |= s.groups;
      threes &= u32(s.groups) % 3 == 0;
    }
    factors = __reduce_or_sync(ALL_LANES, factors);
    fewest = __reduce_min_sync(ALL_LANES, fewest);
    most_tiles = __reduce_max_sync(ALL_LANES, most_tiles);

    const u32 clusters = gridDim.x / CLUSTER;
    team = (factors & -factors) * (__all_sync(ALL_LANES, threes) ? 3 : 1);
    while (clusters % team * 25 > clusters) team = team % 2 ? 1 : team / 2;  // idle at most 4% of the GPU
    const u32 working = clusters / team * team;
    share = int(least<u64>(most<u64>(ceil_div<u64>(lanes_sum<32>(line), working), LEAST_SHARE), INT32_TOP / 2));

    // Equal passes can be dealt out whole, or in equal parts. That may idle a few multiprocessors,
    // but it spares most partial results, so it is worth a slightly longer stretch.
    even_span = 0;
    if (fewest != most_tiles) return;
    passes = lanes_sum<32>(passes);
    const i64 each = ceil_div<u64>(passes, working);
    const int part = each > 1 ? fewest : max(ceil_div<u32>(fewest, working / u32(passes)), LEAST_SHARE);
    if (each * (part + LEAD) > share + share / 32 + 2) return;
    share = int(each) * part;
    even_span = ceil_div<u32>(fewest, part) * part;
  }

  // Sets sequence, pass and offset to where this team's stretch starts.
  DEVICE void seek(const DecodeArgs& args) {
    const u32 index = blockIdx.x / CLUSTER / team;
    left = pass = offset = sequence = 0;
    if (index >= gridDim.x / CLUSTER / team) return;
    i64 ahead = i64(index) * share;
    for (int first = 0; first <= args.batch; first += 32) {
      const Sequence s = read(args, first + lane_id());
      const i64 size = i64(s.groups / u32(team)) * span(s), end = running_sum(size);
      if (const u32 beyond = __ballot_sync(ALL_LANES, end > ahead)) {
        const int owner = __ffs(beyond) - 1;
        const u64 within = ahead - __shfl_sync(ALL_LANES, end - size, owner);
        const u32 its_span = __shfl_sync(ALL_LANES, span(s), owner);
        sequence = first + owner;
        pass = int(within / its_span);
        offset = int(within - u64(pass) * its_span);
        left = share;
        return;
      }
      ahead -= __shfl_sync(ALL_LANES, end, 31);
    }
  }

 public:
  // The planning warp reads 32 lengths at a time. Other threads can bring the later ones into L1 meanwhile.
  static DEVICE void prefetch(const DecodeArgs& args) {
    if (!SPARSE && threadIdx.x < args.batch) args.seq_lens.prefetch(threadIdx.x);
    if (threadIdx.x <= args.batch && args.cu_q_lens.data) args.cu_q_lens.prefetch(threadIdx.x);
  }

  // All lanes of a warp call this. One thread of the block `records` what its slots hold.
  DEVICE void start(const DecodeArgs& args, bool records) {
    if (records) args.slots[2 * blockIdx.x].part.count = args.slots[2 * blockIdx.x + 1].part.count = 0;
    divide(args);
    seek(args);
  }

  // Gives the block's next segment; false when there is none.
  DEVICE bool next(const DecodeArgs& args, Segment& segment, bool records) {
    while (left > 0 && sequence <= args.batch) {
      const Sequence s = read(args, sequence);
      if (pass * team >= s.groups) {
        ++sequence;
        pass = 0;
        continue;
      }
      const int from = offset - (even_span ? 0 : LEAD), taken = min(left, span(s) - offset);
      const int begin = max(from, 0), end = min(from + taken, s.tiles);
      const int group = pass * team + blockIdx.x / CLUSTER % u32(team);
      left -= taken;
      offset = 0;
      ++pass;
      if (begin >= end) continue;

      const int first_row = (group * CLUSTER + blockIdx.x % CLUSTER) * ROWS;
      const int rows = min(max(s.queries * args.heads - first_row, 0), ROWS);
      segment = {sequence, s.first_token, s.queries, s.length, first_row, rows, begin, end, -1};
      if (end - begin < s.tiles) {
        const int index = ceil_div<u32>(begin, share), count = index + 1 + ceil_div<u32>(s.tiles - end, share);
        segment.slot = 2 * blockIdx.x + (index == 0);
        if (records) args.slots[segment.slot].part = {args.first_row(segment), rows, index, count, team * CLUSTER};
      }
      if (args.causal && s.queries > 1) {  // skip the tiles that the group's last query cannot see
        const int keys = s.length - s.queries + ceil_div<u32>((group + 1) * CLUSTER * ROWS, args.heads);
        segment.end = max(begin + 1, min(end, ceil_div(keys, KEYS)));
      }
      return true;
    }
    return false;
  }
};
