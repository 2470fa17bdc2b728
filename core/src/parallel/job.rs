//! A call that all ranks agree on.

use std::ops::Range;

use super::builder::Builder;
use super::program::Program;
use super::sharding::{Scheme, Sharding};
use super::{rounds, ulysses};
use crate::{DType, Options, Result, Shape};

/// Which way a program runs.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Pass {
    /// `out` and `lse`.
    Forward,
    /// `dq`, `dk`, `dv`, and this rank's term of `dsinks`.
    Backward {
        /// Whether this rank has a gradient of `lse`. Ranks may differ in that.
        dlse: bool,
    },
}

/// Attention over the tokens of all ranks.
#[derive(Clone, Debug, PartialEq)]
pub struct Job {
    pub(super) sharding: Sharding,
    /// Its lengths are one rank's, and the sharding has the others'.
    pub(super) shape: Shape,
    pub(super) dtype: DType,
    pub(super) options: Options,
    /// The shape of the ALiBi slopes.
    pub(super) slopes: Option<Vec<usize>>,
    pub(super) sinks: bool,
}

impl Job {
    /// Which rank holds which tokens.
    pub fn sharding(&self) -> &Sharding {
        &self.sharding
    }

    /// What one rank does in one pass. All ranks have to run their programs at the same time.
    pub fn program(&self, rank: usize, pass: Pass) -> Result<Program> {
        self.sharding.check_rank(rank)?;
        let mut builder = Builder::new(self, rank);
        match (self.sharding.scheme(), pass) {
            (Scheme::Ulysses, _) => ulysses::trade(&mut builder, pass),
            (_, Pass::Forward) => rounds::forward(&mut builder),
            (_, Pass::Backward { dlse }) => rounds::backward(&mut builder, dlse),
        }
        Ok(builder.finish(pass))
    }

    /// The dtype of `out` and of the gradients.
    pub(super) fn result_dtype(&self) -> DType {
        if self.options.f32_output { DType::F32 } else { self.dtype }
    }

    /// How many keys a query sees to its left and to its right.
    pub(super) fn reach(&self) -> [Option<i64>; 2] {
        let window = self.options.window;
        [window.left, if self.options.causal { Some(0) } else { window.right }].map(|side| side.map(i64::from))
    }

    /// The query heads that read some KV heads.
    pub(super) fn query_heads(&self, kv_heads: &Range<usize>) -> Range<usize> {
        kv_heads.start * self.shape.group()..kv_heads.end * self.shape.group()
    }

    /// Whether each sequence has ALiBi slopes of its own.
    pub(super) fn has_slope_rows(&self) -> bool {
        self.slopes.as_ref().is_some_and(|shape| shape.len() == 2)
    }
}
