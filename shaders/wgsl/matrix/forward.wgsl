// Attention on cooperative matrices.
//
// Each subgroup keeps its rows of Q and O in matrix registers. Tiles of keys and values, last first, are fetched into
// registers during the arithmetic and staged in workgroup memory. STEP keys at a time, products pass through the
// scratch areas to the lane that owns their row, and come back as f16 weights.
//
// The matrix unit takes only f16, to which bf16 converts exactly over f16's normal range. A tile whose numbers stray far
// enough from that to matter is declined, and the core kernel redoes it.
#include "shared/prelude.wgsl"
#include "shared/item.wgsl"
#include "shared/keys.wgsl"
#include "shared/results.wgsl"
#include "shared/softmax.wgsl"
#include "matrix/memory.wgsl"
#include "matrix/staging.wgsl"
#from "matrix/macros.wgsl" import adder, loader, multiplier, repeat, round_blocks

#set blocks, step_blocks, steps = rows // matrix, tile.step // matrix, tile.keys // tile.step
#set depth, width = (head_dim + matrix - 1) // matrix, (value_dim + matrix - 1) // matrix
#set own_runs = tile.step // 4 // (lanes // rows)
#set bf16 = dtype == "bf16"
// Weights sit this many binary orders up, away from underflow, and may reach HEAVIEST.
const LIFT = 5.0;
const HEAVIEST = 0x1p15;
// Above this, rounding `top` into the exponent's offset would spoil it.
const PRECISE_TOP = 256.0;
const ALL_STEPS = {{ 2 ** steps - 1 }}u;

var<private> queries: array<array<Left, {{ depth }}>, {{ blocks }}>;
var<private> products: array<array<Sums, {{ step_blocks }}>, {{ blocks }}>;
var<private> sums: array<array<Sums, {{ width }}>, {{ blocks }}>;
// The last even and odd tiles in which some lane left a step undone, and whether the item is declined. Threads that
// write one of them together write the same value.
var<workgroup> notes: array<i32, 4>;
const DECLINED = 2;

{{ loader("load_queries", "queries", "q", "HEAD_DIM", depth, "key_peak", "1.0") }}
{{ multiplier("multiply_keys", "queries", "key", depth) }}
{{ adder("add_values", "sums", "value", width, "j", 0) }}

// O passes through the scratch area STEP columns a round.
#set rounds = (width + step_blocks - 1) // step_blocks
fn rescale(factor: f32) {
  #call repeat("round", rounds)
    subgroupBarrier();
    {{ round_blocks(width, "put_sums(i, j, sums[i][column]);") }}
    subgroupBarrier();
    #for n in range(own_runs)
    outgoing_put(own_at({{ n }}), outgoing_get(own_at({{ n }})) * factor);
    #endfor
    subgroupBarrier();
    {{ round_blocks(width, "sums[i][column] = get_sums(i, j);") }}
  #endcall
}

// Takes an unmasked tile under the old `top`, with no maximum and no branch. Where that makes a lane's weights too heavy
// it leaves them out, and returns a bit for that step.
fn try_tile(query: Query, state: ptr<function, State>, first_key: i32) -> u32 {
  let steady = abs((*state).top) < PRECISE_TOP;
  let offset = LIFT - max((*state).top, -PRECISE_TOP) * LOG2_E;
  var undone = 0u;
  #set ahead = tile.stages == 2
  #if ahead
  multiply_keys(0, 0);
  #endif
  #call repeat("step", steps)
    #if not ahead
    multiply_keys(step, 0);
    #endif
    subgroupBarrier();
    #for n in range(own_runs)
    let products_{{ n }} = outgoing_get(own_at({{ n }}));
    #endfor
    #if ahead
    if (step + 1 < {{ steps }}) {
      multiply_keys_ahead(step + 1);
    }
    #endif
    #for n in range(own_runs)
    let first_{{ n }} = first_key + step * STEP + own_run({{ n }}) * 4;
    #if softcap or alibi or biased or quantised
    let weights_{{ n }} = exp2(score(query, products_{{ n }}, first_{{ n }}, false) * LOG2_E + offset);
    #else
    let weights_{{ n }} = exp2(fma(products_{{ n }}, vec4(p.scale * LOG2_E), vec4(offset)));
    #endif
    #endfor
    let added = total(weights_0{% for n in range(1, own_runs) %} + weights_{{ n }}{% endfor %});
    let good = steady && added <= HEAVIEST;
    (*state).sum += select(0.0, added, good);
    undone |= select(1u << u32(step), 0u, good);
    #for n in range(own_runs)
    let bits_{{ n }} = bitcast<vec2<u32>>(vec4<f16>(drop_out(query, weights_{{ n }}, first_{{ n }})));
    incoming_put(own_at({{ n }}), bitcast<vec4<f16>>(select(vec2(0u), bits_{{ n }}, good)));
    #endfor
    subgroupBarrier();
    #if ahead
    if (step + 1 < {{ steps }}) {
      multiply_keys_send(0);
    }
    #endif
    add_values(step);
  #endcall
  return undone;
}

// Takes each lane's `undone` steps of a tile, with masks and a maximum.
fn finish_tile(item: Item, keys: Interval, query: Query, state: ptr<function, State>, first_key: i32, undone: u32) {
  let last_step = min(div(keys.end - 1 - first_key, STEP), {{ steps - 1 }});
  for (var step = last_step; step >= div(max(keys.begin - first_key, 0), STEP); step--) {
    multiply_keys(step, 0);
    subgroupBarrier();
    let wanted = Interval(query.keys.begin, select(0, query.keys.end, ((undone >> u32(step)) & 1u) != 0u));
    #for n in range(own_runs)
    let first_{{ n }} = first_key + step * STEP + own_run({{ n }}) * 4;
    let unmasked_{{ n }} = score(query, outgoing_get(own_at({{ n }})), first_{{ n }}, true);
    let scores_{{ n }} = select(vec4(LOWEST), unmasked_{{ n }}, sees(item, keys, wanted, first_{{ n }}));
    #endfor
    let highest = {% for n in range(1, own_runs) %}max(scores_{{ n }}, {% endfor %}scores_0{{ ")" * (own_runs - 1) }};
    let shrink = raise(state, row_max(largest(highest)));
    // A row that has seen nothing yet has masked scores that equal its top.
    let lift = select(LIFT, LOWEST, (*state).top == LOWEST);
    #for n in range(own_runs)
    let weights_{{ n }} = weigh(*state, scores_{{ n }}, lift);
    incoming_put(own_at({{ n }}), vec4<f16>(drop_out(query, weights_{{ n }}, first_{{ n }})));
    #endfor
    // In pairs, because a row's place in the tile may swap a pair's runs, and must not change its bits.
    (*state).sum += total({% for pair in range(own_runs) | batch(2) %}{{ " + " if not loop.first }}(weights_{{ pair | join(" + weights_") }}){% endfor %});
    if (any_lane(shrink != 1.0)) {
      rescale(shrink);
    }
    subgroupBarrier();
    add_values(step);
  }
}

// The inner loop's branches are taken by the whole workgroup, and none of them changes O. Otherwise NVIDIA's compiler
// copies O from register to register.
fn attend(item: Item, keys: Interval) -> State {
  let query = query_at(item, keys, row_of(item, subgroup * ROWS + own_row()));
  var tile = tile_from(item, keys, div(keys.end - 1, KEYS));
  var next = tile;
  var unmasked = seen(anchor_of(item), Interval(keys.begin, tile * KEYS), position_of(item, item.rows - 1), item.position);
  if ({{ "true" if partial_pool else "p.invariant != 0u" }}) {
    unmasked.end = 0;
  }
  var state = EMPTY;
  fetch_keys(item, keys, tile);
  fetch_values(item, keys, tile);
  notes[0] = -1;
  notes[1] = -1;
  load_queries(item);
  loop {
    var undone = ALL_STEPS;
    loop {
      stage_keys(1.0);
      stage_values(1.0);
      workgroupBarrier();
      next = tile_from(item, keys, tile - 1);
      fetch_keys(item, keys, next);
      fetch_values(item, keys, next);
      undone = ALL_STEPS;
      if (unmasked.begin > tile * KEYS || unmasked.end < (tile + 1) * KEYS || !shows_all(item, tile)) {
        break;
      }
      undone = try_tile(query, &state, tile * KEYS);
      if (undone != 0u) {
        notes[tile & 1] = tile;
      }
      workgroupBarrier();
      if (notes[tile & 1] == tile) {
        break;
      }
      tile = next;
      if ((tile + 1) * KEYS <= keys.begin) {
        break;
      }
    }
    if ((tile + 1) * KEYS <= keys.begin) {
      break;
    }
    finish_tile(item, keys, query, &state, tile * KEYS, undone);
    tile = next;
    if ((tile + 1) * KEYS <= keys.begin) {
      break;
    }
    workgroupBarrier();
  }
  return State(state.top, row_sum(state.sum));
}

// Writes the subgroup's rows, whose lanes hold their factors. Returns the own row's largest magnitude before that.
fn store_rows(item: Item, factor: f32) -> f32 {
  const RUNS = STEP / 4;
  let own_destination = destination(item, subgroup * ROWS + own_row());
  var peak = vec4(0.0);
  #set turns = rows * tile.step // 4 // lanes
  #for turn in range(turns)
  let r_{{ turn }} = div(lane + {{ turn }} * LANES, RUNS);
  let factor_{{ turn }} = subgroupShuffle(factor, lane_of(r_{{ turn }}));
  let row_{{ turn }} = subgroupShuffle(own_destination, lane_of(r_{{ turn }}));
  #endfor
  #call repeat("round", rounds)
    subgroupBarrier();
    {{ round_blocks(width, "put_sums(i, j, sums[i][column]);") }}
    subgroupBarrier();
    #for turn in range(turns)
    let values_{{ turn }} = outgoing_get(scratch_at(r_{{ turn }}, lane & (RUNS - 1))) * factor_{{ turn }};
    #endfor
    #for turn in range(turns)
    if (subgroup * ROWS + r_{{ turn }} < item.rows) {
      deliver(item, row_{{ turn }}, round * STEP + (lane & (RUNS - 1)) * 4, values_{{ turn }});
    }
    #endfor
    #for n in range(own_runs) if bf16
    if (round * STEP + own_run({{ n }}) * 4 < VALUE_DIM) {
      peak = max(peak, abs(outgoing_get(own_at({{ n }}))));
    }
    #endfor
  #endcall
  return row_max(largest(peak));
}

@compute @workgroup_size(THREADS)
fn main(id: Invocation) {
  let item = begin(id);
  var exact = true;
  #if bf16
  notes[DECLINED] = 0;
  workgroupBarrier();
  #endif
  if (item.rows > 0) {
    let keys = item_keys(item);
    var state = EMPTY;
    if (!is_empty(keys)) {
      state = attend(item, keys);
    }
    let normalise = reciprocal(state.sum);
    state.sum *= exp2(-LIFT);
    let leads = u32(lane) == lane_of(own_row());
    let peak = store_rows(item, normalise * deliver_state(item, subgroup * ROWS + own_row(), state, leads));
    // Converting moves an element by at most 2^-25, which must be small beside the row's output.
    exact = state.sum == 0.0 || peak * normalise >= 0x1p-12;
  }
  #if bf16
  // Those moves must also add up to little in a score, and no large value may make up for a weight that underflowed.
  let peaks = vec2<f32>(max(vec2(key_peak.x, value_peak.x), vec2(key_peak.y, value_peak.y)));
  if (!exact || peaks.x > 0x1p15 || peaks.x * abs(p.scale{{ " * max(abs(k_scale_get(k_scale_row(item.sequence, 0, item.head))), 1.0)" if "k_scale" in has else "" }}) * HEAD_DIM > 0x1p14 || peaks.y > 0x1p10) {
    notes[DECLINED] = 1;
  }
  workgroupBarrier();
  if (thread == 0) {
    workspace[p.flags_at + id.group.x] = vec4(u32(notes[DECLINED]));
  }
  #endif
}
