// Merges the partial results of split tiles, and of their shared prefixes.
//
// A tile's rows are cut into units of 32 columns, which its parts' workgroups share out. A team of 8 threads takes a
// unit; where there are few units, several teams take different parts of one and join in a fixed order.
#include "shared/partial.cuh"

constexpr int TEAMS = HELPER_THREADS / 8, ROW_UNITS = ceil_div(PARTIAL_WIDTH, 32);

KERNEL(HELPER_THREADS) run(const Params p, const View out, const View lse, const View sinks, const View workspace) {
  // The kernel before this one waited for the schedule before it let this one start.
  const Item item = load_item(p, workspace, blockIdx.x, [] {});
  await_stream();
  if ((item.flags & (MERGED | PREFIX)) != MERGED) return;

  __shared__ float4 memory[2 * HELPER_THREADS];
  Partial<>* exchange = reinterpret_cast<Partial<>*>(memory);
  const int each = ceil_div(item.rows * ROW_UNITS, item.parts);
  const Interval units = {item.part * each, min((item.part + 1) * each, item.rows * ROW_UNITS)};
  int ways = 1;
  while (2 * ways * each <= TEAMS && ways < item.parts + item.prefix_parts) ways *= 2;
  const int team = threadIdx.x / 8, way = team % ways;

  for (int first = units.begin; first < units.end; first += TEAMS / ways) {
    const int unit = first + team / ways, r = unit / ROW_UNITS, column = unit % ROW_UNITS * 32 + threadIdx.x % 8 * 4;
    const bool live = unit < units.end && column < VALUE_DIM;
    Partial<> total;
    auto take = [&](int slot, int step, int parts) {
      if (live) total.take<4>(p, workspace, slot + way * step, ways * step, ceil_div(parts - way, ways), column);
    };
    take(item.slot + r, item.slot_step, item.parts);
    if (item.prefix_parts) {
      const int row = item.prefix_row + r, t = (item.prefix_rows - 1 - row) / p.tile_rows;
      const Interval rows = tile_rows(p, item.prefix_rows, t);
      const int step = rows.end - rows.begin, tile_slot = item.prefix_slot + t * p.tile_rows * item.prefix_parts;
      take(tile_slot * p.heads + item.head * item.prefix_parts * step + row - rows.begin, step, item.prefix_parts);
    }
    for (int half = ways / 2; half > 0; half /= 2) {
      if (way / half == 1) exchange[threadIdx.x] = total;
      __syncthreads();
      if (way >= half) continue;
      Partial<> other[] = {exchange[threadIdx.x + 8 * half]};
      total.merge(other);
    }
    if (live && way == 0) total.finish(p, item, r, column, out, lse, sinks);
    __syncthreads();
  }
}
