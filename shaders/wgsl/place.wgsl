// Moves rows into or out of a cache, with rotary embedding where there are tables.
#include "shared/prelude.wgsl"
#include "shared/rows.wgsl"
#if "status" in has
#include "shared/status.wgsl"
#endif

#if "records" in has
#set start = "new_token" if placement == "append" else "token"
// The record of the sequence that a token belongs to.
fn record_of(quad: Quad) -> Record {
  if (p.packed == 0u) {
    return records[quad.batch + 1];
  }
  var low = 0;
  var high = p.batch + 1;
  while (low < high) {
    let middle = (low + high + 1) / 2;
    if (records[middle].{{ start }} <= quad.token) {
      low = middle;
    } else {
      high = middle - 1;
    }
  }
  return records[low];
}
#endif

#if "rotary_cos" in has
// Element e of a row, turned with its partner.
fn rotated(row: u32, e: i32, value: f32, position: i32) -> f32 {
  if (e >= 2 * p.rotary_pairs) {
    return value;
  }
  let interleaved = p.rotary_interleaved != 0u;
  let second = select((e >= p.rotary_pairs), e % 2 == 1, interleaved);
  let pair = select(e % p.rotary_pairs, e / 2, interleaved);
  let partner = select(pair + select(p.rotary_pairs, 0, second), e ^ 1, interleaved);
  let turned = source_get(row + u32(partner)) * rotary_sin_get(rotary_sin_row(position, 0, pair));
  return value * rotary_cos_get(rotary_cos_row(position, 0, pair)) + select(-turned, turned, second);
}
#endif

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) group: vec3<u32>, @builtin(local_invocation_index) thread: u32) {
  let quad = quad_of(group.x, i32(thread), QUADS, {{ "p.heads_per_kv" if placement == "rotate" else "1" }});
  if (!quad.live) {
    return;
  }
  // Indices into the first two axes of the cache.
  var place = vec2(quad.batch, quad.token);

  #if "records" in has
  let record = record_of(quad);
  // Padding, like a bad sequence, has no keys.
  if (record.key_end == 0) {
    return;
  }
  let position = record.cached + (quad.token - record.{{ start }}){{ " * i32(p.rotary_advances)" if placement == "rotate" else "" }};
  #endif
  #if placement == "append"
  place = vec2(record.key_batch, position);
  if (p.page_size > 0) {
    place = vec2(pages[record.sequence * p.table_width + position / p.page_size], position % p.page_size);
  }
  #elif placement == "slots"
  let slot = pages_at(quad.token);
  if (slot < -1 || slot >= p.pool * p.page_size) {
    report(IN_SLOT_MAPPING, quad.token);
  }
  place = vec2(select(slot / p.page_size, -1, slot < 0), slot % p.page_size);
  #elif placement != "rotate"
  let pair = pages_row(quad.token / p.page_size, 0, 0);
  if (max(u32(pages[pair]), u32(pages[pair + 1u])) >= u32(p.pool)) {
    report(IN_PAGE_COPIES, quad.token / p.page_size);
    return;
  }
  place = vec2(pages[pair + {{ 0 if placement == "gather" else 1 }}u], quad.token % p.page_size);
  #endif
  #if placement != "rotate"
  if (any(vec2<u32>(place - vec2(p.first_key_batch, p.first_key_row)) >= vec2(u32(p.key_batches), u32(p.key_rows)))) {
    return;
  }
  #endif

  #set sides = ["place.x, place.y", "quad.batch, quad.token"]
  let row = source_row({{ sides[0 if placement == "gather" else 1] }}, quad.head);
  var values = source_load(row, quad.column, VALUE_DIM);
  #if "rotary_cos" in has
  values = vec4({% for n in range(4) %}rotated(row, quad.column + {{ n }}, values[{{ n }}], position), {% endfor %});
  #endif
  #if "scale" in has
  values /= scale_get(scale_row({{ "record.sequence" if "records" in has else "0" }}, 0, quad.head));
  #endif
  sink_store(sink_row({{ sides[1 if placement == "gather" else 0] }}, quad.head), quad.column, VALUE_DIM, values);
}
