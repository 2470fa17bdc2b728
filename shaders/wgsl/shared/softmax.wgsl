// The online softmax of one row.
//
// A weight is 2^lift * exp(score - top). `top` follows the largest score only once that is SLACK above it, so that
// the output seldom has to be rescaled.
#include "shared/pattern.wgsl"
#include "shared/score.wgsl"

// Eight binary orders.
const SLACK = 5.5;

// What scoring needs to know of a row.
struct Query {
  position: i32,
  keys: Interval,
  slope: f32,
  hash: u32,
  // What multiplies the keys of an 8-bit cache.
  key_scale: f32,
  // Its rows of the bias and of the mask, the keys that those may be read at, and its sequence's first position.
  bias: u32,
  mask: u32,
  all: Interval,
  first: i32,
}

fn query_at(item: Item, keys: Interval, row: Row) -> Query {
  let position = item.position + row.step;
  let index = item.index + row.step;
  return Query(
    position,
    seen(anchor_of(item), keys, position, position),
    slope_of(item.sequence, row.head),
    query_hash(item.sequence, row.head, vec4(index)).x,
    {{ "k_scale_get(k_scale_row(item.sequence, 0, item.head))" if "k_scale" in has else "1.0" }},
    {{ "bias_row(item.sequence, index, row.head)" if biased else "0u" }},
    {{ "mask_row(item.sequence, row.head, index)" if pattern else "0u" }},
    keys,
    item.position - item.index,
  );
}

// The scores of four keys from `first` on. They are LOWEST where the bias hides them, or the mask if it is `consulted`.
fn score(query: Query, products: vec4<f32>, first: i32, consulted: bool) -> vec4<f32> {
  var scores = with_alibi(capped(products{{ " * query.key_scale" if "k_scale" in has else "" }}), query.slope, query.position - first);
  #if biased
  scores = with_bias(scores, query.bias + vec4<u32>(clamp(first + vec4(0, 1, 2, 3), vec4(query.all.begin), vec4(query.all.end - 1))));
  #endif
  #if pattern
  if (consulted) {
    scores = select(vec4(LOWEST), scores, shown(query.mask, first, query.first));
  }
  #endif
  return scores;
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
