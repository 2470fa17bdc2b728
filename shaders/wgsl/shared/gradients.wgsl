// Where a row's gradients go: into `first` (dQ or dK) and `second` (dV), or into the workspace to be summed.

// Runs of four floats in a row of partial gradients.
const PARTIAL_RUNS = {{ (head_dim + 3) // 4 + ((value_dim + 3) // 4 if transposed else 0) }}u;

#for name, dim, start in [("first", head_dim, 0), ("second", value_dim, (head_dim + 3) // 4)] if name in has
// This launch's slice of the columns.
#set span = ((dim + 15) // 16 + slices - 1) // slices * 16
const {{ name | upper }}_BEGIN = {{ slice * span }};
const {{ name | upper }}_END = {{ [dim, (slice + 1) * span] | min }};

fn {{ name }}_partial(slot: u32, column: i32) -> u32 {
  return p.partials_at + slot * PARTIAL_RUNS + {{ start }}u + u32(column) / 4u;
}

fn finish_{{ name }}(item: Item, r: i32, column: i32, values: vec4<f32>) {
  let row = row_of(item, r);
  let at = {{ name }}_row(item.sequence, item.token + row.step, row.head);
  let own = select(values, vec4(p.nan), (item.flags & BAD) != 0u);
  {{ name }}_store(at, column, {{ dim }}, own{{ " + " ~ name ~ "_load(at, column, " ~ dim ~ ")" if accumulate else "" }});
}

fn deliver_{{ name }}(item: Item, r: i32, column: i32, values: vec4<f32>) {
  if (r >= item.rows || column < {{ name | upper }}_BEGIN || column >= {{ name | upper }}_END) {
    return;
  }
  if ((item.flags & MERGED) == 0u) {
    finish_{{ name }}(item, r, column, values);
  } else {
    workspace[{{ name }}_partial(slot_of(item, r), column)] = bitcast<vec4<u32>>(values);
  }
}
#endfor
