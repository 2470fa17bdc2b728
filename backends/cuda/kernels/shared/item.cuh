// A workgroup's item: from the work list, or from its index.
#pragma once
#include "shared/pattern.cuh"

// 0 in a kernel that has no tile of its own.
constexpr int TILE_ROWS = ROW_GROUPS * GROUP_ROWS;

DEVICE int group_of(const Params& p) { return GROUP ? GROUP : p.group; }
DEVICE int tokens_in(const Params& p, u32 rows) {
  return GROUP ? rows / max(GROUP, 1) : __umulhi(2 * rows, p.group_magic) >> p.group_shift;
}

// The head of each token's first row. A launch that is CUT has one member of each KV head.
DEVICE int first_head(const Params& p, const Item& item) {
  return CUT ? item.head * p.heads_per_kv + p.first_member : item.head * group_of(p);
}

// Which of its token's rows an item starts with.
DEVICE int member_of(const Item& item) { return GROUP && TILE_ROWS % max(GROUP, 1) == 0 ? 0 : item.member; }

// The rows of tile t of `rows` rows. Tiles count from the end, where a causal mask leaves the most keys.
DEVICE Interval tile_rows(const Params& p, int rows, int t) {
  return {max(0, rows - (t + 1) * p.tile_rows), rows - t * p.tile_rows};
}

// Narrows an item that stands for a whole sequence to tile t of its rows, and to its part of the keys that they see.
DEVICE void take_tile(const Params& p, Item& item, int t) {
  const int anchor = anchor_of(p, item);
  const Interval by_any =
      seen(p, anchor, {item.key_begin, item.key_end}, item.position, item.position + tokens_in(p, item.rows - 1));
  const u32 tile = KEYS ? KEYS : p.tile_keys;
  // Transposed, it is the first rows that see the most. A mask's tiles start where its blocks do.
  const Interval rows =
      TRANSPOSED || SPARSE ? Interval{t * p.tile_rows, min((t + 1) * p.tile_rows, item.rows)} : tile_rows(p, item.rows, t);
  item.index = tokens_in(p, rows.begin);
  item.member = rows.begin - item.index * p.group;
  item.token += item.index;
  item.position += item.index;
  item.rows = item.slot_step = rows.end - rows.begin;
  const int last = item.position + tokens_in(p, item.member + item.rows - 1);
  Interval keys = seen(p, anchor, by_any, item.position, last);
  // Whole tiles are quicker to copy, so the keys that only other rows see are taken along.
  const int first = keys.begin / tile * tile, end = (keys.end + tile - 1) / tile * tile;
  if (!keys.empty()) keys = {max(by_any.begin, first), min(by_any.end, end)};
  const Interval own = share(keys, tile, item.part, item.parts);
  item.key_begin = own.begin, item.key_end = own.end;
}

// A dense problem goes section by section, and through a section's longest tiles first. Where persistent blocks have
// fixed items, every other section goes the other way, so that neighbouring items are about as long.
DEVICE Item dense_item(const Params& p, u32 work) {
  const u32 rows = p.queries * p.group, tiles = ceil_div(rows, TILE_ROWS ? TILE_ROWS : p.tile_rows);
  const u32 tile_index = p.parts == 1 ? work : work / p.parts, first_unit = tile_index / (tiles * p.section) * p.section;
  const u32 units = min(u32(p.section), p.batch * p.heads - first_unit), within = tile_index - first_unit * tiles;
  const u32 unit = first_unit + within % units;
  Item item = {};
  item.sequence = item.key_batch = unit / p.heads;
  item.head = unit % p.heads;
  item.rows = rows;
  item.position = p.shift + (p.bottom_right ? p.keys - p.queries : 0);
  item.key_end = p.keys;
  item.part = work - tile_index * p.parts;
  item.parts = p.parts;
  item.flags = p.parts > 1 ? MERGED : 0;
  item.slot = tile_index * p.parts * min(int(rows), p.tile_rows);
  const bool turned = !TRANSPOSED && (SPARSE || (PERSISTENT && (p.batch * p.heads - 1 - first_unit) / p.section % 2));
  take_tile(p, item, turned ? tiles - 1 - within / units : within / units);
  return item;
}

// `wait` is called once nothing more can be done without reading memory.
template <class Wait>
DEVICE Item load_item(const Params& p, const View& workspace, u32 work, Wait wait) {
  Item item = LISTED ? Item{} : dense_item(p, work);
  const u32 n = work / p.heads;
  wait();
  if (LISTED) {
    item = workspace.part<Item>(p.items_at)[n];
    item.head = work - n * p.heads;
    item.slot = item.slot * p.heads + item.head * item.parts * item.slot_step;
  }
  if (SPARSE && KEYS && item.key_begin < item.key_end) Tiles(p, workspace, item).trim(item);
  return item;
}

// One row of an item. Rows past the last repeat it.
struct Row {
  int step, head;

  DEVICE Row(const Params& p, const Item& item, int row) {
    const u32 counted = member_of(item) + min(row, item.rows - 1);
    step = tokens_in(p, counted);
    head = first_head(p, item) + (counted - step * group_of(p));
  }

  template <class T = char>
  DEVICE T* in(const View& tensor, const Item& item) const {
    return tensor.row<T>(item.sequence, item.token + step, head);
  }

  // Its row of a tensor that is shaped like the scores.
  DEVICE const char* in_scores(const View& tensor, const Item& item) const {
    return tensor.row(item.sequence, item.index + step, head);
  }
};

// The keys that some position from that of row `first` to that of row `last` sees.
DEVICE Interval seen_by_rows(const Params& p, const Item& item, int first, int last) {
  const Row from(p, item, first), to(p, item, last);
  return seen(p, anchor_of(p, item), {item.key_begin, item.key_end}, item.position + from.step, item.position + to.step);
}
