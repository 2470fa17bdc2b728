// Tiles of keys and values: fetched into registers a tile ahead, then staged in workgroup memory as f32. The widest
// heads would not fit there, so for them only a tile's place is staged, and each team reads storage.
#if direct
struct Staged {
  item: Item,
  keys: Interval,
  tile: i32,
}

#for side, tensor in [("key", "k"), ("value", "v")]
var<private> next_{{ side }}s: Staged;
var<private> {{ side }}_tile: Staged;

fn fetch_{{ side }}s(item: Item, keys: Interval, tile: i32) {
  next_{{ side }}s = Staged(item, keys, tile);
}

fn stage_{{ side }}s() {
  {{ side }}_tile = next_{{ side }}s;
}

fn {{ side }}_run(step: i32, n: i32, run: i32) -> vec4<f32> {
  let at = {{ side }}_tile;
  return {{ tensor }}_widen(fetch_{{ side }}(at.item, place_of(at.item, at.keys, at.tile * KEYS + step + n), run_column(run)));
}
#endfor
#endif
#for side, tensor, runs in [("key", "k", key_runs), ("value", "v", value_runs)] if not direct
#set turns = (tile.keys * runs * lanes + threads - 1) // threads
var<workgroup> {{ side }}_tile: array<vec4<f32>, KEYS * {{ runs }} * LANES>;
var<private> next_{{ side }}s: array<{{ tensor }}_Run, {{ turns }}>;

fn fetch_{{ side }}s(item: Item, keys: Interval, tile: i32) {
  const RUNS = {{ runs }}u * LANES;
  #for turn in range(turns)
  let at_{{ turn }} = u32(thread) + {{ turn * threads }}u;
  let place_{{ turn }} = place_of(item, keys, tile * KEYS + i32(at_{{ turn }} / RUNS));
  next_{{ side }}s[{{ turn }}] = fetch_{{ side }}(item, place_{{ turn }}, i32(at_{{ turn }} % RUNS * 4u));
  #endfor
}

fn stage_{{ side }}s() {
  #for turn in range(turns)
  #set left = tile.keys * runs * lanes - turn * threads
  if ({{ "true" if left >= threads else "thread < " ~ left }}) {
    {{ side }}_tile[thread + {{ turn * threads }}] = {{ tensor }}_widen(next_{{ side }}s[{{ turn }}]);
  }
  #endfor
}

// This thread's run of key n of a step.
fn {{ side }}_run(step: i32, n: i32, run: i32) -> vec4<f32> {
  return {{ side }}_tile[((step + n) * {{ runs }} + run) * LANES + lane()];
}
#endfor
