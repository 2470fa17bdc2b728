// Attention on mma.sync, for many rows.
//
// A block owns TILE_ROWS rows and streams their keys, last tile first, through a ring of STAGES buffers. Warps divide
// the rows. Queries stay in shared memory or registers; scores, weights and the output stay in registers.
#include "sm80/warp.cuh"

DEVICE void attend(Warp& warp, u32 stage, int first_key, bool unmasked) {
  Factors<KEYS> weights;
  bool weighed = warp.softmax.steady && unmasked;
  if (weighed) {
    Sums<KEYS> scores = warp.score(stage, first_key);
    weighed = warp.softmax.try_weigh(scores, [&] { warp.round(weights, scores, first_key); });
  }
  if (!weighed) warp.weigh(weights, warp.score(stage, first_key), first_key, unmasked);
  add_product(warp.out, weights, Values{stage + Keys::BYTES});
}

DEVICE void stream_keys(Warp& warp, const Stream& stream, u32 ring) {
  const Interval by_any = warp.first_row < warp.item.rows ? warp.seen_between(0, GROUP_ROWS - 1) : Interval{};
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
  warp.queries.hold();
  while (true) {
    prefetch(STAGES - 1);
    if (by_any.meets(first_key, KEYS)) attend(warp, ring + stage * STAGE_BYTES, first_key, by_all.covers(first_key, KEYS));
    if (first_key <= stream.keys.begin) break;
    first_key -= KEYS, stage = (stage + 1) % STAGES;
    await_copies<STAGES - 2>();
    __syncthreads();
  }
}

KERNEL(THREADS, RESIDENT)
run(const __grid_constant__ Params p, const View q, const __grid_constant__ View k, const __grid_constant__ View v,
    const View out, const View lse, const __grid_constant__ View slopes, const View sinks, const View workspace) {
  extern __shared__ __align__(128) float memory[];
  const Item item = load_item(p, workspace, blockIdx.x, await_stream);
  if (item.rows == 0) return;
  const int first_row = warp_index() * GROUP_ROWS;
  const Queries queries = {shared_address(memory)};
  Warp warp = {p, item, slopes, first_row, {queries.from(first_row)}, Softmax(p, LIFT)};

  if (item.key_begin < item.key_end) {
    const Stream stream(p, item, k, v, workspace);
    fetch_queries(p, item, q, queries);
    while (true) {
      stream_keys(warp, stream, queries.start + Queries::BYTES);
      if (!__syncthreads_or(warp.overflowed())) break;
      warp.lower();
    }
  }

  State states[LANE_ROWS];
  float factors[LANE_ROWS];
  UNROLL for (int r = 0; r < LANE_ROWS; r++) states[r] = warp.finish(r, factors[r]);
  const int rows = item.rows - first_row;
  if (rows <= 0) return;

  const i64 slot = item.slot + item.part * item.slot_step + first_row;
  // The four lanes that share rows finish one each.
  UNROLL for (int first = 0; first < LANE_ROWS; first += 4) {
    const int own = first + lane() % 4;
    const bool writes = own < LANE_ROWS && Output::row(own) < rows;
    State state = states[first];
    UNROLL for (int r = first + 1; r < min(first + 4, LANE_ROWS); r++) {
      state = {r == own ? +states[r].top : +state.top, r == own ? +states[r].sum : +state.sum};
    }
    float share = 1.f;
    if (!(item.flags & MERGED)) share = finish_row(p, item, warp.row(own), state, sinks, lse, writes);
    else if (writes) workspace.part<State>(p.states_at)[slot + Output::row(own)] = state;
    UNROLL for (int r = first; r < min(first + 4, LANE_ROWS); r++) factors[r] *= __shfl_sync(WHOLE_WARP, share, r, 4);
  }
  warp.out.each([&](float& o, int r, int) { o *= factors[r]; });
  if (item.flags & MERGED) {
    float* partials = workspace.part<float>(p.partials_at) + slot * PARTIAL_WIDTH;
    store_floats<PARTIAL_WIDTH, true>(warp.out, rows, [&](int row) { return partials + row * PARTIAL_WIDTH; });
  } else {
    const auto staging = SharedTile<TILE_ROWS, VALUE_DIM>{queries.start}.from(first_row);
    store_rows(warp.out, rows, out.format, staging, [&](int row) { return Row(p, item, first_row + row).in(out, item); });
  }
}
