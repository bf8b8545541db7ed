// Packed multi-head attention on Hopper, with one persistent block a multiprocessor.
//
// A cluster of two blocks takes items of 256 queries from attention_plan.cuh, and shares every tile of
// keys and values by multicast: alone, each block would need all the bandwidth that L2 has. In a block:
//   4 loader warps  one draws and posts the items; the others fetch keys, values and queries by TMA
//   2 warpgroups    of 64 queries each. The blocks' groups interleave, so that under a causal mask
//                   both blocks skip about as many tiles.
// A warpgroup starts the scores of one tile and the values of the one before together. The two groups
// take turns at that, so that the products of one fill the tensor cores during the softmax of the other.
// Where the registers allow, queries stay in them, and their buffer takes the next item's at once.
//
// Shared memory: 128 queries, STAGES tiles of KEYS keys and values, each padded to 64 columns, 2 KB a
// warp for the output and 1 KB of bookkeeping: 225 KB at 192/128. Limits: T of 16 bits, widths up to 256.
#include "attention/attention_plan.cuh"
#include "ptx/sm90.cuh"
#include "common/softmax.cuh"

constexpr int NOPE_ATOMS = ceil_div(NOPE, 64), KEY_ATOMS = NOPE_ATOMS + ceil_div(ROPE, 64);
constexpr int VALUE_ATOMS = VALUE > 128 ? 4 : ceil_div(VALUE, 64), SCORE_STEPS = (NOPE + ROPE) / 16;
constexpr int POSTS = STAGES + 4;  // every item has a tile, so no warp is further behind the key loader
constexpr int LOADER_REGISTERS = 24, GROUP_REGISTERS = 240;
// Queries, output, scores and weights, beside the 26 registers that ptxas keeps from wgmma.
constexpr bool HOLDS_QUERIES = 4 * SCORE_STEPS + 32 * VALUE_ATOMS + 3 * KEYS / 4 + 26 <= GROUP_REGISTERS;
constexpr int FIRST_TURN_BARRIER = 1;
static_assert(THREADS == 384 && ITEM_ROWS == 128 * CLUSTER && sizeof(T) == 2 && OUT_ALIGN == 16);

// A box must stop at its sequence's end, but TMA only knows the ends of whole axes. So each map sees its
// array as [back][head][start][row][column]: `row` and `start` both step one token, and there are FAR
// rows. A box from row FAR - n holds n tokens and then zeros, `start` moves it to the tokens wanted, and
// entry FAR of `back` takes the FAR rows off again, as its stride times FAR wraps round 64 bits.
// (Moving the map's address back instead would fault: TMA touches that address when it fills in zeros.)
constexpr int FAR = 1 << 30;
struct Maps {
  TensorMap q, q_rope, k, k_rope, v;
};

// A ring of buffers, each a column of ROWS rows for every 64 columns.
template <int SIZE, int ATOMS, int ROWS> struct alignas(ATOM_BYTES) Buffers {
  u8 data[SIZE][ATOMS][ROWS * 128];
  DEVICE u32 address(int index) const { return shared_address(data[index]); }
};

struct Handshake {
  Barrier landed, freed;
};

struct Shared {
  Buffers<2, KEY_ATOMS, 64> q;  // one for each warpgroup
  Buffers<STAGES, KEY_ATOMS, KEYS> k;
  Buffers<STAGES, VALUE_ATOMS, KEYS> v;
  u8 out[8][16 * 128];
  Item items[POSTS];
  int numbers[POSTS];
  Barrier drawn[POSTS], posted[POSTS], fetched[POSTS];
  Handshake q_ready[2], k_ready[STAGES], v_ready[STAGES];
};
static_assert(sizeof(Shared) == SHARED_BYTES);

DEVICE int rank() { return blockIdx.x % CLUSTER; }
DEVICE int first_row_of(int group) { return 64 * (CLUSTER * group + rank()); }
DEVICE int tiles_of(const Item& item) { return max(1, int(ceil_div<u32>(item.seen_by(item.rows - 1), KEYS))); }
DEVICE int tiles_of(const Item& item, int group) {
  const int first_row = first_row_of(group);
  return first_row < item.rows ? ceil_div<u32>(item.seen_by(min(first_row + 64, item.rows) - 1), KEYS) : 0;
}

template <class Work> DEVICE void for_each_item(Shared& shared, Work work) {
  for (Ring<POSTS> post;; post.advance()) {
    shared.posted[post.index].wait(post.parity);
    if (uniform(shared.items[post.index].rows) == 0) return;
    work(shared.items[post.index]);
  }
}

// ---- Loaders

// A warp fills a buffer with tokens from `first`, of which `count` exist, once it is free. The
// columns after FRONT atoms come from `back`. Each of SHARERS blocks fetches its share of the rows for all.
template <int SHARERS, int FRONT, int SIZE, int ATOMS, int ROWS>
DEVICE void fill(Buffers<SIZE, ATOMS, ROWS>& buffers, Handshake (&ready)[SIZE], Ring<SIZE>& ring,
                 const TensorMap& front, const TensorMap& back, int head, int back_head, int first, int count) {
  constexpr int BOX_ROWS = ROWS / SHARERS;
  const int row = SHARERS > 1 ? rank() * BOX_ROWS : 0, present = max(min(count - row, BOX_ROWS), 0);
  Handshake& handshake = ready[ring.index];
  handshake.freed.wait(ring.parity ^ 1);
  if (elected()) {
    handshake.landed.arrive_expecting(ATOMS * ROWS * 128);
#pragma unroll
    for (int atom = 0; atom < ATOMS; ++atom) {
      const bool behind = atom >= FRONT;
      const int box[5] = {64 * (behind ? atom - FRONT : atom), FAR - present, present ? first + row + present : 0,
                          behind ? back_head : head, FAR};
      copy_box<SHARERS>(buffers.address(ring.index) + (atom * ROWS + row) * 128, behind ? back : front, box,
                        handshake.landed, eviction_policy(false));
    }
  }
  ring.advance();
}

// An item is drawn only once the last one's keys are all on their way, so that the clusters that will
// finish first get the next ones.
DEVICE void post_items(Shared& shared, const AttentionArgs& args) {
  int cursor = 0;
  for (Ring<POSTS> post;; post.advance()) {
    int& number = shared.numbers[post.index];
    if (lane_id() == 0) shared.drawn[post.index].arrive_expecting(sizeof(number));
    if (rank() == 0) {
      const int drawn = uniform(lane_id() == 0 ? args.draw() : 0);
      if (lane_id() < CLUSTER) send_word(lane_id(), &number, drawn, shared.drawn[post.index]);
    }
    shared.drawn[post.index].wait(post.parity);
    const Item item = args.find(number, cursor);
    if (lane_id() == 0) {
      shared.items[post.index] = item;
      shared.posted[post.index].arrive();
    }
    if (item.rows == 0) return;
    shared.fetched[post.index].wait(post.parity);
  }
}

// Keys or values. `fetched` is called once an item's tiles are all on their way.
template <int FRONT, class Tiles, class Callback>
DEVICE void load_tiles(Shared& shared, Tiles& tiles, Handshake (&ready)[STAGES], const TensorMap& front,
                       const TensorMap& back, Callback fetched) {
  Ring<STAGES> stage;
  for_each_item(shared, [&](const Item& item) {
#pragma unroll 1
    for (int key = 0, end = uniform(tiles_of(item)) * KEYS; key < end; key += KEYS)
      fill<CLUSTER, FRONT>(tiles, ready, stage, front, back, item.head, 0, item.first_key + key, item.keys - key);
    fetched(item);
  });
  // The block must outlive its partner's last arrivals at these barriers.
  for (int i = 0; i < STAGES; ++i, stage.advance()) ready[stage.index].freed.wait(stage.parity ^ 1);
}

DEVICE void load_queries(Shared& shared, const Maps& maps) {
  Ring<2> group;
  for_each_item(shared, [&](const Item& item) {
    do {
      const int row = first_row_of(group.index);
      fill<1, NOPE_ATOMS>(shared.q, shared.q_ready, group, maps.q, maps.q_rope, item.head, item.head,
                          item.first_query + row, item.rows - row);
    } while (group.index);
  });
}

// ---- Warpgroups

// Where step `step` of the first product starts, in a buffer of ROWS rows.
template <int ROWS> DEVICE constexpr u32 step_offset(int step) {
  const int column = 16 * step < NOPE ? 16 * step : 16 * step - NOPE + 64 * NOPE_ATOMS;
  return column / 64 * ROWS * 128 + column % 64 * 2;
}

struct Group {
  Shared& shared;
  const AttentionArgs& args;
  const int group, warp_row;  // the warp's first row within the group
  Ring<STAGES> k_stage, v_stage;
  u32 q_parity = 0;

  u32 q[SCORE_STEPS][4], weights[KEYS / 16][4];
  float scores[KEYS / 2], out[32 * VALUE_ATOMS], rescale[2];
  Softmax softmax;

  DEVICE void take_queries() {
    shared.q_ready[group].landed.wait(q_parity);
    q_parity ^= 1;
    if (!HOLDS_QUERIES) return;
    const u32 address = shared.q.address(group) + swizzled(recomputed(warp_row + lane_id() % 16), lane_id() / 16);
#pragma unroll
    for (int step = 0; step < SCORE_STEPS; ++step)
      load_matrices(q[step], (address ^ step_offset<64>(step) % 128) + step_offset<64>(step) / 128 * 128);
    __syncwarp();
    shared.q_ready[group].freed.arrive(lane_id() == 0);
  }

  DEVICE void start_scores() {
    const Operand queries(shared.q.address(group), ATOM_BYTES), keys(shared.k.address(k_stage.index), ATOM_BYTES);
    fence_registers();
#pragma unroll
    for (int step = 0; step < SCORE_STEPS; ++step) {
      if (HOLDS_QUERIES) product<T, AS_KEYS>(scores, q[step], keys.at(step_offset<KEYS>(step)), step == 0);
      else product<T, AS_KEYS>(scores, queries.at(step_offset<64>(step)), keys.at(step_offset<KEYS>(step)), step == 0);
    }
    commit_products();
  }

  DEVICE void start_values() {
    const Operand values(shared.v.address(v_stage.index), ATOM_BYTES, KEYS * 128);
    begin_products(out);
#pragma unroll
    for (int step = 0; step < KEYS / 16; ++step) product<T, AS_VALUES>(out, weights[step], values.at(16 * 128 * step));
    commit_products();
  }

  static DEVICE void await(Handshake (&ready)[STAGES], Ring<STAGES> stage) {
    ready[stage.index].landed.wait(stage.parity);
  }
  static DEVICE void release(Handshake (&ready)[STAGES], Ring<STAGES>& stage) {
    ready[stage.index].freed.arrive_everywhere<CLUSTER>();
    stage.advance();
  }

  DEVICE void weigh(const Item& item, int tile, bool masked) {
    pin(scores);
    release(shared.k_ready, k_stage);
    if (!POSITIVE_SCALE) {
#pragma unroll
      for (float& value : scores) value *= args.scale;
    }
    if (masked) {
      const int row = first_row_of(group) + warp_row;
#pragma unroll
      for (int half = 0; half < 2; ++half)
        mask_scores_from(scores, half, item.seen_by(row + fragment_row(half)) - tile * KEYS);
    }
    softmax.update(scores, rescale, (POSITIVE_SCALE ? args.scale : 1.f) * LOG2_E);
  }

  DEVICE void finish_values() {
    await_products<0>();
    pin(out);
    release(shared.v_ready, v_stage);
  }

  DEVICE void pack_scores() {
#pragma unroll
    for (int step = 0; step < KEYS / 16; ++step) pack_weights<T>(weights[step], scores, step);
  }

  // Both groups take turns for the first `shared_tiles`. The first `clear_tiles` need no mask.
  DEVICE void attend(const Item& item, int tiles, int shared_tiles, int clear_tiles) {
    await(shared.k_ready, k_stage);
    start_scores();
    await_products<0>();
    weigh(item, 0, clear_tiles == 0);
    pack_scores();

    const auto step = [&](int tile, bool masked) {
      const bool waits = tile < shared_tiles && tile + group > 1;  // group 0 goes first
      const bool yields = tile + group < shared_tiles;
      await(shared.k_ready, k_stage);
      if (waits) sync_threads(FIRST_TURN_BARRIER + group, 256);
      start_scores();
      await(shared.v_ready, v_stage);
      start_values();
      if (yields) arrive_threads(FIRST_TURN_BARRIER + 1 - group, 256);
      await_products<1>();
      weigh(item, tile, masked);
      finish_values();
      pack_scores();
      if (changes_any_row(rescale)) scale_rows(out, rescale);
    };
    int tile = 1;
#pragma unroll 1
    for (; tile < clear_tiles; ++tile) step(tile, false);
#pragma unroll 1
    for (; tile < tiles; ++tile) step(tile, true);

    await(shared.v_ready, v_stage);
    start_values();
    finish_values();
  }

  // Through shared memory, 64 columns at a time, so that the stores fill whole cache lines.
  DEVICE void store(const Item& item) {
    const int lane = recomputed(lane_id()), first_row = first_row_of(group) + warp_row;
    u8* staging = shared.out[4 * group + warp_row / 16];
    softmax.normalise(out, [&](int row, float lse) { args.store_lse(item, first_row + row, lse); });
    char* to = args.out.at(item.first_query + first_row + lane / 8, item.head) + lane % 8 * 16;
    const int rows = item.rows - first_row - lane / 8;
#pragma unroll
    for (int column = 0; column < VALUE; column += 64) {
      __syncwarp();
#pragma unroll
      for (int step = 0; step < 4; ++step) {
        u32 packed[4];
        pack_weights<T>(packed, out, column / 16 + step);
        store_matrices(shared_address(staging) + swizzled(lane % 16, 2 * step + lane / 16), packed);
      }
      __syncwarp();
#pragma unroll
      for (int row = 0; row < 16; row += 4) {
        const uint4 piece = *reinterpret_cast<const uint4*>(staging + swizzled(row + lane / 8, lane % 8));
        if (row < rows && column + lane % 8 * 8 < VALUE)
          *reinterpret_cast<uint4*>(to + row * args.out.outer_stride + 2 * column) = piece;
      }
    }
  }

  DEVICE void run() {
    for_each_item(shared, [&](const Item& item) {
      const int tiles = uniform(tiles_of(item, group)), shared_tiles = uniform(min(tiles, tiles_of(item, 1 - group)));
      const int clear_tiles = uniform(u32(item.seen_by(first_row_of(group))) / KEYS);
      softmax = {};
#pragma unroll
      for (float& value : out) value = 0.f;
      take_queries();
      if (tiles) attend(item, tiles, shared_tiles, clear_tiles);
      if (!HOLDS_QUERIES) shared.q_ready[group].freed.arrive(lane_id() == 0);
      for (int left = uniform(tiles_of(item)) - tiles; left > 0; --left) {  // those that only other groups see
        await(shared.k_ready, k_stage), release(shared.k_ready, k_stage);
        await(shared.v_ready, v_stage), release(shared.v_ready, v_stage);
      }
      store(item);
    });
  }
};

extern "C" __global__ void __launch_bounds__(THREADS, 1) __cluster_dims__(CLUSTER)
attention_sm90(const __grid_constant__ AttentionArgs args, const __grid_constant__ Maps maps) {
  extern __shared__ __align__(ATOM_BYTES) u8 memory[];
  Shared& shared = *reinterpret_cast<Shared*>(memory);
  const int warp = warp_id();

  if (threadIdx.x == 0) {
    maps.q.prefetch(), maps.k.prefetch(), maps.v.prefetch();
    for (int post = 0; post < POSTS; ++post)
      shared.drawn[post].init(1), shared.posted[post].init(1), shared.fetched[post].init(1);
    for (Handshake& each : shared.q_ready) each.landed.init(1), each.freed.init(4);
    for (Handshake& each : shared.k_ready) each.landed.init(1), each.freed.init(8 * CLUSTER);
    for (Handshake& each : shared.v_ready) each.landed.init(1), each.freed.init(8 * CLUSTER);
  }
  publish_barriers<CLUSTER>();
  await_earlier_kernels();

  if (warp < 4) {
    set_registers<LOADER_REGISTERS>();
    const auto ask_for_more = [&](const Item& item) { shared.fetched[&item - shared.items].arrive(lane_id() == 0); };
    if (warp == 3) post_items(shared, args);
    else if (warp == 0) load_tiles<NOPE_ATOMS>(shared, shared.k, shared.k_ready, maps.k, maps.k_rope, ask_for_more);
    else if (warp == 1) load_tiles<VALUE_ATOMS>(shared, shared.v, shared.v_ready, maps.v, maps.v, [](const Item&) {});
    else load_queries(shared, maps);
  } else {
    set_registers<GROUP_REGISTERS>();
    Group{shared, args, warp / 4 - 1, warp % 4 * 16}.run();
  }
}
