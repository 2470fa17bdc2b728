// One block for each head sums the gradient of its sink over all rows, in a fixed order.
#include "shared/statistics.cuh"

KERNEL(HELPER_THREADS) run(const Params p, const View sinks, const View dsinks, const View statistics) {
  await_stream();
  __shared__ float sums[HELPER_THREADS];
  const Statistics* rows = &statistics.at<Statistics>(query_index(p, 0, 0, blockIdx.x));
  const float sink = sinks.at<float>(blockIdx.x);
  float sum = 0.f;
  for (int n = threadIdx.x; n < (p.packed ? 1 : p.batch) * p.queries; n += HELPER_THREADS) {
    if (rows[n].lse != -INFINITE) sum -= fast_exp2((sink - rows[n].lse) * LOG2_E) * rows[n].delta;
  }
  for (int reach = HELPER_THREADS / 2; reach > 0; reach /= 2) {
    if (threadIdx.x / reach == 1) sums[threadIdx.x] = sum;
    __syncthreads();
    if (threadIdx.x < reach) sum += sums[threadIdx.x + reach];
  }
  if (threadIdx.x == 0) dsinks.at<float>(blockIdx.x) = sum + (ACCUMULATE ? dsinks.at<float>(blockIdx.x) : 0.f);
}
