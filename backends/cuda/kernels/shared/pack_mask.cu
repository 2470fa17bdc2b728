// Turns a boolean mask into bits. A warp makes 32 words, one at a time.
#include "shared/view.cuh"

KERNEL(HELPER_THREADS) run(const Params p, const View mask, const View bits) {
  await_stream();
  const i64 n = i64(blockIdx.x) * HELPER_THREADS + threadIdx.x, row = n / p.mask_words;
  const int column = n % p.mask_words * 32, unit = row / p.mask_rows;
  const bool live = unit < p.mask_batches * p.mask_heads;
  const char* own = mask.row(unit / p.mask_heads, row % p.mask_rows, unit % p.mask_heads) + column;
  u32 word = 0;
  _Pragma("unroll 8") for (int other = 0; other < 32; other++) {
    const char* bytes = reinterpret_cast<const char*>(__shfl_sync(WHOLE_WARP, u64(own), other));
    const bool real = lane() < __shfl_sync(WHOLE_WARP, live ? p.mask_columns - column : 0, other);
    const u32 found = __ballot_sync(WHOLE_WARP, real && bytes[lane()]);
    if (other == lane()) word = found;
  }
  if (live) bits.at<u32>(n) = word;
}
