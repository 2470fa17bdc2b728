//! The tiles of the `mma` family.

use tilefold_core::Tile;
use tilefold_core::plan::{BIAS_TILE, Demand};

use super::{Gpu, Job, REGISTER_WIDTH};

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
    entry(
        u32::MAX,
        u64::MAX,
        &[
            Tile::new([4, 16], [2, 32], 2, 32, 1),
            Tile::new([4, 16], [2, 16], 2, 16, 1),
            Tile::new([2, 16], [2, 16], 2, 16, 1),
            Tile::new([1, 16], [2, 16], 2, 16, 1),
        ],
    ),
];

/// For `wide.cu`, whose key groups divide the columns. These have not been timed.
const WIDE_TABLE: &[Entry] = &[
    entry(u32::MAX, 16, &[Tile::new([1, 16], [4, 32], 2, 32, 2), Tile::new([1, 16], [4, 16], 2, 16, 2)]),
    entry(
        u32::MAX,
        u64::MAX,
        &[
            Tile::new([2, 16], [4, 32], 2, 32, 1),
            Tile::new([2, 16], [4, 16], 2, 16, 1),
            Tile::new([1, 16], [4, 16], 2, 16, 1),
        ],
    ),
];

pub(crate) const BIAS_GRADIENT: Tile = Tile::new([BIAS_TILE / 16, 16], [1, BIAS_TILE], 1, BIAS_TILE, 1);
/// 128 elements of each query and key.
pub(crate) const BIAS_GRADIENT_BYTES: u32 = 2 * BIAS_TILE * 256;

/// The dynamic shared memory of a kernel.
pub(crate) fn shared_bytes(job: Job, tile: Tile) -> u32 {
    let [key_row, value_row] = job.row_bytes();
    if job.backward {
        let buffers = if job.width() > REGISTER_WIDTH && tile.keys <= 32 { 1 } else { 2 };
        let scores = buffers * tile.keys.div_ceil(64) * 128;
        return tile.rows() * (key_row + value_row + scores) + 2 * tile.keys * (key_row + value_row + 8);
    }
    if job.is_wide() {
        return tile.rows() * key_row.max(4 * tile.key_groups * tile.keys) + ring_bytes(job, tile);
    }
    // The rings and the queries, or what the output reuses them for.
    (tile.rows() * key_row + ring_bytes(job, tile)).max(tile.rows() * value_row)
}

fn ring_bytes(job: Job, tile: Tile) -> u32 {
    let row = |dim: u32| dim.div_ceil(if job.quantised { 128 } else { 64 }) * 128;
    tile.stages * tile.keys * (row(job.head_dim) + if job.latent { 0 } else { row(job.value_dim) })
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
        _ if job.is_wide() => key_groups >= 2 && stages >= 2 && group_rows == 16 && sweeps(keys),
        1 => stages >= 2 && group_rows % 16 == 0 && sweeps(keys),
        _ => {
            row_groups == 1
                && (group_rows == 8 || group_rows == 16 && stages >= 2)
                && keys % (16 * key_groups) == 0
                && sweeps(keys / key_groups)
                // Each warp leaves its sums in its ring.
                && key_groups * group_rows * 4 * (job.value_dim.next_multiple_of(16) + 8) <= ring_bytes(job, tile)
        }
    }
}

/// Many short sequences wait mostly for their first keys, so they get more blocks of fewer warps.
fn narrowed(gpu: &Gpu, tile: Tile, demand: Demand) -> Tile {
    let half = Tile { key_groups: tile.key_groups / 2, keys: tile.keys / 2, resident: 2 * tile.resident, ..tile };
    let (short, many) =
        (demand.keys <= 4 * u64::from(tile.keys), demand.units >= u64::from(gpu.processors * half.resident));
    if half.key_groups >= 2 && short && many { narrowed(gpu, half, demand) } else { tile }
}

/// The tile for a demand.
pub(super) fn choose(gpu: &Gpu, job: Job, mut demand: Demand) -> Tile {
    let bytes = |tile: Tile| shared_bytes(job, tile);
    if demand.is_tiny(gpu.processors) {
        demand.rows = demand.rows.min(8);
    }
    let table = if job.backward {
        BACKWARD_TABLE
    } else if job.is_wide() {
        WIDE_TABLE
    } else {
        TABLE
    };
    let entry = table.iter().find(|entry| job.width() <= entry.width && demand.rows <= entry.rows);
    // In decode, twice the keys of an 8-bit cache keep as many bytes on their way.
    let doubles = |tile: Tile| job.quantised && tile.key_groups > 1;
    let sized = |&tile: &Tile| Tile { keys: tile.keys << u32::from(doubles(tile)), ..tile };
    let mut fitting =
        entry.iter().flat_map(|entry| entry.tiles).map(sized).filter(|&tile| bytes(tile) <= gpu.shared_bytes);
    let suits = |tile: &Tile| demand.fills(tile, gpu.processors) && (tile.key_groups > 1 || demand.waste(tile) == 1.0);
    let busy = fitting.clone().find(|tile| job.backward || suits(tile));
    let tile = busy.or(fitting.next_back()).unwrap_or(if job.is_wide() {
        Tile { key_groups: 4, row_groups: 1, keys: 16, ..SMALLEST }
    } else {
        SMALLEST
    });
    let tile = if job.backward || job.is_wide() { tile } else { narrowed(gpu, tile, demand) };
    // One stage starts soonest. Where a processor runs many sequences in turn, a second hides each one's start.
    let deeper = Tile { stages: tile.stages.max(2), ..tile };
    let queued = demand.units > u64::from(gpu.processors * tile.resident);
    let tile = if queued && bytes(deeper) <= gpu.shared_bytes { deeper } else { tile };
    Tile { resident: tile.resident.min(gpu.blocks_that_fit(bytes(tile))), ..tile }
}
