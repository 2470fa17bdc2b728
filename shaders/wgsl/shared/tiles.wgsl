// Cutting a sequence's rows into tiles.
#include "shared/mask.wgsl"

// The rows of tile t of `rows` rows. Tiles count from the end, where a causal mask leaves the most keys.
fn tile_rows(rows: i32, t: i32) -> Interval {
  return Interval(max(0, rows - (t + 1) * p.tile_rows), rows - t * p.tile_rows);
}

// Which of a sequence's `tiles` tiles is the n-th to start.
fn in_turn(n: i32, tiles: i32) -> i32 {
  return {{ "tiles - 1 - n" if sparse and not transposed else "n" }};
}

// The same item with only some of its rows.
fn with_rows(whole: Item, wanted: Interval) -> Item {
  let rows = overlap(wanted, Interval(0, whole.rows));
  let step = div(whole.member + rows.begin, p.group);
  var item = whole;
  item.member += rows.begin - step * p.group;
  item.token += step;
  item.position += step;
  item.index += step;
  item.rows = max(rows.end - rows.begin, 0);
  item.slot += rows.begin;
  return item;
}

// Tile t of an item that stands for a whole sequence, with its part of the keys that the tile sees.
fn take_tile(whole: Item, t: i32) -> Item {
  #if transposed or sparse
  // Transposed, it is the first rows that see the most. A mask's tiles start where its blocks do.
  let rows = Interval(t * p.tile_rows, (t + 1) * p.tile_rows);
  #else
  let rows = tile_rows(whole.rows, t);
  #endif
  var item = with_rows(whole, rows);
  item.slot = whole.slot;
  item.slot_step = item.rows;
  let last = item.position + div(item.member + item.rows - 1, p.group);
  let keys = share(seen(anchor_of(item), Interval(item.key_begin, item.key_end), item.position, last), item.part, item.parts);
  item.key_begin = keys.begin;
  item.key_end = keys.end;
  return item;
}
