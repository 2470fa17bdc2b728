//! Which rank holds which tokens.

use std::ops::Range;

use crate::{Error, MAX_ROWS, Result};

/// How a sequence is divided among W ranks, and how they attend to it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Scheme {
    /// Rank r holds chunk r of W, of each document. In step s it attends to the keys of rank r - s.
    Ring,
    /// The same with chunks r and 2W - 1 - r of 2W, which evens out the work under a causal mask.
    Zigzag,
    /// Rank r holds slice r of the packed stream. It gathers all the keys that it sees, a few heads at a time.
    Llama3 {
        /// How many KV heads are gathered at a time.
        heads_k_stride: usize,
    },
    /// Rank r holds slice r of the packed stream. The ranks trade tokens for heads, attend, and trade back.
    Ulysses,
}

/// Neighbouring tokens of one document that lie in neighbouring rows.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct Piece {
    pub document: usize,
    /// Counted from the document's start.
    pub positions: Range<usize>,
    /// The first token's row.
    pub row: usize,
}

impl Piece {
    pub fn rows(&self) -> Range<usize> {
        self.row..self.row + self.positions.len()
    }

    /// The part at `positions`.
    pub fn narrow(&self, positions: Range<usize>) -> Piece {
        Piece { document: self.document, row: self.row + positions.start - self.positions.start, positions }
    }

    /// Lays sorted tokens out in rows from 0 on, in as few pieces as can be.
    pub fn in_a_row(parts: impl Iterator<Item = (usize, Range<usize>)>) -> Vec<Piece> {
        let mut pieces: Vec<Piece> = Vec::new();
        for (document, positions) in parts.filter(|(_, positions)| !positions.is_empty()) {
            match pieces.last_mut() {
                Some(last) if (last.document, last.positions.end) == (document, positions.start) => {
                    last.positions.end = positions.end;
                }
                _ => pieces.push(Piece { document, positions, row: rows_of(&pieces) }),
            }
        }
        pieces
    }
}

/// The rows that pieces take, if they are in a row.
pub(super) fn rows_of(pieces: &[Piece]) -> usize {
    pieces.last().map_or(0, |last| last.rows().end)
}

/// Part `n` of `0..length` in `parts` parts, of which the first are one longer if need be.
pub(super) fn part(length: usize, parts: usize, n: usize) -> Range<usize> {
    let start = |n: usize| n * (length / parts) + n.min(length % parts);
    start(n)..start(n + 1)
}

/// What two ranges share, which may be an empty range.
pub(super) fn overlap(a: &Range<usize>, b: &Range<usize>) -> Range<usize> {
    let start = a.start.max(b.start);
    start..a.end.min(b.end).max(start)
}

/// Refuses boundaries that do not rise from 0.
pub(super) fn check_boundaries(name: &'static str, boundaries: &[usize]) -> Result<()> {
    if boundaries.len() < 2 || boundaries[0] != 0 {
        let found = format!("{:?} at the start", &boundaries[..boundaries.len().min(2)]);
        return Err(Error::invalid(name, found, "0, and then each document's end"));
    }
    if let Some(pair) = boundaries.windows(2).find(|pair| pair[0] > pair[1]) {
        return Err(Error::invalid(name, format!("{} before {}", pair[0], pair[1]), "numbers that never fall"));
    }
    Error::check_limit("the number of tokens on all ranks", boundaries[boundaries.len() - 1] as u64, MAX_ROWS as u64)
}

/// Documents divided among ranks. Where a length does not divide evenly, the first chunks have one token more.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Sharding {
    scheme: Scheme,
    world: usize,
    boundaries: Vec<usize>,
}

/// One rank's documents under [`Scheme::Llama3`], as ring-flash-attention describes them.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Llama3Slice {
    /// Where its documents start among its own tokens, and the last one's end.
    pub cu_seqlens_q: Vec<usize>,
    /// The same among `keys`.
    pub cu_seqlens_k: Vec<usize>,
    /// The tokens of the whole stream that its queries can see.
    pub keys: Range<usize>,
}

impl Sharding {
    /// `boundaries` says where each document of the whole stream starts, and where the last one ends. A dense batch has
    /// one document, `[0, S]`, and all its sequences are divided alike.
    pub fn new(scheme: Scheme, world: usize, boundaries: &[usize]) -> Result<Self> {
        if world == 0 {
            return Err(Error::invalid("world_size", 0, "at least 1"));
        }
        if scheme == (Scheme::Llama3 { heads_k_stride: 0 }) {
            return Err(Error::invalid("heads_k_stride", 0, "at least 1"));
        }
        check_boundaries("cu_seqlens", boundaries)?;
        Ok(Sharding { scheme, world, boundaries: boundaries.to_vec() })
    }

    /// The scheme.
    pub fn scheme(&self) -> Scheme {
        self.scheme
    }

    /// The number of ranks.
    pub fn world(&self) -> usize {
        self.world
    }

    /// The documents' boundaries in the whole stream.
    pub fn boundaries(&self) -> &[usize] {
        &self.boundaries
    }

    /// The tokens on all ranks together.
    pub fn total(&self) -> usize {
        self.boundaries[self.documents()]
    }

    /// The tokens of the whole stream that a rank holds, in its order.
    pub fn tokens(&self, rank: usize) -> Result<Vec<Range<usize>>> {
        self.check_rank(rank)?;
        let tokens = |piece: Piece| {
            let start = self.boundaries[piece.document];
            start + piece.positions.start..start + piece.positions.end
        };
        Ok(self.pieces(rank).into_iter().map(tokens).collect())
    }

    /// Those tokens' positions in their documents.
    pub fn positions(&self, rank: usize) -> Result<Vec<Range<usize>>> {
        self.check_rank(rank)?;
        Ok(self.pieces(rank).into_iter().map(|piece| piece.positions).collect())
    }

    /// Where each document starts among a rank's own tokens, and the last one's end.
    pub fn local_boundaries(&self, rank: usize) -> Result<Vec<usize>> {
        self.check_rank(rank)?;
        let mut boundaries = vec![0; self.boundaries.len()];
        self.pieces(rank).iter().for_each(|piece| boundaries[piece.document + 1] = piece.rows().end);
        (1..boundaries.len()).for_each(|n| boundaries[n] = boundaries[n].max(boundaries[n - 1]));
        Ok(boundaries)
    }

    /// The documents that reach into a rank's slice of the stream. An empty one counts for the rank that it precedes.
    pub fn llama3_slice(&self, rank: usize, causal: bool) -> Result<Llama3Slice> {
        self.check_rank(rank)?;
        let (own, is_last) = (part(self.total(), self.world, rank), rank + 1 == self.world);
        let is_own = |pair: &&[usize]| match pair[0] == pair[1] {
            true => own.contains(&pair[0]) || is_last && pair[0] == own.end,
            false => !overlap(&own, &(pair[0]..pair[1])).is_empty(),
        };
        let documents: Vec<&[usize]> = self.boundaries.windows(2).filter(is_own).collect();
        let first = documents.first().map_or(own.start, |pair| pair[0]);
        let ends = documents.iter().map(|pair| if causal { pair[1].min(own.end) } else { pair[1] });
        let bounds: Vec<usize> = [first].into_iter().chain(ends).collect();
        Ok(Llama3Slice {
            cu_seqlens_q: bounds.iter().map(|bound| (*bound).clamp(own.start, own.end) - own.start).collect(),
            cu_seqlens_k: bounds.iter().map(|bound| bound - first).collect(),
            keys: first..bounds[documents.len()],
        })
    }

    pub(super) fn check_rank(&self, rank: usize) -> Result<()> {
        if rank >= self.world {
            return Err(Error::invalid("rank", rank, format!("one below {}", self.world)));
        }
        Ok(())
    }

    pub(super) fn documents(&self) -> usize {
        self.boundaries.len() - 1
    }

    /// A rank's tokens, sorted by document and position.
    pub(super) fn pieces(&self, rank: usize) -> Vec<Piece> {
        let (world, slice) = (self.world, part(self.total(), self.world, rank));
        let chunks = |(document, pair): (usize, &[usize])| {
            let length = pair[1] - pair[0];
            let chunks = match self.scheme {
                Scheme::Ring => [part(length, world, rank), 0..0],
                Scheme::Zigzag => [rank, 2 * world - 1 - rank].map(|chunk| part(length, 2 * world, chunk)),
                Scheme::Llama3 { .. } | Scheme::Ulysses => {
                    let own = overlap(&slice, &(pair[0]..pair[1]));
                    [own.start - pair[0]..own.end - pair[0], 0..0]
                }
            };
            chunks.map(|positions| (document, positions))
        };
        Piece::in_a_row(self.boundaries.windows(2).enumerate().flat_map(chunks))
    }
}
