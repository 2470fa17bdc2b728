//! The launches of attention, and of the public merge.

use super::builder::{Builder, Call, quad_rows};
use super::region::View;
use super::sweep::{Sweep, most_keys};
use super::{Kernel, Params, Variant, cache};
use crate::{Addressing, Problem, Result, Role};

/// Whether shared prefixes are worth looking for. The queries of all sharers go into the same tiles, at the same
/// position, which neither a left window nor ALiBi allows.
pub(super) fn shares_prefixes(problem: &Problem) -> bool {
    let (shape, options) = (problem.shape(), problem.options());
    let evenly_spaced =
        |strides: &[usize]| shape.packed || shape.queries == 1 || strides[0] == shape.queries * strides[1];
    options.shared_prefix
        && !options.batch_invariant
        && options.window.left.is_none()
        && shape.addressing == Addressing::Paged
        && shape.batch > 1
        && !problem.has(Role::AlibiSlopes)
        && !problem.has(Role::CacheLeftpad)
        && problem.layouts().get(Role::Q).is_some_and(|q| evenly_spaced(q.strides()))
}

/// What the tiled kernels of a problem are specialised for.
pub(super) fn variant(builder: &Builder) -> Variant {
    let (problem, shape) = (builder.problem, builder.problem.shape());
    Variant {
        tile: builder.target.tile,
        head_dim: shape.head_dim as u32,
        value_dim: shape.value_dim as u32,
        listed: shape.addressing != Addressing::Dense,
        page_size: builder.params.page_size as u32,
        softcap: problem.options().softcap.is_some(),
        alibi: problem.has(Role::AlibiSlopes),
        unordered: problem.scale() < f32::MIN_POSITIVE,
        dropout: builder.params.dropout_threshold > 0,
        ..Variant::default()
    }
}

fn results(builder: &Builder) -> Result<Vec<View>> {
    let views = [builder.query_rows(Role::Out)?].into_iter().chain(builder.statistics(Role::Lse)?);
    Ok(views.map(View::written).collect())
}

pub(super) fn attend(builder: &mut Builder) -> Result<()> {
    use Role::*;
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
    let [k, v] = if shape.is_cached() { [KCache, VCache] } else { [K, V] };
    let inputs = vec![q, builder.key_rows(k)?.named("k"), builder.key_rows(v)?.named("v")];
    let results = [results(builder)?, builder.whole(&[Sinks])].concat();
    let variant = variant(builder);
    let views = [inputs, results.clone(), builder.whole(&[AlibiSlopes])].concat();
    let merge = Variant { value_dim: variant.value_dim, listed: variant.listed, ..Variant::default() };
    let mut sweep = Sweep {
        main: Call { kernel: Kernel::Attend, variant, views },
        redo: builder.target.redo,
        finish: Call { kernel: Kernel::Merge, variant: merge, views: results },
        start: builder.reserved().end,
        params: Params { sharing: shares_prefixes(problem).into(), ..builder.params },
        extent: builder.extent(),
        lengths: builder.whole(&[CuSeqlensQ, CuSeqlensK, CacheSeqlens, CacheBatchIdx, CacheLeftpad]),
        table: builder.whole(&[BlockTable]).pop(),
        keys: most_keys(problem) as u64,
        partial_width: shape.value_dim.next_multiple_of(8) as u64,
        pair_flops: 2 * (shape.head_dim + shape.value_dim) as u64,
    };
    let light = builder.target.light.filter(|_| sweep.params.sharing == 0).map(|tile| {
        let mut light = Sweep { redo: None, ..sweep.clone() };
        light.main.variant = Variant { tile, plain: true, ..variant };
        (light.params.most_rows, sweep.params.least_rows) = (tile.rows() as i32, tile.rows() as i32 + 1);
        light
    });
    let schedule = sweep.schedule(builder)?;
    let light = light.map(|light| Sweep { start: builder.reserved().end, ..light }.schedule(builder)).transpose()?;
    if appends {
        cache::append(builder, &schedule, rotated)?;
    }
    if shape.total_queries() > 0 {
        [schedule].into_iter().chain(light).for_each(|schedule| schedule.launch(builder));
    }
    Ok(())
}

pub(super) fn combine(builder: &mut Builder) -> Result<()> {
    let mut views = results(builder)?;
    for (out, lse) in [(Role::OutA, Role::LseA), (Role::OutB, Role::LseB)] {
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
