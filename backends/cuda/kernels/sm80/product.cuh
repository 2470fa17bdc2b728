// A warp's two products with tiles in shared memory, on mma.sync.
#pragma once
#include "shared/tile.cuh"

// A warp's own rows of a tile, as the left side of products. They stay in registers if HELD.
template <class Tile, bool HELD>
struct OwnRows {
  Tile tile;
  Factors<HELD ? Tile::WIDTH : 16> held;

  DEVICE void read(u32 (&a)[BLOCKS][4], int j) const {
    UNROLL for (int i = 0; i < BLOCKS; i++) load_matrices(a[i], tile.template block<false>(i, j));
  }

  DEVICE void hold() {
    UNROLL for (int j = 0; HELD && j < Tile::WIDTH / 16; j++) read(held.at[j], j);
  }

  // These rows times the transpose of another tile's first COLUMNS rows, in sweeps of STEP so that the arithmetic on
  // one sweep's results can overlap the next.
  template <int COLUMNS, class Other>
  DEVICE Sums<COLUMNS> times_transposed(Other other) {
    constexpr int SWEEP = STEP < COLUMNS ? STEP : COLUMNS;
    Sums<COLUMNS> sums;
    UNROLL for (int first = 0; first < COLUMNS / 16; first += SWEEP / 16) {
      UNROLL for (int j = 0; j < Tile::WIDTH / 16; j++) {
        auto& a = held.at[HELD ? j : 0];
        if (!HELD) read(a, j);
        UNROLL for (int n = first; n < first + SWEEP / 16; n++) {
          u32 b[4];
          load_matrices(b, other.template block<true>(n, j));
          UNROLL for (int i = 0; i < BLOCKS; i++) {
            mma(sums.at[i][2 * n], a[i], b[0], b[1]);
            mma(sums.at[i][2 * n + 1], a[i], b[2], b[3]);
          }
        }
      }
    }
    return sums;
  }
};

// sums += factors times a tile's first ROWS rows.
template <int ROWS, class Tile>
DEVICE void add_product(Sums<Tile::WIDTH>& sums, const Factors<ROWS>& factors, Tile tile) {
  UNROLL for (int j = 0; j < ROWS / 16; j++) {
    UNROLL for (int n = 0; n < Tile::WIDTH / 16; n++) {
      u32 b[4];
      load_matrices_transposed(b, tile.template block<false>(j, n));
      UNROLL for (int i = 0; i < BLOCKS; i++) {
        mma(sums.at[i][2 * n], factors.at[j][i], b[0], b[1]);
        mma(sums.at[i][2 * n + 1], factors.at[j][i], b[2], b[3]);
      }
    }
  }
}
