// Merges the partial results of split tiles, and of their shared prefixes.
//
// A tile's rows are cut into units of 32 columns, which its parts' workgroups share out. A team of 8 threads takes a
// unit; where there are few units, several teams take different parts of one and join in a fixed order.
#include "shared/prelude.wgsl"
#include "shared/item.wgsl"
#include "shared/results.wgsl"

const TEAMS = THREADS / 8;
const ROW_UNITS = (VALUE_DIM + 31) / 32;

struct Partial {
  out: vec4<f32>,
  state: State,
}

var<workgroup> exchange: array<Partial, THREADS>;

fn joined(a: Partial, b: Partial) -> Partial {
  var state = a.state;
  let shares = merge(&state, b.state);
  return Partial(a.out * shares.x + b.out * shares.y, state);
}

// Joins every `ways`-th part from `way` on, whose slots lie `step` apart.
fn take(before: Partial, slot: i32, step: i32, parts: i32, way: i32, ways: i32, column: i32) -> Partial {
  var sum = before;
  for (var part = way; part < parts; part += 4 * ways) {
    #for n in range(4)
    let at{{ n }} = u32(slot + min(part + {{ n }} * ways, parts - 1) * step);
    let state{{ n }} = bitcast<vec4<f32>>(workspace[p.states_at + at{{ n }}]);
    let out{{ n }} = bitcast<vec4<f32>>(workspace[p.partials_at + at{{ n }} * PARTIAL_RUNS + u32(column) / 4u]);
    #endfor
    let tops = vec4({% for n in range(4) %}state{{ n }}.x, {% endfor %});
    let top = max(max(sum.state.top, max(tops.x, tops.y)), max(tops.z, tops.w));
    let all = vec4({% for n in range(4) %}state{{ n }}.y, {% endfor %}) * exp2((tops - top) * LOG2_E);
    let theirs = select(vec4(0.0), all, (part + vec4(0, 1, 2, 3) * ways) < vec4(parts));
    let own = sum.state.sum * exp2((sum.state.top - top) * LOG2_E);
    let state = State(top, own + theirs.x + theirs.y + theirs.z + theirs.w);
    let shares = theirs * reciprocal(state.sum);
    sum = Partial(sum.out * (own * reciprocal(state.sum)){% for n in range(4) %} + out{{ n }} * shares[{{ n }}]{% endfor %}, state);
  }
  return sum;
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
      out_store(out_row_of(item, r), column, VALUE_DIM, sum.out * finish_row(item, r, sum.state, column == 0));
    }
    workgroupBarrier();
  }
}
