// Gradients on cooperative matrices.
//
// Each subgroup keeps its rows of both inputs, and its slice of the gradients, in matrix registers. STEP columns at a
// time, S and dP pass through the scratch areas to the lane that owns their row, and come back as f16 dS and P.
//
// Gradients can be far smaller than f16 allows, so dO is multiplied by a power of two, the gain, that brings its largest
// element near 1: each row's own, or transposed the largest of all the columns. As in the forward kernel, a bf16 tile
// whose numbers stray too far from f16's range is declined.
#include "shared/prelude.wgsl"
#include "shared/item.wgsl"
#include "shared/keys.wgsl"
#include "shared/gradients.wgsl"
#include "shared/backward.wgsl"
#include "matrix/memory.wgsl"
#include "matrix/staging.wgsl"
#from "matrix/macros.wgsl" import adder, loader, multiplier, repeat, round_blocks

#set blocks, step_blocks = rows // matrix, tile.step // matrix
#set depth, width = (head_dim + matrix - 1) // matrix, (value_dim + matrix - 1) // matrix
#set first_blocks = ((head_dim + 15) // 16 + slices - 1) // slices * 16 // matrix
#set second_blocks = ((value_dim + 15) // 16 + slices - 1) // slices * 16 // matrix
#set own_runs = tile.step // 4 // (lanes // rows)
#set bf16 = dtype == "bf16"
// P is lifted by this many binary orders, and dS by the gain and this factor.
const LIFT = 10.0;
const GRADIENT_LIFT = 16.0;

var<private> queries: array<array<Left, {{ depth }}>, {{ blocks }}>;
var<private> douts: array<array<Left, {{ width }}>, {{ blocks }}>;
var<private> products: array<array<Sums, {{ step_blocks }}>, {{ blocks }}>;
var<private> first_sums: array<array<Sums, {{ first_blocks }}>, {{ blocks }}>;
var<private> second_sums: array<array<Sums, {{ second_blocks }}>, {{ blocks }}>;
// Each column's lse, then each one's delta.
var<workgroup> numbers: array<f32, 2 * KEYS>;
// The bits of the largest magnitudes in the four operands as converted, and in dO as it is.
var<workgroup> largest: array<atomic<u32>, 8>;

fn gain_for(peak: f32) -> f32 {
  return bitcast<f32>((253u - clamp(bitcast<u32>(peak) >> 23u, 1u, 252u)) << 23u);
}

fn row_gain(item: Item, r: i32) -> f32 {
  return {{ "1.0" if transposed else "gain_for(own_of(item, Interval(), r).statistics.z)" }};
}

{{ loader("load_queries", "queries", "q", "HEAD_DIM", depth, "q_peak", "1.0") }}
{{ loader("load_douts", "douts", "dout", "VALUE_DIM", width, "dout_peak", "row_gain(item, r)") }}
{{ multiplier("multiply_keys", "queries", "key", depth) }}
{{ multiplier("multiply_values", "douts", "value", width) }}
{{ adder("add_keys", "first_sums", "key", first_blocks, "min(FIRST_BEGIN / SIDE + j, " ~ (depth - 1) ~ ")", 0) }}
#if transposed
{{ adder("add_values", "second_sums", "value", second_blocks, "min(SECOND_BEGIN / SIDE + j, " ~ (width - 1) ~ ")", 1) }}
#endif

fn column_gain(item: Item, columns: Interval) -> f32 {
  var peak = 0.0;
  for (var member = 0; member < p.members; member++) {
    for (var column = columns.begin + thread; column < columns.end; column += THREADS) {
      peak = max(peak, column_statistics(item, columns, Turn(0, member), column).z);
    }
  }
  atomicMax(&largest[4], bitcast<u32>(peak));
  workgroupBarrier();
  return gain_for(bitcast<f32>(atomicLoad(&largest[4])));
}

fn take_step(item: Item, own: Own, turn: Turn, step: i32, gain: f32) {
  multiply_keys(step, 0);
  multiply_values(step, 1);
  subgroupBarrier();
  #for n in range(own_runs)
  {
    let column = step * STEP + own_run({{ n }}) * 4;
    #if transposed
    let lse = vec4({% for e in range(4) %}numbers[column + {{ e }}], {% endfor %});
    let delta = vec4({% for e in range(4) %}numbers[KEYS + column + {{ e }}], {% endfor %});
    #else
    let lse = own.statistics.xxxx;
    let delta = own.statistics.yyyy * gain;
    #endif
    let dp = outgoing_get(own_at({{ n }}) + AREA){{ "" if bf16 else " * gain" }};
    let terms = terms_of(item, own, turn, turn.tile * KEYS + column, outgoing_get(own_at({{ n }})), dp, lse, delta, LIFT);
    incoming_put(own_at({{ n }}), vec4<f16>(terms.gradients * (GRADIENT_LIFT / exp2(LIFT))));
    #if transposed
    incoming_put(own_at({{ n }}) + AREA, vec4<f16>(terms.weights / {{ "p.dropout_scale" if dropout else "1.0" }}));
    #endif
  }
  #endfor
  subgroupBarrier();
  add_keys(step);
  #if transposed
  add_values(step);
  #endif
}

// Returns the own row's gain.
fn differentiate(item: Item, columns: Interval) -> f32 {
  let own = own_of(item, columns, subgroup * ROWS + own_row());
  var turn = first_turn(item, columns);
  fetch_keys(streamed(item, turn), columns, turn.tile);
  fetch_values(streamed(item, turn), columns, turn.tile);
  #if transposed
  var next_numbers = column_statistics(item, columns, turn, turn.tile * KEYS + thread % KEYS);
  #endif
  let gain = {{ "column_gain(item, columns)" if transposed else "gain_for(own.statistics.z)" }};
  load_queries(item);
  load_douts(item);
  loop {
    stage_keys(1.0);
    stage_values({{ "gain" if transposed else "1.0" }});
    #if transposed
    if (thread < KEYS) {
      numbers[thread] = next_numbers.x;
      numbers[KEYS + thread] = next_numbers.y * gain;
    }
    #endif
    workgroupBarrier();
    let next = next_turn(item, columns, turn);
    fetch_keys(streamed(item, next), columns, next.tile);
    fetch_values(streamed(item, next), columns, next.tile);
    #if transposed
    next_numbers = column_statistics(item, columns, next, next.tile * KEYS + thread % KEYS);
    #endif
    #call repeat("step", tile.keys // tile.step)
      take_step(item, own, turn, step, gain);
    #endcall
    workgroupBarrier();
    turn = next;
    if ((turn.tile + 1) * KEYS <= columns.begin) {
      break;
    }
  }
  return gain;
}

#for name, count in [("first", first_blocks), ("second", second_blocks)] if name in has
// The two factors are applied one by one, since their product may be out of range.
fn store_{{ name }}(item: Item, factor: f32, own_factor: f32) {
  const RUNS = STEP / 4;
  #call repeat("round", (count + step_blocks - 1) // step_blocks)
    subgroupBarrier();
    {{ round_blocks(count, "put_sums(i, j, " ~ name ~ "_sums[i][column]);") }}
    subgroupBarrier();
    #call repeat("turn", rows * tile.step // 4 // lanes)
      let r = div(lane + turn * LANES, RUNS);
      let values = outgoing_get(scratch_at(r, lane & (RUNS - 1))) * factor * subgroupShuffle(own_factor, lane_of(r));
      deliver_{{ name }}(item, subgroup * ROWS + r, {{ name | upper }}_BEGIN + round * STEP + (lane & (RUNS - 1)) * 4, values);
    #endcall
  #endcall
}
#endfor

@compute @workgroup_size(THREADS)
fn main(id: Invocation) {
  let item = begin(id);
  if (thread < 8) {
    atomicStore(&largest[thread], 0u);
  }
  workgroupBarrier();
  var exact = true;
  if (item.rows > 0) {
    let columns = item_keys(item);
    var gain = 1.0;
    if (!is_empty(columns)) {
      gain = differentiate(item, columns);
      exact = false;
    }
    store_first(item, p.scale / GRADIENT_LIFT, 1.0 / gain);
    #if transposed
    store_second(item, {{ "p.dropout_scale" if dropout else "1.0" }} / exp2(LIFT), {{ "1.0 / gain" if bf16 else "1.0" }});
    #endif
  }
  #if bf16
  #for name in ["q", "key", "dout" if transposed else "value"]
  atomicMax(&largest[{{ loop.index0 }}], bitcast<u32>(f32(max({{ name }}_peak.x, {{ name }}_peak.y))));
  #endfor
  workgroupBarrier();
  if (thread == 0) {
    // Of Q, K and V. Each has to be well inside f16's range, and the rounding of small elements must stay out of a score.
    let peaks = bitcast<vec3<f32>>(vec3(atomicLoad(&largest[0]), atomicLoad(&largest[1]), atomicLoad(&largest[2])));
    let in_range = all(peaks >= vec3(0x1p-4)) && all(peaks <= vec3(0x1p15, 0x1p15, 0x1p7));
    exact = exact || (in_range && max(peaks.x, peaks.y) * abs(p.scale) * HEAD_DIM <= 0x1p14);
    workspace[p.flags_at + id.group.x] = vec4(u32(!exact));
  }
  #endif
}
