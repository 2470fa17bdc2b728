// dK, dV and dQ in one pass, on mma.sync.
//
// The schedule is transposed: a block's rows are TILE_ROWS keys, which stay in shared memory with their values, and it
// streams tiles of KEYS queries, last first and member by member. Warps work in pairs on the same keys. One computes the
// probabilities and keeps dV. It hands them to the other, which turns them into the scores' gradients, in place in shared
// memory, and keeps dK. A step later all warps multiply those by the keys, and add their shares of dQ to f32 sums.
#include "ptx/sync.cuh"
#include "shared/item.cuh"
#include "shared/score.cuh"
#include "shared/statistics.cuh"
#include "sm80/tile.cuh"

constexpr int QUERIES = KEYS, WARPS = THREADS / 32;

using Keys = SharedTile<TILE_ROWS, HEAD_DIM>;
using Values = SharedTile<TILE_ROWS, VALUE_DIM>;
using Queries = SharedTile<QUERIES, HEAD_DIM>;
using Douts = SharedTile<QUERIES, VALUE_DIM>;
using Scores = SharedTile<TILE_ROWS, QUERIES>;

// A stage ends with each query's lse, then each one's delta.
constexpr int STAGE_BYTES = Queries::BYTES + Douts::BYTES + 8 * QUERIES;
// f16 has little range, so probabilities are lifted by this many binary orders, and gradients by what `Block::gain` says.
constexpr int LIFT = BF16 ? 0 : 10;

// One tile of queries of one head.
struct Step {
  int tile, member;
};

struct Block {
  const Params& p;
  const Item& item;
  const View &q, &dout, &slopes, &dq_sums;
  Statistics* statistics;
  Interval queries;
  u32 memory;
  int warp;
  // What turns a lifted probability times (dP - delta) into the score's gradient as it is stored.
  float gain;

  DEVICE Keys keys() const { return {memory}; }
  DEVICE Values values() const { return {memory + Keys::BYTES}; }
  DEVICE Scores scores(int n) const { return {values().start + Values::BYTES + n % 2 * Scores::BYTES}; }
  DEVICE Queries staged_queries(int n) const { return {scores(0).start + 2 * Scores::BYTES + n % 2 * STAGE_BYTES}; }
  DEVICE Douts staged_douts(int n) const { return {staged_queries(n).start + Queries::BYTES}; }
  DEVICE u32 staged_numbers(int n) const { return staged_douts(n).start + Douts::BYTES; }

  DEVICE int first_row() const { return warp % ROW_GROUPS * GROUP_ROWS; }
  DEVICE int head(Step step) const { return item.head * p.heads_per_kv + step.member; }
  DEVICE Step next(Step step) const {
    return step.member + 1 < p.heads_per_kv ? Step{step.tile, step.member + 1} : Step{step.tile - 1, 0};
  }
  DEVICE bool has(Step step) const { return (step.tile + 1) * QUERIES > queries.begin; }
  DEVICE i64 index(Step step, int query) const { return query_index(p, item.sequence, item.key_origin + query, head(step)); }

  // Queries outside the item's range repeat its nearest one, and are masked.
  DEVICE void fetch(Step step, int n) const {
    auto query = [&](int row) { return clamp(step.tile * QUERIES + row, queries.begin, queries.end - 1); };
    const char* q_rows = Queries::own_part(q.row(item.key_batch, item.key_origin, head(step)));
    const char* dout_rows = Douts::own_part(dout.row(item.key_batch, item.key_origin, head(step)));
    UNROLL for (int turn = 0; turn < Queries::TURNS; turn++) {
      const u64 row = u32(query(Queries::copied_row(turn)));
      staged_queries(n).fetch(turn, q_rows + row * q.token_stride);
      staged_douts(n).fetch(turn, dout_rows + row * dout.token_stride);
    }
    UNROLL for (int first = 0; first < 2 * QUERIES; first += THREADS) {
      const u32 at = first + threadIdx.x;
      if (at >= 2 * QUERIES) break;
      copy_word_async(staged_numbers(n) + 4 * at, &statistics[index(step, query(at % QUERIES))].lse + at / QUERIES);
    }
  }

  // The gain that puts the largest element of dout that this block will see at 2^4.
  DEVICE float find_gain(float* cells) const {
    float peak = 0.f;
    for (int member = 0; member < p.heads_per_kv; member++) {
      const Statistics* rows = statistics + index({0, member}, 0);
      for (int query = queries.begin + threadIdx.x; query < queries.end; query += THREADS) peak = fmaxf(peak, rows[query].peak);
    }
    cells[warp] = __uint_as_float(__reduce_max_sync(WHOLE_WARP, __float_as_uint(peak)));
    __syncthreads();
    UNROLL for (int other = 0; other < WARPS; other++) peak = fmaxf(peak, cells[other]);
    return __int_as_float((2 * 127 + 3 - LIFT - clamp(__float_as_int(peak) >> 23, 127 - 24, 127 + 16)) << 23);
  }

  DEVICE float unlift_gradient() const { return BF16 ? 1.f : fast_reciprocal(gain * (1 << LIFT)); }

  // In deterministic mode, blocks add to a tile of dQ in the order of their keys. The one before this block was launched
  // before it, so it cannot be waiting for this one's place.
  DEVICE void await_turn(Step step) const {
    if (!p.invariant || threadIdx.x || item.index == 0 || step.tile * QUERIES >= item.position + p.right) return;
    while (load_acquire(&statistics[index(step, step.tile * QUERIES)].turn) != item.index) {}
  }

  DEVICE void pass_turn(Step step) const {
    if (p.invariant && threadIdx.x == 32)
      store_release(&statistics[index(step, step.tile * QUERIES)].turn, item.index + item.rows);
  }

  // Each warp takes 32 queries, or all if there are fewer, and a share of the columns.
  DEVICE void add_dq(Step step, int n) const {
    constexpr int DOWN = QUERIES < 32 ? 1 : 2, ROW_SHARES = QUERIES / 16 / DOWN;
    constexpr int COLUMN_BLOCKS = Keys::WIDTH / 16, ACROSS = ceil_div(COLUMN_BLOCKS, WARPS / ROW_SHARES);
    const int first_i = warp % ROW_SHARES * DOWN, first_j = warp / ROW_SHARES * ACROSS;
    if (first_j >= COLUMN_BLOCKS) return;
    float sums[DOWN][ACROSS][2][4] = {};
    UNROLL for (int key = 0; key < TILE_ROWS / 16; key++) {
      u32 a[DOWN][4], b[4];
      UNROLL for (int i = 0; i < DOWN; i++) load_matrices_transposed(a[i], scores(n).block<true>(key, first_i + i));
      UNROLL for (int j = 0; j < ACROSS; j++) {
        load_matrices_transposed(b,
            keys().block<false>(key, COLUMN_BLOCKS % ACROSS ? min(first_j + j, COLUMN_BLOCKS - 1) : first_j + j));
        UNROLL for (int i = 0; i < DOWN; i++) mma(sums[i][j][0], a[i], b[0], b[1]), mma(sums[i][j][1], a[i], b[2], b[3]);
      }
    }
    const int first_query = step.tile * QUERIES + first_i * 16 + lane() / 4;
    float* first = &dq_sums.at<float>(index(step, first_query) * SUMS_WIDTH + first_j * 16 + lane() % 4 * 4);
    UNROLL for (int r = 0; r < 2 * DOWN; r++) {
      UNROLL for (int j = 0; j < ACROSS; j++) {
        const auto& s = sums[r / 2][j];
        const float4 run = {s[0][r % 2 * 2], s[0][r % 2 * 2 + 1], s[1][r % 2 * 2], s[1][r % 2 * 2 + 1]};
        const bool real = queries.covers(first_query + 8 * r, 1) && (COLUMN_BLOCKS % ACROSS == 0 || first_j + j < COLUMN_BLOCKS);
        add_atomically(first + 8 * r * SUMS_WIDTH + 16 * j, BF16 ? run : run * unlift_gradient(), real);
      }
    }
  }

  // Runs `work` on every step, with the previous step's dQ before or after it.
  template <bool DQ_FIRST, class Work>
  DEVICE void stream(Work work) const {
    Step step = {(queries.end - 1) / QUERIES, 0}, previous = step, passing = step;
    for (int n = 0;; n++) {
      if (n > 0) await_turn(previous);
      await_copies<0>();
      meet<0, THREADS>();
      if (n > 1) pass_turn(passing);
      const bool more = has(step);
      if (has(next(step))) fetch(next(step), n + 1);
      commit_copies();
      if (DQ_FIRST && n > 0) add_dq(previous, n + 1);
      if (more) work(step, n);
      if (!DQ_FIRST && n > 0) add_dq(previous, n + 1);
      if (!more) break;
      passing = previous, previous = step, step = next(step);
    }
    meet<0, THREADS>();
    pass_turn(previous);
  }
};

// The first warp of a pair. What it hands over includes the softcap's derivative, and is negative where dropped.
DEVICE void weigh(const Block& block, Sums<QUERIES>& scores, Factors<QUERIES>& weights, Step step, int n) {
  const Params& p = block.p;
  const Item& item = block.item;
  const int first_query = step.tile * QUERIES, position = item.position + block.first_row();
  const float slope = ALIBI ? *block.slopes.row<float>(item.sequence, 0, block.head(step)) : 0.f;
  Sums<QUERIES> handed;
  UNROLL for (int pair = 0; pair < scores.PER_ROW; pair += 2) {
    const float2 lse = load_shared_pair(block.staged_numbers(n) + 4 * scores.column(pair));
    UNROLL for (int e = pair; e < pair + 2; e++) {
      const int query = first_query + scores.column(e);
      UNROLL for (int r = 0; r < LANE_ROWS; r++) {
        // Rounded as the forward pass rounded it, so that a huge score cancels its own lse.
        const float plain = SOFTCAP ? capped(p, scores(r, e)) : __fmul_rn(scores(r, e), p.scale);
        const float score = with_alibi(plain, slope, position + scores.row(r) - query);
        const float weight = fast_exp2(fmaf(__fsub_rn(score, e % 2 ? lse.y : lse.x), LOG2_E, LIFT));
        const float turned = plain * fast_reciprocal(p.softcap), sloped = SOFTCAP ? weight * (1.f - turned * turned) : weight;
        const u32 key = key_hash(p, item.index + block.first_row() + scores.row(r));
        const bool gone = dropped(p, query_hash(p, item.sequence, block.head(step), query), key);
        scores(r, e) = gone ? 0.f : weight;
        handed(r, e) = gone ? -fabsf(sloped) : SOFTCAP && DROPOUT ? fabsf(sloped) : sloped;
      }
    }
  }
  const Interval by_all = seen(p, block.queries, position + GROUP_ROWS - 1, position);
  if (!by_all.covers(first_query, QUERIES) || block.first_row() + GROUP_ROWS > item.rows) {
    UNROLL for (int r = 0; r < LANE_ROWS; r++) {
      const Interval own = seen(p, block.queries, position + scores.row(r), position + scores.row(r));
      const bool real = block.first_row() + scores.row(r) < item.rows;
      const u32 visible = real ? scores.columns_in(own.begin - first_query, own.end - first_query) : 0;
      UNROLL for (int e = 0; e < scores.PER_ROW; e++) {
        if (!(visible >> e & 1)) scores(r, e) = handed(r, e) = 0.f;
      }
    }
  }
  weights.round(SOFTCAP || DROPOUT ? handed : scores);
  weights.store(block.scores(n).from(block.first_row()));
  if (SOFTCAP || DROPOUT) weights.round(scores);
}

// The second warp of a pair.
DEVICE void differentiate(const Block& block, Sums<QUERIES>& products, Factors<QUERIES>& gradients, int n) {
  const Scores own = block.scores(n).from(block.first_row());
  const float gain = BF16 ? 1.f : block.gain, kept = DROPOUT ? gain * block.p.dropout_scale : gain;
  gradients.load(own);
  UNROLL for (int pair = 0; pair < products.PER_ROW; pair += 2) {
    const float2 delta = load_shared_pair(block.staged_numbers(n) + 4 * (QUERIES + products.column(pair)));
    UNROLL for (int e = pair; e < pair + 2; e++) {
      UNROLL for (int r = 0; r < LANE_ROWS; r++) {
        const float handed = gradients.element(r, e), product = DROPOUT && handed < 0.f ? 0.f : products(r, e);
        products(r, e) = (DROPOUT ? fabsf(handed) : handed) * (product * kept - (e % 2 ? delta.y : delta.x) * gain);
      }
    }
  }
  gradients.round(products);
  __syncwarp();
  gradients.store(own);
}

template <int DIM, class Work>
DEVICE void keep_gradient(const Block& block, SharedTile<TILE_ROWS, DIM> resident, const View& result, float* partials,
                          float factor, Work work) {
  Sums<decltype(resident)::WIDTH> sums;
  if (!block.queries.empty()) work(sums);
  const Item& item = block.item;
  if (item.flags & BAD) factor = block.p.nan;
  sums.each([&](float& sum, int, int) { sum *= factor; });
  const int first_row = block.first_row();
  auto address = [&](int row) { return result.row(item.sequence, item.token + first_row + row, item.head); };
  if (item.flags & MERGED) {
    partials += i64(item.slot + item.part * item.slot_step + first_row) * GRADIENTS_WIDTH;
    store_floats<ceil_div(DIM, 4) * 4, true>(sums, item.rows - first_row,
        [&](int row) { return partials + row * GRADIENTS_WIDTH; });
  } else if (first_row < item.rows) {
    store_rows(sums, item.rows - first_row, result.format, resident.from(first_row), address);
  }
}

KERNEL(THREADS, RESIDENT)
run(const __grid_constant__ Params p, const View k, const View v, const __grid_constant__ View q,
    const __grid_constant__ View dout, const View dk, const View dv, const __grid_constant__ View slopes,
    const View workspace, const __grid_constant__ View dq_sums) {
  extern __shared__ __align__(128) float memory[];
  const Item item = load_item(p, workspace, blockIdx.x, await_stream);
  if (item.rows == 0) return;
  const int warp = warp_index(), pair = 1 + warp % ROW_GROUPS;
  Block block = {p, item, q, dout, slopes, dq_sums, workspace.part<Statistics>(0),
                 {item.key_begin, item.key_end}, shared_address(memory), warp, 1.f};

  if (!block.queries.empty()) {
    UNROLL for (int turn = 0; turn < Keys::TURNS; turn++) {
      const int token = item.token + min(Keys::copied_row(turn), item.rows - 1);
      block.keys().fetch(turn, Keys::own_part(k.row(item.sequence, token, item.head)));
      block.values().fetch(turn, Values::own_part(v.row(item.sequence, token, item.head)));
    }
    block.fetch({(block.queries.end - 1) / QUERIES, 0}, 0);
    commit_copies();
    if (!BF16) block.gain = block.find_gain(memory + (block.scores(0).start - block.memory) / 4);
  }

  float* partials = workspace.part<float>(p.partials_at);
  if (warp < ROW_GROUPS) {
    keep_gradient(block, block.values(), dv, partials + DV_START,
                  (DROPOUT ? p.dropout_scale : 1.f) / (1 << LIFT), [&](auto& sums) {
      OwnRows<Keys, false> keys = {block.keys().from(block.first_row())};
      block.stream<false>([&](Step step, int n) {
        Sums<QUERIES> scores = keys.times_transposed<QUERIES>(block.staged_queries(n));
        Factors<QUERIES> weights;
        weigh(block, scores, weights, step, n);
        signal<64>(pair);
        add_product(sums, weights, block.staged_douts(n));
      });
    });
  } else {
    keep_gradient(block, block.keys(), dk, partials, p.scale * block.unlift_gradient(), [&](auto& sums) {
      OwnRows<Values, false> values = {block.values().from(block.first_row())};
      block.stream<true>([&](Step, int n) {
        Sums<QUERIES> products = values.times_transposed<QUERIES>(block.staged_douts(n));
        Factors<QUERIES> gradients;
        await_signal<64>(pair);
        differentiate(block, products, gradients, n);
        add_product(sums, gradients, block.staged_queries(n));
      });
    });
  }
}
