// Attention as it was before flash attention: scores, softmax, then values, with the scores in memory between them.
// Numbers are stored as f16, four to an element, and summed in f32. Lengths are multiples of 64.

const HEADS = 8u;
const DIM = 64u;
override LENGTH: u32;
// Whether `product` computes Q·Kᵀ, or else P·V.
override SCORES: bool;

@group(0) @binding(0) var<storage> a: array<vec2u>;
@group(0) @binding(1) var<storage> b: array<vec2u>;
@group(0) @binding(2) var<storage, read_write> c: array<vec2u>;

var<workgroup> a_tile: array<vec4f, 256>;
var<workgroup> b_tile: array<vec4f, 256>;
var<workgroup> states: array<vec2f, 64>;

fn widen(words: vec2u) -> vec4f {
  return vec4(unpack2x16float(words.x), unpack2x16float(words.y));
}

fn narrow(values: vec4f) -> vec2u {
  return vec2(pack2x16float(values.xy), pack2x16float(values.zw));
}

// Where four elements lie in [token, head, DIM], and in [head, query, key].
fn in_tokens(head: u32, row: u32, quad: u32) -> u32 {
  return (row * HEADS + head) * (DIM / 4u) + quad;
}

fn in_scores(head: u32, row: u32, quad: u32) -> u32 {
  return (head * LENGTH + row) * (LENGTH / 4u) + quad;
}

// A workgroup takes 64 × 64 of the result, 16 deep at a time through workgroup memory. A thread keeps 4 × 4 in registers.
@compute @workgroup_size(256)
fn product(@builtin(workgroup_id) group: vec3u, @builtin(local_invocation_index) thread: u32) {
  let head = group.z;
  let x = thread % 16u;
  let y = thread / 16u;
  let row = thread / 4u;
  var sums: mat4x4f;
  for (var depth = 0u; depth < select(LENGTH, DIM, SCORES); depth += 16u) {
    let quad = depth / 4u + thread % 4u;
    if (SCORES) {
      a_tile[thread] = widen(a[in_tokens(head, group.y * 64u + row, quad)]) * inverseSqrt(f32(DIM));
      b_tile[(thread % 4u * 4u + row % 4u) * 16u + y] = widen(b[in_tokens(head, group.x * 64u + row, quad)]);
    } else {
      a_tile[thread] = widen(a[in_scores(head, group.y * 64u + row, quad)]);
      b_tile[thread] = widen(b[in_tokens(head, depth + y, x)]);
    }
    workgroupBarrier();
    for (var step = 0u; step < 4u; step++) {
      let i = y * 16u + step;
      let j = step * 64u + x;
      let left = mat4x4(a_tile[i], a_tile[i + 4u], a_tile[i + 8u], a_tile[i + 12u]);
      let right = mat4x4(b_tile[j], b_tile[j + 16u], b_tile[j + 32u], b_tile[j + 48u]);
      if (SCORES) {
        sums += transpose(right) * left;
      } else {
        sums += right * left;
      }
    }
    workgroupBarrier();
  }
  let top = group.y * 64u + y * 4u;
  let at = select(in_tokens(head, top, x), in_scores(head, top, group.x * 16u + x), SCORES);
  let stride = select(HEADS * DIM, LENGTH, SCORES) / 4u;
  c[at] = narrow(sums[0]);
  c[at + stride] = narrow(sums[1]);
  c[at + 2u * stride] = narrow(sums[2]);
  c[at + 3u * stride] = narrow(sums[3]);
}

// A maximum, and the sum of exponentials below it.
fn merged(p: vec2f, q: vec2f) -> vec2f {
  let top = max(p.x, q.x);
  return vec2(top, p.y * exp(p.x - top) + q.y * exp(q.x - top));
}

// A workgroup takes a row, in place. It reads it once for the maximum and the sum together, and once to scale it.
@compute @workgroup_size(64)
fn softmax(@builtin(workgroup_id) group: vec3u, @builtin(local_invocation_index) thread: u32) {
  let row = in_scores(group.y, group.x, 0u);
  var state = vec2(-65504.0, 0.0);
  for (var quad = thread; quad < LENGTH / 4u; quad += 64u) {
    let scores = widen(c[row + quad]);
    let top = max(max(scores.x, scores.y), max(scores.z, scores.w));
    state = merged(state, vec2(top, dot(exp(scores - top), vec4(1.0))));
  }
  states[thread] = state;
  for (var half = 32u; half > 0u; half /= 2u) {
    workgroupBarrier();
    if (thread < half) {
      states[thread] = merged(states[thread], states[thread + half]);
    }
  }
  workgroupBarrier();
  let whole = states[0];
  for (var quad = thread; quad < LENGTH / 4u; quad += 64u) {
    c[row + quad] = narrow(exp(widen(c[row + quad]) - whole.x) / whole.y);
  }
}
