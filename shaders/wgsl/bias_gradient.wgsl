// The gradient of one tile of the bias. The workgroup goes through every sequence, head and query that the tile is
// broadcast to, in a fixed order, and computes their scores' gradients again. A thread has four queries and four keys.
#include "shared/prelude.wgsl"
#include "shared/item.wgsl"
#include "shared/state.wgsl"
#include "shared/softmax.wgsl"
#include "shared/statistics.wgsl"

const SIDE = i32(BIAS_TILE);

// Sixteen columns of the tile's queries, and of its keys.
var<workgroup> left: array<vec4<f32>, 4 * SIDE>;
var<workgroup> right: array<vec4<f32>, 4 * SIDE>;
var<workgroup> agreed_sequence: Item;
var<private> thread: i32;

// An item with a row for each of a sequence's queries.
fn whole_sequence(b: i32) -> Item {
  if (thread == 0) {
    var item = Item();
    item.sequence = b;
    #if listed
    let turned = records[b + 1];
    #for own, theirs in [("token", "key_origin"), ("rows", "key_end"), ("key_origin", "token"), ("key_end", "tokens"), ("flags", "flags")]
    item.{{ own }} = turned.{{ theirs }};
    #endfor
    item.position = -turned.position;
    #else
    item.rows = p.queries;
    item.key_end = p.keys;
    item.position = p.shift + i32(p.bottom_right) * (p.keys - p.queries);
    #endif
    agreed_sequence = item;
  }
  return workgroupUniformLoad(&agreed_sequence);
}

#for own, other, dim in [("q", "k", "HEAD_DIM"), ("dout", "v", "VALUE_DIM")]
// Column r holds the products of this thread's query r.
fn {{ own }}_products(item: Item, head: i32, queries: Interval, keys: Interval) -> mat4x4<f32> {
  let query = {{ own }}_row(item.sequence, item.token + min(queries.begin + (thread >> 2u), queries.end - 1), head);
  let key = {{ other }}_row(item.sequence, item.key_origin + min(keys.begin + (thread >> 2u), keys.end - 1), div(head, p.heads_per_kv));
  var sums = mat4x4<f32>();
  for (var first = 0; first < {{ dim }}; first += 16) {
    workgroupBarrier();
    left[thread] = {{ own }}_load(query, first + (thread & 3) * 4, {{ dim }});
    right[(thread & 15) * 16 + (thread >> 4u)] = {{ other }}_load(key, first + (thread & 3) * 4, {{ dim }});
    workgroupBarrier();
    for (var run = 0; run < 4; run++) {
      let rows = mat4x4({% for r in range(4) %}left[(thread >> 4u) * 16 + {{ 4 * r }} + run], {% endfor %});
      let columns = mat4x4({% for n in range(4) %}right[({{ 4 * n }} + run) * 16 + (thread & 15)], {% endfor %});
      sums += transpose(columns) * rows;
    }
  }
  return sums;
}
#endfor

fn gradients_of(item: Item, head: i32, queries: Interval, keys: Interval, first: i32) -> mat4x4<f32> {
  let s = q_products(item, head, queries, keys);
  var dp = dout_products(item, head, queries, keys);
  #for r in range(4)
  {
    let index = queries.begin + (thread >> 4u) * 4 + {{ r }};
    let row = Row(min(index, queries.end - 1), head);
    let query = query_at(item, keys, row);
    let numbers = bitcast<vec4<f32>>(workspace[query_index(item.sequence, item.token + row.step, head)]);
    let scores = score(query, s[{{ r }}], first, true);
    let kept = drop_out(query, dp[{{ r }}] * p.dropout_scale, first);
    let gradients = exp2(min(scores - numbers.x, vec4(0.0)) * LOG2_E) * (kept - numbers.y);
    dp[{{ r }}] = select(vec4(0.0), gradients, has_keys(query.keys, first) & (scores != vec4(LOWEST)) & vec4(index == row.step));
  }
  #endfor
  return dp;
}

// One index, or all `count` if this axis of the bias is summed over.
fn covering(axis: u32, own: Interval, count: i32) -> Interval {
  if (((p.summed >> axis) & 1u) != 0u) {
    return Interval(0, count);
  }
  return overlap(own, Interval(0, count));
}

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) group: vec3<u32>, @builtin(local_invocation_index) index: u32) {
  thread = i32(index);
  let work = p.first_work + i32(group.x);
  let tiles = vec2(ceil_div(p.tokens, SIDE), ceil_div(p.key_rows, SIDE));
  let unit = work / tiles.y / tiles.x;
  let own_sequence = p.first_batch + unit / p.members / p.heads;
  let own_head = (p.first_head + unit / p.members % p.heads) * p.heads_per_kv + p.first_member + unit % p.members;
  let corner = vec2(p.first_token, p.first_key_row) + vec2(work / tiles.y % tiles.x, work % tiles.y) * SIDE;
  let ends = min(corner + SIDE, vec2(p.first_token + p.tokens, p.first_key_row + p.key_rows));
  let first = corner.y + (thread & 15) * 4;

  var sums = mat4x4<f32>();
  let sequences = covering(0u, Interval(own_sequence, own_sequence + 1), p.batch);
  let heads = covering(1u, Interval(own_head, own_head + 1), p.all_heads);
  for (var b = sequences.begin; b < sequences.end; b++) {
    let item = whole_sequence(b);
    let all = covering(2u, Interval(corner.x, ends.x), item.rows);
    let keys = Interval(corner.y, min(ends.y, item.key_end));
    for (var begin = all.begin; begin < all.end; begin += SIDE) {
      let queries = Interval(begin, min(begin + SIDE, all.end));
      let hidden = is_empty(seen(anchor_of(item), keys, item.position + begin, item.position + queries.end - 1));
      for (var head = heads.begin; head < heads.end && !hidden; head++) {
        sums += gradients_of(item, head, queries, keys, first);
      }
    }
  }

  if ((p.summed & 4u) != 0u) {
    workgroupBarrier();
    left[thread] = sums * vec4(1.0);
    workgroupBarrier();
    sums[0] = {% for n in range(16) %}left[{{ 16 * n }} + (thread & 15)]{{ ";" if loop.last else " + " }}{% endfor %}
  }
  for (var n = 0; n < 16; n++) {
    let place = vec2(corner.x + (thread >> 4u) * 4 + (n >> 2u), first + (n & 3));
    if (place.x < ends.x && place.y < ends.y) {
      let at = dbias_row(own_sequence, place.x, own_head) + u32(place.y);
      dbias_put(at, dbias_narrow(vec4(sums[n >> 2u][n & 3]{{ " + dbias_get(at)" if accumulate else "" }})).x);
    }
  }
}
