//! rayon; or, where there are no threads and its size would count, plain iterators under its names.

#[cfg(not(target_family = "wasm"))]
pub(super) use rayon::prelude::*;

#[cfg(target_family = "wasm")]
pub(super) trait IntoParallelIterator: IntoIterator + Sized {
    fn into_par_iter(self) -> Self::IntoIter {
        self.into_iter()
    }
}

#[cfg(target_family = "wasm")]
impl<T: IntoIterator> IntoParallelIterator for T {}
