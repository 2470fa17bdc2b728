// Ordering among warps, and among blocks.
#pragma once
#include "ptx/scalar.cuh"

// A barrier that warps may reach from different places in the code.
template <int BARRIER, int COUNT>
DEVICE void meet() {
  asm volatile("barrier.sync %0, %1;" ::"n"(BARRIER), "n"(COUNT) : "memory");
}

// COUNT threads take part in each barrier: some signal it and go on, and the others wait for them.
template <int COUNT>
DEVICE void signal(int barrier) {
  asm volatile("bar.arrive %0, %1;" ::"r"(barrier), "n"(COUNT) : "memory");
}

template <int COUNT>
DEVICE void await_signal(int barrier) {
  asm volatile("bar.sync %0, %1;" ::"r"(barrier), "n"(COUNT) : "memory");
}

DEVICE u32 load_acquire(const u32* from) {
  u32 value;
  asm volatile("ld.acquire.gpu.global.u32 %0, [%1];" : "=r"(value) : "l"(from) : "memory");
  return value;
}

DEVICE void store_release(u32* to, u32 value) {
  asm volatile("st.release.gpu.global.u32 [%0], %1;" ::"l"(to), "r"(value) : "memory");
}

DEVICE void count_release(u32* counter) { asm volatile("red.release.gpu.global.add.u32 [%0], 1;" ::"l"(counter) : "memory"); }

DEVICE void add_atomically(float* to, float4 v, bool wanted) {
#if __CUDA_ARCH__ >= 900
  asm volatile("{ .reg .pred p; setp.ne.s32 p, %5, 0; @p red.relaxed.gpu.global.add.v4.f32 [%0], {%1, %2, %3, %4}; }"
               :: "l"(to), "f"(v.x), "f"(v.y), "f"(v.z), "f"(v.w), "r"(int(wanted)));
#else
  if (wanted) atomicAdd(to, v.x), atomicAdd(to + 1, v.y), atomicAdd(to + 2, v.z), atomicAdd(to + 3, v.w);
#endif
}
