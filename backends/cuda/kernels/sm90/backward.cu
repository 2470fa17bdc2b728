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

using Keys = LoadedTile<TILE_ROWS, HEAD_DIM>;
using Values = LoadedTile<TILE_ROWS, VALUE_DIM>;
using Queries = LoadedTile<QUERIES, HEAD_DIM>;
using Douts = LoadedTile<QUERIES, VALUE_DIM>;
using Scores = LoadedTile<TILE_ROWS, QUERIES>;

constexpr bool PAIRED = KEY_GROUPS == 2;
// The most columns of dQ that are computed at a time.
constexpr int DQ_COLUMNS = 64;
constexpr int LOADER_REGISTERS = 32, DQ_REGISTERS = DQ_COLUMNS / 2 + 32;
constexpr int SHARE_OF_REGISTERS = (ALL_REGISTERS - LOADER_REGISTERS - DQ_REGISTERS) / (WARPS / 4) / 8 * 8;
constexpr int OWN_REGISTERS = SHARE_OF_REGISTERS < 240 ? SHARE_OF_REGISTERS : 240;

constexpr int BUFFER_BYTES = Keys::BYTES + Values::BYTES, STAGE_BYTES = Queries::BYTES + Douts::BYTES;

struct RowRing : Ring<BUFFERS, 0> {
  DEVICE Keys keys() const { return {tiles_start() + slot() * BUFFER_BYTES}; }
  DEVICE Values values() const { return {keys().start + Keys::BYTES}; }
};

struct ScoreRing : Ring<2, RowRing::END> {
  DEVICE Scores tile() const { return {tiles_start() + BUFFERS * BUFFER_BYTES + slot() * Scores::BYTES}; }
};

// Within a pair, a buffer of scores is full of probabilities before it is full of gradients.
using Handover = Ring<2, ScoreRing::END>;

struct StageRing : Ring<STAGES, Handover::END> {
  DEVICE static u32 start() { return ScoreRing{}.tile().start + 2 * Scores::BYTES; }
  DEVICE Queries queries() const { return {start() + slot() * STAGE_BYTES}; }
  DEVICE Douts douts() const { return {queries().start + Queries::BYTES}; }
  // Each query's lse, then each one's delta.
  DEVICE u32 numbers() const { return start() + STAGES * STAGE_BYTES + slot() * (8 * QUERIES); }
};

DEVICE Block block_of(const Params& p, const View& slopes, const View& workspace, u32 round, int first_row) {
  const Item& item = item_of(round);
  return {p, item, slopes, workspace.part<Statistics>(0), keys_of(item), first_row, 1.f};
}

// Calls `work` on each of the block's items, with the ring whose buffer holds its keys and values.
template <class Work>
DEVICE void each_item(const Params& p, const View& slopes, const View& workspace, int first_row, Work work) {
  RowRing rows;
  for (u32 round = 0;; round++) {
    rows.await_full();
    if (uniform(item_of(round).rows) == 0) break;
    fence_async();
    Block block = block_of(p, slopes, workspace, round, first_row);
    const float* peaks = control->peaks[round % Control::ITEMS];
    if (!BF16) block.gain = gain_for(fmaxf(fmaxf(peaks[0], peaks[1]), fmaxf(peaks[2], peaks[3])));
    work(block, rows);
    rows.release();
  }
}

template <class Work>
DEVICE void each_step(const Block& block, Work work) {
  if (block.queries.empty()) return;
  ROLLED for (Step step = block.first(); block.has(step); step = block.next(step)) work(step);
}

DEVICE void load(const Params& p, const View& k, const View& v, const View& q, const View& dout, const View& slopes,
                 const View& workspace, const View& arrivals, const TensorMap& q_map, const TensorMap& dout_map) {
  RowRing rows;
  StageRing stages;
  for (u32 round = 0;; round++) {
    const Item& item = claim(p, workspace, arrivals, round);
    const Block block = block_of(p, slopes, workspace, round, 0);
    const Stream stream(p, item, workspace);
    const u32 own = threadIdx.x % LOADERS;
    if (!BF16) {
      const float peak = block.find_peak<LOADERS>();
      if (lane() == 0) control->peaks[round % Control::ITEMS][own / 32] = peak;
    }
    rows.await_empty();
    if (!block.queries.empty()) {
      fetch_rows(p, item, k, rows.keys()), fetch_rows(p, item, v, rows.values());
      expect_copies(rows.full());
    }
    rows.publish();
    if (uniform(item.rows) == 0) break;
    each_step(block, [&](Step step) {
      const Statistics* statistics = block.statistics + block.index(step, block.query(step, own % QUERIES));
      const float2 numbers = __ldcg(reinterpret_cast<const float2*>(statistics));
      const int first = step.tile * QUERIES, head = block.head(step);
      stream.fetch(stages.queries(), q, q_map, first, head, stages.full(), cache_policy(false), [&] { stages.await_empty(); });
      stream.fetch(stages.douts(), dout, dout_map, first, head, stages.full(), cache_policy(false), [] {});
      if (own < QUERIES) {
        store_shared(stages.numbers() + 4 * own, __float_as_uint(numbers.x));
        store_shared(stages.numbers() + 4 * (QUERIES + own), __float_as_uint(numbers.y));
      }
      stages.publish();
    });
  }
}

template <bool KEEPS_DV, bool KEEPS_DK>
DEVICE void keep_gradients(const Params& p, const View& dk, const View& dv, const View& slopes, const View& workspace) {
  // Whether probabilities wait in shared memory until dP is there.
  constexpr bool STORES_WEIGHTS = PAIRED || TWO_WEIGHTS;
  const int first_row = warp_index() % ROW_GROUPS * GROUP_ROWS, group_row = first_row / 64 * 64;
  StageRing stages;
  ScoreRing scores;
  each_item(p, slopes, workspace, first_row, [&](const Block& block, const RowRing& rows) {
    Sums<Values::WIDTH> dv_sums;
    Sums<Keys::WIDTH> dk_sums;
    each_step(block, [&](Step step) {
      const Scores own = scores.tile().from(first_row);
      const Handover handover = {scores.turn};
      Factors<QUERIES> factors;
      stages.await_full();
      if (!Stream::is_boxed(block.queries, step.tile * QUERIES)) fence_async();
      if constexpr (KEEPS_DV) {
        Sums<QUERIES> products;
        multiply([&] { multiply_transposed(products, rows.keys().from(group_row), stages.queries()); }, products);
        block.weigh(products, factors, step, stages.numbers(), [&](auto& handed) {
          if (STORES_WEIGHTS) scores.await_empty(), handed.store(own);
          if (PAIRED) arrive(handover.full());
        });
        settle(factors), settle(dv_sums);
      }
      Sums<QUERIES> products;
      multiply([&] {
        if constexpr (KEEPS_DK) multiply_transposed(products, rows.values().from(group_row), stages.douts());
        if constexpr (KEEPS_DV) add_product(dv_sums, factors, stages.douts());
      });
      if constexpr (KEEPS_DV) settle(dv_sums);
      if constexpr (KEEPS_DK) {
        settle(products);
        if (PAIRED) handover.await_full();
        if (STORES_WEIGHTS) __syncwarp(), factors.load(own);
        block.differentiate(products, factors, stages.numbers());
        if (STORES_WEIGHTS) __syncwarp();
        else scores.await_empty();
        factors.store(own);
        settle(factors), settle(dk_sums);
        begin_products();
        add_product(dk_sums, factors, stages.queries());
        commit_products();
        fence_async();
        arrive(scores.full());
        await_products<0>();
        settle(dk_sums);
      }
      scores.advance();
      stages.release();
    });
    // The results leave through the buffer of the keys and values, which the last step's dQ is the last to need.
    if (!block.queries.empty()) scores.await_drained();
    if constexpr (KEEPS_DV) block.write<true>(dv_sums, dv, workspace, rows.values().start);
    if constexpr (KEEPS_DK) block.write<false>(dk_sums, dk, workspace, rows.keys().start);
  });
}

// Adds to dQ from column FIRST on, for 64 queries of a step. `done` is called once shared memory has been read.
template <int FIRST, class Done>
DEVICE void add_dq(const Block& block, Step step, int panel, Scores scores, Keys keys, const View& dq_sums, Done done) {
  constexpr int COLUMNS = Keys::WIDTH - FIRST < DQ_COLUMNS ? Keys::WIDTH - FIRST : DQ_COLUMNS;
  constexpr bool LAST = FIRST + COLUMNS == Keys::WIDTH;
  const int first_query = step.tile * QUERIES + 64 * panel + block.first_row;
  const bool takes_turns = block.p.invariant && block.queries.meets(first_query, 16);
  Sums<COLUMNS> sums;
  multiply([&] {
    wgmma<true, true>(sums.at[0], rows_from(scores, 0, panel), rows_from(keys, 0, FIRST / 64));
    UNROLL for (int j = 1; j < TILE_ROWS / 16; j++) {
      wgmma_add<true, true>(sums.at[0], rows_from(scores, j, panel), rows_from(keys, j, FIRST / 64));
    }
  }, sums);
  if (LAST) done();
  if (FIRST == 0 && takes_turns) block.await_turn(step, first_query);
  float* first = block.sums_of(dq_sums, step, first_query) + FIRST;
  UNROLL for (int j = 0; j < COLUMNS / 16; j++) block.add_dq(first + 16 * j, sums.at[0][2 * j], sums.at[0][2 * j + 1], first_query, true);
  if constexpr (!LAST) {
    add_dq<FIRST + COLUMNS>(block, step, panel, scores, keys, dq_sums, done);
  } else if (takes_turns) {
    __syncwarp();
    if (lane() == 0) block.pass_turn(step, first_query);
  }
}

DEVICE void sum_dq(const Params& p, const View& slopes, const View& workspace, const View& dq_sums) {
  ScoreRing scores;
  each_item(p, slopes, workspace, warp_index() % 4 * 16, [&](const Block& block, const RowRing& rows) {
    each_step(block, [&](Step step) {
      scores.await_full();
      ROLLED for (int panel = 0; panel < Scores::PANELS; panel++) {
        add_dq<0>(block, step, panel, scores.tile(), rows.keys(), dq_sums, [&] {
          if (panel == Scores::PANELS - 1) scores.release();
        });
      }
    });
  });
}

KERNEL(THREADS, RESIDENT)
run(const __grid_constant__ Params p, const __grid_constant__ View k, const __grid_constant__ View v,
    const __grid_constant__ View q, const __grid_constant__ View dout, const __grid_constant__ View dk,
    const __grid_constant__ View dv, const __grid_constant__ View slopes, const __grid_constant__ View workspace,
    const __grid_constant__ View dq_sums, const __grid_constant__ View arrivals, const __grid_constant__ TensorMap q_map,
    const __grid_constant__ TensorMap dout_map) {
  if (threadIdx.x == 0) {
    RowRing::init(LOADERS / 32, WARPS + 4), StageRing::init(LOADERS / 32, WARPS);
    ScoreRing::init(ROW_GROUPS, 4), Handover::init(ROW_GROUPS, 1);
    fence_async();
    if (BOX_ROWS) prefetch(q_map), prefetch(dout_map);
  }
  __syncthreads();
  await_stream();
  const int warp = warp_index();
  if (warp >= WARPS + 4) {
    set_registers<FIRST_REGISTERS, LOADER_REGISTERS>();
    load(p, k, v, q, dout, slopes, workspace, arrivals, q_map, dout_map);
  } else if (warp >= WARPS) {
    set_registers<FIRST_REGISTERS, DQ_REGISTERS>();
    sum_dq(p, slopes, workspace, dq_sums);
  } else {
    set_registers<FIRST_REGISTERS, OWN_REGISTERS>();
    if constexpr (!PAIRED) keep_gradients<true, true>(p, dk, dv, slopes, workspace);
    else if (warp < ROW_GROUPS) keep_gradients<true, false>(p, dk, dv, slopes, workspace);
    else keep_gradients<false, true>(p, dk, dv, slopes, workspace);
  }
}
