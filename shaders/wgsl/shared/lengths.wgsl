// Reading one sequence's lengths, which may hold anything.

const NO_FAULT = 0xffffffffu;

// Entry n of the boundaries of the queries, and of the keys or new tokens.
fn boundaries(n: i32) -> vec2<i32> {
  #if "cu_seqlens_q" in has
  return vec2(cu_seqlens_q_at(n), {{ "cu_seqlens_k" if "cu_seqlens_k" in has else "cu_seqlens_q" }}_at(n));
  #else
  return vec2(0);
  #endif
}

// What those boundaries divide.
fn totals() -> vec2<i32> {
  return vec2(p.queries, {{ "p.new_tokens" if "cache_seqlens" in has else "p.keys" }});
}

fn cache_row(b: i32) -> i32 {
  return {{ "cache_batch_idx_at(b)" if "cache_batch_idx" in has else "b" }};
}

// Fills in a record's keys and position, given its rows of `k`. Returns the tensor at fault, if any.
fn describe(record: ptr<function, Record>, keys: Interval) -> u32 {
  let b = (*record).sequence;
  let count = keys.end - keys.begin;
  #if "cache_seqlens" in has
  (*record).cached = cache_seqlens_at(b);
  (*record).key_batch = cache_row(b);
  (*record).key_begin = {{ "cache_leftpad_at(b)" if "cache_leftpad" in has else "0" }};
  let turned = max(count, select(1, (*record).tokens, p.rotary_advances != 0u));
  if ((*record).cached < 0 || (*record).cached > min(min(p.keys, p.covered_keys) - count, p.rotary_positions - turned)) {
    return IN_CACHE_SEQLENS;
  }
  if (u32((*record).key_batch) >= u32(p.cache_rows)) {
    return IN_CACHE_BATCH_IDX;
  }
  if (u32((*record).key_begin) > u32((*record).cached)) {
    return IN_CACHE_LEFTPAD;
  }
  #else
  (*record).key_batch = select(b, 0, p.packed != 0u);
  (*record).key_origin = keys.begin;
  if (count > p.covered_keys) {
    return IN_CU_SEQLENS_{{ "Q" if transposed else "K" }};
  }
  #endif
  if ((*record).tokens > p.covered_queries) {
    return IN_CU_SEQLENS_{{ "K" if transposed else "Q" }};
  }
  #if "prefix_lens" in has
  if (prefix_lens_at(b) < 0) {
    return IN_PREFIX_LENS;
  }
  (*record).flags = min(u32((*record).key_begin) + u32(prefix_lens_at(b)), 0xffffffffu >> ANCHOR_SHIFT) << ANCHOR_SHIFT;
  #elif chunked
  (*record).flags = u32((*record).key_begin) << ANCHOR_SHIFT;
  #endif
  (*record).key_end = (*record).cached + count;
  (*record).position = p.shift + select((*record).key_begin, (*record).key_end - (*record).tokens, p.bottom_right != 0u);
  return NO_FAULT;
}
