// Counts to 100,000 in a way that no compiler can shorten. Some software drivers silently end a shader's loops early.
@group(0) @binding(0) var<storage, read_write> count: atomic<u32>;

@compute @workgroup_size(1)
fn main() {
  while (atomicAdd(&count, 1u) < 99999u) {}
}
