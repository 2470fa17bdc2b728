// dK, dV and dQ in one pass, on mma.sync.
//
// A block's rows are TILE_ROWS keys, which stay in shared memory with their values. Warps work in pairs on the same keys.
// One computes the probabilities and keeps dV. It hands them to the other, which turns them into the scores' gradients,
// in place in shared memory, and keeps dK. A step later all warps multiply those by the keys, and add their shares of dQ
// to f32 sums.
#include "shared/gradient.cuh"
#include "sm80/product.cuh"

using Keys = SharedTile<TILE_ROWS, HEAD_DIM>;
using Values = SharedTile<TILE_ROWS, VALUE_DIM>;
using Queries = SharedTile<QUERIES, HEAD_DIM>;
using Douts = SharedTile<QUERIES, VALUE_DIM>;
using KeySlice = Slice<HEAD_DIM>;
using ValueSlice = Slice<VALUE_DIM>;

// One of two buffers of scores. Wide heads leave so little room that the two share a panel.
struct Scores {
  static constexpr bool HALVED = SLICES > 1 && QUERIES <= 32;
  using Whole = SharedTile<TILE_ROWS, QUERIES>;
  static constexpr int BOTH_BYTES = (HALVED ? 1 : 2) * Whole::BYTES;
  Whole tile;
  u32 half;

  DEVICE static Scores at(u32 start, u32 n) { return HALVED ? Scores{{start}, n} : Scores{{start + n * Whole::BYTES}, 0}; }
  DEVICE Scores from(int row) const { return {tile.from(row), half}; }
  DEVICE u32 chunk(u32 row, u32 c) const { return tile.chunk(row, c + 4 * half); }

  template <bool ACROSS_FIRST>
  DEVICE u32 block(u32 i, u32 j) const {
    return tile.block<ACROSS_FIRST>(i, j + 2 * half);
  }
};

// A stage ends with each query's lse, then each one's delta.
constexpr int STAGE_BYTES = Queries::BYTES + Douts::BYTES + 8 * QUERIES;

struct Stream : Block {
  const View &q, &dout, &dq_sums;
  u32 memory;
  int warp;

  DEVICE Keys keys() const { return {memory}; }
  DEVICE Values values() const { return {memory + Keys::BYTES}; }
  DEVICE Scores scores(int n) const { return Scores::at(values().start + Values::BYTES, n % 2); }
  DEVICE Queries staged_queries(int n) const { return {scores(0).tile.start + Scores::BOTH_BYTES + n % 2 * STAGE_BYTES}; }
  DEVICE Douts staged_douts(int n) const { return {staged_queries(n).start + Queries::BYTES}; }
  DEVICE u32 staged_numbers(int n) const { return staged_douts(n).start + Douts::BYTES; }

  DEVICE void fetch(Step step, int n) const {
    const char* q_rows = Queries::own_part(q.row(item.key_batch, item.key_origin, head(step)));
    const char* dout_rows = Douts::own_part(dout.row(item.key_batch, item.key_origin, head(step)));
    UNROLL for (int turn = 0; turn < Queries::TURNS; turn++) {
      const u64 row = u32(query(step, Queries::copied_row(turn)));
      staged_queries(n).fetch(turn, q_rows + row * q.token_stride);
      staged_douts(n).fetch(turn, dout_rows + row * dout.token_stride);
    }
    UNROLL for (int first = 0; first < 2 * QUERIES; first += THREADS) {
      const u32 at = first + threadIdx.x;
      if (at >= 2 * QUERIES) break;
      copy_word_async(staged_numbers(n) + 4 * at, &statistics[index(step, query(step, at % QUERIES))].lse + at / QUERIES);
    }
  }

  DEVICE float find_gain(float* cells) const {
    float peak = cells[warp] = find_peak<THREADS>();
    __syncthreads();
    UNROLL for (int other = 0; other < WARPS; other++) peak = fmaxf(peak, cells[other]);
    return gain_for(peak);
  }

  // Each warp takes 32 queries, or all if there are fewer, and a share of the columns.
  DEVICE void multiply_keys(Step step, int n) const {
    constexpr int DOWN = QUERIES < 32 ? 1 : 2, ROW_SHARES = QUERIES / 16 / DOWN;
    constexpr int COLUMN_BLOCKS = KeySlice::WIDTH / 16, ACROSS = ceil_div(COLUMN_BLOCKS, WARPS / ROW_SHARES);
    const int first_i = warp % ROW_SHARES * DOWN, first_j = warp / ROW_SHARES * ACROSS;
    if (!KeySlice::REAL || first_j >= COLUMN_BLOCKS) return;
    float sums[DOWN][ACROSS][2][4] = {};
    UNROLL for (int key = 0; key < TILE_ROWS / 16; key++) {
      u32 a[DOWN][4], b[4];
      UNROLL for (int i = 0; i < DOWN; i++) load_matrices_transposed(a[i], scores(n).block<true>(key, first_i + i));
      UNROLL for (int j = 0; j < ACROSS; j++) {
        load_matrices_transposed(b,
            KeySlice::of(keys()).block<false>(key, COLUMN_BLOCKS % ACROSS ? min(first_j + j, COLUMN_BLOCKS - 1) : first_j + j));
        UNROLL for (int i = 0; i < DOWN; i++) mma(sums[i][j][0], a[i], b[0], b[1]), mma(sums[i][j][1], a[i], b[2], b[3]);
      }
    }
    const int first_query = step.tile * QUERIES + first_i * 16;
    float* first = sums_of(dq_sums, step, first_query) + (KeySlice::BEGIN / 16 + first_j) * RUN_STEP;
    UNROLL for (int i = 0; i < DOWN; i++) {
      UNROLL for (int j = 0; j < ACROSS; j++) {
        const bool real = COLUMN_BLOCKS % ACROSS == 0 || first_j + j < COLUMN_BLOCKS;
        add_dq(first + 16 * i * SUMS_WIDTH + j * RUN_STEP, sums[i][j][0], sums[i][j][1], first_query + 16 * i, real);
      }
    }
  }

  // Runs `work` on every step, with the previous step's dQ before or after it.
  template <bool DQ_FIRST, class Work>
  DEVICE void each_step(Work work) const {
    if (queries.empty()) return;
    const bool awaits = p.deterministic && threadIdx.x == 0, passes = p.deterministic && threadIdx.x == 32;
    Step step = first(), previous = step, passing = step;
    for (int n = 0;; n++) {
      if (n > 0 && awaits) await_turn(previous, previous.tile * QUERIES);
      await_copies<0>();
      meet<0, THREADS>();
      if (n > 1 && passes) pass_turn(passing, passing.tile * QUERIES);
      const bool more = has(step);
      if (has(next(step))) fetch(next(step), n + 1);
      commit_copies();
      if (DQ_FIRST && n > 0) multiply_keys(previous, n + 1);
      if (more) work(step, n);
      if (!DQ_FIRST && n > 0) multiply_keys(previous, n + 1);
      if (!more) break;
      passing = previous, previous = step, step = next(step);
    }
    meet<0, THREADS>();
    if (passes) pass_turn(previous, previous.tile * QUERIES);
  }
};

KERNEL(THREADS, RESIDENT)
run(const __grid_constant__ Params p, const View k, const View v, const __grid_constant__ View q,
    const __grid_constant__ View dout, const View dk, const View dv, const __grid_constant__ View slopes,
    const View workspace, const __grid_constant__ View dq_sums, const View, const __grid_constant__ View bias) {
  extern __shared__ __align__(128) float memory[];
  const Item item = load_item(p, workspace, blockIdx.x, await_stream);
  if (item.rows == 0) return;
  const int warp = warp_index(), pair = 1 + warp % ROW_GROUPS, first_row = warp % ROW_GROUPS * GROUP_ROWS;
  Stream block = {{p, item, {slopes, bias, workspace}, Tiles(p, workspace, item), workspace.part<Statistics>(0),
                   {item.key_begin, item.key_end}, first_row, 1.f},
                  q, dout, dq_sums, shared_address(memory), warp};

  if (!block.queries.empty()) {
    UNROLL for (int turn = 0; turn < Keys::TURNS; turn++) {
      const int token = item.token + min(Keys::copied_row(turn), item.rows - 1);
      block.keys().fetch(turn, Keys::own_part(k.row(item.sequence, token, item.head)));
      block.values().fetch(turn, Values::own_part(v.row(item.sequence, token, item.head)));
    }
    block.fetch(block.first(), 0);
    commit_copies();
    if (!BF16) block.gain = block.find_gain(memory + (block.scores(0).tile.start - block.memory) / 4);
  }

  if (warp < ROW_GROUPS) {
    OwnRows<Keys, false> keys = {block.keys().from(first_row)};
    Sums<ValueSlice::WIDTH> sums;
    block.each_step<false>([&](Step step, int n) {
      Sums<QUERIES> scores = keys.times_transposed<QUERIES>(block.staged_queries(n));
      Factors<QUERIES> weights;
      block.weigh(scores, weights, step, block.staged_numbers(n), false,
                  [&](auto& handed) { handed.store(block.scores(n).from(first_row)); });
      signal<64>(pair);
      add_product(sums, weights, ValueSlice::of(block.staged_douts(n)));
    });
    block.write<true>(sums, dv, workspace, block.values().start);
  } else {
    OwnRows<Values, false> values = {block.values().from(first_row)};
    Sums<KeySlice::WIDTH> sums;
    block.each_step<true>([&](Step, int n) {
      const Scores own = block.scores(n).from(first_row);
      Sums<QUERIES> products = values.times_transposed<QUERIES>(block.staged_douts(n));
      Factors<QUERIES> gradients;
      await_signal<64>(pair);
      gradients.load(own);
      block.differentiate(products, gradients, block.staged_numbers(n));
      __syncwarp();
      gradients.store(own);
      add_product(sums, gradients, KeySlice::of(block.staged_queries(n)));
    });
    block.write<false>(sums, dk, workspace, block.keys().start);
  }
}
