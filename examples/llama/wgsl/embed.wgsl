// A workgroup copies one token's row of the embedding.

@group(0) @binding(3) var<storage> tokens: array<u32>;
@group(0) @binding(4) var<storage, read_write> output: array<mat2x4<f32>>;

@compute @workgroup_size(64)
fn main(@builtin(workgroup_id) group: vec3<u32>, @builtin(local_invocation_index) thread: u32) {
  for (var run = thread; run < shape.runs && group.y < bounds[1]; run += 64u) {
    output[group.y * shape.runs + run] = weights_at(tokens[group.y], run);
  }
}
