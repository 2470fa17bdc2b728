//! One kernel launch, in terms that both backends understand.

use std::ops::Range;

use serde::Serialize;

use super::Params;
use crate::{DType, Role, Tile};

/// A kernel that every backend has.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Kernel {
    /// Checks each sequence's pages and copies them into the workspace.
    Pages,
    /// Checks the lengths and writes the work list.
    Schedule,
    /// Attention on one tile, in the target's family.
    Attend,
    /// Merges the partial results of split tiles.
    Merge,
    /// Merges two states that the caller holds.
    Combine,
    /// Moves rows into or out of a cache.
    Place(Placement),
    /// Writes each query row's statistics for the backward pass.
    Delta,
    /// The gradients of one tile, in the target's family.
    Gradient,
    /// Adds up the partial gradients of split tiles.
    Sum,
    /// Turns the sums of a fused backward pass into dQ.
    FinishDq,
    /// The gradient of the sinks.
    SinkGradient,
    /// The gradient of one tile of the bias.
    BiasGradient,
    /// Turns a boolean mask into bits.
    PackMask,
    /// Finds the tiles that those bits hide altogether, and those that they show altogether.
    SurveyMask,
    /// Copies a small tensor into the workspace, for a kernel that has no binding left for it.
    Stash,
}

/// What the bits of a mask stand for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Pattern {
    /// A query and a key.
    Elements,
    /// A block of those.
    Blocks,
    /// A query, and the key of one of the queries.
    Tree,
}

/// Where [`Kernel::Place`] puts each row.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Placement {
    /// After its sequence's cached tokens, rotated if there are tables.
    Append,
    /// At the same index, rotated.
    Rotate,
    /// At its slot.
    Slots,
    /// From the first page of each pair, one after another.
    Gather,
    /// Into the second page of each pair.
    Scatter,
}

impl Kernel {
    /// The names of the kernel's operands in order, the optional ones included.
    pub fn operands(self) -> &'static [&'static str] {
        match self {
            Kernel::Pages => &[
                "cu_seqlens_q",
                "cu_seqlens_k",
                "cache_seqlens",
                "cache_batch_idx",
                "cache_leftpad",
                "records",
                "block_table",
                "pages",
            ],
            Kernel::Schedule => &[
                "cu_seqlens_q",
                "cu_seqlens_k",
                "cache_seqlens",
                "cache_batch_idx",
                "cache_leftpad",
                "records",
                "items",
                "status",
                "arrivals",
                "prefix_lens",
            ],
            Kernel::Delta => &["dout", "out", "lse", "dlse", "statistics", "dq_sums", "arrivals"],
            Kernel::Gradient => {
                &["q", "dout", "k", "v", "first", "second", "alibi_slopes", "workspace", "dq_sums", "arrivals", "bias"]
            }
            Kernel::Sum => &["first", "second", "workspace"],
            Kernel::FinishDq => &["dq", "records", "dq_sums"],
            Kernel::SinkGradient => &["sinks", "dsinks", "statistics"],
            Kernel::Attend => &[
                "q",
                "k",
                "v",
                "out",
                "lse",
                "alibi_slopes",
                "sinks",
                "workspace",
                "arrivals",
                "bias",
                "k_scale",
                "v_scale",
            ],
            Kernel::Merge => &["out", "lse", "sinks", "workspace"],
            Kernel::Combine => &["out_a", "lse_a", "out_b", "lse_b", "out", "lse"],
            Kernel::Place(_) => &[
                "source",
                "sink",
                "rotary_cos",
                "rotary_sin",
                "records",
                "pages",
                "status",
                "values",
                "value_sink",
                "scale",
                "value_scale",
            ],
            Kernel::BiasGradient => &["q", "dout", "k", "v", "bias", "dbias", "alibi_slopes", "workspace", "records"],
            Kernel::PackMask => &["mask", "bits"],
            Kernel::SurveyMask => &["bits", "survey", "arrivals"],
            Kernel::Stash => &["source", "sink"],
        }
    }
}

/// What a kernel is specialised for. A kernel that has no use for a field gets its default.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize)]
pub struct Variant {
    /// The workgroup's tile.
    pub tile: Tile,
    /// Elements of a query or a key.
    pub head_dim: u32,
    /// Elements of a value.
    pub value_dim: u32,
    /// Whether every row is a whole number of aligned runs of 8 elements, or of 16 where those are bytes.
    pub aligned: bool,
    /// Whether items come from the work list, and not from the workgroup's index.
    pub listed: bool,
    /// Whether the main kernel merges split tiles itself, by counters that the schedule clears.
    pub fused: bool,
    /// Whether it belongs to a sweep with [`Dispatch::Persistent`](super::Dispatch::Persistent).
    pub persistent: bool,
    /// Whether persistent workgroups run in twos, of which one takes over some keys of the other's tile.
    pub partnered: bool,
    /// Rows that each token has in a persistent kernel's tile; 0 in others.
    pub group: u32,
    /// Tokens in a page, or 0 without pages.
    pub page_size: u32,
    /// Whether a launch covers only a region of the problem.
    pub cut: bool,
    /// Whether sequences may share prefixes.
    pub sharing: bool,
    /// Whether only some of the pool's pages are bound.
    pub partial_pool: bool,
    /// Whether scores are capped.
    pub softcap: bool,
    /// Whether scores get ALiBi.
    pub alibi: bool,
    /// Whether scores get a bias.
    pub biased: bool,
    /// Whether positions are cut into chunks.
    pub chunked: bool,
    /// Whether sequences have bidirectional prefixes.
    pub prefixed: bool,
    /// What the mask's bits stand for, if there is a mask.
    pub pattern: Option<Pattern>,
    /// Whether the mask has a survey, by which tiles are skipped. Tiles of rows then count from a sequence's start.
    pub sparse: bool,
    /// The dtype of a cache that has 8 bits.
    pub quantised: Option<DType>,
    /// Whether the values lie in the keys' memory, and have their scale.
    pub latent: bool,
    /// Whether the scale is not positive, so that the largest product is not the largest score.
    pub unordered: bool,
    /// Whether probabilities are dropped.
    pub dropout: bool,
    /// Whether it belongs to the backend's plainest family, whatever the target's is.
    pub plain: bool,
    /// Whether it takes only the tiles that the launch before it declined.
    pub redo: bool,
    /// Whether its rows are keys, and what it streams are queries.
    pub transposed: bool,
    /// Which slice of the gradients' columns it writes.
    pub slice: u32,
    /// How many such slices there are; 0 outside the backward pass.
    pub slices: u32,
    /// Whether it adds to the gradients.
    pub accumulate: bool,
}

/// Whose memory an operand lies in.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Source {
    /// One of the caller's tensors.
    Tensor(Role),
    /// The caller's workspace.
    Workspace,
    /// The backend's [`Status`](crate::Status).
    Status,
}

/// A tensor as a kernel sees it: rows at `offset + batch * strides[0] + token * strides[1] + head * strides[2]`.
#[derive(Clone, Debug)]
pub struct Operand {
    /// One of [`Kernel::operands`].
    pub name: &'static str,
    /// Its memory.
    pub source: Source,
    /// Its elements' type.
    pub dtype: DType,
    /// Whether the kernel may write it.
    pub writable: bool,
    /// Whether its rows are a head's elements, which kernels move in runs.
    pub wide: bool,
    /// Whether it has no binding of its own, and is read through that of `workspace`. Such operands come last.
    pub stashed: bool,
    /// Where the whole tensor's first element lies, in elements.
    pub offset: u64,
    /// The steps between rows, in elements.
    pub strides: [u64; 3],
    /// The bytes of the memory that this launch can touch.
    pub bytes: Range<u64>,
}

/// A kernel with its arguments.
#[derive(Clone, Debug)]
pub struct Launch {
    /// What to run.
    pub kernel: Kernel,
    /// What to specialise it for.
    pub variant: Variant,
    /// How many workgroups.
    pub workgroups: u32,
    /// Its scalar arguments.
    pub params: Params,
    /// Its tensors.
    pub operands: Vec<Operand>,
}
