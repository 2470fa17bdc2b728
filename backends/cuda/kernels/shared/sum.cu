// Adds up the partial dK and dV of split tiles, in a fixed order. A tile's parts share out its elements.
#include "shared/item.cuh"
#include "shared/statistics.cuh"

KERNEL(HELPER_THREADS) run(const Params p, const View dk, const View dv, const View workspace) {
  // The kernel before this one waited for the schedule before it let this one start.
  const Item item = load_item(p, workspace, blockIdx.x, [] {});
  await_stream();
  if (!(item.flags & MERGED)) return;
  constexpr int RUNS = GRADIENTS_WIDTH / 4;
  for (u32 n = item.part * HELPER_THREADS + threadIdx.x; n < item.rows * RUNS; n += item.parts * HELPER_THREADS) {
    const int r = n / RUNS, run = n % RUNS;
    float4 sum = {};
    for (int part = 0; part < item.parts; part++) {
      sum = sum + workspace.part<float4>(p.partials_at)[i64(item.slot + part * item.slot_step + r) * RUNS + run];
    }
    const bool of_keys = 4 * run < DV_START;
    const View result = of_keys ? dk : dv;
    const int column = 4 * run - (of_keys ? 0 : DV_START), width = of_keys ? HEAD_DIM : VALUE_DIM;
    char* row = result.row(item.sequence, item.token + r, item.head);
    result.store4(row, column, width, ACCUMULATE ? sum + result.load4(row, column, width) : sum);
  }
}
