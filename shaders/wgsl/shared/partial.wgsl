// Four elements of a row's partial result, and merging stored ones.

struct Partial {
  out: vec4<f32>,
  state: State,
}

// Merges in every `ways`-th part from `way` on, whose slots lie `step` apart, loading {{ ahead }} at a time.
fn take(before: Partial, slot: i32, step: i32, parts: i32, way: i32, ways: i32, column: i32) -> Partial {
  var sum = before;
  for (var part = way; part < parts; part += {{ ahead }} * ways) {
    #for n in range(ahead)
    let at_{{ n }} = u32(slot + min(part + {{ n }} * ways, parts - 1) * step);
    let state_{{ n }} = bitcast<vec2<f32>>(workspace[p.states_at + at_{{ n }}].xy);
    let out_{{ n }} = bitcast<vec4<f32>>(workspace[p.partials_at + at_{{ n }} * PARTIAL_RUNS + u32(column) / 4u]);
    #endfor
    let top = {% for n in range(ahead) %}max(state_{{ n }}.x, {% endfor %}sum.state.top{{ ")" * ahead }};
    let own = sum.state.sum * exp2((sum.state.top - top) * LOG2_E);
    #for n in range(ahead)
    let sum_{{ n }} = select(0.0, state_{{ n }}.y * exp2((state_{{ n }}.x - top) * LOG2_E), part + {{ n }} * ways < parts);
    #endfor
    let state = State(top, own{% for n in range(ahead) %} + sum_{{ n }}{% endfor %});
    let inverse = reciprocal(state.sum);
    sum = Partial(sum.out * (own * inverse){% for n in range(ahead) %} + out_{{ n }} * (sum_{{ n }} * inverse){% endfor %}, state);
  }
  return sum;
}

fn finish_partial(item: Item, r: i32, column: i32, sum: Partial) {
  out_store(out_row_of(item, r), column, VALUE_DIM, sum.out * finish_row(item, r, sum.state, column == 0));
}
