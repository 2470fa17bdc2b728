// A warp's rows of the bias, which it copies to a buffer of its own in shared memory a step before it needs them.
#pragma once
#include "shared/warp.cuh"

struct BiasBuffer {
  using Tile = SharedTile<GROUP_ROWS, KEYS, 32>;
  Tile tile;
  // The first key of the tile that is on its way.
  int coming = -1;

  // Only whole tiles of aligned 16-bit rows can be copied.
  DEVICE static bool takes(const View& bias, const Item& item, int first_key) {
    const bool aligned = (u64(bias.data) | bias.batch_stride | bias.head_stride | bias.token_stride) % 16 == 0;
    return aligned && bias.format != AS_F32 && first_key >= 0 && first_key + KEYS <= item.key_end;
  }

  DEVICE void fetch(const Warp& warp, const Item& item, int first_key) {
    coming = -1;
    const bool wanted = warp.first_row < item.rows && first_key + KEYS > item.key_begin;
    if (!BIASED || !wanted || !takes(warp.terms.bias, item, first_key)) return;
    await_copies<0>();
    __syncwarp();
    UNROLL for (int turn = 0; turn < Tile::TURNS; turn++) {
      const Row row(warp.p, item, warp.first_row + Tile::copied_row(turn));
      tile.fetch(turn, Tile::own_part(row.in_scores(warp.terms.bias, item) + 2 * first_key));
    }
    commit_copies();
    coming = first_key;
  }

  // `Warp::score`, after which the tile at `next_key` is fetched.
  DEVICE void score(const Warp& warp, Sums<KEYS>& scores, int first_key, int next_key) {
    if (BIASED && coming == first_key) {
      warp.score_without_bias(scores, first_key);
      await_copies<0>();
      __syncwarp();
      UNROLL for (int j = 0; j < KEYS / 16; j++) {
        Factors<16> bias;
        load_matrices(bias.at[0][0], tile.block<false>(0, j));
        UNROLL for (int n = 0; n < 4 * LANE_ROWS; n++) {
          float& score = scores(n / 4, 4 * j + n % 4);
          score = with_bias(score, bias.element(n / 4, n % 4), BF16 ? AS_BF16 : AS_F16);
        }
      }
    } else {
      warp.score(scores, first_key);
    }
    fetch(warp, *warp.item, next_key);
  }
};
