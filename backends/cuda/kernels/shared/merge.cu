// Merges partial results in a launch of its own, with a block for each part.
#include "shared/merge.cuh"

KERNEL(HELPER_THREADS) run(const Params p, const View out, const View lse, const View sinks, const View workspace) {
  // The kernel before this one waited for the schedule before it let this one start.
  const Item item = load_item(p, workspace, blockIdx.x, [] {});
  await_stream();
  merge_share<HELPER_THREADS>(p, item, 0, 1, out, lse, sinks, workspace);
}
