// The shared memory of Hopper's decode: a ring of tiles of 64 cached rows, and the list of segments.
//
// The warps that compute know only Tile. A source fills the tiles, in the mixers' idle time: pages_sm90.cuh,
// boxes_sm90.cuh or rows_sm90.cuh. It must leave 16-bit rows in this layout, with zeros where no row exists, and
// complete the tile's barriers. It has these members:
//   prepare()     called by one thread, before the block's first barrier
//   start()       called by every mixer warp
//   meanwhile(stage) called by every mixer warp whose products with a stage are under way
//   refill(stage) called by every mixer warp that has finished with a stage, and has said so
//   arrivals(part) at a tile's barrier; BYTES of shared memory after Shared; STALE_ROWS, see clear_stale_rows
//
// Parameters: STAGES; BY_ROWS and STAGED, which choose the source. Staged rows wait as they are stored, in 8 bits.
#pragma once
#include "decode_plan.cuh"
#include "sm90.cuh"

constexpr int KEYS = 64, MIXER_COLUMNS = LATENT / 2;
constexpr int MIXERS = ROWS / 32;  // beside a lone one, two warpgroups do nothing but what mixers do for the source
constexpr int PARTS = STAGED ? 3 : 1;           // in which a tile lands
constexpr int POSTS = STAGED ? 7 : STAGES + 3;  // a source is some tiles, so at most as many segments, ahead

struct alignas(ATOM_BYTES) Tile {
  static constexpr int DOWN = LATENT / 64 * ATOM_BYTES;  // from eight rows to the next

  u8 latent[KEYS / 8][DOWN];
  u8 rope[KEYS / 8 * ATOM_BYTES];  // once the scores are known, their weights take its place

  // Where row 0 has this column, from the start of `latent`.
  static DEVICE constexpr u32 column_offset(int column) { return column / 64 * ATOM_BYTES + column % 64 * 2; }

  // The first mixer's columns land first. The second's come in two parts, and the rope with the last.
  static DEVICE constexpr int part_of(int column) {
    return PARTS == 1 || column < MIXER_COLUMNS ? 0 : column % (LATENT / 4) < LATENT / 8 ? 1 : 2;
  }
};

// The segments that the plan has given so far. One without tiles ends the list.
struct Agenda {
  Segment segments[POSTS];
  Barrier posted[POSTS];
  Plan<KEYS> plan;  // no warp has registers to spare for it

  // By a whole warp.
  DEVICE void start(const DecodeArgs& args) {
    Plan<KEYS> started;
    started.start(args, lane_id() == 0);
    if (lane_id() == 0) plan = started;
  }

  // By one lane of that warp.
  DEVICE void post(const DecodeArgs& args, int index) {
    Segment segment = {};
    plan.next(args, segment, true);
    segments[index] = segment;
    posted[index].arrive();
  }

  template <class Attend> DEVICE void for_each(Attend attend) {
    for (u32 post = 0;; post = post == 2 * POSTS - 1 ? 0 : post + 1) {  // over two laps, which takes one register
      posted[post % POSTS].wait(post / POSTS);
      if (uniform(segments[post % POSTS].end) == 0) return;
      attend(segments[post % POSTS]);
    }
  }
};

// A factor for each row of the output, from scorer to mixers. One comes with each tile's weights, to
// rescale what was summed so far, and one after a segment's last tile, to normalise.
struct Note {
  float factors[64];
  Barrier sent[STAGED ? MIXERS : 1], read;
};

struct Shared {
  Tile tiles[STAGES];
  u8 q_rope[64 * 128], q_last[64 * 32];
  Note notes[2];
  Agenda agenda;
  Barrier landed[STAGES][PARTS], freed[STAGES];
  union {
    struct {
      int post, tile;
    } cursor;                 // of the pages' source
    u64 present[2][STAGES];  // of the rows' source: which rows of a tile exist, by the parity of its lap
    Barrier staged[STAGES];  // of the boxes' source
  };
};
