//! Blocks as few kernel calls.
//!
//! A call has one band, so packed blocks share a call where one band masks them all rightly. The rows between them
//! become sequences that have no keys, or no queries, so nothing has to be moved.

use std::cmp::Reverse;
use std::ops::Range;

use super::blocks::{Band, Block};
use super::builder::Builder;
use super::job::Job;
use super::program::View;
use crate::Role::*;
use crate::{Alignment, Offsets, Operation, Options, Tensors, Window};

/// A gap of this many rows costs less than another call.
const FREE_GAP: usize = 1024;

/// Blocks that one kernel takes.
#[derive(Clone, Debug)]
pub(super) struct Call {
    /// In order, and apart in both queries and keys.
    blocks: Vec<Block>,
    /// Relative to the alignment.
    band: Band,
    alignment: Alignment,
    /// Whether no earlier call has any of its rows, so that it is the one to count the sinks.
    pub is_first: bool,
}

/// How far an alignment moves a block's diagonal.
fn lead(alignment: Alignment, block: &Block) -> i64 {
    if alignment == Alignment::TopLeft { 0 } else { block.keys.len() as i64 - block.queries.len() as i64 }
}

/// Whether a sequence's number in its call has to follow its document's.
fn is_numbered(job: &Job) -> bool {
    job.options.dropout.is_some() || job.has_slope_rows()
}

impl Call {
    pub fn new(block: Block, alignment: Alignment) -> Self {
        Call { band: block.band.moved(-lead(alignment, &block)), blocks: vec![block], alignment, is_first: false }
    }

    /// Every document with all its queries and keys.
    pub fn whole(job: &Job) -> Self {
        let (band, boundaries) = (Band::of(job, 0), job.sharding.boundaries());
        let block = |document: usize| {
            let tokens = boundaries[document]..boundaries[document + 1];
            Block { document, queries: tokens.clone(), keys: tokens, origin: [0; 2], band }
        };
        let blocks = (0..job.sharding.documents()).map(block).collect();
        Call { blocks, band, alignment: Alignment::TopLeft, is_first: true }
    }

    /// The rows that it writes, those between its blocks included.
    pub fn queries(&self) -> Range<usize> {
        self.blocks[0].queries.start..self.blocks[self.blocks.len() - 1].queries.end
    }

    pub fn keys(&self) -> Range<usize> {
        self.blocks[0].keys.start..self.blocks[self.blocks.len() - 1].keys.end
    }

    /// Where the first row stands. Without ALiBi and dropout, any place between the edges will do.
    fn shift(&self) -> i64 {
        let Band { low, high, shift } = self.band;
        shift.unwrap_or(if low.is_none() {
            high.unwrap_or(0)
        } else {
            0.max(low.unwrap_or(0)).min(high.unwrap_or(i64::MAX))
        })
    }

    /// Where among its blocks another can go.
    fn place(&self, job: &Job, block: &Block) -> Option<usize> {
        if !job.shape.packed || !block.fits(self.band.moved(lead(self.alignment, block)), 0, block.keys.len()) {
            return None;
        }
        let place = self.blocks.partition_point(|other| other.queries.start < block.queries.start);
        let (before, after) = (self.blocks[..place].last(), self.blocks.get(place));
        let follows = |a: &Block, b: &Block| match is_numbered(job) {
            true => (a.queries.end, a.keys.end) == (b.queries.start, b.keys.start) && a.document < b.document,
            false => a.queries.end <= b.queries.start && a.keys.end <= b.keys.start,
        };
        let is_in_order = before.is_none_or(|a| follows(a, block)) && after.is_none_or(|b| follows(block, b));
        let (rows, own) = (self.queries(), &block.queries);
        let gap = own.start.saturating_sub(rows.end).max(rows.start.saturating_sub(own.end));
        let is_near = gap <= FREE_GAP + rows.len() + own.len();
        let drops_alike = job.options.dropout.is_none() || block.origin == self.blocks[0].origin;
        (is_in_order && is_near && drops_alike).then_some(place)
    }

    /// The boundaries of the queries and of the keys, and the documents whose numbers the sequences have.
    fn sequences(&self, job: &Job) -> ([Vec<usize>; 2], Range<usize>) {
        // Dropout hashes a sequence's number, so empty sequences stand in for all earlier documents.
        let first = if job.options.dropout.is_some() { 0 } else { self.blocks[0].document };
        let start = [self.queries().start, self.keys().start];
        let mut ends = vec![start];
        for block in &self.blocks {
            let last = ends[ends.len() - 1];
            if is_numbered(job) {
                ends.resize(block.document - first + 1, last);
            }
            ends.extend((last[0] < block.queries.start).then_some([block.queries.start, last[1]]));
            ends.extend((last[1] < block.keys.start).then_some([block.queries.start, block.keys.start]));
            ends.push([block.queries.end, block.keys.end]);
        }
        ([0, 1].map(|side| ends.iter().map(|end| end[side] - start[side]).collect()), first..first + ends.len() - 1)
    }

    /// Adds the kernel. `tensors` are cut to this call's rows and to the query heads `heads`.
    pub fn launch(&self, builder: &mut Builder, mut tensors: Tensors<View>, heads: &Range<usize>, accumulate: bool) {
        let (job, shift) = (builder.job, self.shift());
        let [query, key] = match job.options.dropout {
            Some(_) => self.blocks[0].origin.map(|position| position as u32),
            None => [shift.max(0) as u32, (-shift).max(0) as u32],
        };
        let head = if job.options.dropout.is_some() { heads.start as u32 } else { 0 };
        let [left, right] = [self.band.low.map(|low| shift - low), self.band.high.map(|high| high - shift)];
        let mut options = Options {
            causal: right == Some(0),
            window: Window {
                left: left.map(|left| left as u32),
                right: right.filter(|&right| right > 0).map(|right| right as u32),
            },
            alignment: self.alignment,
            offsets: Offsets { query, key, head },
            f32_output: false,
            accumulate,
            ..job.options
        };
        let mut slopes = job.slopes.is_some().then(|| builder.input(AlibiSlopes).last(heads));
        if job.shape.packed {
            let ([queries, keys], documents) = self.sequences(job);
            tensors.extend([(CuSeqlensQ, builder.table(queries)), (CuSeqlensK, builder.table(keys))]);
            slopes = slopes.map(|slopes| if job.has_slope_rows() { slopes.narrow(2, &documents) } else { slopes });
            options.max_query_len = self.blocks.iter().map(|block| block.queries.len()).max();
            options.max_key_len = self.blocks.iter().map(|block| block.keys.len()).max();
        }
        tensors.extend(slopes.map(|slopes| (AlibiSlopes, slopes)));
        let is_backward = tensors.has(Dq);
        if job.sinks && self.is_first {
            tensors.set(Sinks, builder.input(Sinks).last(heads));
            tensors.extend(is_backward.then(|| (Dsinks, builder.result(Dsinks).last(heads))));
        }
        let pairs = self.blocks.iter().map(|block| block.band.pairs(block.queries.len(), block.keys.len())).sum();
        builder.kernel(if is_backward { Operation::Backward } else { Operation::Forward }, tensors, options, pairs);
    }
}

fn group(job: &Job, blocks: &[Block], alignment: Alignment) -> Vec<Call> {
    let mut calls: Vec<Call> = Vec::new();
    for block in blocks {
        let found = calls.iter_mut().rev().find_map(|call| Some((call.place(job, block)?, call)));
        match found {
            Some((place, call)) => call.blocks.insert(place, block.clone()),
            None => calls.push(Call::new(block.clone(), alignment)),
        }
    }
    calls
}

/// Calls that hold each block once, those with the most rows first.
pub(super) fn calls(job: &Job, mut blocks: Vec<Block>) -> Vec<Call> {
    // A block with fewer edges may fit the band of one with more, but never the other way round.
    blocks.sort_by_key(|block| Reverse(block.band.low.iter().chain(&block.band.high).count()));
    let mut calls = group(job, &blocks, Alignment::TopLeft);
    if job.shape.packed && job.options.dropout.is_none() {
        let others = group(job, &blocks, Alignment::BottomRight);
        if others.len() < calls.len() && others.iter().all(|call| call.shift() == 0) {
            calls = others;
        }
    }
    calls.sort_by_key(|call| Reverse(call.queries().len()));
    calls
}
