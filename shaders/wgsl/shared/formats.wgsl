// Number formats, to and from words.

fn unpack_f16(word: u32) -> vec2<f32> {
  return unpack2x16float(word);
}

fn unpack_bf16(word: u32) -> vec2<f32> {
  return bitcast<vec2<f32>>(vec2(word << 16u, word & 0xffff0000u));
}

fn pack_f16(pair: vec2<f32>) -> u32 {
  return pack2x16float(pair);
}

fn pack_bf16(pair: vec2<f32>) -> u32 {
  let bits = bitcast<vec2<u32>>(pair);
  let rounded = (bits + 0x7fffu + ((bits >> vec2(16u)) & vec2(1u))) >> vec2(16u);
  let halves = select(rounded, vec2(0x7fc0u), (bits & vec2(0x7fffffffu)) > vec2(0x7f800000u));
  return halves.x | (halves.y << 16u);
}

#if quantised
// From a word of the even elements and one of the odd ones, as f16.
fn interleave(words: vec2<u32>) -> vec4<f32> {
  return vec4(unpack2x16float(words.x), unpack2x16float(words.y)).xzyw;
}

fn join_bytes(bytes: vec4<u32>) -> u32 {
  return dot(bytes, vec4(1u, 1u << 8u, 1u << 16u, 1u << 24u));
}

// Its exponent and mantissa, set into an f16, give 2^-8 of the number. Where they are all ones, which is NaN, a carry
// fills that f16's exponent.
fn unpack_e4m3(word: u32) -> vec4<f32> {
  let magnitudes = vec2(word << 7u, word >> 1u) & vec2(0x3f803f80u);
  let others = (vec2(word << 8u, word) & vec2(0x80008000u)) | ((magnitudes + 0x00800080u) & vec2(0x40004000u));
  return interleave(magnitudes | others) * 256.0;
}

// Each byte becomes the mantissa of an f16 between 1024 and 1280, which is far quicker than converting integers.
fn unpack_i8(word: u32) -> vec4<f32> {
  return interleave((vec2(word, word >> 8u) & vec2(0x00ff00ffu)) ^ vec2(0x64806480u)) - 1152.0;
}

fn pack_e4m3(values: vec4<f32>) -> u32 {
  let size = bitcast<vec4<u32>>(values) & vec4(0x7fffffffu);
  // At most 448. Below 2^-6 it has no exponent.
  let bits = min(size, vec4(0x43e00000u));
  let normal = ((bits + 0x7ffffu + ((bits >> vec4(20u)) & vec4(1u))) >> vec4(20u)) - 120u * 8u;
  let magnitudes = select(normal, vec4<u32>(round(bitcast<vec4<f32>>(bits) * 512.0)), bits < vec4(0x3c800000u));
  let signs = (bitcast<vec4<u32>>(values) >> vec4(24u)) & vec4(0x80u);
  return join_bytes(select(magnitudes, vec4(0x7fu), size > vec4(0x7f800000u)) | signs);
}

fn pack_i8(values: vec4<f32>) -> u32 {
  return join_bytes(bitcast<vec4<u32>>(vec4<i32>(round(clamp(values, vec4(-128.0), vec4(127.0))))) & vec4(0xffu));
}
#endif
