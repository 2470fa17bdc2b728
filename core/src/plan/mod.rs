//! From a problem to a list of kernel launches, for backends.
//!
//! Planning is pure and works from upper bounds. A backend describes its tile and limits in a [`Target`], gets a
//! [`Program`], and only has to compile each launch's kernel and bind its operands.

mod abi;
mod backward;
mod builder;
mod cache;
mod forward;
mod launch;
mod mask;
mod region;
mod schedule;
mod sweep;

pub use abi::{Field, Params, STRUCTS, constants};
pub use launch::{Kernel, Launch, Operand, Pattern, Placement, Source, Variant};

use crate::{Choice, Family, Operation, Problem, Result, Stage, Tile};

/// Threads in a workgroup of every kernel that has no tile.
pub const HELPER_THREADS: u32 = 256;

/// The most operands that a kernel has.
pub const MOST_OPERANDS: usize = 12;

/// The queries, and the keys, in a workgroup's tile of a bias's gradient.
pub const BIAS_TILE: u32 = 64;

/// What one launch may not exceed.
#[derive(Clone, Copy, Debug)]
pub struct Limits {
    /// The bytes of one buffer that a kernel can see.
    pub binding_bytes: u64,
    /// Bindings.
    pub bindings: usize,
    /// Workgroups.
    pub workgroups: u32,
    /// Arithmetic on each multiprocessor, so that no watchdog fires.
    pub flops_per_processor: f64,
}

/// How the workgroups of a tiled kernel come by their items.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Dispatch {
    /// Each has one, and none can wait for another.
    Unordered,
    /// Each has one, and they start in order. So workgroups after the last item can merge the partial results.
    Ordered,
    /// As many as fit the device take one item after another, and then merge the partial results.
    Persistent,
}

/// The device and the main kernel that a problem is planned for.
#[derive(Clone, Copy, Debug)]
pub struct Target {
    /// The main kernel's family.
    pub family: Family,
    /// The main kernel's tile.
    pub tile: Tile,
    /// For a main kernel that can decline a tile: the tile of the exact kernel that then redoes it.
    pub redo: Option<Tile>,
    /// For a serving batch that mixes long chunks with single tokens: the tile of a plain kernel, which then takes the
    /// sequences that fit it, in launches of its own.
    pub light: Option<Tile>,
    /// Up to how many parts of a listed tile with key groups the forward kernel is to merge itself.
    pub merges: u32,
    /// How the main kernel's workgroups get their items.
    pub dispatch: Dispatch,
    /// The most elements of a value that the forward kernel can take. Wider values take several passes.
    pub value_width: u32,
    /// In how many slices of their columns the backward pass computes dQ, and dK and dV. With no slices of its own, dQ is
    /// summed in the passes for the other two.
    pub slices: [u32; 2],
    /// Multiprocessors.
    pub processors: u32,
    /// The limits of a launch.
    pub limits: Limits,
}

/// The launches of a problem, in order. `L` is a [`Launch`], or what a backend has compiled it to.
#[derive(Clone, Debug)]
pub struct Program<L = Launch> {
    prepare: usize,
    launches: Vec<L>,
    choice: Choice,
}

impl Program {
    /// Plans a problem.
    pub fn new(problem: &Problem, target: &Target) -> Result<Self> {
        let mut builder = builder::Builder::new(problem, target);
        match problem.operation() {
            Operation::Forward => forward::attend(&mut builder)?,
            Operation::Backward => backward::differentiate(&mut builder)?,
            Operation::Merge => forward::combine(&mut builder)?,
            Operation::WriteCache => cache::write(&mut builder)?,
            Operation::CopyPages => cache::copy(&mut builder)?,
        }
        Ok(builder.finish())
    }
}

impl<L> Program<L> {
    /// The launches of a stage.
    pub fn stage(&self, stage: Stage) -> &[L] {
        match stage {
            Stage::All => &self.launches,
            Stage::Prepare => &self.launches[..self.prepare],
            Stage::Compute => &self.launches[self.prepare..],
        }
    }

    /// What it runs.
    pub fn choice(&self) -> &Choice {
        &self.choice
    }

    /// The same program with each launch compiled.
    pub fn compile<M>(self, compile: impl FnMut(L) -> Result<M>) -> Result<Program<M>> {
        let launches = self.launches.into_iter().map(compile).collect::<Result<_>>()?;
        Ok(Program { prepare: self.prepare, launches, choice: self.choice })
    }
}

/// How much work a problem is expected to hold, from which a backend picks a tile.
#[derive(Clone, Copy, Debug)]
pub struct Demand {
    /// Rows of a typical sequence and KV head: its queries times the query heads that share the KV head.
    pub rows: u64,
    /// Keys that a typical row sees at most.
    pub keys: u64,
    /// Under a mask, the keys that a row sees at most, counted in rows: times the query heads that share a KV head.
    pub band: u64,
    /// Pairs of a sequence and a KV head.
    pub units: u64,
    /// The rows and the keys of a block that a mask hides or shows as one.
    pub block: Option<[u64; 2]>,
}

impl Demand {
    /// The demand of a problem. In batch-invariant mode it is fixed, so that every call gets the same tile.
    pub fn of(problem: &Problem) -> Self {
        let (shape, options) = (problem.shape(), problem.options());
        if options.batch_invariant {
            return Demand { rows: 64, keys: 4096, band: u64::MAX, units: 4096, block: None };
        }
        let (batch, total) = (shape.batch.max(1), shape.total_queries());
        // A serving batch is mostly single tokens, so what is left over may well be one long chunk.
        let likely = if shape.packed && shape.is_cached() { (total + 1).saturating_sub(batch) } else { total / batch };
        let queries = options.max_query_len.map_or(likely, |most| most.min(likely)).max(1);
        let keys = if shape.packed && !shape.is_cached() { shape.keys / batch } else { sweep::most_keys(problem) };
        let masked = options.reach() != Default::default();
        let seen = options.reach().left.map_or(keys as u64, |left| u64::from(left).min(keys as u64));
        let sharers = if forward::shares_prefixes(problem) { batch } else { 1 };
        Demand {
            rows: (queries * sharers * shape.group()) as u64,
            keys: keys as u64,
            band: if masked { seen * shape.group() as u64 } else { u64::MAX },
            units: (total.div_ceil(queries * sharers).max(1) * shape.kv_heads) as u64,
            block: options.block_size.map(|[queries, keys]| match problem.operation() {
                Operation::Backward => [keys.into(), queries.into()],
                _ if mask::parts_heads(problem) => [queries.into(), keys.into()],
                _ => [u64::from(queries) * shape.group() as u64, keys.into()],
            }),
        }
    }

    /// How many times the work of a lone block it takes to cover one with this tile.
    pub fn waste(&self, tile: &Tile) -> f64 {
        let along = |block: u64, tile: u32| match u64::from(tile) {
            tile if block.is_multiple_of(tile) => 1.0,
            tile => (tile + if tile.is_multiple_of(block) { 0 } else { block }) as f64 / block as f64,
        };
        self.block.map_or(1.0, |[rows, keys]| along(rows, tile.rows()) * along(keys, tile.keys))
    }

    /// Whether the problem is so small that only latency counts, so that it is best spread as thinly as it can be.
    pub fn is_tiny(&self, processors: u32) -> bool {
        self.units * self.rows.div_ceil(8) * self.keys.max(64) <= u64::from(processors) * 128
    }

    /// Whether the problem keeps a device busy with this tile, if need be by splitting long runs of keys.
    pub fn fills(&self, tile: &Tile, processors: u32) -> bool {
        let tiles = self.units * self.rows.div_ceil(tile.rows().into());
        tile.rows() <= sweep::NARROW_ROWS
            || tiles * (self.keys / 1024).max(1) * 8 >= u64::from(processors * tile.resident) * 7
    }
}
