// Turns a boolean mask into bits. Each thread makes one word.
#include "shared/prelude.wgsl"

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) group: vec3<u32>, @builtin(local_invocation_index) thread: u32) {
  let n = (p.first_work + i32(group.x)) * THREADS + i32(thread);
  let word = n % p.mask_words;
  let query = p.first_token + n / p.mask_words % p.tokens;
  let head = p.first_head + n / p.mask_words / p.tokens % p.heads;
  let sequence = p.first_batch + n / p.mask_words / p.tokens / p.heads;
  if (sequence >= p.first_batch + p.batches) {
    return;
  }
  let first = mask_row(sequence, query, head) + 32u * u32(word);
  var packed = 0u;
  for (var bit = 0u; bit < u32(min(p.mask_columns - 32 * word, 32)); bit++) {
    packed |= min(mask_bits(first + bit), 1u) << bit;
  }
  bits[((sequence * p.mask_heads + head) * p.mask_rows + query) * p.mask_words + word] = bitcast<i32>(packed);
}
