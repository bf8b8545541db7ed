// Packed multi-head attention on Hopper: warp-specialised, with one persistent block per SM.
//
// A cluster of two blocks takes work items of 256 queries from attention_plan.cuh, and shares every tile of keys and
// values by TMA multicast: without that, the blocks would need all of L2's bandwidth. In a block:
//   4 producer warps       one claims and publishes the items; the others load K, V and Q by TMA
//   2 consumer warpgroups  of 64 queries each. The two blocks' warpgroups interleave over the item's queries, so
//                          that under a causal mask both blocks skip about as many tiles.
// A warpgroup issues Q K^T of one tile together with P V of the previous one. The two warpgroups take turns at that
// (ping-pong), so that the wgmmas of one keep the tensor cores busy during the softmax of the other. Where the
// registers allow, Q stays in them, and its buffer is released at once for the next item.
//
// Shared memory: 128 queries, STAGES tiles of KEYS keys and values, each padded to 64 columns, 2 KB per warp for the
// output and 1 KB of bookkeeping: 225 KB with keys of 192 and values of 128.
// Limits: T has 16 bits; widths up to 256; an output aligned to 16 bytes.
// Parameters: those of attention_plan.cuh; KEYS (per tile); STAGES; CLUSTER; POSITIVE_SCALE (whether the softmax scale
// is positive, and can be applied after the maximum); THREADS; SHARED_BYTES.
#include "attention/attention_plan.cuh"
#include "ptx/sm90.cuh"
#include "common/softmax.cuh"

constexpr int NOPE_ATOMS = ceil_div(NOPE, 64), KEY_ATOMS = NOPE_ATOMS + ceil_div(ROPE, 64);
constexpr int VALUE_ATOMS = VALUE > 128 ? 4 : ceil_div(VALUE, 64), QK_STEPS = (NOPE + ROPE) / 16;
constexpr int ITEM_SLOTS = STAGES + 4;  // every item has a tile, so no warp lags the K producer by more items
constexpr int PRODUCER_REGISTERS = 24, CONSUMER_REGISTERS = 240;
// Whether Q, O, S and P all fit, beside the 26 registers that ptxas does not let wgmma use.
constexpr bool Q_IN_REGISTERS = 4 * QK_STEPS + 32 * VALUE_ATOMS + 3 * KEYS / 4 + 26 <= CONSUMER_REGISTERS;
constexpr int PINGPONG_BARRIER = 1;
static_assert(THREADS == 384 && ITEM_ROWS == 128 * CLUSTER && sizeof(T) == 2 && OUT_ALIGN == 16);

// A TMA box must stop at its sequence's end, but TMA only knows the ends of whole axes. So each tensor map views its
// array as [back][head][start][row][column], where `row` and `start` both step one token and `row` has FAR entries. A
// box that begins at row FAR - n then holds n tokens followed by zeros. The `start` coordinate moves it to the tokens
// wanted, and coordinate FAR of `back` subtracts the FAR rows again, because its stride times FAR wraps around 64 bits.
// (Moving the map's base address back instead would fault: TMA touches it when it fills in zeros.)
constexpr int FAR = 1 << 30;
struct Maps {
  TensorMap q, q_rope, k, k_rope, v;
};

// A ring of SIZE buffers. Each holds ATOMS slabs of ROWS rows by 64 columns.
template <int SIZE, int ATOMS, int ROWS> struct alignas(ATOM_BYTES) Buffers {
  u8 data[SIZE][ATOMS][ROWS * 128];
  DEVICE u32 address(int index) const { return shared_address(data[index]); }
};

struct StageBarriers {
  Mbarrier full, empty;
};

struct Shared {
  Buffers<2, KEY_ATOMS, 64> q;  // one for each warpgroup
  Buffers<STAGES, KEY_ATOMS, KEYS> k;
  Buffers<STAGES, VALUE_ATOMS, KEYS> v;
  u8 out[8][16 * 128];
  Item items[ITEM_SLOTS];
  int numbers[ITEM_SLOTS];
  Mbarrier number_ready[ITEM_SLOTS], item_ready[ITEM_SLOTS], keys_issued[ITEM_SLOTS];
  StageBarriers q_barriers[2], k_barriers[STAGES], v_barriers[STAGES];
};
static_assert(sizeof(Shared) == SHARED_BYTES);

DEVICE int rank() { return blockIdx.x % CLUSTER; }
DEVICE int first_row_of(int group) { return 64 * (CLUSTER * group + rank()); }
DEVICE int tiles_of(const Item& item) { return max(1, int(ceil_div<u32>(item.visible_keys(item.rows - 1), KEYS))); }
DEVICE int tiles_of(const Item& item, int group) {
  const int first_row = first_row_of(group);
  return first_row < item.rows ? ceil_div<u32>(item.visible_keys(min(first_row + 64, item.rows) - 1), KEYS) : 0;
}

template <class Work> DEVICE void for_each_item(Shared& shared, Work work) {
  for (PipelineState<ITEM_SLOTS> slot;; slot.advance()) {
    shared.item_ready[slot.index].wait(slot.parity);
    if (warp_uniform(shared.items[slot.index].rows) == 0) return;
    work(shared.items[slot.index]);
  }
}

// ---- Producers

// One warp waits until the next buffer is empty, then loads into it the tokens from `first`, of which `count` exist.
// The first FRONT slabs come from the map `front`, the rest from `back`. Each of MULTICAST blocks loads its share of
// the rows for all of them.
template <int MULTICAST, int FRONT, int SIZE, int ATOMS, int ROWS>
DEVICE void load_stage(Buffers<SIZE, ATOMS, ROWS>& buffers, StageBarriers (&stage_barriers)[SIZE],
                       PipelineState<SIZE>& ring, const TensorMap& front, const TensorMap& back, int head,
                       int back_head, int first, int count) {
  constexpr int BOX_ROWS = ROWS / MULTICAST;
  const int row = MULTICAST > 1 ? rank() * BOX_ROWS : 0, present = max(min(count - row, BOX_ROWS), 0);
  StageBarriers& barriers = stage_barriers[ring.index];
  barriers.empty.wait(ring.parity ^ 1);
  if (elect_one()) {
    barriers.full.arrive_expect_tx(ATOMS * ROWS * 128);
#pragma unroll
    for (int atom = 0; atom < ATOMS; ++atom) {
      const bool behind = atom >= FRONT;
      const int box[5] = {64 * (behind ? atom - FRONT : atom), FAR - present, present ? first + row + present : 0,
                          behind ? back_head : head, FAR};
      tma_load<MULTICAST>(buffers.address(ring.index) + (atom * ROWS + row) * 128, behind ? back : front, box,
                          barriers.full, l2_cache_policy(false));
    }
  }
  ring.advance();
}

// The next item is claimed only once all key loads of the current one have been issued, so that it goes to the cluster
// that will finish first. Block 0 claims the number, and sends it to every block of the cluster.
DEVICE void schedule_items(Shared& shared, const AttentionArgs& args) {
  int cursor = 0;
  for (PipelineState<ITEM_SLOTS> slot;; slot.advance()) {
    int& number = shared.numbers[slot.index];
    if (lane_id() == 0) shared.number_ready[slot.index].arrive_expect_tx(sizeof(number));
    if (rank() == 0) {
      const int claimed = warp_uniform(lane_id() == 0 ? args.claim_item() : 0);
      if (lane_id() < CLUSTER) st_async(lane_id(), &number, claimed, shared.number_ready[slot.index]);
    }
    shared.number_ready[slot.index].wait(slot.parity);
    const Item item = args.find(number, cursor);
    if (lane_id() == 0) {
      shared.items[slot.index] = item;
      shared.item_ready[slot.index].arrive();
    }
    if (item.rows == 0) return;
    shared.keys_issued[slot.index].wait(slot.parity);
  }
}

// The producer loop for K or V. `on_issued` is called once the loads of all an item's tiles have been issued.
template <int FRONT, class Tiles, class Callback>
DEVICE void load_tiles(Shared& shared, Tiles& tiles, StageBarriers (&stage_barriers)[STAGES], const TensorMap& front,
                       const TensorMap& back, Callback on_issued) {
  PipelineState<STAGES> stage;
  for_each_item(shared, [&](const Item& item) {
#pragma unroll 1
    for (int key = 0, end = warp_uniform(tiles_of(item)) * KEYS; key < end; key += KEYS)
      load_stage<CLUSTER, FRONT>(tiles, stage_barriers, stage, front, back, item.head, 0, item.first_key + key,
                                 item.keys - key);
    on_issued(item);
  });
  // The block must outlive its partner's last arrivals at these barriers.
  for (int i = 0; i < STAGES; ++i, stage.advance()) stage_barriers[stage.index].empty.wait(stage.parity ^ 1);
}

DEVICE void load_queries(Shared& shared, const Maps& maps) {
  PipelineState<2> group;
  for_each_item(shared, [&](const Item& item) {
    do {
      const int row = first_row_of(group.index);
      load_stage<1, NOPE_ATOMS>(shared.q, shared.q_barriers, group, maps.q, maps.q_rope, item.head, item.head,
                                item.first_query + row, item.rows - row);
    } while (group.index);
  });
}

// ---- Consumers

// The byte offset of k-step `step` of Q K^T, in a buffer of ROWS rows.
template <int ROWS> DEVICE constexpr u32 step_offset(int step) {
  const int column = 16 * step < NOPE ? 16 * step : 16 * step - NOPE + 64 * NOPE_ATOMS;
  return column / 64 * ROWS * 128 + column % 64 * 2;
}

struct Consumer {
  Shared& shared;
  const AttentionArgs& args;
  const int group, warp_row;  // the warp's first row within the group
  PipelineState<STAGES> k_stage, v_stage;
  u32 q_parity = 0;

  u32 q[QK_STEPS][4], weights[KEYS / 16][4];
  float scores[KEYS / 2], out[32 * VALUE_ATOMS], rescale[2];
  Softmax softmax;

  DEVICE void acquire_queries() {
    shared.q_barriers[group].full.wait(q_parity);
    q_parity ^= 1;
    if (!Q_IN_REGISTERS) return;
    const u32 address = shared.q.address(group) + swizzled(no_hoist(warp_row + lane_id() % 16), lane_id() / 16);
#pragma unroll
    for (int step = 0; step < QK_STEPS; ++step)
      ldmatrix_x4(q[step], (address ^ step_offset<64>(step) % 128) + step_offset<64>(step) / 128 * 128);
    __syncwarp();
    shared.q_barriers[group].empty.arrive(lane_id() == 0);
  }

  DEVICE void issue_qk() {
    const SmemDesc queries(shared.q.address(group), ATOM_BYTES), keys(shared.k.address(k_stage.index), ATOM_BYTES);
    wgmma_fence();
#pragma unroll
    for (int step = 0; step < QK_STEPS; ++step) {
      if (Q_IN_REGISTERS) wgmma<T, K_MAJOR>(scores, q[step], keys.at(step_offset<KEYS>(step)), step == 0);
      else wgmma<T, K_MAJOR>(scores, queries.at(step_offset<64>(step)), keys.at(step_offset<KEYS>(step)), step == 0);
    }
    wgmma_commit();
  }

  DEVICE void issue_pv() {
    const SmemDesc values(shared.v.address(v_stage.index), ATOM_BYTES, KEYS * 128);
    wgmma_begin(out);
#pragma unroll
    for (int step = 0; step < KEYS / 16; ++step) wgmma<T, MN_MAJOR>(out, weights[step], values.at(16 * 128 * step));
    wgmma_commit();
  }

  static DEVICE void wait_full(StageBarriers (&stage_barriers)[STAGES], PipelineState<STAGES> stage) {
    stage_barriers[stage.index].full.wait(stage.parity);
  }
  static DEVICE void release(StageBarriers (&stage_barriers)[STAGES], PipelineState<STAGES>& stage) {
    stage_barriers[stage.index].empty.arrive_cluster<CLUSTER>();
    stage.advance();
  }

  DEVICE void softmax_step(const Item& item, int tile, bool masked) {
    fence_operands(scores);
    release(shared.k_barriers, k_stage);
    if (!POSITIVE_SCALE) {
#pragma unroll
      for (float& value : scores) value *= args.scale;
    }
    if (masked) {
      const int row = first_row_of(group) + warp_row;
#pragma unroll
      for (int half = 0; half < 2; ++half)
        mask_scores_from(scores, half, item.visible_keys(row + fragment_row(half)) - tile * KEYS);
    }
    softmax.update(scores, rescale, (POSITIVE_SCALE ? args.scale : 1.f) * LOG2_E);
  }

  DEVICE void wait_pv() {
    wgmma_wait<0>();
    fence_operands(out);
    release(shared.v_barriers, v_stage);
  }

  DEVICE void pack_scores() {
#pragma unroll
    for (int step = 0; step < KEYS / 16; ++step) pack_fragment<T>(weights[step], scores, step);
  }

  // The main loop. The warpgroups ping-pong over the first `pingpong_tiles`, which both of them see.
  DEVICE void attend(const Item& item, int tiles, int pingpong_tiles, int unmasked_tiles) {
    wait_full(shared.k_barriers, k_stage);
    issue_qk();
    wgmma_wait<0>();
    softmax_step(item, 0, unmasked_tiles == 0);
    pack_scores();

    const auto step = [&](int tile, bool masked) {
      const bool waits = tile < pingpong_tiles && tile + group > 1;  // group 0 goes first
      const bool yields = tile + group < pingpong_tiles;
      wait_full(shared.k_barriers, k_stage);
      if (waits) named_barrier_sync(PINGPONG_BARRIER + group, 256);
      issue_qk();
      wait_full(shared.v_barriers, v_stage);
      issue_pv();
      if (yields) named_barrier_arrive(PINGPONG_BARRIER + 1 - group, 256);
      wgmma_wait<1>();
      softmax_step(item, tile, masked);
      wait_pv();
      pack_scores();
      if (changes_any_row(rescale)) scale_rows(out, rescale);
    };
    int tile = 1;
#pragma unroll 1
    for (; tile < unmasked_tiles; ++tile) step(tile, false);
#pragma unroll 1
    for (; tile < tiles; ++tile) step(tile, true);

    wait_full(shared.v_barriers, v_stage);
    issue_pv();
    wait_pv();
  }

  // The epilogue goes through shared memory, 64 columns at a time, so that the stores fill whole cache lines.
  DEVICE void store(const Item& item) {
    const int lane = no_hoist(lane_id()), first_row = first_row_of(group) + warp_row;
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
        pack_fragment<T>(packed, out, column / 16 + step);
        stmatrix_x4(shared_address(staging) + swizzled(lane % 16, 2 * step + lane / 16), packed);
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
      const int tiles = warp_uniform(tiles_of(item, group)),
                pingpong_tiles = warp_uniform(min(tiles, tiles_of(item, 1 - group)));
      const int unmasked_tiles = warp_uniform(u32(item.visible_keys(first_row_of(group))) / KEYS);
      softmax = {};
#pragma unroll
      for (float& value : out) value = 0.f;
      acquire_queries();
      if (tiles) attend(item, tiles, pingpong_tiles, unmasked_tiles);
      if (!Q_IN_REGISTERS) shared.q_barriers[group].empty.arrive(lane_id() == 0);
      for (int left = warp_uniform(tiles_of(item)) - tiles; left > 0; --left) {  // tiles that only other warpgroups see
        wait_full(shared.k_barriers, k_stage), release(shared.k_barriers, k_stage);
        wait_full(shared.v_barriers, v_stage), release(shared.v_barriers, v_stage);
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
    for (int slot = 0; slot < ITEM_SLOTS; ++slot)
      shared.number_ready[slot].init(1), shared.item_ready[slot].init(1), shared.keys_issued[slot].init(1);
    for (StageBarriers& each : shared.q_barriers) each.full.init(1), each.empty.init(4);
    for (StageBarriers& each : shared.k_barriers) each.full.init(1), each.empty.init(8 * CLUSTER);
    for (StageBarriers& each : shared.v_barriers) each.full.init(1), each.empty.init(8 * CLUSTER);
  }
  sync_barrier_init<CLUSTER>();
  pdl_wait();

  if (warp < 4) {
    set_registers<PRODUCER_REGISTERS>();
    const auto request_item = [&](const Item& item) {
      shared.keys_issued[&item - shared.items].arrive(lane_id() == 0);
    };
    if (warp == 3) schedule_items(shared, args);
    else if (warp == 0) load_tiles<NOPE_ATOMS>(shared, shared.k, shared.k_barriers, maps.k, maps.k_rope, request_item);
    else if (warp == 1)
      load_tiles<VALUE_ATOMS>(shared, shared.v, shared.v_barriers, maps.v, maps.v, [](const Item&) {});
    else load_queries(shared, maps);
  } else {
    set_registers<CONSUMER_REGISTERS>();
    Consumer{shared, args, warp / 4 - 1, warp % 4 * 16}.run();
  }
}
