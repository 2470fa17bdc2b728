// Tiles of 16-bit rows in shared memory, and a warp's rows in registers. mma.sync and wgmma lay both out alike.
#pragma once
#include "ptx/copy.cuh"
#include "ptx/mma.cuh"
#include "shared/item.cuh"

// The warps that hold rows. In `hopper`, others come after them.
constexpr int WARPS = ROW_GROUPS * KEY_GROUPS;
// A warp's rows come in blocks of 16, of which a lane holds two rows each. With 8 rows, half a block idles.
constexpr int BLOCKS = ceil_div(GROUP_ROWS, 16), LANE_ROWS = GROUP_ROWS / 8;
constexpr int REGISTERS = 65536 / (THREADS * RESIDENT) < 255 ? 65536 / (THREADS * RESIDENT) : 255;

// A warp's f32 accumulators: GROUP_ROWS by COLUMNS.
template <int COLUMNS>
struct Sums {
  static constexpr int PER_ROW = COLUMNS / 4;
  float at[BLOCKS][COLUMNS / 8][4] = {};

  // A lane's element n of its row r, and which row and column of the warp's that is.
  DEVICE float& operator()(int r, int n) { return at[r / 2][n / 2][r % 2 * 2 + n % 2]; }
  DEVICE static int row(int r) { return r * 8 + lane() / 4; }
  DEVICE static int column(int n) { return n / 2 * 8 + n % 2 + lane() % 4 * 2; }

  // Calls f(n) for each of a lane's elements of a row whose column is outside `begin..end`. A word has a bit for each.
  template <class F>
  DEVICE static void each_outside(int begin, int end, F f) {
    UNROLL for (int first = 0; first < PER_ROW; first += 32) {
      auto from = [&](int limit) {
        const u32 x = max(limit - column(first), 0);
        return __funnelshift_lc(0, ~0u, (x + 7) / 8 + (x + 6) / 8);
      };
      const u32 inside = from(begin) & ~from(end);
      UNROLL for (int n = first; n < first + 32; n++) {
        if (n < PER_ROW && !(inside >> (n - first) & 1)) f(n);
      }
    }
  }

  template <class F>
  DEVICE void each(F f) {
    UNROLL for (int n = 0; n < PER_ROW; n++) {
      UNROLL for (int r = 0; r < LANE_ROWS; r++) f((*this)(r, n), r, n);
    }
  }
};

// The left side of a product, in registers.
template <int COLUMNS>
struct Factors {
  u32 at[COLUMNS / 16][BLOCKS][4] = {};

  // The word that holds the element that `round` makes of sums(r, n).
  DEVICE u32& word(int r, int n) { return at[n / 4][r / 2][n / 2 % 2 * 2 + r % 2]; }

  DEVICE void round(Sums<COLUMNS>& sums) {
    UNROLL for (int n = 0; n < sums.PER_ROW; n += 2) {
      UNROLL for (int r = 0; r < LANE_ROWS; r++) word(r, n) = pack(sums(r, n), sums(r, n + 1));
    }
  }

  DEVICE float element(int r, int n) {
    const u32 both = word(r, n);
    return BF16 ? __uint_as_float(n % 2 ? both & 0xffff0000 : both << 16) : widen(both >> n % 2 * 16, false);
  }

  // To and from the first rows of a tile.
  template <class Tile>
  DEVICE void load(Tile tile) {
    UNROLL for (int n = 0; n < COLUMNS / 16 * BLOCKS; n++)
      load_matrices(at[n / BLOCKS][n % BLOCKS], tile.template block<false>(n % BLOCKS, n / BLOCKS));
  }

  template <class Tile>
  DEVICE void store(Tile tile) const {
    UNROLL for (int n = 0; n < COLUMNS / 16 * BLOCKS; n++) {
      const int i = n % BLOCKS, j = n / BLOCKS;
#if __CUDA_ARCH__ >= 900
      store_matrices(tile.template block<false>(i, j), at[j][i]);
#else
      UNROLL for (int m = 0; m < 4; m++)
        store_shared(tile.chunk(16 * i + m % 2 * 8 + lane() / 4, 2 * j + m / 2) + lane() % 4 * 4, at[j][i][m]);
#endif
    }
  }
};

// ROWS rows of DIM elements, in panels of 64 columns. A panel's row is eight chunks of 16 bytes, and chunk c of row r
// lies at c ^ (r % 8), so that neither copies nor matrix loads meet a bank twice. A NARROW tile has 8-bit elements, and
// so panels of 128.
template <int ROWS, int DIM, int COPIERS = THREADS, bool NARROW = false>
struct SharedTile {
  static constexpr int PER_CHUNK = NARROW ? 16 : 8, PER_PANEL = 8 * PER_CHUNK;
  static constexpr int WIDTH = ceil_div(DIM, 16) * 16, PANELS = ceil_div(DIM, PER_PANEL), BYTES = PANELS * ROWS * 128;
  // Eight of the COPIERS threads copy a row, so each thread has a part in this many.
  static constexpr int TURNS = ceil_div(ROWS, COPIERS / 8);
  u32 start;

  DEVICE static int copied_row(int turn) {
    return (COPIERS < THREADS ? threadIdx.x % COPIERS : threadIdx.x) / 8 + turn * (COPIERS / 8);
  }

  DEVICE u32 chunk(u32 row, u32 c) const { return start + c / 8 * (ROWS * 128) + row * 128 + (c ^ row) % 8 * 16; }

  // The same tile from a later row on, which is a multiple of 8.
  DEVICE SharedTile from(int row) const { return {start + row * 128}; }

  // Where in a row this thread's copies start.
  DEVICE static const char* own_part(const char* row) {
    row += threadIdx.x % 8 * 16;
    // Keeps the compiler from adding the offset again to every address that is derived from this one.
    asm("" : "+l"(row));
    return row;
  }

  // Starts this thread's copies of one row, from its `own_part` on, padding the row with zeros. A row that is
  // not `wanted` is all zeros.
  template <bool ONCE = false>
  DEVICE void fetch(int turn, const char* source, bool wanted = true) const {
    const u32 row = copied_row(turn), c = threadIdx.x % 8;
    if (ROWS % (COPIERS / 8) && row >= ROWS) return;
    const u32 first = COPIERS % 64 ? chunk(row, c) : chunk(copied_row(0), c) + turn * (COPIERS * 16);
    UNROLL for (int panel = 0; panel < PANELS; panel++) {
      const u32 to = first + panel * (ROWS * 128), e = panel * PER_PANEL + c * PER_CHUNK;
      if (WIDTH % PER_PANEL && e >= WIDTH) continue;
      if (ALIGNED) {
        const bool real = DIM == WIDTH || e < DIM;
        copy_async<ONCE>(to, real ? source + panel * 128 : source - c * 16, real && wanted);
      } else if (NARROW) {
        auto element = [&](int n) { return wanted && e + n < DIM ? (source[panel * 128 + n] & 0xffu) << n % 4 * 8 : 0u; };
        UNROLL for (int n = 0; n < 16; n += 4) {
          store_shared(to + n, element(n) | element(n + 1) | element(n + 2) | element(n + 3));
        }
      } else {
        const u16* from = reinterpret_cast<const u16*>(source) + panel * 64;
        auto element = [&](int n) { return wanted && e + n < DIM ? u32(from[n]) : 0u; };
        UNROLL for (int n = 0; n < 8; n += 2) store_shared(to + 2 * n, element(n) | element(n + 1) << 16);
      }
    }
  }

  // What a lane points at to load the 16x16 block (i, j), taking its quarters down then across, or the other way.
  // A tile of 8 rows gives them twice.
  template <bool ACROSS_FIRST>
  DEVICE u32 block(u32 i, u32 j) const {
    const u32 row = ACROSS_FIRST ? lane() % 8 + lane() / 16 * 8 : lane() % (ROWS < 16 ? ROWS : 16);
    const u32 c = ACROSS_FIRST ? lane() / 8 % 2 : lane() / 16;
    return start + ((row * 128 + (c ^ row) % 8 * 16) ^ (j % 4 * 32)) + j / 4 * (ROWS * 128) + i * 16 * 128;
  }
};

// Writes the first `rows` of a warp's rows as floats, where `address` says.
template <int DIM, bool PAIRS, bool ADDS = false, int WIDTH, class Address>
DEVICE void store_floats(Sums<WIDTH>& sums, int rows, Address address) {
  UNROLL for (int r = 0; r < LANE_ROWS; r++) {
    if (sums.row(r) >= rows) continue;
    float* to = reinterpret_cast<float*>(address(sums.row(r)));
    UNROLL for (int n = 0; n < sums.PER_ROW; n += 1 + PAIRS) {
      if (DIM < WIDTH && sums.column(n) >= DIM) continue;
      float* at = to + sums.column(n);
      UNROLL for (int e = 0; ADDS && e <= PAIRS; e++) sums(r, n + e) += at[e];
      if (PAIRS) *reinterpret_cast<float2*>(at) = {sums(r, n), sums(r, n + 1)};
      else *at = sums(r, n);
    }
  }
}

// The same in a result's dtype. 16-bit rows pass through `staging`, which is the warp's alone, to leave in whole lines.
template <int DIM, int WIDTH, class Address>
DEVICE void store_rows(Sums<WIDTH>& sums, int rows, Format format, SharedTile<TILE_ROWS, DIM> staging, Address address) {
  if (format == AS_F32) return store_floats<DIM, ALIGNED, ACCUMULATE>(sums, rows, address);
  Factors<WIDTH> rounded;
  rounded.round(sums);
  rounded.store(staging);
  u64 own[ceil_div(GROUP_ROWS, 32)];
  UNROLL for (int first = 0; first < GROUP_ROWS; first += 32) own[first / 32] = u64(address(first + lane()));
  __syncwarp();
  UNROLL for (int first = 0; first < GROUP_ROWS; first += 4) {
    const int row = first + lane() / 8;
    u16* to = reinterpret_cast<u16*>(__shfl_sync(WHOLE_WARP, own[first / 32], row));
    UNROLL for (int panel = 0; panel < staging.PANELS; panel++) {
      const int e = panel * 64 + lane() % 8 * 8;
      const uint4 chunk = load_shared(staging.chunk(row, u32(e) / 8));
      if (row >= rows || (DIM % 64 && e >= DIM)) continue;
      if (ALIGNED) __stwb(reinterpret_cast<uint4*>(to + e), chunk);
      const u32 words[] = {chunk.x, chunk.y, chunk.z, chunk.w};
      UNROLL for (int n = 0; !ALIGNED && n < 8; n++) {
        if (e + n < DIM) to[e + n] = words[n / 2] >> n % 2 * 16;
      }
    }
  }
}
