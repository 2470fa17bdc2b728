// One warp's rows in a forward kernel: from products to weights, and from sums to results.
#pragma once
#include "shared/softmax.cuh"

// In `wide.cu`, the warps that share some rows divide their columns.
using Output = Sums<ceil_div(VALUE_DIM, WIDE ? 16 * KEY_GROUPS : 16) * 16>;

struct Warp {
  const Params& p;
  const Item* item;
  Terms terms;
  int first_row;
  Softmax softmax;
  Output out;

  DEVICE Row row(int r) const { return Row(p, *item, first_row + Output::row(r)); }

  DEVICE Interval seen_between(int first, int last) const {
    return seen_by_rows(p, *item, first_row + first, first_row + last);
  }

  // Turns products into scores, unless a scale is all that they need.
  template <int N>
  DEVICE void score_without_bias(Sums<N>& scores, int first_key) const {
    const float key_scale = scale_of(terms.k_scale, *item);
    UNROLL for (int r = 0; SCALED_EARLY && r < LANE_ROWS; r++) {
      const float slope = ALIBI ? *terms.slopes.row<float>(item->sequence, 0, row(r).head) : 0.f;
      const int distance = item->position + row(r).step - first_key;
      UNROLL for (int n = 0; n < scores.PER_ROW; n++) {
        const float product = QUANTISED ? scores(r, n) * key_scale : scores(r, n);
        scores(r, n) = with_alibi(capped(p, product), slope, distance - scores.column(n));
      }
    }
  }

  // The same with the bias straight from global memory.
  template <int N>
  DEVICE void score(Sums<N>& scores, int first_key) const {
    score_without_bias(scores, first_key);
    const int own_key = first_key + scores.column(0), left = item->key_end - own_key;
    auto add = [&](Format format) {
      const View typed = {nullptr, 0, 0, 0, format};
      scores.each([&](float& s, int r, int n) {
        const char* own = row(r).in_scores(terms.bias, *item) + own_key * (format == AS_F32 ? 4 : 2);
        const int e = n / 2 * 8 + n % 2;
        s = with_bias(s, e < left ? typed.load(own, e) : 0.f, format);
      });
    };
    if constexpr (BIASED) terms.bias.format == AS_F32 ? add(AS_F32) : add(BF16 ? AS_BF16 : AS_F16);
  }

  template <int N>
  DEVICE void drop(Sums<N>& scores, int first_key) const {
    UNROLL for (int r = 0; DROPOUT && r < LANE_ROWS; r++) {
      const u32 query = query_hash(p, item->sequence, row(r).head, item->index + row(r).step);
      UNROLL for (int n = 0; n < scores.PER_ROW; n++) {
        if (dropped(p, query, key_hash(p, first_key + scores.column(n)))) scores(r, n) = 0.f;
      }
    }
  }

  template <int N>
  DEVICE void round(Factors<N>& weights, Sums<N>& scores, int first_key) const {
    drop(scores, first_key);
    weights.round(scores);
  }

  // The softmax's step that takes no maximum, for a steady warp.
  template <int N>
  DEVICE bool try_weigh(Factors<N>& weights, Sums<N> scores, int first_key) {
    return softmax.try_weigh(scores, [&] { round(weights, scores, first_key); });
  }

  template <int N>
  DEVICE void mask(Sums<N>& scores, int first_key) const {
    UNROLL for (int r = 0; r < LANE_ROWS; r++) {
      const Interval own = seen_between(Output::row(r), Output::row(r));
      scores.each_outside(own.begin - first_key, own.end - first_key, [&](int n) { scores(r, n) = -INFINITE; });
      if (!PATTERNED) continue;
      const MaskRow bits(p, terms.workspace, item->sequence, row(r).head, item->index + row(r).step);
      UNROLL for (int run = 0; run < N / 16; run++) {
        const u32 shown = bits.from(first_key + 16 * run - (TREE_MASK ? item->position - item->index : 0)) >> scores.column(0);
        UNROLL for (int n = 0; n < 4; n++) {
          if (!(shown >> (n / 2 * 8 + n % 2) & 1)) scores(r, 4 * run + n) = -INFINITE;
        }
      }
    }
  }

  // The step that takes one.
  template <int N>
  DEVICE void weigh(Factors<N>& weights, Sums<N> scores, int first_key, bool unmasked) {
    if (!unmasked) mask(scores, first_key);
    softmax.raise(p, scores, out, false);
    softmax.weigh(scores);
    round(weights, scores, first_key);
  }

  // Whether this lane's sums have overflowed under good weights, so that it is worth starting over at LOWERED.
  DEVICE bool overflowed() {
    float probe[LANE_ROWS] = {};
    bool any = false;
    out.each([&](float o, int r, int) { probe[r] = fmaf(o, 0.f, probe[r]); });
    UNROLL for (int r = 0; r < LANE_ROWS; r++) any |= probe[r] != 0.f && softmax.sum[r] >= 0.f;
    return BF16 && softmax.lift == LIFT && any;
  }

  DEVICE void restart(float lift) { softmax = Softmax(p, lift), out = {}; }

  // A row's state, and what turns its sums into its output.
  DEVICE State finish(int r, float& factor) const {
    const State state = softmax.finish(r, factor);
    if (DROPOUT) factor *= p.dropout_scale;
    if (QUANTISED) factor *= scale_of(LATENT ? terms.k_scale : terms.v_scale, *item);
    return state;
  }

  // Writes the results, with a partner's share if there is one, or the partial ones.
  // The warp's own rows of the tile at `staging` are overwritten.
  DEVICE void write(const View& result, const View& lse, const View& sinks, const View& workspace, u32 staging) {
    const int rows = item->rows - first_row;
    if (rows <= 0) return;
    const bool partial = item->flags & MERGED;
    State states[LANE_ROWS];
    float factors[LANE_ROWS];
    UNROLL for (int r = 0; r < LANE_ROWS; r++) states[r] = finish(r, factors[r]);

    const i64 slot = item->slot + item->part * item->slot_step + first_row;
    const bool helped = PARTNERED && item->flags & HELPED;
    float theirs[LANE_ROWS] = {};
    UNROLL for (int r = 0; helped && r < LANE_ROWS; r++) {
      const State* stored = workspace.part<State>(p.states_at) + slot + min(Output::row(r), rows - 1);
      const float2 other = __ldcg(reinterpret_cast<const float2*>(stored));
      const float2 shares = states[r].merge({other.x, other.y});
      factors[r] *= shares.x, theirs[r] = shares.y;
    }
    // The four lanes that share rows finish one each.
    UNROLL for (int first = 0; first < LANE_ROWS; first += 4) {
      const int own = first + lane() % 4;
      const bool writes = own < LANE_ROWS && Output::row(own) < rows;
      State state = states[first];
      UNROLL for (int r = first + 1; r < min(first + 4, LANE_ROWS); r++) {
        state = {r == own ? +states[r].top : +state.top, r == own ? +states[r].sum : +state.sum};
      }
      float share = 1.f;
      if (!partial) share = finish_row(p, *item, row(own), state, sinks, lse, writes);
      else if (writes) workspace.part<State>(p.states_at)[slot + Output::row(own)] = state;
      UNROLL for (int r = first; r < min(first + 4, LANE_ROWS); r++) {
        const float its = __shfl_sync(WHOLE_WARP, share, r, 4);
        factors[r] *= its, theirs[r] *= its;
      }
    }
    out.each([&](float& o, int r, int) { o *= factors[r]; });
    float* partials = workspace.part<float>(p.partials_at) + slot * PARTIAL_WIDTH;
    UNROLL for (int n = 0; helped && n < PARTIAL_WIDTH / 4; n += 2) {
      UNROLL for (int r = 0; r < LANE_ROWS; r++) {
        const float* stored = partials + min(Output::row(r), rows - 1) * PARTIAL_WIDTH + Output::column(n);
        const float2 other = __ldcg(reinterpret_cast<const float2*>(stored));
        out(r, n) += other.x * theirs[r], out(r, n + 1) += other.y * theirs[r];
      }
    }
    if (partial) {
      store_floats<PARTIAL_WIDTH, true>(out, rows, [&](int row) { return partials + row * PARTIAL_WIDTH; });
    } else {
      store_rows(out, rows, result.format, SharedTile<TILE_ROWS, VALUE_DIM>{staging}.from(first_row),
                 [&](int row) { return Row(p, *item, first_row + row).in(result, *item); });
    }
  }
};
