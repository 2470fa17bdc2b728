// Turns the f32 sums of dQ into the caller's tensor. Eight threads share a row.
#include "shared/rows.cuh"
#include "shared/statistics.cuh"

KERNEL(HELPER_THREADS) run(const Params p, const View dq, const View records, const View dq_sums) {
  await_stream();
  const Quad quad(p, 8);
  if (!quad.live) return;
  // The records are those of the transposed pass, whose keys are the queries.
  const bool bad = LISTED && record_of(p, records, quad, &Record::new_token).flags & BAD;
  const float2* sums = reinterpret_cast<float2*>(sums_of_row(dq_sums, query_index(p, quad.batch, quad.token, quad.head)));
  UNROLL for (int first = 0; first < HEAD_DIM; first += 32) {
    const int column = first + quad.column, at = column / 16 * (RUN_STEP / 2) + column % 8 + column / 8 % 2;
    if (column >= HEAD_DIM) continue;
    const float2 low = sums[at], high = sums[at + 2];
    float4 value = float4{low.x, low.y, high.x, high.y} * (bad ? p.nan : p.scale);
    if (ACCUMULATE) value = value + dq.load4(quad.in(dq), column, HEAD_DIM);
    dq.store4(quad.in(dq), column, HEAD_DIM, value);
  }
}
