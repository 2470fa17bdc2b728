//! The launches that write a KV cache.

use super::builder::{Builder, Call, quad_rows, scratch, status};
use super::region::{Axis, View};
use super::schedule::Schedule;
use super::{Kernel, Placement, Variant};
use crate::{Problem, Result, Role};

/// Each cache that is there, between its new tokens and its scale.
fn sides(problem: &Problem) -> impl Iterator<Item = [Role; 3]> {
    let both = [[Role::K, Role::KCache, Role::KScale], [Role::V, Role::VCache, Role::VScale]];
    both.into_iter().filter(|[_, cache, _]| problem.has(*cache))
}

/// Moves the rows of `tokens` tokens in each sequence from one view to another.
fn place(builder: &mut Builder, how: Placement, [from, to]: [View; 2], more: &[View], tokens: u64) -> Result<()> {
    if from.width == 0 || to.width == 0 && how == Placement::Append {
        return Ok(());
    }
    let mut extent = builder.extent();
    extent[Axis::Token as usize] = tokens;
    if how != Placement::Rotate {
        extent[Axis::Member as usize] = 1;
    }
    let quantised = builder.problem.quantised().filter(|_| how != Placement::Rotate);
    let variant = Variant { value_dim: from.width as u32, quantised, ..Variant::default() };
    let views = [&[from.named("source"), to.named("sink").written()], more].concat();
    builder.spread_rows(&Call { kernel: Kernel::Place(how), variant, views }, extent, quad_rows(variant.value_dim))
}

/// Moves the new keys, rotated if there are `tables`, and the new values into their caches.
fn place_new_tokens(builder: &mut Builder, how: Placement, more: &[View], tables: &[View]) -> Result<()> {
    let (layouts, tokens) = (builder.problem.layouts(), builder.params.new_tokens as u64);
    let side = |[new, cache, scale]: [Role; 3]| {
        let rows = View::rows(new, layouts.require(new)?, [Axis::Batch, Axis::Token], 1);
        let scale = layouts.get(scale).map(|layout| View::per_head(scale, layout).named("scale"));
        Ok(([rows, builder.key_rows(cache)?], Vec::from_iter(scale)))
    };
    let mut sides = sides(builder.problem).map(side).collect::<Result<Vec<_>>>()?;
    let (keys, mut with_keys) = sides.remove(0);
    with_keys.extend([more, tables].concat());
    match sides.pop() {
        // Where bindings have no limit, one launch takes both.
        Some(([from, to], scale)) if builder.target.limits.binding_bytes == u64::MAX && keys[0].width == from.width => {
            with_keys.extend([from.named("values"), to.named("value_sink").written()]);
            with_keys.extend(scale.into_iter().map(|scale| scale.named("value_scale")));
        }
        Some((values, scale)) => place(builder, how, values, &[more, &scale].concat(), tokens)?,
        None => {}
    }
    place(builder, how, keys, &with_keys, tokens)
}

/// Appends the new tokens, and rotates the queries into `rotated` if there are rotary tables.
pub(super) fn append(builder: &mut Builder, schedule: &Schedule, rotated: Option<View>) -> Result<()> {
    let tables = builder.whole(&[Role::RotaryCos, Role::RotarySin]);
    let records = scratch("records", &schedule.records);
    let pages = scratch("pages", &schedule.pages);
    place_new_tokens(builder, Placement::Append, &[records.clone(), pages], &tables)?;
    if let Some(rotated) = rotated {
        let views = [builder.query_rows(Role::Q)?, rotated];
        place(builder, Placement::Rotate, views, &[tables, vec![records]].concat(), builder.params.queries as u64)?;
    }
    Ok(())
}

pub(super) fn write(builder: &mut Builder) -> Result<()> {
    let more = [builder.whole(&[Role::SlotMapping]).remove(0).named("pages"), status()];
    place_new_tokens(builder, Placement::Slots, &more, &[])
}

/// Pages go through the workspace, so that the pair of a copy need not lie in one binding, and so that a page can be
/// both read and overwritten.
pub(super) fn copy(builder: &mut Builder) -> Result<()> {
    let layouts = builder.problem.layouts();
    let more = [builder.whole(&[Role::PageCopies]).remove(0).named("pages"), status()];
    let tokens = layouts.require(Role::PageCopies)?.shape()[0] * builder.params.page_size as usize;
    for [_, cache, _] in sides(builder.problem) {
        let shape = layouts.require(cache)?.shape();
        let (held, pool) = (builder.scratch_rows(cache, &[tokens, shape[2], shape[3]], 1), builder.key_rows(cache)?);
        place(builder, Placement::Gather, [pool.clone(), held.clone()], &more, tokens as u64)?;
        place(builder, Placement::Scatter, [held, pool], &more, tokens as u64)?;
    }
    Ok(())
}
