//! The page allocator.

use tilefold::{PagePool, SequenceId};
use wasm_bindgen::prelude::*;

use crate::values::{Thrown, size};

#[wasm_bindgen]
pub struct RawPool(PagePool);

/// A sequence in a `PagePool`.
#[wasm_bindgen]
pub struct Sequence(SequenceId);

#[wasm_bindgen]
impl RawPool {
    #[wasm_bindgen(constructor)]
    pub fn new(pages: &JsValue, page_size: &JsValue) -> Result<RawPool, Thrown> {
        Ok(RawPool(PagePool::new(size("pages", pages)?, size("page_size", page_size)?)?))
    }

    pub fn free_pages(&self) -> usize {
        self.0.free_pages()
    }

    pub fn allocate(&mut self, tokens: &JsValue) -> Result<Sequence, Thrown> {
        Ok(Sequence(self.0.allocate(size("tokens", tokens)?)?))
    }

    pub fn extend(&mut self, sequence: &Sequence, tokens: &JsValue) -> Result<Option<Vec<i32>>, Thrown> {
        Ok(self.0.extend(sequence.0, size("tokens", tokens)?)?.map(|copy| vec![copy.from, copy.to]))
    }

    pub fn fork(&mut self, sequence: &Sequence) -> Result<Sequence, Thrown> {
        Ok(Sequence(self.0.fork(sequence.0)?))
    }

    pub fn release(&mut self, sequence: &Sequence) -> Result<(), Thrown> {
        Ok(self.0.free(sequence.0)?)
    }

    pub fn tokens(&self, sequence: &Sequence) -> Result<usize, Thrown> {
        Ok(self.0.tokens(sequence.0)?)
    }

    pub fn row(&self, sequence: &Sequence, width: &JsValue) -> Result<Vec<i32>, Thrown> {
        Ok(self.0.block_table(&[sequence.0], size("width", width)?)?)
    }
}
