//! wgpu's errors as values.

use tilefold_core::{Error, Result};

pub(crate) fn failed(error: impl std::fmt::Display) -> Error {
    Error::Device(error.to_string())
}

/// Listens for errors in the wgpu calls between its start and its finish, with no `await` between the two.
///
/// A browser checks calls later and in another process, so this is how their errors are heard there.
pub struct Watch([wgpu::ErrorScopeGuard; 3]);

impl Watch {
    /// Starts to listen.
    pub fn start(device: &wgpu::Device) -> Self {
        use wgpu::ErrorFilter::*;
        let [validation, internal, memory] =
            [Validation, Internal, OutOfMemory].map(|filter| device.push_error_scope(filter));
        // Scopes have to close in the reverse order, even if they are dropped.
        Watch([memory, internal, validation])
    }

    /// Stops now. The future has the device's error, or else `outcome`. It does not wait for the GPU.
    pub fn finish<T>(self, outcome: Result<T>) -> impl Future<Output = Result<T>> {
        let [memory, internal, validation] = self.0.map(wgpu::ErrorScopeGuard::pop);
        async move {
            match [memory.await, internal.await, validation.await] {
                [Some(error), ..] => Err(Error::OutOfMemory(error.to_string())),
                [_, Some(error), _] | [.., Some(error)] => Err(failed(error)),
                _ => outcome,
            }
        }
    }
}

/// Runs wgpu calls, whose errors would otherwise reach the device's handler and panic.
#[cfg(not(target_family = "wasm"))]
pub(crate) fn guarded<T>(device: &wgpu::Device, calls: impl FnOnce() -> Result<T>) -> Result<T> {
    pollster::block_on(Watch::start(device).finish(calls()))
}

/// A browser reports errors later, to the [`Watch`] or other error scope that its caller has open.
#[cfg(target_family = "wasm")]
pub(crate) fn guarded<T>(_: &wgpu::Device, calls: impl FnOnce() -> Result<T>) -> Result<T> {
    calls()
}
