#set name, dtype, run, size = operand.name, operand.dtype, operand.run, operand.size
#set atomic = operand.element == "atomic<u32>"
#set words, ones = run * size // 4, {1: "0xffu", 2: "0xffffu", 4: "0xffffffffu"}[size]
#set four = "u32" if size == 1 else "vec" ~ size ~ "<u32>"
#if not operand.stashed
@group(0) @binding({{ operand.index + 2 }}){{ " @coherent" if fused and name == "workspace" else "" }}
var<storage, {{ "read_write" if operand.writable else "read" }}> {{ name }}: array<{{ operand.element }}>;
#endif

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
  let index = at / {{ 4 // size }}u;
  #if operand.stashed
  let word = workspace[index / 4u][index % 4u];
  #elif operand.vectors and words > 1
  let word = {{ name }}[index / {{ words }}u][index % {{ words }}u];
  #else
  let word = {{ "atomicLoad(&" ~ name ~ "[index])" if atomic else name ~ "[index]" }};
  #endif
  return (word >> (at % {{ 4 // size }}u * {{ 8 * size }}u)) & {{ ones }};
}
#endif

#if dtype not in ["i32", "bool"]
fn {{ name }}_widen(bits: {{ four }}) -> vec4<f32> {
  #if size == 2
  return vec4(unpack_{{ dtype }}(bits.x), unpack_{{ dtype }}(bits.y));
  #else
  return {{ "unpack_" ~ dtype if size == 1 else "bitcast<vec4<f32>>" }}(bits);
  #endif
}

fn {{ name }}_get(at: u32) -> f32 {
  return {{ name }}_widen({{ four }}({{ name }}_bits(at))).x;
}

#if operand.writable and not operand.stashed
fn {{ name }}_narrow(values: vec4<f32>) -> {{ four }} {
  #if size == 2
  return vec2(pack_{{ dtype }}(values.xy), pack_{{ dtype }}(values.zw));
  #else
  return {{ "pack_" ~ dtype if size == 1 else "bitcast<vec4<u32>>" }}(values);
  #endif
}

#if not operand.vectors
// Writes one element from the low end of `bits`.
fn {{ name }}_put(at: u32, bits: u32) {
  #if atomic
  // The rest of the word may be another thread's, or not this tensor's at all.
  let shift = at % {{ 4 // size }}u * {{ 8 * size }}u;
  atomicAnd(&{{ name }}[at / {{ 4 // size }}u], ~({{ ones }} << shift));
  atomicOr(&{{ name }}[at / {{ 4 // size }}u], (bits & {{ ones }}) << shift);
  #else
  {{ name }}[at] = bits;
  #endif
}
#endif
#endif
#endif

#if run
alias {{ name }}_Run = {{ "u32" if words == 1 else "vec" ~ words ~ "<u32>" }};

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
    bits{{ "[" ~ n * size // 4 ~ "]" if words > 1 else "" }} |= {{ name }}_bits(row + u32(column) + {{ n }}u) << {{ n * size % 4 * 8 }}u;
  }
  #endfor
  #endif
  return bits;
}

// The n-th four elements of a run.
fn {{ name }}_four(bits: {{ name }}_Run, n: i32) -> {{ four }} {
  return {{ "bits" if run == 4 else "bits[n]" if size == 1 else "select(bits.xy, bits.zw, n == 1)" }};
}
#endif

#if run == 4
fn {{ name }}_load(row: u32, column: i32, width: i32) -> vec4<f32> {
  return {{ name }}_widen({{ name }}_fetch(row, column, width));
}

#if operand.writable
// Writes those of four elements that lie inside the row's `width`.
fn {{ name }}_store(row: u32, column: i32, width: i32, values: vec4<f32>) {
  let bits = {{ name }}_narrow(values);
  #if operand.vectors
  if (column < width) {
    {{ name }}[row / 4u + u32(column) / 4u] = bits;
  }
  #else
  #for n in range(4)
  if (column + {{ n }} < width) {
    {{ name }}_put(row + u32(column) + {{ n }}u, bits{{ "[" ~ n * size // 4 ~ "]" if size > 1 else "" }} >> {{ n * size % 4 * 8 }}u);
  }
  #endfor
  #endif
}
#endif
#endif
