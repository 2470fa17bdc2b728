// The softmax state of a row, and how two of them merge.
#pragma once
#include "shared/item.cuh"

DEVICE float reciprocal_or_zero(float sum) { return sum == 0.f ? 0.f : fast_reciprocal(sum); }

// The denominator is sum * exp(top). Keeping the two apart keeps it exact for huge scores.
struct __align__(16) State {
  float top, sum;

  DEVICE static State empty() { return {-LARGEST, 0.f}; }
  DEVICE static State of_logit(float logit) { return logit < -LARGEST ? empty() : State{logit, 1.f}; }
  DEVICE float lse() const { return top + __logf(sum); }

  DEVICE float sum_under(float higher) const { return sum * fast_exp2((top - higher) * LOG2_E); }

  // Takes in another state, and returns the shares that the two outputs have in the merged one.
  DEVICE float2 merge(State other) {
    const float higher = fmaxf(top, other.top), own = sum_under(higher), its = other.sum_under(higher);
    *this = {higher, own + its};
    return {own * reciprocal_or_zero(sum), its * reciprocal_or_zero(sum)};
  }
};

// Floats in a row of partial results.
constexpr int PARTIAL_WIDTH = ceil_div(VALUE_DIM, 8) * 8;

// Adds the sink, writes the lse if `writes`, and returns what the row's output is multiplied by.
DEVICE float finish_row(const Params& p, const Item& item, Row row, State state, View sinks, View lse, bool writes) {
  float share = sinks ? state.merge(State::of_logit(sinks.at<float>(row.head))).x : 1.f;
  if (item.flags & BAD) share = state.top = p.nan;
  if (lse && writes) *row.in<float>(lse, item) = state.lse();
  return share;
}
