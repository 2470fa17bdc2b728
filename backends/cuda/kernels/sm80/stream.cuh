// What the forward kernels share: streaming keys through shared memory, and a warp's scores against them.
#pragma once
#include "shared/warp.cuh"
#include "sm80/product.cuh"

constexpr int WARP_KEYS = WIDE ? KEYS : KEYS / KEY_GROUPS, KEY_COPIERS = WIDE ? THREADS : 32 * ROW_GROUPS;

using Queries = SharedTile<TILE_ROWS, HEAD_DIM>;
// Warps that take the same keys copy them together.
using Keys = SharedTile<WARP_KEYS, HEAD_DIM, KEY_COPIERS, QUANTISED>;
using Values = SharedTile<WARP_KEYS, VALUE_DIM, KEY_COPIERS, QUANTISED>;

// Latent values are the first panels of their keys.
constexpr int VALUES_START = LATENT ? 0 : Keys::BYTES, STAGE_BYTES = Keys::BYTES + (LATENT ? 0 : Values::BYTES);
constexpr bool HOLDS_QUERIES = BLOCKS * (Values::WIDTH / 2 + WARP_KEYS / 2 + Queries::WIDTH / 4) + 44 <= REGISTERS;
using OwnQueries = OwnRows<Queries, HOLDS_QUERIES>;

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
  Tiles tiles;

  // The pages of this thread's rows, which are read a while ahead of their use.
  struct Pages {
    u32 at[Keys::TURNS] = {};
  };

  DEVICE Stream(const Params& p, const Item& item, const View& k, const View& v, const View& workspace)
      : k(k), v(v), keys{item.key_begin, item.key_end}, tiles(p, workspace, item) {
    const int batch = PAGE_SIZE ? 0 : item.key_batch;
    k_rows = Keys::own_part(k.row(batch, item.key_origin, item.head));
    v_rows = Values::own_part(v.row(batch, item.key_origin, item.head));
    pages = workspace.part<int>(p.pages_at) + i64(item.sequence) * p.table_width;
  }

  DEVICE u32 key(int first, int turn) const { return clamp(first + Keys::copied_row(turn), keys.begin, keys.end - 1); }

  DEVICE Pages look_up(int first) const {
    Pages found;
    UNROLL for (int turn = 0; PAGE_SIZE && turn < Keys::TURNS; turn++) {
      // An aligned run whose length divides a page's lies in one page.
      constexpr int RUN = PAGE_SIZE % WARP_KEYS == 0 ? WARP_KEYS : PAGE_SIZE % 16 == 0 ? 16 : 1;
      const bool same = turn * (KEY_COPIERS / 8) % RUN >= KEY_COPIERS / 8;
      found.at[turn] = same ? found.at[turn - 1] : pages[key(first, turn) / max(PAGE_SIZE, 1)];
    }
    return found;
  }

  template <class Tile>
  DEVICE void fetch(Tile tile, const View& tensor, const char* rows, int first, const Pages& found) const {
    UNROLL for (int turn = 0; turn < Keys::TURNS; turn++) {
      const u64 page = found.at[turn], row = PAGE_SIZE ? key(first, turn) % max(PAGE_SIZE, 1) : key(first, turn);
      // With so few rows, no key is read twice.
      constexpr bool ONCE = KEY_GROUPS > 1 && ROW_GROUPS == 1;
      tile.template fetch<ONCE>(turn, rows + page * u32(tensor.batch_stride) + row * tensor.token_stride);
    }
  }

  DEVICE void fetch_keys(u32 stage, int first, const Pages& found) const { fetch(Keys{stage}, k, k_rows, first, found); }
  DEVICE void fetch_values(u32 stage, int first, const Pages& found) const {
    if (!LATENT) fetch(Values{stage + VALUES_START}, v, v_rows, first, found);
  }

  // For a block whose warps all take the same keys: calls `work` on each tile, last first, with the stage of the ring that
  // holds it. `started` is called once the first tile, and any copies before it, have arrived.
  template <class Started, class Work>
  DEVICE void each_tile(u32 ring, Started started, Work work) const {
    int first_key = (keys.end - 1) / KEYS * KEYS, stage = 0;
    Pages pages = look_up(first_key);
    auto prefetch = [&](int ahead) {
      const int first = tiles.back(first_key, ahead);
      if (first + KEYS > keys.begin) {
        fetch_keys(ring + (stage + ahead) % STAGES * STAGE_BYTES, first, pages);
        fetch_values(ring + (stage + ahead) % STAGES * STAGE_BYTES, first, pages);
        pages = look_up(tiles.back(first));
      }
      commit_copies();
    };
    UNROLL for (int ahead = 0; ahead < STAGES - 1; ahead++) prefetch(ahead);
    await_copies<STAGES - 2>();
    __syncthreads();
    started();
    while (true) {
      prefetch(STAGES - 1);
      work(ring + stage * STAGE_BYTES, first_key);
      if (first_key <= keys.begin) break;
      first_key = tiles.back(first_key), stage = (stage + 1) % STAGES;
      await_copies<STAGES - 2>();
      __syncthreads();
    }
  }

  // Whether no key of a run is hidden from rows that by position all see `by_all`.
  DEVICE bool unmasked(Interval by_all, int first_key) const {
    return by_all.covers(first_key, WARP_KEYS) && tiles.show_all(first_key, WARP_KEYS);
  }
};

DEVICE Sums<WARP_KEYS> score(const Warp& warp, OwnQueries& queries, u32 stage, int first_key) {
  Sums<WARP_KEYS> scores = queries.times_transposed<WARP_KEYS>(Keys{stage});
  warp.score(scores, first_key);
  return scores;
}
