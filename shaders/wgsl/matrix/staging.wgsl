// Tiles of keys and values: fetched into registers a tile ahead, then staged in workgroup memory as f16.
#from "matrix/macros.wgsl" import repeat, run_array

// The largest magnitudes that this thread has converted from bf16.
#for name in ["q", "dout", "key", "value"]
var<private> {{ name }}_peak: vec2<f16>;
#endfor

// Only bf16 is multiplied by the gain.
fn to_f16(bits: vec2<u32>, gain: f32, peak: ptr<private, vec2<f16>>) -> vec4<f16> {
  #if dtype == "bf16"
  let values = vec4<f16>(vec4(unpack_bf16(bits.x), unpack_bf16(bits.y)) * gain);
  *peak = max(*peak, max(abs(values.xy), abs(values.zw)));
  return values;
  #else
  return bitcast<vec4<f16>>(bits);
  #endif
}

// A row of the staged tile is a key, then its value.
#set key_chunks, value_chunks = (head_dim + matrix - 1) // matrix * matrix // 8, (value_dim + matrix - 1) // matrix * matrix // 8
const TILE_PITCH = 2 * ({{ key_chunks + value_chunks }} | 1);
{{ run_array("staged", "f16", "KEYS * TILE_PITCH") }}

#for side, chunks, start in [("key", key_chunks, 0), ("value", value_chunks, 2 * key_chunks)]
#set turns = (tile.keys * chunks + threads - 1) // threads
var<private> next_{{ side }}s: array<vec4<u32>, {{ turns }}>;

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
      staged_put(at, to_f16(next_{{ side }}s[turn].xy, gain, &{{ side }}_peak));
      staged_put(at + 1, to_f16(next_{{ side }}s[turn].zw, gain, &{{ side }}_peak));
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
