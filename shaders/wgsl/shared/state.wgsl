// The softmax state of a row, and how two of them merge.

// The denominator is sum * exp(top). Keeping the two apart keeps it exact for huge scores.
struct State {
  top: f32,
  sum: f32,
}

const EMPTY = State(LOWEST, 0.0);
const MINUS_INFINITY = 0xff800000u;

fn state_of_logit(bits: u32) -> State {
  if (bits == MINUS_INFINITY) {
    return EMPTY;
  }
  return State(bitcast<f32>(bits), 1.0);
}

fn log_sum_bits(state: State) -> u32 {
  if (state.sum == 0.0) {
    return MINUS_INFINITY;
  }
  return bitcast<u32>(state.top + log(state.sum));
}

fn reciprocal(sum: f32) -> f32 {
  return select(1.0 / sum, 0.0, sum == 0.0);
}

// Takes in another state, and returns the shares that the two outputs have in the merged one.
fn merge(state: ptr<function, State>, other: State) -> vec2<f32> {
  let tops = vec2((*state).top, other.top);
  let higher = max(tops.x, tops.y);
  let sums = vec2((*state).sum, other.sum) * exp2((tops - higher) * LOG2_E);
  *state = State(higher, sums.x + sums.y);
  return sums * reciprocal(sums.x + sums.y);
}
