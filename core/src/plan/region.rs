//! Cutting a problem into regions whose tensors each fit one binding.

use std::ops::Range;

use super::{Operand, Params, Source};
use crate::{DType, Error, Layout, Result, Role};

/// An axis along which a problem can be cut.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Axis {
    Batch,
    Token,
    Head,
    /// The query heads of one KV head.
    Member,
    /// The first axis of a cache.
    KeyBatch,
    KeyRow,
}

pub(super) const AXES: usize = 6;

/// A length along each [`Axis`].
pub(super) type Extent = [u64; AXES];

/// A range along each [`Axis`].
#[derive(Clone, Debug)]
pub(super) struct Region(pub [Range<u64>; AXES]);

impl Region {
    pub fn whole(extent: Extent) -> Self {
        Region(extent.map(|length| 0..length))
    }

    pub fn length(&self, axis: Axis) -> u64 {
        self.0[axis as usize].end - self.0[axis as usize].start
    }

    /// How many pairs of a token and a head it has.
    pub fn rows(&self) -> u64 {
        [Axis::Batch, Axis::Token, Axis::Head, Axis::Member].map(|axis| self.length(axis)).iter().product()
    }

    /// This region in pieces no longer than `piece` along `axes`. An empty axis gives one empty piece.
    pub fn pieces(&self, piece: Extent, axes: &[Axis]) -> Vec<Region> {
        axes.iter().fold(vec![self.clone()], |regions, &axis| {
            let (Range { start, end }, step) = (self.0[axis as usize].clone(), piece[axis as usize].max(1));
            let cut = |region: Region| {
                (start..end.max(start + 1)).step_by(step as usize).map(move |first| {
                    let mut region = region.clone();
                    region.0[axis as usize] = first..(first + step).min(end);
                    region
                })
            };
            regions.into_iter().flat_map(cut).collect()
        })
    }

    /// Tells a kernel which region it runs on.
    pub fn describe(&self, params: &mut Params) {
        let range = |axis: Axis| (self.0[axis as usize].start as i32, self.length(axis) as i32);
        (params.first_batch, params.batches) = range(Axis::Batch);
        (params.first_token, params.tokens) = range(Axis::Token);
        (params.first_head, params.heads) = range(Axis::Head);
        (params.first_member, params.members) = range(Axis::Member);
        (params.first_key_batch, params.key_batches) = range(Axis::KeyBatch);
        (params.first_key_row, params.key_rows) = range(Axis::KeyRow);
    }
}

/// An operand before it is narrowed to a region.
#[derive(Clone, Debug)]
pub(super) struct View {
    pub name: &'static str,
    pub source: Source,
    pub dtype: DType,
    pub writable: bool,
    pub offset: u64,
    pub strides: [u64; 3],
    /// The step in memory along each [`Axis`].
    pub steps: [u64; AXES],
    /// Elements that every region needs from its first on; 0 for an empty tensor.
    pub width: u64,
    /// Whether kernels move its rows in runs of elements.
    pub wide: bool,
    pub stashed: bool,
}

impl View {
    /// A tensor that every region needs all of, such as lengths or a table.
    pub fn whole(role: Role, layout: &Layout) -> Self {
        let (dtype, offset) = (layout.dtype(), layout.offset() as u64);
        let first = if layout.shape().len() > 1 { layout.strides()[0] as u64 } else { 0 };
        View {
            name: role.name(),
            source: Source::Tensor(role),
            dtype,
            writable: false,
            offset,
            strides: [first, 0, 1],
            steps: [0; AXES],
            width: (layout.bytes() / dtype.size() as u64).saturating_sub(offset),
            wide: false,
            stashed: false,
        }
    }

    /// A tensor of `[batch, head]` that may be broadcast along either.
    pub fn per_head(role: Role, layout: &Layout) -> Self {
        let [batch, head] = layout.broadcast().1.map(|stride| stride as u64);
        View { strides: [batch, 0, head], ..Self::whole(role, layout) }
    }

    /// A tensor of `[batch, head, query, key]` that may be broadcast. Its last two axes follow `axes`.
    pub fn scores(role: Role, layout: &Layout, axes: [Axis; 2], members: u64) -> Self {
        let [batch, head, query, key] = layout.broadcast().1.map(|stride| stride as u64);
        let mut steps = [batch, 0, head * members, if members > 1 { head } else { 0 }, 0, 0];
        (steps[axes[0] as usize], steps[axes[1] as usize]) = (query, key);
        View {
            strides: [batch, query, head],
            steps,
            width: layout.elements().min(1) as u64,
            ..Self::whole(role, layout)
        }
    }

    /// The same tensor, of which every region needs all along `axes`, where it is as long as `extent` says.
    pub fn uncut(mut self, axes: &[Axis], extent: Extent) -> Self {
        for &axis in axes {
            let step = std::mem::take(&mut self.steps[axis as usize]);
            self.width += self.width.min(1) * extent[axis as usize].saturating_sub(1) * step;
        }
        self
    }

    /// A tensor of `[batch, token, head, element]`, or without the batch. Its first two axes follow `axes`, and each
    /// index of [`Axis::Head`] stands for `members` of its heads.
    pub fn rows(role: Role, layout: &Layout, axes: [Axis; 2], members: u64) -> Self {
        let rank = layout.shape().len();
        let stride = |back: usize| match rank.checked_sub(back) {
            Some(axis) if layout.shape()[axis] > 1 => layout.strides()[axis] as u64,
            _ => 0,
        };
        let width = if layout.elements() == 0 { 0 } else { layout.shape()[rank - 1] as u64 };
        let strides = [stride(4), stride(3), stride(2)];
        let mut steps = [0; AXES];
        steps[axes[0] as usize] = strides[0];
        steps[axes[1] as usize] = strides[1];
        steps[Axis::Head as usize] = strides[2] * members;
        steps[Axis::Member as usize] = if members > 1 { strides[2] } else { 0 };
        View { strides, steps, width, wide: true, ..Self::whole(role, layout) }
    }

    /// A tensor of `[batch, head, token]`, or without the batch.
    pub fn statistics(role: Role, layout: &Layout, members: u64) -> Result<Self> {
        let rank = layout.shape().len();
        let turned = layout.transpose(rank - 2, rank - 1)?;
        let (shape, strides) = ([turned.shape(), &[1]].concat(), [turned.strides(), &[1]].concat());
        let rows = Layout::strided(layout.dtype(), &shape, &strides, layout.offset())?;
        Ok(View { wide: false, ..Self::rows(role, &rows, [Axis::Batch, Axis::Token], members) })
    }

    pub fn named(self, name: &'static str) -> Self {
        View { name, ..self }
    }

    /// A range of each row's elements.
    pub fn columns(self, range: &Range<u64>) -> Self {
        View { offset: self.offset + range.start, width: self.width.min(range.end - range.start), ..self }
    }

    pub fn written(self) -> Self {
        View { writable: true, ..self }
    }

    /// The same layout, `start` bytes into the workspace.
    pub fn in_workspace(self, start: u64) -> Self {
        View { source: Source::Workspace, offset: start / self.dtype.size() as u64, writable: true, ..self }
    }

    pub fn is_aligned(&self) -> bool {
        let run = if self.dtype.size() == 1 { 16 } else { 8 };
        !self.wide || self.strides.iter().chain([&self.offset, &self.width]).all(|elements| elements % run == 0)
    }

    pub fn operand(&self, region: &Region) -> Operand {
        let start: u64 =
            self.offset + region.0.iter().zip(self.steps).map(|(range, step)| range.start * step).sum::<u64>();
        let start = if self.width == 0 { 0 } else { start * self.dtype.size() as u64 };
        let bytes = start..start + self.span(region.0.each_ref().map(|range| range.end - range.start));
        let View { name, source, dtype, writable, wide, stashed, offset, strides, .. } = *self;
        Operand { name, source, dtype, writable, wide, stashed, offset, strides, bytes }
    }

    /// The bytes from a region's first element to its last.
    fn span(&self, extent: Extent) -> u64 {
        let reach: u64 = extent.iter().zip(self.steps).map(|(length, step)| length.saturating_sub(1) * step).sum();
        if self.width == 0 { 0 } else { (reach + self.width) * self.dtype.size() as u64 }
    }
}

/// The largest piece, halving from `extent`, of which every view fits in `limit` bytes. `fixed` is never cut.
pub(super) fn fit(views: &[View], mut extent: Extent, fixed: Option<Axis>, limit: u64) -> Result<Extent> {
    for view in views {
        while view.span(extent) > limit {
            let reach = |axis: &usize| extent[*axis].saturating_sub(1) * view.steps[*axis];
            let free = (0..AXES).filter(|&axis| fixed.is_none_or(|fixed| fixed as usize != axis));
            match free.max_by_key(reach).filter(|axis| reach(axis) > 0) {
                Some(axis) => extent[axis] = extent[axis].div_ceil(2),
                None => {
                    let what = format!("the size in bytes of the smallest part of `{}` that can be bound", view.name);
                    return Err(Error::Limit { what, found: view.span(extent), limit });
                }
            }
        }
    }
    Ok(extent)
}
