// Where a finished row goes: into `out` and `lse`, or into the workspace to be merged.
#include "shared/state.wgsl"

// Runs of four floats in a row of partial results.
const PARTIAL_RUNS = {{ (value_dim + 7) // 8 * 2 }}u;

// Adds the sink, writes the lse if `writes`, and returns what the row's output is multiplied by.
fn finish_row(item: Item, r: i32, unfinished: State, writes: bool) -> f32 {
  let row = row_of(item, r);
  var state = unfinished;
  var factor = 1.0;
  #if "sinks" in has
  factor = merge(&state, state_of_logit(sinks_bits(sinks_row(0, 0, row.head)))).x;
  #endif
  let bad = (item.flags & BAD) != 0u;
  #if "lse" in has
  if (writes) {
    lse[lse_row(item.sequence, item.token + row.step, row.head)] = select(log_sum_bits(state), bitcast<u32>(p.nan), bad);
  }
  #endif
  return select(factor, p.nan, bad);
}

fn out_row_of(item: Item, r: i32) -> u32 {
  let row = row_of(item, r);
  return out_row(item.sequence, item.token + row.step, row.head);
}

// The same for a row that may be a partial result.
fn deliver_state(item: Item, r: i32, state: State, leads: bool) -> f32 {
  #set value_scale = "k_scale" if latent else "v_scale"
  let kept = {{ value_scale ~ "_get(" ~ value_scale ~ "_row(item.sequence, 0, item.head))" if value_scale in has else "p.dropout_scale" if dropout else "1.0" }};
  let writes = leads && r < item.rows;
  if ((item.flags & MERGED) == 0u) {
    return kept * finish_row(item, r, state, writes);
  }
  if (writes) {
    workspace[p.states_at + slot_of(item, r)] = bitcast<vec4<u32>>(vec4(state.top, state.sum, 0.0, 0.0));
  }
  return kept;
}

fn destination(item: Item, r: i32) -> u32 {
  return select(p.partials_at + slot_of(item, r) * PARTIAL_RUNS, out_row_of(item, r), (item.flags & MERGED) == 0u);
}

// Four elements of a row, at its `destination`.
fn deliver(item: Item, row: u32, column: i32, values: vec4<f32>) {
  if ((item.flags & MERGED) == 0u) {
    out_store(row, column, VALUE_DIM, values);
  } else if (column < VALUE_DIM) {
    workspace[row + u32(column) / 4u] = bitcast<vec4<u32>>(values);
  }
}
