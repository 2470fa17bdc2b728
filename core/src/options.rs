//! The one options type.

use std::{fmt, str::FromStr};

use serde::Serialize;

use crate::{Error, MAX_ROWS, Result, Tile};

/// How to attend. Write `Options { causal: true, ..Options::default() }`, so that new fields break nothing.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Options {
    /// What multiplies q·k. The default is D^-½; any finite value is valid.
    pub scale: Option<f32>,
    /// Whether a query sees no key after its own position.
    pub causal: bool,
    /// Where the queries stand among the keys.
    pub alignment: Alignment,
    /// How far a query sees to each side.
    pub window: Window,
    /// Cuts the positions into chunks of this length, and lets a query see only keys of its own chunk, as in Llama 4.
    pub chunk: Option<u32>,
    /// The queries and the keys that one entry of a `block_mask` stands for. The keys are a multiple of 16.
    pub block_size: Option<[u32; 2]>,
    /// For a cache without `v_cache`: how many of each key's first elements are also its value, as in DeepSeek's MLA.
    pub latent: Option<u32>,
    /// A positive cap c that turns each score s into c·tanh(s / c).
    pub softcap: Option<f32>,
    /// Dropout on the probabilities.
    pub dropout: Option<Dropout>,
    /// Where this call lies in a longer sequence, or among more heads.
    pub offsets: Offsets,
    /// Whether rotary embedding pairs elements (2t, 2t + 1) instead of (t, t + half the rotary dimension).
    pub rotary_interleaved: bool,
    /// Whether results that tilefold lays out are f32 instead of the inputs' dtype.
    pub f32_output: bool,
    /// Whether a sequence's bits must depend neither on its batch-mates nor on how its prompt was chunked.
    pub batch_invariant: bool,
    /// Whether the backward pass must give the same bits every time. On wgpu it always does.
    pub deterministic: bool,
    /// Whether the backward pass adds to the caller's f32 gradients instead of overwriting them.
    pub accumulate: bool,
    /// Whether the backward pass computes `dbias` even if the caller has not laid it out.
    pub bias_gradient: bool,
    /// Whether to look for neighbouring sequences that start with the same pages, and read those pages once.
    pub shared_prefix: bool,
    /// The most queries that a packed sequence is expected to have. It guides planning; a wrong value only costs time.
    pub max_query_len: Option<usize>,
    /// The most keys that a sequence is expected to have. It guides planning; a wrong value only costs time.
    pub max_key_len: Option<usize>,
    /// Into how many parts to split each sequence's keys, as far as scratch memory allows. By default the planner picks.
    pub splits: Option<u32>,
    /// The kernel family to use. By default the backend picks.
    pub kernels: Option<Family>,
    /// A tile shape in place of the family's table, for tuning.
    pub tile: Option<Tile>,
}

/// The position p of query i among a sequence's keys.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Alignment {
    /// p = i + Sk - Sq: the last query stands at the last key, as in flash-attn.
    #[default]
    BottomRight,
    /// p = i: the first query stands at the first key, as in PyTorch's `is_causal`.
    TopLeft,
}

/// A query at position p sees key j when `p - left <= j <= p + right`. `None` is unbounded.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Window {
    /// How many earlier keys it sees.
    pub left: Option<u32>,
    /// How many later keys it sees.
    pub right: Option<u32>,
}

/// Dropout whose mask depends only on the seed, sequence, head, query and key.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Dropout {
    /// The chance that a probability is dropped, in `0.0..1.0`.
    pub probability: f32,
    /// The generator's key.
    pub seed: u64,
}

/// What to add to this call's indices so that masks, ALiBi and dropout match those of a larger call.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Offsets {
    /// Added to each query's index and position. Use it with [`Alignment::TopLeft`].
    pub query: u32,
    /// Added to each key's index.
    pub key: u32,
    /// Added to each head's index, for dropout.
    pub head: u32,
}

impl Options {
    /// A causal mask, and defaults otherwise.
    pub fn causal() -> Self {
        Options { causal: true, ..Options::default() }
    }

    /// How far a query sees at most under the causal mask, the window and the chunks together.
    pub(crate) fn reach(&self) -> Window {
        let within = |side: Option<u32>| side.into_iter().chain(self.chunk.map(|chunk| chunk - 1)).min();
        Window { left: within(self.window.left), right: if self.causal { Some(0) } else { within(self.window.right) } }
    }

    pub(crate) fn validate(&self) -> Result<()> {
        if self.chunk == Some(0) {
            return Err(Error::invalid("chunk", 0, "at least 1"));
        }
        if let Some(size) = self.block_size.filter(|size| size.contains(&0) || size[1] % 16 != 0) {
            return Err(Error::invalid(
                "block_size",
                format!("{size:?}"),
                "at least 1 query, and a multiple of 16 keys",
            ));
        }
        let longest = self.block_size.into_iter().flatten().chain(self.chunk).max().unwrap_or(0);
        Error::check_limit("the length of a chunk or a block", longest.into(), MAX_ROWS as u64)?;
        if let Some(scale) = self.scale.filter(|scale| !scale.is_finite()) {
            return Err(Error::invalid("scale", scale, "a finite number"));
        }
        if let Some(cap) = self.softcap.filter(|cap| !(cap.is_normal() && *cap > 0.0)) {
            return Err(Error::invalid("softcap", cap, "a finite number above 0"));
        }
        if let Some(dropout) = self.dropout.filter(|dropout| !(0.0..1.0).contains(&dropout.probability)) {
            return Err(Error::invalid("dropout", dropout.probability, "a probability of at least 0 and below 1"));
        }
        match self.splits {
            Some(0) => return Err(Error::invalid("splits", 0, "at least 1")),
            Some(splits @ 2..) if self.batch_invariant => {
                return Err(Error::invalid("splits", splits, "1 in batch-invariant mode"));
            }
            _ => {}
        }
        Error::check_limit("a position offset", self.offsets.query.max(self.offsets.key).into(), MAX_ROWS as u64)
    }
}

/// A set of kernels written for one kind of hardware.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Family {
    /// WGSL that needs no optional feature.
    Core,
    /// WGSL on cooperative matrices.
    Matrix,
    /// CUDA on `mma.sync`, for sm_80 and later.
    Mma,
    /// CUDA on `wgmma` and tensor copies, for sm_90.
    Hopper,
    /// The f64 reference on the CPU.
    Reference,
}

impl Family {
    /// All but the reference.
    pub const ON_GPUS: [Family; 4] = [Family::Core, Family::Matrix, Family::Mma, Family::Hopper];

    /// Whether it belongs to the CUDA backend.
    pub fn is_cuda(self) -> bool {
        matches!(self, Family::Mma | Family::Hopper)
    }
}

impl fmt::Display for Family {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.pad(&format!("{self:?}").to_lowercase())
    }
}

impl FromStr for Family {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self> {
        let known = Family::ON_GPUS.into_iter().find(|family| family.to_string() == name);
        known.ok_or_else(|| Error::invalid("kernels", name, "core, matrix, mma or hopper"))
    }
}
