// Finds, for each tile of rows and keys, whether the mask shows any of it and whether it shows all. Each thread takes one
// tile, and 32 neighbours make a pair of words.
#include "shared/prelude.wgsl"
#include "shared/mask.wgsl"

var<workgroup> findings: array<vec2<u32>, THREADS>;

// The entries of the mask that stand for some tokens, as far as it has any.
fn entries(tokens: Interval, block: i32, count: i32) -> Interval {
  return Interval(min(div(tokens.begin, block), count - 1), min(ceil_div(tokens.end, block), count));
}

fn look(sequence: i32, heads: Interval, queries: Interval, keys: Interval) -> vec2<u32> {
  let rows = entries(queries, p.block_queries, p.mask_rows);
  let columns = entries(keys, p.block_keys, p.mask_columns);
  var on = 0u;
  var off = 0u;
  for (var head = heads.begin; head < heads.end; head++) {
    for (var row = rows.begin; row < rows.end && (on == 0u || off == 0u); row++) {
      let first = ((sequence * p.mask_heads + head) * p.mask_rows + row) * p.mask_words;
      for (var word = div(columns.begin, 32); 32 * word < columns.end; word++) {
        let inside = (0xffffffffu << u32(max(columns.begin - 32 * word, 0))) & (0xffffffffu >> u32(max(32 * word + 32 - columns.end, 0)));
        let found = bitcast<u32>(bits[first + word]);
        on |= found & inside;
        off |= ~found & inside;
      }
    }
  }
  return vec2(u32(on != 0u), u32(off == 0u));
}

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) group: vec3<u32>, @builtin(local_invocation_index) thread: u32) {
  let pair = (p.first_work + i32(group.x)) * (THREADS / 32) + i32(thread / 32u);
  let members = p.{{ "heads_per_kv" if transposed else "group" }};
  let units = ceil_div(p.mask_heads, members);
  let live = pair < p.mask_batches * units * p.survey_rows * p.survey_words;
  if (live) {
    let tile = pair % p.survey_words * 32 + i32(thread % 32u);
    let row = pair / p.survey_words % p.survey_rows * p.tile_rows;
    let unit = pair / p.survey_words / p.survey_rows;
    let heads = Interval(unit % units * members, min((unit % units + 1) * members, p.mask_heads));
    let own = Interval(div(row, p.group), ceil_div(row + p.tile_rows, p.group));
    let streamed = Interval(tile * p.tile_keys, (tile + 1) * p.tile_keys);
    findings[thread] = look(unit / units, heads, {{ "streamed, own" if transposed else "own, streamed" }}) << vec2(thread % 32u);
  }
  workgroupBarrier();
  if (live && thread % 32u == 0u) {
    var words = vec2(0u);
    for (var other = thread; other < thread + 32u; other++) {
      words |= findings[other];
    }
    survey[2 * pair] = bitcast<i32>(words.x);
    survey[2 * pair + 1] = bitcast<i32>(words.y);
  }
}
