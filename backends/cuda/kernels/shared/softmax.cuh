// The online softmax of a warp's rows.
//
// A weight is 2^lift * exp(score - top). `top` need not be the largest score so far, only near enough that the weights
// fit their type. So most tiles take no maximum at all: they keep the old `top`, and are redone if a sum shows that it
// was too low.
#pragma once
#include "shared/score.cuh"
#include "shared/state.cuh"
#include "shared/tile.cuh"

// Weights are lifted away from underflow, and may rise this many more binary orders before a tile is redone.
constexpr float LIFT = BF16 ? 16.f : 4.f, HEADROOM = BF16 ? 30.f : 11.f;
// What bf16 values near the top of their range need instead, so that their weighted sum stays finite.
constexpr float LOWERED = -32.f;

struct Softmax {
  // What turns a score, as the kernel holds it, into natural and into binary orders.
  float unit, rate;
  float lift;
  float top[LANE_ROWS], sum[LANE_ROWS];
  // Whether the whole warp can try a tile without a maximum.
  bool steady;

  DEVICE Softmax(const Params& p, float lift) : unit(SCALED_EARLY ? 1.f : p.scale), lift(lift), steady(false) {
    rate = fminf(unit * LOG2_E, LARGEST);
    UNROLL for (int r = 0; r < LANE_ROWS; r++) top[r] = -LARGEST, sum[r] = 0.f;
  }

  // Turns scores into weights under the old tops, and calls `use` before it knows whether they are good, so that the
  // two overlap. If they are not, the scores are lost and the state is unchanged.
  template <int COLUMNS, class Use>
  DEVICE bool try_weigh(Sums<COLUMNS>& scores, Use use) {
    float added[LANE_ROWS], most = 0.f;
    scores.each([&](float& s, int r, int n) {
      s = fast_exp2(fmaf(s, rate, fmaf(top[r], -rate, LIFT)));
      added[r] = n ? added[r] + s : s;
    });
    use();
    UNROLL for (int r = 0; r < LANE_ROWS; r++) most = fmaxf(most, added[r]);
    if (__any_sync(WHOLE_WARP, most > float(1ull << int(LIFT + HEADROOM)))) return false;
    UNROLL for (int r = 0; r < LANE_ROWS; r++) sum[r] += added[r];
    return true;
  }

  // Raises the tops to this tile's, and rescales `out` to match unless it is still `empty`.
  template <int COLUMNS, int WIDTH>
  DEVICE void raise(const Params& p, Sums<COLUMNS>& scores, Sums<WIDTH>& out, bool empty) {
    float higher[LANE_ROWS][2], shrink[LANE_ROWS];
    bool precise = lift == LIFT && !p.invariant;
    scores.each([&](float s, int r, int n) { higher[r][n % 2] = n < 2 ? s : fmaxf(higher[r][n % 2], s); });
    UNROLL for (int r = 0; r < LANE_ROWS; r++) {
      const float highest = fmaxf(top[r], row_max(fmaxf(higher[r][0], higher[r][1])));
      shrink[r] = highest == top[r] ? 1.f : fast_exp2((top[r] - highest) * rate);
      top[r] = highest;
      sum[r] *= shrink[r];
      precise &= fabsf(top[r] * rate) < PRECISE_TOP;
    }
    steady = __all_sync(WHOLE_WARP, precise);
    if (!empty) out.each([&](float& o, int r, int) { o *= shrink[r]; });
  }

  // Turns scores of any size into weights, once the tops have been raised.
  template <int COLUMNS>
  DEVICE void weigh(Sums<COLUMNS>& scores) {
    scores.each([&](float& s, int r, int) { sum[r] += s = fast_exp2(fmaf(s - top[r], rate, lift)); });
  }

  // A row's state, and what turns its weighted sum into a mean.
  DEVICE State finish(int r, float& normalise) const {
    const float total = row_sum(sum[r]);
    normalise = reciprocal_or_zero(total);
    return total == 0.f ? State::empty() : State{fminf(fmaxf(top[r] * unit, -LARGEST), LARGEST), total * fast_exp2(-lift)};
  }
};
