// dK, dV and dQ in one pass, on wgmma.
//
// A persistent block takes one item after another. Its rows are keys, which stay in shared memory with their values. A
// warpgroup owns 64 of them and keeps their dK and dV in registers. Where those do not fit, two warpgroups work as a pair:
// one computes the probabilities and keeps dV, and hands them to the other, which keeps dK. The scores' gradients go
// through shared memory to one more warpgroup, which multiplies them by the keys and adds dQ to f32 sums. Each runs at
// its own pace, so one's arithmetic overlaps the others' products.
#include "shared/gradient.cuh"
#include "sm90/pipeline.cuh"
#include "sm90/product.cuh"

using Keys = OwnTile<TILE_ROWS, HEAD_DIM>;
using Values = OwnTile<TILE_ROWS, VALUE_DIM>;
using Queries = StreamedTile<HEAD_DIM>;
using Douts = StreamedTile<VALUE_DIM>;
using Scores = OwnTile<TILE_ROWS, QUERIES>;

constexpr bool PAIRED = KEY_GROUPS == 2;
// The most columns of dQ that are computed at a time.
constexpr int DQ_COLUMNS = 64;
constexpr int LOADER_REGISTERS = LEAST_LOADER_REGISTERS, DQ_REGISTERS = DQ_COLUMNS / 2 + 32;
constexpr int OWN_REGISTERS = share_of_registers(ALL_REGISTERS - LOADER_REGISTERS - DQ_REGISTERS, WARPS / 4);

constexpr int BUFFER_BYTES = Keys::BYTES + Values::BYTES, STAGE_BYTES = Queries::BYTES + Douts::BYTES;

struct RowRing : Ring<BUFFERS, Claims::END> {
  DEVICE Keys keys() const { return {tiles_start() + slot * BUFFER_BYTES}; }
  DEVICE Values values() const { return {keys().start + Keys::BYTES}; }
};

struct ScoreRing : Ring<2, RowRing::END> {
  DEVICE Scores tile() const { return {tiles_start() + BUFFERS * BUFFER_BYTES + slot * Scores::BYTES}; }
};

// Within a pair, a buffer of scores is full of probabilities before it is full of gradients.
using Handover = Ring<2, ScoreRing::END>;

struct StageRing : Ring<STAGES, Handover::END> {
  DEVICE static u32 start() { return ScoreRing{}.tile().start + 2 * Scores::BYTES; }
  DEVICE Queries queries() const { return {start() + slot * STAGE_BYTES}; }
  DEVICE Douts douts() const { return {queries().start + Queries::BYTES}; }
  DEVICE u32& folded() const { return control->flags[slot]; }
  // Each query's lse, then each one's delta.
  DEVICE u32 numbers() const { return start() + STAGES * STAGE_BYTES + slot * (8 * QUERIES); }
};

DEVICE Block block_of(const Params& p, const Terms& terms, const Item& item, int first_row) {
  return {p, item, terms, Tiles(p, terms.workspace, item), terms.workspace.part<Statistics>(0), keys_of(item), first_row, 1.f};
}

// Calls `work` on each of the block's items, with the ring whose buffer holds its keys and values.
template <class Work>
DEVICE void each_item(const Params& p, const Terms& terms, int first_row, Work work) {
  RowRing rows;
  for (u32 round = 0;; round++) {
    rows.await_full();
    if (uniform(item_of(round).rows) == 0) break;
    fence_async();
    Block block = block_of(p, terms, item_of(round), first_row);
    const float* peaks = control->peaks[round % Control::ITEMS];
    if (!BF16) block.gain = gain_for(fmaxf(peaks[0], peaks[1]));
    work(block, rows);
    rows.release();
  }
}

template <class Work>
DEVICE void each_step(const Block& block, Work work) {
  if (block.queries.empty()) return;
  ROLLED for (Step step = block.first(); block.has(step); step = block.next(step)) work(step);
}

DEVICE void load_rows(const Params& p, const View& k, const View& v, const Terms& terms,
                      const View& arrivals) {
  RowRing ring;
  claim_each(p, terms.workspace, arrivals, [&](const Item& item, u32 round) {
    const Block block = block_of(p, terms, item, 0);
    if (!BF16) {
      const float peak = block.find_peak<CLAIMERS>();
      if (lane() == 0) control->peaks[round % Control::ITEMS][threadIdx.x % CLAIMERS / 32] = peak;
    }
    ring.await_empty();
    if (!block.queries.empty()) fetch_rows(p, item, k, ring.keys(), TILE_ROWS), fetch_rows(p, item, v, ring.values(), TILE_ROWS);
    arrive_after_copies(ring.full());
    ring.publish();
  });
}

// One warp streams the queries with their lse, and the other dout with its delta.
template <bool DOUTS>
DEVICE void stream(const Params& p, const View& tensor, const TensorMap& map, const Terms& terms) {
  StageRing ring;
  if (BOX_ROWS) prefetch(map);
  follow_each([&](const Item& item, u32, auto count_down) {
    const Block block = block_of(p, terms, item, 0);
    const Stream stream(p, item, terms.workspace);
    each_step(block, [&](Step step) {
      count_down((block.tiles.left_after(step.tile, LOOKAHEAD) + 1) * p.heads_per_kv - step.member);
      const Statistics* statistics = block.statistics + block.index(step, 0);
      float numbers[QUERIES / 32];
      UNROLL for (int n = 0; n < QUERIES / 32; n++) {
        numbers[n] = __ldcg(&statistics[block.query(step, 32 * n + lane())].lse + DOUTS);
      }
      auto fetch = [&](auto tile) {
        stream.fetch(tile, tensor, map, step.tile * QUERIES, uniform(block.head(step)), ring.full(), cache_policy(false),
                           [&] { ring.await_empty(); });
      };
      if constexpr (DOUTS) fetch(ring.douts());
      else fetch(ring.queries());
      bool folds = !DOUTS;
      UNROLL for (float number : numbers) folds &= can_fold(p, number);
      folds = __all_sync(WHOLE_WARP, folds);
      if (!DOUTS && lane() == 0) ring.folded() = folds;
      UNROLL for (int n = 0; n < QUERIES / 32; n++) {
        const float number = folds ? fold(numbers[n]) : numbers[n];
        store_shared(ring.numbers() + 4 * (DOUTS * QUERIES + 32 * n + lane()), __float_as_uint(number));
      }
      ring.publish();
    });
  });
}

template <bool KEEPS_DV, bool KEEPS_DK>
DEVICE void keep_gradients(const Params& p, const View& dk, const View& dv, const Terms& terms) {
  // Whether probabilities wait in shared memory until dP is there.
  constexpr bool STORES_WEIGHTS = PAIRED || TWO_WEIGHTS;
  const int first_row = warp_index() % ROW_GROUPS * GROUP_ROWS, group_row = first_row / 64 * 64;
  const Turns<PAIRED ? 1 : WARPS / 4> turns(warp_index() / 4);
  StageRing stages;
  ScoreRing scores;
  each_item(p, terms, first_row, [&](const Block& block, const RowRing& rows) {
    Sums<Values::WIDTH> dv_sums;
    Sums<Keys::WIDTH> dk_sums;
    // A step starts with its scores, or in the second of a pair with dP. That product joins the last of the step before.
    Sums<QUERIES> products;
    auto await_stage = [&](const StageRing& stage, Step step) {
      stage.await_full();
      if (!Stream::is_boxed(block.queries, block.item.key_origin, step.tile * QUERIES)) fence_async();
    };
    auto multiply_keys = [&](auto& stage) { multiply_transposed(products, rows.keys().from(group_row), stage.queries()); };
    auto multiply_values = [&](auto& stage) { multiply_transposed(products, rows.values().from(group_row), stage.douts()); };
    auto begin_step = [&](const StageRing& stage) { KEEPS_DV ? multiply_keys(stage) : multiply_values(stage); };

    Step step = block.first();
    if (!block.queries.empty()) {
      await_stage(stages, step), turns.await();
      multiply([&] { begin_step(stages), turns.pass(); }, products);
    }
    for (bool more = !block.queries.empty(); more;) {
      const Scores own = scores.tile().from(first_row);
      const Handover handover = {scores.slot, scores.parity};
      Factors<QUERIES> factors;
      if constexpr (KEEPS_DV) {
        block.weigh(products, factors, step, stages.numbers(), can_fold(p, 0.f) && stages.folded(), [&](auto& handed) {
          if (STORES_WEIGHTS) scores.await_empty(), handed.store(own);
          if (PAIRED) arrive(handover.full());
        });
      }
      if constexpr (!PAIRED) {
        settle(factors), settle(dv_sums), turns.await();
        multiply([&] { multiply_values(stages), add_product(dv_sums, factors, stages.douts()), turns.pass(); },
                 products, dv_sums);
      }
      if constexpr (KEEPS_DK) {
        if (PAIRED) handover.await_full();
        if (STORES_WEIGHTS) __syncwarp(), factors.load(own);
        block.differentiate(products, factors, stages.numbers());
        if (STORES_WEIGHTS) __syncwarp();
        else scores.await_empty();
        factors.store(own);
      }
      auto end_step = [&] {
        turns.await();
        begin_products();
        if constexpr (KEEPS_DK) add_product(dk_sums, factors, stages.queries());
        else add_product(dv_sums, factors, stages.douts());
        commit_products();
      };
      auto hand_on = [&] {
        turns.pass();
        if (KEEPS_DK) fence_async(), arrive(scores.full());
        scores.advance();
      };
      auto settle_sums = [&] { KEEPS_DK ? settle(dk_sums) : settle(dv_sums); };
      settle(factors), settle_sums();
      step = block.next(step);
      more = block.has(step);
      if (more) {
        StageRing next = stages;
        next.advance();
        await_stage(next, step);
        end_step();
        begin_step(next);
        commit_products();
        hand_on();
        await_products<1>();
        stages.release();
        await_products<0>();
        settle(products), settle_sums();
      } else {
        end_step(), hand_on();
        await_products<0>();
        stages.release();
        settle_sums();
        break;
      }
    }
    // The results leave through the buffer of the keys and values, which the last step's dQ is the last to need.
    if (!block.queries.empty()) scores.await_drained();
    if constexpr (KEEPS_DV) block.write<true>(dv_sums, dv, terms.workspace, rows.values().start);
    if constexpr (KEEPS_DK) block.write<false>(dk_sums, dk, terms.workspace, rows.keys().start);
  });
}

// Adds to dQ from column FIRST on, for 64 queries of a step. `ready` is called before each addition, and is told whether it
// is the first and the last.
template <int FIRST, class Ready>
DEVICE void add_dq(const Block& block, Step step, int panel, Scores scores, Keys keys, const View& dq_sums, Ready ready) {
  constexpr int COLUMNS = Keys::WIDTH - FIRST < DQ_COLUMNS ? Keys::WIDTH - FIRST : DQ_COLUMNS;
  constexpr bool LAST = FIRST + COLUMNS == Keys::WIDTH;
  const int first_query = step.tile * QUERIES + 64 * panel + block.first_row;
  Sums<COLUMNS> sums;
  multiply([&] {
    wgmma<true, true>(sums.at[0], rows_from(scores, 0, panel), rows_from(keys, 0, FIRST / 64));
    UNROLL for (int j = 1; j < TILE_ROWS / 16; j++) {
      wgmma_add<true, true>(sums.at[0], rows_from(scores, j, panel), rows_from(keys, j, FIRST / 64));
    }
  }, sums);
  ready(FIRST == 0, LAST);
  float* first = block.sums_of(dq_sums, step, first_query) + FIRST / 16 * RUN_STEP;
  UNROLL for (int j = 0; j < COLUMNS / 16; j++) {
    block.add_dq(first + j * RUN_STEP, sums.at[0][2 * j], sums.at[0][2 * j + 1], first_query, true);
  }
  if constexpr (!LAST) add_dq<FIRST + COLUMNS>(block, step, panel, scores, keys, dq_sums, ready);
}

DEVICE void sum_dq(const Params& p, const Terms& terms, const View& dq_sums) {
  ScoreRing scores;
  each_item(p, terms, warp_index() % 4 * 16, [&](const Block& block, const RowRing& rows) {
    each_step(block, [&](Step step) {
      // Each warp takes turns by itself.
      const int own_query = step.tile * QUERIES + block.first_row;
      const bool takes_turns = p.deterministic && own_query < block.queries.end;
      scores.await_full();
      ROLLED for (int panel = 0; panel < Scores::PANELS; panel++) {
        add_dq<0>(block, step, panel, scores.tile(), rows.keys(), dq_sums, [&](bool first, bool last) {
          if (last && panel == Scores::PANELS - 1) scores.release();
          if (first && panel == 0 && takes_turns) block.await_turn(step, own_query);
        });
      }
      __syncwarp();
      if (takes_turns && lane() == 0) block.pass_turn(step, own_query);
    });
  });
}

KERNEL(THREADS, RESIDENT)
run(const __grid_constant__ Params p, const __grid_constant__ View k, const __grid_constant__ View v,
    const __grid_constant__ View q, const __grid_constant__ View dout, const __grid_constant__ View dk,
    const __grid_constant__ View dv, const __grid_constant__ View slopes, const __grid_constant__ View workspace,
    const __grid_constant__ View dq_sums, const __grid_constant__ View arrivals, const __grid_constant__ View bias,
    const __grid_constant__ TensorMap q_map, const __grid_constant__ TensorMap dout_map) {
  if (threadIdx.x == 0) {
    Claims::init(CLAIMING_WARPS, STREAMING_WARPS), RowRing::init(CLAIMING_WARPS * COPYING_ARRIVALS, WARPS + 4);
    StageRing::init(STREAMING_WARPS * COPYING_ARRIVALS, WARPS);
    ScoreRing::init(ROW_GROUPS, 4), Handover::init(ROW_GROUPS, 1);
    fence_async();
  }
  __syncthreads();
  await_stream();
  const int warp = warp_index();
  const Terms terms = {slopes, bias, workspace};
  if (warp >= FIRST_CLAIMING_WARP) {
    set_registers<FIRST_REGISTERS, LOADER_REGISTERS>();
    if (warp < FIRST_STREAMING_WARP) load_rows(p, k, v, terms, arrivals);
    else if (warp == FIRST_STREAMING_WARP) stream<false>(p, q, q_map, terms);
    else stream<true>(p, dout, dout_map, terms);
  } else if (warp >= WARPS) {
    set_registers<FIRST_REGISTERS, DQ_REGISTERS>();
    sum_dq(p, terms, dq_sums);
  } else {
    set_registers<FIRST_REGISTERS, OWN_REGISTERS>();
    if constexpr (!PAIRED) keep_gradients<true, true>(p, dk, dv, terms);
    else if (warp < ROW_GROUPS) keep_gradients<true, false>(p, dk, dv, terms);
    else keep_gradients<false, true>(p, dk, dv, terms);
  }
}
