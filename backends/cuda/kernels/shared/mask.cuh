// Which keys a query sees: one interval for each position.
#pragma once
#include "ptx/scalar.cuh"

struct Interval {
  int begin, end;

  DEVICE bool empty() const { return begin >= end; }
  DEVICE bool covers(int first, int count) const { return begin <= first && first + count <= end; }
  DEVICE bool meets(int first, int count) const { return begin < first + count && first < end; }
};

// Those of `keys` that some position from `first` to `last` sees. With the two exchanged, those that all of them see.
DEVICE Interval seen(const Params& p, Interval keys, int first, int last) {
  return {max(keys.begin, first - p.left), min(keys.end, last + p.right + 1)};
}

// One of `parts` even shares of the tiles that `keys` touches. Tiles start at multiples of their length.
DEVICE Interval share(Interval keys, int tile, int part, int parts) {
  if (parts == 1 || keys.empty()) return keys;
  const int tiles = ceil_div(keys.end, tile) - keys.begin / tile, each = tiles / parts, extra = tiles % parts;
  const int first = keys.begin / tile + part * each + min(part, extra);
  return {max(keys.begin, first * tile), min(keys.end, (first + each + (part < extra)) * tile)};
}
