//! A page allocator for callers who have no engine.

use std::collections::HashMap;

use crate::{Error, MAX_ROWS, Result};

/// A sequence in a [`PagePool`]. An id is never reused.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct SequenceId(u64);

/// A page that has to be copied in every layer's cache before the next append: one row of `page_copies`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct PageCopy {
    /// The shared page.
    pub from: i32,
    /// The private page that replaces it.
    pub to: i32,
}

#[derive(Clone, Debug, Default)]
struct Sequence {
    pages: Vec<i32>,
    tokens: usize,
}

/// Keeps track of which pages of a KV cache belong to which sequence. It holds no device memory.
///
/// A call that fails changes nothing.
#[derive(Clone, Debug)]
pub struct PagePool {
    page_size: usize,
    free: Vec<i32>,
    owners: Vec<u32>,
    sequences: HashMap<SequenceId, Sequence>,
    next_id: u64,
}

impl PagePool {
    /// A pool of `pages` free pages of `page_size` tokens.
    pub fn new(pages: usize, page_size: usize) -> Result<Self> {
        if page_size == 0 {
            return Err(Error::invalid("page_size", 0, "at least 1"));
        }
        Error::check_limit("the number of pages", pages as u64, MAX_ROWS as u64)?;
        let free = (0..pages as i32).rev().collect();
        Ok(PagePool { page_size, free, owners: vec![0; pages], sequences: HashMap::new(), next_id: 0 })
    }

    /// Pages that no sequence holds.
    pub fn free_pages(&self) -> usize {
        self.free.len()
    }

    /// Starts a sequence with room for `tokens` tokens.
    pub fn allocate(&mut self, tokens: usize) -> Result<SequenceId> {
        let pages = self.take(tokens.div_ceil(self.page_size))?;
        Ok(self.insert(Sequence { pages, tokens }))
    }

    /// Makes room for `tokens` more tokens. If they start on a page that a fork shares, that page is replaced, and the
    /// caller must carry out the returned copy before appending.
    pub fn extend(&mut self, id: SequenceId, tokens: usize) -> Result<Option<PageCopy>> {
        let sequence = self.sequence(id)?;
        let open_page = sequence.pages.last().filter(|_| tokens > 0 && sequence.tokens % self.page_size != 0);
        let shared = open_page.copied().filter(|&page| self.owners[page as usize] > 1);
        let kept = sequence.pages.len() - usize::from(shared.is_some());
        let total = sequence.tokens.saturating_add(tokens);
        let fresh = self.take(total.div_ceil(self.page_size) - kept)?;
        let copy = shared.map(|from| PageCopy { from, to: fresh[0] });
        self.release(shared);
        let sequence = self.sequences.entry(id).or_default();
        sequence.pages.splice(kept.., fresh);
        sequence.tokens = total;
        Ok(copy)
    }

    /// Starts a sequence that shares all of another's pages. Fork only once the tokens are in the cache.
    pub fn fork(&mut self, id: SequenceId) -> Result<SequenceId> {
        let sequence = self.sequence(id)?.clone();
        sequence.pages.iter().for_each(|&page| self.owners[page as usize] += 1);
        Ok(self.insert(sequence))
    }

    /// Ends a sequence, and frees the pages that only it held.
    pub fn free(&mut self, id: SequenceId) -> Result<()> {
        let sequence = self.sequences.remove(&id).ok_or_else(|| unknown(id))?;
        self.release(sequence.pages);
        Ok(())
    }

    /// The tokens that a sequence has room for.
    pub fn tokens(&self, id: SequenceId) -> Result<usize> {
        Ok(self.sequence(id)?.tokens)
    }

    /// The `block_table` of a batch: one row of `width` entries for each sequence, padded with -1.
    pub fn block_table(&self, batch: &[SequenceId], width: usize) -> Result<Vec<i32>> {
        let mut table = Vec::new();
        for &id in batch {
            let pages = &self.sequence(id)?.pages;
            Error::check_limit("a sequence's number of pages", pages.len() as u64, width as u64)?;
            table.extend(pages.iter().copied().chain(std::iter::repeat(-1)).take(width));
        }
        Ok(table)
    }

    fn sequence(&self, id: SequenceId) -> Result<&Sequence> {
        self.sequences.get(&id).ok_or_else(|| unknown(id))
    }

    fn insert(&mut self, sequence: Sequence) -> SequenceId {
        self.next_id += 1;
        self.sequences.insert(SequenceId(self.next_id), sequence);
        SequenceId(self.next_id)
    }

    fn take(&mut self, needed: usize) -> Result<Vec<i32>> {
        let free = self.free.len();
        let rest = free.checked_sub(needed).ok_or(Error::PoolFull { needed, free })?;
        let pages: Vec<i32> = self.free.drain(rest..).rev().collect();
        pages.iter().for_each(|&page| self.owners[page as usize] = 1);
        Ok(pages)
    }

    fn release(&mut self, pages: impl IntoIterator<Item = i32>) {
        for page in pages {
            self.owners[page as usize] -= 1;
            if self.owners[page as usize] == 0 {
                self.free.push(page);
            }
        }
    }
}

fn unknown(id: SequenceId) -> Error {
    Error::invalid("sequence", format!("{id:?}"), "a sequence of this pool that has not been freed")
}
