// Merges two (out, lse) states that the caller holds.
#include "shared/prelude.wgsl"
#include "shared/rows.wgsl"
#include "shared/state.wgsl"

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) group: vec3<u32>, @builtin(local_invocation_index) thread: u32) {
  let quad = quad_of(group.x, i32(thread), QUADS, 1);
  if (!quad.live) {
    return;
  }
  var state = state_of_logit(lse_a_bits(lse_a_row(quad.batch, quad.token, quad.head)));
  let shares = merge(&state, state_of_logit(lse_b_bits(lse_b_row(quad.batch, quad.token, quad.head))));
  var sum = vec4(0.0);
  // A state that saw no key may hold anything.
  #for side, share in [("out_a", "shares.x"), ("out_b", "shares.y")]
  if ({{ share }} != 0.0) {
    sum += {{ share }} * {{ side }}_load({{ side }}_row(quad.batch, quad.token, quad.head), quad.column, VALUE_DIM);
  }
  #endfor
  out_store(out_row(quad.batch, quad.token, quad.head), quad.column, VALUE_DIM, sum);
  #if "lse" in has
  if (quad.column == 0) {
    lse[lse_row(quad.batch, quad.token, quad.head)] = log_sum_bits(state);
  }
  #endif
}
