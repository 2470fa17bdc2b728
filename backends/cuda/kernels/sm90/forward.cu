// Attention on wgmma.
//
// A persistent block takes one item after another. Each warpgroup but the loader owns 64 of its rows, and keeps their
// scores, weights and output in registers. Keys and values pass through a ring each, last tile first. In a step, a
// warpgroup multiplies its queries by one tile's keys and the previous tile's weights by its values. Warpgroups take
// turns at that, so one's softmax runs under the others' products. An item's last step is also the next one's first.
#include "shared/merge.cuh"
#include "sm90/bias.cuh"
#include "sm90/pipeline.cuh"
#include "sm90/product.cuh"

constexpr int GROUPS = WARPS / 4, MERGE_BARRIER = 2;
constexpr int OWN_REGISTERS = share_of_registers(ALL_REGISTERS - LEAST_LOADER_REGISTERS, GROUPS);
constexpr int LOADER_REGISTERS = share_of_registers(ALL_REGISTERS - GROUPS * OWN_REGISTERS, 1);

using Queries = OwnTile<TILE_ROWS, HEAD_DIM>;
using Keys = StreamedTile<HEAD_DIM>;
using Values = StreamedTile<VALUE_DIM>;
// The output leaves through the buffer that its queries came in.
constexpr int BUFFER_BYTES = OwnTile<TILE_ROWS, (HEAD_DIM > VALUE_DIM ? HEAD_DIM : VALUE_DIM)>::BYTES;
constexpr bool HOLDS_QUERIES =
    Values::WIDTH / 2 + KEYS * 3 / 4 + Queries::WIDTH / 4 + (BIASED ? KEYS / 4 : 0) + 40 <= OWN_REGISTERS;

// The keys that any row of a warp's warpgroup sees, and those that all of its own rows see.
struct __align__(16) Sight {
  Interval wanted, unmasked;
};

// After all the tiles come the sights, and then the buffers of the bias.
constexpr int TILE_BYTES = BUFFERS * BUFFER_BYTES + STAGES * (Keys::BYTES + Values::BYTES);
constexpr int BIAS_START = TILE_BYTES + ceil_div(BUFFERS * WARPS * sizeof(Sight), 128) * 128;

struct QueryRing : Ring<BUFFERS, Claims::END> {
  DEVICE Queries tile() const { return {tiles_start() + slot * BUFFER_BYTES}; }
  DEVICE Sight& sight(int warp) const {
    return reinterpret_cast<Sight*>(control + 1)[TILE_BYTES / sizeof(Sight) + slot * WARPS + warp];
  }
};

struct KeyRing : Ring<STAGES, QueryRing::END> {
  DEVICE Keys tile() const { return {tiles_start() + BUFFERS * BUFFER_BYTES + slot * Keys::BYTES}; }
};

struct ValueRing : Ring<STAGES, KeyRing::END> {
  DEVICE Values tile() const { return {KeyRing{}.tile().start + STAGES * Keys::BYTES + slot * Values::BYTES}; }
};

// Full when a partner has left its partial result.
using Help = Ring<1, ValueRing::END>;

DEVICE void load_queries(const Params& p, const View& q, const View& workspace, const View& arrivals) {
  QueryRing ring;
  claim_each(p, workspace, arrivals, [&](const Item& item, u32) {
    ring.await_empty();
    // A warp's rows decide together how to take the softmax, so none of them may hold what an earlier item left.
    if (!keys_of(item).empty()) fetch_rows(p, item, q, ring.tile(), ceil_div(item.rows, 16) * 16);
    arrive_after_copies(ring.full());
    const int first = lane() / 4 * 64, own = lane() * 16;
    if (warp_index() == FIRST_CLAIMING_WARP && lane() < WARPS) {
      const Interval wanted = first < item.rows ? seen_by_rows(p, item, first, first + 63) : Interval{};
      ring.sight(lane()) = {wanted, seen_by_rows(p, item, own + 15, own)};
    }
    ring.publish();
  });
}

template <class Ring, bool OF_KEYS>
DEVICE void stream(const Params& p, const View& tensor, const TensorMap& map, const View& workspace) {
  Ring ring;
  if (BOX_ROWS) prefetch(map);
  follow_each([&](const Item& item, u32 round, auto count_down) {
    const Stream stream(p, item, workspace);
    // So few rows are all that a sequence has, so no other item reads its keys.
    const u64 policy = cache_policy(uniform(item.rows <= 16 && item.index == 0 && !(item.flags & PREFIX) && PAGE_SIZE));
    const int head = uniform(item.head), end = u32(stream.keys.begin) / KEYS;
    const Tiles tiles(p, workspace, item);
    ROLLED for (int tile = u32(stream.keys.end - 1) / KEYS; tile >= end; tile -= tiles.gap(tile)) {
      count_down(SPARSE ? tiles.left_after(tile, LOOKAHEAD) : tile - end);
      // Every block starts at once, so at first only what the first product needs is asked for.
      if (round == 0 && ring.slot == OF_KEYS && ring.parity == 0) QueryRing{}.await_full();
      stream.fetch(ring.tile(), tensor, map, tile * KEYS, head, ring.full(), policy, [&] { ring.await_empty(); });
      ring.publish();
    }
  });
}

// What a warpgroup does with one side of a step. It passes over a tile in which none of its rows sees a key.
enum Use { ABSENT, PASSED, COPIED, BOXED };

struct Group {
  Turns<GROUPS> turns;
  KeyRing keys;
  ValueRing values;
  Queries queries;
  Factors<HOLDS_QUERIES ? Queries::WIDTH : 16> held;
  Factors<KEYS> weights;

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
      turns.await();
      begin_products();
      multiply_keys();
      commit_products();
      values.await_full();
      begin_products();
      add_product(out, weights, values.tile());
      commit_products();
      turns.pass();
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
    turns.await();
    if (next >= COPIED) multiply([&] { multiply_keys(), turns.pass(); }, scores);
    else if (last >= COPIED) multiply([&] { add_product(out, weights, values.tile()), turns.pass(); }, out), forget(scores);
    else turns.pass(), forget(scores);
    if (next) keys.release();
    if (last) values.release();
    return scores;
  }
};

// The scores outlive a try without a maximum, so a warp that fails needs no help from the others. `empty` says that this
// is the first tile of the output.
DEVICE void weigh(Warp& warp, Factors<KEYS>& weights, Sums<KEYS>& scores, int first_key, bool& empty) {
  while (!warp.softmax.steady || !warp.try_weigh(weights, scores, first_key)) {
    warp.softmax.raise(warp.p, scores, warp.out, empty);
    empty = false;
    if (warp.softmax.steady) continue;
    warp.softmax.weigh(scores);
    return warp.round(weights, scores, first_key);
  }
}

// The same for an output's first tile if only its first 16 keys are wanted, as where a length just passes a multiple of KEYS.
DEVICE void weigh_few(Warp& warp, Factors<KEYS>& weights, Sums<KEYS>& scores, int first_key) {
  Sums<16> few;
  Factors<16> rounded;
  few.each([&](float& s, int r, int n) { s = scores(r, n); });
  warp.score(few, first_key);
  warp.mask(few, first_key);
  warp.softmax.raise(warp.p, few, warp.out, true);
  warp.softmax.weigh(few);
  warp.round(rounded, few, first_key);
  clear(weights);
  UNROLL for (int n = 0; n < 4; n++) weights.at[0][0][n] = rounded.at[0][0][n];
}

// Computes and writes a warp's rows again as running means, which cannot overflow, one key at a time and straight from
// global memory. Only values near the top of bf16's range need it.
DEVICE void attend_slowly(const Warp& warp, const View& q, const View& k, const View& v, const View& out, const View& lse,
                          const View& sinks, const View& workspace) {
  using Mean = Partial<ceil_div(VALUE_DIM, 128)>;
  const Params& p = warp.p;
  const Item& item = *warp.item;
  const Stream stream(p, item, workspace);
  const int column = min(4 * lane(), (VALUE_DIM - 1) / 4 * 4);
  ROLLED for (int r = warp.first_row; r < min(warp.first_row + GROUP_ROWS, item.rows); r++) {
    const Row row(p, item, r);
    const Interval keys = seen_by_rows(p, item, r, r);
    const MaskRow bits(p, workspace, item.sequence, row.head, item.index + row.step);
    const View& bias = warp.terms.bias;
    Mean mean;
    ROLLED for (int key = keys.begin; key < keys.end; key++) {
      if (PATTERNED && !(bits.from(key - (TREE_MASK ? item.position - item.index : 0)) & 1)) continue;
      float product = 0.f;
      ROLLED for (int e = lane(); e < HEAD_DIM; e += 32) {
        product += q.load(row.in(q, item), e) * k.load(stream.row(k, key, item.head), e);
      }
      UNROLL for (int reach = 1; reach < 32; reach *= 2) product += __shfl_xor_sync(WHOLE_WARP, product, reach);
      const float slope = ALIBI ? *warp.terms.slopes.row<float>(item.sequence, 0, row.head) : 0.f;
      float score = with_alibi(capped(p, product), slope, item.position + row.step - key);
      if (BIASED) score = with_bias(score, bias.load(row.in_scores(bias, item), key), bias.format);
      if (BIASED && score == -INFINITE) continue;
      const bool gone = dropped(p, query_hash(p, item.sequence, row.head, item.index + row.step), key_hash(p, key));
      Mean one[] = {{{fminf(fmaxf(score, -LARGEST), LARGEST), 1.f}}};
      if (!gone) mean.each(column, [&](int n, int at) { one[0].out[n] = v.load4(stream.row(v, key, item.head), at, VALUE_DIM); });
      mean.merge(one);
    }
    if (DROPOUT) mean.each(column, [&](int n, int) { mean.out[n] = mean.out[n] * p.dropout_scale; });
    if (column != 4 * lane()) continue;
    if (item.flags & HELPED) mean.take<1>(p, workspace, item.slot + r, 0, 1, column);
    if (item.flags & MERGED) mean.store(p, workspace, item.slot + item.part * item.slot_step + r, column);
    else mean.finish(p, item, r, column, out, lse, sinks);
  }
}

KERNEL(THREADS, RESIDENT) IN_CLUSTERS
run(const __grid_constant__ Params p, const __grid_constant__ View q, const __grid_constant__ View k,
    const __grid_constant__ View v, const __grid_constant__ View out, const __grid_constant__ View lse,
    const __grid_constant__ View slopes, const __grid_constant__ View sinks, const __grid_constant__ View workspace,
    const __grid_constant__ View arrivals, const __grid_constant__ View bias, const View, const View,
    const __grid_constant__ TensorMap k_map, const __grid_constant__ TensorMap v_map) {
  if (threadIdx.x == 0) {
    Claims::init(CLAIMING_WARPS, STREAMING_WARPS), QueryRing::init(CLAIMING_WARPS * COPYING_ARRIVALS, WARPS);
    KeyRing::init(COPYING_ARRIVALS, WARPS), ValueRing::init(COPYING_ARRIVALS, WARPS), Help::init(WARPS, 1);
    fence_async();
  }
  if (PARTNERED) meet_cluster();
  else __syncthreads();
  if (warp_index() >= WARPS) {
    set_registers<FIRST_REGISTERS, LOADER_REGISTERS>();
    if (warp_index() < FIRST_STREAMING_WARP) load_queries(p, q, workspace, arrivals);
    else if (warp_index() == FIRST_STREAMING_WARP) stream<KeyRing, true>(p, k, k_map, workspace);
    else stream<ValueRing, false>(p, v, v_map, workspace);
    return;
  }
  await_stream();
  set_registers<FIRST_REGISTERS, OWN_REGISTERS>();
  const int index = uniform(threadIdx.x / 128);
  Group group = {Turns<GROUPS>(index)};
  Warp warp = {p, nullptr, {slopes, bias, workspace}, warp_index() * GROUP_ROWS, Softmax(p, LIFT)};
  BiasBuffer buffer = {{tiles_start() + BIAS_START + warp.first_row / GROUP_ROWS * BiasBuffer::Tile::BYTES}};
  QueryRing arriving, leaving;
  Use last = ABSENT;

  // Zeros that the assembler knows of take two instructions each, or are set before there are registers for them.
  auto restart = [&] {
    warp.restart(LIFT);
    warp.out.each([](float& o, int, int) { o = __uint_as_float(hidden_zero()); });
  };
  restart(), clear(group.weights);

  auto finish = [&](u32 round) {
    warp.item = &item_of(round);
    if (PARTNERED && warp.item->flags & HELPED) await_cluster(Help{}.full());
    if (BF16 && warp.first_row < warp.item->rows && __any_sync(WHOLE_WARP, warp.overflowed())) {
      attend_slowly(warp, q, k, v, out, lse, sinks, workspace);
    } else {
      warp.write(out, lse, sinks, workspace, leaving.tile().start);
    }
    if (FUSED && warp.item->flags & MERGED) announce_part(arrivals);
    if (PARTNERED && warp.item->flags & MERGED) arrive_at_first_block(Help{}.full());
    leaving.release();
    restart();
  };

  for (u32 round = 0;; round++) {
    // With one buffer, the next queries cannot come before this output has left.
    if (BUFFERS == 1 && round > 0) group.step(warp.out, ABSENT, last), last = ABSENT, finish(round - 1);
    arriving.await_full();
    const Item& item = item_of(round);
    const Interval keys = keys_of(item);
    const Sight& sight = arriving.sight(warp.first_row / GROUP_ROWS);
    auto use = [&](Interval wanted, int first) {
      const bool boxed = Stream::is_boxed(keys, uniform(item.key_origin), first);
      return !wanted.meets(first, KEYS) ? PASSED : boxed ? BOXED : COPIED;
    };
    int first_key = u32(keys.end - 1) / KEYS * KEYS;
    Use next = keys.empty() ? ABSENT : use(uniform(sight.wanted), first_key);
    if (next >= COPIED) buffer.fetch(warp, item, first_key);
    else buffer.coming = -1;
    group.queries = arriving.tile().from(64 * index);
    if constexpr (HOLDS_QUERIES) group.held.load(arriving.tile().from(warp.first_row));
    else fence_async();
    arriving.advance();
    Sums<KEYS> scores = group.step(warp.out, next, last);
    if (BUFFERS > 1 && round > 0) finish(round - 1);
    if (uniform(item.rows) == 0) break;

    warp.item = &item;
    const Interval wanted = uniform(sight.wanted), unmasked = sight.unmasked;
    // While a tile starts at or after this, the one before it is wanted and boxed.
    const int plain = max(keys.begin + (PAGE_SIZE ? KEYS : 1), wanted.begin + 1);
    const bool idle = warp.first_row >= item.rows;
    const Tiles tiles(p, workspace, item);
    bool empty = true;
    while (true) {
      while (next >= COPIED) {
        const int next_key = tiles.back(first_key);
        if (!idle && wanted.end - first_key <= 16) {
          weigh_few(warp, group.weights, scores, first_key), empty = false;
          buffer.fetch(warp, item, next_key);
        } else if (!idle) {
          buffer.score(warp, scores, first_key, next_key);
          if (!unmasked.covers(first_key, KEYS) || !tiles.show_all(first_key, KEYS)) warp.mask(scores, first_key);
          weigh(warp, group.weights, scores, first_key, empty);
        } else {
          clear(group.weights);
        }
        if (next != BOXED || (SPARSE ? next_key + KEYS : first_key) < plain) break;
        first_key = next_key;
        scores = group.step(warp.out, BOXED, BOXED);
      }
      // Otherwise the old weights would take up registers until now.
      if (next < COPIED) clear(group.weights);
      last = next;
      if (next == ABSENT || first_key <= keys.begin) break;
      first_key = tiles.back(first_key);
      next = use(wanted, first_key);
      scores = group.step(warp.out, next, last);
    }
  }
  if (FUSED) merge_all<WARPS, MERGE_BARRIER>(p, blockIdx.x, gridDim.x, out, lse, sinks, workspace, arrivals);
}
