//! The launches of attention, and of the public merge.

use std::ops::Range;

use super::builder::{Builder, Call, chunks, quad_rows};
use super::region::{Axis, View};
use super::sweep::{Sweep, most_keys};
use super::{Kernel, Params, Pattern, Variant, cache, mask};
use crate::Role::*;
use crate::{Addressing, Problem, Result, Role};

/// Whether shared prefixes are worth looking for. The queries of all sharers go into the same tiles, at the same
/// position, which nothing allows that tells sequences or positions apart.
pub(super) fn shares_prefixes(problem: &Problem) -> bool {
    let (shape, options) = (problem.shape(), problem.options());
    let evenly_spaced =
        |strides: &[usize]| shape.packed || shape.queries == 1 || strides[0] == shape.queries * strides[1];
    options.shared_prefix
        && !options.batch_invariant
        && options.reach().left.is_none()
        && shape.addressing == Addressing::Paged
        && shape.batch > 1
        && ![AlibiSlopes, CacheLeftpad, Bias, PrefixLens].into_iter().chain(Role::MASKS).any(|role| problem.has(role))
        && [KScale, VScale]
            .iter()
            .filter_map(|&role| problem.layouts().get(role))
            .all(|scale| scale.broadcast::<2>().1[0] == 0)
        && problem.layouts().get(Q).is_some_and(|q| evenly_spaced(q.strides()))
}

/// What the tiled kernels of a problem are specialised for.
pub(super) fn variant(builder: &Builder) -> Variant {
    let (problem, shape) = (builder.problem, builder.problem.shape());
    Variant {
        tile: builder.target.tile,
        head_dim: shape.head_dim as u32,
        value_dim: shape.value_dim as u32,
        listed: shape.addressing != Addressing::Dense || problem.has(PrefixLens),
        page_size: builder.params.page_size as u32,
        softcap: problem.options().softcap.is_some(),
        alibi: problem.has(AlibiSlopes),
        biased: problem.has(Bias),
        chunked: problem.options().chunk.is_some(),
        prefixed: problem.has(PrefixLens),
        pattern: mask::pattern(problem),
        sparse: mask::pattern(problem).is_some_and(|pattern| pattern != Pattern::Tree),
        quantised: problem.quantised(),
        latent: problem.options().latent.is_some(),
        unordered: problem.scale() < f32::MIN_POSITIVE,
        dropout: builder.params.dropout_threshold > 0,
        ..Variant::default()
    }
}

pub(super) fn attend(builder: &mut Builder) -> Result<()> {
    let (problem, shape) = (builder.problem, builder.problem.shape());
    let appends = shape.is_cached() && problem.has(K);
    if shape.total_queries() == 0 && !(appends && shape.batch > 0) {
        return Ok(());
    }
    let rotated = problem.has(RotaryCos).then(|| {
        let layout = problem.layouts().require(Q)?;
        Ok(builder.scratch_rows(Q, layout.shape(), shape.group() as u64))
    });
    let rotated = rotated.transpose()?;
    let mut q = rotated.clone().map_or_else(|| builder.query_rows(Q), Ok)?;
    if !shape.packed && shape.queries == 1 {
        // A shared prefix's tile steps from one sequence's token to the next one's.
        q.strides[1] = q.strides[0];
    }
    let start = builder.reserved().end;
    let bits = mask::pack(builder, start)?;
    let bias = builder.bias([Axis::Token, Axis::KeyRow]);
    // q, k, v, out and the workspace, and perhaps the counters of a merge.
    let others = 5 + usize::from(problem.has(Lse)) + bias.iter().len() + usize::from(builder.target.merges > 0);
    let small = builder.small(&[AlibiSlopes, Sinks, KScale, VScale], others, start)?;
    let shared = builder.reserved().end > start;

    let mut schedules = Vec::new();
    let slices = (shape.value_dim as u64).div_ceil(builder.target.value_width.into());
    for columns in chunks(shape.value_dim as u64, (shape.value_dim as u64).div_ceil(slices).next_multiple_of(16)) {
        let mut sweep = sweep(builder, q.clone(), &columns)?;
        sweep.main.views.extend(small.iter().cloned().chain(bias.clone()));
        let light = builder.target.light.filter(|_| sweep.params.sharing == 0).map(|tile| {
            let mut light = Sweep { redo: None, ..sweep.clone() };
            light.main.variant = Variant { tile, plain: true, ..sweep.main.variant };
            (light.params.most_rows, sweep.params.least_rows) = (tile.rows() as i32, tile.rows() as i32 + 1);
            light
        });
        for sweep in [sweep].into_iter().chain(light) {
            let start = if shared { start } else { builder.reserved().end };
            schedules.push(Sweep { start, bits: bits.clone(), ..sweep }.schedule(builder)?);
        }
    }
    if appends {
        cache::append(builder, &schedules[0], rotated)?;
    }
    if shape.total_queries() > 0 {
        schedules.into_iter().for_each(|schedule| schedule.launch(builder));
    }
    Ok(())
}

/// The pass for some `columns` of the values. The first one writes the lse.
fn sweep(builder: &Builder, q: View, columns: &Range<u64>) -> Result<Sweep> {
    let (problem, shape) = (builder.problem, builder.problem.shape());
    let variant = Variant { value_dim: (columns.end - columns.start) as u32, ..variant(builder) };
    let [k, v] = if shape.is_cached() { [KCache, if variant.latent { KCache } else { VCache }] } else { [K, V] };
    let inputs = vec![q, builder.key_rows(k)?.named("k"), builder.key_rows(v)?.named("v").columns(columns)];
    let lse = builder.statistics(Lse)?.filter(|_| columns.start == 0);
    let results: Vec<_> =
        [builder.query_rows(Out)?.columns(columns)].into_iter().chain(lse).map(View::written).collect();
    let merge = Variant { value_dim: variant.value_dim, listed: variant.listed, ..Variant::default() };
    Ok(Sweep {
        main: Call { kernel: Kernel::Attend, variant, views: [inputs, results.clone()].concat() },
        redo: builder.target.redo,
        finish: Call { kernel: Kernel::Merge, variant: merge, views: [results, builder.whole(&[Sinks])].concat() },
        start: 0,
        bits: 0..0,
        params: Params { sharing: shares_prefixes(problem).into(), ..builder.params },
        extent: builder.extent(),
        lengths: builder.whole(&[CuSeqlensQ, CuSeqlensK, CacheSeqlens, CacheBatchIdx, CacheLeftpad]),
        table: builder.whole(&[BlockTable]).pop(),
        keys: most_keys(problem) as u64,
        partial_width: variant.value_dim.next_multiple_of(8).into(),
        pair_flops: 2 * u64::from(variant.head_dim + variant.value_dim),
    })
}

pub(super) fn combine(builder: &mut Builder) -> Result<()> {
    let results = [builder.query_rows(Out)?].into_iter().chain(builder.statistics(Lse)?);
    let mut views: Vec<_> = results.map(View::written).collect();
    for (out, lse) in [(OutA, LseA), (OutB, LseB)] {
        views.push(builder.query_rows(out)?);
        views.extend(builder.statistics(lse)?);
    }
    let variant = Variant { value_dim: builder.problem.shape().value_dim as u32, ..Variant::default() };
    builder.spread_rows(
        &Call { kernel: Kernel::Combine, variant, views },
        builder.extent(),
        quad_rows(variant.value_dim),
    )
}
