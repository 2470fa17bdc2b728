// One workgroup checks the lengths and writes the work list.
//
// Records 1 to B are the sequences, 0 and B + 1 the packed rows before and after them, and B + 1 + r the prefix that
// record r shares with those after it. The list holds the items that leave partial results, then the others.
#include "shared/prelude.wgsl"
#include "shared/tiles.wgsl"
#include "shared/lengths.wgsl"
#include "shared/status.wgsl"

const SATURATED = 0x3fffffff;
// A record with more rows than this is bound by arithmetic ("heavy"), and one with fewer by memory ("light").
const LIGHT_ROWS = 16;
// The fewest keys that are worth sharing.
const SHARED_KEYS = 64;

struct Scan {
  before: vec4<i32>,
  total: vec4<i32>,
}

var<workgroup> cells: array<vec4<i32>, THREADS>;
var<private> thread: i32;

// Combines one value from each thread in order, by their maximum or by their saturating sum.
fn scan(own: vec4<i32>, by_maximum: bool) -> Scan {
  var value = own;
  workgroupBarrier();
  cells[thread] = value;
  for (var reach = 1; reach < THREADS; reach *= 2) {
    workgroupBarrier();
    let other = select(vec4(0), cells[max(thread - reach, 0)], thread >= reach);
    workgroupBarrier();
    value = select(min(value + other, vec4(SATURATED)), max(value, other), by_maximum);
    cells[thread] = value;
  }
  workgroupBarrier();
  return Scan(select(vec4(0), cells[max(thread - 1, 0)], thread > 0), cells[THREADS - 1]);
}

// This thread's run of `count` records.
fn own_records(count: i32) -> Interval {
  let each = ceil_div(count, THREADS);
  return Interval(min(thread * each, count), min((thread + 1) * each, count));
}

// Where record r's queries and keys end; 0 if that entry is out of range, or is the one that breaks its neighbours'
// order. A running maximum of these always divides the rows among the records, and moves only the sequences beside a
// bad entry.
fn record_ends(r: i32) -> vec2<i32> {
  if (r > p.batch) {
    return totals();
  }
  let entry = boundaries(r);
  let before = select(vec2(0), boundaries(max(r - 1, 0)), r > 0);
  let after = select(totals(), boundaries(min(r + 1, p.batch)), r < p.batch);
  let breaks_order = (before <= after) & ((entry < before) | (entry > after));
  return select(entry, vec2(0), breaks_order | (vec2<u32>(entry) > vec2<u32>(totals())));
}

fn read_lengths() {
  let run = own_records(p.batch + 2);
  var ends = vec2(0);
  for (var r = run.begin; r < run.end; r++) {
    ends = max(ends, record_ends(r));
  }
  ends = scan(vec4(ends, 0, 0), true).before.xy;

  for (var r = run.begin; r < run.end; r++) {
    let real = r >= 1 && r <= p.batch;
    var fault = NO_FAULT;
    #if "cu_seqlens_q" in has
    let begins = ends;
    ends = max(ends, record_ends(r));
    let moved = (vec2(r > 0) & (begins != boundaries(max(r - 1, 0))))
        | (vec2(r <= p.batch) & (ends != boundaries(min(r, p.batch))));
    if (moved.x) {
      fault = IN_CU_SEQLENS_{{ "K" if transposed else "Q" }};
    } else if (moved.y && real && {{ "true" if "cu_seqlens_k" in has else "false" }}) {
      fault = IN_CU_SEQLENS_{{ "Q" if transposed else "K" }};
    }
    #else
    let begins = vec2(0);
    ends = totals() * i32(real);
    #endif
    var bare = Record();
    bare.sequence = clamp(r - 1, 0, max(p.batch - 1, 0));
    bare.token = begins.x;
    bare.tokens = ends.x - begins.x;
    bare.new_token = begins.y;
    var record = bare;
    if (real && fault == NO_FAULT) {
      fault = describe(&record, Interval(begins.y, ends.y));
    }
    if (real && fault == NO_FAULT && p.page_size > 0) {
      record.common_pages = records[r].common_pages;
      fault = select(NO_FAULT, IN_BLOCK_TABLE, records[r].bad_page != 0u);
    }
    if (fault != NO_FAULT) {
      report(fault, bare.sequence);
      record = bare;
      record.flags = BAD;
    }
    records[r] = record;
    if (real && p.sharing != 0u) {
      records[p.batch + 1 + r] = Record();
    }
  }
}

// The keys that record r has in common with the one before, and that all queries of both see.
fn common_keys(r: i32) -> i32 {
  if (r < 2 || r > p.batch || records[r - 1].tokens == 0 || records[r].tokens == 0) {
    return 0;
  }
  let open = min(min(records[r - 1].position, records[r - 1].key_end), min(records[r].position, records[r].key_end));
  return min(records[r].common_pages * p.page_size, open);
}

// A short match beside a far longer one would only shorten the longer one's prefix.
fn joins_previous(r: i32) -> bool {
  return common_keys(r) >= max(SHARED_KEYS, max(common_keys(r - 1), common_keys(r + 1)) / 4);
}

fn find_prefixes() {
  for (var leader = 1 + thread; leader < p.batch; leader += THREADS) {
    if (joins_previous(leader) || !joins_previous(leader + 1)) {
      continue;
    }
    var prefix = records[leader];
    var end = leader + 1;
    for (; joins_previous(end); end++) {
      prefix.key_end = min(prefix.key_end, common_keys(end));
      prefix.tokens += records[end].tokens;
    }
    prefix.position = prefix.key_end;
    prefix.flags = PREFIX;
    records[p.batch + 1 + leader] = prefix;
    for (var r = leader; r < end; r++) {
      records[r].key_begin = prefix.key_end;
      records[r].prefix = p.batch + 1 + leader;
    }
  }
}

fn row_tiles(record: Record) -> i32 {
  let rows = record.tokens * {{ "1" if transposed else "p.heads_per_kv" }};
  return select(0, ceil_div(record.tokens * p.group, p.tile_rows), p.least_rows <= rows && rows <= p.most_rows);
}

// The most tiles of keys that one tile of rows visits.
fn key_tiles(record: Record) -> i32 {
  let keys = seen(anchor_at(record.flags, record.position), Interval(record.key_begin, record.key_end), record.position, record.position + record.tokens - 1);
  let window = u32(p.left) + u32(p.right) + u32(p.tile_rows);
  return select(ceil_div(i32(min(u32(keys.end - keys.begin), window)), p.tile_keys), 0, is_empty(keys));
}

// Items of the merged, heavy and light classes, and slots.
fn counts_before(r: i32) -> vec4<i32> {
  return vec4(records[r].merged_before, records[r].heavy_before, records[r].light_before, records[r].slots_before);
}

fn set_counts_before(r: i32, counts: vec4<i32>) {
  #for field in ["merged", "heavy", "light", "slots"]
  records[r].{{ field }}_before = counts[{{ loop.index0 }}];
  #endfor
}

// Gives each record parts in proportion to its share of all the work, and returns the items of each class.
fn divide(count: i32) -> vec4<i32> {
  let run = own_records(count);
  var work = vec4(0);
  for (var r = run.begin; r < run.end; r++) {
    let tiles = row_tiles(records[r]);
    let keys = key_tiles(records[r]);
    work = min(work + vec4(tiles, select(SATURATED, tiles * keys, keys <= SATURATED / max(tiles, 1)), 0, 0), vec4(SATURATED));
  }
  work = scan(work, false).total;
  // With more tiles than fit at once the last wave is ragged, so shorter items pay, down to 512 keys.
  let waves = select(1, clamp(work.y / p.wave / ceil_div(512, p.tile_keys), 1, p.waves), work.x > p.wave);
  let parts_per_tile = select(0.0, 1.00001 * f32(p.wave * waves) / f32(max(work.y, 1)), work.y < SATURATED);

  var counts = vec4(0);
  for (var r = run.begin; r < run.end; r++) {
    let record = records[r];
    let keys = key_tiles(record);
    let rows = record.tokens * p.group;
    let parts = select(max(1, min(i32(f32(keys) * parts_per_tile), keys / p.part_tiles)), p.parts, p.parts > 0);
    let merged = parts * p.cuts > 1 || record.prefix > 0 || (record.flags & PREFIX) != 0u;
    records[r].parts = parts;
    records[r].flags |= select(0u, MERGED, merged);
    set_counts_before(r, counts);
    let tiles = row_tiles(record);
    counts += parts * select(select(vec4(0, 0, tiles, 0), vec4(0, tiles, 0, 0), rows > LIGHT_ROWS),
                            vec4(tiles, 0, 0, rows * sign(tiles)), merged);
  }
  let offsets = scan(counts, false);
  for (var r = run.begin; r < run.end; r++) {
    set_counts_before(r, counts_before(r) + offsets.before);
  }
  return offsets.total;
}

// Item `wanted` of the list. Heavy items are spread among the first light ones, so that the two kinds run side by side.
fn list_item(count: i32, all: vec4<i32>, wanted: i32) -> Item {
  if (wanted >= all.x + all.y + all.z) {
    return Item();
  }
  // Prefixes are the last records and the longest items, so the merged class is taken backwards.
  var n = select(wanted, all.x - 1 - wanted, p.sharing != 0u);
  var kind = 0;
  if (wanted >= all.x) {
    n = wanted - all.x;
    let period = 1 + all.z / 3 * 2 / max(all.y, 1);
    let heavy = n < all.y * period && n % period == 0;
    kind = select(2, 1, heavy);
    n = select(n - min(n / period + 1, all.y), n / period, heavy);
  }
  var low = 0;
  var high = count - 1;
  while (low < high) {
    let middle = (low + high + 1) / 2;
    if (counts_before(middle)[kind] <= n) {
      low = middle;
    } else {
      high = middle - 1;
    }
  }
  let record = records[low];
  n -= counts_before(low)[kind];
  let t = in_turn(n / record.parts, row_tiles(record));
  var item = Item();
  #for field in ["sequence", "token", "position", "key_batch", "key_origin", "key_begin", "key_end", "parts", "flags"]
  item.{{ field }} = record.{{ field }};
  #endfor
  item.rows = record.tokens * p.group;
  item.part = n % record.parts;
  item.slot = record.slots_before + t * p.tile_rows * record.parts;
  item = take_tile(item, t);
  if (record.prefix > 0) {
    let prefix = records[record.prefix];
    let earlier = item.token + select((record.sequence - prefix.sequence) * p.queries, -prefix.token, p.packed != 0u);
    item.prefix_slot = prefix.slots_before;
    item.prefix_parts = prefix.parts;
    item.prefix_rows = prefix.tokens * p.group;
    item.prefix_row = earlier * p.group + item.member;
  }
  return item;
}

@compute @workgroup_size(THREADS)
fn main(@builtin(local_invocation_index) index: u32) {
  thread = i32(index);
  let count = p.batch * (1 + i32(p.sharing)) + 2;
  read_lengths();
  storageBarrier();
  if (p.sharing != 0u) {
    find_prefixes();
  }
  storageBarrier();
  let all = divide(count);
  storageBarrier();
  #if "arrivals" in has
  // The counters by which a tile's parts find out which of them finished last.
  for (var n = thread; n < all.x * p.heads; n += THREADS) {
    atomicStore(&arrivals[2 * n], 0u);
  }
  #endif
  for (var n = thread; n < p.capacity; n += THREADS) {
    items[n] = list_item(count, all, n);
  }
}
