// What the two forward kernels share: streaming keys, and one warp's arithmetic on them.
#pragma once
#include "sm80/softmax.cuh"

constexpr int WARP_KEYS = KEYS / KEY_GROUPS;

using Queries = SharedTile<TILE_ROWS, HEAD_DIM>;
// Warps that take the same keys copy them together.
using Keys = SharedTile<WARP_KEYS, HEAD_DIM, 32 * ROW_GROUPS>;
using Values = SharedTile<WARP_KEYS, VALUE_DIM, 32 * ROW_GROUPS>;
using Output = Sums<Values::WIDTH>;

constexpr int STAGE_BYTES = Keys::BYTES + Values::BYTES;
constexpr bool HOLDS_QUERIES = BLOCKS * (Values::WIDTH / 2 + WARP_KEYS / 2 + Queries::WIDTH / 4) + 44 <= REGISTERS;

DEVICE void fetch_queries(const Params& p, const Item& item, const View& q, Queries tile) {
  UNROLL for (int turn = 0; turn < Queries::TURNS; turn++) {
    tile.fetch(turn, Queries::own_part(Row(p, item, Queries::copied_row(turn)).in(q, item)));
  }
}

// Copies runs of keys and values. Keys outside the item's range repeat its nearest one, and are masked.
struct Stream {
  const View &k, &v;
  const char *k_rows, *v_rows;
  const int* pages;
  Interval keys;

  // The pages of this thread's rows, which are read a while ahead of their use.
  struct Pages {
    u32 at[Keys::TURNS] = {};
  };

  DEVICE Stream(const Params& p, const Item& item, const View& k, const View& v, const View& workspace)
      : k(k), v(v), keys{item.key_begin, item.key_end} {
    const int batch = PAGE_SIZE ? 0 : item.key_batch;
    k_rows = Keys::own_part(k.row(batch, item.key_origin, item.head));
    v_rows = Values::own_part(v.row(batch, item.key_origin, item.head));
    pages = workspace.part<int>(p.pages_at) + i64(item.sequence) * p.table_width;
  }

  DEVICE u32 key(int first, int turn) const { return clamp(first + Keys::copied_row(turn), keys.begin, keys.end - 1); }

  DEVICE Pages look_up(int first) const {
    Pages found;
    UNROLL for (int turn = 0; PAGE_SIZE && turn < Keys::TURNS; turn++) {
      // All of a short run lies in one page.
      const bool same = turn && PAGE_SIZE % WARP_KEYS == 0;
      found.at[turn] = same ? found.at[0] : pages[key(first, turn) / max(PAGE_SIZE, 1)];
    }
    return found;
  }

  template <class Tile>
  DEVICE void fetch(Tile tile, const View& tensor, const char* rows, int first, const Pages& found) const {
    UNROLL for (int turn = 0; turn < Keys::TURNS; turn++) {
      const u64 page = found.at[turn], row = PAGE_SIZE ? key(first, turn) % max(PAGE_SIZE, 1) : key(first, turn);
      // Where warps share no keys, no key is read twice.
      tile.template fetch<(KEY_GROUPS > 1)>(turn, rows + page * u32(tensor.batch_stride) + row * tensor.token_stride);
    }
  }

  DEVICE void fetch_keys(u32 stage, int first, const Pages& found) const { fetch(Keys{stage}, k, k_rows, first, found); }
  DEVICE void fetch_values(u32 stage, int first, const Pages& found) const {
    fetch(Values{stage + Keys::BYTES}, v, v_rows, first, found);
  }
};

// One warp's rows against the keys of an item.
struct Warp {
  const Params& p;
  const Item& item;
  const View& slopes;
  int first_row;
  OwnRows<Queries, HOLDS_QUERIES> queries;
  Softmax softmax;
  Output out;

  DEVICE Row row(int r) const { return Row(p, item, first_row + Output::row(r)); }

  // The keys that some position from that of row `first` to that of row `last` sees.
  DEVICE Interval seen_between(int first, int last) const {
    const Row from(p, item, first_row + first), to(p, item, first_row + last);
    return seen(p, {item.key_begin, item.key_end}, item.position + from.step, item.position + to.step);
  }

  DEVICE Sums<WARP_KEYS> score(u32 stage, int first_key) {
    Sums<WARP_KEYS> scores = queries.times_transposed<WARP_KEYS>(Keys{stage});
    UNROLL for (int r = 0; SCALED_EARLY && r < LANE_ROWS; r++) {
      const float slope = ALIBI ? *slopes.row<float>(item.sequence, 0, row(r).head) : 0.f;
      const int distance = item.position + row(r).step - first_key;
      UNROLL for (int n = 0; n < scores.PER_ROW; n++) {
        scores(r, n) = with_alibi(capped(p, scores(r, n)), slope, distance - scores.column(n));
      }
    }
    return scores;
  }

  DEVICE void round(Factors<WARP_KEYS>& weights, Sums<WARP_KEYS>& scores, int first_key) const {
    UNROLL for (int r = 0; DROPOUT && r < LANE_ROWS; r++) {
      const u32 query = query_hash(p, item.sequence, row(r).head, item.index + row(r).step);
      UNROLL for (int n = 0; n < scores.PER_ROW; n++) {
        if (dropped(p, query, key_hash(p, first_key + scores.column(n)))) scores(r, n) = 0.f;
      }
    }
    weights.round(scores);
  }

  // The softmax's step that takes a maximum.
  DEVICE void weigh(Factors<WARP_KEYS>& weights, Sums<WARP_KEYS> scores, int first_key, bool unmasked) {
    UNROLL for (int r = 0; !unmasked && r < LANE_ROWS; r++) {
      const Interval own = seen_between(Output::row(r), Output::row(r));
      const u32 visible = scores.columns_in(own.begin - first_key, own.end - first_key);
      UNROLL for (int n = 0; n < scores.PER_ROW; n++) {
        if (!(visible >> n & 1)) scores(r, n) = -INFINITE;
      }
    }
    softmax.weigh(p, scores, out);
    round(weights, scores, first_key);
  }

  // Whether this lane's sums have overflowed, so that it is worth starting over with `lower`.
  DEVICE bool overflowed() {
    float probe[LANE_ROWS] = {};
    out.each([&](float o, int r, int) { probe[r] = fmaf(o, 0.f, probe[r]); });
    UNROLL for (int r = 1; r < LANE_ROWS; r++) probe[0] += probe[r];
    return BF16 && softmax.lift == LIFT && probe[0] != 0.f;
  }

  DEVICE void lower() { softmax = Softmax(p, LOWERED), out = {}; }

  // A row's state, and what turns its sums into its output.
  DEVICE State finish(int r, float& factor) const {
    const State state = softmax.finish(r, factor);
    if (DROPOUT) factor *= p.dropout_scale;
    return state;
  }
};
