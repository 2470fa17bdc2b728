//! tilefold's CUDA backend: tensor-core kernels for sm_80 and later, compiled by NVRTC when first needed.
//!
//! Building needs no CUDA toolkit. Running needs the NVIDIA driver, and NVRTC unless the [`Compiler`]'s disk cache
//! already holds the kernels.

mod backend;
mod chain;
mod compiler;
mod driver;
mod launch;
mod memory;
mod mover;
#[cfg(feature = "nccl")]
pub mod nccl;
mod nvrtc;
mod source;
mod tiles;

pub use backend::{CudaBackend, CudaPlan};
pub use compiler::Compiler;
pub use cudarc;
pub use memory::{DeviceBuffer, DeviceMemory, Graph, Stream};
pub use mover::{Mover, Placed};
pub use tiles::Gpu;
