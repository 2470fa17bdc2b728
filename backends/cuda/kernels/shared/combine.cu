// Merges two (out, lse) states that the caller holds.
#include "shared/rows.cuh"
#include "shared/state.cuh"

KERNEL(HELPER_THREADS)
run(const Params p, const View out_a, const View lse_a, const View out_b, const View lse_b, const View out,
    const View lse) {
  await_stream();
  const Quad quad(p);
  if (!quad.live) return;
  State state = State::of_logit(*quad.in<float>(lse_a));
  const float2 shares = state.merge(State::of_logit(*quad.in<float>(lse_b)));
  // A state that saw no key may hold anything.
  auto part = [&](const View& from, float share) {
    return share == 0.f ? float4{} : from.load4(quad.in(from), quad.column, VALUE_DIM) * share;
  };
  out.store4(quad.in(out), quad.column, VALUE_DIM, part(out_a, shares.x) + part(out_b, shares.y));
  if (lse && quad.column == 0) *quad.in<float>(lse) = state.lse();
}
