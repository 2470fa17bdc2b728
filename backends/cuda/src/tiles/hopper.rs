//! The tiles of the `hopper` family.

use tilefold_core::Tile;
use tilefold_core::plan::Demand;

use super::{Gpu, Job, REGISTER_WIDTH};

/// A tile of `groups` warpgroups with 64 rows each.
const fn tile(groups: u32, keys: u32, stages: u32, buffers: u32, resident: u32) -> Tile {
    Tile::new([4 * groups, 16], [1, keys], stages, buffers, resident)
}

/// For heads up to a width: tiles, and their relative speeds on an H100 that they fill.
const TABLE: &[(u32, &[(Tile, f64)])] = &[
    (
        64,
        &[
            (tile(4, 64, 5, 3, 1), 1.0),
            (tile(3, 112, 4, 3, 1), 0.95),
            (tile(2, 48, 5, 3, 2), 0.8),
            (tile(2, 128, 4, 3, 1), 0.75),
            (tile(1, 48, 4, 3, 3), 0.7),
        ],
    ),
    (128, &[(tile(3, 80, 3, 2, 1), 1.0), (tile(2, 128, 2, 2, 1), 0.88), (tile(1, 64, 2, 2, 2), 0.65)]),
    (192, &[(tile(2, 80, 2, 2, 1), 1.0), (tile(1, 64, 3, 2, 1), 0.52)]),
    (256, &[(tile(2, 64, 2, 1, 1), 1.0), (tile(1, 64, 2, 2, 1), 0.52)]),
    // The rest have not been timed. Their values come a slice at a time.
    (384, &[(tile(2, 48, 2, 1, 1), 1.0), (tile(2, 32, 2, 1, 1), 0.8), (tile(1, 32, 3, 1, 1), 0.45)]),
    (u32::MAX, &[(tile(2, 32, 2, 1, 1), 1.0), (tile(1, 32, 2, 1, 1), 0.52)]),
];

/// The backward kernel's rows are keys, and wide heads have two warpgroups for the same ones. With many queries for each
/// tile of keys, a deeper ring gains more than having the next keys ready does.
const fn backward_tile(width: u32, queries: u64) -> Tile {
    match (width, queries) {
        (..=64, _) => tile(2, 128, 2, 2, 1),
        (..=128, ..12_000) => tile(2, 64, 2, 2, 1),
        (..=128, _) => tile(2, 64, 3, 1, 1),
        _ => Tile::new([4, 16], [2, 64], 2, 1, 1),
    }
}

/// A launch that merges takes about as long as this many pairs of a row and a key do on one multiprocessor.
const MERGE_PAIRS: f64 = 90e3;

/// The barriers and the items, which come before the tiles.
const CONTROL_BYTES: u32 = 1024;

/// The dynamic shared memory of a kernel.
pub(crate) fn shared_bytes(job: Job, tile: Tile) -> u32 {
    let [key_row, value_row] = job.row_bytes();
    let (own_row, streamed_row) = match job.backward {
        true => (tile.step * (key_row + value_row) + 4 * tile.keys, key_row + value_row + 8),
        false => (tile.step * key_row.max(value_row), key_row + value_row),
    };
    let (sights, bias) = (tile.step * tile.rows(), tile.rows() * tile.keys.div_ceil(64) * 128);
    CONTROL_BYTES
        + u32::from(!job.backward) * if job.biased { sights.next_multiple_of(128) + bias } else { sights }
        + tile.rows() * own_row
        + tile.stages * tile.keys * streamed_row
}

/// What keeps this family from a job.
pub(super) fn objection(job: Job) -> Option<&'static str> {
    match () {
        _ if job.quantised => Some("8-bit caches"),
        _ if job.backward && job.width() > REGISTER_WIDTH => Some("heads wider than 256 in a backward pass"),
        _ => None,
    }
}

/// What one launch does of a job, at most.
pub(super) fn slice_of(job: Job) -> Job {
    Job { value_dim: job.value_dim.min(REGISTER_WIDTH), ..job }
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

/// The forward tiles for heads of a width.
pub(super) fn candidates(width: u32) -> &'static [(Tile, f64)] {
    TABLE.iter().find(|(most, _)| width <= *most).map_or(&[], |(_, tiles)| tiles)
}

/// The tile that is expected to finish a demand soonest.
pub(super) fn choose(gpu: &Gpu, job: Job, demand: Demand) -> Option<Tile> {
    let width = job.width();
    if job.backward {
        return Some(backward_tile(width, demand.rows));
    }
    let time = |&(tile, speed): &(Tile, f64)| {
        let count = demand.units * demand.rows.div_ceil(tile.rows().into());
        let waves = count as f64 / f64::from(gpu.processors * tile.resident);
        let (triangle, partners) = (demand.band <= demand.rows, demand.keys > 640 && tile.resident == 1);
        let merge = MERGE_PAIRS / demand.keys.max(1) as f64;
        let (waves, merging) = match () {
            // Long runs of keys are split, and their partial results merged.
            _ if waves <= 0.25 && demand.keys > 1024 => (1.5 * waves, merge),
            // Partners halve each tile, or even out a triangle, whose longest tile otherwise takes twice the average.
            _ if partners && waves <= if triangle { 1.0 } else { 0.5 } => {
                (if triangle { 1.3 } else { 0.5 }, merge / 3.0)
            }
            _ if triangle => (waves.max(2.0), 0.0),
            _ => (waves.ceil(), 0.0),
        };
        waves * f64::from(tile.rows() * tile.resident) * demand.waste(&tile) / speed + merging
    };
    let fits = |(tile, _): &&(Tile, f64)| gpu.blocks_that_fit(shared_bytes(job, *tile)) >= tile.resident;
    candidates(width).iter().filter(fits).min_by(|a, b| time(a).total_cmp(&time(b))).map(|(tile, _)| *tile)
}

/// Whether this family is expected to beat `mma`, which starts sooner and streams long runs of keys better for few rows.
pub(super) fn is_faster(gpu: &Gpu, job: Job, demand: Demand) -> bool {
    let small = (demand.units * demand.rows).saturating_mul(demand.keys) < u64::from(gpu.processors) * 128 * 64;
    // Each slice of wide values reads the keys again.
    let few = if job.is_wide() {
        128
    } else if demand.keys < 512 {
        16
    } else {
        64
    };
    job.backward || !small && demand.rows > few
}
