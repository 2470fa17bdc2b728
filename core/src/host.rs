//! Tensors in host memory.

use std::sync::Arc;

use crate::{DType, Element, Error, Layout, Result};

/// A view of host memory. Clones and views share the memory until one of them is written.
#[derive(Clone, Debug)]
pub struct HostTensor {
    bytes: Arc<Vec<u8>>,
    layout: Layout,
}

impl HostTensor {
    /// A contiguous tensor that holds `data`.
    pub fn new<T: Element>(shape: &[usize], data: &[T]) -> Result<Self> {
        let layout = Layout::contiguous(T::DTYPE, shape);
        if layout.elements() != data.len() {
            let expected = format!("{} for shape {shape:?}", layout.elements());
            return Err(Error::invalid("data", format!("{} elements", data.len()), expected));
        }
        Self::from_bytes(layout, bytemuck::cast_slice(data).to_vec())
    }

    /// A tensor over little-endian `bytes`.
    pub fn from_bytes(layout: Layout, bytes: impl Into<Arc<Vec<u8>>>) -> Result<Self> {
        let bytes = bytes.into();
        layout.check_fits("data", bytes.len() as u64)?;
        Ok(HostTensor { bytes, layout })
    }

    /// A contiguous tensor whose n-th element is `value(n)`, rounded to `dtype`.
    pub fn from_fn(dtype: DType, shape: &[usize], mut value: impl FnMut(usize) -> f64) -> Self {
        let layout = Layout::contiguous(dtype, shape);
        let mut bytes = vec![0; layout.bytes() as usize];
        for (n, element) in bytes.chunks_exact_mut(dtype.size()).enumerate() {
            dtype.encode(value(n), element);
        }
        HostTensor { bytes: Arc::new(bytes), layout }
    }

    /// Another view of the same memory.
    pub fn view(&self, layout: Layout) -> Result<Self> {
        Self::from_bytes(layout, self.bytes.clone())
    }

    /// Where the elements lie.
    pub fn layout(&self) -> &Layout {
        &self.layout
    }

    /// The length of each axis.
    pub fn shape(&self) -> &[usize] {
        self.layout.shape()
    }

    /// The whole memory, of which this view may cover a part.
    pub fn memory(&self) -> &Arc<Vec<u8>> {
        &self.bytes
    }

    /// The elements in row-major order.
    pub fn values(&self) -> impl Iterator<Item = f64> + '_ {
        self.layout.positions().map(|position| self.at(position))
    }

    /// Overwrites the elements in row-major order, rounding to the dtype.
    pub fn assign(&mut self, values: impl IntoIterator<Item = f64>) {
        let (dtype, bytes) = (self.layout.dtype(), Arc::make_mut(&mut self.bytes));
        for (position, value) in self.layout.positions().zip(values) {
            dtype.encode(value, &mut bytes[position * dtype.size()..]);
        }
    }

    /// A contiguous copy, rounded to `dtype`.
    pub fn to_dtype(&self, dtype: DType) -> Self {
        let mut values = self.values();
        Self::from_fn(dtype, self.shape(), |_| values.next().unwrap_or_default())
    }

    /// The last axis at an index of the others, which the caller knows to be in range.
    pub(crate) fn row(&self, index: &[usize]) -> Vec<f64> {
        self.row_positions(index).map(|position| self.at(position)).collect()
    }

    /// Overwrites what [`Self::row`] reads.
    pub(crate) fn set_row(&mut self, index: &[usize], values: &[f64]) {
        let positions = self.row_positions(index);
        let (dtype, bytes) = (self.layout.dtype(), Arc::make_mut(&mut self.bytes));
        for (position, &value) in positions.zip(values) {
            dtype.encode(value, &mut bytes[position * dtype.size()..]);
        }
    }

    /// The element at an index of a shape that this tensor is broadcast to.
    pub(crate) fn broadcast_at<const N: usize>(&self, index: [usize; N]) -> f64 {
        let own = self.shape().iter().zip(self.layout.strides()).rev().zip(index.into_iter().rev());
        self.at(self.layout.offset()
            + own.map(|((&length, stride), at)| if length == 1 { 0 } else { at * stride }).sum::<usize>())
    }

    fn row_positions(&self, index: &[usize]) -> impl Iterator<Item = usize> + use<> {
        let strides = self.layout.strides();
        let first = self.layout.offset() + index.iter().zip(strides).map(|(i, stride)| i * stride).sum::<usize>();
        let step = strides[index.len()];
        (0..self.shape()[index.len()]).map(move |n| first + n * step)
    }

    fn at(&self, position: usize) -> f64 {
        let dtype = self.layout.dtype();
        dtype.decode(&self.bytes[position * dtype.size()..])
    }
}
