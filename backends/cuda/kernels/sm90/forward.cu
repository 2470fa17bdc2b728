// Attention on wgmma.
//
// A persistent block takes one item after another. Each warpgroup but the loader owns 64 of its rows, and keeps their
// scores, weights and output in registers. Keys and values pass through a ring each, last tile first. In a step, a
// warpgroup multiplies its queries by one tile's keys and the previous tile's weights by its values. Warpgroups take
// turns at that, so one's softmax runs under the others' products. An item's last step is also the next one's first.
#include "shared/merge.cuh"
#include "shared/warp.cuh"
#include "sm90/pipeline.cuh"
#include "sm90/product.cuh"

constexpr int GROUPS = WARPS / 4, MERGE_BARRIER = 2, FIRST_TURN_BARRIER = 3;
constexpr int LOADER_REGISTERS = GROUPS * RESIDENT > 2 ? 32 : 40;
constexpr int SHARE_OF_REGISTERS = (ALL_REGISTERS - LOADER_REGISTERS) / GROUPS / 8 * 8;
constexpr int OWN_REGISTERS = SHARE_OF_REGISTERS < 240 ? SHARE_OF_REGISTERS : 240;

using Queries = LoadedTile<TILE_ROWS, HEAD_DIM>;
using Keys = LoadedTile<KEYS, HEAD_DIM>;
using Values = LoadedTile<KEYS, VALUE_DIM>;
// The output leaves through the buffer that its queries came in.
constexpr int BUFFER_BYTES = LoadedTile<TILE_ROWS, (HEAD_DIM > VALUE_DIM ? HEAD_DIM : VALUE_DIM)>::BYTES;
constexpr bool HOLDS_QUERIES = Values::WIDTH / 2 + KEYS * 3 / 4 + Queries::WIDTH / 4 + 36 <= OWN_REGISTERS;

struct QueryRing : Ring<BUFFERS, 0> {
  DEVICE Queries tile() const { return {tiles_start() + slot() * BUFFER_BYTES}; }
};

struct KeyRing : Ring<STAGES, QueryRing::END> {
  DEVICE Keys tile() const { return {tiles_start() + BUFFERS * BUFFER_BYTES + slot() * Keys::BYTES}; }
};

struct ValueRing : Ring<STAGES, KeyRing::END> {
  DEVICE Values tile() const { return {KeyRing{}.tile().start + STAGES * Keys::BYTES + slot() * Values::BYTES}; }
};

DEVICE int last_tile(Interval keys) { return u32(keys.end - 1) / KEYS * KEYS; }

DEVICE void load(const Params& p, const View& q, const View& k, const View& v, const View& workspace, const View& arrivals,
                 const TensorMap& k_map, const TensorMap& v_map) {
  QueryRing queries;
  KeyRing keys;
  ValueRing values;
  for (u32 round = 0;; round++) {
    const Item& item = claim(p, workspace, arrivals, round);
    const Stream stream(p, item, workspace);
    // So few rows are all that a sequence has, so no other item reads its keys.
    const u64 policy = cache_policy(item.rows <= 16 && item.index == 0 && !(item.flags & PREFIX) && PAGE_SIZE);
    auto fetch = [&](auto& ring, const View& tensor, const TensorMap& map, int first) {
      stream.fetch(ring.tile(), tensor, map, first, item.head, ring.full(), policy, [&] { ring.await_empty(); });
      ring.publish();
    };
    queries.await_empty();
    if (!stream.keys.empty()) fetch_rows(p, item, q, queries.tile()), expect_copies(queries.full());
    queries.publish();
    if (uniform(item.rows) == 0) break;
    if (stream.keys.empty()) continue;
    ROLLED for (int first = last_tile(stream.keys); first + KEYS > stream.keys.begin; first -= KEYS) {
      fetch(keys, k, k_map, first);
      fetch(values, v, v_map, first);
    }
  }
}

// What a warpgroup does with one side of a step. It passes over a tile in which none of its rows sees a key.
enum Use { ABSENT, PASSED, COPIED, BOXED };

struct Group {
  // The barriers at which it waits for its turn, and passes that on.
  int own_turn, next_turn;
  KeyRing keys;
  ValueRing values;
  Queries queries;
  Factors<HOLDS_QUERIES ? Queries::WIDTH : 16> held;
  Factors<KEYS> weights;

  DEVICE void await_turn() const {
    if (GROUPS > 1) await_signal<256>(own_turn);
  }

  DEVICE void pass_turn() const {
    if (GROUPS > 1) signal<256>(next_turn);
  }

  // Adds the `last` tile's values to `out`, and returns the `next` tile's products.
  DEVICE Sums<KEYS> step(Output& out, Use next, Use last) {
    Sums<KEYS> scores;
    auto multiply_keys = [&] {
      if constexpr (HOLDS_QUERIES) multiply_transposed(scores, held, keys.tile());
      else multiply_transposed(scores, queries, keys.tile());
    };
    settle(out), settle(weights);
    if (next >= COPIED && last >= COPIED) {
      keys.await_full();
      if (next == COPIED || last == COPIED) values.await_full(), fence_async();
      await_turn();
      begin_products();
      multiply_keys();
      commit_products();
      values.await_full();
      begin_products();
      add_product(out, weights, values.tile());
      commit_products();
      pass_turn();
      await_products<1>();
      keys.release();
      await_products<0>();
      values.release();
      settle(scores), settle(out);
      return scores;
    }
    if (next) keys.await_full();
    if (last) values.await_full();
    if (next == COPIED || last == COPIED) fence_async();
    await_turn();
    if (next >= COPIED) multiply([&] { multiply_keys(), pass_turn(); }, scores);
    else if (last >= COPIED) multiply([&] { add_product(out, weights, values.tile()), pass_turn(); }, out);
    else pass_turn();
    if (next) keys.release();
    if (last) values.release();
    return scores;
  }
};

// Starts over with lowered weights, straight from global memory. Only values near the top of bf16's range need it.
DEVICE void attend_slowly(Warp& warp, const Stream& stream, const View& q, const View& k, const View& v) {
  const Item& item = *warp.item;
  auto element = [](const char* row, int e) { return reinterpret_cast<const u16*>(row)[e]; };
  warp.restart(LOWERED);
  ROLLED for (int first = stream.keys.begin; first < stream.keys.end; first += 16) {
    Sums<16> scores;
    Factors<16> weights;
    scores.each([&](float& s, int r, int n) {
      const char *query = warp.row(r).in(q, item), *key = stream.row(k, first + scores.column(n), item.head);
      ROLLED for (int e = 0; e < HEAD_DIM; e++) s = fmaf(widen(element(query, e), BF16), widen(element(key, e), BF16), s);
    });
    warp.score(scores, first);
    warp.weigh(weights, scores, first, false);
    ROLLED for (int key = 0; key < 16; key++) {
      const char* value = stream.row(v, first + key, item.head);
      UNROLL for (int r = 0; r < LANE_ROWS; r++) {
        const u32 pair = __shfl_sync(WHOLE_WARP, key < 8 ? +weights.at[0][0][r] : +weights.at[0][0][2 + r], key % 8 / 2, 4);
        const float weight = widen(pair >> key % 2 * 16, BF16);
        UNROLL for (int n = 0; n < Output::PER_ROW; n++) {
          if (Output::column(n) < VALUE_DIM) warp.out(r, n) += weight * widen(element(value, Output::column(n)), BF16);
        }
      }
    }
  }
}

KERNEL(THREADS, RESIDENT)
run(const __grid_constant__ Params p, const __grid_constant__ View q, const __grid_constant__ View k,
    const __grid_constant__ View v, const __grid_constant__ View out, const __grid_constant__ View lse,
    const __grid_constant__ View slopes, const __grid_constant__ View sinks, const __grid_constant__ View workspace,
    const __grid_constant__ View arrivals, const __grid_constant__ TensorMap k_map, const __grid_constant__ TensorMap v_map) {
  if (threadIdx.x == 0) {
    QueryRing::init(LOADERS / 32, WARPS), KeyRing::init(LOADERS / 32, WARPS), ValueRing::init(LOADERS / 32, WARPS);
    fence_async();
    if (BOX_ROWS) prefetch(k_map), prefetch(v_map);
  }
  __syncthreads();
  await_stream();
  if (warp_index() >= WARPS) {
    set_registers<FIRST_REGISTERS, LOADER_REGISTERS>();
    return load(p, q, k, v, workspace, arrivals, k_map, v_map);
  }
  set_registers<FIRST_REGISTERS, OWN_REGISTERS>();
  const int index = uniform(threadIdx.x / 128);
  Group group = {uniform(FIRST_TURN_BARRIER + index), uniform(FIRST_TURN_BARRIER + (index + 1) % GROUPS)};
  Warp warp = {p, nullptr, slopes, warp_index() * GROUP_ROWS, Softmax(p, LIFT)};
  QueryRing arriving, leaving;
  Use last = ABSENT;
  if (index == GROUPS - 1) group.pass_turn();

  auto finish = [&](u32 round) {
    warp.item = &item_of(round);
    if (warp.first_row < warp.item->rows && __any_sync(WHOLE_WARP, warp.overflowed())) {
      attend_slowly(warp, Stream(p, *warp.item, workspace), q, k, v);
    }
    warp.write(out, lse, sinks, workspace, leaving.tile().start);
    if (FUSED && warp.item->flags & MERGED) announce_part(arrivals);
    leaving.release();
    warp.restart(LIFT);
  };

  for (u32 round = 0;; round++) {
    // With one buffer, the next queries cannot come before this output has left.
    if (BUFFERS == 1 && round > 0) group.step(warp.out, ABSENT, last), last = ABSENT, finish(round - 1);
    arriving.await_full();
    const Item& item = item_of(round);
    const Interval keys = keys_of(item);
    const int first_row = 64 * index, rows = uniform(item.rows);
    const Interval by_any = seen(p, keys, item.position + Row(p, item, first_row).step, item.position + Row(p, item, first_row + 63).step);
    const Interval wanted = first_row < rows ? Interval{uniform(by_any.begin), uniform(by_any.end)} : Interval{};
    auto use = [&](int first) { return !wanted.meets(first, KEYS) ? PASSED : Stream::is_boxed(keys, first) ? BOXED : COPIED; };
    int first_key = last_tile(keys);
    Use next = keys.empty() ? ABSENT : use(first_key);
    group.queries = arriving.tile().from(first_row);
    if constexpr (HOLDS_QUERIES) group.held.load(arriving.tile().from(warp.first_row));
    else fence_async();
    arriving.advance();
    Sums<KEYS> scores = group.step(warp.out, next, last);
    if (BUFFERS > 1 && round > 0) finish(round - 1);
    if (rows == 0) break;

    warp.item = &item;
    const Interval by_all = warp.seen_between(GROUP_ROWS - 1, 0), unmasked = {uniform(by_all.begin), uniform(by_all.end)};
    // While a tile starts at or after this, the one before it is wanted and whole.
    const int plain = max(keys.begin + KEYS, wanted.begin + 1);
    while (true) {
      while (next >= COPIED) {
        warp.score(scores, first_key);
        const bool whole = unmasked.covers(first_key, KEYS);
        const bool weighed = warp.softmax.steady && whole && warp.try_weigh(group.weights, scores, first_key);
        if (!weighed) warp.weigh(group.weights, scores, first_key, whole);
        if (next != BOXED || first_key < plain) break;
        first_key -= KEYS;
        scores = group.step(warp.out, BOXED, BOXED);
      }
      // Otherwise the old weights would take up registers until now.
      if (next < COPIED) group.weights = {};
      last = next;
      if (next == ABSENT || first_key <= keys.begin) break;
      first_key -= KEYS;
      next = use(first_key);
      scores = group.step(warp.out, next, last);
    }
  }
  if (FUSED) merge_all<WARPS, MERGE_BARRIER>(p, blockIdx.x, gridDim.x, out, lse, sinks, workspace, arrivals);
}
