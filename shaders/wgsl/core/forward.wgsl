// Attention in plain f32 arithmetic.
//
// A team of threads keeps its rows of Q and O in registers, and takes four keys a step, last tile first. With many
// rows, all teams take the same keys, staged in workgroup memory as f32. With few, each takes its own straight from
// storage, and they join at the end. Either way the next keys are fetched while these are used.
#include "shared/prelude.wgsl"
#include "shared/item.wgsl"
#include "shared/keys.wgsl"
#include "shared/results.wgsl"
#include "shared/softmax.wgsl"
#include "core/team.wgsl"
#if fused
#include "core/fused.wgsl"
#endif
#from "core/macros.wgsl" import adder, load_rows, multiplier

// Weights are lifted away from underflow, or lowered if values near the top of their range overflow their sum.
const LIFT = {{ "0.0" if dtype == "f16" else "16.0" }};
const LOWERED = -40.0;

var<private> queries: array<array<vec4<f32>, {{ key_runs }}>, ROWS>;
var<private> sums: array<array<vec4<f32>, {{ value_runs }}>, ROWS>;
var<workgroup> overflowed: atomic<u32>;
var<workgroup> agreed: u32;

#if staged
#include "core/staging.wgsl"
#else
#for side, tensor, runs in [("key", "k", key_runs), ("value", "v", value_runs)]
var<private> next_{{ side }}s: array<array<{{ tensor }}_Run, {{ runs // joined }}>, 4>;

fn fetch_{{ side }}s(item: Item, places: array<Place, 4>) {
  #for n in range(4)
  #for load in range(runs // joined)
  next_{{ side }}s[{{ n }}][{{ load }}] = fetch_{{ side }}(item, places[{{ n }}], run_column({{ load * joined }}));
  #endfor
  #endfor
}

fn {{ side }}_run(step: i32, n: i32, run: i32) -> vec4<f32> {
  return {{ tensor }}_widen({{ tensor }}_four(next_{{ side }}s[n][run / {{ joined }}], run % {{ joined }}));
}
#endfor
#endif

{{ multiplier("multiply_keys", "queries", "key", key_runs) }}
{{ adder("add_weighted", "sums", "value", value_runs) }}

// Takes four keys into the own row's softmax, and their values into every row's sum.
fn add_values(step: i32, state: ptr<function, State>, query: Query, products: vec4<f32>, first: i32,
              visible: vec4<bool>, lift: f32) {
  let scores = select(vec4(LOWEST), score(query, products, first, true), visible);
  let shrink = raise(state, largest(scores));
  let own = select(vec4(0.0), weigh(*state, scores, lift), {{ "scores != vec4(LOWEST)" if biased or pattern else "visible" }});
  (*state).sum += total(own);
  let weights = spread_own(drop_out(query, own, first), shrink);
  // Reading straight from storage, a branch would keep loads from overlapping the arithmetic.
  if ({{ "false" if staged else "true" }} || {% for s in range(rows) %}weights.factors[{{ s }}] * {% endfor %}1.0 != 1.0) {
    #for s in range(rows)
    #for run in range(value_runs)
    sums[{{ s }}][{{ run }}] *= weights.factors[{{ s }}];
    #endfor
    #endfor
  }
  add_weighted(step, weights.values);
}

#if staged
fn attend(item: Item, keys: Interval, query: Query, lift: f32) -> State {
  var state = EMPTY;
  var next = tile_from(item, keys, div(keys.end - 1, KEYS));
  fetch_keys(item, keys, next);
  fetch_values(item, keys, next);
  for (var tile = next; tile >= div(keys.begin, KEYS); tile = next) {
    workgroupBarrier();
    stage_keys();
    stage_values();
    workgroupBarrier();
    next = tile_from(item, keys, tile - 1);
    fetch_keys(item, keys, next);
    fetch_values(item, keys, next);
    for (var step = KEYS - 4; step >= 0; step -= 4) {
      let first = tile * KEYS + step;
      let visible = sees(item, keys, query.keys, first);
      #if shuffles
      if (!subgroupAny(any(visible) && slot_row(0) < item.rows)) {
        continue;
      }
      #endif
      add_values(step, &state, query, multiply_keys(step), first, visible, lift);
    }
  }
  return state;
}
#else
fn key_group() -> i32 {
  return div(team(), {{ tile.row_groups }});
}

fn places_of(item: Item, keys: Interval, tile: i32) -> array<Place, 4> {
  let first = tile * KEYS + key_group() * 4;
  var places = array({% for n in range(4) %}place_of(item, keys, first + {{ n }}), {% endfor %});
  #for n in range(1, 4) if page_size % 4 == 0
  places[{{ n }}] = Place(places[0].batch, places[{{ n }}].row, places[0].bound);
  #endfor
  return places;
}

fn attend(item: Item, keys: Interval, query: Query, lift: f32) -> State {
  var state = EMPTY;
  var next = tile_from(item, keys, div(keys.end - 1, KEYS));
  var places = places_of(item, keys, next);
  fetch_keys(item, places);
  fetch_values(item, places);
  for (var tile = next; tile >= div(keys.begin, KEYS); tile = next) {
    let first = tile * KEYS + key_group() * 4;
    next = tile_from(item, keys, tile - 1);
    places = places_of(item, keys, next);
    let products = multiply_keys(0);
    fetch_keys(item, places);
    add_values(0, &state, query, products, first, sees(item, keys, query.keys, first), lift);
    fetch_values(item, places);
  }
  return state;
}

// The same thread of the team that has these rows in another key group.
fn counterpart(group: i32) -> i32 {
  return group * ({{ tile.row_groups }} * LANES) + i32(u32(thread) % ({{ tile.row_groups }} * LANES));
}

// Merges the own row's state over all key groups, and returns this group's share.
fn join_states(state: ptr<function, State>) -> f32 {
  let own = *state;
  workgroupBarrier();
  inbox[thread] = vec4(own.top, own.sum, 0.0, 0.0);
  workgroupBarrier();
  var all = EMPTY;
  for (var group = 0; group < {{ tile.key_groups }}; group++) {
    all.top = max(all.top, inbox[counterpart(group)].x);
  }
  for (var group = 0; group < {{ tile.key_groups }}; group++) {
    all.sum += inbox[counterpart(group)].y * exp2((inbox[counterpart(group)].x - all.top) * LOG2_E);
  }
  *state = all;
  return own.sum * exp2((own.top - all.top) * LOG2_E) * reciprocal(all.sum);
}
#endif

// Whether any of the workgroup's sums is not finite.
fn any_overflow() -> bool {
  var bits = vec4(0u);
  #for s in range(rows)
  #for run in range(value_runs)
  bits = max(bits, bitcast<vec4<u32>>(sums[{{ s }}][{{ run }}]) << vec4(1u));
  #endfor
  #endfor
  if (any(bits >= vec4(0xff000000u))) {
    atomicStore(&overflowed, 1u);
  }
  workgroupBarrier();
  if (thread == 0) {
    agreed = atomicLoad(&overflowed);
  }
  return workgroupUniformLoad(&agreed) != 0u;
}

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) group: vec3<u32>, id: Invocation) {
  let item = begin(i32(group.x), id);
  let keys = item_keys(item);
  if (item.rows == 0) {
    return;
  }
  var state = EMPTY;
  var lift = LIFT;
  if (!is_empty(keys)) {
    {{ load_rows("queries", "q", key_runs, "HEAD_DIM") }}
    let query = query_at(item, keys, row_of(item, slot_row(0)));
    #if dtype == "f16"
    state = attend(item, keys, query, lift);
    #else
    atomicStore(&overflowed, 0u);
    workgroupBarrier();
    loop {
      state = attend(item, keys, query, lift);
      if (lift == LOWERED || !any_overflow()) {
        break;
      }
      lift = LOWERED;
      sums = array<array<vec4<f32>, {{ value_runs }}>, ROWS>();
    }
    #endif
  }

  var factor = reciprocal(state.sum);
  state.sum *= exp2(-lift);
  #if staged
  factor *= deliver_state(item, slot_row(0), state, lane() < ROWS);
  workgroupBarrier();
  let all = spread_own(vec4(0.0), factor);
  #for s in range(rows)
  if (slot_row({{ s }}) < item.rows) {
    let row = destination(item, slot_row({{ s }}));
    #for run in range(value_runs)
    deliver(item, row, run_column({{ run }}), sums[{{ s }}][{{ run }}] * all.factors[{{ s }}]);
    #endfor
  }
  #endfor
  #else
  factor *= join_states(&state);
  factor *= deliver_state(item, slot_row(0), state, lane() < ROWS && key_group() == 0);
  let all = spread_own(vec4(0.0), factor);
  // Each thread sums a run of a row over the key groups, one of its four elements a round.
  const SHARERS = {{ tile.row_groups }} * LANES;
  #set turns = (4 * rows + tile.key_groups - 1) // tile.key_groups
  #for turn in range(turns)
  let source_{{ turn }} = min((u32(thread) + {{ turn * threads }}u) / 4u, ROWS * SHARERS - 1);
  let first_{{ turn }} = source_{{ turn }} / SHARERS * THREADS + source_{{ turn }} % SHARERS;
  var sum_{{ turn }} = vec4(0.0);
  #endfor
  #for e in range(4)
  workgroupBarrier();
  #for s in range(rows)
  inbox[{{ s }} * THREADS + thread] = vec4({% for run in range(4) %}sums[{{ s }}][{{ [run, value_runs - 1] | min }}][{{ e }}], {% endfor %}) * all.factors[{{ s }}];
  #endfor
  workgroupBarrier();
  #for turn in range(turns)
  sum_{{ turn }}[{{ e }}] = {% for group in range(tile.key_groups) %}inbox[first_{{ turn }} + {{ group }} * SHARERS][thread & 3]{{ ";" if loop.last else " + " }}{% endfor %}
  #endfor
  #endfor
  #for turn in range(turns)
  {
    let sharer = i32(source_{{ turn }} % SHARERS);
    let r = div(sharer, LANES) * ROWS + (i32(source_{{ turn }} / SHARERS) ^ (sharer & (ROWS - 1)));
    if (r < item.rows && (thread & 3) < {{ value_runs }} && thread + {{ turn * threads }} < 4 * ROWS * SHARERS) {
      deliver(item, destination(item, r), column_of(sharer & (LANES - 1), thread & 3), sum_{{ turn }});
    }
  }
  #endfor
  #endif
  #if fused
  if ((item.flags & MERGED) != 0u) {
    merge_parts(item, p.first_work + i32(group.x));
  }
  #endif
}
