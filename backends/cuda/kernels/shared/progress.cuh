// The counters by which a launch's blocks coordinate. An earlier kernel clears them, and each launch leaves them clear.
#pragma once
#include "shared/view.cuh"

struct Progress {
  // Items that persistent blocks have asked for.
  u32 claimed;
  // Warps that have stored partial results, and then blocks that have seen all of those.
  u32 finished;
  // How many items the list has over all heads, and how many of the first leave partial results.
  u32 items, merged;
  // In decode, the parts of each tile that have finished each round of merging.
  u32 parts[1][2];
};

DEVICE Progress& progress_of(const View& arrivals) { return arrivals.at<Progress>(0); }
