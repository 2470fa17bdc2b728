// Where the workspace is coherent across workgroups, the last of a tile's parts to finish merges them all, in a fixed
// order. That saves a dispatch.
#set ahead = 12
#include "shared/partial.wgsl"

var<workgroup> earlier_parts: u32;

fn merge_parts(item: Item, work: i32) {
  const QUADS = (VALUE_DIM + 3) / 4;
  let counter = 2 * (work - item.part * p.heads);
  storageBarrier();
  if (thread == 0) {
    earlier_parts = atomicAdd(&arrivals[counter], 1u);
  }
  if (workgroupUniformLoad(&earlier_parts) != u32(item.parts - 1)) {
    return;
  }
  storageBarrier();
  for (var n = thread; n < item.rows * QUADS; n += THREADS) {
    let r = div(n, QUADS);
    let column = (n - r * QUADS) * 4;
    finish_partial(item, r, column, take(Partial(vec4(0.0), EMPTY), item.slot + r, item.slot_step, item.parts, 0, 1, column));
  }
  if (thread == 0) {
    atomicStore(&arrivals[counter], 0u);
  }
}
