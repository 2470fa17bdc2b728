// Merging the partial results of split tiles, and of their shared prefixes.
#pragma once
#include "ptx/sync.cuh"
#include "shared/partial.cuh"
#include "shared/progress.cuh"

// A tile's rows are cut into units of 32 columns, which its parts share out. CREW threads, a warp or a block, take one
// of `shares` shares of a part's units. A team of 8 threads takes a unit; where there are few units, several teams take
// different parts of one and join in a fixed order.
template <int CREW>
DEVICE void merge_share(const Params& p, const Item& item, int share, int shares, const View& out, const View& lse,
                        const View& sinks, const View& workspace) {
  constexpr int TEAMS = CREW / 8, ROW_UNITS = ceil_div(PARTIAL_WIDTH, 32);
  if ((item.flags & (MERGED | PREFIX)) != MERGED) return;
  const int each = ceil_div(item.rows * ROW_UNITS, item.parts * shares), begin = (item.part * shares + share) * each;
  const int end = min(begin + each, item.rows * ROW_UNITS);
  int ways = 1;
  while (2 * ways * each <= TEAMS && ways < item.parts + item.prefix_parts) ways *= 2;
  const int team = threadIdx.x % CREW / 8, way = team % ways;

  for (int first = begin; first < end; first += TEAMS / ways) {
    const int unit = first + team / ways, r = unit / ROW_UNITS, column = unit % ROW_UNITS * 32 + threadIdx.x % 8 * 4;
    const bool live = unit < end && column < VALUE_DIM;
    Partial<> total;
    auto take = [&](int slot, int step, int parts) {
      if (live) total.take<CREW == 32 ? 8 : 4>(p, workspace, slot + way * step, ways * step, ceil_div(parts - way, ways), column);
    };
    take(item.slot + r, item.slot_step, item.parts);
    if (item.prefix_parts) {
      const int row = item.prefix_row + r, t = (item.prefix_rows - 1 - row) / p.tile_rows;
      const Interval rows = tile_rows(p, item.prefix_rows, t);
      const int step = rows.end - rows.begin, tile_slot = item.prefix_slot + t * p.tile_rows * item.prefix_parts;
      take(tile_slot * p.heads + item.head * item.prefix_parts * step + row - rows.begin, step, item.prefix_parts);
    }
    for (int half = ways / 2; half > 0; half /= 2) {
      Partial<> other[1];
      if constexpr (CREW == 32) {
        float* words = reinterpret_cast<float*>(other);
        other[0] = total;
        UNROLL for (int n = 0; n < sizeof(other) / 4; n++) words[n] = __shfl_xor_sync(WHOLE_WARP, words[n], 8 * half);
      } else {
        __shared__ float4 memory[2 * CREW];
        Partial<>* exchange = reinterpret_cast<Partial<>*>(memory);
        if (way / half == 1) exchange[threadIdx.x] = total;
        __syncthreads();
        if (way < half) other[0] = exchange[threadIdx.x + 8 * half];
      }
      if (way < half) total.merge(other);
    }
    if (live && way == 0) total.finish(p, item, r, column, out, lse, sinks);
    if (CREW > 32) __syncthreads();
  }
}

// Says that this warp has stored its share of an item's partial results.
DEVICE void announce_part(const View& arrivals) {
  __syncwarp();
  if (lane() == 0) count_release(&progress_of(arrivals).finished);
}

// The first WARPS warps of `blocks` blocks, of which this is number `block`, wait for every partial result and merge them.
// Every item has to have a running block by now.
template <int WARPS, int BARRIER>
DEVICE void merge_all(const Params& p, u32 block, u32 blocks, const View& out, const View& lse, const View& sinks,
                      const View& workspace, const View& arrivals) {
  Progress& progress = progress_of(arrivals);
  const u32 merged = progress.merged, warps = blocks * WARPS;
  if (merged == 0) return;
  const u32 shares = max(warps / merged, 1), first = (warp_index() * blocks + block) / shares;
  const u32 share = (warp_index() * blocks + block) % shares;
  auto load = [&](u32 work) { return work < merged ? load_item(p, workspace, work, [] {}) : Item{}; };
  Item item = load(first);
  if (threadIdx.x == 0) {
    while (load_acquire(&progress.finished) < merged * WARPS) __nanosleep(100);
    atomicInc(&progress.finished, merged * WARPS + blocks - 1);
  }
  meet<BARRIER, 32 * WARPS>();
  for (u32 work = first; work < merged; item = load(work += warps)) {
    merge_share<32>(p, item, share, shares, out, lse, sinks, workspace);
  }
}

// For a grid with a block for each item of the list, and then blocks that merge. Returns whether this was one of those.
DEVICE bool merge_after_list(const Params& p, const View& out, const View& lse, const View& sinks, const View& workspace,
                             const View& arrivals) {
  const u32 listed = p.capacity * p.heads;
  if (blockIdx.x < listed) return false;
  await_stream();
  merge_all<THREADS / 32, 0>(p, blockIdx.x - listed, gridDim.x - listed, out, lse, sinks, workspace, arrivals);
  return true;
}
