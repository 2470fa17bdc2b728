// The end of a tile whose warps took different keys.
//
// The warps meet in shared memory, after which each thread has a few elements of a row. If the tile is split and FUSED,
// the last of its blocks to finish also merges their results, in a fixed order, which saves a second launch.
#pragma once
#include "shared/partial.cuh"
#include "sm80/tile.cuh"

// The threads that share a row, and what each has of it.
constexpr int RUNS = ceil_div(VALUE_DIM, 128), QUADS = RUNS > 1 ? 32 : ceil_div(VALUE_DIM, 4);
using Share = Partial<RUNS>;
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
  const int quads = item.rows * QUADS * RUNS;
  int run = item.parts, first = 0, spacing = 1;
  if (item.parts * quads > ONE_ROUND_LOADS) {
    run = int(__fsqrt_ru(item.parts)) + 1;
    first = u32(item.part) / u32(run) * run;
  }
  int count = min(run, item.parts - first);
  for (int round = 0;; round++) {
    if (!arrives_last(workspace.part<u32>(p.flags_at + blockIdx.x - (item.part - first) * p.heads) + round, count)) return;
    const bool final = round == 1 || count == item.parts;
    // Whole rows at a time, and all reads before any write, because a row's quads share its state.
    for (int base = 0; base < item.rows; base += THREADS / QUADS) {
      const int r = base + threadIdx.x / QUADS, column = threadIdx.x % QUADS * 4, slot = item.slot + first * item.slot_step + r;
      const bool live = r < item.rows && threadIdx.x < THREADS / QUADS * QUADS;
      Share total;
      if (live) total.take<RUNS == 1 ? 17 : 12>(p, workspace, slot, spacing * item.slot_step, count, column);
      if (!final) __syncthreads();
      if (live && final) total.finish(p, item, r, column, out, lse, sinks);
      if (live && !final) total.store(p, workspace, slot, column);
    }
    if (final) return;
    first = 0, count = ceil_div(item.parts, run), spacing = run;
  }
}

// `sums` holds the warp's rows from `first_row` on, and `factors` turns them into means.
template <int WIDTH>
DEVICE void finish_narrow(const Params& p, const Item& item, Sums<WIDTH>& sums, State (&states)[LANE_ROWS],
                          float (&factors)[LANE_ROWS], float* memory,
                          int first_row, int key_group, View out, View lse, View sinks, View workspace) {
  // A row's elements, then its state and its factor.
  auto cells = [&](int group, int row) { return memory + (group * TILE_ROWS + row) * (WIDTH + 8); };
  UNROLL for (int r = 0; r < LANE_ROWS; r++) {
    float* row = cells(key_group, first_row + sums.row(r));
    UNROLL for (int n = 0; n < sums.PER_ROW; n += 2) *reinterpret_cast<float2*>(row + sums.column(n)) = {sums(r, n), sums(r, n + 1)};
    if (lane() % 4 == 0) *reinterpret_cast<float4*>(row + WIDTH) = {states[r].top, states[r].sum, factors[r]};
  }
  __syncthreads();
  for (u32 quad = threadIdx.x; quad < item.rows * QUADS; quad += THREADS) {
    const int r = quad / QUADS, column = quad % QUADS * 4;
    auto of = [&](int group) {
      const float4 state = *reinterpret_cast<float4*>(cells(group, r) + WIDTH);
      Share share = {{state.x, state.y}};
      share.each(column, [&](int n, int at) { share.out[n] = *reinterpret_cast<float4*>(cells(group, r) + at) * state.z; });
      return share;
    };
    Share total = of(0), others[KEY_GROUPS - (KEY_GROUPS > 1)];
    UNROLL for (int group = 1; group < KEY_GROUPS; group++) others[group - 1] = of(group);
    total.merge(others);
    if (item.flags & MERGED) total.store(p, workspace, item.slot + item.part * item.slot_step + r, column);
    else total.finish(p, item, r, column, out, lse, sinks);
  }
  if (FUSED && item.flags & MERGED) merge_parts(p, item, out, lse, sinks, workspace);
}
