// One workgroup for each head sums the gradient of its sink over all rows, in a fixed order.
#include "shared/prelude.wgsl"
#include "shared/state.wgsl"
#include "shared/statistics.wgsl"

var<workgroup> sums: array<f32, THREADS>;

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) group: vec3<u32>, @builtin(local_invocation_index) index: u32) {
  let thread = i32(index);
  let head = p.first_work + i32(group.x);
  let sink = state_of_logit(sinks_bits(sinks_row(0, 0, head)));
  var sum = 0.0;
  for (var n = thread; n < select(p.batch, 1, p.packed != 0u) * p.queries; n += THREADS) {
    let row = bitcast<vec4<f32>>(statistics[query_index(0, n, head)]);
    sum -= sink.sum * exp2(min(sink.top - row.x, 0.0) * LOG2_E) * row.y;
  }
  for (var reach = THREADS / 2; reach > 0; reach /= 2) {
    if (thread / reach == 1) {
      sums[thread] = sum;
    }
    workgroupBarrier();
    if (thread < reach) {
      sum += sums[thread + reach];
    }
  }
  if (thread == 0) {
    let at = dsinks_row(0, 0, head);
    dsinks[at] = bitcast<u32>(sum{{ " + dsinks_get(at)" if accumulate else "" }});
  }
}
