//! A program's copies: by a kernel on CUDA, and on the host for other devices, whose messages pass through it anyway.

use super::schedule::Rows;
use crate::cuda::{Mover, Placed, Stream};
use crate::{HostTensor, Layout, Result, Tensor};

/// A copy, or a fill with zeros if it has nothing to read.
pub(super) struct Move {
    pub from: Option<Tensor>,
    pub to: Tensor,
    pub rows: Rows<Tensor>,
    pub add: bool,
}

fn placed(tensor: &Tensor) -> Placed<'_> {
    (tensor.cuda_memory(), tensor.layout())
}

/// Changes a tensor on the host, and leaves the rest of its memory as it is.
pub(super) fn edit(tensor: &Tensor, change: impl FnOnce(&mut HostTensor)) -> Result<()> {
    let (layout, size) = (tensor.layout(), tensor.layout().dtype().size());
    let up_to = |bytes: u64| tensor.view(Layout::contiguous(layout.dtype(), &[bytes as usize / size]));
    // A write fills up its last word with zeros, so that word is read too if there is one.
    let span = up_to(layout.bytes().next_multiple_of(4)).or_else(|_| up_to(layout.bytes()))?;
    let mut host = span.read()?.view(layout.clone())?;
    change(&mut host);
    tensor.write_bytes(0, host.memory())
}

/// Where the elements of some tokens are among all of a tensor's, both in row-major order.
fn elements(shape: &[usize], index: &Tensor) -> Result<Vec<usize>> {
    let (index, (outer, inner)) = (index.to_vec::<i32>()?, shape.split_at(shape.len() - 3));
    let (tokens, width) = (inner[0], inner[1] * inner[2]);
    let rows = (0..outer.iter().product())
        .flat_map(|batch: usize| index.iter().map(move |&token| batch * tokens + token as usize));
    Ok(rows.flat_map(|row| row * width..(row + 1) * width).collect())
}

impl Move {
    pub fn on_cuda(&self, mover: &Mover) -> Result<()> {
        let Ok(rows) = self.rows.try_map(|index| Ok::<_, std::convert::Infallible>(placed(index)));
        mover.enqueue(self.from.as_ref().map(placed), placed(&self.to), rows, self.add, Stream::DEFAULT)
    }

    pub fn on_host(&self) -> Result<()> {
        let Some(from) = &self.from else { return edit(&self.to, |to| to.assign(std::iter::repeat(0.0))) };
        let found: Vec<f64> = from.read()?.values().collect();
        let pairs: Vec<(usize, usize)> = match &self.rows {
            Rows::All => (0..found.len()).zip(0..).collect(),
            Rows::Gather(index) => elements(from.shape(), index)?.into_iter().zip(0..).collect(),
            Rows::Scatter(index) => (0..).zip(elements(self.to.shape(), index)?).collect(),
        };
        edit(&self.to, |to| {
            let mut values: Vec<f64> = to.values().collect();
            for (source, target) in pairs {
                values[target] = if self.add { values[target] + found[source] } else { found[source] };
            }
            to.assign(values);
        })
    }
}
