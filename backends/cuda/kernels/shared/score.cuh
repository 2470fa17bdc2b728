// From a product q·k to a score, and the dropout mask.
#pragma once
#include "shared/quantised.cuh"
#include "shared/view.cuh"

// Without any of these, the scale is left for the exponential's own multiply.
constexpr bool SCALED_EARLY = SOFTCAP || ALIBI || BIASED || QUANTISED || UNORDERED;

// The tensors that scores and results depend on besides Q, K and V. The workspace holds the mask.
struct Terms {
  const View &slopes, &bias, &workspace;
  const View *k_scale, *v_scale;
};

// What multiplies the elements of an 8-bit cache.
DEVICE float scale_of(const View* scales, const Item& item) {
  return QUANTISED && *scales ? *scales->row<float>(item.sequence, 0, item.head) : 1.f;
}

// Above this many binary orders, rounding a row's maximum or lse to them would spoil the exponent.
constexpr float PRECISE_TOP = 512.f;

// The hardware's tanh has 11 bits, which is too few once multiplied by a cap of 50.
DEVICE float precise_tanh(float x) {
  const float square = x * x;
  const float near_zero = x + x * square * (-1.f / 3 + square * (2.f / 15 - square * (17.f / 315)));
  return fabsf(x) < 0.2f ? near_zero : 1.f - __fdividef(2.f, fast_exp2(fminf(x, 20.f) * (2 * LOG2_E)) + 1.f);
}

// The score before ALiBi.
DEVICE float capped(const Params& p, float product) {
  return SOFTCAP ? p.softcap * precise_tanh(product * p.scale * fast_reciprocal(p.softcap)) : product * p.scale;
}

DEVICE float with_alibi(float score, float slope, int distance) {
  return ALIBI ? score - slope * float(abs(distance)) : score;
}

// The minimum of the bias's dtype is a mask, and in f32 so is that of bf16.
DEVICE float with_bias(float score, float bias, Format format) {
  return bias <= (format == AS_F16 ? -65504.f : -0x1.fep127f) ? -INFINITE : score + bias;
}

DEVICE u32 mix(u32 x) {
  x = (x ^ (x >> 16)) * 0x7feb352du;
  x = (x ^ (x >> 15)) * 0x846ca68bu;
  return x ^ (x >> 16);
}

// The load is neither volatile nor a clobber, so that a loop makes it once.
DEVICE u64 seed(const Params& p) {
  u64 value = u64(p.seed_high) << 32 | p.seed_low;
  asm("{ .reg .pred p; setp.ne.u32 p, %1, 0; @p ld.global.u64 %0, [%0]; }" : "+l"(value) : "r"(p.seed_in_memory));
  return value;
}

DEVICE u32 query_hash(const Params& p, int sequence, int head, int query) {
  return mix(mix(mix(mix(u32(seed(p))) + sequence) + p.head_offset + head) + p.query_offset + query);
}

DEVICE u32 key_hash(const Params& p, int key) { return mix(mix(u32(seed(p) >> 32) ^ 0x9e3779b9u) + p.key_offset + key); }

DEVICE bool dropped(const Params& p, u32 query, u32 key) { return DROPOUT && mix(query ^ key) < p.dropout_threshold; }
