//! The tiles of the `mma` family.

use tilefold_core::Tile;
use tilefold_core::plan::Demand;

use super::{Gpu, Job};

/// Tiles in order of preference, for heads up to a width and problems up to a number of rows.
struct Entry {
    width: u32,
    rows: u64,
    tiles: &'static [Tile],
}

const fn entry(width: u32, rows: u64, tiles: &'static [Tile]) -> Entry {
    Entry { width, rows, tiles }
}

/// Fits every GPU at every head size.
const SMALLEST: Tile = Tile::new([4, 16], [1, 32], 2, 32, 1);

/// Tuned on an H100. Later tiles of an entry serve GPUs with less shared memory, and problems too small to fill the GPU
/// with the earlier ones.
const TABLE: &[Entry] = &[
    entry(64, 8, &[Tile::new([1, 8], [8, 128], 1, 16, 2)]),
    entry(128, 8, &[Tile::new([1, 8], [8, 128], 1, 16, 1)]),
    entry(256, 8, &[Tile::new([1, 8], [8, 128], 1, 16, 1), Tile::new([1, 8], [4, 64], 1, 16, 1)]),
    entry(64, 16, &[Tile::new([1, 16], [8, 128], 2, 16, 2)]),
    entry(128, 16, &[Tile::new([1, 16], [8, 128], 3, 16, 1), Tile::new([1, 16], [4, 64], 2, 16, 1)]),
    entry(256, 16, &[Tile::new([1, 16], [4, 64], 3, 16, 1), Tile::new([1, 16], [2, 32], 2, 16, 1)]),
    entry(64, 64, &[Tile::new([4, 16], [1, 64], 2, 64, 4)]),
    entry(128, 64, &[Tile::new([4, 16], [1, 64], 2, 64, 2)]),
    entry(256, 64, &[Tile::new([4, 16], [1, 32], 2, 32, 2)]),
    entry(64, u64::MAX, &[Tile::new([4, 32], [1, 64], 2, 64, 2), Tile::new([4, 16], [1, 64], 2, 64, 4)]),
    entry(128, u64::MAX, &[Tile::new([4, 32], [1, 64], 2, 32, 2), Tile::new([4, 16], [1, 64], 2, 64, 2)]),
    entry(256, u64::MAX, &[Tile::new([8, 16], [1, 64], 2, 64, 1), Tile::new([4, 16], [1, 32], 2, 32, 2)]),
];

/// The backward kernel's rows are keys, and it has two warps for each group of them.
const BACKWARD_TABLE: &[Entry] = &[
    entry(64, u64::MAX, &[Tile::new([2, 32], [2, 64], 2, 64, 2)]),
    entry(128, u64::MAX, &[Tile::new([4, 32], [2, 64], 2, 64, 1), Tile::new([4, 16], [2, 32], 2, 32, 1)]),
    entry(
        256,
        u64::MAX,
        &[
            Tile::new([4, 16], [2, 64], 2, 64, 1),
            Tile::new([4, 16], [2, 32], 2, 32, 1),
            Tile::new([3, 16], [2, 16], 2, 16, 1),
        ],
    ),
];

/// The dynamic shared memory of a kernel.
pub(crate) fn shared_bytes(job: Job, tile: Tile) -> u32 {
    let [key_row, value_row] = job.row_bytes();
    if job.backward {
        let scores = tile.keys.div_ceil(64) * 128;
        return tile.rows() * (key_row + value_row + 2 * scores) + 2 * tile.keys * (key_row + value_row + 8);
    }
    // The rings and the queries, or what the output reuses them for.
    (tile.rows() * key_row + tile.stages * tile.keys * (key_row + value_row)).max(tile.rows() * value_row)
}

/// Whether the kernels can be compiled for a tile.
pub(super) fn is_valid(job: Job, tile: Tile) -> bool {
    let Tile { row_groups, group_rows, key_groups, keys, stages, step, .. } = tile;
    if !tile.is_plausible() || row_groups * key_groups > 30 || step % 16 != 0 {
        return false;
    }
    let sweeps = |keys: u32| keys.is_multiple_of(16) && keys <= 128 && keys.is_multiple_of(step.min(keys));
    match key_groups {
        _ if job.backward => {
            key_groups == 2
                && group_rows % 16 == 0
                && sweeps(keys)
                && keys.is_power_of_two()
                && 2 * row_groups % keys.div_ceil(32) == 0
        }
        1 => stages >= 2 && group_rows % 16 == 0 && sweeps(keys),
        _ => {
            row_groups == 1
                && (group_rows == 8 || group_rows == 16 && stages >= 2)
                && keys % (16 * key_groups) == 0
                && sweeps(keys / key_groups)
        }
    }
}

/// The tile for a demand.
pub(super) fn choose(gpu: &Gpu, job: Job, mut demand: Demand) -> Tile {
    let bytes = |tile: Tile| shared_bytes(job, tile);
    if demand.is_tiny(gpu.processors) {
        demand.rows = demand.rows.min(8);
    }
    let table = if job.backward { BACKWARD_TABLE } else { TABLE };
    let entry = table.iter().find(|entry| job.head_dim.max(job.value_dim) <= entry.width && demand.rows <= entry.rows);
    let mut fitting = entry.iter().flat_map(|entry| entry.tiles).filter(|&&tile| bytes(tile) <= gpu.shared_bytes);
    let busy = fitting.clone().find(|tile| job.backward || demand.fills(tile, gpu.processors));
    let tile = *busy.or(fitting.next_back()).unwrap_or(&SMALLEST);
    // One stage starts soonest. Where a processor runs many sequences in turn, a second hides each one's start.
    let deeper = Tile { stages: tile.stages.max(2), ..tile };
    let queued = demand.units > u64::from(gpu.processors * tile.resident);
    let tile = if queued && bytes(deeper) <= gpu.shared_bytes { deeper } else { tile };
    Tile { resident: tile.resident.min(gpu.blocks_that_fit(bytes(tile))), ..tile }
}
