// Copies `capacity` words of a small tensor into the workspace.
#include "shared/prelude.wgsl"

@compute @workgroup_size(THREADS)
fn main(@builtin(global_invocation_id) id: vec3<u32>) {
  let n = u32(p.first_work * THREADS) + id.x;
  if (n < u32(p.capacity)) {
    sink[n] = bitcast<i32>(source_bits(source_row(0, 0, 0) + n));
  }
}
