//! The launches that prepare a boolean mask.
//!
//! Main kernels never read the caller's mask. One launch turns it into bits in the workspace, and for each sweep another
//! surveys those bits tile by tile.

use std::ops::Range;

use super::builder::{Builder, Call, UNBOUNDED, scratch};
use super::region::{AXES, Axis, View};
use super::{HELPER_THREADS, Kernel, Params, Pattern, Variant};
use crate::{Layout, Problem, Result, Role};

/// With fewer queries than this, packing the heads into a tile gains more than skipping for each head alone.
const PARTED_QUERIES: usize = 512;

/// The shape of a mask, with 1 where all its entries along an axis are the same ones.
fn distinct(layout: &Layout) -> [usize; 4] {
    let (lengths, strides) = layout.broadcast::<4>();
    std::array::from_fn(|axis| if axis < 3 && strides[axis] == 0 { lengths[axis].min(1) } else { lengths[axis] })
}

pub(super) fn pattern(problem: &Problem) -> Option<Pattern> {
    problem.mask().map(|(role, _)| match role {
        Role::BlockMask => Pattern::Blocks,
        Role::TreeMask => Pattern::Tree,
        _ => Pattern::Elements,
    })
}

/// Whether each query head takes tiles of its own, because its blocks are not those of the others.
pub(super) fn parts_heads(problem: &Problem) -> bool {
    let shape = problem.shape();
    problem.layouts().get(Role::BlockMask).is_some_and(|mask| distinct(mask)[1] > 1)
        && shape.total_queries() >= PARTED_QUERIES * shape.batch
        && !problem.options().batch_invariant
}

/// The most queries and keys that a sequence can have under the bias and the mask.
pub(super) fn covered(problem: &Problem) -> [i32; 2] {
    let mut most = [UNBOUNDED as u64; 2];
    for (role, layout) in
        problem.layouts().get(Role::Bias).map(|bias| (Role::Bias, bias)).into_iter().chain(problem.mask())
    {
        let [.., rows, columns] = layout.broadcast::<4>().0.map(|length| length as u64);
        let [queries, keys] = problem.options().block_size.filter(|_| role == Role::BlockMask).unwrap_or([1, 1]);
        if rows != 1 || role == Role::TreeMask {
            most[0] = most[0].min(rows * u64::from(queries));
        }
        if role != Role::TreeMask {
            most[1] = most[1].min(columns * u64::from(keys));
        }
    }
    most.map(|length| length as i32)
}

/// Turns the problem's mask into bits, for kernels whose workspace begins at `start`. Returns where they lie.
pub(super) fn pack(builder: &mut Builder, start: u64) -> Result<Range<u64>> {
    let Some((role, layout)) = builder.problem.mask() else { return Ok(start..start) };
    let [batches, heads, rows, columns] = distinct(layout).map(|length| length as u64);
    let words = columns.div_ceil(32);
    let bits = builder.reserve(batches * heads * rows * words * 4);
    let [block_queries, block_keys] =
        builder.problem.options().block_size.unwrap_or([1, 1]).map(|length| length as i32);
    builder.params = Params {
        mask_at: ((bits.start - start) / 16) as u32,
        mask_batches: batches as i32,
        mask_heads: heads as i32,
        mask_rows: rows as i32,
        mask_columns: columns as i32,
        mask_words: words as i32,
        block_queries,
        block_keys,
        ..builder.params
    };
    let mask = View::scores(role, layout, [Axis::Token, Axis::KeyRow], 1).named("mask");
    let extent = [batches, rows, heads, 1, 1, columns];
    let views = vec![mask.uncut(&[Axis::KeyRow], extent), scratch("bits", &bits)];
    builder.spread(
        &Call { kernel: Kernel::PackMask, variant: Variant::default(), views },
        builder.params,
        extent,
        |region| (region.rows() * words).div_ceil(HELPER_THREADS.into()),
    )?;
    Ok(bits)
}

/// The survey of a mask for one sweep's tiles.
pub(super) struct Survey {
    memory: Range<u64>,
    transposed: bool,
}

impl Survey {
    /// Sets its memory aside, and describes it in the sweep's `params`.
    pub fn reserve(builder: &mut Builder, params: &mut Params, transposed: bool, start: u64) -> Self {
        let rows = params.queries.min(params.covered_queries) as u64 * params.group as u64;
        let tiles = if params.mask_rows == 1 && !transposed { 1 } else { rows.div_ceil(params.tile_rows as u64) };
        let words = (params.keys.min(params.covered_keys) as u64).div_ceil(32 * params.tile_keys as u64);
        let units =
            (params.mask_heads as u64).div_ceil(if transposed { params.heads_per_kv } else { params.group } as u64);
        let memory = builder.reserve(params.mask_batches as u64 * units * tiles * words * 8);
        (params.survey_at, params.survey_rows, params.survey_words) =
            (((memory.start - start) / 16) as u32, tiles as i32, words as i32);
        Survey { memory, transposed }
    }

    /// Adds its launch, which has a thread for each tile. It also clears the `counter` of persistent workgroups.
    pub fn launch(self, builder: &mut Builder, params: Params, bits: &Range<u64>, counter: Option<View>) -> Result<()> {
        let views = [scratch("bits", bits), scratch("survey", &self.memory)].into_iter().chain(counter).collect();
        let variant = Variant { transposed: self.transposed, ..Variant::default() };
        let workgroups = ((self.memory.end - self.memory.start) / 8 * 32).div_ceil(HELPER_THREADS.into()).max(1);
        builder.spread(&Call { kernel: Kernel::SurveyMask, variant, views }, params, [1; AXES], |_| workgroups)
    }
}
