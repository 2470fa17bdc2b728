// Tiles of keys and values: fetched into registers a tile ahead, then staged in workgroup memory as f16.
#from "matrix/macros.wgsl" import repeat, run_array

// The largest magnitudes that this thread has converted from bf16.
#for name in ["q", "dout", "key", "value"]
var<private> {{ name }}_peak: vec2<f16>;
#endfor

// The n-th four elements of a run. f16 is not multiplied by the gain.
#for operand in operands if operand.run == 8
#set name = operand.name
fn {{ name }}_as_f16(bits: {{ name }}_Run, n: i32, gain: f32, peak: ptr<private, vec2<f16>>) -> vec4<f16> {
  #if operand.dtype == "f16"
  return bitcast<vec4<f16>>({{ name }}_four(bits, n));
  #else
  let values = vec4<f16>({{ name }}_widen({{ name }}_four(bits, n)) * gain);
  *peak = max(*peak, max(abs(values.xy), abs(values.zw)));
  return values;
  #endif
}
#endfor

// A row of the staged tile is a key, then its value.
#set key_chunks, value_chunks = (head_dim + matrix - 1) // matrix * matrix // 8, (value_dim + matrix - 1) // matrix * matrix // 8
const TILE_PITCH = 2 * ({{ key_chunks + value_chunks }} | 1);
{{ run_array("staged", "f16", "KEYS * TILE_PITCH") }}

#for side, tensor, chunks, start in [("key", "k", key_chunks, 0), ("value", "v", value_chunks, 2 * key_chunks)]
#set turns = (tile.keys * chunks + threads - 1) // threads
var<private> next_{{ side }}s: array<{{ tensor }}_Run, {{ turns }}>;

fn fetch_{{ side }}s(item: Item, keys: Interval, tile: i32) {
  #call repeat("turn", turns)
    let chunk = u32(thread + turn * THREADS);
    let place = place_of(item, keys, tile * KEYS + i32(chunk / {{ chunks }}u));
    next_{{ side }}s[turn] = fetch_{{ side }}(item, place, i32(chunk % {{ chunks }}u) * 8);
  #endcall
}

fn stage_{{ side }}s(gain: f32) {
  #call repeat("turn", turns)
    let chunk = u32(thread + turn * THREADS);
    if ((turn + 1) * THREADS <= KEYS * {{ chunks }} || chunk < KEYS * {{ chunks }}) {
      let at = i32(chunk / {{ chunks }}u) * TILE_PITCH + {{ start }} + i32(chunk % {{ chunks }}u) * 2;
      staged_put(at, {{ tensor }}_as_f16(next_{{ side }}s[turn], 0, gain, &{{ side }}_peak));
      staged_put(at + 1, {{ tensor }}_as_f16(next_{{ side }}s[turn], 1, gain, &{{ side }}_peak));
    }
  #endcall
}

// Block n of a step's rows, and block j of their elements.
#for suffix, load in [("", "coopLoadT"), ("_transposed", "coopLoad")]
fn {{ side }}_block{{ suffix }}(step: i32, n: i32, j: i32) -> Right {
  let at = (step * STEP + n * SIDE) * TILE_PITCH + {{ start }} + j * SIDE / 4;
  return {{ load }}<Right>(&staged.entries[at * RUN], u32(TILE_PITCH * RUN));
}
#endfor
#endfor
