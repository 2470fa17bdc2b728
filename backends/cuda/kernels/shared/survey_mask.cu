// Finds, for each tile of rows and keys, whether the mask shows any of it and whether it shows all. Each thread takes one
// tile, and a warp makes a pair of words. It also clears the counter of persistent blocks.
#include "shared/mask.cuh"
#include "shared/progress.cuh"

// The entries of the mask that stand for some tokens, as far as it has any.
DEVICE Interval entries(Interval tokens, int block, int count) {
  return {min(tokens.begin / block, count - 1), min(ceil_div(tokens.end, block), count)};
}

KERNEL(HELPER_THREADS) run(const Params p, const View bits, const View survey, const View arrivals) {
  await_stream();
  if (arrivals && blockIdx.x == 0 && threadIdx.x == 0) progress_of(arrivals).claimed = 0;
  const int members = TRANSPOSED ? p.heads_per_kv : p.group, units = ceil_div(p.mask_heads, members);
  const i64 pair = i64(blockIdx.x) * (HELPER_THREADS / 32) + threadIdx.x / 32;
  if (pair >= i64(p.mask_batches) * units * p.survey_rows * p.survey_words) return;
  const int tile = pair % p.survey_words * 32 + lane(), row = pair / p.survey_words % p.survey_rows * p.tile_rows;
  const int unit = pair / p.survey_words / p.survey_rows;
  const Interval own = {row / p.group, ceil_div(row + p.tile_rows, p.group)};
  const Interval streamed = {tile * p.tile_keys, (tile + 1) * p.tile_keys};
  const Interval rows = entries(TRANSPOSED ? streamed : own, p.block_queries, p.mask_rows);
  const Interval columns = entries(TRANSPOSED ? own : streamed, p.block_keys, p.mask_columns);

  u32 on = 0, off = 0;
  for (int head = unit % units * members; head < min((unit % units + 1) * members, p.mask_heads); head++) {
    const u32* words = &bits.at<u32>((i64(unit / units) * p.mask_heads + head) * p.mask_rows * p.mask_words);
    for (int word = columns.begin / 32; 32 * word < columns.end && !(on && off); word++) {
      const u32 inside = ~0u << max(columns.begin - 32 * word, 0) & ~0u >> max(32 * word + 32 - columns.end, 0);
      _Pragma("unroll 8") for (int r = rows.begin; r < rows.end; r++) {
        const u32 found = words[i64(r) * p.mask_words + word];
        on |= found & inside, off |= ~found & inside;
      }
    }
  }
  // Blocks that take turns at dQ cannot pass over a tile.
  const uint2 found = {__ballot_sync(WHOLE_WARP, on || (TRANSPOSED && p.deterministic)), __ballot_sync(WHOLE_WARP, !off)};
  if (lane() == 0) survey.at<uint2>(pair) = found;
}
