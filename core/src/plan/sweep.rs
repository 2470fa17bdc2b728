//! The schedule of a tiled kernel: which workgroup takes which rows and keys, and where partial results go.
//!
//! Dense problems need no list: a workgroup derives its item from its index. Where lengths live on the device, the
//! schedule kernel writes a list of items, for which this file gives the bounds.

use std::ops::Range;

use super::abi::{Item, Record};
use super::builder::{Builder, Call, UNBOUNDED, chunks, scratch, status};
use super::mask::{self, Survey};
use super::region::{Axis, Extent, Region, View};
use super::{Dispatch, Kernel, Params, Variant};
use crate::{Addressing, Error, Problem, Result, Role, Tile};

/// The keys and values that workgroups running side by side should fit in.
const CACHE_BYTES: u64 = 16 << 20;
/// The fewest pairs of a sequence and a head that run side by side in a deterministic fused backward pass.
const ORDERED_SECTION: u64 = 8;
/// Tiles of at most this many rows are bound by memory, and their partial results are cheap.
pub(super) const NARROW_ROWS: u32 = 16;
/// The fewest keys that are worth a part, under a narrow and under a wide tile.
const PART_KEYS: [u32; 2] = [64, 512];
/// A partner's help pays for tiles with more keys than this.
const PARTNER_KEYS: u64 = 640;
/// How many times over narrow tiles may be split to fill the device.
const NARROW_WAVES: u64 = 4;
/// The most scratch memory for partial results that splitting may take.
const PARTIAL_BYTES: u64 = 256 << 20;

/// The counters that come before those of each split tile.
pub(super) const PROGRESS_BYTES: u64 = 16;

/// The most keys that a sequence is expected to have.
pub(super) fn most_keys(problem: &Problem) -> usize {
    let keys = problem.shape().keys;
    let on_device = problem.shape().addressing != Addressing::Dense;
    problem.options().max_key_len.filter(|_| on_device).map_or(keys, |most| most.min(keys))
}

/// A tiled kernel to schedule.
#[derive(Clone)]
pub(super) struct Sweep {
    /// The kernel, with every operand but the workspace.
    pub main: Call,
    /// The tile of the kernel that redoes the tiles that it declines.
    pub redo: Option<Tile>,
    /// What turns its partial results into results, with every operand but the workspace.
    pub finish: Call,
    pub params: Params,
    pub extent: Extent,
    /// The index tensors, under the names that the schedule kernel gives them.
    pub lengths: Vec<View>,
    /// The block table.
    pub table: Option<View>,
    /// The most keys that a sequence is expected to have.
    pub keys: u64,
    /// Floats in a row of partial results.
    pub partial_width: u64,
    /// Operations for each pair of a row and a key.
    pub pair_flops: u64,
    /// Where the part of the workspace that its kernels see starts.
    pub start: u64,
    /// The bits of the mask.
    pub bits: Range<u64>,
}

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

/// Bounds on the work of one region.
struct Bounds {
    /// Items in the list, or in the grid, for each head.
    items: u64,
    /// Those of them that leave partial results, and the rows that these have.
    merged: u64,
    merged_rows: u64,
}

impl Sweep {
    fn tile(&self) -> Tile {
        self.main.variant.tile
    }

    fn listed(&self) -> bool {
        self.main.variant.listed
    }

    /// The axes whose cuts divide the keys of a row, and those whose cuts divide the rows.
    fn axes(&self, problem: &Problem) -> (&'static [Axis], &'static [Axis]) {
        use Axis::*;
        if self.main.variant.transposed {
            return (&[KeyRow, Member], &[Batch, Token, Head]);
        }
        let keys: &[Axis] = if problem.shape().is_cached() { &[KeyBatch, KeyRow] } else { &[KeyRow] };
        (keys, &[Batch, Token, Head, Member])
    }

    /// The most keys that one tile visits.
    fn reach(&self) -> u64 {
        let window = self.params.left as u64 + self.params.right as u64 + u64::from(self.tile().rows());
        self.keys.min(window)
    }

    /// Rows in all sequences together, and the most tiles that they can make.
    fn rows_and_tiles(&self, piece: Extent) -> (u64, u64) {
        let (tile, group) = (u64::from(self.tile().rows()), self.params.group as u64);
        let extent = if self.listed() { self.extent } else { piece };
        let (batches, rows) = (extent[Axis::Batch as usize], extent[Axis::Token as usize] * group);
        if self.params.most_rows != UNBOUNDED {
            let records = self.params.batch as u64 + 2;
            return (rows.min(records * tile), records);
        }
        let ragged =
            (rows / tile + self.params.batch as u64 + 2).min(extent[Axis::Token as usize] * group.div_ceil(tile));
        (batches * rows, if self.params.packed != 0 { ragged } else { batches * rows.div_ceil(tile) })
    }

    /// How many pairs of a sequence and a head of a dense problem run side by side.
    fn section(&self, builder: &Builder) -> u64 {
        let target = builder.target;
        let units = (self.extent[Axis::Batch as usize] * self.extent[Axis::Head as usize]).clamp(1, 1 << 20);
        let uneven = self.params.left != UNBOUNDED || self.params.right != UNBOUNDED;
        let cached = if uneven { (CACHE_BYTES / (self.keys * self.pair_flops).max(1)).clamp(1, units) } else { 1 };
        if self.main.variant.transposed {
            // Blocks that take turns at dQ should not start together.
            let ordered = target.slices[0] == 0 && self.params.invariant != 0;
            return cached.max(if ordered { ORDERED_SECTION } else { 1 });
        }
        if target.dispatch != Dispatch::Persistent || !uneven {
            return cached;
        }
        // A fixed assignment evens out if the sections are alike, and each fills the device twice.
        let tiles = (self.extent[Axis::Token as usize] * self.params.group as u64).div_ceil(self.tile().rows().into());
        let least = cached.max((2 * self.resident(builder)).div_ceil(tiles.max(1)));
        units.div_ceil(((units + least / 2) / least).max(1))
    }

    /// How many workgroups fill the device.
    fn resident(&self, builder: &Builder) -> u64 {
        (builder.target.processors * self.tile().resident).into()
    }

    /// Decides how keys are split, in `params`.
    fn split(&mut self, builder: &Builder, piece: Extent) {
        let (tile, options) = (self.tile(), builder.problem.options());
        let narrow = tile.rows() <= NARROW_ROWS;
        let wave = (self.resident(builder) / piece[Axis::Head as usize]).max(1);
        let streams = if self.main.variant.transposed { self.params.heads_per_kv as u32 } else { 1 };
        let part_tiles = PART_KEYS[usize::from(!narrow)].div_ceil(tile.keys).div_ceil(streams);
        let useful = (self.reach().div_ceil(tile.keys.into()) / u64::from(part_tiles)).max(1);
        let (rows, tiles) = self.rows_and_tiles(piece);
        // Rows that fill the device leave little to gain, unless a cache makes a few sequences far longer than the rest.
        let full = rows / u64::from(tile.rows())
            >= if builder.problem.shape().is_cached() { 4 * wave } else { wave.div_ceil(2) };
        let triangle = options.causal && 2 * self.extent[Axis::Token as usize] > self.reach();
        let persistent = builder.target.dispatch == Dispatch::Persistent && !self.main.variant.transposed;
        // Partners even out a triangle that fills the device once, or halve the tiles of a problem that leaves it half idle.
        let fit = wave / tiles.max(1);
        let free = options.splits.is_none() && !options.batch_invariant && !self.listed() && tile.resident == 1;
        let free = free && !self.main.variant.sparse;
        let helps = fit.min(useful) <= 3 && fit >= 2 - u64::from(triangle) && self.reach() > PARTNER_KEYS;
        self.main.variant.partnered = persistent && free && helps;
        let parts = match options.splits {
            _ if builder.target.slices[0] == 0 && self.main.variant.slices > 1 => 1,
            Some(splits) => u64::from(splits).min(self.keys.div_ceil(tile.keys.into())).max(1),
            None if options.batch_invariant || self.main.variant.partnered => 1,
            // A triangle's longest tiles take twice the average, so it needs two waves to finish evenly.
            None if !self.listed() => (wave * (1 + u64::from(triangle && !persistent)) / tiles.max(1)).clamp(1, useful),
            None if full || useful == 1 => 1,
            None => 0,
        };
        let params = &mut self.params;
        (params.parts, params.part_tiles) = (parts as i32, part_tiles as i32);
        // Room for more waves costs time: the list's empty items still have to be launched, after the real ones.
        (params.wave, params.waves) = (wave as i32, if narrow && tiles > wave { NARROW_WAVES } else { 1 } as i32);
    }

    fn bounds(&self, piece: Extent) -> Bounds {
        let Params { parts, wave, waves, cuts, sharing, batch, .. } = self.params;
        let (mut rows, mut tiles) = self.rows_and_tiles(piece);
        if sharing != 0 {
            (rows, tiles) = (2 * rows, 2 * tiles + batch as u64 / 2);
        }
        let tile_rows = u64::from(self.tile().rows()).min(rows);
        // The schedule shares out at most this many parts, by rounding down.
        let shared_out = if parts == 0 { wave as u64 * waves as u64 } else { 0 };
        let each = parts.max(1) as u64;
        let (merged, merged_rows) =
            if each > 1 || cuts > 1 || sharing != 0 { (tiles * each, rows * each) } else { (0, 0) };
        // Where any tile gets a share, its first part would be counted twice.
        let items = tiles * each + shared_out.saturating_sub(1);
        Bounds { items, merged: (merged + shared_out).min(items), merged_rows: merged_rows + shared_out * tile_rows }
    }

    /// Lays out the workspace, and adds the launches that prepare it.
    pub fn schedule(mut self, builder: &mut Builder) -> Result<Schedule> {
        let (tile, limits) = (self.tile(), builder.target.limits);
        let mut piece = builder.fit(&self.main.views, self.extent)?;
        let tile_flops = |keys: u64| (u64::from(tile.rows()) * keys * self.pair_flops) as f64;
        // A watchdog can also fire on a single tile of a very long sequence.
        while !self.listed()
            && tile_flops(piece[Axis::KeyRow as usize].min(self.reach()))
                > limits.flops_per_processor.max(tile_flops(4096))
        {
            piece[Axis::KeyRow as usize] = piece[Axis::KeyRow as usize].div_ceil(2);
        }
        let Variant { transposed, sparse, .. } = self.main.variant;
        if piece[Axis::Member as usize] < self.extent[Axis::Member as usize]
            || !transposed && mask::parts_heads(builder.problem)
        {
            piece[Axis::Member as usize] = 1;
        }
        let cut_keys =
            if self.main.variant.page_size > 0 { self.reach() } else { self.reach().min(piece[Axis::KeyRow as usize]) };
        let affordable =
            limits.flops_per_processor * f64::from(builder.target.processors) / tile_flops(cut_keys.max(1));
        let cuts = Region::whole(self.extent).pieces(piece, self.axes(builder.problem).0).len() as u64;
        if cuts > 1 && builder.problem.options().batch_invariant {
            let why = "batch-invariant mode needs the keys, and the values, to fit one storage binding of this device";
            return Err(Error::Unsupported(why.into()));
        }
        // With cut keys, a launch holds the partial results of at least one tile for each of its heads.
        let row_bytes = cuts * (16 + 4 * self.partial_width);
        if cuts > 1 {
            let heads = builder.binding_bytes().saturating_sub(builder.reserved().end - self.start)
                / 2
                / (u64::from(tile.rows()) * row_bytes);
            piece[Axis::Head as usize] = piece[Axis::Head as usize].min(heads.max(1));
        }
        self.main.variant.partial_pool = cuts > 1 && self.main.variant.page_size > 0;
        let params = &mut self.params;
        (params.tile_rows, params.tile_keys, params.cuts) = (tile.rows() as i32, tile.keys as i32, cuts as i32);
        params.group = if self.main.variant.transposed { 1 } else { piece[Axis::Member as usize] as i32 };
        params.group_shift = (params.group as u32).next_power_of_two().ilog2();
        params.group_magic = (1u64 << (31 + params.group_shift)).div_ceil(params.group as u64) as u32;
        params.sharing &= u32::from(piece == self.extent);
        self.params.section = self.section(builder) as i32;
        self.split(builder, piece);

        let start = self.start;
        let [records, pages] = self.reserve_tables(builder);
        let survey = sparse.then(|| Survey::reserve(builder, &mut self.params, transposed, start));
        let heads = piece[Axis::Head as usize];
        let room = builder.binding_bytes().saturating_sub(builder.reserved().end - start) / 2;
        let repeats = self.redo.map_or(1, |redo| tile.rows().div_ceil(redo.rows()));
        let most = (u64::from(limits.workgroups / repeats)).min(affordable.max(1.0) as u64).min(room / 64);
        let most_rows = room.min(PARTIAL_BYTES) / row_bytes;
        let rows_each = u64::from(tile.rows()).min(self.rows_and_tiles(piece).0).max(1);
        let (bounds, chunk) = loop {
            let (bounds, Params { parts, sharing, wave, .. }) = (self.bounds(piece), self.params);
            let roomy = bounds.merged_rows * heads <= most_rows;
            let chunk = if roomy { most } else { most.min(most_rows / rows_each) };
            // The parts of a tile are merged together, so they have to be in one launch.
            if parts == 1 && sharing == 0 || roomy && bounds.merged * heads <= chunk {
                let whole = if self.listed() { heads } else { parts as u64 };
                break (bounds, (chunk / whole).max(1) * whole);
            }
            match parts {
                0 if wave > 1 => self.params.wave = wave / 2,
                1 => self.params.sharing = 0,
                _ => self.params.parts = (parts / 2).max(1),
            }
        };

        let at = |range: &Range<u64>| ((range.start - start) / 16) as u32;
        let slots = if self.listed() { bounds.merged_rows * heads } else { bounds.merged * heads * rows_each }
            .min(chunk * rows_each)
            * cuts;
        let partnered = self.main.variant.partnered;
        let slots = if partnered { self.resident(builder) / 2 * u64::from(tile.rows()) } else { slots };
        let dispatch = builder.target.dispatch;
        let persistent = dispatch == Dispatch::Persistent;
        // In decode, the last part of a tile to finish can merge the others.
        let by_last =
            tile.key_groups > 1 && self.params.wave as u32 <= builder.target.merges && self.params.sharing == 0;
        let can_merge = self.main.kernel == Kernel::Attend && (by_last || dispatch != Dispatch::Unordered);
        let fused = can_merge && self.listed() && piece == self.extent && bounds.merged > 0;
        let mergers =
            if fused && !by_last && !persistent { self.resident(builder).min(bounds.merged * heads) } else { 0 };
        (self.main.variant.fused, self.main.variant.group) =
            (fused, if persistent { self.params.group as u32 } else { 0 });
        for Call { variant, .. } in [&mut self.main, &mut self.finish] {
            (variant.cut, variant.sharing, variant.persistent) =
                (piece != self.extent, self.params.sharing != 0, persistent);
            variant.sparse = sparse;
        }
        let flags = if self.redo.is_some() { chunk.min(bounds.items * heads) } else { 0 };
        let items = builder.reserve(if self.listed() { bounds.items * size_of::<Item>() as u64 } else { 0 });
        let flags = builder.reserve(flags * 16);
        let params = &mut self.params;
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
        Ok(Schedule {
            sweep: self,
            piece,
            chunk,
            merged: if fused { 0 } else { bounds.merged },
            mergers,
            workspace,
            records,
            pages,
        })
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
