// What both shaders start with. Weights stay in their file's format, and are widened as they are read.

struct Shape {
  // A row's runs of eight weights, and the rows.
  runs: u32,
  rows: u32,
  epsilon: f32,
  // Whether only the step's last token is wanted.
  last_only: u32,
}

@group(0) @binding(0) var<uniform> shape: Shape;
@group(0) @binding(1) var<storage> weights: array<vec4<u32>>;
// The attention's `cu_seqlens_q`: 0, and the number of tokens in this step.
@group(0) @binding(2) var<storage> bounds: array<u32, 2>;

fn widen(words: vec2<u32>) -> vec4<f32> {
  if (F16) {
    return vec4(unpack2x16float(words.x), unpack2x16float(words.y));
  }
  return bitcast<vec4<f32>>((words.xxyy << vec4(16u, 0u, 16u, 0u)) & vec4(0xffff0000u));
}

fn weights_at(row: u32, run: u32) -> mat2x4<f32> {
  let at = row * shape.runs + run;
  if (F32) {
    return mat2x4(bitcast<vec4<f32>>(weights[2u * at]), bitcast<vec4<f32>>(weights[2u * at + 1u]));
  }
  let words = weights[at];
  return mat2x4(widen(words.xy), widen(words.zw));
}
