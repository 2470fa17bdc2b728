// A linear layer. A workgroup takes ROWS outputs of TOKENS tokens, and LANES threads share each dot product.
//
// With NORM the input goes through RMSNorm first, and without it the output is added to the residual stream.
// With GATED the weights have a second half, and the output is SwiGLU's silu(first) * second.

const LANES = 16u;

@group(0) @binding(3) var<storage> input: array<mat2x4<f32>>;
@group(0) @binding(4) var<storage, read_write> output: array<f32>;
@group(0) @binding(5) var<storage> gains: array<mat2x4<f32>>;

// Each thread's part of both products, and of the input's squares.
var<workgroup> parts: array<array<vec3<f32>, LANES * ROWS>, TOKENS>;

fn dot8(a: mat2x4<f32>, b: mat2x4<f32>) -> f32 {
  return dot(a[0], b[0]) + dot(a[1], b[1]);
}

fn gained(values: mat2x4<f32>, run: u32) -> mat2x4<f32> {
  if (NORM) {
    return mat2x4(values[0] * gains[run][0], values[1] * gains[run][1]);
  }
  return values;
}

@compute @workgroup_size(LANES * ROWS)
fn main(@builtin(workgroup_id) group: vec3<u32>, @builtin(local_invocation_index) thread: u32) {
  let lane = thread % LANES;
  let row = group.x * ROWS + thread / LANES;
  let last = bounds[1] - 1u;
  let first = group.y * TOKENS + shape.last_only * last;

  var sums: array<vec3<f32>, TOKENS>;
  for (var run = lane; run < shape.runs && row < shape.rows; run += LANES) {
    let upper = gained(weights_at(row, run), run);
    var lower: mat2x4<f32>;
    if (GATED) {
      lower = gained(weights_at(shape.rows + row, run), run);
    }
    for (var t = 0u; t < TOKENS; t++) {
      let x = input[min(first + t, last) * shape.runs + run];
      sums[t].x += dot8(upper, x);
      if (GATED) {
        sums[t].y += dot8(lower, x);
      }
      if (NORM) {
        sums[t].z += dot8(x, x);
      }
    }
  }
  for (var t = 0u; t < TOKENS; t++) {
    parts[t][thread] = sums[t];
  }
  workgroupBarrier();

  // Each of a row's first threads finishes one token.
  if (lane >= TOKENS || first + lane > last || row >= shape.rows) {
    return;
  }
  var sum = vec3(0.0);
  for (var n = 0u; n < LANES; n++) {
    sum += parts[lane][thread - lane + n];
  }
  let at = (group.y * TOKENS + lane) * shape.rows + row;
  if (NORM) {
    let both = sum.xy * inverseSqrt(sum.z / f32(8u * shape.runs) + shape.epsilon);
    output[at] = select(both.x, both.x / (1.0 + exp(min(-both.x, 80.0))) * both.y, GATED);
  } else {
    output[at] += sum.x;
  }
}
