// The indexer's scores on any GPU: for a query and a cached key, the sum over heads of weight * relu(q . key).
//
// A block takes QUERIES adjacent tokens and a span of keys. The queries stay in shared memory, and each warp loads 32
// keys at a time from the cache straight into mma fragments. Keys are the A operand (the result's rows), so the sum
// over heads stays within four lanes. A lane holds eight adjacent columns of both operands: that is not mma's column
// order, but the same permutation of both leaves the dot product unchanged. float32 does without tensor cores, one lane
// per key.
//
// Shared memory: the queries and their head weights.
// Limits: the key width is a multiple of 8, up to 256.
// Parameters: those of pool.cuh, with the keys as its latent; T (the queries' type); HEADS; QUERIES; THREADS;
// SHARED_BYTES.
#include "sparse/index_args.cuh"

constexpr int GROUPS = ceil_div(HEADS, 8), CHUNKS = ceil_div(LATENT, 32);  // of 8 heads; of 32 columns
using Widened = conditional_t<sizeof(T) == 1, bfloat16, T>;           // of the queries
using QueryVec = Vector<Widened, 8, 16>;

struct Shared {
  QueryVec q[QUERIES][GROUPS][CHUNKS][32];  // the last axis is [head][vec]
  float weights[QUERIES][8 * GROUPS];
};
static_assert(sizeof(Shared) == SHARED_BYTES);

DEVICE void load_queries(Shared& shared, const IndexArgs& args, const Queries& queries) {
  __syncthreads();
  for (int item = threadIdx.x; item < queries.count * GROUPS * CHUNKS * 32; item += THREADS) {
    const int query = item / (GROUPS * CHUNKS * 32), head = item / (CHUNKS * 32) % GROUPS * 8 + item % 32 / 4;
    const int column = item / 32 % CHUNKS * 32 + item % 4 * 8;
    const char* from = args.q.at(queries.first + query, min(head, HEADS - 1)) + min(column, LATENT - 8) * sizeof(T);
    QueryVec& to = (&shared.q[0][0][0][0])[item];
    const bool exists = head < HEADS && column < LATENT;
    if constexpr (is_same<Widened, T>) {
#pragma unroll
      for (int word = 0; word < QueryVec::WORDS; ++word)
        cp_async_16(shared_address(&to.words[word]), from + 16 * word, exists);
    } else {
      Vec8 values = {};
      if (exists) load_floats<T, LATENT % 16 ? 1 : 8>(values, from);
      store_floats<Widened, 16>(reinterpret_cast<char*>(&to), values);
    }
  }
  for (int item = threadIdx.x; item < queries.count * 8 * GROUPS; item += THREADS) {
    const int query = item / (8 * GROUPS), head = item % (8 * GROUPS);
    shared.weights[query][head] =
        head < HEADS ? reinterpret_cast<const float*>(args.weights.at(queries.first + query))[head] : 0.f;
  }
  cp_async_wait_all();
  __syncthreads();
}

// One warp's 32 keys. In each lane, score() returns the score of key own_key().
template <class Element> struct Keys {
  uint4 vecs[4][CHUNKS];  // of keys lane / 4, 8 further on, and so on

  static DEVICE int own_key() { return lane_id() / 4 + lane_id() % 4 * 8; }

  // `location` is that of this lane's own key.
  DEVICE Keys(const Pool& pool, RowLocation location) {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const RowLocation its = {__shfl_sync(FULL_MASK, location.page, i, 4), __shfl_sync(FULL_MASK, location.row, i, 4)};
#pragma unroll
      for (int chunk = 0; chunk < CHUNKS; ++chunk) {
        const int column = min(32 * chunk + lane_id() % 4 * 8, LATENT - 8);  // past the end, the queries hold zeros
        if constexpr (is_same<LATENT_T, Element> && POOL_ALIGN == 16) {
          vecs[i][chunk] = *reinterpret_cast<const uint4*>(pool.latent.at(max(its.page, 0), its.row) + 2 * column);
        } else {
          Vec8 values;
          pool.load<false>(values, its, column);
          store_floats<Element, 16>(reinterpret_cast<char*>(&vecs[i][chunk]), values);
        }
      }
    }
  }

  DEVICE float score(const Shared& shared, int query) const {
    float totals[4] = {};
#pragma unroll 2
    for (int group = 0; group < GROUPS; ++group) {
      float dots[8] = {};
#pragma unroll
      for (int chunk = 0; chunk < CHUNKS; ++chunk) {
        const uint4 q = shared.q[query][group][chunk][lane_id()].words[0];
#pragma unroll
        for (int i = 0; i < 4; i += 2) {
          const uint4 a = vecs[i][chunk], b = vecs[i + 1][chunk];
          mma<Element>(dots + 2 * i, {a.x, b.x, a.y, b.y}, q.x, q.y);
          mma<Element>(dots + 2 * i, {a.z, b.z, a.w, b.w}, q.z, q.w);
        }
      }
      const float* weights = &shared.weights[query][8 * group + lane_id() % 4 * 2];
#pragma unroll
      for (int i = 0; i < 8; ++i) totals[i / 2] += weights[i % 2] * fmaxf(dots[i], 0.f);
    }
    float result = 0.f;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const float total = warp_reduce_sum<4>(totals[i]);
      result = lane_id() % 4 == i ? total : result;
    }
    return result;
  }
};

template <> struct Keys<float> {
  const Pool& pool;
  RowLocation location;

  static DEVICE int own_key() { return lane_id(); }
  DEVICE Keys(const Pool& pool, RowLocation location) : pool(pool), location(location) {}

  DEVICE float score(const Shared& shared, int query) const {
    float total = 0.f;
    for (int group = 0; group < GROUPS; ++group) {
      float dots[8] = {};
      for (int column = 0; column < LATENT; column += 8) {
        Vec8 values;
        pool.load<false>(values, location, column);
#pragma unroll
        for (int i = 0; i < 64; ++i)
          dots[i / 8] +=
              values[i % 8] * to_float(shared.q[query][group][column / 32][i / 8 * 4 + column % 32 / 8].items[i % 8]);
      }
#pragma unroll
      for (int head = 0; head < 8; ++head) total += shared.weights[query][8 * group + head] * fmaxf(dots[head], 0.f);
    }
    return total;
  }
};

extern "C" __global__ void __launch_bounds__(THREADS, LATENT > 128 ? 1 : 2)
index_scores(const __grid_constant__ IndexArgs args, const __grid_constant__ Pool pool) {
  extern __shared__ __align__(16) u8 memory[];
  Shared& shared = *reinterpret_cast<Shared*>(memory);
  const int runs = ceil_div(args.end - args.first, QUERIES), first_key = blockIdx.x / runs * args.span;
  const int first = args.first + blockIdx.x % runs * QUERIES, end = min(first + QUERIES, args.end);
  pdl_wait();

  for (int token = first; token < end;) {
    const Queries queries(args, token, end);
    const int row = token - args.first,
              last_key = min(first_key + args.span, queries.key_limit(args, queries.count - 1));
    token += queries.count;
    if (first_key == 0 && threadIdx.x < queries.count)
      args.lens[row + threadIdx.x] = queries.key_limit(args, threadIdx.x),
                      args.sequences[row + threadIdx.x] = queries.sequence;
    if (first_key >= last_key) continue;
    int key = first_key + warp_id() * 32 + Keys<Widened>::own_key();
    RowLocation location = queries.find(args, pool, key);
    load_queries(shared, args, queries);

    for (; key - Keys<Widened>::own_key() < last_key; key += THREADS) {
      const Keys<Widened> keys(pool, location);
      location = queries.find(args, pool, key + THREADS);
#pragma unroll 1
      for (int query = 0; query < queries.count; ++query) {
        const float score = fmaxf(keys.score(shared, query) * pool.scale, minus_infinity());
        if (key < last_key)
          args.scores[i64(row + query) * args.pitch + key] =
              queries.tree_masked(args, query, key) ? not_a_number() : score;
      }
    }
  }
}
