//! Flash attention on [candle](candle_core) tensors: dense, packed or paged, with autograd.
//!
//! ```no_run
//! use candle_core::{DType, Device, Tensor, Var};
//! use tilefold_candle::{Options, Tensors, attention};
//!
//! # fn main() -> candle_core::Result<()> {
//! let device = Device::cuda_if_available(0)?;
//! // [batch, tokens, heads, head dimension]
//! let random = |heads| Tensor::randn(0f32, 1.0, (2, 128, heads, 64), &device)?.to_dtype(DType::BF16);
//! let (q, k, v) = (Var::from_tensor(&random(8)?)?, random(2)?, random(2)?);
//! let out = attention(&Tensors::qkv(q.as_tensor(), &k, &v), &Options::causal())?;
//! let gradients = out.sqr()?.sum_all()?.backward()?;
//! println!("{:?}", gradients.get(&q));
//! # Ok(())
//! # }
//! ```
//!
//! With the `cuda` feature, CUDA tensors run where they are, on candle's stream. Others are copied to wgpu and back.

mod autograd;
mod convert;
#[cfg(feature = "cuda")]
mod cuda;
mod portable;

use candle_core::{Device, Result, Storage, Tensor};
pub use tilefold::{Alignment, Dropout, Family, Offsets, Options, Role, Tensors, Window};
use tilefold::{Operation, Problem};

use crate::convert::failed;

/// Attention, as `[B, Sq, H, Dv]`, or `[Tq, H, Dv]` when packed. [`Role`] lists the tensors that it takes.
///
/// Gradients flow to `q`, `k`, `v`, `sinks` and `bias`, except through a cache. Given a cache as well as `k` and `v`, it
/// appends them to the cache in place. A mask is u8, and not 0 where a key is seen.
pub fn attention(inputs: &Tensors<&Tensor>, options: &Options) -> Result<Tensor> {
    Step::new().attention(inputs, options)
}

/// Waits for a device, and returns any bad length or page number that attention has met on it since the last check.
///
/// A call on CUDA does not wait, so it can only fill such a sequence's rows with NaN. Elsewhere the call itself fails.
pub fn check(device: &Device) -> Result<()> {
    match device {
        #[cfg(feature = "cuda")]
        Device::Cuda(device) => cuda::check(device),
        _ => device.synchronize(),
    }
}

/// One forward pass of a model. On CUDA, layers with the same shapes, options, index tensors and mask share a plan, and
/// the work of checking the lengths, packing the mask and dividing the batch.
///
/// Make a new one for each pass, since it does not see an index tensor or a mask being changed in place.
#[derive(Debug, Default)]
pub struct Step {
    #[cfg(feature = "cuda")]
    prepared: Vec<cuda::Prepared>,
}

impl Step {
    /// A step with no layers yet.
    pub fn new() -> Self {
        Self::default()
    }

    /// The same as [`attention`].
    pub fn attention(&mut self, inputs: &Tensors<&Tensor>, options: &Options) -> Result<Tensor> {
        if let Some(role) = [Role::Out, Role::Lse].into_iter().find(|&role| inputs.has(role)) {
            return Err(failed(tilefold::Error::invalid(role.name(), "a tensor", "none, since it is a result")));
        }
        autograd::record(inputs, options, self.run(Operation::Forward, inputs, options)?)
    }

    /// Runs an operation, and returns the results that were not among its tensors.
    fn run(&mut self, operation: Operation, given: &Tensors<&Tensor>, options: &Options) -> Result<Tensors<Fresh>> {
        let device = given.require(Role::Q).map_err(failed)?.device();
        let (mut tensors, mut layouts) = (Tensors::new(), Tensors::new());
        for (role, tensor) in given.iter() {
            let (tensor, layout) = convert::adopt(role, tensor, device)?;
            tensors.set(role, tensor);
            layouts.set(role, layout);
        }
        let problem = Problem::new(operation, layouts, options).map_err(failed)?;
        match device {
            #[cfg(feature = "cuda")]
            Device::Cuda(device) => cuda::run(&mut self.prepared, device, problem, given, &tensors),
            _ => portable::run(device, &problem, &tensors),
        }
    }
}

/// A contiguous result that no tensor owns yet.
struct Fresh {
    storage: Storage,
    shape: candle_core::Shape,
}

impl From<Fresh> for Tensor {
    fn from(Fresh { storage, shape }: Fresh) -> Self {
        Tensor::from_storage(storage, shape, candle_core::op::BackpropOp::none(), false)
    }
}

impl Fresh {
    /// A copy of a tensor that is the whole of its storage.
    fn copy_of(tensor: &Tensor) -> Result<Self> {
        let (storage, layout) = tensor.storage_and_layout();
        Ok(Fresh { storage: storage.try_clone(layout)?, shape: tensor.shape().clone() })
    }
}
