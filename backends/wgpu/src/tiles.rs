//! The family and the tile that each problem gets. Tuned on an H100.

use tilefold_core::plan::{Demand, Dispatch, Launch, Limits, Program, Target, Variant};
use tilefold_core::{DType, Error, Family, Operation, Problem, Result, Stage, Tile};
use tilefold_shaders::{Geometry, Key};

use crate::Profile;

/// With at most this many rows, attention is bound by memory and the matrix unit has nothing to add.
const FEW_ROWS: u64 = 8;
/// With more parts than this, a merge is quicker in a dispatch of its own.
const FUSED_PARTS: u32 = 72;
/// `matrix` holds whole heads in registers up to this width. Beyond it, its forward pass takes values a slice at a time.
const MATRIX_WIDTH: u32 = 256;
/// How much faster than `core` a watchdog may assume `matrix` to be.
const MATRIX_SPEED: f64 = 4.0;

const fn matrix(rows: [u32; 2], keys: u32, stages: u32, resident: u32) -> Tile {
    Tile::new(rows, [1, keys], stages, 16, resident)
}

/// Matrix tiles for heads up to a width. Under Vulkan, all the workgroups on a multiprocessor share 48 KiB.
const NVIDIA_TILES: &[(u32, &[Tile])] = &[
    (64, &[matrix([8, 32], 64, 2, 1), matrix([4, 32], 32, 2, 2), matrix([4, 16], 32, 2, 2), matrix([2, 16], 64, 2, 2)]),
    (
        128,
        &[matrix([8, 32], 32, 1, 1), matrix([8, 16], 32, 2, 1), matrix([4, 16], 64, 2, 1), matrix([2, 16], 32, 2, 2)],
    ),
    (u32::MAX, &[matrix([8, 16], 16, 1, 1), matrix([4, 16], 16, 1, 1)]),
];
const OTHER_TILES: &[Tile] =
    &[matrix([4, 16], 32, 1, 2), matrix([4, 16], 16, 1, 2), matrix([2, 16], 32, 1, 2), matrix([2, 16], 16, 1, 2)];
const BACKWARD_TILES: &[Tile] = &[
    matrix([8, 16], 64, 1, 1),
    matrix([8, 16], 32, 1, 1),
    matrix([8, 16], 16, 1, 1),
    matrix([4, 16], 32, 1, 1),
    matrix([4, 16], 16, 1, 1),
    matrix([2, 16], 16, 1, 1),
];
/// A software driver's compile time grows steeply with each lane's share of a tile.
const SOFTWARE_TILES: &[Tile] = &[matrix([8, 8], 32, 2, 1), matrix([8, 8], 16, 1, 1)];

/// What a tile is chosen for.
struct Request<'a> {
    profile: &'a Profile,
    demand: Demand,
    variant: Variant,
}

impl Request<'_> {
    fn dim(&self) -> u32 {
        self.variant.head_dim.max(self.variant.value_dim)
    }

    /// The most elements of a value that one forward pass takes.
    fn value_width(&self, family: Family) -> u32 {
        match family {
            Family::Matrix if self.variant.head_dim > MATRIX_WIDTH => MATRIX_WIDTH / 2,
            Family::Matrix => MATRIX_WIDTH,
            _ => u32::MAX,
        }
    }

    fn fits(&self, family: Family, tile: Tile) -> bool {
        let limits = &self.profile.limits;
        let value_dim = self.variant.value_dim.min(self.value_width(family));
        Geometry::new(family, &Variant { tile, value_dim, ..self.variant }, &self.profile.abilities).is_some_and(
            |geometry| {
                geometry.workgroup_bytes <= limits.max_compute_workgroup_storage_size
                    && geometry.threads
                        <= limits.max_compute_invocations_per_workgroup.min(limits.max_compute_workgroup_size_x)
            },
        )
    }

    /// The first tile that fits the device, is not mostly empty and keeps the device busy; else the last that fits.
    fn pick(&self, family: Family, tiles: impl IntoIterator<Item = Tile>) -> Option<Tile> {
        let mut fitting: Vec<Tile> = tiles.into_iter().filter(|&tile| self.fits(family, tile)).collect();
        fitting.dedup_by_key(|tile| tile.rows());
        let suits = |tile: &&Tile| {
            // A tile's work on a mask's edge is half wasted.
            let most = self.demand.rows.min(self.demand.band / 8);
            u64::from(tile.rows()) < 2 * most
                && self.demand.waste(tile) == 1.0
                && self.demand.fills(tile, self.profile.processors)
        };
        fitting.iter().find(suits).or(fitting.last()).copied()
    }

    fn is_backward(&self) -> bool {
        self.variant.slices > 0
    }

    /// Whether so few rows share the keys that each team had better read its own.
    fn has_few_rows(&self) -> bool {
        self.demand.rows <= FEW_ROWS && !self.is_backward()
    }

    fn core(&self) -> Option<Tile> {
        let (rows, resident) = if self.profile.many_registers { (4, 2) } else { (2, 4) };
        // The backward pass holds twice as much of each row.
        let rows = rows >> u32::from(self.is_backward());
        // No team is wider than 32 threads, so that it can talk through a subgroup.
        let step = self.dim().div_ceil(32).next_multiple_of(4).max(16);
        if self.has_few_rows() {
            let rows = (self.demand.rows as u32).next_power_of_two().min(rows);
            let row_groups = (self.demand.rows as u32).div_ceil(rows).next_power_of_two();
            let key_groups = (128 / Geometry::team_lanes(self.dim(), rows, step) / row_groups).clamp(2, 32);
            return self
                .pick(Family::Core, [Tile::new([row_groups, rows], [key_groups, 4 * key_groups], 1, step, resident)]);
        }
        let lanes = Geometry::team_lanes(self.dim(), rows, step);
        let most_keys = 2048 / self.dim().next_power_of_two().min(256);
        let tile =
            |threads: u32, keys: u32| Tile::new([threads / lanes, rows], [1, keys], 1, step, resident * 128 / threads);
        self.pick(
            Family::Core,
            [128, 64].into_iter().flat_map(|threads| [16, 8, 4].map(|keys| tile(threads, keys.min(most_keys)))),
        )
    }

    fn matrix(&self) -> Option<Tile> {
        let (side, lanes) = (self.profile.abilities.matrix?, self.profile.abilities.subgroups?.least);
        let table = match () {
            _ if self.profile.abilities.software => SOFTWARE_TILES,
            _ if self.is_backward() => BACKWARD_TILES,
            _ if self.profile.many_registers => NVIDIA_TILES.iter().find(|(dim, _)| self.dim() <= *dim)?.1,
            _ => OTHER_TILES,
        };
        self.pick(
            Family::Matrix,
            table.iter().map(|tile| Tile { group_rows: tile.group_rows.min(lanes).max(side), ..*tile }),
        )
    }
}

impl Profile {
    /// The kernel families that the device can run, fastest first.
    pub fn families(&self) -> Vec<Family> {
        self.abilities.matrix.map(|_| Family::Matrix).into_iter().chain([Family::Core]).collect()
    }

    /// The WGSL of each launch of a problem on this device.
    pub fn shaders(&self, problem: &Problem) -> Result<Vec<String>> {
        let program = self.program(problem)?;
        program
            .stage(Stage::All)
            .iter()
            .map(|launch| Key::new(launch, program.choice().family, self.abilities).render())
            .collect()
    }

    /// The launches of a problem on this device.
    pub fn program(&self, problem: &Problem) -> Result<Program> {
        let (shape, options) = (problem.shape(), problem.options());
        if let Some(family) = options.kernels.filter(|family| !self.families().contains(family)) {
            return Err(Error::lacks_family(&self.families(), family));
        }
        let variant = Variant {
            head_dim: shape.head_dim as u32,
            value_dim: shape.value_dim as u32,
            slices: (problem.operation() == Operation::Backward).into(),
            ..Variant::default()
        };
        let request = Request { profile: self, demand: Demand::of(problem), variant };
        let (family, tile) = choose(&request, problem)?;
        // The gradients of the widest heads do not fit in registers beside their inputs.
        let slices = if family == Family::Matrix && request.dim() > 128 { [2, 4] } else { [1, 1] };
        let declines = family == Family::Matrix && problem.dtype() == DType::Bf16;
        let exact = Request {
            demand: Demand { rows: tile.rows().into(), keys: 0, band: u64::MAX, units: u32::MAX.into(), block: None },
            ..request
        };
        let decode = Request { demand: Demand { rows: shape.group() as u64, ..request.demand }, ..request };
        let mixed = shape.packed
            && shape.is_cached()
            && shape.batch > 2
            && !options.batch_invariant
            && options.kernels != Some(Family::Matrix);
        let light = decode.core().filter(|_| mixed && decode.has_few_rows() && !request.has_few_rows());
        let limits = Limits {
            bindings: self.limits.max_storage_buffers_per_shader_stage as usize,
            // Kernels index elements with 32 bits.
            binding_bytes: self.limits.max_storage_buffer_binding_size.min(self.limits.max_buffer_size).min(1 << 32),
            workgroups: self.limits.max_compute_workgroups_per_dimension.min(1 << 30),
            flops_per_processor: self.flops_per_processor * if family == Family::Matrix { MATRIX_SPEED } else { 1.0 },
        };
        let redo = declines.then(|| exact.core().ok_or_else(no_tile)).transpose()?;
        let program = Program::new(
            problem,
            &Target {
                family,
                tile,
                redo,
                light,
                merges: if self.abilities.coherent { FUSED_PARTS } else { 0 },
                dispatch: Dispatch::Unordered,
                value_width: request.value_width(family),
                slices,
                processors: self.processors,
                limits,
            },
        )?;
        let bound = |launch: &Launch| launch.operands.iter().filter(|operand| !operand.stashed).count() as u64;
        let most = program.stage(Stage::All).iter().map(bound).max().unwrap_or(0);
        Error::check_limit("the number of storage buffers that one kernel binds", most, limits.bindings as u64)?;
        Ok(program)
    }
}

fn no_tile() -> Error {
    Error::Unsupported("no tile of these kernels fits this device's workgroup limits at this head dimension".into())
}

fn choose(request: &Request, problem: &Problem) -> Result<(Family, Tile)> {
    let options = problem.options();
    let objection = match problem.dtype() {
        _ if !problem.operation().is_tiled() => None,
        DType::F32 => Some("f32, which the matrix unit would narrow"),
        DType::Bf16 if options.batch_invariant => Some("bf16 in batch-invariant mode"),
        _ if request.is_backward() && request.dim() > MATRIX_WIDTH => Some("heads wider than 256 in a backward pass"),
        _ => None,
    };
    // Each slice of the values would read the keys again.
    let rereads = request.dim() > MATRIX_WIDTH && request.demand.rows <= 4 * FEW_ROWS;
    let matrix = match (options.kernels, objection) {
        (Some(Family::Matrix), Some(what)) => {
            return Err(Error::Unsupported(format!("the `matrix` kernels do not take {what}; use `core`")));
        }
        (Some(Family::Matrix), None) => Some(request.matrix().ok_or_else(no_tile)?),
        (None, None) if !request.has_few_rows() && !rereads && !request.profile.abilities.software => request.matrix(),
        _ => None,
    };
    let family = if matrix.is_some() { Family::Matrix } else { Family::Core };
    match options.tile {
        Some(tile) if request.fits(family, tile) && tile.is_plausible() => Ok((family, tile)),
        Some(tile) => {
            Err(Error::invalid("tile", tile, format!("one that the `{family}` kernels can have on this device")))
        }
        None => Ok((family, matrix.or_else(|| request.core()).ok_or_else(no_tile)?)),
    }
}
