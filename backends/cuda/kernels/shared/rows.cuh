// For kernels that give each four elements of each row a thread.
#pragma once
#include "shared/view.cuh"

struct Quad {
  int batch, token, head, column;
  bool live;

  DEVICE explicit Quad(const Params& p) {
    constexpr int QUADS = ceil_div(VALUE_DIM, 4), ROWS = HELPER_THREADS / QUADS;
    const int row = blockIdx.x * ROWS + threadIdx.x / QUADS, heads = p.heads * p.members;
    batch = row / heads / p.tokens;
    token = row / heads % p.tokens;
    head = row % heads;
    column = threadIdx.x % QUADS * 4;
    live = threadIdx.x < ROWS * QUADS && batch < p.batches;
  }

  template <class T = char>
  DEVICE T* in(const View& tensor) const {
    return tensor.row<T>(batch, token, head);
  }
};
