// Inline PTX for the tuned Hopper kernels (sm_90a): mbarrier, setmaxnreg, TMA, stmatrix and wgmma.
#pragma once
#include "common/common.cuh"

// Declares a kernel that runs one block per SM, in clusters of CLUSTER blocks.
#if CLUSTER > 1
#define CLUSTERED_KERNEL extern "C" __global__ void __launch_bounds__(THREADS, 1) __cluster_dims__(CLUSTER)
#else
#define CLUSTERED_KERNEL extern "C" __global__ void __launch_bounds__(THREADS, 1)
#endif

// ---- mbarrier

struct Mbarrier {
  u64 state;

  DEVICE void init(int arrivals) {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(shared_address(this)), "r"(arrivals));
  }
  DEVICE void arrive(bool pred = true) {
    asm volatile("{ .reg .pred p; setp.ne.u32 p, %1, 0; @p mbarrier.arrive.shared::cta.b64 _, [%0]; }"
                 ::"r"(shared_address(this)), "r"(u32(pred)) : "memory");
  }
  DEVICE void arrive_many(u32 count, bool pred) {
    asm volatile("{ .reg .pred p; setp.ne.u32 p, %2, 0; @p mbarrier.arrive.shared::cta.b64 _, [%0], %1; }"
                 ::"r"(shared_address(this)), "r"(count), "r"(u32(pred)) : "memory");
  }
  // Arrives at the barrier with the same address in block `rank` of the cluster.
  DEVICE void arrive_remote(u32 rank) {
    asm volatile("{ .reg .u32 remote; mapa.shared::cluster.u32 remote, %0, %1;"
                 " mbarrier.arrive.shared::cluster.b64 _, [remote]; }"
                 ::"r"(shared_address(this)), "r"(rank) : "memory");
  }
  // One arrival for the calling warp, at this barrier in every block of the cluster.
  template <int CLUSTER_BLOCKS> DEVICE void arrive_cluster() {
    if (CLUSTER_BLOCKS == 1) arrive(lane_id() == 0);
    else if (lane_id() < CLUSTER_BLOCKS) arrive_remote(lane_id());
  }
  // Arrives, and keeps the phase open until copies have delivered `bytes`.
  DEVICE void arrive_expect_tx(u32 bytes) {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;"
                 ::"r"(shared_address(this)), "r"(bytes) : "memory");
  }
  // Arrives once all of this thread's earlier cp.async have completed.
  DEVICE void cp_async_arrive() {
    asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(shared_address(this)) : "memory");
  }
  DEVICE bool test_wait(u32 parity) {
    u32 done;
    asm volatile("{ .reg .pred p; mbarrier.test_wait.parity.shared::cta.b64 p, [%1], %2; selp.u32 %0, 1, 0, p; }"
                 : "=r"(done) : "r"(shared_address(this)), "r"(parity) : "memory");
    return done;
  }
  DEVICE void wait(u32 parity) {
    asm volatile("{ .reg .pred p; again: mbarrier.try_wait.parity.shared::cta.b64 p, [%0], %1; @!p bra again; }"
                 ::"r"(shared_address(this)), "r"(parity) : "memory");
  }
};

// A position in a ring of SIZE stages: the stage, and the parity of its barriers' phase, which flips on each wrap. By
// convention the producer completes a stage's `full` barrier, and the consumers its `empty` barrier.
template <int SIZE> struct PipelineState {
  u32 index = 0, parity = 0;
  DEVICE void advance() {
    if (++index == SIZE) index = 0, parity ^= 1;
  }
};

// Makes freshly initialised barriers usable by every thread and copy of the cluster.
template <int CLUSTER_BLOCKS> DEVICE void sync_barrier_init() {
  asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
  __syncthreads();
  if (CLUSTER_BLOCKS > 1)
    asm volatile("barrier.cluster.arrive.relaxed.aligned; barrier.cluster.wait.aligned;" ::: "memory");
}

// Needed between ordinary stores to shared memory and their use by wgmma or TMA.
DEVICE void fence_proxy_async() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

// setmaxnreg: each thread of the warpgroup goes on with COUNT registers. START is the count at launch, by default the
// most that a block of THREADS can have.
template <int COUNT, int START = 65536 / THREADS / 8 * 8> DEVICE void set_registers() {
  if constexpr (COUNT > START) asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(COUNT));
  else asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(COUNT));
}

// ---- TMA

// True in one lane of a whole warp. The compiler then knows that what the lane issues is uniform.
DEVICE bool elect_one() {
  u32 chosen;
  asm volatile("{ .reg .pred p; elect.sync _|p, 0xffffffff; selp.u32 %0, 1, 0, p; }" : "=r"(chosen));
  return chosen;
}

struct alignas(64) TensorMap {
  u64 opaque[16];
  DEVICE void prefetch() const { asm volatile("prefetch.tensormap [%0];" ::"l"(this) : "memory"); }
};

// An L2 cache hint, for TMA. `evict_first` is for data that nothing will read again. Do not give one to cp.async: ptxas
// 13.0 may then emit an illegal instruction.
DEVICE u64 l2_cache_policy(bool evict_first) {
  u64 first, normal;
  asm("createpolicy.fractional.L2::evict_first.b64 %0, 1.0;" : "=l"(first));
  asm("createpolicy.fractional.L2::evict_normal.b64 %0, 1.0;" : "=l"(normal));
  return evict_first ? first : normal;
}

// Loads the TMA box at these coordinates, multicast to the same address in each of the cluster's blocks, and counts its
// bytes at each block's `full` barrier. Whatever is out of the tensor's bounds arrives as zeros.
template <int CLUSTER_BLOCKS>
DEVICE void tma_load(u32 to, const TensorMap& map, const int (&at)[5], Mbarrier& full, u64 policy) {
#define TMA_LOAD(MULTICAST, MASK)                                                                      \
  asm volatile("cp.async.bulk.tensor.5d.shared::cluster.global.mbarrier::complete_tx::bytes" MULTICAST \
               ".L2::cache_hint [%0], [%1, {%2, %3, %4, %5, %6}], [%7], " MASK "%8;"                   \
               ::"r"(to), "l"(&map), "r"(at[0]), "r"(at[1]), "r"(at[2]), "r"(at[3]), "r"(at[4]),       \
                 "r"(shared_address(&full)), "l"(policy), "h"(u16((1 << CLUSTER_BLOCKS) - 1)) : "memory")
  if constexpr (CLUSTER_BLOCKS == 1) TMA_LOAD("", "");
  else TMA_LOAD(".multicast::cluster", "%9, ");
#undef TMA_LOAD
}

// The same for the box at {0, 0, z, w} of a tensor of four axes, into this block alone.
DEVICE void tma_load_4d(u32 to, const TensorMap& map, int z, int w, Mbarrier& full) {
  asm volatile("cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes"
               " [%0], [%1, {0, 0, %2, %3}], [%4];"
               ::"r"(to), "l"(&map), "r"(z), "r"(w), "r"(shared_address(&full)) : "memory");
}

DEVICE void tma_prefetch(const TensorMap& map, const int (&at)[5]) {
  asm volatile("cp.async.bulk.prefetch.tensor.5d.L2.global [%0, {%1, %2, %3, %4, %5}];"
               ::"l"(&map), "r"(at[0]), "r"(at[1]), "r"(at[2]), "r"(at[3]), "r"(at[4]) : "memory");
}

// Copies `count` contiguous bytes, and counts them at `full`. Here and below, addresses and counts are multiples of 16.
DEVICE void bulk_load(u32 to, const void* from, u32 count, Mbarrier& full) {
  asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];"
               ::"r"(to), "l"(from), "r"(count), "r"(shared_address(&full)) : "memory");
}

DEVICE void bulk_prefetch_l2(const void* from, u32 count) {
  asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(from), "r"(count) : "memory");
}

// Starts and commits the store of a box to global memory. Whatever is out of the tensor's bounds is dropped.
DEVICE void tma_store(const TensorMap& map, const int (&at)[5], u32 from) {
  asm volatile("cp.async.bulk.tensor.5d.global.shared::cta.bulk_group [%0, {%1, %2, %3, %4, %5}], [%6];"
               "cp.async.bulk.commit_group;"
               ::"l"(&map), "r"(at[0]), "r"(at[1]), "r"(at[2]), "r"(at[3]), "r"(at[4]), "r"(from) : "memory");
}
// The same for `count` contiguous bytes.
DEVICE void bulk_store(void* to, u32 from, u32 count) {
  asm volatile("cp.async.bulk.global.shared::cta.bulk_group [%0], [%1], %2; cp.async.bulk.commit_group;"
               ::"l"(to), "r"(from), "r"(count) : "memory");
}
// Waits until this thread's TMA stores have read their shared memory, so that it may be reused.
DEVICE void tma_store_wait_read() { asm volatile("cp.async.bulk.wait_group.read 0;" ::: "memory"); }

// Stores a word at the same address in block `rank` of the cluster, and counts it at that block's `full` barrier.
DEVICE void st_async(u32 rank, const void* to, u32 word, Mbarrier& full) {
  asm volatile("{ .reg .u32 to, full; mapa.shared::cluster.u32 to, %0, %2; mapa.shared::cluster.u32 full, %1, %2;"
               " st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.u32 [to], %3, [full]; }"
               ::"r"(shared_address(to)), "r"(shared_address(&full)), "r"(rank), "r"(word) : "memory");
}

DEVICE void st_async(u32 rank, const void* to, uint2 words, Mbarrier& full) {
  asm volatile("{ .reg .u32 to, full; mapa.shared::cluster.u32 to, %0, %2; mapa.shared::cluster.u32 full, %1, %2;"
               " st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v2.u32 [to], {%3, %4}, [full]; }"
               ::"r"(shared_address(to)), "r"(shared_address(&full)), "r"(rank), "r"(words.x), "r"(words.y) : "memory");
}

// ---- The 128-byte swizzle
//
// Operands lie in atoms of 8 rows by 64 16-bit columns, 1 KB each and aligned to that. A "piece" is 16 bytes of a row.
// Within an atom, piece p of row r is stored at piece p ^ r.

constexpr int ATOM_BYTES = 1024;

// The byte offset of a piece, in consecutive atoms that hold the same 64 columns of successive rows.
DEVICE u32 swizzled(int row, int piece) { return row * 128 + (piece ^ (row % 8)) * 16; }

DEVICE void stmatrix_x4(u32 address, const u32 (&from)[4]) {
  asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};"
               ::"r"(address), "r"(from[0]), "r"(from[1]), "r"(from[2]), "r"(from[3]) : "memory");
}

DEVICE void stmatrix_x4_trans(u32 address, const u32 (&from)[4]) {
  asm volatile("stmatrix.sync.aligned.m8n8.x4.trans.shared.b16 [%0], {%1, %2, %3, %4};"
               ::"r"(address), "r"(from[0]), "r"(from[1]), "r"(from[2]), "r"(from[3]) : "memory");
}

// ---- wgmma

// wgmma's descriptor of a swizzled operand. Atoms lie `row_stride` bytes apart from eight rows to the next, and
// `column_stride` bytes apart from 64 columns to the next.
struct SmemDesc {
  u32 low, high;
  DEVICE SmemDesc(u32 address, u32 row_stride, u32 column_stride = ATOM_BYTES)
      : low((address >> 4 & 0x3fff) | column_stride >> 4 << 16), high(row_stride >> 4 | 1u << 30) {}
  DEVICE u64 at(u32 byte_offset) const { return u64(high) << 32 | (low + (byte_offset >> 4)); }
};

// An operand of only 16 columns is not swizzled: it holds the first piece of eight rows, then their second piece.
DEVICE u32 unswizzled_offset(int row, int piece) { return row / 8 * 256 + piece * 128 + row % 8 * 16; }
DEVICE u64 unswizzled_desc(u32 address) { return u64(256 >> 4) << 32 | 128 >> 4 << 16 | (address >> 4 & 0x3fff); }

// Keeps the compiler from moving its own uses of these registers across the start or the end of asynchronous wgmmas.
template <int N> DEVICE void fence_operands(float (&registers)[N]) {
#pragma unroll
  for (float& value : registers) asm volatile("" : "+f"(value)::"memory");
}
template <class Integer, int N> DEVICE void fence_operands(Integer (&registers)[N]) {
#pragma unroll
  for (Integer& value : registers) asm volatile("" : "+r"(value)::"memory");
}
DEVICE void wgmma_fence() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
template <class Sum, int N> DEVICE void wgmma_begin(Sum (&d)[N]) {
  fence_operands(d);
  wgmma_fence();
}
DEVICE void wgmma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }
template <int PENDING> DEVICE void wgmma_wait() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(PENDING) : "memory");
}
template <class Sum, int N> DEVICE void wgmma_commit_and_wait(Sum (&d)[N]) {
  wgmma_commit();
  wgmma_wait<0>();
  fence_operands(d);
}

#define BIND8(C, i) C(d[i]), C(d[i + 1]), C(d[i + 2]), C(d[i + 3]), C(d[i + 4]), C(d[i + 5]), C(d[i + 6]), C(d[i + 7])
#define BIND16(C, i) BIND8(C, i), BIND8(C, i + 8)
#define BIND32(C, i) BIND16(C, i), BIND16(C, i + 16)
#define BIND48(C, i) BIND32(C, i), BIND8(C, i + 32), BIND8(C, i + 40)
#define BIND96(C, i) BIND48(C, i), BIND48(C, i + 48)
#define BIND64(C, i) BIND32(C, i), BIND32(C, i + 32)
#define DECADE(n) "%" #n "0, %" #n "1, %" #n "2, %" #n "3, %" #n "4, %" #n "5, %" #n "6, %" #n "7, %" #n "8, %" #n "9, "
#define FIRST_30 DECADE() DECADE(1) DECADE(2)
#define FIRST_60 FIRST_30 DECADE(3) DECADE(4) DECADE(5)
#define LIST16 "{" DECADE() "%10, %11, %12, %13, %14, %15}"
#define LIST32 "{" FIRST_30 "%30, %31}"
#define LIST48 "{" FIRST_30 DECADE(3) "%40, %41, %42, %43, %44, %45, %46, %47}"
#define LIST96 "{" FIRST_60 DECADE(6) DECADE(7) DECADE(8) "%90, %91, %92, %93, %94, %95}"
#define LIST64 "{" FIRST_60 "%60, %61, %62, %63}"
#define LIST128 "{" FIRST_60 DECADE(6) DECADE(7) DECADE(8) DECADE(9) DECADE(10) DECADE(11) \
                "%120, %121, %122, %123, %124, %125, %126, %127}"
#define BIND128(C, i) BIND64(C, i), BIND64(C, i + 64)
#define WGMMA(COLUMNS, REST, ...)                                                                             \
  do {                                                                                                        \
    if constexpr (is_same<Element, bfloat16>)                                                                 \
      asm volatile("wgmma.mma_async.sync.aligned.m64n" #COLUMNS "k16.f32.bf16.bf16 " REST ";" : __VA_ARGS__); \
    else                                                                                                      \
      asm volatile("wgmma.mma_async.sync.aligned.m64n" #COLUMNS "k16.f32.f16.f16 " REST ";" : __VA_ARGS__);   \
  } while (0)

// Which axis of B is contiguous in shared memory. Keys are K-major in Q K^T, and values are MN-major in P V.
enum Major { K_MAJOR, MN_MAJOR };

// wgmma<Element, major>(d, a, b, first): d[64 x COLUMNS] += a[64 x 16] * b, where a is in registers or is a descriptor.
// With `first`, d is overwritten instead. In int8, a is 64 x 32 and b is K-major.
#define DEFINE_WGMMA(COLUMNS, N, I0, I1, I2, I3, I4, I5)                                                             \
  template <class Element, Major B> DEVICE void wgmma(float (&d)[N], const u32 (&a)[4], u64 b, bool first = false) { \
    if (first)                                                                                                       \
      WGMMA(COLUMNS, LIST##N ", {%" #I0 ", %" #I1 ", %" #I2 ", %" #I3 "}, %" #I4 ", 0, 1, 1, %" #I5,                 \
            BIND##N("=f", 0) : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b), "n"(int(B)));                     \
    else                                                                                                             \
      WGMMA(COLUMNS, LIST##N ", {%" #I0 ", %" #I1 ", %" #I2 ", %" #I3 "}, %" #I4 ", 1, 1, 1, %" #I5,                 \
            BIND##N("+f", 0) : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b), "n"(int(B)));                     \
  }                                                                                                                  \
  template <class Element, Major B> DEVICE void wgmma(float (&d)[N], u64 a, u64 b, bool first = false) {             \
    if (first)                                                                                                       \
      WGMMA(COLUMNS, LIST##N ", %" #I0 ", %" #I1 ", 0, 1, 1, 0, %" #I2,                                              \
            BIND##N("=f", 0) : "l"(a), "l"(b), "n"(int(B)));                                                         \
    else                                                                                                             \
      WGMMA(COLUMNS, LIST##N ", %" #I0 ", %" #I1 ", 1, 1, 1, 0, %" #I2,                                              \
            BIND##N("+f", 0) : "l"(a), "l"(b), "n"(int(B)));                                                         \
  }                                                                                                                  \
  template <class Element, Major B> DEVICE void wgmma(int (&d)[N], u64 a, u64 b) {                                   \
    static_assert(is_same<Element, int8> && B == K_MAJOR);                                                           \
    asm volatile("wgmma.mma_async.sync.aligned.m64n" #COLUMNS "k32.s32.s8.s8 " LIST##N ", %" #I0 ", %" #I1 ", 1;"    \
                 : BIND##N("+r", 0) : "l"(a), "l"(b));                                                               \
  }
DEFINE_WGMMA(32, 16, 16, 17, 18, 19, 20, 21)
DEFINE_WGMMA(64, 32, 32, 33, 34, 35, 36, 37)
DEFINE_WGMMA(96, 48, 48, 49, 50, 51, 52, 53)
DEFINE_WGMMA(128, 64, 64, 65, 66, 67, 68, 69)
DEFINE_WGMMA(192, 96, 96, 97, 98, 99, 100, 101)
DEFINE_WGMMA(256, 128, 128, 129, 130, 131, 132, 133)

// The same in e4m3, where a is 64 x 32 and b is K-major. The second function overwrites d too, but in the registers
// that d has. In an unrolled loop the compiler would otherwise start early in new ones, and spill.
#define DEFINE_WGMMA_E4M3(COLUMNS, N, I0, I1)                                                                        \
  DEVICE void wgmma_e4m3(float (&d)[N], u64 a, u64 b, bool first) {                                                  \
    if (first)                                                                                                       \
      asm volatile("wgmma.mma_async.sync.aligned.m64n" #COLUMNS "k32.f32.e4m3.e4m3 " LIST##N ", %" #I0 ", %" #I1     \
                   ", 0, 1, 1;" : BIND##N("=f", 0) : "l"(a), "l"(b));                                                \
    else                                                                                                             \
      asm volatile("wgmma.mma_async.sync.aligned.m64n" #COLUMNS "k32.f32.e4m3.e4m3 " LIST##N ", %" #I0 ", %" #I1     \
                   ", 1, 1, 1;" : BIND##N("+f", 0) : "l"(a), "l"(b));                                                \
  }                                                                                                                  \
  DEVICE void wgmma_e4m3_reusing(float (&d)[N], u64 a, u64 b) {                                                      \
    asm volatile("wgmma.mma_async.sync.aligned.m64n" #COLUMNS "k32.f32.e4m3.e4m3 " LIST##N ", %" #I0 ", %" #I1       \
                 ", 0, 1, 1;" : BIND##N("+f", 0) : "l"(a), "l"(b));                                                  \
  }
DEFINE_WGMMA_E4M3(32, 16, 16, 17)
DEFINE_WGMMA_E4M3(64, 32, 32, 33)
DEFINE_WGMMA_E4M3(128, 64, 64, 65)
DEFINE_WGMMA_E4M3(192, 96, 96, 97)
