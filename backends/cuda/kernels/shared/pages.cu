// One workgroup for each sequence checks the pages that it needs, and copies their numbers into the workspace. No other
// kernel reads the caller's table, so none has to check a page.
#include "shared/lengths.cuh"

KERNEL(HELPER_THREADS)
run(const Params p, const View cu_q, const View cu_k, const View cached, const View rows, const View pads,
    const View records, const View table, const View pages) {
  await_stream();
  const Lengths lengths = {cu_q, cu_k, cached, rows, pads};
  const int b = blockIdx.x;
  // Where boundaries are out of order, the schedule marks the sequence as bad and these pages go unread.
  auto count = [&](const View& boundaries, int total) {
    return p.packed ? max(0, clamp(boundaries.at(b + 1), 0, total) - clamp(boundaries.at(b), 0, total)) : total;
  };
  const int queries = count(cu_q, p.queries), added = count(lengths.key_boundaries(), p.new_tokens);
  Record record = {b};
  Interval needed = {};
  if (lengths.describe(p, record, queries, {0, added}) == NO_FAULT) {
    const Interval keys = {record.key_begin, record.key_end};
    const Interval by_first = seen(p, anchor_at(p, record.flags, 0), keys, record.position, record.position);
    const int first_seen = queries ? by_first.begin : record.cached;
    needed = {min(first_seen, record.cached), record.key_end};
  }

  __shared__ int common;
  const int end = needed.empty() ? 0 : ceil_div(needed.end, p.page_size);
  const u32 row_before = b == 0 ? ~0u : rows ? rows.at(b - 1) : b - 1;
  const bool compares = p.sharing && row_before < p.cache_rows;
  if (threadIdx.x == 0) common = compares ? end : 0;
  __syncthreads();
  bool bad = false;
  for (int n = needed.begin / p.page_size + threadIdx.x; n < end; n += HELPER_THREADS) {
    const int page = table.row<int>(record.key_batch, 0, 0)[n];
    bad |= u32(page) >= p.pool;
    pages.at(i64(b) * p.table_width + n) = page;
    if (compares && page != table.row<int>(row_before, 0, 0)[n]) atomicMin(&common, n);
  }
  bad = __syncthreads_or(bad);
  if (threadIdx.x == 0) {
    records.at<Record>(b + 1).bad_page = bad;
    records.at<Record>(b + 1).common_pages = common;
  }
}
