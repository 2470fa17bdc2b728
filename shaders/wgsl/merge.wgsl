// Merges the partial results of split tiles, and of their shared prefixes.
//
// A tile's rows are cut into units of 32 columns, which its parts' workgroups share out. A team of 8 threads takes a
// unit; where there are few units, several teams take different parts of one and join in a fixed order.
#include "shared/prelude.wgsl"
#include "shared/item.wgsl"
#include "shared/results.wgsl"
#set ahead = 4
#include "shared/partial.wgsl"

const TEAMS = THREADS / 8;
const ROW_UNITS = (VALUE_DIM + 31) / 32;

var<workgroup> exchange: array<Partial, THREADS>;

fn joined(a: Partial, b: Partial) -> Partial {
  var state = a.state;
  let shares = merge(&state, b.state);
  return Partial(a.out * shares.x + b.out * shares.y, state);
}

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) group: vec3<u32>, @builtin(local_invocation_index) index: u32) {
  let thread = i32(index);
  let item = load_item(p.first_work + i32(group.x), thread);
  if ((item.flags & (MERGED | PREFIX)) != MERGED) {
    return;
  }
  let each = ceil_div(item.rows * ROW_UNITS, item.parts);
  let end = min((item.part + 1) * each, item.rows * ROW_UNITS);
  var ways = 1;
  while (2 * ways * each <= TEAMS && 4 * ways < item.parts * p.cuts + item.prefix_parts) {
    ways *= 2;
  }
  let way = (thread >> 3u) & (ways - 1);
  let halvings = firstTrailingBit(u32(ways));

  for (var first = item.part * each; first < end; first += TEAMS >> halvings) {
    let unit = first + (thread >> (3u + halvings));
    let r = div(unit, ROW_UNITS);
    let column = (unit - r * ROW_UNITS) * 32 + (thread & 7) * 4;
    let live = unit < end && column < VALUE_DIM;
    var sum = Partial(vec4(0.0), EMPTY);
    if (live) {
      sum = take(sum, item.slot + r, item.slot_step, item.parts * p.cuts, way, ways, column);
    }
    #if sharing
    if (live && item.prefix_parts > 0) {
      let t = (item.prefix_rows - 1 - item.prefix_row - r) / p.tile_rows;
      let rows = tile_rows(item.prefix_rows, t);
      let step = rows.end - rows.begin;
      let tile_slot = (item.prefix_slot + t * p.tile_rows * item.prefix_parts) * p.heads + item.head * item.prefix_parts * step;
      sum = take(sum, tile_slot + item.prefix_row + r - rows.begin, step, item.prefix_parts, way, ways, column);
    }
    #endif
    for (var reach = ways >> 1u; reach > 0; reach >>= 1u) {
      if (way >= reach && way < 2 * reach) {
        exchange[thread] = sum;
      }
      workgroupBarrier();
      if (way < reach) {
        sum = joined(sum, exchange[thread + 8 * reach]);
      }
    }
    if (live && way == 0) {
      finish_partial(item, r, column, sum);
    }
    workgroupBarrier();
  }
}
