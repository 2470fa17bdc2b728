// Which keys a query sees: one interval for each position.

struct Interval {
  begin: i32,
  end: i32,
}

fn is_empty(keys: Interval) -> bool {
  return keys.begin >= keys.end;
}

fn overlap(a: Interval, b: Interval) -> Interval {
  return Interval(max(a.begin, b.begin), min(a.end, b.end));
}

// Which of four keys from `first` on lie in the interval.
fn has_keys(keys: Interval, first: i32) -> vec4<bool> {
  return vec4<u32>(vec4(first - keys.begin) + vec4(0, 1, 2, 3)) < vec4(u32(max(keys.end - keys.begin, 0)));
}

// The position at which a sequence's chunks start, or its bidirectional prefix ends, given that of its first row.
fn anchor_at(flags: u32, position: i32) -> i32 {
  return i32(flags >> ANCHOR_SHIFT) - p.key_offset{{ " + position" if transposed else "" }};
}

fn anchor_of(item: Item) -> i32 {
  return anchor_at(item.flags, item.position - item.index);
}

#if chunked
// Vulkan leaves the remainder of a negative number undefined.
fn chunk_start(anchor: i32, position: i32) -> i32 {
  let past = position - anchor;
  let within = i32(u32(select(past, ~past, past < 0)) % u32(p.chunk));
  return position - select(within, p.chunk - 1 - within, past < 0);
}
#endif

// Those of `keys` that some position from `first` to `last` sees. With the two exchanged, those that all of them see.
fn seen(anchor: i32, keys: Interval, first: i32, last: i32) -> Interval {
  var reach = Interval(first - p.left, last + p.right + 1);
  #if chunked
  reach = overlap(reach, Interval(chunk_start(anchor, first), chunk_start(anchor, last) + p.chunk));
  #elif prefixed and transposed
  reach.begin = select(reach.begin, 0, first < anchor);
  #elif prefixed
  reach.end = max(reach.end, anchor);
  #endif
  return overlap(keys, reach);
}

// One of `parts` even shares of the tiles that `keys` touches. Tiles start at multiples of their length.
fn share(keys: Interval, part: i32, parts: i32) -> Interval {
  if (parts == 1 || is_empty(keys)) {
    return keys;
  }
  let tiles = ceil_div(keys.end, p.tile_keys) - div(keys.begin, p.tile_keys);
  let each = div(tiles, parts);
  let first = div(keys.begin, p.tile_keys) + part * each + min(part, tiles - each * parts);
  let count = each + i32(part < tiles - each * parts);
  return overlap(keys, Interval(first * p.tile_keys, (first + count) * p.tile_keys));
}
