//! Exact flash attention on every GPU.
//!
//! ```no_run
//! use tilefold::{Device, Options, Tensors, f16};
//!
//! fn main() -> tilefold::Result<()> {
//!     let device = Device::best()?;
//!     let data: Vec<f16> = (0..128 * 8 * 64).map(|n| f16::from_f32((n as f32).sin())).collect();
//!     let x = device.tensor(&[1, 128, 8, 64], &data)?; // [batch, tokens, heads, head dimension]
//!     let result = device.attention(&Tensors::qkv(&x, &x, &x), &Options::causal())?;
//!     println!("{:?} on {device}", &result.out.to_vec::<f32>()?[..4]);
//!     Ok(())
//! }
//! ```
//!
//! [`Device`] and [`Tensor`] own their memory, and are the short way in. To run on memory that you already have,
//! without a copy, describe the call as a [`Problem`] and hand it to a [`Backend`]: [`WgpuBackend`] records into your
//! command encoder, and `CudaBackend` launches on your stream.

// In a browser wgpu's types stay on one thread, and there is no CUDA variant to balance the enums.
#![cfg_attr(target_family = "wasm", allow(clippy::arc_with_non_send_sync, clippy::large_enum_variant))]

mod device;
#[cfg(feature = "safetensors")]
pub mod files;
#[cfg(not(target_family = "wasm"))]
pub mod parallel;
mod plan;
#[cfg(not(target_family = "wasm"))]
mod replay;
mod tensor;

pub use device::{Device, Gradients, Output};
pub use half::{bf16, f16};
pub use plan::Plan;
#[cfg(not(target_family = "wasm"))]
pub use replay::{Call, Timing};
pub use tensor::Tensor;
pub use tilefold_core::{
    Addressing, Alignment, Backend, Choice, DType, Dropout, Element, Error, F8E4M3, Family, HostTensor, Layout,
    MAX_HEAD_DIM, MAX_KEY_DIM, MAX_ROWS, Offsets, Operation, Options, PageCopy, PagePool, Problem, Result, Role,
    SequenceId, Shape, Stage, Tensors, Tile, Window, reference,
};
#[cfg(not(target_family = "wasm"))]
pub use tilefold_cuda::{self as cuda, CudaBackend};
pub use tilefold_wgpu::{self as portable, WgpuBackend, wgpu};
