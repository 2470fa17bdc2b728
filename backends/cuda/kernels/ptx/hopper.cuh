// The asynchronous instructions of sm_90a: memory barriers, tensor copies, and what surrounds a warpgroup's products.
#pragma once
#include "ptx/scalar.cuh"

DEVICE void init_barrier(u32 barrier, int arrivals) {
  asm volatile("mbarrier.init.shared.b64 [%0], %1;" ::"r"(barrier), "r"(arrivals) : "memory");
}

// Waits for the end of the barrier's phase of this parity. A new barrier is in an even phase.
DEVICE void await_phase(u32 barrier, u32 parity) {
  asm volatile("{ .reg .pred p; AGAIN: mbarrier.try_wait.parity.shared.b64 p, [%0], %1; @!p bra AGAIN; }" ::"r"(barrier),
               "r"(parity)
               : "memory");
}

// One arrival for the whole warp.
DEVICE void arrive(u32 barrier) {
  __syncwarp();
  if (lane() == 0) asm volatile("mbarrier.arrive.shared.b64 _, [%0];" ::"r"(barrier) : "memory");
}

// A warp that copies arrives once as a whole, and once more for each of its threads, in one of the next two ways.
constexpr int COPYING_ARRIVALS = 33;

// This thread arrives when its cp.async copies have finished.
DEVICE void arrive_after_copies(u32 barrier) {
  asm volatile("cp.async.mbarrier.arrive.noinc.shared.b64 [%0];" ::"r"(barrier) : "memory");
}

// This thread arrives for all 32, and the phase also waits for tensor copies of this many bytes.
DEVICE void arrive_before_boxes(u32 barrier, u32 bytes) {
  asm volatile("mbarrier.arrive.expect_tx.shared.b64 _, [%0], %1; mbarrier.arrive.shared.b64 _, [%0], 31;" ::"r"(barrier),
               "r"(bytes)
               : "memory");
}

// The driver's description of a tensor. Its axes are an element, a row of a box, the token at which that box starts, a
// head and a batch. So a copy can hang over either end of the box, and gets zeros there.
struct __align__(64) TensorMap {
  u64 opaque[16];
};

DEVICE void prefetch(const TensorMap& map) { asm volatile("prefetch.tensormap [%0];" ::"l"(&map) : "memory"); }

// Data that is read only `once` is the first to leave L2.
DEVICE u64 cache_policy(bool once) {
  u64 first, normal;
  asm("createpolicy.fractional.L2::evict_first.b64 %0, 1.0;" : "=l"(first));
  asm("createpolicy.fractional.L2::evict_normal.b64 %0, 1.0;" : "=l"(normal));
  return once ? first : normal;
}

// Starts a copy of a box of rows of 64 elements from `at` on, which is {element, token, head, batch}. If `cut` is positive, so
// many of the last rows are zeros and are not read; if it is negative, so many of the first. It cannot exceed the token.
DEVICE void copy_box(u32 to, const TensorMap& map, int4 at, int cut, u32 barrier, u64 policy) {
  asm volatile("cp.async.bulk.tensor.5d.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint "
               "[%0], [%1, {%2, %3, %4, %5, %6}], [%7], %8;" ::"r"(to),
               "l"(&map), "r"(at.x), "r"(cut), "r"(at.y - cut), "r"(at.z), "r"(at.w), "r"(barrier), "l"(policy)
               : "memory");
}

// Orders ordinary writes to shared memory, and those of cp.async, before what products and tensor copies do with it.
DEVICE void fence_async() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

DEVICE void meet_cluster() { asm volatile("barrier.cluster.arrive.aligned; barrier.cluster.wait.aligned;" ::: "memory"); }

// One arrival for the whole warp at a barrier of the cluster's first block, and how that block waits for those.
DEVICE void arrive_at_first_block(u32 barrier) {
  __syncwarp();
  if (lane() != 0) return;
  asm volatile("{ .reg .b32 at; mapa.shared::cluster.u32 at, %0, 0;"
               "mbarrier.arrive.release.cluster.shared::cluster.b64 _, [at]; }"
               :: "r"(barrier) : "memory");
}

DEVICE void await_cluster(u32 barrier) {
  asm volatile("{ .reg .pred p; AGAIN: mbarrier.try_wait.parity.acquire.cluster.shared.b64 p, [%0], 0; @!p bra AGAIN; }"
               :: "r"(barrier) : "memory");
}

// Changes how many registers each thread of this warpgroup has, from FROM.
template <int FROM, int TO>
DEVICE void set_registers() {
  if constexpr (TO > FROM) asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(TO));
  if constexpr (TO < FROM) asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(TO));
}

DEVICE void begin_products() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
DEVICE void commit_products() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

// Waits until at most PENDING of this warp's committed groups are unfinished.
template <int PENDING>
DEVICE void await_products() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(PENDING) : "memory");
}

// d (64xN) = a (64x16) * b (16xN), plus d in `wgmma_add`. An operand in shared memory is the low word of its descriptor, and is
// TURNED if its rows run along the sum. An asm statement has to list each register, so `source.rs` writes these out:
//   template <bool A_TURNED, bool B_TURNED> void wgmma(float (&d)[N / 8][4], u32 a, u32 b);
//   template <bool A_TURNED, bool B_TURNED> void wgmma(float (&d)[N / 8][4], const u32 (&a)[4], u32 b);
// The high word says that groups of 8 rows lie 1024 bytes apart, and are swizzled as a SharedTile's are.
#define DESCRIPTOR_HIGH "0x40000040"
#include "generated/wgmma.cuh"
