//! What a workload does to its scores, besides a causal mask and a window.

use std::ops::Range;

use anyhow::{Result, ensure};
use rand::rngs::SmallRng;
use rand::{Rng, SeedableRng};
use serde::Deserialize;
use tilefold::{DType, HostTensor, Options, Role};
use tilefold_conformance::{descends, indices, mask, normal};

/// The side of a block.
const BLOCK: usize = 128;

#[derive(Clone, Copy, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Shaping {
    /// A random bias for each head.
    Bias,
    /// A boolean mask of documents of this length.
    Documents(u32),
    /// A mask for each head that shows this share of the blocks, at random.
    Blocks(f64),
    /// Queries that form a binary tree.
    Tree,
    /// Chunks of this length.
    Chunk(u32),
    /// A bidirectional prefix of this length.
    Prefix(u32),
}

impl Shaping {
    pub fn check(self) -> Result<()> {
        ensure!(!matches!(self, Shaping::Documents(0) | Shaping::Chunk(0)), "a length in shaping must be at least 1");
        ensure!(!matches!(self, Shaping::Blocks(share) if !(0.0..=1.0).contains(&share)), "blocks must be from 0 to 1");
        Ok(())
    }

    pub fn options(self) -> Options {
        match self {
            Shaping::Blocks(_) => Options { block_size: Some([BLOCK as u32; 2]), ..Options::default() },
            Shaping::Chunk(length) => Options { chunk: Some(length), ..Options::default() },
            _ => Options::default(),
        }
    }

    /// Its tensor, for scores of this shape.
    pub fn tensor(self, dtype: DType, [batch, heads, queries, keys]: [usize; 4]) -> Option<(Role, HostTensor)> {
        let mut rng = SmallRng::seed_from_u64(0);
        Some(match self {
            Shaping::Bias => (Role::Bias, normal(dtype, &[heads, queries, keys], 1 << 41)),
            Shaping::Documents(length) => {
                let document = |position: usize| position / length as usize;
                (Role::Mask, mask(&[queries, keys], |i, j| document((i + keys).saturating_sub(queries)) == document(j)))
            }
            Shaping::Blocks(share) => (
                Role::BlockMask,
                mask(&[heads, queries.div_ceil(BLOCK), keys.div_ceil(BLOCK)], |_, _| rng.random_bool(share)),
            ),
            Shaping::Tree => (Role::TreeMask, mask(&[queries, queries], descends)),
            Shaping::Chunk(_) => return None,
            Shaping::Prefix(length) => (Role::PrefixLens, indices(vec![length.into(); batch])),
        })
    }

    /// The size of that tensor, where it is large.
    pub fn bytes(self, [_, heads, queries, keys]: [usize; 4]) -> f64 {
        let (heads, queries, keys) = (heads as f64, queries as f64, keys as f64);
        match self {
            Shaping::Bias => 2.0 * heads * queries * keys,
            Shaping::Documents(_) => queries * keys,
            Shaping::Blocks(_) => heads * queries * keys / (BLOCK * BLOCK) as f64,
            Shaping::Tree => queries * queries,
            Shaping::Chunk(_) | Shaping::Prefix(_) => 0.0,
        }
    }

    /// How many of `keys` a position is expected to see, if otherwise it would see those in `reach`.
    pub fn seen(self, position: f64, reach: Range<f64>, keys: f64) -> f64 {
        match self {
            Shaping::Documents(length) | Shaping::Chunk(length) => {
                let start = position - position.rem_euclid(length.into());
                reach.end.min(start + f64::from(length)) - reach.start.max(start)
            }
            Shaping::Blocks(share) => share * (reach.end - reach.start),
            Shaping::Prefix(length) => reach.end.max(keys.min(length.into())) - reach.start,
            Shaping::Bias | Shaping::Tree => reach.end - reach.start,
        }
    }
}
