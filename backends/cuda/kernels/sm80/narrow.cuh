// The end of a tile whose warps took different keys.
//
// The warps meet in shared memory, after which each thread has four elements of a row. If the tile is split and FUSED,
// the last of its blocks to finish also merges their results, in a fixed order, which saves a second launch.
#pragma once
#include "shared/partial.cuh"
#include "sm80/tile.cuh"

constexpr int QUADS = ceil_div(VALUE_DIM, 4);
// The most loads of four elements that are worth making in one block; with more, parts merge in two rounds.
constexpr int ONE_ROUND_LOADS = 48 * 128;

// Counts this block in, and says whether it was the last of `count`. The counter is then 0 again.
DEVICE bool arrives_last(u32* counter, int count) {
  __syncthreads();
  u32 earlier = ~0u;
  if (threadIdx.x == 0) {
    asm volatile("atom.acq_rel.gpu.global.inc.u32 %0, [%1], %2;" : "=r"(earlier) : "l"(counter), "r"(count - 1) : "memory");
  }
  return __syncthreads_or(earlier == count - 1);
}

DEVICE void merge_parts(const Params& p, const Item& item, View out, View lse, View sinks, View workspace) {
  const int quads = item.rows * QUADS;
  int run = item.parts * quads <= ONE_ROUND_LOADS ? item.parts : int(__fsqrt_ru(item.parts)) + 1;
  int first = item.part / run * run, count = min(run, item.parts - first), spacing = 1;
  for (int round = 0;; round++) {
    if (!arrives_last(workspace.part<u32>(p.flags_at + blockIdx.x - (item.part - first) * p.heads) + round, count)) return;
    const bool final = round == 1 || count == item.parts;
    // Whole rows at a time, and all reads before any write, because a row's quads share its state.
    for (int base = 0; base < item.rows; base += THREADS / QUADS) {
      const int r = base + threadIdx.x / QUADS, column = threadIdx.x % QUADS * 4, slot = item.slot + first * item.slot_step + r;
      const bool live = r < item.rows && threadIdx.x < THREADS / QUADS * QUADS;
      Partial total;
      if (live) total.take<16>(p, workspace, slot, spacing * item.slot_step, count, column);
      if (!final) __syncthreads();
      if (live && final) total.finish(p, item, r, column, out, lse, sinks);
      if (live && !final) total.store(p, workspace, slot, column);
    }
    if (final) return;
    first = 0, count = ceil_div(item.parts, run), spacing = run;
  }
}

// `means` holds the warp's rows from `first_row` on.
template <int WIDTH>
DEVICE void finish_narrow(const Params& p, const Item& item, Sums<WIDTH>& means, State (&states)[LANE_ROWS], float* memory,
                          int first_row, int key_group, View out, View lse, View sinks, View workspace) {
  // A row's elements, then its state.
  auto cells = [&](int group, int row) { return memory + (group * TILE_ROWS + row) * (WIDTH + 8); };
  UNROLL for (int r = 0; r < LANE_ROWS; r++) {
    float* row = cells(key_group, first_row + means.row(r));
    UNROLL for (int n = 0; n < means.PER_ROW; n += 2) *reinterpret_cast<float2*>(row + means.column(n)) = {means(r, n), means(r, n + 1)};
    if (lane() % 4 == 0) *reinterpret_cast<State*>(row + WIDTH) = states[r];
  }
  __syncthreads();
  for (u32 quad = threadIdx.x; quad < item.rows * QUADS; quad += THREADS) {
    const int r = quad / QUADS, column = quad % QUADS * 4;
    auto of = [&](int group) {
      return Partial{*reinterpret_cast<State*>(cells(group, r) + WIDTH), *reinterpret_cast<float4*>(cells(group, r) + column)};
    };
    Partial total = of(0), others[KEY_GROUPS - (KEY_GROUPS > 1)];
    UNROLL for (int group = 1; group < KEY_GROUPS; group++) others[group - 1] = of(group);
    total.merge(others);
    if (item.flags & MERGED) total.store(p, workspace, item.slot + item.part * item.slot_step + r, column);
    else total.finish(p, item, r, column, out, lse, sinks);
  }
  if (FUSED && item.flags & MERGED) merge_parts(p, item, out, lse, sinks, workspace);
}
