// How a persistent block's last warpgroup, the loader, finds items and feeds the others through shared memory.
//
// No barrier depends on the data: every warp derives the same steps from the same item.
#pragma once
#include "ptx/hopper.cuh"
#include "ptx/sync.cuh"
#include "shared/progress.cuh"
#include "shared/tile.cuh"

// Items whose own rows are in shared memory at once.
constexpr int BUFFERS = STEP;
constexpr int LOADERS = 128, FIRST_LOADER = THREADS - LOADERS, LOADERS_BARRIER = 1;
// What each thread has at launch, and what the block then shares out among its warpgroups.
constexpr int FIRST_REGISTERS = REGISTERS / 8 * 8, ALL_REGISTERS = FIRST_REGISTERS * (THREADS / 128);

template <int ROWS, int DIM>
using LoadedTile = SharedTile<ROWS, DIM, LOADERS>;

// The start of shared memory. Tiles follow it.
struct __align__(1024) Control {
  static constexpr int ITEMS = 8;
  Item items[ITEMS];
  float peaks[ITEMS][LOADERS / 32];
  u64 barriers[32];
};
static_assert(sizeof(Control) == 1024 && BUFFERS < Control::ITEMS);

extern __shared__ Control control[];

// A block that is in no cluster sees its own shared memory at the lowest addresses.
DEVICE u32 tiles_start() { return shared_address(control + 1) & 0x3ffff; }

// One warp's place in a ring of SLOTS buffers. Each has a barrier for being full and one for being empty, from number
// FIRST on, and every warp that fills or uses the ring passes through all of its turns.
template <int SLOTS, int FIRST>
struct Ring {
  static constexpr int END = FIRST + 2 * SLOTS;
  static_assert(END <= 32);
  u32 turn = 0;

  DEVICE static void init(int filling_warps, int using_warps) {
    UNROLL for (Ring ring; ring.turn < SLOTS; ring.turn++) {
      init_barrier(ring.full(), filling_warps);
      init_barrier(ring.empty(), using_warps);
    }
  }

  DEVICE u32 slot() const { return turn % SLOTS; }
  DEVICE u32 full() const { return tiles_start() - 32 * 8 + (FIRST + slot()) * 8; }
  DEVICE u32 empty() const { return full() + SLOTS * 8; }
  DEVICE void advance() { turn = (turn + 1) % (2 * SLOTS); }

  DEVICE void await_full() const { await_phase(full(), turn / SLOTS); }
  DEVICE void await_empty() const { await_phase(empty(), turn / SLOTS ^ 1); }
  DEVICE void publish() { arrive(full()), advance(); }
  DEVICE void release() { arrive(empty()), advance(); }

  // Waits until the buffer that was published last has been released.
  DEVICE void await_drained() const {
    const Ring last = {(turn + 2 * SLOTS - 1) % (2 * SLOTS)};
    await_phase(last.empty(), last.turn / SLOTS);
  }
};

DEVICE const Item& item_of(u32 round) { return control->items[round % Control::ITEMS]; }
DEVICE Interval keys_of(const Item& item) { return {uniform(item.key_begin), uniform(item.key_end)}; }

// The loader finds the block's next item, which has no rows if none is left. Blocks take the next in the list if there is
// a counter. Without one they go back and forth, so that one with a long item gets a short one next.
DEVICE const Item& claim(const Params& p, const View& workspace, const View& arrivals, u32 round) {
  if (threadIdx.x == FIRST_LOADER) {
    u32 work = round * gridDim.x + (round % 2 ? gridDim.x - 1 - blockIdx.x : blockIdx.x);
    const u32 all = LISTED ? progress_of(arrivals).items : p.capacity * p.heads;
    if (arrivals) {
      work = atomicAdd(&progress_of(arrivals).claimed, 1);
      if (work == all + gridDim.x - 1) progress_of(arrivals).claimed = 0;
    }
    Item& item = control->items[round % Control::ITEMS];
    if (work < all) item = load_item(p, workspace, work, [] {});
    else item.rows = item.key_begin = item.key_end = 0;
  }
  meet<LOADERS_BARRIER, LOADERS>();
  return item_of(round);
}

// Starts the copies of an item's own rows.
template <class Tile>
DEVICE void fetch_rows(const Params& p, const Item& item, const View& tensor, Tile tile) {
  _Pragma("unroll 2") for (int turn = 0; turn < Tile::TURNS; turn++) {
    const int row = Tile::copied_row(turn);
    tile.fetch(turn, Tile::own_part(Row(p, item, row).in(tensor, item)), row < item.rows);
  }
}

// The rows that an item streams.
struct Stream {
  const int* pages;
  int batch, origin;
  Interval keys;

  DEVICE Stream(const Params& p, const Item& item, const View& workspace)
      : pages(workspace.part<int>(p.pages_at) + i64(item.sequence) * p.table_width), batch(item.key_batch),
        origin(item.key_origin), keys(keys_of(item)) {}

  // A key's batch and token.
  DEVICE int2 find(u32 key) const {
    return PAGE_SIZE ? int2{pages[key / max(PAGE_SIZE, 1)], int(key % max(PAGE_SIZE, 1))} : int2{batch, origin + int(key)};
  }

  // Keys outside the item's range stand for its nearest one.
  DEVICE const char* row(const View& tensor, int key, int head) const {
    const int2 at = find(clamp(key, keys.begin, keys.end - 1));
    return tensor.row(at.x, at.y, head);
  }

  // Tensor copies take the tiles that lie wholly in the range. What lies outside it may be anything, even NaN, so the
  // others are copied row by row with zeros there, and their users need a fence.
  DEVICE static bool is_boxed(Interval keys, int first) { return BOX_ROWS && keys.covers(first, KEYS); }

  // Starts the copies of the tile from key `first` on. `wait` is called before any, and the caller arrives after them.
  template <class Tile, class Wait>
  DEVICE void fetch(Tile tile, const View& tensor, const TensorMap& map, int first, int head, u32 barrier, u64 policy,
                    Wait wait) const {
    constexpr int BOX = BOX_ROWS ? BOX_ROWS : KEYS, BOXES = KEYS / BOX, EACH = ceil_div(BOXES, LOADERS / 32);
    if (!is_boxed(keys, first)) {
      wait();
      _Pragma("unroll 2") for (int turn = 0; turn < Tile::TURNS; turn++) {
        const int key = first + Tile::copied_row(turn);
        tile.fetch(turn, Tile::own_part(row(tensor, key, head)), keys.covers(key, 1));
      }
      return expect_copies(barrier);
    }
    const int first_box = warp_index() % (LOADERS / 32) * EACH;
    int2 at[EACH];
    UNROLL for (int n = 0; n < EACH; n++) at[n] = find(first + min(first_box + n, BOXES - 1) * BOX);
    wait();
    if (first_box >= BOXES || !elected()) return;
    expect_bytes(barrier, min(EACH, BOXES - first_box) * (Tile::BYTES / BOXES));
    UNROLL for (int n = 0; n < EACH; n++) {
      if (BOXES % EACH && first_box + n >= BOXES) break;
      UNROLL for (int panel = 0; panel < Tile::PANELS; panel++) {
        const u32 to = tile.start + (panel * KEYS + (first_box + n) * BOX) * 128;
        copy_box(to, map, {64 * panel, at[n].y, head, at[n].x}, barrier, policy);
      }
    }
  }
};
