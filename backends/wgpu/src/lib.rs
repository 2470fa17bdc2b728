//! tilefold's wgpu backend: WGSL kernels on Vulkan, Metal, DX12 and WebGPU.
//!
//! The `core` kernels need no optional feature and fit WebGPU's default limits. The `matrix` kernels need the features
//! that [`device_descriptor`] asks for.

mod backend;
#[cfg(target_family = "wasm")]
mod browser;
mod encode;
mod guard;
mod pipeline;
#[cfg(not(target_family = "wasm"))]
mod probe;
mod profile;
mod tiles;
mod transfer;

pub use backend::{WgpuBackend, WgpuPlan};
pub use guard::Watch;
pub use profile::{Profile, adapters, device_descriptor};
pub use tilefold_shaders::{Abilities, Subgroups};
pub use wgpu;
