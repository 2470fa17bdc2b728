// The two 8-bit types of a cache.
#pragma once
#include "ptx/scalar.cuh"

constexpr bool QUANTISED = E4M3 || I8;

// The even or the odd bytes of a word, exactly, as a pair of the kernel's 16-bit type.
DEVICE u32 widen_bytes(u32 word, bool odd) {
  if (I8) {
    // The low seven bits as a mantissa, less the sign bit as one.
    constexpr u32 BASE = BF16 ? 0x43004300 : 0x64006400, MINUS_ONE = BF16 ? 0xbf80bf80 : 0xbc00bc00;
    const u32 low = odd ? word >> 8 : word;
    return fma_pairs((low & 0x00800080) | BASE, MINUS_ONE, (low & 0x007f007f) | BASE);
  }
#if __CUDA_ARCH__ >= 890
  const u32 halves = widen_e4m3(permute_bytes(word, 0, 0x3120) >> 16 * odd);
  if (!BF16) return halves;
  return permute_bytes(__float_as_uint(widen(halves, false)), __float_as_uint(widen(halves >> 16, false)), 0x7632);
#else
  // The exponent and the mantissa, times what makes up for the other bias. Where they are all ones, a carry adds NaN.
  const u32 high = odd ? word : word << 8, magnitudes = BF16 ? high >> 4 & 0x07f007f0 : high >> 1 & 0x3f803f80;
  const u32 nan = permute_bytes((word & 0x7f7f7f7f) + 0x01010101, 0, odd ? 0xbb99 : 0xaa88);
  return fma_pairs(magnitudes, (high & 0x80008000) | (BF16 ? 0x7b807b80 : 0x5c005c00), nan);
#endif
}

// The nearest byte.
DEVICE u32 quantise(float value) {
  if (I8) return clamp(__float2int_rn(value), -128, 127) & 0xff;
  const float size = fminf(fabsf(value), 448.f);
  const u32 bits = __float_as_uint(size), normal = ((bits + 0x7ffff + (bits >> 20 & 1)) >> 20) - 120 * 8;
  return value != value ? 0x7f : (size < 0x1p-6f ? __float2int_rn(size * 512.f) : normal) | (__float_as_uint(value) >> 24 & 0x80);
}
