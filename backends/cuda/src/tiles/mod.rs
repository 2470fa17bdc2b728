//! What a GPU offers, and the family and tile that each problem gets on it.

pub(crate) mod hopper;
pub(crate) mod mma;

use tilefold_core::plan::{Demand, Dispatch, Limits, Program, Target};
use tilefold_core::{DType, Error, Family, Operation, Problem, Result, Role, Stage, Tile};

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

/// What a tiled kernel has to do, whatever its tile.
#[derive(Clone, Copy)]
pub(crate) struct Job {
    pub backward: bool,
    pub head_dim: u32,
    pub value_dim: u32,
    pub biased: bool,
    pub quantised: bool,
    pub latent: bool,
}

/// The most columns of sums that fit a warp's registers.
const REGISTER_WIDTH: u32 = 256;

impl Job {
    fn width(self) -> u32 {
        self.head_dim.max(self.value_dim)
    }

    /// Whether `mma` runs it on `wide.cu`.
    pub fn is_wide(self) -> bool {
        !self.backward && (self.latent || self.width() > REGISTER_WIDTH)
    }

    /// The shared memory of a key, and of a value.
    fn row_bytes(self) -> [u32; 2] {
        [self.head_dim, self.value_dim].map(|dim| dim.div_ceil(64) * 128)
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

    /// The kernel families that it can run, fastest first.
    pub fn families(&self) -> Vec<Family> {
        let whole = self.architecture == 90 && self.shared_bytes >= Gpu::typical(90).shared_bytes;
        whole.then_some(Family::Hopper).into_iter().chain([Family::Mma]).collect()
    }

    /// The tiles among which the `hopper` family chooses for a forward pass with heads of this width.
    pub fn hopper_tiles(width: u32) -> impl Iterator<Item = Tile> {
        hopper::candidates(width).iter().map(|(tile, _)| *tile)
    }

    /// The launches of a problem on this GPU.
    pub fn program(&self, problem: &Problem) -> Result<Program> {
        self.check()?;
        if let Some(family) = problem.options().kernels.filter(|family| !self.families().contains(family)) {
            return Err(Error::lacks_family(&self.families(), family));
        }
        if problem.dtype() == DType::F32 && problem.operation().is_tiled() {
            return Err(Error::Unsupported("CUDA takes f16 and bf16; convert the inputs, or run f32 on wgpu".into()));
        }
        let limits = Limits {
            bindings: usize::MAX,
            binding_bytes: u64::MAX,
            workgroups: i32::MAX as u32,
            flops_per_processor: f64::INFINITY,
        };
        let job = Job {
            backward: problem.operation() == Operation::Backward,
            head_dim: problem.shape().head_dim as u32,
            value_dim: problem.shape().value_dim as u32,
            biased: problem.has(Role::Bias),
            quantised: problem.quantised().is_some(),
            latent: problem.options().latent.is_some(),
        };
        let (family, tile) = self.choose(problem, job)?;
        Program::new(
            problem,
            &Target {
                family,
                tile,
                redo: None,
                light: None,
                merges: if job.is_wide() { 0 } else { u32::MAX },
                dispatch: if family == Family::Hopper { Dispatch::Persistent } else { Dispatch::Ordered },
                value_width: if family == Family::Hopper { REGISTER_WIDTH } else { u32::MAX },
                slices: [0, job.width().div_ceil(REGISTER_WIDTH)],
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

    fn choose(&self, problem: &Problem, job: Job) -> Result<(Family, Tile)> {
        let objection = hopper::objection(job).filter(|_| problem.operation().is_tiled());
        if let (Some(Family::Hopper), Some(what)) = (problem.options().kernels, objection) {
            return Err(Error::Unsupported(format!("the `hopper` kernels do not take {what}; use `mma`")));
        }
        let demand = Demand::of(problem);
        // One tile has to serve every batch-invariant call, and this family's wide ones lose little on few rows.
        let wide = Demand { rows: demand.rows << u32::from(problem.options().batch_invariant), ..demand };
        let faster =
            self.families().contains(&Family::Hopper) && objection.is_none() && hopper::is_faster(self, job, wide);
        let family = problem.options().kernels.unwrap_or(if faster { Family::Hopper } else { Family::Mma });
        let job = if family == Family::Hopper { hopper::slice_of(job) } else { job };
        let tile = match (problem.options().tile, family) {
            (Some(tile), Family::Hopper) => (hopper::is_valid(job, tile)
                && self.blocks_that_fit(hopper::shared_bytes(job, tile)) >= tile.resident)
                .then_some(tile),
            (Some(tile), _) => {
                (mma::is_valid(job, tile) && mma::shared_bytes(job, tile) <= self.shared_bytes).then_some(tile)
            }
            (None, Family::Hopper) => hopper::choose(self, job, wide),
            (None, _) => Some(mma::choose(self, job, demand)),
        };
        let expected = format!("one that the `{family}` kernels can have, and that fits shared memory");
        Ok((family, tile.ok_or_else(|| Error::invalid("tile", problem.options().tile.unwrap_or_default(), expected))?))
    }

    /// How many blocks share a multiprocessor's memory. Each also takes 1 KiB for the system.
    fn blocks_that_fit(&self, bytes: u32) -> u32 {
        (self.shared_bytes + 1024) / (bytes + 1024)
    }
}
