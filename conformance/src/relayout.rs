//! The same values in other places. Whatever lies between them is NaN.

use tilefold::{HostTensor, Layout};

/// Memory for a layout, and `after` more elements, that is NaN in every float type.
pub(crate) fn poisoned(layout: Layout, after: usize) -> HostTensor {
    let bytes = vec![0xff; layout.bytes() as usize + after * layout.dtype().size()];
    HostTensor::from_bytes(layout, bytes).expect("the bytes were made for this layout")
}

/// A layout whose axes lie in memory in `order`, outermost first, with `gap` elements after each run of each axis.
pub(crate) fn spread(layout: &Layout, order: &[usize], gap: usize, offset: usize) -> Layout {
    let (mut strides, mut step) = (vec![0; order.len()], 1);
    for &axis in order.iter().rev() {
        strides[axis] = step;
        step = step * layout.shape()[axis].max(1) + gap;
    }
    Layout::strided(layout.dtype(), layout.shape(), &strides, offset).expect("the order names each axis")
}

/// Copies of tensors of one dtype in one memory, each at its layout.
pub(crate) fn gather(tensors: &[(&HostTensor, Layout)]) -> Vec<HostTensor> {
    let longest =
        tensors.iter().map(|(_, layout)| layout).max_by_key(|layout| layout.bytes()).expect("there is a tensor");
    let mut memory = poisoned(longest.clone(), 8);
    for (tensor, layout) in tensors {
        memory = memory.view(layout.clone()).expect("the memory holds the longest layout");
        memory.assign(tensor.values());
    }
    tensors.iter().map(|(_, layout)| memory.view(layout.clone()).expect("as above")).collect()
}
