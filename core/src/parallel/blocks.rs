//! The rectangles of a document's mask that lie between some queries and some keys.

use std::ops::Range;

use super::job::Job;
use super::sharding::{Piece, overlap};

/// Which keys of a rectangle each of its rows sees. Both count from 0.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) struct Band {
    /// Row i sees no key before i + low.
    pub low: Option<i64>,
    /// Row i sees no key after i + high.
    pub high: Option<i64>,
    /// Row i stands at key i + shift, if ALiBi or dropout has to know.
    pub shift: Option<i64>,
}

impl Band {
    /// The band of a rectangle whose first row stands `shift` keys after its first key.
    pub fn of(job: &Job, shift: i64) -> Self {
        let [left, right] = job.reach();
        let is_placed = job.slopes.is_some() || job.options.dropout.is_some();
        Band {
            low: left.map(|left| shift - left),
            high: right.map(|right| shift + right),
            shift: is_placed.then_some(shift),
        }
    }

    /// The same band, with `keys` more keys in front.
    pub fn moved(self, keys: i64) -> Self {
        let [low, high, shift] = [self.low, self.high, self.shift].map(|edge| edge.map(|edge| edge + keys));
        Band { low, high, shift }
    }

    /// Those of `keys` keys that some of `rows` sees.
    pub fn seen(self, rows: Range<usize>, keys: usize) -> Range<usize> {
        let edge = |row: usize, edge: i64| (row as i64 + edge).clamp(0, keys as i64) as usize;
        let start = self.low.map_or(0, |low| edge(rows.start, low));
        start..self.high.map_or(keys, |high| edge(rows.end, high)).max(start)
    }

    /// The scores in a rectangle.
    pub fn pairs(self, rows: usize, keys: usize) -> u64 {
        (0..rows).map(|row| self.seen(row..row + 1, keys).len() as u64).sum()
    }
}

/// Queries and keys of one document. Unless there are no keys, every row sees one.
#[derive(Clone, Debug)]
pub(super) struct Block {
    pub document: usize,
    /// Rows of the rank's queries.
    pub queries: Range<usize>,
    /// Rows of the keys at hand.
    pub keys: Range<usize>,
    /// The positions of the first query and of the first key, if the band has a shift.
    pub origin: [usize; 2],
    pub band: Band,
}

impl Block {
    /// Whether `band` over `keys` keys shows this block's rows just what they see, if they come after `before` others.
    pub fn fits(&self, band: Band, before: usize, keys: usize) -> bool {
        // Each edge rises by one a row until it meets a side, so two edges that agree at both ends agree between.
        let agrees = |row: usize| {
            band.seen(before + row..before + row + 1, keys) == self.band.seen(row..row + 1, self.keys.len())
        };
        band.shift == self.band.shift && agrees(0) && agrees(self.queries.len() - 1)
    }

    /// One block for this and the next keys, if nothing is masked where they meet.
    fn widened(&self, next: &Block) -> Option<Block> {
        let meets = self.queries == next.queries && self.keys.end == next.keys.start;
        let band = Band { low: self.band.low, ..next.band.moved(self.keys.len() as i64) };
        (meets && self.band.high.is_none() && next.band.low.is_none()).then(|| Block {
            keys: self.keys.start..next.keys.end,
            band,
            ..self.clone()
        })
    }

    /// One block for this and the next queries, if together they are unmasked or causal.
    fn lengthened(&self, next: &Block) -> Option<Block> {
        let meets = self.queries.end == next.queries.start && self.keys.start == next.keys.start;
        let (queries, keys) = (self.queries.start..next.queries.end, next.keys.clone());
        let causal = Band { high: Some(keys.len() as i64 - queries.len() as i64), ..Band::default() };
        let fits =
            |&band: &Band| meets && self.fits(band, 0, keys.len()) && next.fits(band, self.queries.len(), keys.len());
        let band = [Band::default(), causal].into_iter().find(fits)?;
        Some(Block { queries, keys, band, ..self.clone() })
    }
}

/// The pieces of one document, among sorted ones.
fn of_document(pieces: &[Piece], document: usize) -> &[Piece] {
    let before = |document: usize| pieces.partition_point(|piece| piece.document < document);
    &pieces[before(document)..before(document + 1)]
}

/// The part of `keys` that `queries` sees, if any.
fn seen_part(job: &Job, queries: &Piece, keys: &Piece) -> Option<Range<usize>> {
    let seen = overlap(&Band::of(job, 0).seen(queries.positions.clone(), keys.positions.end), &keys.positions);
    (!seen.is_empty()).then_some(seen)
}

/// Each piece of `keys`, from the first of its tokens that any of `queries` sees to the last.
pub(super) fn needed<'a>(job: &'a Job, queries: &'a [Piece], keys: &'a [Piece]) -> impl Iterator<Item = Piece> + 'a {
    keys.iter().filter_map(|keys| {
        let parts = of_document(queries, keys.document).iter().filter_map(|queries| seen_part(job, queries, keys));
        Some(keys.narrow(parts.reduce(|a, b| a.start.min(b.start)..a.end.max(b.end))?))
    })
}

fn block(job: &Job, queries: &Piece, keys: &Piece) -> Option<Block> {
    let keys = keys.narrow(seen_part(job, queries, keys)?);
    let [left, right] = job.reach();
    let mirrored = Band { low: right.map(|right| -right), high: left, shift: None };
    let seeing = mirrored.seen(keys.positions.clone(), queries.positions.end);
    let queries = queries.narrow(overlap(&seeing, &queries.positions));
    let origin = [queries.positions.start, keys.positions.start];
    let mut band = Band::of(job, origin[0] as i64 - origin[1] as i64);
    if band.shift.is_none() {
        // Without the edges that cut nothing, blocks can be joined, and calls at different places share a plan.
        band.low = band.low.filter(|low| low + queries.positions.len() as i64 > 1);
        band.high = band.high.filter(|high| high + 1 < keys.positions.len() as i64);
    }
    Some(Block { document: keys.document, queries: queries.rows(), keys: keys.rows(), origin, band })
}

/// Adds a block, as part of the last one if `join` can make it so.
fn push(blocks: &mut Vec<Block>, block: Block, join: fn(&Block, &Block) -> Option<Block>) {
    let last = blocks.last().filter(|last| last.document == block.document && last.band.shift.is_none());
    match last.and_then(|last| join(last, &block)) {
        Some(joined) => *blocks.last_mut().expect("it was just read") = joined,
        None => blocks.push(block),
    }
}

/// Blocks that hold each score between sorted pieces once, in the order of their documents.
pub(super) fn blocks(job: &Job, queries: &[Piece], keys: &[Piece]) -> Vec<Block> {
    let (mut wide, mut blocks) = (Vec::new(), Vec::new());
    for queries in queries {
        let found = of_document(keys, queries.document).iter().filter_map(|keys| block(job, queries, keys));
        found.for_each(|block| push(&mut wide, block, Block::widened));
    }
    wide.into_iter().for_each(|block| push(&mut blocks, block, Block::lengthened));
    blocks
}
