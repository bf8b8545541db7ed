// The instructions of Hopper that the tuned kernels use, behind names.
#pragma once
#include "ptx/sm80.cuh"

// Starts a kernel of one block a multiprocessor, in clusters of CLUSTER.
#if CLUSTER > 1
#define CLUSTERED_KERNEL extern "C" __global__ void __launch_bounds__(THREADS, 1) __cluster_dims__(CLUSTER)
#else
#define CLUSTERED_KERNEL extern "C" __global__ void __launch_bounds__(THREADS, 1)
#endif

// ---- Barriers in shared memory

struct Barrier {
  u64 state;

  DEVICE void init(int arrivals) {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(shared_address(this)), "r"(arrivals));
  }
  DEVICE void arrive(bool wanted = true) {
    asm volatile("{ .reg .pred p; setp.ne.u32 p, %1, 0; @p mbarrier.arrive.shared::cta.b64 _, [%0]; }"
                 ::"r"(shared_address(this)), "r"(u32(wanted)) : "memory");
  }
  // Arrives at this barrier's twin in block `rank` of the cluster.
  DEVICE void arrive_in(u32 rank) {
    asm volatile("{ .reg .u32 twin; mapa.shared::cluster.u32 twin, %0, %1; mbarrier.arrive.shared::cluster.b64 _, [twin]; }"
                 ::"r"(shared_address(this)), "r"(rank) : "memory");
  }
  // A warp's arrival at this barrier in every block of the cluster.
  template <int CLUSTER_BLOCKS> DEVICE void arrive_everywhere() {
    if (CLUSTER_BLOCKS == 1) arrive(lane_id() == 0);
    else if (lane_id() < CLUSTER_BLOCKS) arrive_in(lane_id());
  }
  // Arrives, and keeps the phase open until copies have delivered `bytes`.
  DEVICE void arrive_expecting(u32 bytes) {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(shared_address(this)), "r"(bytes) : "memory");
  }
  // Arrives once all of this thread's earlier cp.async have landed.
  DEVICE void arrive_after_copies() {
    asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(shared_address(this)) : "memory");
  }
  DEVICE bool has_passed(u32 parity) {
    u32 passed;
    asm volatile("{ .reg .pred p; mbarrier.test_wait.parity.shared::cta.b64 p, [%1], %2; selp.u32 %0, 1, 0, p; }"
                 : "=r"(passed) : "r"(shared_address(this)), "r"(parity) : "memory");
    return passed;
  }
  DEVICE void wait(u32 parity) {
    asm volatile("{ .reg .pred p; again: mbarrier.try_wait.parity.shared::cta.b64 p, [%0], %1; @!p bra again; }"
                 ::"r"(shared_address(this)), "r"(parity) : "memory");
  }
};

// A position in a ring of SIZE buffers, with the parity of the barriers' phase in this lap.
template <int SIZE> struct Ring {
  u32 index = 0, parity = 0;
  DEVICE void advance() {
    if (++index == SIZE) index = 0, parity ^= 1;
  }
};

// Makes freshly initialised barriers usable by every thread and copy of the cluster.
template <int CLUSTER_BLOCKS> DEVICE void publish_barriers() {
  asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
  __syncthreads();
  if (CLUSTER_BLOCKS > 1) asm volatile("barrier.cluster.arrive.relaxed.aligned; barrier.cluster.wait.aligned;" ::: "memory");
}

// Needed between ordinary stores to shared memory and their use by wgmma or TMA.
DEVICE void fence_for_async_reads() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

// Each thread of a warpgroup goes on with COUNT registers. They START with all that the block may have, by default.
template <int COUNT, int START = 65536 / THREADS / 8 * 8> DEVICE void set_registers() {
  if constexpr (COUNT > START) asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(COUNT));
  else asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(COUNT));
}

// ---- TMA

// True in one lane of a whole warp. The compiler then knows that what the lane issues is uniform.
DEVICE bool elected() {
  u32 chosen;
  asm volatile("{ .reg .pred p; elect.sync _|p, 0xffffffff; selp.u32 %0, 1, 0, p; }" : "=r"(chosen));
  return chosen;
}

struct alignas(64) TensorMap {
  u64 opaque[16];
  DEVICE void prefetch() const { asm volatile("prefetch.tensormap [%0];" ::"l"(this) : "memory"); }
};

// An L2 policy: `once` for data that nothing will read again.
DEVICE u64 eviction_policy(bool once) {
  u64 first, normal;
  asm("createpolicy.fractional.L2::evict_first.b64 %0, 1.0;" : "=l"(first));
  asm("createpolicy.fractional.L2::evict_normal.b64 %0, 1.0;" : "=l"(normal));
  return once ? first : normal;
}

// Copies the box at these coordinates to the same address in each of the cluster's blocks, and counts
// its bytes at their `landed`. What lies outside the tensor arrives as zeros.
template <int CLUSTER_BLOCKS>
DEVICE void copy_box(u32 to, const TensorMap& map, const int (&at)[5], Barrier& landed, u64 policy) {
#define COPY_BOX(MULTICAST, MASK)                                                                              \
  asm volatile("cp.async.bulk.tensor.5d.shared::cluster.global.mbarrier::complete_tx::bytes" MULTICAST         \
               ".L2::cache_hint [%0], [%1, {%2, %3, %4, %5, %6}], [%7], " MASK "%8;"                           \
               ::"r"(to), "l"(&map), "r"(at[0]), "r"(at[1]), "r"(at[2]), "r"(at[3]), "r"(at[4]),               \
                 "r"(shared_address(&landed)), "l"(policy), "h"(u16((1 << CLUSTER_BLOCKS) - 1)) : "memory")
  if constexpr (CLUSTER_BLOCKS == 1) COPY_BOX("", "");
  else COPY_BOX(".multicast::cluster", "%9, ");
#undef COPY_BOX
}

DEVICE void prefetch_box(const TensorMap& map, const int (&at)[5]) {
  asm volatile("cp.async.bulk.prefetch.tensor.5d.L2.global [%0, {%1, %2, %3, %4, %5}];"
               ::"l"(&map), "r"(at[0]), "r"(at[1]), "r"(at[2]), "r"(at[3]), "r"(at[4]) : "memory");
}

// Both are multiples of 16.
DEVICE void prefetch_bytes(const void* from, u32 count) {
  asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(from), "r"(count) : "memory");
}

// Starts a copy of a box to global memory, without what lies outside the tensor.
DEVICE void store_box(const TensorMap& map, const int (&at)[5], u32 from) {
  asm volatile("cp.async.bulk.tensor.5d.global.shared::cta.bulk_group [%0, {%1, %2, %3, %4, %5}], [%6];"
               "cp.async.bulk.commit_group;"
               ::"l"(&map), "r"(at[0]), "r"(at[1]), "r"(at[2]), "r"(at[3]), "r"(at[4]), "r"(from) : "memory");
}
// Waits until the shared memory of this thread's stores may be used again.
DEVICE void await_stores_read() { asm volatile("cp.async.bulk.wait_group.read 0;" ::: "memory"); }

// Stores a word at the same address in block `rank` of the cluster, and counts it at that block's `landed`.
DEVICE void send_word(u32 rank, const void* to, u32 word, Barrier& landed) {
  asm volatile("{ .reg .u32 to, landed; mapa.shared::cluster.u32 to, %0, %2; mapa.shared::cluster.u32 landed, %1, %2;"
               " st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.u32 [to], %3, [landed]; }"
               ::"r"(shared_address(to)), "r"(shared_address(&landed)), "r"(rank), "r"(word) : "memory");
}

// ---- The 128-byte swizzle
//
// Operands lie in atoms of 8 rows by 64 16-bit columns, 1 KB each and aligned to that. Within an
// atom, the 16-byte piece p of row r is stored at piece p ^ r.

constexpr int ATOM_BYTES = 1024;

// Where a piece lies in a column of atoms that follow each other.
DEVICE u32 swizzled(int row, int piece) { return row * 128 + (piece ^ (row % 8)) * 16; }

DEVICE void store_matrices(u32 address, const u32 (&from)[4]) {
  asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};"
               ::"r"(address), "r"(from[0]), "r"(from[1]), "r"(from[2]), "r"(from[3]) : "memory");
}

DEVICE void store_matrices_transposed(u32 address, const u32 (&from)[4]) {
  asm volatile("stmatrix.sync.aligned.m8n8.x4.trans.shared.b16 [%0], {%1, %2, %3, %4};"
               ::"r"(address), "r"(from[0]), "r"(from[1]), "r"(from[2]), "r"(from[3]) : "memory");
}

// ---- wgmma

// Describes a swizzled operand. Atoms lie `down` bytes apart along the rows, and `across` along the columns.
struct Operand {
  u32 low, high;
  DEVICE Operand(u32 address, u32 down, u32 across = ATOM_BYTES)
      : low((address >> 4 & 0x3fff) | across >> 4 << 16), high(down >> 4 | 1u << 30) {}
  DEVICE u64 at(u32 byte_offset) const { return u64(high) << 32 | (low + (byte_offset >> 4)); }
};

// An operand of only 16 columns is not swizzled: eight rows of its first piece, then of its second.
DEVICE u32 narrow_operand_offset(int row, int piece) { return row / 8 * 256 + piece * 128 + row % 8 * 16; }
DEVICE u64 narrow_operand(u32 address) { return u64(256 >> 4) << 32 | 128 >> 4 << 16 | (address >> 4 & 0x3fff); }

// Keeps the compiler from moving its own uses of accumulators across the start or end of the products.
template <int N> DEVICE void pin(float (&registers)[N]) {
#pragma unroll
  for (float& value : registers) asm volatile("" : "+f"(value)::"memory");
}
template <class Integer, int N> DEVICE void pin(Integer (&registers)[N]) {
#pragma unroll
  for (Integer& value : registers) asm volatile("" : "+r"(value)::"memory");
}
DEVICE void fence_registers() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
template <class Sum, int N> DEVICE void begin_products(Sum (&d)[N]) {
  pin(d);
  fence_registers();
}
DEVICE void commit_products() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }
template <int PENDING> DEVICE void await_products() { asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(PENDING) : "memory"); }
template <class Sum, int N> DEVICE void finish_products(Sum (&d)[N]) {
  commit_products();
  await_products<0>();
  pin(d);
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
    if constexpr (same<Element, bfloat16>)                                                                    \
      asm volatile("wgmma.mma_async.sync.aligned.m64n" #COLUMNS "k16.f32.bf16.bf16 " REST ";" : __VA_ARGS__); \
    else                                                                                                      \
      asm volatile("wgmma.mma_async.sync.aligned.m64n" #COLUMNS "k16.f32.f16.f16 " REST ";" : __VA_ARGS__);   \
  } while (0)

// How b lies in shared memory: keys have a row for each column of d, values one for each column of a.
enum Layout { AS_KEYS, AS_VALUES };

// product<Element, layout>(d, a, b, first): d[64 x COLUMNS] += a[64 x 16] * b, where a is in registers or
// an operand in shared memory. The `first` product of a sum overwrites d. In int8, a is 64 x 32 and b lies as keys.
#define DEFINE_PRODUCTS(COLUMNS, N, I0, I1, I2, I3, I4, I5)                                                       \
  template <class Element, Layout B> DEVICE void product(float (&d)[N], const u32 (&a)[4], u64 b, bool first = false) { \
    if (first)                                                                                                    \
      WGMMA(COLUMNS, LIST##N ", {%" #I0 ", %" #I1 ", %" #I2 ", %" #I3 "}, %" #I4 ", 0, 1, 1, %" #I5,              \
            BIND##N("=f", 0) : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b), "n"(int(B)));                  \
    else                                                                                                          \
      WGMMA(COLUMNS, LIST##N ", {%" #I0 ", %" #I1 ", %" #I2 ", %" #I3 "}, %" #I4 ", 1, 1, 1, %" #I5,              \
            BIND##N("+f", 0) : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b), "n"(int(B)));                  \
  }                                                                                                               \
  template <class Element, Layout B> DEVICE void product(float (&d)[N], u64 a, u64 b, bool first = false) {       \
    if (first) WGMMA(COLUMNS, LIST##N ", %" #I0 ", %" #I1 ", 0, 1, 1, 0, %" #I2, BIND##N("=f", 0) : "l"(a), "l"(b), "n"(int(B))); \
    else WGMMA(COLUMNS, LIST##N ", %" #I0 ", %" #I1 ", 1, 1, 1, 0, %" #I2, BIND##N("+f", 0) : "l"(a), "l"(b), "n"(int(B))); \
  }                                                                                                               \
  template <class Element, Layout B> DEVICE void product(int (&d)[N], u64 a, u64 b) {                             \
    static_assert(same<Element, int8> && B == AS_KEYS);                                                           \
    asm volatile("wgmma.mma_async.sync.aligned.m64n" #COLUMNS "k32.s32.s8.s8 " LIST##N ", %" #I0 ", %" #I1 ", 1;" \
                 : BIND##N("+r", 0) : "l"(a), "l"(b));                                                            \
  }
DEFINE_PRODUCTS(32, 16, 16, 17, 18, 19, 20, 21)
DEFINE_PRODUCTS(64, 32, 32, 33, 34, 35, 36, 37)
DEFINE_PRODUCTS(96, 48, 48, 49, 50, 51, 52, 53)
DEFINE_PRODUCTS(128, 64, 64, 65, 66, 67, 68, 69)
DEFINE_PRODUCTS(192, 96, 96, 97, 98, 99, 100, 101)
DEFINE_PRODUCTS(256, 128, 128, 129, 130, 131, 132, 133)

// The same in e4m3, where a is 64 x 32 and b lies as keys.
template <int N> DEVICE void fp8_product(float (&d)[N], u64 a, u64 b, bool first) {
#define FP8_PRODUCT(ADDS) "wgmma.mma_async.sync.aligned.m64n64k32.f32.e4m3.e4m3 " LIST32 ", %32, %33, " #ADDS ", 1, 1;"
  if (first) asm volatile(FP8_PRODUCT(0) : BIND32("=f", 0) : "l"(a), "l"(b));
  else asm volatile(FP8_PRODUCT(1) : BIND32("+f", 0) : "l"(a), "l"(b));
#undef FP8_PRODUCT
}
