//! A sweep's workspace, and the launches that prepare it and compute.

use std::ops::Range;

use super::abi::{Item, Record};
use super::builder::{Builder, Call, chunks, scratch, status};
use super::mask::Survey;
use super::region::{Axis, Extent, Region, View};
use super::sweep::{Bounds, Sweep};
use super::{Dispatch, Kernel, Params, Variant};
use crate::{Error, Result, Role};

/// The counters that come before those of each split tile.
pub(super) const PROGRESS_BYTES: u64 = 16;

/// A sweep whose workspace is laid out.
pub(super) struct Schedule {
    sweep: Sweep,
    piece: Extent,
    /// The most workgroups in a launch.
    chunk: u64,
    /// How many of the list's first items the finishing kernel has to look at.
    merged: u64,
    /// Workgroups after the main kernel's items, which merge instead.
    mergers: u64,
    workspace: Range<u64>,
    pub records: Range<u64>,
    pub pages: Range<u64>,
}

impl Sweep {
    /// Lays out the workspace, and adds the launches that prepare it.
    pub fn schedule(mut self, builder: &mut Builder) -> Result<Schedule> {
        let piece = self.cut(builder)?;
        let (start, heads) = (self.start, piece[Axis::Head as usize]);
        let [records, pages] = self.reserve_tables(builder);
        let Variant { transposed, sparse, .. } = self.main.variant;
        let survey = sparse.then(|| Survey::reserve(builder, &mut self.params, transposed, start));
        let (bounds, chunk) = self.afford(builder, piece);
        let mergers = self.specialise(builder, piece, &bounds);
        let Variant { fused, persistent, partnered, .. } = self.main.variant;

        let slots = match self.listed() {
            _ if partnered => self.resident(builder) / 2 * u64::from(self.tile().rows()),
            true => (bounds.merged_rows * heads).min(chunk * self.rows_each(piece)) * self.params.cuts as u64,
            false => (bounds.merged * heads).min(chunk) * self.rows_each(piece) * self.params.cuts as u64,
        };
        let items = builder.reserve(if self.listed() { bounds.items * size_of::<Item>() as u64 } else { 0 });
        let flags = builder.reserve(if self.redo.is_some() { chunk.min(bounds.items * heads) * 16 } else { 0 });
        let (at, params) = (|range: &Range<u64>| ((range.start - start) / 16) as u32, &mut self.params);
        (params.capacity, params.items_at, params.pages_at, params.flags_at) =
            (bounds.items as i32, at(&items), at(&pages), at(&flags));
        params.states_at = at(&builder.reserve(slots * 16));
        params.partials_at = at(&builder.reserve(slots * 4 * self.partial_width));
        let workspace = start..builder.reserved().end;
        Error::check_limit("the schedule's size in bytes", workspace.end - start, builder.binding_bytes())?;
        Error::check_limit("the number of tiles", bounds.items * heads, i32::MAX as u64 / 2)?;
        let counts = fused || persistent && (self.listed() || sparse && !transposed);
        let arrivals =
            counts.then(|| scratch("arrivals", &builder.reserve(PROGRESS_BYTES + bounds.merged * heads * 8)));
        self.main.views.extend(arrivals.clone());

        if let Some(survey) = survey {
            survey.launch(builder, self.params, &self.bits, arrivals.clone().filter(|_| !self.listed()))?;
        }
        if self.listed() {
            self.prepare(builder, [&records, &pages, &items], arrivals)?;
        }
        let merged = if fused { 0 } else { bounds.merged };
        Ok(Schedule { sweep: self, piece, chunk, merged, mergers, workspace, records, pages })
    }

    /// Decides who merges partial results, and completes the kernels' variants. Returns how many workgroups only merge.
    fn specialise(&mut self, builder: &Builder, piece: Extent, bounds: &Bounds) -> u64 {
        let (dispatch, Params { wave, sharing, group, .. }) = (builder.target.dispatch, self.params);
        let (persistent, sparse) = (dispatch == Dispatch::Persistent, self.main.variant.sparse);
        // In decode, the last part of a tile to finish can merge the others.
        let by_last = self.tile().key_groups > 1 && wave as u32 <= builder.target.merges && sharing == 0;
        let can_merge = self.main.kernel == Kernel::Attend && (by_last || dispatch != Dispatch::Unordered);
        let fused = can_merge && self.listed() && piece == self.extent && bounds.merged > 0;
        (self.main.variant.fused, self.main.variant.group) = (fused, if persistent { group as u32 } else { 0 });
        for Call { variant, .. } in [&mut self.main, &mut self.finish] {
            *variant = Variant { cut: piece != self.extent, sharing: sharing != 0, persistent, sparse, ..*variant };
        }
        let merged = bounds.merged * piece[Axis::Head as usize];
        if fused && !by_last && !persistent { self.resident(builder).min(merged) } else { 0 }
    }

    /// Sets aside the records and the checked copy of the block table.
    fn reserve_tables(&self, builder: &mut Builder) -> [Range<u64>; 2] {
        let (batch, prefixes) = (self.params.batch as u64, u64::from(self.params.sharing));
        let records = if self.listed() { batch * (1 + prefixes) + 2 } else { 0 };
        [records * size_of::<Record>() as u64, batch * self.params.table_width as u64 * 4]
            .map(|bytes| builder.reserve(bytes))
    }

    fn prepare(
        &self,
        builder: &mut Builder,
        [records, pages, items]: [&Range<u64>; 3],
        arrivals: Option<View>,
    ) -> Result<()> {
        let Variant { transposed, chunked, prefixed, sparse, .. } = self.main.variant;
        let variant = Variant { transposed, chunked, prefixed, sparse, ..Variant::default() };
        let prefixes = builder.whole(&[Role::PrefixLens]);
        let mut launch = |kernel: Kernel, more: Vec<View>, workgroups: u64| {
            let views = [self.lengths.clone(), vec![scratch("records", records)], more].concat();
            builder.spread(&Call { kernel, variant, views }, self.params, self.extent, |_| workgroups)
        };
        if let Some(table) = self.table.clone() {
            launch(Kernel::Pages, vec![table, scratch("pages", pages)], self.params.batch as u64)?;
        }
        launch(
            Kernel::Schedule,
            [scratch("items", items), status()].into_iter().chain(arrivals).chain(prefixes).collect(),
            1,
        )
    }
}

impl Schedule {
    /// Adds the launches that compute.
    pub fn launch(self, builder: &mut Builder) {
        let Schedule { mut sweep, piece, chunk, merged, mergers, workspace, .. } = self;
        for call in [&mut sweep.main, &mut sweep.finish] {
            call.views.push(scratch("workspace", &workspace));
        }
        let tile_rows = sweep.tile().rows();
        let redo = sweep.redo.map(|tile| {
            let call = Call {
                kernel: sweep.main.kernel,
                variant: Variant { tile, plain: true, redo: true, ..sweep.main.variant },
                views: sweep.main.views.clone(),
            };
            (call, u64::from(tile_rows.div_ceil(tile.rows())))
        });
        let (key_axes, row_axes) = sweep.axes(builder.problem);
        for region in Region::whole(sweep.extent).pieces(piece, row_axes) {
            let heads = region.length(Axis::Head);
            let items = sweep.bounds(region.0.each_ref().map(|range| range.end - range.start)).items;
            // A list's chunks hold whole items, also where the last region has fewer heads.
            let chunk = if sweep.listed() { chunk / piece[Axis::Head as usize] * heads } else { chunk };
            for work in chunks(items * heads, chunk) {
                for (cut, keys) in (0..).zip(region.pieces(piece, key_axes)) {
                    let params = Params { cut, ..sweep.params };
                    let most = if sweep.main.variant.persistent { sweep.resident(builder) & !1 } else { u64::MAX };
                    builder.launch(
                        &sweep.main,
                        params,
                        &keys,
                        work.start..(work.end * (1 + u64::from(sweep.main.variant.partnered)) + mergers).min(most),
                    );
                    if let Some((call, repeats)) = &redo {
                        builder.launch(call, params, &keys, work.start..work.start + (work.end - work.start) * repeats);
                    }
                }
                let end = work.end.min(merged * heads);
                if work.start < end {
                    builder.launch(&sweep.finish, sweep.params, &region, work.start..end);
                }
            }
        }
    }
}
