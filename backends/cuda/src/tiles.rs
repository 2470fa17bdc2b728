//! What a GPU offers, and the tile that each problem gets on it.

use tilefold_core::plan::{Demand, Limits, Program, Target};
use tilefold_core::{DType, Error, Family, Operation, Problem, Result, Stage, Tile};

use crate::source::Key;

/// The facts about an NVIDIA GPU that plans depend on.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Gpu {
    /// The compute capability, as in 90 for sm_90.
    pub architecture: u32,
    /// Multiprocessors.
    pub processors: u32,
    /// The most shared memory that a block can have.
    pub shared_bytes: u32,
}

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

/// The dynamic shared memory of a tiled kernel.
pub(crate) fn shared_bytes(backward: bool, tile: Tile, head_dim: u32, value_dim: u32) -> u32 {
    let (key_row, value_row) = (head_dim.div_ceil(64) * 128, value_dim.div_ceil(64) * 128);
    if backward {
        let scores = tile.keys.div_ceil(64) * 128;
        return tile.rows() * (key_row + value_row + 2 * scores) + 2 * tile.keys * (key_row + value_row + 8);
    }
    // The rings and the queries, or what the output reuses them for.
    (tile.rows() * key_row + tile.stages * tile.keys * (key_row + value_row)).max(tile.rows() * value_row)
}

/// Whether the kernels can be compiled for a tile.
fn is_valid(backward: bool, tile: Tile) -> bool {
    let Tile { row_groups, group_rows, key_groups, keys, stages, step, .. } = tile;
    if !tile.is_plausible() || row_groups * key_groups > 30 || step % 16 != 0 {
        return false;
    }
    let sweeps = |keys: u32| keys.is_multiple_of(16) && keys <= 128 && keys.is_multiple_of(step.min(keys));
    match key_groups {
        _ if backward => {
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

impl Gpu {
    /// A typical GPU of an architecture, for compiling without one.
    pub fn typical(architecture: u32) -> Self {
        let (processors, kib) = match architecture {
            80 => (108, 163),
            87 => (16, 163),
            90 => (132, 227),
            100..120 => (148, 227),
            _ => (84, 99),
        };
        Gpu { architecture, processors, shared_bytes: kib << 10 }
    }

    pub(crate) fn check(&self) -> Result<()> {
        if self.architecture < 80 {
            let found = self.architecture;
            return Err(Error::Unsupported(format!("the CUDA kernels need sm_80 or later, not sm_{found}; use wgpu")));
        }
        Ok(())
    }

    /// The launches of a problem on this GPU.
    pub fn program(&self, problem: &Problem) -> Result<Program> {
        self.check()?;
        if let Some(family) = problem.options().kernels.filter(|&family| family != Family::Mma) {
            return Err(Error::Unsupported(format!("the CUDA backend has the `mma` kernels, not `{family}`")));
        }
        if problem.dtype() == DType::F32 && problem.operation().is_tiled() {
            return Err(Error::Unsupported("CUDA takes f16 and bf16; convert the inputs, or run f32 on wgpu".into()));
        }
        let limits =
            Limits { binding_bytes: u64::MAX, workgroups: i32::MAX as u32, flops_per_processor: f64::INFINITY };
        let tile = self.tile(problem)?;
        Program::new(
            problem,
            &Target {
                family: Family::Mma,
                tile,
                redo: None,
                light: None,
                merges: u32::MAX,
                slices: None,
                processors: self.processors,
                limits,
            },
        )
    }

    /// The most dynamic shared memory that a block of a problem's kernels takes.
    pub fn shared_bytes_of(&self, problem: &Problem) -> Result<u32> {
        Ok(self
            .program(problem)?
            .stage(Stage::All)
            .iter()
            .map(|launch| Key::of(launch).shared_bytes())
            .max()
            .unwrap_or(0))
    }

    fn tile(&self, problem: &Problem) -> Result<Tile> {
        let (head_dim, value_dim) = (problem.shape().head_dim as u32, problem.shape().value_dim as u32);
        let backward = problem.operation() == Operation::Backward;
        let bytes = |tile: Tile| shared_bytes(backward, tile, head_dim, value_dim);
        if let Some(tile) = problem.options().tile {
            let valid = is_valid(backward, tile) && bytes(tile) <= self.shared_bytes;
            let expected = "one that the `mma` kernels can have, and that fits shared memory";
            return valid.then_some(tile).ok_or_else(|| Error::invalid("tile", tile, expected));
        }
        let mut demand = Demand::of(problem);
        // A problem so small that only latency counts is spread as thinly as it can be.
        if demand.units * demand.rows.div_ceil(8) * demand.keys.max(64) <= u64::from(self.processors) * 128 {
            demand.rows = demand.rows.min(8);
        }
        let entry = if backward { BACKWARD_TABLE } else { TABLE }
            .iter()
            .find(|entry| head_dim.max(value_dim) <= entry.width && demand.rows <= entry.rows);
        let fitting: Vec<_> =
            entry.iter().flat_map(|entry| entry.tiles).filter(|&&tile| bytes(tile) <= self.shared_bytes).collect();
        let busy = fitting.iter().find(|tile| backward || demand.fills(tile, self.processors));
        let tile = busy.or(fitting.last()).map_or(SMALLEST, |tile| **tile);
        // One stage starts soonest. Where a processor runs many sequences in turn, a second hides each one's start.
        let deeper = Tile { stages: tile.stages.max(2), ..tile };
        let queued = demand.units > u64::from(self.processors * tile.resident);
        let tile = if queued && bytes(deeper) <= self.shared_bytes { deeper } else { tile };
        // Each resident block also takes 1 KiB for the system.
        Ok(Tile { resident: tile.resident.min((self.shared_bytes + 1024) / (bytes(tile) + 1024)), ..tile })
    }
}
