// Attention on mma.sync, for many rows.
//
// A block owns TILE_ROWS rows and streams their keys, last tile first, through a ring of STAGES buffers. Warps divide
// the rows. Queries stay in shared memory or registers; scores, weights and the output stay in registers.
#include "shared/merge.cuh"
#include "sm80/stream.cuh"

DEVICE void attend(Warp& warp, OwnQueries& queries, u32 stage, int first_key, bool unmasked) {
  Factors<KEYS> weights;
  const bool weighed =
      warp.softmax.steady && unmasked && warp.try_weigh(weights, score(warp, queries, stage, first_key), first_key);
  if (!weighed) warp.weigh(weights, score(warp, queries, stage, first_key), first_key, unmasked);
  add_product(warp.out, weights, Values{stage + Keys::BYTES});
}

DEVICE void stream_keys(Warp& warp, OwnQueries& queries, const Stream& stream, u32 ring) {
  const Interval by_any = warp.first_row < warp.item->rows ? warp.seen_between(0, GROUP_ROWS - 1) : Interval{};
  const Interval by_all = warp.seen_between(GROUP_ROWS - 1, 0);
  int first_key = (stream.keys.end - 1) / KEYS * KEYS, stage = 0;
  Stream::Pages pages = stream.look_up(first_key);
  auto prefetch = [&](int ahead) {
    const int first = first_key - ahead * KEYS;
    if (first + KEYS > stream.keys.begin) {
      stream.fetch_keys(ring + (stage + ahead) % STAGES * STAGE_BYTES, first, pages);
      stream.fetch_values(ring + (stage + ahead) % STAGES * STAGE_BYTES, first, pages);
      pages = stream.look_up(first - KEYS);
    }
    commit_copies();
  };
  UNROLL for (int ahead = 0; ahead < STAGES - 1; ahead++) prefetch(ahead);
  await_copies<STAGES - 2>();
  __syncthreads();
  queries.hold();
  while (true) {
    prefetch(STAGES - 1);
    if (by_any.meets(first_key, KEYS)) {
      attend(warp, queries, ring + stage * STAGE_BYTES, first_key, by_all.covers(first_key, KEYS));
    }
    if (first_key <= stream.keys.begin) break;
    first_key -= KEYS, stage = (stage + 1) % STAGES;
    await_copies<STAGES - 2>();
    __syncthreads();
  }
}

KERNEL(THREADS, RESIDENT)
run(const __grid_constant__ Params p, const View q, const __grid_constant__ View k, const __grid_constant__ View v,
    const View out, const View lse, const __grid_constant__ View slopes, const View sinks, const View workspace,
    const View arrivals) {
  extern __shared__ __align__(128) float memory[];
  if (FUSED && merge_after_list(p, out, lse, sinks, workspace, arrivals)) return;
  const Item item = load_item(p, workspace, blockIdx.x, await_stream);
  if (item.rows == 0) return;
  const Queries queries = {shared_address(memory)};
  Warp warp = {p, &item, slopes, warp_index() * GROUP_ROWS, Softmax(p, LIFT)};
  OwnQueries own = {queries.from(warp.first_row)};

  if (item.key_begin < item.key_end) {
    const Stream stream(p, item, k, v, workspace);
    fetch_queries(p, item, q, queries);
    while (true) {
      stream_keys(warp, own, stream, queries.start + Queries::BYTES);
      if (!__syncthreads_or(warp.overflowed())) break;
      warp.restart(LOWERED);
    }
  }
  warp.write(out, lse, sinks, workspace, queries.start);
  if (FUSED && item.flags & MERGED) announce_part(arrivals);
}
