// How a persistent block's last warpgroup finds items, and feeds the others through shared memory.
//
// Two of its warps claim each item and copy the item's own rows. The other two stream one tensor each. No barrier depends
// on the data: every warp derives the same steps from the same item.
#pragma once
#include "ptx/hopper.cuh"
#include "ptx/sync.cuh"
#include "shared/progress.cuh"
#include "shared/tile.cuh"

// Items whose own rows are in shared memory at once.
constexpr int BUFFERS = STEP;
constexpr int CLAIMING_WARPS = 2, STREAMING_WARPS = 2, CLAIMERS = 32 * CLAIMING_WARPS, CLAIMERS_BARRIER = 1;
constexpr int FIRST_CLAIMING_WARP = THREADS / 32 - 4, FIRST_STREAMING_WARP = FIRST_CLAIMING_WARP + CLAIMING_WARPS;
// The next item is claimed when this many tiles are left to stream. Any sooner, and a busy block takes an idle one's work.
constexpr int LOOKAHEAD = 3;
// What each thread has at launch, and what the block then shares out among its warpgroups.
constexpr int FIRST_REGISTERS = REGISTERS / 8 * 8, ALL_REGISTERS = FIRST_REGISTERS * (THREADS / 128);
constexpr int LEAST_LOADER_REGISTERS = 32;

constexpr int share_of_registers(int registers, int warpgroups) {
  return registers / warpgroups < 240 ? registers / warpgroups / 8 * 8 : 240;
}

template <int ROWS, int DIM>
using OwnTile = SharedTile<ROWS, DIM, CLAIMERS>;
template <int DIM>
using StreamedTile = SharedTile<KEYS, DIM, 32>;

// The start of shared memory. Tiles follow it.
struct __align__(1024) Control {
  static constexpr int ITEMS = 8;
  u64 barriers[32];
  Item items[ITEMS];
  // For the backward pass: each item's peaks of dout, and a flag for each stage.
  float peaks[ITEMS][CLAIMING_WARPS];
  u32 flags[STAGES];
};
static_assert(sizeof(Control) == 1024 && BUFFERS + 1 < Control::ITEMS);

extern __shared__ Control control[];

DEVICE u32 tiles_start() { return shared_address(control + 1); }

// One warp's place in a ring of SLOTS buffers. Each has a barrier for being full and one for being empty, from number
// FIRST on, and every warp that fills or uses the ring passes through all of its turns.
template <int SLOTS, int FIRST>
struct Ring {
  static constexpr int END = FIRST + 2 * SLOTS;
  static_assert(END <= 32);
  u32 slot = 0, parity = 0;

  DEVICE static void init(int filling, int using_warps) {
    UNROLL for (Ring ring; ring.slot < SLOTS; ring.slot++) {
      init_barrier(ring.full(), filling);
      init_barrier(ring.empty(), using_warps);
    }
  }

  DEVICE u32 full() const { return tiles_start() - sizeof(Control) + (FIRST + slot) * 8; }
  DEVICE u32 empty() const { return full() + SLOTS * 8; }
  DEVICE void advance() { parity ^= slot == SLOTS - 1, slot = slot == SLOTS - 1 ? 0 : slot + 1; }

  DEVICE void await_full() const { await_phase(full(), parity); }
  DEVICE void await_empty() const { await_phase(empty(), parity ^ 1); }
  DEVICE void publish() { arrive(full()), advance(); }
  DEVICE void release() { arrive(empty()), advance(); }

  // Waits until the buffer that was published last has been released.
  DEVICE void await_drained() const { await_phase(Ring{slot ? slot - 1 : SLOTS - 1}.empty(), parity ^ !slot); }
};

// Warpgroups take turns at the matrix units, so that one's arithmetic runs under the others' products.
template <int GROUPS>
struct Turns {
  static constexpr int FIRST_BARRIER = 3;
  int own, next;

  DEVICE explicit Turns(int group) : own(uniform(FIRST_BARRIER + group)), next(uniform(FIRST_BARRIER + (group + 1) % GROUPS)) {
    if (group == GROUPS - 1) pass();
  }

  DEVICE void await() const {
    if (GROUPS > 1) await_signal<256>(own);
  }

  DEVICE void pass() const {
    if (GROUPS > 1) signal<256>(next);
  }
};

// Full when an item has been claimed, and empty when the next one is due.
using Claims = Ring<1, 0>;

DEVICE const Item& item_of(u32 round) { return control->items[round % Control::ITEMS]; }
DEVICE Interval uniform(Interval keys) { return {uniform(keys.begin), uniform(keys.end)}; }
DEVICE Interval keys_of(const Item& item) { return uniform(Interval{item.key_begin, item.key_end}); }

// With no more tiles than blocks, the first of two partners has one of the longest tiles. The second takes over the first
// of its keys, so that the two finish together, and then has one of the shortest tiles if any are left.
DEVICE Item partner_item(const Params& p, u32 round) {
  // About what it costs the second to leave its partial result and start again.
  constexpr int HANDOVER_TILES = (200 + KEYS / 2) / KEYS;
  const u32 pair = blockIdx.x / 2, second = blockIdx.x % 2, other = gridDim.x - 1 - pair;
  auto tiles = [](const Item& item) { return max(0, ceil_div(item.key_end, KEYS) - item.key_begin / KEYS); };
  Item item = dense_item(p, pair);
  const Item shorter = other < p.capacity * p.heads ? dense_item(p, other) : Item{};
  const int given = (tiles(item) - (shorter.rows ? tiles(shorter) + HANDOVER_TILES : 0)) / 2;
  const int border = (item.key_begin / KEYS + given) * KEYS;
  if (given > 0) {
    (second ? item.key_end : item.key_begin) = border;
    item.flags = second ? MERGED : HELPED;
    item.slot = pair * TILE_ROWS;
  }
  const u32 place = round + (second && given <= 0);
  return place == 0 ? item : place == 1 && second ? shorter : Item{};
}

// Calls `work` in the claiming warps on each of the block's items, and on a last one that has no rows. Blocks take the
// next in the list if there is a counter. Without one they go back and forth, so that a long item meets a short one.
template <class Work>
DEVICE void claim_each(const Params& p, const View& workspace, const View& arrivals, Work work) {
  // A fixed first item can be worked out before the kernel ahead has finished.
  constexpr bool COUNTED = LISTED || TRANSPOSED || SPARSE;
  Claims claims;
  if (COUNTED) await_stream();
  for (u32 round = 0;; round++) {
    Item& item = control->items[round % Control::ITEMS];
    claims.await_empty();
    if (threadIdx.x == 32 * FIRST_CLAIMING_WARP) {
      u32 next = round * gridDim.x + (round % 2 ? gridDim.x - 1 - blockIdx.x : blockIdx.x);
      const u32 all = LISTED ? progress_of(arrivals).items : p.capacity * p.heads;
      if (COUNTED && arrivals) {
        next = atomicAdd(&progress_of(arrivals).claimed, 1);
        if (next == all + gridDim.x - 1) progress_of(arrivals).claimed = 0;
      }
      if (PARTNERED) item = partner_item(p, round);
      else if (next < all) item = load_item(p, workspace, next, [] {});
      else item.rows = item.key_begin = item.key_end = 0;
    }
    meet<CLAIMERS_BARRIER, CLAIMERS>();
    claims.publish();
    if (!COUNTED && round == 0) await_stream();
    work(item, round);
    if (uniform(item.rows) == 0) break;
  }
}

// Calls `work` in a streaming warp on each item that has keys. It gets a function to call before each step, with the
// number of steps that are left.
template <class Work>
DEVICE void follow_each(Work work) {
  Claims claims;
  await_stream();
  for (u32 round = 0;; round++) {
    claims.await_full();
    const Item& item = item_of(round);
    if (uniform(item.rows) == 0) break;
    bool due = false;
    auto count_down = [&](int steps) {
      if (!due && steps <= LOOKAHEAD) claims.release(), due = true;
    };
    if (!keys_of(item).empty()) work(item, round, count_down);
    count_down(0);
  }
}

// Starts the copies of an item's own rows, with zeros after them up to row `end`.
template <class Tile>
DEVICE void fetch_rows(const Params& p, const Item& item, const View& tensor, Tile tile, int end) {
  const char* start = Tile::own_part(tensor.row(item.sequence, item.token, first_head(p, item)));
  const int member = member_of(item), rows = item.rows, turns = uniform(ceil_div(end, CLAIMERS / 8));
  _Pragma("unroll 4") for (int turn = 0; turn < turns; turn++) {
    const u32 row = Tile::copied_row(turn), counted = member + min(int(row), rows - 1), step = tokens_in(p, counted);
    tile.fetch(turn, start + u64(step) * tensor.token_stride + (counted - step * GROUP) * tensor.head_stride, row < rows);
  }
}

// The rows that an item streams.
struct Stream {
  const int* pages;
  int batch, origin;
  Interval keys;

  DEVICE Stream(const Params& p, const Item& item, const View& workspace)
      : pages(workspace.part<int>(p.pages_at) + i64(item.sequence) * p.table_width), batch(item.key_batch),
        origin(uniform(item.key_origin)), keys(keys_of(item)) {}

  // A key's batch and token.
  DEVICE int2 find(u32 key) const {
    return PAGE_SIZE ? int2{pages[key / max(PAGE_SIZE, 1)], int(key % max(PAGE_SIZE, 1))} : int2{batch, origin + int(key)};
  }

  // Keys outside the item's range stand for its nearest one.
  DEVICE const char* row(const View& tensor, int key, int head) const {
    const int2 at = find(clamp(key, keys.begin, keys.end - 1));
    return tensor.row(at.x, at.y, head);
  }

  // What lies outside the range may be anything, even NaN, so zeros take its place. Without pages a tensor copy can do
  // that at one end, if the box that hangs over starts inside the tensor. Other tiles are copied row by row, and their
  // users need a fence.
  DEVICE static bool is_boxed(Interval keys, int origin, int first) {
    const int after = first + KEYS - keys.end;
    if (PAGE_SIZE) return BOX_ROWS && keys.covers(first, KEYS);
    return BOX_ROWS && (after <= 0 || (keys.begin <= first && after <= origin + first));
  }

  // Starts this warp's copies of the tile from key `first` on. `wait` is called before any, and the caller arrives after
  // them.
  template <class Tile, class Wait>
  DEVICE void fetch(Tile tile, const View& tensor, const TensorMap& map, int first, int head, u32 barrier, u64 policy,
                    Wait wait) const {
    if (is_boxed(keys, origin, first)) {
      constexpr int BOX = BOX_ROWS ? BOX_ROWS : KEYS, BOXES = KEYS / BOX;
      const int cut = PAGE_SIZE ? 0 : first < keys.begin ? first - keys.begin : max(first + KEYS - keys.end, 0);
      // Each lane finds one box.
      const int2 own = find(first + min(lane(), BOXES - 1) * BOX);
      wait();
      const bool issues = lane() == 0;
      if (issues) arrive_before_boxes(barrier, Tile::BYTES);
      UNROLL for (int box = 0; box < BOXES; box++) {
        auto its = [&](int value) { return __shfl_sync(WHOLE_WARP, value, box); };
        const int batch = its(own.x), token = its(own.y);
        UNROLL for (int panel = 0; issues && panel < Tile::PANELS; panel++) {
          const u32 to = tile.start + (panel * KEYS + box * BOX) * 128;
          copy_box(to, map, {64 * panel, token, head, batch}, cut, barrier, policy);
        }
      }
      return;
    }
    const char* start = Tile::own_part(PAGE_SIZE ? tensor.row(0, 0, head) : tensor.row(batch, origin, head));
    auto nearest = [&](int row) { return u32(clamp(first + row, keys.begin, keys.end - 1)); };
    // Each lane looks up the page of one row in a run of 32, a run ahead.
    int ahead = find(nearest(lane())).x;
    wait();
    ROLLED for (int run = 0; run < KEYS; run += 32) {
      const int own = ahead;
      ahead = find(nearest(run + 32 + lane())).x;
      _Pragma("unroll 4") for (int turn = 0; turn < min(KEYS - run, 32) / 4; turn++) {
        const u32 row = Tile::copied_row(turn), key = nearest(run + row);
        const u64 page = PAGE_SIZE ? u32(__shfl_sync(WHOLE_WARP, own, row)) : 0;
        const u64 token = PAGE_SIZE ? key % max(PAGE_SIZE, 1) : key;
        const char* source = start + page * u32(tensor.batch_stride) + token * tensor.token_stride;
        tile.from(run).fetch(turn, source, key == first + run + row);
      }
    }
    arrive_after_copies(barrier);
  }
};
