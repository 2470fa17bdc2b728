// One workgroup checks the lengths and writes the work list.
//
// Records 1 to B are the sequences, 0 and B + 1 the packed rows before and after them, and B + 1 + r the prefix that
// record r shares with those after it. The list holds the items that leave partial results, then the others.
#include "shared/item.cuh"
#include "shared/lengths.cuh"
#include "shared/progress.cuh"
#include "shared/status.cuh"

constexpr int SATURATED = 0x3fffffff;
// A record with more rows than this is bound by arithmetic ("heavy"), and one with fewer by memory ("light").
constexpr int LIGHT_ROWS = 16;
// The fewest keys that are worth sharing.
constexpr int SHARED_KEYS = 64;

struct Scan {
  int4 before, total;
};

// Combines one value from each thread, in order.
template <class Combine>
DEVICE Scan scan(int4 value, Combine f) {
  __shared__ int4 cells[HELPER_THREADS];
  __syncthreads();
  cells[threadIdx.x] = value;
  for (int reach = 1; reach < HELPER_THREADS; reach *= 2) {
    __syncthreads();
    const int4 other = threadIdx.x >= reach ? cells[threadIdx.x - reach] : int4{};
    __syncthreads();
    cells[threadIdx.x] = value = {f(value.x, other.x), f(value.y, other.y), f(value.z, other.z), f(value.w, other.w)};
  }
  __syncthreads();
  return {threadIdx.x ? cells[threadIdx.x - 1] : int4{}, cells[HELPER_THREADS - 1]};
}

DEVICE int add(int a, int b) { return min(a + b, SATURATED); }

// This thread's run of `count` records.
DEVICE Interval own(int count) {
  const int each = ceil_div(count, HELPER_THREADS), begin = min(int(threadIdx.x) * each, count);
  return {begin, min(begin + each, count)};
}

// Where record r ends; 0 if that entry is out of range, or is the one that breaks its neighbours' order. A running
// maximum of these always divides the rows among the records, and moves only the sequences beside a bad entry.
DEVICE int boundary(const Params& p, const View& boundaries, int r, int total) {
  if (!p.packed || r > p.batch) return total;
  const int entry = boundaries.at(r), before = r ? boundaries.at(r - 1) : 0;
  const int after = r < p.batch ? boundaries.at(r + 1) : total;
  return u32(entry) > total || (before <= after && (entry < before || entry > after)) ? 0 : entry;
}

DEVICE void read_lengths(const Params& p, const Lengths& lengths, Record* records, const View& status) {
  const View &cu_q = lengths.cu_q, &cu_k = lengths.key_boundaries();
  const int key_total = lengths.key_total(p);
  const Interval run = own(p.batch + 2);
  int4 ends = {};
  for (int r = run.begin; r < run.end; r++) {
    ends = {max(ends.x, boundary(p, cu_q, r, p.queries)), max(ends.y, boundary(p, cu_k, r, key_total))};
  }
  ends = scan(ends, [](int a, int b) { return max(a, b); }).before;

  for (int r = run.begin; r < run.end; r++) {
    const bool real = r >= 1 && r <= p.batch;
    Interval queries = {0, real ? p.queries : 0}, keys = {0, key_total};
    u32 fault = NO_FAULT;
    if (p.packed) {
      queries = {ends.x, max(ends.x, boundary(p, cu_q, r, p.queries))};
      keys = {ends.y, max(ends.y, boundary(p, cu_k, r, key_total))};
      ends = {queries.end, keys.end};
      auto moved = [&](const View& boundaries, Interval rows) {
        return (r > 0 && rows.begin != boundaries.at(r - 1)) || (r <= p.batch && rows.end != boundaries.at(r));
      };
      if ((real || TRANSPOSED) && lengths.cu_k && moved(cu_k, keys)) fault = TRANSPOSED ? IN_CU_SEQLENS_Q : IN_CU_SEQLENS_K;
      if (moved(cu_q, queries)) fault = TRANSPOSED ? IN_CU_SEQLENS_K : IN_CU_SEQLENS_Q;
    }
    const Record bare = {clamp(r - 1, 0, max(p.batch - 1, 0)), queries.begin, queries.end - queries.begin};
    Record record = bare;
    if (real && fault == NO_FAULT) fault = lengths.describe(p, record, record.tokens, keys);
    if (real && fault == NO_FAULT && p.page_size) {
      record.common_pages = records[r].common_pages;
      if (records[r].bad_page) fault = IN_BLOCK_TABLE;
    }
    if (fault != NO_FAULT) {
      report(status, fault, bare.sequence);
      record = bare;
      record.flags = BAD;
    }
    record.new_token = keys.begin;
    records[r] = record;
    if (p.sharing && real) records[p.batch + 1 + r] = {};
  }
}

// The keys that record r has in common with the one before, and that all queries of both see.
DEVICE int common_keys(const Params& p, const Record* records, int r) {
  if (r < 2 || r > p.batch) return 0;
  auto open = [&](const Record& record) { return record.tokens ? min(record.position, record.key_end) : 0; };
  return min(records[r].common_pages * p.page_size, min(open(records[r - 1]), open(records[r])));
}

// A short match beside a far longer one would only shorten the longer one's prefix.
DEVICE bool joins_previous(const Params& p, const Record* records, int r) {
  const int keys = common_keys(p, records, r);
  return keys >= SHARED_KEYS && keys >= max(common_keys(p, records, r - 1), common_keys(p, records, r + 1)) / 4;
}

DEVICE void find_prefixes(const Params& p, Record* records) {
  for (int leader = 1 + threadIdx.x; leader < p.batch; leader += HELPER_THREADS) {
    if (joins_previous(p, records, leader) || !joins_previous(p, records, leader + 1)) continue;
    Record prefix = records[leader];
    int end = leader + 1;
    for (; joins_previous(p, records, end); end++) {
      prefix.key_end = min(prefix.key_end, common_keys(p, records, end));
      prefix.tokens += records[end].tokens;
    }
    prefix.position = prefix.key_end;
    prefix.flags = PREFIX;
    records[p.batch + 1 + leader] = prefix;
    for (int r = leader; r < end; r++) {
      records[r].key_begin = prefix.key_end;
      records[r].prefix = p.batch + 1 + leader;
    }
  }
}

DEVICE int row_tiles(const Params& p, const Record& record) { return ceil_div(record.tokens * p.group, p.tile_rows); }

// The most tiles of keys that one tile of rows visits.
DEVICE int key_tiles(const Params& p, const Record& record) {
  const int last = record.position + record.tokens - 1;
  const Interval keys =
      seen(p, anchor_at(p, record.flags, record.position), {record.key_begin, record.key_end}, record.position, last);
  const u32 window = u32(p.left) + u32(p.right) + p.tile_rows;
  return keys.empty() ? 0 : ceil_div(min(u32(keys.end - keys.begin), window), p.tile_keys);
}

// Gives each record parts in proportion to its share of all the work, and returns the items of each class.
DEVICE int4 divide(const Params& p, Record* records, int count) {
  const Interval run = own(count);
  int4 work = {};
  for (int r = run.begin; r < run.end; r++) {
    const int tiles = row_tiles(p, records[r]);
    work = {add(work.x, tiles), add(work.y, min(i64(tiles) * key_tiles(p, records[r]), i64(SATURATED)))};
  }
  work = scan(work, add).total;
  // With more tiles than fit at once the last wave is ragged, so shorter items pay, down to 512 keys.
  const int waves = work.x > p.wave ? clamp(work.y / p.wave / ceil_div(512, p.tile_keys), 1, p.waves) : 1;
  const float parts_per_tile = work.y < SATURATED ? 1.00001f * p.wave * waves / max(work.y, 1) : 0.f;

  int4 counts = {};
  for (int r = run.begin; r < run.end; r++) {
    Record& record = records[r];
    const int keys = key_tiles(p, record), rows = record.tokens * p.group;
    record.parts = p.parts ? p.parts : max(1, min(int(keys * parts_per_tile), keys / p.part_tiles));
    if (record.parts > 1 || record.prefix || record.flags & PREFIX) record.flags |= MERGED;
    record.merged_before = counts.x, record.heavy_before = counts.y;
    record.light_before = counts.z, record.slots_before = counts.w;
    (record.flags & MERGED ? counts.x : rows > LIGHT_ROWS ? counts.y : counts.z) += row_tiles(p, record) * record.parts;
    if (record.flags & MERGED) counts.w += rows * record.parts;
  }
  const Scan offsets = scan(counts, add);
  for (int r = run.begin; r < run.end; r++) {
    records[r].merged_before += offsets.before.x, records[r].heavy_before += offsets.before.y;
    records[r].light_before += offsets.before.z, records[r].slots_before += offsets.before.w;
  }
  return offsets.total;
}

// Item n of the list. Heavy items are spread among the first light ones, so that the two kinds run side by side.
DEVICE Item list_item(const Params& p, const Record* records, int count, int4 totals, int n) {
  if (n >= totals.x + totals.y + totals.z) return {};
  int Record::*before = &Record::merged_before;
  if (n >= totals.x) {
    n -= totals.x;
    const int period = 1 + totals.z / 3 * 2 / max(totals.y, 1), mixed = totals.y * period;
    const bool heavy = n < mixed && n % period == 0;
    before = heavy ? &Record::heavy_before : &Record::light_before;
    n = heavy ? n / period : n - min(n / period + 1, totals.y);
  }
  // Prefixes are the last records and the longest items, so the merged class is taken backwards.
  const bool backwards = p.sharing && before == &Record::merged_before;
  if (backwards) n = totals.x - 1 - n;
  int low = 0, high = count - 1;
  while (low < high) {
    const int middle = (low + high + 1) / 2;
    if (records[middle].*before <= n) low = middle;
    else high = middle - 1;
  }
  const Record& record = records[low];
  n -= record.*before;
  const int t = SPARSE && !TRANSPOSED ? row_tiles(p, record) - 1 - n / record.parts : n / record.parts;
  Item item = {record.sequence, record.token, 0, record.tokens * p.group, record.position, 0, record.key_batch,
               record.key_origin, record.key_begin, record.key_end, n % record.parts, record.parts,
               record.slots_before + t * p.tile_rows * record.parts, 0, record.flags};
  take_tile(p, item, t);
  if (record.prefix) {
    const Record& prefix = records[record.prefix];
    const int earlier = p.packed ? item.token - prefix.token : (record.sequence - prefix.sequence) * p.queries + item.token;
    item.prefix_slot = prefix.slots_before, item.prefix_parts = prefix.parts;
    item.prefix_rows = prefix.tokens * p.group, item.prefix_row = earlier * p.group + item.member;
  }
  return item;
}

KERNEL(HELPER_THREADS)
run(const Params p, const View cu_q, const View cu_k, const View cached, const View rows, const View pads,
    const View record_memory, const View items, const View status, const View arrivals, const View prefixes) {
  await_stream();
  Record* records = &record_memory.at<Record>(0);
  const int count = p.batch * (1 + p.sharing) + 2;
  read_lengths(p, {cu_q, cu_k, cached, rows, pads, prefixes}, records, status);
  __syncthreads();
  if (p.sharing) find_prefixes(p, records);
  __syncthreads();
  const int4 totals = divide(p, records, count);
  __syncthreads();
  if (arrivals) {
    const int merged = totals.x * p.heads, all = merged + (totals.y + totals.z) * p.heads;
    if (threadIdx.x == 0) arrivals.at<int4>(0) = {0, 0, all, merged};
    for (int n = threadIdx.x; n < merged; n += HELPER_THREADS) *reinterpret_cast<int2*>(progress_of(arrivals).parts[n]) = {};
  }
  for (int n = threadIdx.x; n < p.capacity; n += HELPER_THREADS) items.at<Item>(n) = list_item(p, records, count, totals, n);
}
