// Attention on mma.sync, for so few rows that memory and latency bound it.
//
// Every warp has all the rows, and streams its own share of each tile's keys through a ring of its own, with no barrier.
// At the end the warps meet in shared memory, after which each thread has a few elements of a row. If the tile is split
// and FUSED, the last of its blocks to finish also merges their results, in a fixed order, which saves a second launch.
// A shared prefix has parts in other tiles, so there the blocks after the list merge.
#include "shared/merge.cuh"
#include "sm80/stream.cuh"

constexpr int RING_BYTES = STAGES * STAGE_BYTES;
// The threads that share a row, and what each has of it.
constexpr int RUNS = ceil_div(VALUE_DIM, 128), QUADS = RUNS > 1 ? 32 : ceil_div(VALUE_DIM, 4);
using Share = Partial<RUNS>;
// The most loads of four elements that are worth making in one block; with more, parts merge in two rounds.
constexpr int ONE_ROUND_LOADS = 48 * 128;

// Keys and values are copied in groups of their own, and each buffer is refilled as soon as it has been read.
// `started` is called once the first copies are under way.
template <class Started>
DEVICE void stream_keys(Warp& warp, OwnQueries& queries, const Stream& stream, u32 ring, int own_key, Started started) {
  const Interval by_all = warp.seen_between(GROUP_ROWS - 1, 0);
  int first_key = (stream.keys.end - 1) / KEYS * KEYS + own_key, stage = 0;
  auto fetch = [&](int first, auto copy) {
    if (stream.keys.meets(first, WARP_KEYS)) copy();
    commit_copies();
  };
  Stream::Pages pages[STAGES];
  UNROLL for (int ahead = 0; ahead < STAGES; ahead++) pages[ahead] = stream.look_up(stream.tiles.back(first_key, ahead));
  UNROLL for (int ahead = 0; ahead < STAGES; ahead++) {
    const int first = stream.tiles.back(first_key, ahead);
    fetch(first, [&] { stream.fetch_keys(ring + ahead * STAGE_BYTES, first, pages[ahead]); });
    fetch(first, [&] { stream.fetch_values(ring + ahead * STAGE_BYTES, first, pages[ahead]); });
  }
  started();
  for (; first_key + WARP_KEYS > stream.keys.begin; first_key = stream.tiles.back(first_key), stage = (stage + 1) % STAGES) {
    const int later = stream.tiles.back(first_key, STAGES);
    const Stream::Pages later_pages = stream.look_up(later);
    const u32 at = ring + stage * STAGE_BYTES;
    const bool real = first_key < stream.keys.end;
    Factors<WARP_KEYS> weights;
    await_copies<2 * STAGES - 1>();
    __syncwarp();
    if (real) warp.weigh(weights, score(warp, queries, at, first_key), first_key, stream.unmasked(by_all, first_key));
    __syncwarp();
    fetch(later, [&] { stream.fetch_keys(at, later, later_pages); });
    await_copies<2 * STAGES - 1>();
    __syncwarp();
    if (real) add_product(warp.out, weights, Values{at + Keys::BYTES});
    __syncwarp();
    fetch(later, [&] { stream.fetch_values(at, later, later_pages); });
  }
}

// Counts this block in, and says whether it was the last of `count`. The counter is then 0 again.
DEVICE bool arrives_last(u32* counter, int count) {
  __syncthreads();
  u32 earlier = ~0u;
  if (threadIdx.x == 0) {
    asm volatile("atom.acq_rel.gpu.global.inc.u32 %0, [%1], %2;" : "=r"(earlier) : "l"(counter), "r"(count - 1) : "memory");
  }
  return __syncthreads_or(earlier == count - 1);
}

DEVICE void merge_parts(const Params& p, const Item& item, View out, View lse, View sinks, View workspace, View arrivals) {
  int run = item.parts, first = 0, spacing = 1;
  if (item.parts * item.rows * QUADS * RUNS > ONE_ROUND_LOADS) {
    run = int(__fsqrt_ru(item.parts)) + 1;
    first = u32(item.part) / u32(run) * run;
  }
  int count = min(run, item.parts - first);
  for (int round = 0;; round++) {
    if (!arrives_last(&progress_of(arrivals).parts[blockIdx.x - (item.part - first) * p.heads][round], count)) return;
    const bool final = round == 1 || count == item.parts;
    // Whole rows at a time, and all reads before any write, because a row's threads share its state.
    for (int base = 0; base < item.rows; base += THREADS / QUADS) {
      const int r = base + threadIdx.x / QUADS, column = threadIdx.x % QUADS * 4;
      const int slot = item.slot + first * item.slot_step + r;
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

KERNEL(THREADS, RESIDENT)
run(const __grid_constant__ Params p, const View q, const __grid_constant__ View k, const __grid_constant__ View v,
    const View out, const View lse, const __grid_constant__ View slopes, const View sinks, const View workspace,
    const View arrivals, const __grid_constant__ View bias, const View k_scale, const View v_scale) {
  extern __shared__ __align__(128) float memory[];
  if (FUSED && SHARING && merge_after_list(p, out, lse, sinks, workspace, arrivals)) return;
  const Item item = load_item(p, workspace, blockIdx.x, await_stream);
  if (item.rows == 0) return;
  const int group = warp_index();
  const Queries queries = {shared_address(memory)};
  Warp warp = {p, &item, {slopes, bias, workspace, &k_scale, &v_scale}, 0, Softmax(p, LIFT)};
  OwnQueries own = {queries};

  if (item.key_begin < item.key_end) {
    const Stream stream(p, item, k, v, workspace);
    fetch_queries(p, item, q, queries);
    commit_copies();
    while (true) {
      stream_keys(warp, own, stream, queries.start + Queries::BYTES + group * RING_BYTES, group * WARP_KEYS, [&] {
        if (warp.softmax.lift != LIFT) return;
        await_copies<2 * STAGES>();
        __syncthreads();
        own.hold();
      });
      if (!__any_sync(WHOLE_WARP, warp.overflowed())) break;
      warp.restart(LOWERED);
    }
  }

  order_columns(warp.out);
  // In its own ring, each warp leaves each row's sums, then its state and its factor.
  constexpr int WIDTH = Values::WIDTH;
  auto cells = [&](int group, int row) { return memory + (Queries::BYTES + group * RING_BYTES) / 4 + row * (WIDTH + 8); };
  UNROLL for (int r = 0; r < LANE_ROWS; r++) {
    float factor, *row = cells(group, Output::row(r));
    const State state = warp.finish(r, factor);
    UNROLL for (int n = 0; n < Output::PER_ROW; n += 2) {
      *reinterpret_cast<float2*>(row + Output::column(n)) = {warp.out(r, n), warp.out(r, n + 1)};
    }
    if (lane() % 4 == 0) *reinterpret_cast<float4*>(row + WIDTH) = {state.top, state.sum, factor};
  }
  __syncthreads();
  for (u32 quad = threadIdx.x; quad < item.rows * QUADS; quad += THREADS) {
    const int r = quad / QUADS, column = quad % QUADS * 4;
    Share total, parts[KEY_GROUPS];
    UNROLL for (int other = 0; other < KEY_GROUPS; other++) {
      const float* row = cells(other, r);
      const float4 state = *reinterpret_cast<const float4*>(row + WIDTH);
      parts[other].state = {state.x, state.y};
      total.each(column, [&](int n, int at) { parts[other].out[n] = *reinterpret_cast<const float4*>(row + at) * state.z; });
    }
    total.merge(parts);
    if (item.flags & MERGED) total.store(p, workspace, item.slot + item.part * item.slot_step + r, column);
    else total.finish(p, item, r, column, out, lse, sinks);
  }
  if (!FUSED || !(item.flags & MERGED)) return;
  if (SHARING) announce_part(arrivals);
  else merge_parts(p, item, out, lse, sinks, workspace, arrivals);
}
