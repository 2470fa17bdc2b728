// From products q·k to scores, and the dropout mask.

// The built-in tanh is NaN for large arguments on some GPUs, and imprecise for small ones on others.
fn precise_tanh(unclamped: vec4<f32>) -> vec4<f32> {
  let x = clamp(unclamped, vec4(-20.0), vec4(20.0));
  let square = x * x;
  let series = -1.0 / 3.0 + square * (2.0 / 15.0 + square * (-17.0 / 315.0 + square * (62.0 / 2835.0)));
  return select(1.0 - 2.0 / (exp2(x * (2.0 * LOG2_E)) + 1.0), x + x * square * series, abs(x) < vec4(0.25));
}

// Scores before ALiBi.
fn capped(products: vec4<f32>) -> vec4<f32> {
  #if softcap
  return p.softcap * precise_tanh(products * p.scale / p.softcap);
  #else
  return products * p.scale;
  #endif
}

// `distance` is that of the first of four neighbouring keys.
fn with_alibi(scores: vec4<f32>, slope: f32, distance: i32) -> vec4<f32> {
  #if alibi
  return scores - slope * vec4<f32>(abs(vec4(distance) - vec4(0, 1, 2, 3)));
  #else
  return scores;
  #endif
}

// The scores with the elements of the bias at `at`, or LOWEST where those are masks.
fn with_bias(scores: vec4<f32>, at: vec4<u32>) -> vec4<f32> {
  #for bias in operands if bias.name == "bias"
  // The bits of the dtype's minimum, of which bf16's counts in f32 too, and how far beyond them those of minus infinity are.
  #set lowest, beyond = {"f16": ["0xfbffu", "1u"], "bf16": ["0xff7fu", "1u"], "f32": ["0xff7f0000u", "0x10000u"]}[bias.dtype]
  let bits = vec4({% for n in range(4) %}bias_bits(at[{{ n }}]), {% endfor %});
  let masks = bits - {{ lowest }} <= vec4({{ beyond }});
  let plain = select(bits, vec4(0u), masks);
  return select(scores + bias_widen({{ "plain" if bias.dtype == "f32" else "plain.xz | (plain.yw << vec2(16u))" }}), vec4(LOWEST), masks);
  #else
  return scores;
  #endfor
}

fn slope_of(sequence: i32, head: i32) -> f32 {
  return {{ "alibi_slopes_get(alibi_slopes_row(sequence, 0, head))" if alibi else "0.0" }};
}

fn scramble(seed: vec4<u32>) -> vec4<u32> {
  var x = (seed ^ (seed >> vec4(16u))) * 0x7feb352du;
  x = (x ^ (x >> vec4(15u))) * 0x846ca68bu;
  return x ^ (x >> vec4(16u));
}

fn query_hash(sequence: i32, head: i32, queries: vec4<i32>) -> vec4<u32> {
  let of_head = scramble(scramble(scramble(vec4(p.seed_low)) + u32(sequence)) + u32(p.head_offset) + u32(head));
  return scramble(of_head + vec4<u32>(p.query_offset + queries));
}

fn key_hash(keys: vec4<i32>) -> vec4<u32> {
  return scramble(scramble(vec4(p.seed_high ^ 0x9e3779b9u)) + vec4<u32>(p.key_offset + keys));
}

fn is_kept(queries: vec4<u32>, keys: vec4<u32>) -> vec4<bool> {
  return {{ "scramble(queries ^ keys) >= vec4(p.dropout_threshold)" if dropout else "vec4(true)" }};
}
