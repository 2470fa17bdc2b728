import type { Options } from "tilefold";

/** The queries that share a workgroup, and the keys of the tiles that it visits. Ends are exclusive. */
export interface Band {
  top: number;
  bottom: number;
  left: number;
  right: number;
}

export interface Tiling {
  bands: Band[];
  keysEach: number;
  visited: number;
  total: number;
}

/** The tiles of a kernel. Those of queries count from the last, and it visits each one in which some query sees a key. */
export function tiling(
  tile: { rows: number; keys: number },
  queries: number,
  keys: number,
  { causal, window }: Options,
): Tiling {
  const bands: Band[] = [];
  let visited = 0;
  for (let bottom = queries; bottom > 0; bottom -= tile.rows) {
    const [top, shift] = [Math.max(0, bottom - tile.rows), keys - queries];
    const begin = Math.max(0, top + shift - (window?.left ?? Infinity));
    const end = Math.min(keys, bottom + shift + (causal ? 0 : (window?.right ?? Infinity)));
    const [first, last] = begin < end ? [Math.floor(begin / tile.keys), Math.ceil(end / tile.keys)] : [0, 0];
    bands.push({ top, bottom, left: first * tile.keys, right: Math.min(keys, last * tile.keys) });
    visited += last - first;
  }
  return { bands, keysEach: tile.keys, visited, total: bands.length * Math.ceil(keys / tile.keys) };
}
