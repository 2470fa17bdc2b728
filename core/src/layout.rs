//! Where a tensor's elements lie in its memory.

use std::ops::Range;

use crate::{DType, Error, Result};

/// A tensor's dtype, shape, strides and offset. Strides and the offset count elements.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Layout {
    dtype: DType,
    shape: Vec<usize>,
    strides: Vec<usize>,
    offset: usize,
}

impl Layout {
    /// A row-major layout with no gaps.
    pub fn contiguous(dtype: DType, shape: &[usize]) -> Self {
        let mut strides = vec![1usize; shape.len()];
        for axis in (1..shape.len()).rev() {
            strides[axis - 1] = strides[axis].saturating_mul(shape[axis].max(1));
        }
        Layout { dtype, shape: shape.to_vec(), strides, offset: 0 }
    }

    /// A layout with the given strides, whose first element is `offset` elements into the memory.
    pub fn strided(dtype: DType, shape: &[usize], strides: &[usize], offset: usize) -> Result<Self> {
        if shape.len() != strides.len() {
            return Err(Error::invalid("strides", format!("{strides:?}"), format!("one for each axis of {shape:?}")));
        }
        Ok(Layout { dtype, shape: shape.to_vec(), strides: strides.to_vec(), offset })
    }

    /// The type of the elements.
    pub fn dtype(&self) -> DType {
        self.dtype
    }

    /// The length of each axis.
    pub fn shape(&self) -> &[usize] {
        &self.shape
    }

    /// The step along each axis.
    pub fn strides(&self) -> &[usize] {
        &self.strides
    }

    /// Where the first element lies.
    pub fn offset(&self) -> usize {
        self.offset
    }

    /// The number of elements.
    pub fn elements(&self) -> usize {
        self.shape.iter().fold(1, |count: usize, &length| count.saturating_mul(length))
    }

    /// The bytes of memory that this layout needs, counted from the start of the memory.
    pub fn bytes(&self) -> u64 {
        if self.elements() == 0 {
            return 0;
        }
        let reach = |(&length, &stride): (&usize, &usize)| (length as u64 - 1).saturating_mul(stride as u64);
        let last = self.shape.iter().zip(&self.strides).map(reach).fold(self.offset as u64, u64::saturating_add);
        last.saturating_add(1).saturating_mul(self.dtype.size() as u64)
    }

    /// Refuses memory of `available` bytes if the layout reaches past it.
    pub fn check_fits(&self, name: &'static str, available: u64) -> Result<()> {
        if self.bytes() > available {
            let expected = format!("at least {} for shape {:?}", self.bytes(), self.shape);
            return Err(Error::invalid(name, format!("{available} bytes of memory"), expected));
        }
        Ok(())
    }

    /// The same elements with two axes exchanged, as from `[B, H, S, D]` to `[B, S, H, D]`.
    pub fn transpose(&self, a: usize, b: usize) -> Result<Self> {
        self.length(a.max(b))?;
        let mut layout = self.clone();
        layout.shape.swap(a, b);
        layout.strides.swap(a, b);
        Ok(layout)
    }

    /// A range of one axis.
    pub fn narrow(&self, axis: usize, range: Range<usize>) -> Result<Self> {
        let length = self.length(axis)?;
        if range.start > range.end || range.end > length {
            return Err(Error::invalid("range", format!("{range:?}"), format!("a range within 0..{length}")));
        }
        let mut layout = self.clone();
        layout.offset = self.offset.saturating_add(range.start.saturating_mul(self.strides[axis]));
        layout.shape[axis] = range.len();
        Ok(layout)
    }

    /// One index of an axis, without that axis, as `q` from a fused `[B, S, 3, H, D]` tensor.
    pub fn select(&self, axis: usize, index: usize) -> Result<Self> {
        let mut layout = self.narrow(axis, index..index.saturating_add(1))?;
        layout.shape.remove(axis);
        layout.strides.remove(axis);
        Ok(layout)
    }

    /// The position in memory of each element, in row-major order.
    pub fn positions(&self) -> impl Iterator<Item = usize> + '_ {
        let mut index = vec![0; self.shape.len()];
        let mut next = self.offset;
        (0..self.elements()).map(move |_| {
            let position = next;
            for axis in (0..index.len()).rev() {
                if index[axis] + 1 < self.shape[axis] {
                    index[axis] += 1;
                    next += self.strides[axis];
                    break;
                }
                next -= index[axis] * self.strides[axis];
                index[axis] = 0;
            }
            position
        })
    }

    /// The length and the stride of each of `N` axes, as broadcasting sees them: missing leading axes have length 1, and
    /// an axis of length 1 has stride 0.
    pub(crate) fn broadcast<const N: usize>(&self) -> ([usize; N], [usize; N]) {
        let own = |axis: usize| (axis + self.shape.len()).checked_sub(N).filter(|&own| self.shape[own] != 1);
        let [lengths, strides] = [(&self.shape, 1), (&self.strides, 0)]
            .map(|(values, absent)| std::array::from_fn(|axis| own(axis).map_or(absent, |own| values[own])));
        (lengths, strides)
    }

    /// Whether the axes nest, so that no two elements share memory.
    pub(crate) fn is_distinct(&self) -> bool {
        let mut axes: Vec<_> = self.strides.iter().zip(&self.shape).filter(|(_, length)| **length > 1).collect();
        axes.sort();
        let mut reach = 0usize;
        self.elements() == 0
            || axes.into_iter().all(|(&stride, &length)| {
                let clear = stride > reach;
                reach = reach.saturating_add(stride.saturating_mul(length - 1));
                clear
            })
    }

    fn length(&self, axis: usize) -> Result<usize> {
        let expected = || format!("an axis of shape {:?}", self.shape);
        self.shape.get(axis).copied().ok_or_else(|| Error::invalid("axis", axis, expected()))
    }
}
