// A boolean mask, as the bits that `pack_mask.cu` has left in the workspace, and as their survey.
#pragma once
#include "shared/mask.cuh"
#include "shared/view.cuh"

constexpr bool PATTERNED = ELEMENT_MASK || BLOCK_MASK || TREE_MASK;

// One query's bits. A tree's start at the key of the sequence's first query, and the keys before that are all shown.
struct MaskRow {
  const Params& p;
  const u32* words;

  DEVICE MaskRow(const Params& p, const View& workspace, int sequence, int head, int query) : p(p) {
    const int row = min(BLOCK_MASK ? query / p.block_queries : query, p.mask_rows - 1);
    const int unit = min(sequence, p.mask_batches - 1) * p.mask_heads + min(head, p.mask_heads - 1);
    words = workspace.part<u32>(p.mask_at) + (i64(unit) * p.mask_rows + row) * p.mask_words;
  }

  DEVICE u32 word(int n) const { return TREE_MASK && n < 0 ? ~0u : words[min(n, p.mask_words - 1)]; }

  // The bits of 16 keys from `key` on, which except in a tree is a multiple of 16. The first is right for any key.
  DEVICE u32 from(int key) const {
    const int column = BLOCK_MASK ? key / p.block_keys : key;
    const u32 bits = __funnelshift_r(word(column >> 5), TREE_MASK ? word((column >> 5) + 1) : 0, column);
    return BLOCK_MASK ? -(bits & 1) : bits;
  }
};

// The tiles of keys that an item visits. Where its mask has a survey, its first and its last are among them.
struct Tiles {
  // For every 32 tiles: those of which the item's rows see something, and those of which they see all.
  const uint2* survey = nullptr;
  int first, first_query;

  DEVICE Tiles(const Params& p, const View& workspace, const Item& item)
      : first(item.key_begin / max(KEYS, 1)), first_query(item.position - item.index) {
    if (!SPARSE || item.key_begin >= item.key_end) return;
    const int heads = TRANSPOSED ? p.heads_per_kv : p.group, units = ceil_div(p.mask_heads, heads);
    const int own = CUT ? item.head * p.heads_per_kv + p.first_member : item.head;
    const int unit = min(item.sequence, p.mask_batches - 1) * units + min(own, units - 1);
    const int row = min((item.index * p.group + item.member) / p.tile_rows, p.survey_rows - 1);
    survey = workspace.part<uint2>(p.survey_at) + (i64(unit) * p.survey_rows + row) * p.survey_words;
  }

  // The last wanted tile up to `tile`, or one before the first.
  DEVICE int down_from(int tile) const {
    for (; tile >= first; tile = tile / 32 * 32 - 1) {
      if (const u32 wanted = survey[tile / 32].x << (31 - tile % 32)) return tile - __clz(wanted);
    }
    return tile;
  }

  // Takes the hidden tiles off both ends of an item's keys.
  DEVICE void trim(Item& item) const {
    const int last = down_from((item.key_end - 1) / KEYS);
    item.key_end = last < first ? item.key_begin : min(item.key_end, (last + 1) * KEYS);
    for (int tile = first; tile <= last; tile = tile / 32 * 32 + 32) {
      const u32 wanted = survey[tile / 32].x >> tile % 32;
      if (!wanted) continue;
      item.key_begin = max(item.key_begin, (tile + __ffs(wanted) - 1) * KEYS);
      break;
    }
  }

  // How far back the next tile is. The whole warp has to ask, here and in the next two.
  DEVICE int gap(int tile) const { return SPARSE ? uniform(tile - down_from(tile - 1)) : 1; }

  // A key, some tiles further back.
  DEVICE int back(int key, int steps = 1) const {
    if (!SPARSE) return key - steps * KEYS;
    UNROLL for (int step = 0; step < steps; step++) key -= KEYS * gap(key / KEYS);
    return key;
  }

  // How many tiles follow this one, or some number above `most` if it is more than that.
  DEVICE int left_after(int tile, int most) const {
    if (!SPARSE) return tile - first;
    int count = 0;
    for (; count <= most && tile > uniform(first); count++) tile -= gap(tile);
    return count;
  }

  // Whether the mask hides none of `count` keys from `key` on, which lie in one tile.
  DEVICE bool show_all(int key, int count) const {
    if (SPARSE) return survey[key / KEYS / 32].y >> key / KEYS % 32 & 1;
    return !PATTERNED || (TREE_MASK && !TRANSPOSED && key + count <= first_query);
  }
};
