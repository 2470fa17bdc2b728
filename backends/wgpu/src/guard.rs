//! wgpu's errors as values.

use tilefold_core::{Error, Result};

pub(crate) fn failed(error: impl std::fmt::Display) -> Error {
    Error::Device(error.to_string())
}

/// Runs wgpu calls, whose errors would otherwise reach the device's handler and panic.
#[cfg(not(target_family = "wasm"))]
pub(crate) fn guarded<T>(device: &wgpu::Device, calls: impl FnOnce() -> Result<T>) -> Result<T> {
    use wgpu::ErrorFilter::*;
    let [validation, internal, memory] =
        [Validation, Internal, OutOfMemory].map(|filter| device.push_error_scope(filter));
    let outcome = calls();
    match [memory, internal, validation].map(|scope| pollster::block_on(scope.pop())) {
        [Some(error), ..] => Err(Error::OutOfMemory(error.to_string())),
        [_, Some(error), _] | [.., Some(error)] => Err(failed(error)),
        _ => outcome,
    }
}

/// A browser reports errors later, to whatever error scope its caller has open.
#[cfg(target_family = "wasm")]
pub(crate) fn guarded<T>(_: &wgpu::Device, calls: impl FnOnce() -> Result<T>) -> Result<T> {
    calls()
}
