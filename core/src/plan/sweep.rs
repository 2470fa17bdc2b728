//! How a tiled kernel's work is divided: into launches, and among workgroups by rows and by keys.
//!
//! Dense problems need no list: a workgroup derives its item from its index. Where lengths live on the device, the
//! schedule kernel writes a list of items, for which this file gives the bounds.

use std::ops::Range;

use super::builder::{Builder, Call, UNBOUNDED};
use super::region::{Axis, Extent, Region, View};
use super::{Dispatch, Params, mask};
use crate::{Addressing, Error, Problem, Result, Tile};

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

/// Bounds on the work of one region.
pub(super) struct Bounds {
    /// Items in the list, or in the grid, for each head.
    pub items: u64,
    /// Those of them that leave partial results, and the rows that these have.
    pub merged: u64,
    pub merged_rows: u64,
}

impl Sweep {
    pub fn tile(&self) -> Tile {
        self.main.variant.tile
    }

    pub fn listed(&self) -> bool {
        self.main.variant.listed
    }

    /// The axes whose cuts divide the keys of a row, and those whose cuts divide the rows.
    pub fn axes(&self, problem: &Problem) -> (&'static [Axis], &'static [Axis]) {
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
            let ordered = target.slices[0] == 0 && self.params.deterministic != 0;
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
    pub fn resident(&self, builder: &Builder) -> u64 {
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

    pub fn bounds(&self, piece: Extent) -> Bounds {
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

    /// The arithmetic of one tile on so many keys.
    fn tile_flops(&self, keys: u64) -> f64 {
        (u64::from(self.tile().rows()) * keys * self.pair_flops) as f64
    }

    /// The workspace that the partial results of one row take.
    fn row_bytes(&self) -> u64 {
        self.params.cuts as u64 * (16 + 4 * self.partial_width)
    }

    /// Half of what is left of the workspace's binding.
    fn room(&self, builder: &Builder) -> u64 {
        builder.binding_bytes().saturating_sub(builder.reserved().end - self.start) / 2
    }

    /// The most rows that a tile has.
    pub fn rows_each(&self, piece: Extent) -> u64 {
        u64::from(self.tile().rows()).min(self.rows_and_tiles(piece).0).max(1)
    }

    /// Finds the largest piece of the problem that one launch can take, and notes in `params` how that is tiled and split.
    pub fn cut(&mut self, builder: &Builder) -> Result<Extent> {
        let [key_row, member, head] = [Axis::KeyRow, Axis::Member, Axis::Head].map(|axis| axis as usize);
        let (tile, transposed) = (self.tile(), self.main.variant.transposed);
        let mut piece = builder.fit(&self.main.views, self.extent)?;
        // A watchdog can also fire on a single tile of a very long sequence.
        let most_flops = builder.target.limits.flops_per_processor.max(self.tile_flops(4096));
        while !self.listed() && self.tile_flops(piece[key_row].min(self.reach())) > most_flops {
            piece[key_row] = piece[key_row].div_ceil(2);
        }
        if piece[member] < self.extent[member] || !transposed && mask::parts_heads(builder.problem) {
            piece[member] = 1;
        }
        self.params.cuts = Region::whole(self.extent).pieces(piece, self.axes(builder.problem).0).len() as i32;
        if self.params.cuts > 1 {
            if builder.problem.options().batch_invariant {
                let why =
                    "batch-invariant mode needs the keys, and the values, to fit one storage binding of this device";
                return Err(Error::Unsupported(why.into()));
            }
            // A launch holds the partial results of at least one tile for each of its heads.
            piece[head] = piece[head].min((self.room(builder) / (u64::from(tile.rows()) * self.row_bytes())).max(1));
            self.main.variant.partial_pool = self.main.variant.page_size > 0;
        }
        let params = &mut self.params;
        (params.tile_rows, params.tile_keys) = (tile.rows() as i32, tile.keys as i32);
        params.group = if transposed { 1 } else { piece[member] as i32 };
        params.group_shift = (params.group as u32).next_power_of_two().ilog2();
        params.group_magic = (1u64 << (31 + params.group_shift)).div_ceil(params.group as u64) as u32;
        params.sharing &= u32::from(piece == self.extent);
        self.params.section = self.section(builder) as i32;
        self.split(builder, piece);
        Ok(piece)
    }

    /// Splits less until the partial results fit the workspace. Returns the bounds then, and the most workgroups in a launch.
    pub fn afford(&mut self, builder: &Builder, piece: Extent) -> (Bounds, u64) {
        let (limits, heads, room) = (builder.target.limits, piece[Axis::Head as usize], self.room(builder));
        let keys =
            if self.main.variant.page_size > 0 { self.reach() } else { self.reach().min(piece[Axis::KeyRow as usize]) };
        let timely = limits.flops_per_processor * f64::from(builder.target.processors) / self.tile_flops(keys.max(1));
        let repeats = self.redo.map_or(1, |redo| self.tile().rows().div_ceil(redo.rows()));
        let most = u64::from(limits.workgroups / repeats).min(timely.max(1.0) as u64).min(room / 64);
        let most_rows = room.min(PARTIAL_BYTES) / self.row_bytes();
        loop {
            let (bounds, Params { parts, sharing, wave, .. }) = (self.bounds(piece), self.params);
            let roomy = bounds.merged_rows * heads <= most_rows;
            let chunk = if roomy { most } else { most.min(most_rows / self.rows_each(piece)) };
            // The parts of a tile are merged together, so they have to be in one launch.
            if parts == 1 && sharing == 0 || roomy && bounds.merged * heads <= chunk {
                let whole = if self.listed() { heads } else { parts as u64 };
                return (bounds, (chunk / whole).max(1) * whole);
            }
            match parts {
                0 if wave > 1 => self.params.wave = wave / 2,
                1 => self.params.sharing = 0,
                _ => self.params.parts = (parts / 2).max(1),
            }
        }
    }
}
