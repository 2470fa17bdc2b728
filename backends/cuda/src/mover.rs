//! The one kernel that context parallelism needs beside attention: it moves rows between tensors.

use std::ffi::c_void;

use cudarc::driver::result;
use tilefold_core::parallel::Rows;
use tilefold_core::{DType, Error, Layout, MAX_ROWS, Result};

use crate::driver::Module;
use crate::{CudaBackend, DeviceMemory, Stream, compiler};

/// The threads of a block: a warp for each row.
const BLOCK: (u32, u32, u32) = (32, 8, 1);

/// Device memory, and where a tensor lies in it.
pub type Placed<'a> = (DeviceMemory<'a>, &'a Layout);

/// Copies, converts, adds and clears float tensors of up to four axes.
#[derive(Debug)]
pub struct Mover {
    module: Module,
}

/// `Side` in `mover.cu`.
#[derive(Default)]
#[repr(C)]
struct Side {
    data: u64,
    index: u64,
    strides: [u64; 3],
    tokens: i32,
    format: i32,
}

/// The last four of `axes`, with `absent` in front of fewer.
fn four(axes: &[usize], absent: usize) -> [usize; 4] {
    std::array::from_fn(|n| (n + axes.len()).checked_sub(4).map_or(absent, |n| axes[n]))
}

/// The address of a tensor's first element.
fn address((memory, layout): Placed) -> Result<u64> {
    layout.check_fits("tensor", memory.bytes)?;
    let ([.., width], [.., step]) = (four(layout.shape(), 1), four(layout.strides(), 1));
    if layout.shape().len() > 4
        || width > 1 && step != 1
        || !memory.address.is_multiple_of(layout.dtype().size() as u64)
    {
        return Err(Error::invalid(
            "tensor",
            format!("{layout:?}"),
            "at most four axes, and aligned rows without gaps",
        ));
    }
    Ok(memory.address + (layout.offset() * layout.dtype().size()) as u64)
}

impl Side {
    /// A side, and the shape of what it gives or takes.
    fn new(tensor: Placed, index: Option<Placed>) -> Result<(Self, [usize; 4])> {
        let (mut shape, [batch, token, head, _]) = (four(tensor.1.shape(), 1), four(tensor.1.strides(), 0));
        let format = DType::FLOATS.iter().position(|&dtype| dtype == tensor.1.dtype());
        let format = format.ok_or_else(|| Error::invalid("tensor", format!("dtype {}", tensor.1.dtype()), "floats"))?;
        Error::check_limit("the longest axis", shape.into_iter().max().unwrap_or(0) as u64, MAX_ROWS as u64)?;
        let strides = [batch, token, head].map(|stride| stride as u64);
        let mut side =
            Side { data: address(tensor)?, index: 0, strides, tokens: shape[1] as i32, format: format as i32 };
        if let Some(index) = index {
            let (DType::I32, &[steps]) = (index.1.dtype(), index.1.shape()) else {
                return Err(Error::invalid("index", format!("{:?}", index.1), "one axis of i32"));
            };
            (side.index, shape[1]) = (address(index)?, steps);
        }
        Ok((side, shape))
    }
}

impl Mover {
    /// Compiles the kernel for an architecture, such as 90. It needs no GPU.
    pub fn compile(architecture: u32) -> Result<Vec<u8>> {
        compiler::compile(include_str!("mover.cu"), architecture)
    }

    /// Compiles and loads the kernel.
    pub fn new(backend: &CudaBackend) -> Result<Self> {
        Ok(Mover { module: Module::load(&backend.context, &Self::compile(backend.gpu().architecture)?)? })
    }

    /// Enqueues a copy, or a fill with zeros if there is no `from`. A token that an index misnames is skipped.
    pub fn enqueue(
        &self,
        from: Option<Placed>,
        to: Placed,
        rows: Rows<Placed>,
        add: bool,
        stream: Stream,
    ) -> Result<()> {
        let (gather, scatter) = match rows {
            Rows::All => (None, None),
            Rows::Gather(index) => (Some(index), None),
            Rows::Scatter(index) => (None, Some(index)),
        };
        let (to, shape) = Side::new(to, scatter)?;
        let (from, given) = from.map_or(Ok((Side::default(), shape)), |from| Side::new(from, gather))?;
        if given != shape {
            return Err(Error::invalid("from", format!("shape {given:?}"), format!("{shape:?}")));
        }
        let [batch, steps, heads, width] = shape;
        let count = batch.saturating_mul(steps).saturating_mul(heads);
        Error::check_limit("the number of rows in a copy", count as u64, 1 << 30)?;
        if count == 0 {
            return Ok(());
        }
        let (mut sides, mut numbers) =
            ([from, to], [count, steps, heads, width, add.into()].map(|number| number as i32));
        let mut arguments: Vec<*mut c_void> = sides.iter_mut().map(|side| (&raw mut *side).cast()).collect();
        arguments.extend(numbers.iter_mut().map(|number| (&raw mut *number).cast()));
        let grid = ((count as u32).div_ceil(BLOCK.1), 1, 1);
        // SAFETY: these are the kernel's arguments, both tensors fit their memory, and the kernel bounds the index.
        self.module
            .context
            .run(|| unsafe { result::launch_kernel(self.module.function, grid, BLOCK, 0, stream.0, &mut arguments) })
    }
}
