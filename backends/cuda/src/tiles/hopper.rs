//! The tiles of the `hopper` family.

use tilefold_core::Tile;
use tilefold_core::plan::Demand;

use super::{Entry, Gpu, Job, entry};

/// A tile of `groups` warpgroups with 64 rows each.
const fn tile(groups: u32, keys: u32, stages: u32, buffers: u32, resident: u32) -> Tile {
    Tile::new([4 * groups, 16], [1, keys], stages, buffers, resident)
}

/// Tuned on an H100.
const TABLE: &[Entry] = &[
    entry(64, 64, &[tile(1, 64, 3, 3, 3)]),
    entry(128, 64, &[tile(1, 64, 2, 2, 2)]),
    entry(256, 64, &[tile(1, 64, 2, 2, 1)]),
    entry(64, u64::MAX, &[tile(4, 64, 5, 3, 1)]),
    entry(128, u64::MAX, &[tile(3, 80, 3, 2, 1)]),
    entry(192, u64::MAX, &[tile(2, 112, 2, 1, 1)]),
    entry(256, u64::MAX, &[tile(2, 80, 2, 1, 1)]),
];

/// The backward kernel's rows are keys. Wide heads have two warpgroups for the same ones.
const BACKWARD_TABLE: &[Entry] = &[
    entry(64, u64::MAX, &[tile(2, 128, 2, 2, 1)]),
    entry(128, u64::MAX, &[tile(2, 64, 2, 2, 1)]),
    entry(256, u64::MAX, &[Tile::new([4, 16], [2, 64], 2, 1, 1)]),
];

/// The barriers and the items, which come before the tiles.
const CONTROL_BYTES: u32 = 1024;

/// The dynamic shared memory of a kernel.
pub(crate) fn shared_bytes(job: Job, tile: Tile) -> u32 {
    let [key_row, value_row] = job.row_bytes();
    let (own_row, streamed_row) = match job.backward {
        true => (tile.step * (key_row + value_row) + 4 * tile.keys, key_row + value_row + 8),
        false => (tile.step * key_row.max(value_row), key_row + value_row),
    };
    CONTROL_BYTES + u32::from(!job.backward) * tile.step * tile.rows() + tile.rows() * own_row + tile.stages * tile.keys * streamed_row
}

/// Whether the kernels can be compiled for a tile, with the registers that their sums need.
pub(super) fn is_valid(job: Job, tile: Tile) -> bool {
    let Tile { row_groups, group_rows, key_groups, keys, stages, step: buffers, resident } = tile;
    let groups = row_groups * key_groups / 4;
    let shaped = match job.backward {
        true => key_groups <= 2 && groups <= 3 && resident == 1 && [64, 128].contains(&keys),
        false => key_groups == 1 && (groups + 1) * resident <= 6 && keys % 16 == 0,
    };
    tile.is_plausible()
        && shaped
        && group_rows == 16
        && row_groups % 4 == 0
        && (2..=5).contains(&stages)
        && buffers <= 4
}

/// The tile for a demand, if one fits.
pub(super) fn choose(gpu: &Gpu, job: Job, demand: Demand) -> Option<Tile> {
    gpu.pick(if job.backward { BACKWARD_TABLE } else { TABLE }, job, demand, |tile| shared_bytes(job, tile))
}

/// Whether this family is expected to beat `mma`, whose decode kernel wastes less on few rows.
pub(super) fn is_faster(gpu: &Gpu, job: Job, demand: Demand) -> bool {
    job.backward || demand.rows > 16 && !demand.is_tiny(gpu.processors)
}
