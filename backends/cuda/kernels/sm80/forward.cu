// Attention on mma.sync.
//
// A block owns TILE_ROWS rows and streams their keys, last tile first, through a ring of STAGES buffers. Warps divide
// the rows, and for few rows also each tile's keys. Queries stay in shared memory or registers; scores, weights and
// the output stay in registers.
#include "sm80/narrow.cuh"
#include "sm80/softmax.cuh"

using Queries = SharedTile<TILE_ROWS, HEAD_DIM>;
using Keys = SharedTile<KEYS, HEAD_DIM>;
using Values = SharedTile<KEYS, VALUE_DIM>;
using Output = Sums<Values::WIDTH>;

// Few rows: bound by memory and by latency, and no key is read twice.
constexpr bool NARROW = KEY_GROUPS > 1;
constexpr int WARP_KEYS = KEYS / KEY_GROUPS, STAGE_BYTES = Keys::BYTES + Values::BYTES;
constexpr bool HOLDS_QUERIES = BLOCKS * (Values::WIDTH / 2 + WARP_KEYS / 2 + Queries::WIDTH / 4) + 44 <= REGISTERS;

// Copies tiles of keys and values. Keys outside the item's range repeat its nearest one, and are masked.
struct Stream {
  const View &k, &v;
  const char *k_rows, *v_rows;
  const int* pages;
  Interval keys;
  int page[Keys::TURNS];

  DEVICE u32 key(int tile, int turn) const { return clamp(tile * KEYS + Keys::copied_row(turn), keys.begin, keys.end - 1); }

  // Page numbers are read a tile ahead of their use.
  DEVICE void look_up(int tile) {
    UNROLL for (int turn = 0; PAGE_SIZE && turn < Keys::TURNS; turn++) page[turn] = pages[key(tile, turn) / max(PAGE_SIZE, 1)];
  }

  // The schedule may have noted the first tile's, which can then be read at the same time as the item.
  static constexpr bool EARLY = FUSED && PAGE_SIZE && PAGE_SIZE % 16 == 0 && KEYS <= 128;
  DEVICE void look_up_early(const int* noted) {
    UNROLL for (int turn = 0; EARLY && turn < Keys::TURNS; turn++) page[turn] = __ldcg(noted + min(Keys::copied_row(turn), KEYS - 1) / 16);
  }

  DEVICE void fetch(int tile, u32 stage) {
    UNROLL for (int turn = 0; turn < Keys::TURNS; turn++) {
      const u64 row = PAGE_SIZE ? key(tile, turn) % max(PAGE_SIZE, 1) : key(tile, turn), at = PAGE_SIZE ? u32(page[turn]) : 0;
      Keys{stage}.fetch<NARROW>(turn, k_rows + at * u32(k.batch_stride) + row * k.token_stride);
      Values{stage + Keys::BYTES}.fetch<NARROW>(turn, v_rows + at * u32(v.batch_stride) + row * v.token_stride);
    }
  }
};

// One warp's rows against the keys of an item.
struct Warp {
  const Params& p;
  const Item& item;
  const View& slopes;
  int first_row;
  Interval keys;
  OwnRows<Queries, HOLDS_QUERIES> queries;
  Softmax softmax;
  Output out;

  DEVICE Row row(int r) const { return Row(p, item, first_row + Output::row(r)); }

  DEVICE Sums<WARP_KEYS> score(Keys tile, int first_key) {
    Sums<WARP_KEYS> scores = queries.times_transposed<WARP_KEYS>(tile);
    UNROLL for (int r = 0; SCALED_EARLY && r < LANE_ROWS; r++) {
      const float slope = ALIBI ? *slopes.row<float>(item.sequence, 0, row(r).head) : 0.f;
      const int distance = item.position + row(r).step - first_key;
      UNROLL for (int n = 0; n < scores.PER_ROW; n++) {
        scores(r, n) = with_alibi(capped(p, scores(r, n)), slope, distance - scores.column(n));
      }
    }
    return scores;
  }

  DEVICE void mask(Sums<WARP_KEYS>& scores, int first_key) const {
    UNROLL for (int r = 0; r < LANE_ROWS; r++) {
      const int position = item.position + row(r).step;
      const Interval own = seen(p, keys, position, position);
      const u32 visible = scores.columns_in(own.begin - first_key, own.end - first_key);
      UNROLL for (int n = 0; n < scores.PER_ROW; n++) {
        if (!(visible >> n & 1)) scores(r, n) = -INFINITE;
      }
    }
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

  DEVICE void attend(Keys k, Values v, int first_key, bool unmasked) {
    Factors<WARP_KEYS> weights;
    bool weighed = !NARROW && softmax.steady && unmasked;
    if (weighed) {
      Sums<WARP_KEYS> scores = score(k, first_key);
      weighed = softmax.try_weigh(scores, [&] { round(weights, scores, first_key); });
    }
    if (!weighed) {
      Sums<WARP_KEYS> scores = score(k, first_key);
      if (!unmasked) mask(scores, first_key);
      softmax.weigh(p, scores, out);
      round(weights, scores, first_key);
    }
    add_product(out, weights, v);
  }

  DEVICE bool overflowed() {
    float probe[LANE_ROWS] = {};
    out.each([&](float o, int r, int) { probe[r] = fmaf(o, 0.f, probe[r]); });
    UNROLL for (int r = 1; r < LANE_ROWS; r++) probe[0] += probe[r];
    return probe[0] != 0.f;
  }
};

KERNEL(THREADS, RESIDENT)
run(const __grid_constant__ Params p, const View q, const __grid_constant__ View k, const __grid_constant__ View v,
    const View out, const View lse, const __grid_constant__ View slopes, const View sinks, const View workspace) {
  extern __shared__ __align__(128) float memory[];
  Stream stream = {k, v};
  const Item item = load_item(p, workspace, blockIdx.x, [&] {
    await_stream();
    stream.look_up_early(workspace.part<int>(p.first_pages_at) + blockIdx.x / p.heads * 8);
  });
  if (item.rows == 0) return;

  // The shuffle tells the compiler that a warp's lanes agree.
  const int index = __shfl_sync(WHOLE_WARP, threadIdx.x / 32, 0);
  const int first_row = index % ROW_GROUPS * GROUP_ROWS, key_group = index / ROW_GROUPS;
  const Queries queries = {shared_address(memory)};
  const u32 ring = queries.start + Queries::BYTES;
  const Interval keys = {item.key_begin, item.key_end};
  Warp warp = {p, item, slopes, first_row, keys, {queries.from(first_row)}, Softmax(p, LIFT)};

  if (!keys.empty()) {
    const int batch = PAGE_SIZE ? 0 : item.key_batch, first_tile = keys.begin / KEYS;
    stream.k_rows = Keys::own_part(k.row(batch, item.key_origin, item.head));
    stream.v_rows = Values::own_part(v.row(batch, item.key_origin, item.head));
    stream.pages = workspace.part<int>(p.pages_at) + i64(item.sequence) * p.table_width;
    stream.keys = keys;
    const int first = item.position + Row(p, item, first_row).step;
    const int last = item.position + Row(p, item, first_row + GROUP_ROWS - 1).step;
    const Interval by_any = first_row < item.rows ? seen(p, keys, first, last) : Interval{};
    const Interval by_all = seen(p, keys, last, first);
    auto fetch_queries = [&] {
      UNROLL for (int turn = 0; turn < Queries::TURNS; turn++) {
        queries.fetch(turn, Queries::own_part(Row(p, item, Queries::copied_row(turn)).in(q, item)));
      }
    };
    if (!Stream::EARLY) stream.look_up((keys.end - 1) / KEYS);
    // A narrow tile asks for its keys first, since they come from furthest away.
    if (!NARROW) fetch_queries();

    while (true) {
      int tile = (keys.end - 1) / KEYS, stage = 0;
      auto prefetch = [&](int ahead, auto also) {
        if (tile - ahead >= first_tile) {
          stream.fetch(tile - ahead, ring + (stage + ahead) % STAGES * STAGE_BYTES);
          stream.look_up(tile - ahead - 1);
        }
        also();
        commit_copies();
      };
      prefetch(0, [&] { NARROW ? fetch_queries() : void(); });
      UNROLL for (int ahead = 1; ahead < STAGES - 1; ahead++) prefetch(ahead, [] {});
      await_copies<STAGES - 2>();
      __syncthreads();
      warp.queries.hold();
      while (true) {
        prefetch(STAGES - 1, [] {});
        const int first_key = tile * KEYS + key_group * WARP_KEYS;
        if (by_any.meets(first_key, WARP_KEYS)) {
          const u32 at = ring + stage * STAGE_BYTES + key_group * WARP_KEYS * 128;
          warp.attend({at}, {at + Keys::BYTES}, first_key, by_all.covers(first_key, WARP_KEYS));
        }
        if (--tile < first_tile) break;
        stage = (stage + 1) % STAGES;
        await_copies<STAGES - 2>();
        __syncthreads();
      }
      if (!__syncthreads_or(BF16 && warp.softmax.lift == LIFT && warp.overflowed())) break;
      warp.softmax = Softmax(p, LOWERED);
      warp.out = {};
      stream.look_up((keys.end - 1) / KEYS);
    }
  }

  State states[LANE_ROWS];
  float factors[LANE_ROWS];
  UNROLL for (int r = 0; r < LANE_ROWS; r++) {
    states[r] = warp.softmax.finish(r, factors[r]);
    if (DROPOUT) factors[r] *= p.dropout_scale;
  }
  if (NARROW) {
    return finish_narrow(p, item, warp.out, states, factors, memory, first_row, key_group, out, lse, sinks, workspace);
  }
  const int rows = item.rows - first_row;
  if (rows <= 0) return;

  const i64 slot = item.slot + item.part * item.slot_step + first_row;
  // The four lanes that share rows finish one each.
  UNROLL for (int first = 0; first < LANE_ROWS; first += 4) {
    const int own = first + lane() % 4;
    const bool writes = own < LANE_ROWS && Output::row(own) < rows;
    State state = states[first];
    UNROLL for (int r = first + 1; r < min(first + 4, LANE_ROWS); r++) {
      state = {r == own ? +states[r].top : +state.top, r == own ? +states[r].sum : +state.sum};
    }
    float share = 1.f;
    if (!(item.flags & MERGED)) share = finish_row(p, item, warp.row(own), state, sinks, lse, writes);
    else if (writes) workspace.part<State>(p.states_at)[slot + Output::row(own)] = state;
    UNROLL for (int r = first; r < min(first + 4, LANE_ROWS); r++) factors[r] *= __shfl_sync(WHOLE_WARP, share, r, 4);
  }
  warp.out.each([&](float& o, int r, int) { o *= factors[r]; });
  if (item.flags & MERGED) {
    float* partials = workspace.part<float>(p.partials_at) + slot * PARTIAL_WIDTH;
    store_floats<PARTIAL_WIDTH, true>(warp.out, rows, [&](int row) { return partials + row * PARTIAL_WIDTH; });
  } else {
    const auto staging = SharedTile<TILE_ROWS, VALUE_DIM>{queries.start}.from(first_row);
    store_rows(warp.out, rows, out.format, staging, [&](int row) { return Row(p, item, first_row + row).in(out, item); });
  }
}
