// A workgroup's item: from the work list, or from its index. Its rows are those inside the launch's region.
#include "shared/tiles.wgsl"

#if listed
var<workgroup> agreed_item: Item;

fn list_entry(n: i32) -> Item {
  let at = p.items_at + u32(n) * {{ item_fields | length // 4 }}u;
  #for n in range(item_fields | length // 4)
  let words_{{ n }} = workspace[at + {{ n }}u];
  #endfor
  return Item(
    #for field, type in item_fields
    {{ type }}(words_{{ loop.index0 // 4 }}[{{ loop.index0 % 4 }}]),
    #endfor
  );
}

fn load_item(work: i32, thread: i32) -> Item {
  if (thread == 0) {
    let n = div(work, p.heads);
    var item = list_entry(n);
    #if cut
    // With cut keys every item has slots, which each launch takes from the start again.
    if (p.cuts > 1) {
      item.slot -= list_entry(div(p.first_work, p.heads)).slot;
    }
    #endif
    item.slot = (item.slot * p.heads + (work - n * p.heads) * item.parts * item.slot_step) * p.cuts;
    item.head = p.first_head + work - n * p.heads;
    #if cut
    let first = (p.first_token - item.token) * p.group - item.member;
    item = with_rows(item, Interval(first, first + p.tokens * p.group));
    if (p.packed == 0u && u32(item.sequence - p.first_batch) >= u32(p.batches)) {
      item.rows = 0;
    }
    #endif
    agreed_item = item;
  }
  return workgroupUniformLoad(&agreed_item);
}
#else
// A dense problem goes section by section, and through a section's longest tiles first.
fn load_item(work: i32, thread: i32) -> Item {
  var item = Item();
  item.rows = p.tokens * p.group;
  let tiles = ceil_div(item.rows, p.tile_rows);
  let tile = div(work, p.parts);
  let first_unit = div(tile, tiles * p.section) * p.section;
  let units = min(p.section, p.batches * p.heads - first_unit);
  let within = tile - first_unit * tiles;
  let unit = first_unit + within - div(within, units) * units;
  item.sequence = p.first_batch + div(unit, p.heads);
  item.key_batch = item.sequence;
  item.head = p.first_head + unit - div(unit, p.heads) * p.heads;
  item.token = p.first_token;
  item.index = p.first_token;
  item.position = p.first_token + p.shift + i32(p.bottom_right) * (p.keys - p.queries);
  item.key_end = p.keys;
  item.part = work - tile * p.parts;
  item.parts = p.parts;
  item.flags = select(0u, MERGED, p.parts * p.cuts > 1);
  item.slot = (work - item.part - p.first_work) * p.cuts * min(item.rows, p.tile_rows);
  return take_tile(item, in_turn(div(within, units), tiles));
}
#endif

// One row of an item: how many tokens after the item's first, and which head.
struct Row {
  step: i32,
  head: i32,
}

// Rows past the last repeat it.
fn row_of(item: Item, r: i32) -> Row {
  let counted = item.member + min(r, item.rows - 1);
  // Exact for every group that a problem can have, and far cheaper than dividing integers.
  let step = i32((f32(counted) + 0.5) / f32(p.group));
  return Row(step, item.head{{ "" if transposed else " * p.heads_per_kv + p.first_member + counted - step * p.group" }});
}

fn position_of(item: Item, r: i32) -> i32 {
  return item.position + row_of(item, r).step;
}

// The keys that an item has to visit in this launch.
fn item_keys(item: Item) -> Interval {
  #if cut and not page_size
  let bound = u32(item.key_batch - p.first_key_batch) < u32(p.key_batches);
  let first = p.first_key_row - item.key_origin;
  return overlap(Interval(item.key_begin, item.key_end), Interval(first, first + select(0, p.key_rows, bound)));
  #else
  return Interval(item.key_begin, item.key_end);
  #endif
}

// Where row r of this launch's part of an item leaves its partial result.
fn slot_of(item: Item, r: i32) -> u32 {
  return u32(item.slot + (item.part * p.cuts + p.cut) * item.slot_step + r);
}
