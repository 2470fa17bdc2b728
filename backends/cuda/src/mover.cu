// Copies, converts, adds or clears the rows of a [batch, tokens, heads, width] tensor. A warp takes a row.
using i64 = long long;

struct Side {
  char* data;
  // Which token each step takes, if not all in order.
  const int* index;
  // In elements, between sequences, tokens and heads.
  i64 strides[3];
  int tokens;
  int format;

  // The element at which a row starts, or -1 if the index names no token.
  __device__ i64 row(i64 batch, int step, int head) const {
    const int token = index ? index[step] : step;
    return token < 0 || token >= tokens ? -1 : batch * strides[0] + token * strides[1] + head * strides[2];
  }

  __device__ float load(i64 at) const;
  __device__ void store(i64 at, float value) const;
};

constexpr int F16 = 0, BF16 = 1, F32 = 2;
constexpr int LANES = 32, RUN = 4;

__device__ float Side::load(i64 at) const {
  if (format == F32) return reinterpret_cast<const float*>(data)[at];
  const unsigned short bits = reinterpret_cast<const unsigned short*>(data)[at];
  float value = __uint_as_float(unsigned(bits) << 16);
  if (format == F16) asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
  return value;
}

__device__ void Side::store(i64 at, float value) const {
  if (format == F32) {
    reinterpret_cast<float*>(data)[at] = value;
    return;
  }
  unsigned short bits;
  if (format == BF16) asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(bits) : "f"(value));
  else asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(value));
  reinterpret_cast<unsigned short*>(data)[at] = bits;
}

extern "C" __global__ void run(const Side from, const Side to, const int rows, const int steps, const int heads,
                               const int width, const int add) {
  const int row = blockIdx.x * blockDim.y + threadIdx.y;
  if (row >= rows) return;
  const int head = row % heads, step = row / heads % steps, batch = row / heads / steps;
  const i64 source = from.data ? from.row(batch, step, head) : 0, target = to.row(batch, step, head);
  if (source < 0 || target < 0) return;
  for (int first = threadIdx.x; first < width; first += RUN * LANES) {
    // All loads come before the first store, so that they are in flight together.
    float values[RUN], old[RUN];
#pragma unroll
    for (int n = 0; n < RUN; n++) {
      const int column = first + n * LANES;
      values[n] = from.data && column < width ? from.load(source + column) : 0.f;
      old[n] = add && column < width ? to.load(target + column) : -0.f;
    }
#pragma unroll
    for (int n = 0; n < RUN; n++) {
      if (first + n * LANES < width) to.store(target + first + n * LANES, values[n] + old[n]);
    }
  }
}
