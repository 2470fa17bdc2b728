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
