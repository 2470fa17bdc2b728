// The gradient of one tile of the bias. The block goes through every sequence, head and query that the tile is broadcast
// to, in a fixed order, and computes their scores' gradients again on mma.sync. Its warps divide the queries.
#include "shared/statistics.cuh"
#include "shared/warp.cuh"
#include "sm80/product.cuh"

static_assert(TILE_ROWS == KEYS);

// An item with a row for each of a sequence's queries. The records are those of the transposed pass.
DEVICE Item whole_sequence(const Params& p, const View& records, int b) {
  if (!LISTED) return {b, 0, 0, p.queries, p.shift + (p.bottom_right ? p.keys - p.queries : 0), 0, b, 0, 0, p.keys};
  const Record& turned = records.at<Record>(b + 1);
  Item item = {b, turned.key_origin, 0, turned.key_end, -turned.position, 0, b, turned.token, 0, turned.tokens};
  item.flags = turned.flags;
  return item;
}

// Adds the products of the item's rows of `own` with its keys' rows of `other`, 128 elements at a time from FIRST on.
template <int DIM, int FIRST = 0>
DEVICE void multiply(Sums<KEYS>& sums, const Params& p, const Item& item, const View& own, const View& other, u32 memory) {
  using Tile = SharedTile<KEYS, DIM - FIRST < 128 ? DIM - FIRST : 128>;
  const Tile left = {memory}, right = {memory + Tile::BYTES};
  __syncthreads();
  UNROLL for (int turn = 0; turn < Tile::TURNS; turn++) {
    const int row = Tile::copied_row(turn), key = item.key_origin + min(item.key_begin + row, item.key_end - 1);
    left.fetch(turn, Tile::own_part(Row(p, item, row).in(own, item) + 2 * FIRST));
    right.fetch(turn, Tile::own_part(other.row(item.sequence, key, item.head / p.heads_per_kv) + 2 * FIRST));
  }
  commit_copies();
  await_copies<0>();
  __syncthreads();
  Sums<KEYS> part = OwnRows<Tile, false>{left.from(warp_index() * GROUP_ROWS)}.template times_transposed<KEYS>(right);
  sums.each([&](float& sum, int r, int n) { sum += part(r, n); });
  if constexpr (FIRST + 128 < DIM) multiply<DIM, FIRST + 128>(sums, p, item, own, other, memory);
}

KERNEL(THREADS)
run(const __grid_constant__ Params p, const View q, const View dout, const View k, const View v,
    const __grid_constant__ View bias, const View dbias, const __grid_constant__ View slopes,
    const __grid_constant__ View workspace, const View records) {
  extern __shared__ __align__(128) float memory[];
  await_stream();
  const int row_tiles = ceil_div(p.tokens, KEYS), key_tiles = ceil_div(p.key_rows, KEYS);
  const int unit = blockIdx.x / key_tiles / row_tiles;
  const int own_sequence = unit / (p.heads * p.members), own_head = unit % (p.heads * p.members);
  const int own_query = blockIdx.x / key_tiles % row_tiles * KEYS, first_key = blockIdx.x % key_tiles * KEYS;
  const int first_row = warp_index() * GROUP_ROWS;
  auto covering = [&](int axis, int own, int length, int count) {
    return p.summed >> axis & 1 ? Interval{0, count} : Interval{own, min(own + length, count)};
  };

  Sums<KEYS> sums;
  const Interval sequences = covering(0, own_sequence, 1, p.batch), heads = covering(1, own_head, 1, p.all_heads);
  for (int b = sequences.begin; b < sequences.end; b++) {
    const Item whole = whole_sequence(p, records, b);
    const Interval queries = covering(2, own_query, KEYS, whole.rows);
    for (int begin = queries.begin; begin < queries.end; begin += KEYS) {
      Item item = whole;
      item.token += begin, item.position += begin, item.index = begin, item.rows = min(queries.end - begin, KEYS);
      item.key_begin = first_key, item.key_end = min(first_key + KEYS, whole.key_end);
      if (seen_by_rows(p, item, 0, KEYS - 1).empty()) continue;
      for (item.head = heads.begin; item.head < heads.end; item.head++) {
        const Warp warp = {p, &item, {slopes, bias, workspace}, first_row, Softmax(p, LIFT)};
        Sums<KEYS> scores, products;
        multiply<HEAD_DIM>(scores, p, item, q, k, shared_address(memory));
        multiply<VALUE_DIM>(products, p, item, dout, v, shared_address(memory));
        warp.score(scores, first_key), warp.mask(scores, first_key), warp.drop(products, first_key);
        UNROLL for (int r = 0; r < LANE_ROWS; r++) {
          const Statistics own = workspace.at<Statistics>(query_index(p, b, item.token + warp.row(r).step, item.head));
          UNROLL for (int n = 0; n < sums.PER_ROW; n++) {
            if (scores(r, n) == -INFINITE || first_row + sums.row(r) >= item.rows) continue;
            sums(r, n) += fast_exp2(fminf(scores(r, n) - own.lse, 0.f) * LOG2_E) * (products(r, n) * p.dropout_scale - own.delta);
          }
        }
      }
    }
  }

  // Through shared memory, so that the tile leaves in whole lines.
  constexpr int PITCH = KEYS + 8;
  __syncthreads();
  sums.each([&](float sum, int r, int n) { memory[(first_row + sums.row(r)) * PITCH + sums.column(n)] = sum; });
  __syncthreads();
  const int column = threadIdx.x % KEYS, key = first_key + column;
  for (int row = threadIdx.x / KEYS; row < min(p.tokens - own_query, KEYS) && key < p.key_rows; row += THREADS / KEYS) {
    float sum = memory[row * PITCH + column];
    for (int other = 1; p.summed & 4 && other < KEYS; other++) sum += memory[other * PITCH + column];
    char* to = dbias.row(own_sequence, own_query + row, own_head);
    dbias.store(to, key, ACCUMULATE ? sum + dbias.load(to, key) : sum);
  }
}
