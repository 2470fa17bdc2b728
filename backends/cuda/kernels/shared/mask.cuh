// Which keys a query sees: one interval for each position.
#pragma once
#include "ptx/scalar.cuh"

struct Interval {
  int begin, end;

  DEVICE bool empty() const { return begin >= end; }
  DEVICE bool covers(int first, int count) const { return begin <= first && first + count <= end; }
  DEVICE bool meets(int first, int count) const { return begin < first + count && first < end; }
};

// The position at which a sequence's chunks start, or its bidirectional prefix ends, given that of its first row.
DEVICE int anchor_at(const Params& p, u32 flags, int position) {
  return int(flags >> ANCHOR_SHIFT) - p.key_offset + (TRANSPOSED ? position : 0);
}

DEVICE int anchor_of(const Params& p, const Item& item) { return anchor_at(p, item.flags, item.position - item.index); }

DEVICE int chunk_start(const Params& p, int anchor, int position) {
  const int within = (position - anchor) % p.chunk;
  return position - within - (within < 0 ? p.chunk : 0);
}

// Those of `keys` that some position from `first` to `last` sees. With the two exchanged, those that all of them see.
DEVICE Interval seen(const Params& p, int anchor, Interval keys, int first, int last) {
  int begin = first - p.left, end = last + p.right + 1;
  if (CHUNKED) begin = max(begin, chunk_start(p, anchor, first)), end = min(end, chunk_start(p, anchor, last) + p.chunk);
  if (PREFIXED && TRANSPOSED && first < anchor) begin = 0;
  if (PREFIXED && !TRANSPOSED) end = max(end, anchor);
  return {max(keys.begin, begin), min(keys.end, end)};
}

// One of `parts` even shares of the tiles that `keys` touches. Tiles start at multiples of their length.
DEVICE Interval share(Interval keys, int tile, int part, int parts) {
  if (parts == 1 || keys.empty()) return keys;
  const int tiles = ceil_div(keys.end, tile) - keys.begin / tile, each = tiles / parts, extra = tiles % parts;
  const int first = keys.begin / tile + part * each + min(part, extra);
  return {max(keys.begin, first * tile), min(keys.end, (first + each + (part < extra)) * tile)};
}
