// Number formats and single instructions. NVRTC brings no headers, so these are all there is.
#pragma once

using u16 = unsigned short;
using u64 = unsigned long long;
using i64 = long long;

#define DEVICE __device__ __forceinline__
#define UNROLL _Pragma("unroll")
#define ROLLED _Pragma("unroll 1")
#define KERNEL(...) extern "C" __global__ void __launch_bounds__(__VA_ARGS__)
#define INFINITE __int_as_float(0x7f800000)

constexpr float LOG2_E = 1.4426950408889634f;
constexpr float LARGEST = 3.4028234663852886e38f;
constexpr u32 WHOLE_WARP = 0xffffffff;

DEVICE constexpr int ceil_div(int a, int b) { return (a + b - 1) / b; }
DEVICE int clamp(int x, int low, int high) { return min(max(x, low), high); }

DEVICE int lane() { return threadIdx.x % 32; }
// Tells the compiler that a warp's lanes agree. The whole warp has to call it, and so `warp_index` too.
DEVICE int uniform(int x) { return __shfl_sync(WHOLE_WARP, x, 0); }
DEVICE int warp_index() { return uniform(threadIdx.x / 32); }

DEVICE float fast_exp2(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

DEVICE float fast_reciprocal(float x) {
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

// Two floats as one word of the kernel's 16-bit type, the first in the low half.
DEVICE u32 pack(float low, float high) {
  u32 word;
  asm("cvt.rn." ELEMENT "x2.f32 %0, %1, %2;" : "=r"(word) : "f"(high), "f"(low));
  return word;
}

DEVICE float widen(u16 bits, bool bf16) {
  float value;
  asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
  return bf16 ? __uint_as_float(u32(bits) << 16) : value;
}

// Two e4m3 as two f16. Needs sm_89.
DEVICE u32 widen_e4m3(u16 pair) {
  u32 halves;
  asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(halves) : "h"(pair));
  return halves;
}

// Each hexadecimal digit of `selector` picks one of the eight bytes, or with 8 added, that byte's top bit eight times.
DEVICE u32 permute_bytes(u32 a, u32 b, u32 selector) {
  asm("prmt.b32 %0, %0, %1, %2;" : "+r"(a) : "r"(b), "r"(selector));
  return a;
}

// a * b + c in both halves of words of the kernel's 16-bit type.
DEVICE u32 fma_pairs(u32 a, u32 b, u32 c) {
  asm("fma.rn." ELEMENT "x2 %0, %0, %1, %2;" : "+r"(a) : "r"(b), "r"(c));
  return a;
}

// Waits until earlier work on the stream has finished, and lets the next kernel start up behind this one.
DEVICE void await_stream() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}
