// For kernels that give each row a few threads; by default one for every four elements.
#pragma once
#include "shared/view.cuh"

struct Quad {
  int batch, token, head, column;
  bool live;

  DEVICE explicit Quad(const Params& p, u32 threads = ceil_div(VALUE_DIM, 4)) {
    const u32 rows = HELPER_THREADS / threads, row = blockIdx.x * rows + threadIdx.x / threads, heads = p.heads * p.members;
    batch = row / heads / p.tokens;
    token = row / heads % p.tokens;
    head = row % heads;
    column = threadIdx.x % threads * 4;
    live = threadIdx.x < rows * threads && batch < p.batches;
  }

  template <class T = char>
  DEVICE T* in(const View& tensor) const {
    return tensor.row<T>(batch, token, head);
  }
};

// The record of the sequence that a token belongs to. `start` is the member that holds a record's first token.
DEVICE const Record& record_of(const Params& p, const View& records, const Quad& quad, int Record::*start) {
  if (!p.packed) return records.at<Record>(quad.batch + 1);
  int low = 0, high = p.batch + 1;
  while (low < high) {
    const int middle = (low + high + 1) / 2;
    if (records.at<Record>(middle).*start <= quad.token) low = middle;
    else high = middle - 1;
  }
  return records.at<Record>(low);
}
