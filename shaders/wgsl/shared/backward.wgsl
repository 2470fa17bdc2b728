// The arithmetic of the backward pass, between a row and four columns.
//
// Untransposed, rows are queries and columns keys, and the pass gives dQ. Transposed, rows are keys and columns queries,
// the operands `q`, `dout`, `k` and `v` hold K, V, Q and dO, and the pass gives dK and dV. Either way, with
// S = q·k and dP = dout·v, the first gradient is the sum of dS times k, and the second that of P times v.
#include "shared/pattern.wgsl"
#include "shared/score.wgsl"
#include "shared/statistics.wgsl"

// One tile of columns of one head. Tiles go last first, and transposed each has a turn for every member.
struct Turn {
  tile: i32,
  member: i32,
}

fn first_turn(item: Item, columns: Interval) -> Turn {
  return Turn(tile_from(item, columns, div(columns.end - 1, KEYS)), 0);
}

fn next_turn(item: Item, columns: Interval, turn: Turn) -> Turn {
  if (turn.member + 1 < {{ "p.members" if transposed else "1" }}) {
    return Turn(turn.tile, turn.member + 1);
  }
  return Turn(tile_from(item, columns, turn.tile - 1), 0);
}

// The item with the head of a turn's columns.
fn streamed(item: Item, turn: Turn) -> Item {
  var columns = item;
  #if transposed
  columns.head = item.head * p.heads_per_kv + p.first_member + turn.member;
  #endif
  return columns;
}

fn column_statistics(item: Item, columns: Interval, turn: Turn, column: i32) -> vec4<f32> {
  let token = item.key_origin + clamp(column, columns.begin, columns.end - 1);
  return bitcast<vec4<f32>>(workspace[query_index(item.sequence, token, streamed(item, turn).head)]);
}

struct Own {
  position: i32,
  index: i32,
  head: i32,
  // The columns that it sees, and those of the item.
  columns: Interval,
  all: Interval,
  // Untransposed only.
  statistics: vec4<f32>,
}

fn own_of(item: Item, columns: Interval, r: i32) -> Own {
  let row = row_of(item, r);
  let position = item.position + row.step;
  let statistics = {{ "vec4(0u)" if transposed else "workspace[query_index(item.sequence, item.token + row.step, row.head)]" }};
  return Own(position, item.index + row.step, row.head, seen(anchor_of(item), columns, position, position), columns, bitcast<vec4<f32>>(statistics));
}

struct Terms {
  // Probabilities after dropout, times 2^lift.
  weights: vec4<f32>,
  // The products' gradients but for the scale, times 2^lift.
  gradients: vec4<f32>,
}

fn terms_of(item: Item, own: Own, turn: Turn, first: i32, s: vec4<f32>, dp: vec4<f32>,
            lse: vec4<f32>, delta: vec4<f32>, lift: f32) -> Terms {
  let columns = first + vec4(0, 1, 2, 3);
  #if transposed
  let head = streamed(item, turn).head;
  let kept = is_kept(query_hash(item.sequence, head, columns), key_hash(vec4(own.index)));
  #else
  let head = own.head;
  let kept = is_kept(query_hash(item.sequence, head, vec4(own.index)), key_hash(columns));
  #endif
  let plain = capped(s);
  var scores = with_alibi(plain, slope_of(item.sequence, head), own.position - first);
  var visible = has_keys(own.columns, first);
  let near = clamp(columns, vec4(own.all.begin), vec4(own.all.end - 1));
  #if biased and transposed
  scores = with_bias(scores, vec4({% for n in range(4) %}bias_row(item.sequence, near[{{ n }}], head), {% endfor %}) + u32(own.index));
  #elif biased
  scores = with_bias(scores, bias_row(item.sequence, own.index, head) + vec4<u32>(near));
  #endif
  #if biased
  visible &= scores != vec4(LOWEST);
  #endif
  #if pattern and transposed
  let key = own.{{ "position" if pattern == "tree" else "index" }};
  let bits = vec4({% for n in range(4) %}mask_bits(mask_row(item.sequence, head, near[{{ n }}]), key), {% endfor %});
  visible &= vec4(key < 0) | ((bits & vec4(1u)) != vec4(0u));
  #elif pattern
  visible &= shown(mask_row(item.sequence, head, own.index), first, item.position - item.index);
  #endif
  let weights = select(vec4(0.0), exp2(min(scores - lse, vec4(0.0)) * LOG2_E + lift), visible);
  let factors = select(vec4(0.0), vec4({{ "p.dropout_scale" if dropout else "1.0" }}), kept);
  let slopes = {{ "1.0 - (plain / p.softcap) * (plain / p.softcap)" if softcap else "vec4(1.0)" }};
  return Terms(weights * factors, weights * slopes * (dp * factors - delta));
}
