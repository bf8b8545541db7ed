// The indexer's scores on Hopper, with one persistent block per SM.
//
// A tile of 64 keys is wgmma's A operand, and its B operand is 128 heads of a few adjacent queries. They are so ordered
// that a lane gets 32 heads of one query, whose weights stay in its registers.
//   3 x consumer  each has its own queries, and all take every tile. If the queries fit one warpgroup, as in decoding,
//                 all have the same ones and take turns at the tiles. One's GEMM runs under the others' sums.
//   producer      one warp loads tiles by TMA, if pages hold whole tiles. Otherwise three take turns to copy them by
//                 cp.async, which serves any page size and row pitch, and the fourth hands them on.
//
// A "group" is the queries of one sequence that a block takes at once. Every block lays all groups' tiles end to end,
// from the lengths on the device, and takes an equal, contiguous share.
//
// fp8 keys go to wgmma as they are if the queries are fp8 too, or are rounded to it with FP8_QUERIES. Otherwise 8-bit
// keys are converted to float16 in registers, and the queries are scaled into its range, which is exact.
//
// Shared memory: STAGES tiles, each consumer's queries, and a word for each token.
// Limits: keys 128 wide, of 8 bits or of T; up to 128 heads; up to MOST_TOKENS tokens.
// Parameters: those of pool.cuh, with the keys as its latent; T (the queries' type); HEADS; FP8_QUERIES; STAGES;
// MOST_TOKENS; THREADS; SHARED_BYTES.
#include "ptx/sm90.cuh"
#include "sparse/index_args.cuh"

constexpr int KEYS = 64, CONSUMERS = 3, PRODUCER_WARPS = 3;
constexpr int QUERY_LANES = HEADS <= 32 ? 1 : HEADS <= 64 ? 2 : 4;  // of four adjacent lanes, those that share a query
constexpr int OWN_QUERIES = 4 / QUERY_LANES, GROUP_QUERIES = CONSUMERS * OWN_QUERIES;
constexpr int OVERHEAD = 4;  // the cost of loading a group's queries, in tiles
constexpr bool IN_FP8 = FP8_QUERIES || sizeof(T) == 1, CONVERTS = sizeof(LATENT_T) == 1 && !IN_FP8;
constexpr int CONSUMER_REGISTERS = 152, PRODUCER_REGISTERS = 512 - CONSUMERS * CONSUMER_REGISTERS;
constexpr int CONSUMERS_BARRIER = 1;
// A stage then always has the same producer warp, and the same consumer while they take turns.
static_assert(STAGES % CONSUMERS == 0 && STAGES % PRODUCER_WARPS == 0);
static_assert(LATENT == 128 && HEADS <= 128 && THREADS == 512 && POOL_ALIGN >= 4);

struct KeyPages {
  TensorMap keys;   // [page][row][16-bit column], in boxes of KEYS rows of 128 bytes
  int whole_tiles;  // whether pages hold whole tiles, with their scales side by side; if not, there is no map
};

// Operands lie in slabs that hold 128 bytes of every row.
struct Shared {
  alignas(ATOM_BYTES) u8 keys[STAGES][sizeof(LATENT_T)][KEYS * 128];
  u8 queries[CONSUMERS][IN_FP8 ? 1 : 2][128 * 128];
  float key_scales[STAGES][KEYS], weights[CONSUMERS][128];
  u32 ends[MOST_TOKENS];  // the running cost of the groups that start at these tokens
  Mbarrier copied[STAGES], full[STAGES], empty[STAGES];
};
static_assert(sizeof(Shared) <= SHARED_BYTES);

// ---- The plan

DEVICE Queries group_at(const IndexArgs& args, int row) {
  Queries group(args, args.first + row, args.end);
  group.count = min(group.count, GROUP_QUERIES);
  return group;
}

// The whole block calls this. Fills `ends`, and returns the last of them.
DEVICE u32 plan(Shared& shared, const IndexArgs& args) {
  u32 total = 0;
  for (int first = 0; first < args.end - args.first; first += THREADS) {
    const int row = first + threadIdx.x;
    u32 cost = 0, sum;
    if (row < args.end - args.first) {
      const Queries group = group_at(args, row);
      const u32 tiles = ceil_div<u32>(group.key_limit(args, group.count - 1), KEYS);
      if (tiles && min(group.index, row) % GROUP_QUERIES == 0) cost = tiles + OVERHEAD;
      if (blockIdx.x == 0) args.lens[row] = group.key_limit(args, 0), args.sequences[row] = group.sequence;
    }
    shared.ends[row] = total + block_prefix_sum(cost, sum);
    total += sum;
  }
  __syncthreads();
  return warp_uniform(total);
}

// Calls visit(group, begin, end, position) for each run of tiles in the block's share. `position` is that of the run's
// first tile in the ring, counted over two laps so that it also gives the barriers' parity.
template <class Visit> DEVICE void for_each_run(const Shared& shared, const IndexArgs& args, u32 total, Visit visit) {
  const u32 share = ceil_div(total, gridDim.x), share_end = min((blockIdx.x + 1) * share, total);
  u32 position = 0;
  for (u32 at = blockIdx.x * share; at < share_end;) {
    int row = 0;
    for (int last = args.end - args.first - 1; row < last;) {
      const int middle = (row + last) / 2;
      if (shared.ends[middle] > at) last = middle;
      else row = middle + 1;
    }
    const int start = (row ? shared.ends[row - 1] : 0) + OVERHEAD, begin = warp_uniform(max(int(at) - start, 0));
    at = warp_uniform(min(shared.ends[row], share_end));
    const int end = warp_uniform(at - start);
    if (begin >= end) continue;
    visit(group_at(args, warp_uniform(row)), begin, end, position);
    position = (position + end - begin) % (2 * STAGES);
  }
}

// Calls visit(tile, stage, parity) for every `step`-th tile of a run: those whose position is `turn` modulo `step`.
template <class Visit> DEVICE void for_each_tile(int begin, int end, u32 position, u32 step, u32 turn, Visit visit) {
  const u32 skipped = step == 1 ? 0 : (turn + 2 * STAGES - position) % step;
  u32 stage = (position + skipped) % STAGES, parity = (position + skipped) / STAGES % 2;
#pragma unroll 1
  for (int tile = begin + skipped; tile < end; tile += step) {
    visit(tile, stage, parity);
    if ((stage += step) >= STAGES) stage -= STAGES, parity ^= 1;
  }
}

// ---- Producer

// The lanes look up the pages of 32 tiles at once. A page that does not exist arrives as zeros.
DEVICE void load_tiles(Shared& shared, const IndexArgs& args, const Pool& pool, const TensorMap& map, u32 total) {
  for_each_run(shared, args, total, [&](const Queries& group, int begin, int end, u32 position) {
    // Keys that are read only once should not push the scores out of L2.
    const u64 policy = l2_cache_policy(warp_any(group.index == 0 && group.count < GROUP_QUERIES));
    const auto fetch = [&](int first) {
      const u32 tile = first + lane_id();
      return args.table.fetch(group.sequence, tile * KEYS / pool.page_size, tile < end);
    };
    TableEntry next = fetch(begin);
    RowLocation own;
    for_each_tile(begin, end, position, 1, 0, [&](int tile, u32 stage, u32 parity) {
      const int lane = u32(tile - begin) % 32;
      if (lane == 0) own = pool.find(next, (tile + lane_id()) * KEYS), next = fetch(tile + 32);
      const int page = __shfl_sync(FULL_MASK, own.page, lane), row = __shfl_sync(FULL_MASK, own.row, lane);
      Mbarrier& full = shared.full[stage];
      shared.empty[stage].wait(parity ^ 1);
      if (elect_one()) {
        full.arrive_expect_tx(sizeof(shared.keys[0]) + (GROUP ? 4 * KEYS : 0));
#pragma unroll
        for (int slab = 0; slab < sizeof(LATENT_T); ++slab)
          tma_load<1>(shared_address(shared.keys[stage][slab]), map, {64 * slab, row, page, 0, 0}, full, policy);
        if (GROUP)
          bulk_load(shared_address(shared.key_scales[stage]), pool.scales.at(max(page, 0), row), 4 * KEYS, full);
      }
      __syncwarp();
    });
  });
}

// Copies 32 keys, from row `first` of a tile. Each lane gives one key's location.
DEVICE void copy_keys(Shared& shared, const Pool& pool, u32 stage, int first, RowLocation location) {
  constexpr int BYTES = POOL_ALIGN == 16 ? 16 : 4, ROW_LANES = 128 / BYTES;
  const char* own = location.exists() ? pool.latent.at(location.page, location.row) : nullptr;
  const u32 byte = lane_id() % ROW_LANES * BYTES;
#pragma unroll 4
  for (u32 row = lane_id() / ROW_LANES, i = 0; i < ROW_LANES; ++i, row += 32 / ROW_LANES) {
    const char* from = reinterpret_cast<const char*>(__shfl_sync(FULL_MASK, u64(own), row));
#pragma unroll
    for (int slab = 0; slab < sizeof(LATENT_T); ++slab) {
      const u32 to = shared_address(shared.keys[stage][slab]) + first * 128 + swizzled(row, byte / 16) + byte % 16;
      if (BYTES == 4) cp_async_4(to, from + 128 * slab + byte, from);
      else cp_async_16(to, from + 128 * slab + byte, from);
    }
  }
  if (GROUP)
    cp_async_4(shared_address(&shared.key_scales[stage][first + lane_id()]),
               pool.scales.at(max(location.page, 0), location.row), location.exists());
}

DEVICE void copy_tiles(Shared& shared, const IndexArgs& args, const Pool& pool, u32 total, int warp) {
  for_each_run(shared, args, total, [&](const Queries& group, int begin, int end, u32 position) {
    // A load from the table queues behind the copies, so it is made a turn before it is used.
    TableEntry pages[2];
    bool fetched = false;
    const auto fetch = [&](u32 key) {
#pragma unroll
      for (int half = 0; half < 2; ++half, key += 32)
        pages[half] = args.table.fetch(group.sequence, key / pool.page_size, key < group.length);
      fetched = true;
    };
    for_each_tile(begin, end, position, PRODUCER_WARPS, warp, [&](int tile, u32 stage, u32 parity) {
      const u32 key = tile * KEYS + lane_id();
      if (!fetched) fetch(key);
      const RowLocation locations[2] = {pool.find(pages[0], key), pool.find(pages[1], key + 32)};
      fetch(key + PRODUCER_WARPS * KEYS);
      shared.empty[stage].wait(parity ^ 1);
#pragma unroll
      for (int half = 0; half < 2; ++half) copy_keys(shared, pool, stage, 32 * half, locations[half]);
      shared.copied[stage].cp_async_arrive();
    });
  });
  cp_async_wait_all();
}

// wgmma sees what cp.async wrote only after a proxy fence. In a consumer, that would wait for its stores of scores.
DEVICE void fence_copies(Shared& shared, const IndexArgs& args, u32 total) {
  for_each_run(shared, args, total, [&](const Queries&, int begin, int end, u32 position) {
    for_each_tile(begin, end, position, 1, 0, [&](int, u32 stage, u32 parity) {
      shared.copied[stage].wait(parity);
      fence_proxy_async();
      __syncwarp();
      shared.full[stage].arrive(lane_id() == 0);
    });
  });
}

// ---- Consumers

// Writes one head of a query, or zeros if `from` is null, as row `row` of the B operand. Returns the factor by which
// its products must be multiplied.
DEVICE float store_head(u32 to, int row, const char* from) {
  using Run = Vector<T, 16, 16>;
  const auto load = [&](int index) {
    Run run = {};
#pragma unroll
    for (int i = 0; i < Run::WORDS; ++i)
      if (from) run.words[i] = reinterpret_cast<const uint4*>(from)[index * Run::WORDS + i];
    return run;
  };
  constexpr bool AS_GIVEN = IN_FP8 ? sizeof(T) == 1 : !CONVERTS;
  float amax = 0.f;
  if constexpr (!AS_GIVEN) {
    u32 two = 0;
#pragma unroll
    for (int index = 0; index < 8; ++index) {
      const Run run = load(index);
#pragma unroll
      for (int i = 0; i < Run::WORDS; ++i) {
        const uint4 w = run.words[i];
        two = max_abs_x2<T>(two, max_abs_x2<T>(max_abs_x2<T>(w.x, w.y), max_abs_x2<T>(w.z, w.w)));
      }
    }
    T halves[4 / sizeof(T)];
    memcpy(halves, &two, 4);
    amax = fmaxf(fabsf(to_float(halves[0])), fabsf(to_float(halves[1])));
  }
  const int shift = min(127 + 14 - (__float_as_int(amax) >> 23), 100);
  const float step = AS_GIVEN ? 1.f : IN_FP8 ? fmaxf(amax / E4M3_MAX, 0x1p-100f) : power_of_two(-shift);
  const float factor = IN_FP8 ? __fdividef(1.f, step) : power_of_two(shift);

  const auto store = [&](int piece, uint4 words) {
    st_shared(to + piece / 8 * 128 * 128 + swizzled(row, piece % 8), words);
  };
  constexpr int AT_ONCE = AS_GIVEN ? 8 : 2;  // runs of 16 columns; to convert them takes registers
#pragma unroll 1
  for (int first = 0; first < 8; first += AT_ONCE) {
    Run runs[AT_ONCE];
#pragma unroll
    for (int i = 0; i < AT_ONCE; ++i) runs[i] = load(first + i);
    int piece = first * (IN_FP8 ? 1 : 2);
#pragma unroll
    for (int index = 0; index < AT_ONCE; ++index) {
      const Run& run = runs[index];
      if constexpr (AS_GIVEN) {
#pragma unroll
        for (int i = 0; i < Run::WORDS; ++i) store(piece++, run.words[i]);
      } else {
        float v[4][4];
#pragma unroll
        for (int i = 0; i < 16; ++i) v[i / 4][i % 4] = to_float(run.items[i]) * factor;
        if (IN_FP8) store(piece++, {cvt_e4m3x4(v[0]), cvt_e4m3x4(v[1]), cvt_e4m3x4(v[2]), cvt_e4m3x4(v[3])});
        // A lane reads four adjacent bytes of a key, where wgmma expects two columns and the two eight further on.
#pragma unroll
        for (int i = 0; i < 2 && CONVERTS; ++i) {
          const auto pair = [&](int lane) { return pack<float16>(v[lane][2 * i], v[lane][2 * i + 1]); };
          store(piece++, {pair(0), pair(1), pair(2), pair(3)});
        }
      }
    }
  }
  return step;
}

// Starts dots = keys * queries^T. `thread` counts within the warpgroup.
DEVICE void wgmma_dots(float (&dots)[64], u32 keys, u32 queries, u32 thread) {
  const SmemDesc a(keys, ATOM_BYTES), b(queries, ATOM_BYTES);
  const auto offset = [](int byte, int rows) { return byte / 128 * rows * 128 + byte % 128; };
  if constexpr (CONVERTS) {
    const u32 from = keys + swizzled(thread / 32 * 16 + thread % 16, thread % 32 / 16);
#pragma unroll
    for (int first = 0; first < LATENT; first += 32) {
      u32 bytes[4], fragments[2][4];
      ldmatrix_x4(bytes, from ^ first);
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const uint2 four = is_same<LATENT_T, int8> ? int8_as_halves(bytes[i]) : fp8_as_halves(bytes[i]);
        fragments[i / 2][i % 2] = four.x, fragments[i / 2][i % 2 + 2] = four.y;
      }
      fence_operands(fragments[0]), fence_operands(fragments[1]);
      wgmma_fence();
#pragma unroll
      for (int i = 0; i < 2; ++i)
        wgmma<float16, K_MAJOR>(dots, fragments[i], b.at(offset(2 * first + 32 * i, 128)), first + i == 0);
    }
  } else {
    wgmma_fence();
#pragma unroll
    for (int byte = 0; byte < LATENT * sizeof(LATENT_T); byte += 32) {
      if constexpr (IN_FP8) wgmma_e4m3(dots, a.at(byte), b.at(byte), byte == 0);
      else wgmma<T, K_MAJOR>(dots, a.at(offset(byte, KEYS)), b.at(offset(byte, 128)), byte == 0);
    }
  }
}

DEVICE void consume(Shared& shared, const IndexArgs& args, const Pool& pool, u32 total, int consumer) {
  constexpr int SCORES = QUERY_LANES == 1 ? 2 : 1;  // that a lane stores for a tile: of one key, or also the 8th next
  const u32 queries = shared_address(shared.queries[consumer]);

  for_each_run(shared, args, total, [&](const Queries& group, int begin, int end, u32 position) {
    const u32 thread = no_hoist(threadIdx.x) % 128u;
    const int own_key = thread / 32 * 16 + thread % 32 / 4 + (QUERY_LANES > 1 ? thread % 2 * 8 : 0);
    const bool in_turns = warp_any(group.count <= OWN_QUERIES);
    const int first_query = in_turns ? 0 : consumer * OWN_QUERIES;
    {  // Row 8i + 2l + j of the operand is head 2i + j of those that lane l of four holds.
      const int lane = thread % 8 / 2, query = first_query + lane / QUERY_LANES;
      const int head = lane % QUERY_LANES * 32 + thread / 8 * 2 + thread % 2;
      const bool exists = query < group.count && head < HEADS;
      const float weight = exists ? reinterpret_cast<const float*>(args.weights.at(group.first + query))[head] : 0.f;
      named_barrier_sync(CONSUMERS_BARRIER, 128 * CONSUMERS);  // all earlier tiles have arrived, and have been used
      const float factor = store_head(queries, thread, exists ? args.q.at(group.first + query, head) : nullptr);
      shared.weights[consumer][thread] = weight * factor;
      fence_proxy_async();
      named_barrier_sync(CONSUMERS_BARRIER, 128 * CONSUMERS);
    }
    float weights[32];
#pragma unroll
    for (int i = 0; i < 32; ++i) weights[i] = shared.weights[consumer][i / 2 * 8 + thread % 4 * 2 + i % 2];
    const int query = first_query + thread % 4 / QUERY_LANES;
    const bool stores = query < group.count && thread % QUERY_LANES < 2;
    const int limit = stores ? group.key_limit(args, query) : 0;
    float* scores = args.scores + i64(group.first - args.first + query) * args.pitch;

    // A tile's scores are finished and stored under the next tile's GEMM.
    float sums[2] = {}, key_scales[SCORES] = {};
    int first_key = MAX_INT32 - 8;
    const auto store_scores = [&] {
      if (QUERY_LANES > 1)
        sums[0] = (thread % 2 ? sums[1] : sums[0]) + __shfl_xor_sync(FULL_MASK, thread % 2 ? sums[0] : sums[1], 1);
      if (QUERY_LANES > 2) sums[0] += __shfl_xor_sync(FULL_MASK, sums[0], 2);
#pragma unroll
      for (int i = 0; i < SCORES; ++i) {
        // Every product with a key that held NaN is NaN, and so counts as 0. Its scale must not undo that.
        const float score = sums[i] == 0.f ? 0.f : fmaxf(sums[i] * key_scales[i], minus_infinity());
        if (first_key + 8 * i < limit) scores[first_key + 8 * i] = score;
      }
    };

    for_each_tile(begin, end, position, in_turns ? CONSUMERS : 1, consumer, [&](int tile, u32 stage, u32 parity) {
      shared.full[stage].wait(parity);
      float dots[64];
      wgmma_dots(dots, shared_address(shared.keys[stage]), queries, thread);
      wgmma_commit();
      if (warp_any(first_key < limit)) store_scores();  // without a branch, ptxas puts it between the wgmmas
      first_key = tile * KEYS + own_key;
#pragma unroll
      for (int i = 0; i < SCORES; ++i) key_scales[i] = GROUP ? shared.key_scales[stage][own_key + 8 * i] : pool.scale;
      wgmma_wait<0>();
      fence_operands(dots);
      __syncwarp();
      shared.empty[stage].arrive_many(in_turns ? CONSUMERS : 1, lane_id() == 0);

      float parts[4] = {};
#pragma unroll
      for (int i = 0; i < 64; ++i) parts[i % 4] = fmaf(weights[i / 4 * 2 + i % 2], fmaxf(dots[i], 0.f), parts[i % 4]);
      sums[0] = parts[0] + parts[1], sums[1] = parts[2] + parts[3];
    });
    store_scores();

    if (!args.tree_mask.data) return;
    const int first_tile = max(group.cached, 0) / KEYS;  // each lane overwrites scores that it stored itself
    for_each_tile(begin, end, position, in_turns ? CONSUMERS : 1, consumer, [&](int tile, u32, u32) {
      for (int i = 0, key = tile * KEYS + own_key; i < SCORES && tile >= first_tile; ++i, key += 8)
        if (key < limit && group.tree_masked(args, query, key)) scores[key] = not_a_number();
    });
  });
}

// ---- The kernel

// Device memory would idle while the previous kernel ends and the plan is made. So each block prefetches a few keys
// into L2, from positions spread evenly over the batch, for whichever block will read them. If that kernel is still
// writing the lengths or the table, the wrong keys are prefetched, which does no harm.
DEVICE void warm_up(const IndexArgs& args, const Pool& pool) {
  const float step = __fdividef(args.batch, gridDim.x), position = blockIdx.x * step;
  const int sequence = int(position);
  if (sequence >= args.batch) return;
  const int length = clamp(args.seq_lens.at<VOLATILE>(sequence) / TOKENS_PER_KEY, 0, args.longest);
  const int first = int((position - sequence) * length) / KEYS * KEYS;
  const int end = min(first + min(int(step * length), 2 * THREADS), length);
  for (int key = first + threadIdx.x; key < end; key += THREADS) {
    const RowLocation location = args.table.find<VOLATILE>(pool, sequence, key);
    if (location.exists()) prefetch_l2(pool.latent.at(location.page, location.row));
  }
}

extern "C" __global__ void __launch_bounds__(THREADS, 1)
index_scores_sm90(const __grid_constant__ IndexArgs args, const __grid_constant__ Pool pool,
                  const __grid_constant__ KeyPages pages) {
  extern __shared__ __align__(ATOM_BYTES) u8 memory[];
  Shared& shared = *reinterpret_cast<Shared*>(memory);
  if (const u32 stage = threadIdx.x; stage < STAGES)
    shared.copied[stage].init(32), shared.full[stage].init(1), shared.empty[stage].init(4 * CONSUMERS);
  if (threadIdx.x == 0 && pages.whole_tiles) pages.keys.prefetch();
  warm_up(args, pool);
  sync_barrier_init<1>();
  pdl_wait();
  const u32 total = plan(shared, args);

  const int warp = warp_id();
  if (warp < 4 * CONSUMERS) {
    set_registers<CONSUMER_REGISTERS>();
    consume(shared, args, pool, total, warp / 4);
  } else {
    set_registers<PRODUCER_REGISTERS>();
    if (pages.whole_tiles) {
      if (warp % 4 == 0) load_tiles(shared, args, pool, pages.keys, total);
    } else if (warp % 4 < PRODUCER_WARPS) {
      copy_tiles(shared, args, pool, total, warp % 4);
    } else {
      fence_copies(shared, args, total);
    }
  }
}
