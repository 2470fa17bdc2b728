// A tensor as a kernel argument.
#pragma once
#include "ptx/scalar.cuh"

enum Format : u32 { AS_F16, AS_BF16, AS_F32, AS_BYTES };

// Strides count bytes. An absent tensor has no data.
struct View {
  char* data;
  i64 batch_stride;
  i64 head_stride;
  u32 token_stride;
  Format format;

  DEVICE explicit operator bool() const { return data != nullptr; }

  template <class T = char>
  DEVICE T* row(int batch, int token, int head) const {
    return reinterpret_cast<T*>(data + batch * batch_stride + head * head_stride + u64(u32(token)) * token_stride);
  }

  // An element of a tensor that has one axis.
  template <class T = int>
  DEVICE T& at(i64 index) const {
    return reinterpret_cast<T*>(data)[index];
  }

  // A part of the workspace.
  template <class T>
  DEVICE T* part(u32 start) const {
    return reinterpret_cast<T*>(data + u64(start) * 16);
  }

  DEVICE float load(const char* row, int e) const {
    if (format == AS_F32) return reinterpret_cast<const float*>(row)[e];
    return widen(reinterpret_cast<const u16*>(row)[e], format == AS_BF16);
  }

  // Elements e to e + 3 of a row of `width`; 0 past its end.
  DEVICE float4 load4(const char* row, int e, int width) const {
    if (!ALIGNED) {
      auto one = [&](int n) { return e + n < width ? load(row, e + n) : 0.f; };
      return {one(0), one(1), one(2), one(3)};
    }
    if (format == AS_F32) return *reinterpret_cast<const float4*>(row + 4 * e);
    const uint2 w = *reinterpret_cast<const uint2*>(row + 2 * e);
    const bool bf16 = format == AS_BF16;
    return {widen(w.x, bf16), widen(w.x >> 16, bf16), widen(w.y, bf16), widen(w.y >> 16, bf16)};
  }

  // A result is f32 or has the kernel's own 16-bit type.
  DEVICE void store(char* row, int e, float value) const {
    if (format == AS_F32) reinterpret_cast<float*>(row)[e] = value;
    else reinterpret_cast<u16*>(row)[e] = pack(value, 0.f);
  }

  // Those of elements e and e + 1 that lie inside a row of `width`.
  DEVICE void store2(char* row, int e, int width, float first, float second) const {
    if (e >= width) return;
    if (ALIGNED && format == AS_F32) *reinterpret_cast<float2*>(row + 4 * e) = {first, second};
    else if (ALIGNED) *reinterpret_cast<u32*>(row + 2 * e) = pack(first, second);
    else store(row, e, first);
    if (!ALIGNED && e + 1 < width) store(row, e + 1, second);
  }

  DEVICE void store4(char* row, int e, int width, float4 v) const {
    if (!ALIGNED) {
      const float values[] = {v.x, v.y, v.z, v.w};
      UNROLL for (int n = 0; n < 4; n++) {
        if (e + n < width) store(row, e + n, values[n]);
      }
    } else if (format == AS_F32) {
      *reinterpret_cast<float4*>(row + 4 * e) = v;
    } else {
      *reinterpret_cast<uint2*>(row + 2 * e) = {pack(v.x, v.y), pack(v.z, v.w)};
    }
  }
};

DEVICE float4 operator*(float4 v, float s) { return {v.x * s, v.y * s, v.z * s, v.w * s}; }
DEVICE float4 operator+(float4 a, float4 b) { return {a.x + b.x, a.y + b.y, a.z + b.z, a.w + b.w}; }
