//! Opening and closing devices.

use std::ffi::{CString, c_char, c_int};
use std::sync::{Arc, Mutex};

use tilefold::{Device, Error, Result};

use crate::pointers::{borrow, c_string, create, destroy};
use crate::status::{guard, tilefold_status};

/// A GPU, with the kernels that have been compiled for it.
pub struct tilefold_device {
    pub(crate) device: Device,
    /// Held during a call on host memory, so that a bad index is reported to the thread that gave it.
    pub(crate) turn: Arc<Mutex<()>>,
    name: CString,
}

/// # Safety
/// `out` is null or writable.
unsafe fn open(out: *mut *mut tilefold_device, device: impl FnOnce() -> Result<Device>) -> tilefold_status {
    let handle = |device: Device| tilefold_device { name: c_string(&device), device, turn: Arc::default() };
    // SAFETY: the caller's promise.
    guard(|| unsafe { create("device", out, || device().map(handle)) })
}

/// Opens a CUDA device of sm_80 or later, for `tilefold_run`. It works in the device's primary context, as the CUDA
/// runtime does, and never changes the calling thread's current device. On failure `*device` is null.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tilefold_device_open_cuda(
    ordinal: c_int,
    device: *mut *mut tilefold_device,
) -> tilefold_status {
    let ordinal = usize::try_from(ordinal).map_err(|_| Error::invalid("ordinal", ordinal, "at least 0"));
    // SAFETY: the header's contract.
    unsafe { open(device, || Device::cuda(ordinal?)) }
}

/// Opens the best GPU that Vulkan, Metal or DX12 offers, for `tilefold_run_host`. On failure `*device` is null.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tilefold_device_open_wgpu(device: *mut *mut tilefold_device) -> tilefold_status {
    // SAFETY: the header's contract.
    unsafe { open(device, Device::wgpu) }
}

/// The GPU's name and API, valid until the device is closed; or "" for null.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tilefold_device_name(device: *const tilefold_device) -> *const c_char {
    // SAFETY: the header's contract.
    unsafe { device.as_ref() }.map_or(c"", |device| &device.name).as_ptr()
}

/// Waits for all work on the device. It returns `TILEFOLD_BAD_INDEX`, once, if any thread's `tilefold_run` has met a bad
/// length, page number or slot since the last check.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tilefold_device_check(device: *const tilefold_device) -> tilefold_status {
    guard(|| {
        // SAFETY: the header's contract.
        let device = unsafe { borrow("device", device) }?;
        let _turn = device.turn.lock();
        device.device.check()
    })
}

/// Closes a device. Its plans stay valid, and the last of them releases it, which waits for the GPU. Null is ignored.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tilefold_device_close(device: *mut tilefold_device) {
    // SAFETY: the header's contract.
    unsafe { destroy(device) }
}
