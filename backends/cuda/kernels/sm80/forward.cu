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
  stream.each_tile(ring, [&] { queries.hold(); }, [&](u32 stage, int first_key) {
    if (by_any.meets(first_key, KEYS)) attend(warp, queries, stage, first_key, stream.unmasked(by_all, first_key));
  });
}

KERNEL(THREADS, RESIDENT)
run(const __grid_constant__ Params p, const View q, const __grid_constant__ View k, const __grid_constant__ View v,
    const View out, const View lse, const __grid_constant__ View slopes, const View sinks, const View workspace,
    const View arrivals, const __grid_constant__ View bias, const View k_scale, const View v_scale) {
  extern __shared__ __align__(128) float memory[];
  if (FUSED && merge_after_list(p, out, lse, sinks, workspace, arrivals)) return;
  const Item item = load_item(p, workspace, blockIdx.x, await_stream);
  if (item.rows == 0) return;
  const Queries queries = {shared_address(memory)};
  Warp warp = {p, &item, {slopes, bias, workspace, &k_scale, &v_scale}, warp_index() * GROUP_ROWS, Softmax(p, LIFT)};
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
  order_columns(warp.out);
  warp.write(out, lse, sinks, workspace, queries.start);
  if (FUSED && item.flags & MERGED) announce_part(arrivals);
}
