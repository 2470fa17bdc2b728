// A boolean mask, as the bits that `pack_mask.wgsl` has left in the workspace, and as their survey.
#if pattern

fn workspace_word(start: u32, n: u32) -> u32 {
  return workspace[start + n / 4u][n % 4u];
}

// Where a query's bits start.
fn mask_row(sequence: i32, head: i32, query: i32) -> u32 {
  let row = min({{ "div(query, p.block_queries)" if pattern == "blocks" else "query" }}, p.mask_rows - 1);
  return u32(((min(sequence, p.mask_batches - 1) * p.mask_heads + min(head, p.mask_heads - 1)) * p.mask_rows + row) * p.mask_words);
}

// A row's bits from that of a key on, as far as the end of their word.
fn mask_bits(row: u32, key: i32) -> u32 {
  let column = min(u32(key){{ " / u32(p.block_keys)" if pattern == "blocks" else "" }}, u32(p.mask_columns - 1));
  return workspace_word(p.mask_at, row + column / 32u) >> (column % 32u);
}

// Which of four keys from `first` on a row shows. A tree's bits start at the key of the sequence's first query.
fn shown(row: u32, first: i32, first_query: i32) -> vec4<bool> {
  #if pattern == "tree"
  let nodes = first - first_query + vec4(0, 1, 2, 3);
  if (nodes.w < 0) {
    return vec4(true);
  }
  let bits = vec4({% for n in range(4) %}mask_bits(row, nodes[{{ n }}]), {% endfor %});
  return (nodes < vec4(0)) | ((bits & vec4(1u)) != vec4(0u));
  #else
  return (vec4(mask_bits(row, first)) & {{ "vec4(1u)" if pattern == "blocks" else "vec4(1u, 2u, 4u, 8u)" }}) != vec4(0u);
  #endif
}
#endif

// A kernel that redoes tiles has other ones than the survey.
#if sparse and not redo
var<workgroup> agreed_tile: i32;

// For the 32 tiles of keys that `tile` is among: those of which the item's rows see something, and those of which they see
// all. Where a launch is cut, the rows can lie in two of the survey's tiles.
fn survey_of(item: Item, tile: i32) -> vec2<u32> {
  let heads = p.{{ "heads_per_kv" if transposed else "group" }};
  let units = ceil_div(p.mask_heads, heads);
  let unit = min(item.sequence, p.mask_batches - 1) * units + min(div(item.head * p.heads_per_kv + p.first_member, heads), units - 1);
  #for n in range(2 if cut else 1)
  let row_{{ n }} = min(div(item.index * p.group + item.member + {{ n }} * (item.rows - 1), p.tile_rows), p.survey_rows - 1);
  let at_{{ n }} = 2u * u32((unit * p.survey_rows + row_{{ n }}) * p.survey_words + div(tile, 32));
  let pair_{{ n }} = vec2(workspace_word(p.survey_at, at_{{ n }}), workspace_word(p.survey_at, at_{{ n }} + 1u));
  #endfor
  return {{ "vec2(pair_0.x | pair_1.x, pair_0.y & pair_1.y)" if cut else "pair_0" }};
}

// The last tile up to `last` that has to be visited, or one before `keys`. The whole workgroup has to ask.
fn tile_from(item: Item, keys: Interval, last: i32) -> i32 {
  if (thread == 0) {
    var tile = last;
    while ((tile + 1) * KEYS > keys.begin) {
      let wanted = survey_of(item, tile).x << u32(31 - (tile & 31));
      tile -= min(i32(countLeadingZeros(wanted)), (tile & 31) + 1);
      if (wanted != 0u) {
        break;
      }
    }
    agreed_tile = tile;
  }
  return workgroupUniformLoad(&agreed_tile);
}
#else
fn tile_from(item: Item, keys: Interval, last: i32) -> i32 {
  return last;
}
#endif

// Whether the mask hides nothing of a tile that has keys.
fn shows_all(item: Item, tile: i32) -> bool {
  #if sparse and not redo
  return ((survey_of(item, tile).y >> u32(tile & 31)) & 1u) != 0u;
  #elif pattern == "tree"
  return (tile + 1) * {{ tile.keys }} <= item.position - item.index;
  #else
  return {{ "false" if pattern else "true" }};
  #endif
}
