// Gradients in plain f32 arithmetic. A team keeps its rows of both inputs and of the gradients in registers, and takes
// four staged columns a step.
#include "shared/prelude.wgsl"
#include "shared/item.wgsl"
#include "shared/keys.wgsl"
#include "shared/gradients.wgsl"
#include "shared/backward.wgsl"
#include "core/team.wgsl"
#include "core/staging.wgsl"
#from "core/macros.wgsl" import adder, load_rows, multiplier

var<private> queries: array<array<vec4<f32>, {{ key_runs }}>, ROWS>;
var<private> douts: array<array<vec4<f32>, {{ value_runs }}>, ROWS>;
var<private> first_sums: array<array<vec4<f32>, {{ key_runs }}>, ROWS>;
var<private> second_sums: array<array<vec4<f32>, {{ value_runs }}>, ROWS>;
// Each column's lse and delta.
var<workgroup> numbers: array<vec2<f32>, KEYS>;

{{ multiplier("multiply_keys", "queries", "key", key_runs) }}
{{ multiplier("multiply_values", "douts", "value", value_runs) }}
{{ adder("add_keys", "first_sums", "key", key_runs) }}
{{ adder("add_values", "second_sums", "value", value_runs) }}

fn take_step(item: Item, own: Own, turn: Turn, step: i32) {
  let s = multiply_keys(step);
  #if not shuffles
  workgroupBarrier();
  #endif
  let dp = multiply_values(step);
  #if transposed
  let columns = transpose(mat4x2(numbers[step], numbers[step + 1], numbers[step + 2], numbers[step + 3]));
  #else
  let columns = mat2x4(own.statistics.xxxx, own.statistics.yyyy);
  #endif
  let terms = terms_of(item, own, turn, turn.tile * KEYS + step, s, dp, columns[0], columns[1], 0.0);
  add_keys(step, spread_own(terms.gradients, 0.0).values);
  #if transposed
  #if not shuffles
  workgroupBarrier();
  #endif
  add_values(step, spread_own(terms.weights, 0.0).values);
  #endif
}

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) group: vec3<u32>, id: Invocation) {
  let item = begin(i32(group.x), id);
  let columns = item_keys(item);
  if (item.rows == 0) {
    return;
  }
  if (!is_empty(columns)) {
    {{ load_rows("queries", "q", key_runs, "HEAD_DIM") }}
    {{ load_rows("douts", "dout", value_runs, "VALUE_DIM") }}
    let own = own_of(item, columns, slot_row(0));
    var turn = first_turn(item, columns);
    fetch_keys(streamed(item, turn), columns, turn.tile);
    fetch_values(streamed(item, turn), columns, turn.tile);
    while ((turn.tile + 1) * KEYS > columns.begin) {
      workgroupBarrier();
      stage_keys();
      stage_values();
      #if transposed
      for (var n = thread; n < KEYS; n += THREADS) {
        numbers[n] = column_statistics(item, columns, turn, turn.tile * KEYS + n).xy;
      }
      #endif
      workgroupBarrier();
      let next = next_turn(item, columns, turn);
      fetch_keys(streamed(item, next), columns, next.tile);
      fetch_values(streamed(item, next), columns, next.tile);
      for (var step = 0; step < KEYS; step += 4) {
        take_step(item, own, turn, step);
      }
      turn = next;
    }
  }
  #for s in range(rows)
  #for run in range(key_runs)
  deliver_first(item, slot_row({{ s }}), run_column({{ run }}), first_sums[{{ s }}][{{ run }}] * p.scale);
  #endfor
  #for run in range(value_runs) if transposed
  deliver_second(item, slot_row({{ s }}), run_column({{ run }}), second_sums[{{ s }}][{{ run }}]);
  #endfor
  #endfor
}
