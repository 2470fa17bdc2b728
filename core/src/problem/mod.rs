//! A call that is known to be valid.

mod attention;
mod cache;
mod check;
mod masks;

use check::Checker;

use crate::{DType, Error, Layout, Options, Result, Role, Tensors};

/// The largest head dimension.
pub const MAX_HEAD_DIM: usize = 512;

/// The largest dimension of queries and keys outside the backward pass.
pub const MAX_KEY_DIM: usize = 576;

/// The longest axis of any tensor, the most queries times heads, and the most keys that a sequence can have.
pub const MAX_ROWS: usize = 1 << 28;

/// What a call computes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Operation {
    /// Attention: `out` and `lse` from `q` and either `k` and `v` or a cache. Given both, it appends first.
    Forward,
    /// `dq`, `dk` and `dv`, `dsinks` if there are sinks and `dbias` on request, from a forward call's inputs, options, `out` and `lse`, from
    /// `dout`, and from `dlse` if it is given.
    Backward,
    /// The `out` and `lse` of attention over two disjoint sets of keys, from those over each.
    Merge,
    /// Writes packed `k` and `v` into the cache at `slot_mapping`.
    WriteCache,
    /// Copies whole pages within the cache, as `page_copies` says. All are read before any is written.
    CopyPages,
}

impl Operation {
    /// Whether it multiplies tiles of queries and keys, and does not just move or merge rows.
    pub fn is_tiled(self) -> bool {
        matches!(self, Operation::Forward | Operation::Backward)
    }
}

/// How a sequence's keys are found.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Addressing {
    /// One batch entry each.
    #[default]
    Dense,
    /// One after another, at `cu_seqlens_k`.
    Packed,
    /// In a row of a cache.
    Cache,
    /// In pages of a cache.
    Paged,
}

/// A problem's sizes. Where lengths live on the device, these are upper bounds.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Shape {
    /// Sequences.
    pub batch: usize,
    /// Whether the queries are packed.
    pub packed: bool,
    /// Queries in each sequence, or in all of them when packed.
    pub queries: usize,
    /// How the keys are found.
    pub addressing: Addressing,
    /// The most keys that one sequence can have.
    pub keys: usize,
    /// Query heads.
    pub heads: usize,
    /// Key and value heads.
    pub kv_heads: usize,
    /// Elements of a query or a key.
    pub head_dim: usize,
    /// Elements of a value.
    pub value_dim: usize,
}

impl Shape {
    /// Query heads for each KV head.
    pub fn group(&self) -> usize {
        self.heads / self.kv_heads
    }

    /// Queries in all sequences together.
    pub fn total_queries(&self) -> usize {
        if self.packed { self.queries } else { self.batch * self.queries }
    }

    /// Whether the keys are in a cache.
    pub fn is_cached(&self) -> bool {
        matches!(self.addressing, Addressing::Cache | Addressing::Paged)
    }
}

/// An operation whose layouts and options have passed every check that the host can make.
#[derive(Clone, Debug, PartialEq)]
pub struct Problem {
    operation: Operation,
    layouts: Tensors<Layout>,
    written: Vec<Role>,
    options: Options,
    dtype: DType,
    shape: Shape,
}

impl Problem {
    /// Checks a call.
    ///
    /// Results that `layouts` lacks are laid out contiguously, and [`Self::layouts`] has them. A caller who lays out
    /// `out` and not `lse` gets no `lse`.
    pub fn new(operation: Operation, layouts: Tensors<Layout>, options: &Options) -> Result<Self> {
        options.validate()?;
        let mut checker = Checker::new(layouts);
        let (dtype, shape) = match operation {
            Operation::Forward => attention::forward(&mut checker, options)?,
            Operation::Backward => attention::backward(&mut checker, options)?,
            Operation::Merge => attention::merge(&mut checker, options)?,
            Operation::WriteCache => cache::write(&mut checker)?,
            Operation::CopyPages => cache::copy(&mut checker)?,
        };
        let (layouts, written) = checker.finish()?;
        Ok(Problem { operation, layouts, written, options: *options, dtype, shape })
    }

    /// What it computes.
    pub fn operation(&self) -> Operation {
        self.operation
    }

    /// The layouts of its inputs and results.
    pub fn layouts(&self) -> &Tensors<Layout> {
        &self.layouts
    }

    /// The tensors that it writes.
    pub fn written(&self) -> &[Role] {
        &self.written
    }

    /// Its options.
    pub fn options(&self) -> &Options {
        &self.options
    }

    /// The dtype of its inputs.
    pub fn dtype(&self) -> DType {
        self.dtype
    }

    /// Its sizes.
    pub fn shape(&self) -> &Shape {
        &self.shape
    }

    /// Whether it has a tensor.
    pub fn has(&self, role: Role) -> bool {
        self.layouts.has(role)
    }

    /// Checks that `tensors` are just the problem's, and that each has the `bytes` that its layout needs.
    pub fn check_memory<M>(&self, tensors: &Tensors<M>, bytes: impl Fn(&M) -> u64) -> Result<()> {
        if let Some((role, _)) = tensors.iter().find(|(role, _)| !self.has(*role)) {
            return Err(Error::invalid(role.name(), "a tensor", "none, since the plan was made without it"));
        }
        self.layouts.iter().try_for_each(|(role, layout)| layout.check_fits(role.name(), bytes(tensors.require(role)?)))
    }

    /// Its boolean mask, if it has one.
    pub fn mask(&self) -> Option<(Role, &Layout)> {
        self.layouts.iter().find(|(role, _)| Role::MASKS.contains(role))
    }

    /// The dtype of its cache, if that has 8 bits.
    pub fn quantised(&self) -> Option<DType> {
        self.layouts.get(Role::KCache).map(Layout::dtype).filter(|dtype| DType::QUANTISED.contains(dtype))
    }

    /// What multiplies q·k.
    pub fn scale(&self) -> f32 {
        self.options.scale.unwrap_or((self.shape.head_dim as f64).powf(-0.5) as f32)
    }
}
