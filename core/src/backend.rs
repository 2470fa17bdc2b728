//! What a GPU API has to provide.

use std::fmt;

use crate::{Error, Family, Problem, Result, Tensors, Tile};

/// Turns problems into plans, and enqueues plans on the caller's memory and queue.
///
/// Enqueueing copies no tensor, allocates no device memory, submits nothing and waits for nothing.
pub trait Backend {
    /// Borrowed device memory. Layouts' offsets count from its start.
    type Memory<'a>: Copy;
    /// Where work goes: a command encoder or a stream.
    type Queue<'a>;
    /// Compiled kernels and their launches, good for any memory with the problem's layouts.
    type Plan: AsRef<Choice>;

    /// The kernel families that this device can run, fastest first.
    fn families(&self) -> Vec<Family>;

    /// Chooses and compiles the kernels for a problem.
    fn plan(&self, problem: &Problem) -> Result<Self::Plan>;

    /// Enqueues a stage of a plan. `workspace` needs [`Choice::workspace_bytes`] bytes, with any contents; calls that
    /// may overlap in time need a workspace each.
    fn enqueue(
        &self,
        plan: &Self::Plan,
        stage: Stage,
        tensors: &Tensors<Self::Memory<'_>>,
        workspace: Option<Self::Memory<'_>>,
        queue: Self::Queue<'_>,
    ) -> Result<()>;
}

/// Which part of a plan to enqueue.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Stage {
    /// Everything.
    #[default]
    All,
    /// Only checking the lengths and page tables, reading a boolean mask, and dividing the work, on the device. The
    /// result stays in the workspace, so a model does this once a step for all its layers.
    Prepare,
    /// Only the arithmetic, on the lengths, pages and mask that this plan last prepared in the same workspace.
    Compute,
}

/// What a plan runs.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Choice {
    /// The kernel family.
    pub family: Family,
    /// The main kernel's tile, where the operation has one.
    pub tile: Option<Tile>,
    /// Kernel launches in the compute stage.
    pub launches: usize,
    /// Kernel launches in the prepare stage.
    pub preparations: usize,
    /// Scratch memory that a call needs.
    pub workspace_bytes: u64,
}

impl Choice {
    /// The CPU reference, which launches nothing.
    pub const REFERENCE: Choice =
        Choice { family: Family::Reference, tile: None, launches: 0, preparations: 0, workspace_bytes: 0 };

    /// Refuses a workspace of `bytes` bytes, or none, if the plan needs more.
    pub fn check_workspace(&self, bytes: Option<u64>) -> Result<()> {
        if bytes.unwrap_or(0) < self.workspace_bytes {
            let found = bytes.map_or("nothing".into(), |bytes| format!("{bytes} bytes"));
            return Err(Error::invalid("workspace", found, format!("at least {} bytes", self.workspace_bytes)));
        }
        Ok(())
    }
}

impl fmt::Display for Choice {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self.tile {
            Some(tile) => f.pad(&format!("{} {tile}", self.family)),
            None => self.family.fmt(f),
        }
    }
}
