// Fills a buffer with f16 noise of unit variance.

@group(0) @binding(0) var<storage> seed: u32;
@group(0) @binding(1) var<storage, read_write> words: array<u32>;

fn mix(x: u32) -> u32 {
  let y = (x ^ (x >> 16u)) * 0x7feb352du;
  let z = (y ^ (y >> 15u)) * 0x846ca68bu;
  return z ^ (z >> 16u);
}

@compute @workgroup_size(256)
fn main(@builtin(global_invocation_id) thread: vec3u, @builtin(num_workgroups) groups: vec3u) {
  for (var n = thread.x; n < arrayLength(&words); n += 256u * groups.x) {
    words[n] = pack2x16float(unpack2x16snorm(mix(n + mix(seed))) * sqrt(3.0));
  }
}
