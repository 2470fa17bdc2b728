#set name, dtype, run = operand.name, operand.dtype, operand.run
#set half = dtype in ["f16", "bf16"]
#set atomic = operand.element == "atomic<u32>"
#set words = 2 if half and run != 8 else 4
@group(0) @binding({{ operand.index + 2 }}){{ " @coherent" if fused and name == "workspace" else "" }}
var<storage, {{ "read_write" if operand.writable else "read" }}> {{ name }}: array<{{ operand.element }}>;

// The index of a row's first element.
fn {{ name }}_row(batch: i32, token: i32, head: i32) -> u32 {
  let view = views[{{ operand.index }}];
  return view.x + u32(batch) * view.y + u32(token) * view.z + u32(head) * view.w;
}

#if operand.element == "i32"
fn {{ name }}_at(index: i32) -> i32 {
  return {{ name }}[views[{{ operand.index }}].x + u32(index)];
}
#elif dtype != "i32"
// One element's bits.
fn {{ name }}_bits(at: u32) -> u32 {
  let index = at{{ " / 2u" if half else "" }};
  #if operand.vectors
  let word = {{ name }}[index / {{ words }}u][index % {{ words }}u];
  #else
  let word = {{ "atomicLoad(&" ~ name ~ "[index])" if atomic else name ~ "[index]" }};
  #endif
  return {{ "(word >> (at % 2u * 16u)) & 0xffffu" if half else "word" }};
}

fn {{ name }}_get(at: u32) -> f32 {
  return {{ "unpack_" ~ dtype if half else "bitcast<f32>" }}({{ name }}_bits(at)){{ ".x" if half else "" }};
}
#endif

#if run
alias {{ name }}_Run = vec{{ words }}<u32>;

// The bits of {{ run }} elements of a row, from `column` on; zeros past the row's `width`.
fn {{ name }}_fetch(row: u32, column: i32, width: i32) -> {{ name }}_Run {
  var bits = {{ name }}_Run();
  #if operand.vectors
  if (column < width) {
    bits = {{ name }}[row / {{ run }}u + u32(column) / {{ run }}u];
  }
  #else
  #for n in range(run)
  if (column + {{ n }} < width) {
    bits[{{ n * words // run }}] |= {{ name }}_bits(row + u32(column) + {{ n }}u) << {{ n % 2 * 16 if half else 0 }}u;
  }
  #endfor
  #endif
  return bits;
}
#endif

#if run
fn {{ name }}_widen(bits: vec{{ 2 if half else 4 }}<u32>) -> vec4<f32> {
  #if half
  return vec4(unpack_{{ dtype }}(bits.x), unpack_{{ dtype }}(bits.y));
  #else
  return bitcast<vec4<f32>>(bits);
  #endif
}
#endif

#if run == 4
fn {{ name }}_load(row: u32, column: i32, width: i32) -> vec4<f32> {
  return {{ name }}_widen({{ name }}_fetch(row, column, width));
}

#if operand.writable
// Writes those of four elements that lie inside the row's `width`.
fn {{ name }}_store(row: u32, column: i32, width: i32, values: vec4<f32>) {
  #if half
  let bits = vec2(pack_{{ dtype }}(values.xy), pack_{{ dtype }}(values.zw));
  #else
  let bits = bitcast<vec4<u32>>(values);
  #endif
  #if operand.vectors
  if (column < width) {
    {{ name }}[row / 4u + u32(column) / 4u] = bits;
  }
  #else
  #for n in range(4)
  if (column + {{ n }} < width) {
    let at = row + u32(column) + {{ n }}u;
    #if half
    // The other half of the word may be another thread's, or not this tensor's at all.
    atomicAnd(&{{ name }}[at / 2u], 0xffff0000u >> (at % 2u * 16u));
    atomicOr(&{{ name }}[at / 2u], ((bits[{{ n // 2 }}] >> {{ n % 2 * 16 }}u) & 0xffffu) << (at % 2u * 16u));
    #else
    {{ name }}[at] = bits[{{ n }}];
    #endif
  }
  #endfor
  #endif
}
#endif
#endif
