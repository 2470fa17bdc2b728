// What the backward kernels share. Their rows are keys, and they stream tiles of queries, last first and member by member.
#pragma once
#include "ptx/sync.cuh"
#include "shared/score.cuh"
#include "shared/statistics.cuh"
#include "shared/tile.cuh"

constexpr int QUERIES = KEYS, PAST_ALL_TOKENS = 1 << 30;
// f16 has little range, so probabilities are lifted by this many binary orders, and gradients by `Block::gain`.
constexpr int LIFT = BF16 ? 0 : 10;
// Whether the probabilities that reach dV differ from those that reach the scores' gradients.
constexpr bool TWO_WEIGHTS = SOFTCAP || DROPOUT;

// The columns of a gradient that this launch computes, which are whole panels. Heads wider than a warp's registers take
// SLICES launches. One that has no columns left goes through the motions on the first.
template <int DIM>
struct Slice {
  static constexpr int SPAN = ceil_div(DIM, 64 * SLICES) * 64;
  static constexpr bool REAL = SLICE * SPAN < DIM;
  static constexpr int BEGIN = REAL ? SLICE * SPAN : 0, LENGTH = DIM - BEGIN < SPAN ? DIM - BEGIN : SPAN;
  static constexpr int WIDTH = ceil_div(LENGTH, 16) * 16;

  template <int ROWS>
  DEVICE static SharedTile<ROWS, LENGTH> of(SharedTile<ROWS, DIM> tile) {
    return {tile.chunk(0, BEGIN / 8)};
  }
};

// One tile of queries of one head.
struct Step {
  int tile, member;
};

// The gain that puts the largest element of dout that a block will see at 2^4.
DEVICE float gain_for(float peak) {
  return __int_as_float((2 * 127 + 3 - LIFT - clamp(__float_as_int(peak) >> 23, 127 - 24, 127 + 16)) << 23);
}

// An lse that is small enough, in a problem with plain scores, can be folded into the exponent's one multiply-add.
DEVICE bool can_fold(const Params& p, float lse) {
  return !SOFTCAP && !ALIBI && !BIASED && !DROPOUT && fabsf(lse * LOG2_E) < PRECISE_TOP && fabsf(p.scale * LOG2_E) <= LARGEST;
}

DEVICE float fold(float lse) { return fmaf(lse, -LOG2_E, LIFT); }

// One warp's view of an item.
struct Block {
  const Params& p;
  const Item& item;
  Terms terms;
  Tiles tiles;
  Statistics* statistics;
  Interval queries;
  int first_row;
  // What turns a lifted probability times (dP - delta) into the score's gradient as it is stored.
  float gain;

  DEVICE int head(Step step) const { return item.head * p.heads_per_kv + step.member; }
  DEVICE Step first() const { return {(queries.end - 1) / QUERIES, 0}; }
  DEVICE Step next(Step step) const {
    return step.member + 1 < p.heads_per_kv ? Step{step.tile, step.member + 1} : Step{step.tile - tiles.gap(step.tile), 0};
  }
  DEVICE bool has(Step step) const { return (step.tile + 1) * QUERIES > queries.begin; }
  DEVICE i64 index(Step step, int query) const { return query_index(p, item.sequence, item.key_origin + query, head(step)); }

  // Queries outside the item's range stand for its nearest one, and are masked.
  DEVICE int query(Step step, int row) const { return clamp(step.tile * QUERIES + row, queries.begin, queries.end - 1); }

  // A lane's row r among the item's, or the last of those.
  DEVICE int own_row(int r) const { return min(first_row + Sums<16>::row(r), item.rows - 1); }

  // The peak of this warp's share of the queries, if THREADS threads look.
  template <int THREADS>
  DEVICE float find_peak() const {
    float peak = 0.f;
    for (int member = 0; member < p.heads_per_kv; member++) {
      const Statistics* rows = statistics + index({0, member}, 0);
      for (int first = queries.begin; first < queries.end; first += THREADS) {
        peak = fmaxf(peak, rows[min(first + int(threadIdx.x % THREADS), queries.end - 1)].peak);
      }
    }
    return __uint_as_float(__reduce_max_sync(WHOLE_WARP, __float_as_uint(peak)));
  }

  DEVICE float unlift_gradient() const { return BF16 ? 1.f : fast_reciprocal(gain * (1 << LIFT)); }

  // In deterministic mode, blocks add to a tile of dQ in the order of their keys, by the counter of its `query`.
  // The item before this one got its block first, so it cannot be waiting for this one's place.
  DEVICE void await_turn(Step step, int query) const {
    const int before = item.position - 1;
    if (item.index == 0 || step.tile * QUERIES >= seen(p, anchor_of(p, item), {0, PAST_ALL_TOKENS}, before, before).end) return;
    while (load_acquire(&statistics[index(step, query)].turn) != SLICE * PAST_ALL_TOKENS + item.index) {}
  }

  DEVICE void pass_turn(Step step, int query) const {
    store_release(&statistics[index(step, query)].turn, SLICE * PAST_ALL_TOKENS + item.index + item.rows);
  }

  // Adds a 16 by 16 block of dQ to its f32 sums. `sums` is where this lane's part of its first query's row starts.
  DEVICE void add_dq(float* sums, const float (&left)[4], const float (&right)[4], int first_query, bool wanted) const {
    UNROLL for (int r = 0; r < 2; r++) {
      const float4 run = {left[2 * r], left[2 * r + 1], right[2 * r], right[2 * r + 1]};
      const bool real = wanted && queries.covers(first_query + lane() / 4 + 8 * r, 1);
      add_atomically(sums + 8 * r * SUMS_WIDTH, BF16 ? run : run * unlift_gradient(), real);
    }
  }

  DEVICE float* sums_of(const View& dq_sums, Step step, int first_query) const {
    return sums_of_row(dq_sums, index(step, first_query + lane() / 4)) + lane() % 4 * 4;
  }

  // Turns products into probabilities, given the shared address of each query's lse. `hand_over` gets those that reach
  // the scores' gradients, which include the softcap's derivative and are negative where dropped.
  // If `folded`, each lse has been through `fold`.
  template <class HandOver>
  DEVICE void weigh(Sums<QUERIES>& scores, Factors<QUERIES>& weights, Step step, u32 numbers, bool folded,
                    HandOver hand_over) const {
    const int first_query = step.tile * QUERIES, position = item.position + first_row;
    const float slope = ALIBI ? *terms.slopes.row<float>(item.sequence, 0, head(step)) : 0.f;
    Sums<QUERIES> handed;
    UNROLL for (int pair = 0; folded && pair < scores.PER_ROW; pair += 2) {
      const float2 offset = load_shared_pair(numbers + 4 * scores.column(pair));
      UNROLL for (int n = 0; n < 2 * LANE_ROWS; n++) {
        float& score = scores(n / 2, pair + n % 2);
        score = fast_exp2(fmaf(score, p.scale * LOG2_E, n % 2 ? offset.y : offset.x));
      }
    }
    UNROLL for (int pair = 0; !folded && pair < scores.PER_ROW; pair += 2) {
      const float2 lse = load_shared_pair(numbers + 4 * scores.column(pair));
      UNROLL for (int e = pair; e < pair + 2; e++) {
        const int query = first_query + scores.column(e);
        UNROLL for (int r = 0; r < LANE_ROWS; r++) {
          // Rounded as the forward pass rounded it, so that a huge score cancels its own lse.
          const float plain = SOFTCAP ? capped(p, scores(r, e)) : __fmul_rn(scores(r, e), p.scale);
          float score = with_alibi(plain, slope, position + scores.row(r) - query);
          if (BIASED) {
            const char* bias = terms.bias.row(item.sequence, this->query(step, scores.column(e)), head(step));
            score = with_bias(score, terms.bias.load(bias, item.index + own_row(r)), terms.bias.format);
          }
          const float exponent = fmaf(__fsub_rn(score, e % 2 ? lse.y : lse.x), LOG2_E, LIFT);
          const float weight = BIASED && score == -INFINITE ? 0.f : fast_exp2(exponent);
          const float turned = plain * fast_reciprocal(p.softcap), sloped = SOFTCAP ? weight * (1.f - turned * turned) : weight;
          const u32 key = key_hash(p, item.index + first_row + scores.row(r));
          const bool gone = dropped(p, query_hash(p, item.sequence, head(step), query), key);
          scores(r, e) = gone ? 0.f : weight;
          handed(r, e) = gone ? -fabsf(sloped) : SOFTCAP && DROPOUT ? fabsf(sloped) : sloped;
        }
      }
    }
    if (PATTERNED && !tiles.show_all(first_query, QUERIES)) {
      UNROLL for (int e = 0; e < scores.PER_ROW; e++) {
        const MaskRow bits(p, terms.workspace, item.sequence, head(step), query(step, scores.column(e)));
        UNROLL for (int r = 0; r < LANE_ROWS; r++) {
          if (!(bits.from((TREE_MASK ? item.position : item.index) + own_row(r)) & 1)) scores(r, e) = handed(r, e) = 0.f;
        }
      }
    }
    const int anchor = anchor_of(p, item);
    const Interval by_all = seen(p, anchor, queries, position + GROUP_ROWS - 1, position);
    if (!by_all.covers(first_query, QUERIES) || first_row + GROUP_ROWS > item.rows) {
      UNROLL for (int r = 0; r < LANE_ROWS; r++) {
        const Interval own = seen(p, anchor, queries, position + scores.row(r), position + scores.row(r));
        const int end = first_row + scores.row(r) < item.rows ? own.end - first_query : 0;
        scores.each_outside(own.begin - first_query, end, [&](int e) { scores(r, e) = handed(r, e) = 0.f; });
      }
    }
    weights.round(TWO_WEIGHTS ? handed : scores);
    hand_over(weights);
    if (TWO_WEIGHTS) weights.round(scores);
  }

  // Turns what was handed over into the scores' gradients, given dP. Each query's delta comes after all the lses.
  DEVICE void differentiate(Sums<QUERIES>& products, Factors<QUERIES>& gradients, u32 numbers) const {
    const float all = BF16 ? 1.f : gain, kept = DROPOUT ? all * p.dropout_scale : all;
    UNROLL for (int pair = 0; pair < products.PER_ROW; pair += 2) {
      const float2 delta = load_shared_pair(numbers + 4 * (QUERIES + products.column(pair)));
      UNROLL for (int e = pair; e < pair + 2; e++) {
        UNROLL for (int r = 0; r < LANE_ROWS; r++) {
          const float handed = gradients.element(r, e), product = DROPOUT && handed < 0.f ? 0.f : products(r, e);
          products(r, e) = (DROPOUT ? fabsf(handed) : handed) * (product * kept - (e % 2 ? delta.y : delta.x) * all);
        }
      }
    }
    gradients.round(products);
  }

  // Writes this warp's rows of dV or of dK, or their partial sums. Its rows of the tile at `staging` are overwritten.
  template <bool OF_VALUES, int WIDTH>
  DEVICE void write(Sums<WIDTH>& sums, const View& result, const View& workspace, u32 staging) const {
    using Own = Slice<OF_VALUES ? VALUE_DIM : HEAD_DIM>;
    constexpr int DIM = Own::LENGTH;
    if (!Own::REAL) return;
    float factor = OF_VALUES ? (DROPOUT ? p.dropout_scale : 1.f) / (1 << LIFT) : p.scale * unlift_gradient();
    if (item.flags & BAD) factor = p.nan;
    sums.each([&](float& sum, int, int) { sum *= factor; });
    if (item.flags & MERGED) {
      const i64 slot = item.slot + item.part * item.slot_step + first_row;
      float* partials = workspace.part<float>(p.partials_at) + slot * GRADIENTS_WIDTH + (OF_VALUES ? DV_START : 0);
      store_floats<ceil_div(DIM, 4) * 4, true>(sums, item.rows - first_row,
                                               [&](int row) { return partials + row * GRADIENTS_WIDTH; });
    } else if (first_row < item.rows) {
      const int skipped = Own::BEGIN * (result.format == AS_F32 ? 4 : 2);
      store_rows(sums, item.rows - first_row, result.format, SharedTile<TILE_ROWS, DIM>{staging}.from(first_row),
                 [&](int row) { return result.row(item.sequence, item.token + first_row + row, item.head) + skipped; });
    }
  }
};
