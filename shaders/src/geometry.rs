//! How a tile maps onto threads and workgroup memory.

use serde::Serialize;
use tilefold_core::plan::{HELPER_THREADS, Variant};
use tilefold_core::{DType, Family, Tile};

/// The widths that a device's subgroups can have.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Subgroups {
    /// The narrowest.
    pub least: u32,
    /// The widest.
    pub most: u32,
}

/// What shaders may use beyond plain WGSL.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Abilities {
    /// Subgroup operations.
    pub subgroups: Option<Subgroups>,
    /// The side of the cooperative matrices that multiply f16 into f32: 8 or 16.
    pub matrix: Option<u32>,
    /// Whether matrices have to be loaded from arrays of scalars, as on Metal.
    pub scalar_arrays: bool,
    /// Whether the driver runs on the CPU. Mesa's needs minutes to compile unrolled matrix products, and takes
    /// subgroup barriers for workgroup ones, so that all subgroups have to pass the same ones.
    pub software: bool,
    /// Whether a kernel can have a ninth storage buffer, and one that is coherent across workgroups.
    pub coherent: bool,
    /// Whether a browser compiles the shaders.
    pub browser: bool,
}

/// The numbers that a kernel derives from its tile.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize)]
pub struct Geometry {
    /// Invocations in a workgroup.
    pub threads: u32,
    /// Workgroup memory, at most.
    pub workgroup_bytes: u32,
    /// Threads in one of the tile's groups, and their rows.
    lanes: u32,
    rows: u32,
    /// The side of the cooperative matrices, or 0.
    matrix: u32,
    /// `core`: runs of four elements that a thread has of a key and of a value.
    key_runs: u32,
    value_runs: u32,
    /// `core`: whether keys pass through workgroup memory, and how many teams' threads alternate.
    staged: bool,
    paired: u32,
    /// `core`: whether heads are too wide for that, so that all teams read the same keys from storage.
    direct: bool,
    /// `core`: how many runs of a key or value a thread loads at once, so that a team reads whole lines.
    pub(crate) joined: u32,
    /// `core`: whether a team talks through subgroup operations.
    shuffles: bool,
}

/// The item, a few flags, and alignment.
const SMALL_BYTES: u32 = 160;

/// The widest head whose tiles `core` stages.
const WIDEST_STAGED: u32 = 256;

/// The backward pass stages each column's lse and delta.
fn numbers(tile: Tile, slices: u32) -> u32 {
    slices.min(1) * (8 * tile.keys + 16)
}

impl Geometry {
    /// The threads that share a row of `dim` elements in the `core` family.
    pub fn team_lanes(dim: u32, rows: u32, step: u32) -> u32 {
        dim.div_ceil(step).next_power_of_two().max(rows)
    }

    /// The geometry of a kernel, or `None` if its family cannot have this tile.
    pub fn new(family: Family, variant: &Variant, abilities: &Abilities) -> Option<Self> {
        match family {
            _ if variant.tile == Tile::default() => Some(Geometry { threads: HELPER_THREADS, ..Geometry::default() }),
            _ if !variant.tile.is_plausible() => None,
            Family::Matrix => Self::of_matrix(variant, abilities),
            _ => Self::of_core(variant, abilities),
        }
    }

    pub(crate) fn for_dtype(self, dtype: DType) -> Self {
        Geometry { joined: self.joined.min(4 / dtype.size() as u32), ..self }
    }

    fn of_core(&Variant { tile, head_dim, value_dim, slices, .. }: &Variant, abilities: &Abilities) -> Option<Self> {
        let (rows, staged) = (tile.group_rows, tile.key_groups == 1);
        let lanes = Self::team_lanes(head_dim.max(value_dim), rows, tile.step);
        let threads = tile.row_groups * tile.key_groups * lanes;
        let direct = staged && head_dim.max(value_dim) > WIDEST_STAGED;
        let paired = if staged && !direct && tile.row_groups % 2 == 0 { 2 } else { 1 };
        let shuffles =
            abilities.subgroups.is_some_and(|widths| lanes * paired <= widths.least && threads % widths.most == 0);
        let [key_runs, value_runs] = [head_dim, value_dim].map(|dim| dim.div_ceil(4 * lanes));
        let tiles = if staged && !direct { tile.keys * (key_runs + value_runs) * lanes * 16 } else { 0 };
        let mail = threads * (u32::from(!shuffles || !staged) * rows * 16 + u32::from(!shuffles) * 20);
        let workgroup_bytes = tiles + mail + numbers(tile, slices) + SMALL_BYTES;
        let whole_steps = if staged {
            tile.keys % 4 == 0
        } else {
            tile.keys == 4 * tile.key_groups && slices == 0 && value_runs <= 4 && threads % 4 == 0
        };
        (whole_steps && [1, 2, 4, 8].contains(&rows) && lanes <= 64).then_some(Geometry {
            threads,
            workgroup_bytes,
            lanes,
            rows,
            matrix: 0,
            key_runs,
            value_runs,
            staged,
            paired,
            direct,
            joined: if staged { 1 } else { 1 << (key_runs | value_runs | 4).trailing_zeros() },
            shuffles,
        })
    }

    fn of_matrix(&Variant { tile, head_dim, value_dim, slices, .. }: &Variant, abilities: &Abilities) -> Option<Self> {
        let (matrix, widths, rows) = (abilities.matrix?, abilities.subgroups?, tile.group_rows);
        let lanes = widths.least;
        let staged =
            tile.keys * (((head_dim.next_multiple_of(matrix) + value_dim.next_multiple_of(matrix)) / 8) | 1) * 16;
        let scratch = tile.row_groups * ((1 + slices.min(1)) * rows * tile.step + 8 * matrix) * 6;
        let valid = widths.least == widths.most
            && tile.key_groups == 1
            && [rows, tile.step].iter().all(|length| length.is_power_of_two() && *length >= matrix)
            && tile.keys % tile.step == 0
            && tile.keys / tile.step <= 16
            && (slices == 0 || tile.keys <= tile.row_groups * lanes)
            && rows <= lanes
            && lanes <= 8 * rows
            && rows * tile.step / 8 >= lanes
            && tile.step / 4 <= lanes;
        let (threads, workgroup_bytes) =
            (tile.row_groups * lanes, staged + scratch + numbers(tile, slices) + SMALL_BYTES);
        valid.then_some(Geometry { threads, workgroup_bytes, lanes, rows, matrix, ..Geometry::default() })
    }
}
