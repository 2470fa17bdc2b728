// The online softmax of one row.
//
// A weight is 2^lift * exp(score - top). `top` follows the largest score only once that is SLACK above it, so that
// the output seldom has to be rescaled.
#include "shared/score.wgsl"

// Eight binary orders.
const SLACK = 5.5;

// What scoring needs to know of a row.
struct Query {
  position: i32,
  keys: Interval,
  slope: f32,
  hash: u32,
}

fn query_of(item: Item, keys: Interval, r: i32) -> Query {
  let row = row_of(item, r);
  let position = item.position + row.step;
  let hash = query_hash(item.sequence, row.head, vec4(item.index + row.step)).x;
  return Query(position, seen(keys, position, position), slope_of(item.sequence, row.head), hash);
}

// The scores of four keys from `first` on.
fn score(query: Query, products: vec4<f32>, first: i32) -> vec4<f32> {
  return with_alibi(capped(products), query.slope, query.position - first);
}

fn largest(v: vec4<f32>) -> f32 {
  return max(max(v.x, v.y), max(v.z, v.w));
}

fn total(v: vec4<f32>) -> f32 {
  return (v.x + v.y) + (v.z + v.w);
}

// Makes room for scores up to `highest`, and returns what the row's output has to be multiplied by.
fn raise(state: ptr<function, State>, highest: f32) -> f32 {
  let before = *state;
  if (highest <= before.top + SLACK) {
    return 1.0;
  }
  let shrink = exp2((before.top - highest) * LOG2_E);
  *state = State(highest, before.sum * shrink);
  return select(shrink, 1.0, before.top == LOWEST);
}

fn weigh(state: State, scores: vec4<f32>, lift: f32) -> vec4<f32> {
  return exp2((scores - state.top) * LOG2_E + lift);
}

fn drop_out(query: Query, weights: vec4<f32>, first: i32) -> vec4<f32> {
  return select(vec4(0.0), weights, is_kept(vec4(query.hash), key_hash(first + vec4(0, 1, 2, 3))));
}
