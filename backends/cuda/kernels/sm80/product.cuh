// A warp's two products with tiles in shared memory, on mma.sync.
#pragma once
#include "shared/quantised.cuh"
#include "shared/tile.cuh"

// The 16x16 block (i, j) of a tile as the right side of two products, whose sums run along its rows or DOWN its columns.
//
// Bytes are loaded in pairs and widened to the even ones and the odd ones, so their columns come in another order.
// `OwnRows::read` gives the queries' columns that order, and `order_columns` puts the output's back.
template <bool DOWN, int ROWS, int DIM, int COPIERS, bool NARROW>
DEVICE void load_right(u32 (&b)[4], SharedTile<ROWS, DIM, COPIERS, NARROW> tile, int i, int j) {
  if (!NARROW) {
    const u32 row = tile.template block<!DOWN>(i, j);
    return DOWN ? load_matrices_transposed(b, row) : load_matrices(b, row);
  }
  u32 words[2];
  const u32 row = tile.chunk(lane() % 16, j) + i * 16 * 128;
  DOWN ? load_two_matrices_transposed(words, row) : load_two_matrices(words, row);
  UNROLL for (int n = 0; n < 4; n++) b[n] = widen_bytes(words[DOWN ? n % 2 : n / 2], DOWN ? n / 2 : n % 2);
}

// Adds `a` times that block to the n-th 16 columns of `sums`.
template <bool DOWN, int COLUMNS, class Tile>
DEVICE void add_block(Sums<COLUMNS>& sums, int n, const u32 (&a)[BLOCKS][4], Tile tile, int i, int j) {
  u32 b[4];
  load_right<DOWN>(b, tile, i, j);
  UNROLL for (int m = 0; m < BLOCKS; m++) mma(sums.at[m][2 * n], a[m], b[0], b[1]), mma(sums.at[m][2 * n + 1], a[m], b[2], b[3]);
}

// Of every 16 columns a lane has summed four neighbours, and it ends up with the two pairs that Sums gives it.
template <int COLUMNS>
DEVICE void order_columns(Sums<COLUMNS>& sums) {
  UNROLL for (int r = 0; QUANTISED && r < LANE_ROWS; r++) {
    UNROLL for (int first = 0; first < sums.PER_ROW; first += 4) {
      float ordered[4];
      UNROLL for (int n = 0; n < 4; n++) {
        const int holder = n / 2 * 2 + lane() % 4 / 2;
        auto theirs = [&](int e) { return __shfl_sync(WHOLE_WARP, sums(r, first + n % 2 * 2 + e), holder, 4); };
        const float low = theirs(0), high = theirs(1);
        ordered[n] = lane() % 2 ? high : low;
      }
      UNROLL for (int n = 0; n < 4; n++) sums(r, first + n) = ordered[n];
    }
  }
}

// A warp's own rows of a tile, as the left side of products. They stay in registers if HELD.
template <class Tile, bool HELD>
struct OwnRows {
  Tile tile;
  Factors<HELD ? Tile::WIDTH : 16> held;

  DEVICE void read(u32 (&a)[BLOCKS][4], int j) const {
    UNROLL for (int i = 0; !QUANTISED && i < BLOCKS; i++) load_matrices(a[i], tile.template block<false>(i, j));
    UNROLL for (int r = 0; QUANTISED && r < 2 * BLOCKS; r++) {
      const float2 four = load_shared_pair(tile.chunk(Sums<16>::row(r % LANE_ROWS), 2 * j + lane() % 4 / 2) + lane() % 2 * 8);
      const u32 low = __float_as_uint(four.x), high = __float_as_uint(four.y);
      a[r / 2][r % 2] = permute_bytes(low, high, 0x5410), a[r / 2][r % 2 + 2] = permute_bytes(low, high, 0x7632);
    }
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
        UNROLL for (int n = first; n < first + SWEEP / 16; n++) add_block<false>(sums, n, a, other, n, j);
      }
    }
    return sums;
  }
};

// sums += factors times a tile's first ROWS rows.
template <int ROWS, class Tile>
DEVICE void add_product(Sums<Tile::WIDTH>& sums, const Factors<ROWS>& factors, Tile tile) {
  UNROLL for (int j = 0; j < ROWS / 16; j++) {
    UNROLL for (int n = 0; n < Tile::WIDTH / 16; n++) add_block<true>(sums, n, factors.at[j], tile, j, n);
  }
}
