// Writes each query row's statistics. Eight threads share a row.
#include "shared/prelude.wgsl"
#include "shared/rows.wgsl"
#include "shared/state.wgsl"
#include "shared/statistics.wgsl"

var<workgroup> shares: array<vec2<f32>, THREADS>;

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) group: vec3<u32>, @builtin(local_invocation_index) thread: u32) {
  let quad = quad_of(group.x, i32(thread), 8, p.heads_per_kv);
  var products = vec4(0.0);
  var peaks = vec4(0.0);
  if (quad.live) {
    #for first in range(0, value_dim, 32)
    {
      let gradient = dout_load(dout_row(quad.batch, quad.token, quad.head), {{ first }} + quad.column, VALUE_DIM);
      let result = out_load(out_row(quad.batch, quad.token, quad.head), {{ first }} + quad.column, VALUE_DIM);
      // The gradient of a row that came out as zero may hold anything.
      products += select(gradient * result, vec4(0.0), result == vec4(0.0));
      peaks = max(peaks, abs(gradient));
    }
    #endfor
  }
  shares[thread] = vec2(dot(products, vec4(1.0)), max(max(peaks.x, peaks.y), max(peaks.z, peaks.w)));
  workgroupBarrier();
  if (quad.live && quad.column == 0) {
    let of_lse = {{ "dlse_get(dlse_row(quad.batch, quad.token, quad.head))" if "dlse" in has else "0.0" }};
    var sum = vec2(-of_lse, abs(of_lse));
    for (var other = thread; other < thread + 8u; other++) {
      sum = vec2(sum.x + shares[other].x, max(sum.y, shares[other].y));
    }
    // A row that saw nothing gets an lse under which every probability is 0.
    let bits = lse_bits(lse_row(quad.batch, quad.token, quad.head));
    let finite = select(bits, bitcast<u32>(-LOWEST), bits == MINUS_INFINITY);
    statistics[query_index(quad.batch, quad.token, quad.head)] = vec4(finite, bitcast<vec2<u32>>(sum), 0u);
  }
}
