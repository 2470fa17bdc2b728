// Adds up the partial gradients of split tiles, in a fixed order. A tile's parts share out its elements.
#include "shared/prelude.wgsl"
#include "shared/item.wgsl"
#include "shared/gradients.wgsl"

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) group: vec3<u32>, @builtin(local_invocation_index) thread: u32) {
  let item = load_item(p.first_work + i32(group.x), i32(thread));
  if ((item.flags & MERGED) == 0u) {
    return;
  }
  #for name in ["first", "second"] if name in has
  {
    const RUNS = max(({{ name | upper }}_END - {{ name | upper }}_BEGIN + 3) / 4, 0);
    for (var n = item.part * THREADS + i32(thread); n < item.rows * RUNS; n += item.parts * THREADS) {
      let r = div(n, max(RUNS, 1));
      let column = {{ name | upper }}_BEGIN + (n - r * RUNS) * 4;
      var sum = vec4(0.0);
      for (var part = 0; part < item.parts * p.cuts; part++) {
        sum += bitcast<vec4<f32>>(workspace[{{ name }}_partial(u32(item.slot + part * item.slot_step + r), column)]);
      }
      finish_{{ name }}(item, r, column, sum);
    }
  }
  #endfor
}
