// Finding a key in memory.

// Indices into the first two axes of `k` and `v`.
struct Place {
  batch: i32,
  row: i32,
  // False for a key whose page another launch reads. Its place is then some other key's.
  bound: bool,
}

// Keys outside `keys` repeat the nearest one inside, and have to be masked.
fn place_of(item: Item, keys: Interval, wanted: i32) -> Place {
  let key = clamp(wanted, keys.begin, keys.end - 1);
  #if page_size
  let entry = u32(item.sequence * p.table_width) + u32(key) / {{ page_size }}u;
  let page = i32(workspace[p.pages_at + entry / 4u][entry % 4u]);
  let bound = {{ "u32(page - p.first_key_batch) < u32(p.key_batches)" if partial_pool else "true" }};
  return Place(select(p.first_key_batch, page, bound), i32(u32(key) % {{ page_size }}u), bound);
  #else
  return Place(item.key_batch, item.key_origin + key, true);
  #endif
}

fn fetch_key(item: Item, place: Place, column: i32) -> k_Run {
  return k_fetch(k_row(place.batch, place.row, item.head), column, HEAD_DIM);
}

fn fetch_value(item: Item, place: Place, column: i32) -> v_Run {
  let bits = v_fetch(v_row(place.batch, place.row, item.head), column, VALUE_DIM);
  return select(v_Run(), bits, place.bound);
}

// Which of four keys from `first` on a row sees, given its own interval of the item's `keys`.
fn sees(item: Item, keys: Interval, own: Interval, first: i32) -> vec4<bool> {
  #if partial_pool
  let bound = vec4({% for n in range(4) %}place_of(item, keys, first + {{ n }}).bound, {% endfor %});
  return has_keys(own, first) & bound;
  #else
  return has_keys(own, first);
  #endif
}
