// What the backward pass keeps for each query and head, head by head.
#pragma once
#include "shared/view.cuh"

struct __align__(16) Statistics {
  float lse;
  // dout·out - dlse
  float delta;
  // The largest magnitude in the row of dout and in dlse.
  float peak;
  // In deterministic mode, for the first row of a tile: the key up to which its dQ has been added.
  u32 turn;
};

// dQ's f32 sums lie in runs of 16 columns, each in the order in which a warp's lanes hold them. Two rows take turns, so
// that a warp adds to whole cache lines.
constexpr int SUMS_WIDTH = ceil_div(HEAD_DIM, 16) * 16, RUN_STEP = 32;

DEVICE float* sums_of_row(const View& dq_sums, i64 index) {
  return &dq_sums.at<float>((index & ~1ll) * SUMS_WIDTH + (index & 1) * 16);
}

// A row of partial gradients is dK, then dV.
constexpr int DV_START = ceil_div(HEAD_DIM, 4) * 4, GRADIENTS_WIDTH = DV_START + ceil_div(VALUE_DIM, 4) * 4;

DEVICE i64 query_index(const Params& p, int sequence, int token, int head) {
  const i64 queries = TRANSPOSED ? p.keys : p.queries;
  return (p.packed ? head : i64(head) * p.batch + sequence) * queries + token;
}
