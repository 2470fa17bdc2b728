// A thread's share of a row's partial result: merging it, and moving it through the workspace.
#pragma once
#include "shared/state.cuh"

// RUNS runs of four elements, 128 columns apart.
template <int RUNS = 1>
struct Partial {
  State state = State::empty();
  // A weighted mean, so that merging cannot overflow.
  float4 out[RUNS] = {};

  template <class F>
  DEVICE static void each(int column, F f) {
    UNROLL for (int n = 0; n < RUNS; n++) {
      if (n == 0 || 128 * n + 128 <= VALUE_DIM || column + 128 * n < VALUE_DIM) f(n, column + 128 * n);
    }
  }

  DEVICE void store(const Params& p, const View& workspace, i64 slot, int column) const {
    if (column == 0) workspace.part<State>(p.states_at)[slot] = state;
    each(column, [&](int n, int at) { workspace.part<float4>(p.partials_at)[slot * (PARTIAL_WIDTH / 4) + at / 4] = out[n]; });
  }

  template <int N>
  DEVICE void merge(Partial (&others)[N]) {
    float higher = state.top;
    UNROLL for (Partial& other : others) higher = fmaxf(higher, other.state.top);
    const float own = state.sum_under(higher);
    state = {higher, own};
    UNROLL for (Partial& other : others) state.sum += other.state.sum = other.state.sum_under(higher);
    const float inverse = reciprocal_or_zero(state.sum);
    UNROLL for (int n = 0; n < RUNS; n++) {
      out[n] = out[n] * (own * inverse);
      UNROLL for (Partial& other : others) out[n] = out[n] + other.out[n] * (other.state.sum * inverse);
    }
  }

  // Merges `count` stored ones that lie `step` slots apart, AHEAD at a time. They are read from L2, since another block
  // of the same launch may have written them.
  template <int AHEAD>
  DEVICE void take(const Params& p, const View& workspace, u32 slot, u32 step, int count, int column) {
    const char *states = workspace.part<char>(p.states_at), *outs = workspace.part<char>(p.partials_at) + 4 * column;
    for (int first = 0; first < count; first += AHEAD) {
      Partial next[AHEAD];
      UNROLL for (int part = 0; part < AHEAD; part++) {
        const u64 at = slot + min(first + part, count - 1) * step;
        const float2 theirs = __ldcg(reinterpret_cast<const float2*>(states + at * sizeof(State)));
        next[part].state = {theirs.x, first + part < count ? theirs.y : 0.f};
        each(column, [&](int n, int) {
          next[part].out[n] = __ldcg(reinterpret_cast<const float4*>(outs + at * (4 * PARTIAL_WIDTH)) + 32 * n);
        });
      }
      merge(next);
    }
  }

  DEVICE void finish(const Params& p, const Item& item, int r, int column, View result, View lse, View sinks) const {
    const Row row(p, item, r);
    const float share = finish_row(p, item, row, state, sinks, lse, column == 0);
    each(column, [&](int n, int at) { result.store4(row.in(result, item), at, VALUE_DIM, out[n] * share); });
  }
};
