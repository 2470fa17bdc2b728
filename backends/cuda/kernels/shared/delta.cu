// Writes each query row's statistics, and clears its sums of dQ and the main kernel's counter. Eight threads share a row.
#include "shared/progress.cuh"
#include "shared/rows.cuh"
#include "shared/statistics.cuh"

KERNEL(HELPER_THREADS)
run(const Params p, const View dout, const View out, const View lse, const View dlse, const View statistics,
    const View dq_sums, const View arrivals) {
  await_stream();
  if (arrivals && blockIdx.x == 0 && threadIdx.x == 0) progress_of(arrivals).claimed = 0;
  const Quad quad(p, 8);
  const i64 index = query_index(p, quad.batch, quad.token, quad.head);
  float product = 0.f, peak = 0.f;
  UNROLL for (int first = 0; first < VALUE_DIM; first += 32) {
    if (!quad.live || first + quad.column >= VALUE_DIM) continue;
    const float4 g = dout.load4(quad.in(dout), first + quad.column, VALUE_DIM);
    const float4 o = out.load4(quad.in(out), first + quad.column, VALUE_DIM);
    // The gradient of a row that came out as zero may hold anything.
    auto add = [&](float g, float o) { product = o == 0.f ? product : fmaf(g, o, product), peak = fmaxf(peak, fabsf(g)); };
    add(g.x, o.x), add(g.y, o.y), add(g.z, o.z), add(g.w, o.w);
  }
  UNROLL for (int reach = 1; reach < 8; reach *= 2) {
    product += __shfl_xor_sync(WHOLE_WARP, product, reach);
    peak = fmaxf(peak, __shfl_xor_sync(WHOLE_WARP, peak, reach));
  }
  if (!quad.live) return;
  if (quad.column == 0) {
    const float of_lse = dlse ? *quad.in<float>(dlse) : 0.f;
    statistics.at<Statistics>(index) = {*quad.in<float>(lse), product - of_lse, fmaxf(peak, fabsf(of_lse)), 0};
  }
  for (int column = quad.column; column < SUMS_WIDTH; column += 32) {
    *reinterpret_cast<float4*>(sums_of_row(dq_sums, index) + column / 16 * RUN_STEP + column % 16) = {};
  }
}
