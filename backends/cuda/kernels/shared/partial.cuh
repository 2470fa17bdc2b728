// Four elements of a row's partial result: merging them, and moving them through the workspace.
#pragma once
#include "shared/state.cuh"

struct Partial {
  State state = State::empty();
  // A weighted mean, so that merging cannot overflow.
  float4 out = {};

  // From L2, since another block of the same launch may have written it.
  DEVICE static Partial load(const Params& p, const View& workspace, i64 slot, int column) {
    const float2 state = __ldcg(reinterpret_cast<const float2*>(workspace.part<State>(p.states_at) + slot));
    return {{state.x, state.y}, __ldcg(workspace.part<float4>(p.partials_at) + slot * (PARTIAL_WIDTH / 4) + column / 4)};
  }

  DEVICE void store(const Params& p, const View& workspace, i64 slot, int column) const {
    if (column == 0) workspace.part<State>(p.states_at)[slot] = state;
    workspace.part<float4>(p.partials_at)[slot * (PARTIAL_WIDTH / 4) + column / 4] = out;
  }

  template <int N>
  DEVICE void merge(Partial (&others)[N]) {
    float higher = state.top;
    UNROLL for (Partial& other : others) higher = fmaxf(higher, other.state.top);
    const float own = state.sum_under(higher);
    state = {higher, own};
    UNROLL for (Partial& other : others) state.sum += other.state.sum = other.state.sum_under(higher);
    const float inverse = reciprocal_or_zero(state.sum);
    out = out * (own * inverse);
    UNROLL for (Partial& other : others) out = out + other.out * (other.state.sum * inverse);
  }

  // Merges `count` stored ones that lie `step` slots apart, loading AHEAD at a time.
  template <int AHEAD>
  DEVICE void take(const Params& p, const View& workspace, int slot, int step, int count, int column) {
    for (int first = 0; first < count; first += AHEAD) {
      Partial next[AHEAD];
      UNROLL for (int n = 0; n < AHEAD; n++) {
        if (first + n < count) next[n] = load(p, workspace, slot + (first + n) * step, column);
      }
      merge(next);
    }
  }

  DEVICE void finish(const Params& p, const Item& item, int r, int column, View result, View lse, View sinks) const {
    const Row row(p, item, r);
    result.store4(row.in(result, item), column, VALUE_DIM, out * finish_row(p, item, row, state, sinks, lse, column == 0));
  }
};
