// One workgroup for each sequence checks the pages that it needs, and copies their numbers into the workspace. No other
// kernel reads the caller's table, so none has to check a page.
#include "shared/prelude.wgsl"
#include "shared/mask.wgsl"
#include "shared/lengths.wgsl"

var<workgroup> first_difference: atomic<i32>;
var<workgroup> any_bad: atomic<u32>;

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) group: vec3<u32>, @builtin(local_invocation_index) thread: u32) {
  let b = p.first_work + i32(group.x);
  var counts = totals();
  if (p.packed != 0u) {
    // Where boundaries are out of order, the schedule marks the sequence as bad and these pages go unread.
    counts = max(vec2(0), clamp(boundaries(b + 1), vec2(0), counts) - clamp(boundaries(b), vec2(0), counts));
  }
  var record = Record();
  record.sequence = b;
  record.tokens = counts.x;
  var needed = Interval();
  if (describe(&record, Interval(0, counts.y)) == NO_FAULT) {
    let by_first = seen(anchor_at(record.flags, 0), Interval(record.key_begin, record.key_end), record.position, record.position);
    let first_seen = select(record.cached, by_first.begin, counts.x > 0);
    needed = Interval(min(first_seen, record.cached), record.key_end);
  }

  let end = select(ceil_div(needed.end, p.page_size), 0, is_empty(needed));
  let row_before = cache_row(max(b - 1, 0));
  let compares = p.sharing != 0u && b > 0 && u32(row_before) < u32(p.cache_rows);
  if (thread == 0u) {
    atomicStore(&first_difference, select(0, end, compares));
    atomicStore(&any_bad, 0u);
  }
  workgroupBarrier();
  for (var n = needed.begin / p.page_size + i32(thread); n < end; n += THREADS) {
    let page = block_table[block_table_row(record.key_batch, 0, n)];
    pages[b * p.table_width + n] = page;
    if (u32(page) >= u32(p.pool)) {
      atomicStore(&any_bad, 1u);
    }
    if (compares && page != block_table[block_table_row(row_before, 0, n)]) {
      atomicMin(&first_difference, n);
    }
  }
  workgroupBarrier();
  if (thread == 0u) {
    records[b + 1].bad_page = atomicLoad(&any_bad);
    records[b + 1].common_pages = atomicLoad(&first_difference);
  }
}
