// Attention on mma.sync, for heads too wide for one warp's registers, and for latent values.
//
// KEY_GROUPS warps share 16 rows, and each has a share of their columns: of the queries, which it keeps in registers, and
// of the output. They add up their shares of a tile's products through shared memory, in one order, so that each can take
// the same softmax by itself. Keys stream through a ring as in `forward.cu`, and latent values are read where their keys lie.
#include "shared/merge.cuh"
#include "sm80/stream.cuh"

constexpr int DEPTH = Queries::WIDTH / 16, OWN_DEPTH = ceil_div(DEPTH, KEY_GROUPS), OWN_COLUMNS = Output::PER_ROW * 4;
// The products take the queries' place.
constexpr int PRODUCT_BYTES = WARPS * GROUP_ROWS * KEYS * 4;
constexpr int RING_START = Queries::BYTES > PRODUCT_BYTES ? Queries::BYTES : PRODUCT_BYTES;

using Held = Factors<16 * OWN_DEPTH>;

DEVICE Sums<KEYS> multiply(const Held& queries, Keys keys, int share, float4* exchange) {
  Sums<KEYS> own, all;
  UNROLL for (int j = 0; j < OWN_DEPTH; j++) {
    if (DEPTH % KEY_GROUPS && share * OWN_DEPTH + j >= DEPTH) break;
    UNROLL for (int n = 0; n < KEYS / 16; n++) add_block<false>(own, n, queries.at[j], keys, n, share * OWN_DEPTH + j);
  }
  auto cell = [&](int share, int n) -> float4& { return exchange[(share * (KEYS / 8) + n) * 32 + lane()]; };
  UNROLL for (int n = 0; n < KEYS / 8; n++) cell(share, n) = {own.at[0][n][0], own.at[0][n][1], own.at[0][n][2], own.at[0][n][3]};
  __syncthreads();
  UNROLL for (int n = 0; n < KEYS / 8; n++) {
    float4 sum = cell(0, n);
    UNROLL for (int other = 1; other < KEY_GROUPS; other++) sum = sum + cell(other, n);
    all.at[0][n][0] = sum.x, all.at[0][n][1] = sum.y, all.at[0][n][2] = sum.z, all.at[0][n][3] = sum.w;
  }
  return all;
}

DEVICE void add_values(Output& out, const Factors<KEYS>& weights, Values values, int share) {
  UNROLL for (int j = 0; j < KEYS / 16; j++) {
    UNROLL for (int n = 0; n < OWN_COLUMNS / 16; n++) {
      add_block<true>(out, n, weights.at[j], values, j, min(share * (OWN_COLUMNS / 16) + n, Values::WIDTH / 16 - 1));
    }
  }
}

DEVICE void write(Warp& warp, int first_column, const View& out, const View& lse, const View& sinks, const View& workspace) {
  const Params& p = warp.p;
  const Item& item = *warp.item;
  const bool partial = item.flags & MERGED, leads = first_column == 0 && lane() % 4 == 0;
  const View result = {nullptr, 0, 0, 0, partial ? AS_F32 : out.format};
  UNROLL for (int r = 0; r < LANE_ROWS; r++) {
    float factor;
    const State state = warp.finish(r, factor);
    const int row = warp.first_row + Output::row(r);
    if (row >= item.rows) continue;
    const i64 slot = item.slot + item.part * item.slot_step + row;
    if (!partial) factor *= finish_row(p, item, warp.row(r), state, sinks, lse, leads);
    else if (leads) workspace.part<State>(p.states_at)[slot] = state;
    char* to = partial ? workspace.part<char>(p.partials_at) + slot * (4 * PARTIAL_WIDTH) : warp.row(r).in(out, item);
    UNROLL for (int n = 0; n < Output::PER_ROW; n += 2) {
      result.store2(to, first_column + Output::column(n), VALUE_DIM, warp.out(r, n) * factor, warp.out(r, n + 1) * factor);
    }
  }
}

KERNEL(THREADS, RESIDENT)
run(const __grid_constant__ Params p, const View q, const __grid_constant__ View k, const __grid_constant__ View v,
    const View out, const View lse, const __grid_constant__ View slopes, const View sinks, const View workspace,
    const View arrivals, const __grid_constant__ View bias, const View k_scale, const View v_scale) {
  extern __shared__ __align__(128) float memory[];
  if (FUSED && merge_after_list(p, out, lse, sinks, workspace, arrivals)) return;
  const Item item = load_item(p, workspace, blockIdx.x, await_stream);
  if (item.rows == 0) return;
  const int share = warp_index() % KEY_GROUPS, row_group = warp_index() / KEY_GROUPS;
  Warp warp = {p, &item, {slopes, bias, workspace, &k_scale, &v_scale}, row_group * GROUP_ROWS, Softmax(p, LIFT)};

  if (item.key_begin < item.key_end) {
    const Queries queries = {shared_address(memory)};
    const Stream stream(p, item, k, v, workspace);
    const Interval by_all = warp.seen_between(GROUP_ROWS - 1, 0);
    float4* exchange = reinterpret_cast<float4*>(memory) + row_group * (PRODUCT_BYTES / ROW_GROUPS / 16);
    Held held;
    fetch_queries(p, item, q, queries);
    auto hold = [&] {
      if (warp.softmax.lift != LIFT) return;
      const OwnRows<Queries, false> own = {queries.from(warp.first_row)};
      UNROLL for (int j = 0; j < OWN_DEPTH; j++) own.read(held.at[j], min(share * OWN_DEPTH + j, DEPTH - 1));
      __syncthreads();
    };
    while (true) {
      stream.each_tile(queries.start + RING_START, hold, [&](u32 stage, int first_key) {
        Sums<KEYS> scores = multiply(held, Keys{stage}, share, exchange);
        Factors<KEYS> weights;
        warp.score(scores, first_key);
        const bool unmasked = stream.unmasked(by_all, first_key);
        const bool weighed = warp.softmax.steady && unmasked && warp.try_weigh(weights, scores, first_key);
        if (!weighed) warp.weigh(weights, scores, first_key, unmasked);
        add_values(warp.out, weights, Values{stage + VALUES_START}, share);
      });
      if (!__syncthreads_or(warp.overflowed())) break;
      warp.restart(LOWERED);
    }
  }
  order_columns(warp.out);
  write(warp, share * OWN_COLUMNS, out, lse, sinks, workspace);
  if (FUSED && item.flags & MERGED) announce_part(arrivals);
}
