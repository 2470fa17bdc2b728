// A warpgroup's products with tiles in shared memory, on wgmma. Each warp gets 16 of the 64 rows.
//
// These only start a product. Its registers must be left alone from `begin_products` until `settle`.
#pragma once
#include "ptx/hopper.cuh"
#include "shared/tile.cuh"

// A descriptor has no bits for the block's place in its cluster.
DEVICE u32 described(u32 address) { return (PARTNERED ? address & 0x3ffff : address) / 16; }

// A tile's columns from 16 * j on, as an operand whose sum runs along them.
template <int ROWS, int DIM, int COPIERS>
DEVICE u32 columns_from(SharedTile<ROWS, DIM, COPIERS> tile, int j) {
  return described(tile.start) + (j / 4 * ROWS * 8 + j % 4 * 2);
}

// A tile's rows from 16 * j on, and its panels from `panel` on, as an operand whose sum runs down the rows.
template <int ROWS, int DIM, int COPIERS>
DEVICE u32 rows_from(SharedTile<ROWS, DIM, COPIERS> tile, int j, int panel = 0) {
  return described(tile.start) + (panel * ROWS * 8 + j * 128 + (ROWS * 8 << 16));
}

// Keeps the compiler from moving any use of these across the instructions before and after.
template <int COLUMNS>
DEVICE void settle(Sums<COLUMNS>& sums) {
  sums.each([](float& sum, int, int) { asm volatile("" : "+f"(sum)::"memory"); });
}

template <int COLUMNS>
DEVICE void settle(Factors<COLUMNS>& factors) {
  UNROLL for (int n = 0; n < COLUMNS / 4; n++) asm volatile("" : "+r"(factors.at[n / 4][0][n % 4])::"memory");
}

// Zero, which the assembler does not know.
DEVICE u32 hidden_zero() { return threadIdx.y; }

// Gives these any values, at no cost.
template <int COLUMNS>
DEVICE void forget(Sums<COLUMNS>& sums) {
  sums.each([](float& sum, int, int) { asm volatile("" : "=f"(sum)); });
}

// Sets these to zero here, and not ahead of a branch.
template <int COLUMNS>
DEVICE void clear(Factors<COLUMNS>& factors) {
  UNROLL for (int n = 0; n < COLUMNS / 4; n++) asm volatile("mov.b32 %0, 0;" : "=r"(factors.at[n / 4][0][n % 4]));
}

// Runs the products that `start` starts, and waits for them.
template <class Start, class... Results>
DEVICE void multiply(Start start, Results&... results) {
  begin_products();
  start();
  commit_products();
  await_products<0>();
  (settle(results), ...);
}

// sums = the first 64 rows of `own`, a tile or Factors, times the transpose of `other`.
template <int COLUMNS, class Own, class Other>
DEVICE void multiply_transposed(Sums<COLUMNS>& sums, const Own& own, Other other) {
  auto left = [&](int j) -> decltype(auto) {
    if constexpr (sizeof(Own) == sizeof(u32)) return columns_from(own, j);
    else return (own.at[j][0]);
  };
  wgmma<false, false>(sums.at[0], left(0), columns_from(other, 0));
  UNROLL for (int j = 1; j < Other::WIDTH / 16; j++) wgmma_add<false, false>(sums.at[0], left(j), columns_from(other, j));
}

// sums += factors times a tile. One instruction cannot have more registers than a thread has at launch, so in a block
// of four warpgroups wide sums take two.
template <int ROWS, class Tile>
DEVICE void add_product(Sums<Tile::WIDTH>& sums, const Factors<ROWS>& factors, Tile tile) {
  constexpr int LEFT = Tile::WIDTH / 2 + 32 <= REGISTERS ? Tile::WIDTH : Tile::PANELS / 2 * 64, RIGHT = Tile::WIDTH - LEFT;
  UNROLL for (int j = 0; j < ROWS / 16; j++) {
    wgmma_add<false, true>(reinterpret_cast<float(&)[LEFT / 8][4]>(sums.at[0][0]), factors.at[j][0], rows_from(tile, j));
    if constexpr (RIGHT > 0) {
      auto& right = reinterpret_cast<float(&)[RIGHT / 8][4]>(sums.at[0][LEFT / 8]);
      wgmma_add<false, true>(right, factors.at[j][0], rows_from(tile, j, LEFT / 64));
    }
  }
}
