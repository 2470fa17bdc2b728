// A thread's runs of its team's rows of `tensor`, loaded into the array `held`.
#macro load_rows(held, tensor, runs, dim)
#for s in range(rows)
{
  let row = row_of(item, slot_row({{ s }}));
  #for run in range(runs)
  {{ held }}[{{ s }}][{{ run }}] = {{ tensor }}_load({{ tensor }}_row(item.sequence, item.token + row.step, row.head), run_column({{ run }}), {{ dim }});
  #endfor
}
#endfor
#endmacro

// A function that gives the own row's products of `held` with a step's four keys or values.
#macro multiplier(name, held, side, runs)
fn {{ name }}(step: i32) -> vec4<f32> {
  var terms = Slots();
  #for run in range(runs)
  #for n in range(4)
  let run_{{ n }}_{{ run }} = {{ side }}_run(step, {{ n }}, {{ run }});
  #for s in range(rows)
  terms[{{ s }}][{{ n }}] = add_dot(terms[{{ s }}][{{ n }}], {{ held }}[{{ s }}][{{ run }}], run_{{ n }}_{{ run }});
  #endfor
  #endfor
  #endfor
  return gather_own(terms);
}
#endmacro

// A function that adds a step's four keys or values, weighted, to every row of `sums`.
#macro adder(name, sums, side, runs)
fn {{ name }}(step: i32, weights: Slots) {
  #for n in range(4)
  #for run in range(runs)
  let run_{{ n }}_{{ run }} = {{ side }}_run(step, {{ n }}, {{ run }});
  #for s in range(rows)
  {{ sums }}[{{ s }}][{{ run }}] = fma(vec4(weights[{{ s }}][{{ n }}]), run_{{ n }}_{{ run }}, {{ sums }}[{{ s }}][{{ run }}]);
  #endfor
  #endfor
  #endfor
}
#endmacro
