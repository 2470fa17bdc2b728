// Merges the partial results of split tiles, and of their shared prefixes.
//
// A tile's rows are cut into units of 32 columns, which its parts' workgroups share out. A team of 8 threads takes a
// unit; where there are few units, several teams take different parts of one and join in a fixed order.
#include "shared/state.cuh"

constexpr int TEAMS = HELPER_THREADS / 8, ROW_UNITS = ceil_div(PARTIAL_WIDTH, 32);

struct Partial {
  State state;
  float4 out;

  DEVICE void merge(const Partial& other) {
    const float2 shares = state.merge(other.state);
    out = out * shares.x + other.out * shares.y;
  }
};

KERNEL(HELPER_THREADS) run(const Params p, const View out, const View lse, const View sinks, const View workspace) {
  // The kernel before this one waited for the schedule before it let this one start.
  const Item item = load_item(p, workspace, blockIdx.x);
  await_stream();
  if ((item.flags & (MERGED | PREFIX)) != MERGED) return;

  __shared__ Partial exchange[HELPER_THREADS];
  const int each = ceil_div(item.rows * ROW_UNITS, item.parts);
  const Interval units = {item.part * each, min((item.part + 1) * each, item.rows * ROW_UNITS)};
  int ways = 1;
  while (2 * ways * each <= TEAMS && ways < item.parts + item.prefix_parts) ways *= 2;
  const int team = threadIdx.x / 8, way = team % ways;

  for (int first = units.begin; first < units.end; first += TEAMS / ways) {
    const int unit = first + team / ways, r = unit / ROW_UNITS, column = unit % ROW_UNITS * 32 + threadIdx.x % 8 * 4;
    const bool live = unit < units.end && column < VALUE_DIM;
    Partial total = {State::empty(), {}};
    auto take = [&](int slot, int step, int parts) {
      constexpr int AHEAD = 4;
      for (int part = way; live && part < parts; part += AHEAD * ways) {
        Partial next[AHEAD];
        UNROLL for (int n = 0; n < AHEAD; n++) {
          const i64 at = slot + min(part + n * ways, parts - 1) * step;
          next[n] = {workspace.part<State>(p.states_at)[at],
                     workspace.part<float4>(p.partials_at)[(at * PARTIAL_WIDTH + column) / 4]};
        }
        UNROLL for (int n = 0; n < AHEAD; n++) {
          if (part + n * ways < parts) total.merge(next[n]);
        }
      }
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
      if (way < half) total.merge(exchange[threadIdx.x + 8 * half]);
    }
    if (live && way == 0) {
      const Row row(p, item, r);
      const float share = finish_row(p, item, row, total.state, sinks, lse, column == 0);
      out.store4(row.in(out, item), column, VALUE_DIM, total.out * share);
    }
    __syncthreads();
  }
}
