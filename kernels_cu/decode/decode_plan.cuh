// Divides decode's work evenly among the blocks of the grid, from the lengths on the device.
//
// A group is ROWS * CLUSTER rows of a sequence, which one cluster attends at once. Where every
// sequence has several groups, a team of clusters takes as many side by side, so that they meet the
// same keys in L2. What a team does for one sequence in one go is a pass. All passes are laid end to
// end on a line, each as long as its tiles plus a lead for the cost of starting, and each team takes
// an equal stretch. So only a team's first and last passes can be split, and two workspace slots a
// block are enough at any length.
//
// With `least_piece`, a pass is instead cut where its own length says, and a piece goes to the stretch in which it
// starts. Each piece is then a segment, with partial rows of its own.
//
// There is no planning kernel: a warp of each block reads all the lengths and finds its own stretch.
// Lengths and totals are clamped here, and nothing downstream trusts the caller's values.
#pragma once
#include "decode/decode_args.cuh"

// The plan is one warp's chain of dependent instructions, a division most of all, and no copy starts before its end.
// For the usual small numbers, float32 gives the exact quotient in a third of the instructions.
template <class Number> DEVICE Number quotient(Number a, u32 b) {
  return a >> 20 ? a / b : u32(__fdividef(u32(a) + .5f, b));
}
template <class Number> DEVICE Number ceil_quotient(Number a, u32 b) { return quotient<Number>(a + b - 1, b); }

// Of numbers under 2^54.
DEVICE u64 warp_sum(u64 value) {
  return (u64(__reduce_add_sync(ALL_LANES, u32(value >> 27))) << 27) +
         __reduce_add_sync(ALL_LANES, u32(value) % (1 << 27));
}

struct Sequence {
  int first_token, queries, length;

  // Sequence `batch` stands for the padding tokens after the last total.
  template <Reading HOW = SETTLED> static DEVICE Sequence read(const DecodeArgs& args, int index) {
    const bool real = index < args.batch;
    const int length = real ? args.length_of<HOW>(index) : 0;
    if (SPARSE || !args.cu_q_lens.data) return {index * args.queries_each, real ? args.queries_each : 0, length};
    const int first = clamp(args.cu_q_lens.at<HOW>(min(index, args.batch)), 0, args.tokens);
    const int end = real ? clamp(args.cu_q_lens.at<HOW>(index + 1), first, args.tokens) : args.tokens;
    return {first, index > args.batch ? 0 : end - first, length};
  }
};

// Where a plan finds the sequences. See also Snapshot, in tiles_sm90.cuh.
struct InPlace {
  DEVICE Sequence at(const DecodeArgs& args, int index) const { return Sequence::read(args, index); }
};

template <int KEYS> class Plan {
  static constexpr int LEAD = ROWS == 64 ? 3 : 1;         // in tiles: loading queries and storing results
  static constexpr int LEAST_SHARE =
      ROWS < 64 && KEYS == 64 ? 1 : 2;  // shorter parts cost more to combine than they save

  int team, member, share;
  int even_span;  // of every pass, without a lead, where all are equal; otherwise 0
  int sequence, pass, offset, left;

  static DEVICE u32 groups_of(const DecodeArgs& args, const Sequence& s) {
    return ceil_div<u32>(s.queries * args.heads, ROWS * CLUSTER);
  }
  // A sequence without keys still has a tile, wholly masked, so that its rows get their zeros the usual way.
  static DEVICE int tiles_of(const Sequence& s) { return max(1u, ceil_div<u32>(s.length, KEYS)); }
  DEVICE int span(const Sequence& s) const { return even_span ? even_span : tiles_of(s) + LEAD; }

  // Sets team, share and even_span, and returns the number of teams.
  template <class From> DEVICE u32 divide(const DecodeArgs& args, const From& from) {
    u64 passes = 0, line = 0;
    u32 fewest_tiles = ~0u, most_tiles = 0, fewest_groups = ~0u, group_bits = 0;
#pragma unroll 1
    for (int index = recomputed(lane_id()); index <= args.batch; index += 32) {
      const Sequence s = from.at(args, index);
      const u32 groups = groups_of(args, s), tiles = tiles_of(s);
      passes += groups;
      line += u64(groups) * (tiles + LEAD);
      group_bits |= groups;
      if (groups) fewest_tiles = min(fewest_tiles, tiles), most_tiles = max(most_tiles, tiles);
      if (groups) fewest_groups = min(fewest_groups, groups);
    }
    group_bits = __reduce_or_sync(ALL_LANES, group_bits);
    fewest_groups = __reduce_min_sync(ALL_LANES, fewest_groups);
    fewest_tiles = __reduce_min_sync(ALL_LANES, fewest_tiles);
    most_tiles = __reduce_max_sync(ALL_LANES, most_tiles);
    passes = warp_sum(passes), line = warp_sum(line);

    // Each lane tries a size of team. It must divide every sequence's groups, and idle at most 4% of the GPU.
    const u32 divisor = group_bits == fewest_groups ? group_bits : group_bits & -group_bits;
    const u32 clusters = gridDim.x / CLUSTER, size = lane_id() + 1, fitting = quotient(clusters, size);
    const bool suits = quotient(divisor, size) * size == divisor && (clusters - fitting * size) * 25 <= clusters;
    team = 32 - __clz(__ballot_sync(ALL_LANES, suits));
    const u32 teams = __shfl_sync(ALL_LANES, fitting, team - 1), working = teams * team;
    share = int(least<u64>(most<u64>(ceil_quotient(line, working), LEAST_SHARE), INT32_TOP / 2));

    // Equal passes can be dealt out whole, or in equal parts. That may idle a few multiprocessors,
    // but it spares most partial results, so it is worth a slightly longer stretch.
    even_span = 0;
    if (fewest_tiles != most_tiles) return teams;
    const u64 each = passes > working ? ceil_quotient(passes, working) : 1;
    const u32 part =
        each > 1 ? most_tiles : most<u32>(ceil_quotient(most_tiles, quotient(working, passes)), LEAST_SHARE);
    if (each * (part + LEAD) > share + min(share / 32, 8) + 1 + LEAD) return teams;
    share = int(each) * part;
    even_span = ceil_quotient(most_tiles, part) * part;
    return teams;
  }

  // Sets member; and sequence, pass and offset to where this team's stretch starts.
  template <class From> DEVICE void seek(const DecodeArgs& args, const From& from, u32 teams) {
    const u32 index = quotient(blockIdx.x / CLUSTER, team);
    member = blockIdx.x / CLUSTER - index * team;
    left = pass = offset = sequence = 0;
    i64 ahead = i64(index) * share * team;  // along a line on which each member has its own passes
    for (int first = 0; first <= args.batch && index < teams; first += 32) {
      const Sequence s = from.at(args, first + lane_id());
      const i64 size = i64(groups_of(args, s)) * span(s), end = running_sum(size);
      if (const u32 beyond = __ballot_sync(ALL_LANES, end > ahead)) {
        const int owner = __ffs(beyond) - 1;
        const u64 within = quotient<u64>(ahead - __shfl_sync(ALL_LANES, end - size, owner), team);
        const u32 its_span = __shfl_sync(ALL_LANES, span(s), owner);
        sequence = first + owner;
        pass = int(quotient(within, its_span));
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
    if (threadIdx.x < args.batch && args.seq_lens.data) args.seq_lens.prefetch(threadIdx.x);
    if (threadIdx.x <= args.batch && args.cu_q_lens.data) args.cu_q_lens.prefetch(threadIdx.x);
  }

  // All lanes of a warp call this.
  template <class From = InPlace> DEVICE void start(const DecodeArgs& args, const From& from = {}) {
    seek(args, from, divide(args, from));
  }

  // Gives the block's next segment; false when there is none.
  template <class From = InPlace> DEVICE bool next(const DecodeArgs& args, Segment& segment, const From& from = {}) {
    while (left > 0 && sequence <= args.batch) {
      const Sequence s = from.at(args, sequence);
      if (pass * team >= groups_of(args, s)) {
        ++sequence;
        pass = 0;
        continue;
      }
      const int tiles = tiles_of(s), first = offset - (even_span ? 0 : LEAD), group = pass * team + member;
      int taken = min(left, span(s) - offset), begin = max(first, 0), end = min(first + taken, tiles), piece = 0;
      if (args.least_piece) {
        const int piece_tiles = args.piece_of(s.length) / KEYS;
        piece = ceil_quotient(begin, piece_tiles);
        begin = piece * piece_tiles;
        if (begin + piece_tiles < end) taken = begin + piece_tiles - first;
        if (begin < end) end = min(begin + piece_tiles, tiles);
      }
      left -= taken;
      offset += taken;
      if (offset == span(s)) offset = 0, ++pass;
      if (begin >= end) continue;

      const int first_row = (group * CLUSTER + blockIdx.x % CLUSTER) * ROWS;
      const int rows = min(max(s.queries * args.heads - first_row, 0), ROWS);
      segment = {sequence, s.first_token, s.queries, s.length, first_row, rows, begin, end, -1};
      if (end - begin < tiles && args.least_piece) {
        segment.partial = piece * args.tokens * args.heads + args.first_row(segment);
      } else if (end - begin < tiles) {
        segment.partial = (2 * blockIdx.x + (begin == 0)) * ROWS;
      }
      if (args.causal && s.queries > 1) {  // skip the tiles that the group's last query cannot see
        const int keys = s.length - s.queries + int(ceil_quotient((group + 1) * CLUSTER * ROWS, args.heads));
        segment.end = max(begin + 1, min(end, ceil_div(keys, KEYS)));
        segment.hidden_tiles = end - segment.end;
      }
      return true;
    }
    return false;
  }

  // One thread of the block says what its slots hold: first nothing, and then each segment that has one.
  static DEVICE void clear_slots(const DecodeArgs& args) {
    args.parts()[2 * blockIdx.x].count = args.parts()[2 * blockIdx.x + 1].count = 0;
  }
  DEVICE void record(const DecodeArgs& args, const Segment& segment) const {
    if (segment.partial < 0 || args.least_piece) return;
    const int index = ceil_quotient(segment.begin, share);
    const int later = ceil_quotient(tiles_of({0, 0, segment.length}) - segment.end - segment.hidden_tiles, share);
    args.parts()[u32(segment.partial) / ROWS] = {args.first_row(segment), segment.rows, index, index + 1 + later,
                                                 team * CLUSTER};
  }
};
