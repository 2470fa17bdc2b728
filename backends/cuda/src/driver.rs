//! The driver's context, modules and errors.

use std::ptr;
use std::sync::Arc;

use cudarc::driver::{DriverError, result, sys};
use tilefold_core::{Error, Result};

use crate::Gpu;

const NO_DRIVER: &str = "the NVIDIA driver was not found. For CUDA, install it from https://www.nvidia.com/drivers";

pub(crate) fn failed(error: DriverError) -> Error {
    let text =
        error.error_string().map_or_else(|_| format!("{:?}", error.0), |text| text.to_string_lossy().into_owned());
    match error.0 {
        sys::CUresult::CUDA_ERROR_OUT_OF_MEMORY => Error::OutOfMemory(text),
        _ => Error::Device(format!("CUDA: {text}")),
    }
}

/// How many CUDA devices there are; at least one.
pub(crate) fn device_count() -> Result<usize> {
    // SAFETY: this loads NVIDIA's library, whose initialisers have no preconditions.
    let loads = |name: &str| unsafe { libloading::Library::new(name) }.is_ok();
    // cudarc has a check of its own, but not once another crate, such as candle, has it link the driver.
    if !["libcuda.so", "libcuda.so.1", "nvcuda.dll"].into_iter().any(loads) {
        return Err(Error::Unavailable(NO_DRIVER.into()));
    }
    match result::init().and_then(|()| result::device::get_count()) {
        Ok(count @ 1..) => Ok(count as usize),
        Ok(_) => Err(Error::Unavailable("the NVIDIA driver sees no GPU".into())),
        Err(error) => Err(Error::Unavailable(format!("the NVIDIA driver has no usable GPU ({})", failed(error)))),
    }
}

/// A device's primary context, which is the one that the CUDA runtime, PyTorch and cudarc use.
#[derive(Debug)]
pub(crate) struct Context {
    device: sys::CUdevice,
    handle: sys::CUcontext,
}

// SAFETY: the driver's contexts may be used from any thread.
unsafe impl Send for Context {}
// SAFETY: as above.
unsafe impl Sync for Context {}

impl Context {
    pub fn retain(ordinal: usize) -> Result<Self> {
        let count = device_count()?;
        if ordinal >= count {
            return Err(Error::invalid("device", ordinal, format!("a CUDA device below {count}")));
        }
        let device = result::device::get(ordinal as i32).map_err(failed)?;
        // SAFETY: the driver has just given out this device.
        Ok(Context { device, handle: unsafe { result::primary_ctx::retain(device) }.map_err(failed)? })
    }

    pub fn name(&self) -> Result<String> {
        result::device::get_name(self.device).map_err(failed)
    }

    pub fn gpu(&self) -> Result<Gpu> {
        use sys::CUdevice_attribute::*;
        let get = |attribute| {
            // SAFETY: the device is valid.
            unsafe { result::device::get_attribute(self.device, attribute) }.map(|n| n as u32).map_err(failed)
        };
        Ok(Gpu {
            architecture: 10 * get(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR)?
                + get(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR)?,
            processors: get(CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT)?,
            shared_bytes: get(CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN)?,
        })
    }

    /// Runs driver calls in this context, and leaves the thread's current one as it was.
    pub fn run<T>(&self, calls: impl FnOnce() -> Result<T, DriverError>) -> Result<T> {
        if result::ctx::get_current().map_err(failed)? == Some(self.handle) {
            return calls().map_err(failed);
        }
        // SAFETY: the context is retained, and the pop undoes the push.
        unsafe {
            sys::cuCtxPushCurrent_v2(self.handle).result().map_err(failed)?;
            let outcome = calls();
            sys::cuCtxPopCurrent_v2(&mut ptr::null_mut()).result().and(outcome).map_err(failed)
        }
    }
}

impl Drop for Context {
    fn drop(&mut self) {
        // SAFETY: this undoes the retain, and everything that uses the context holds this value.
        unsafe { result::primary_ctx::release(self.device) }.ok();
    }
}

/// A loaded cubin, and its entry point.
#[derive(Debug)]
pub(crate) struct Module {
    pub context: Arc<Context>,
    handle: sys::CUmodule,
    pub function: sys::CUfunction,
}

// SAFETY: the driver's modules may be used from any thread.
unsafe impl Send for Module {}
// SAFETY: as above.
unsafe impl Sync for Module {}

impl Module {
    pub fn load(context: &Arc<Context>, cubin: &[u8]) -> Result<Self> {
        // SAFETY: the cubin is NVRTC's output, fresh or with its checksum verified.
        context.run(|| unsafe {
            let handle = result::module::load_data(cubin.as_ptr().cast())?;
            let function = result::module::get_function(handle, c"run".into())?;
            Ok(Module { context: context.clone(), handle, function })
        })
    }
}

impl Drop for Module {
    fn drop(&mut self) {
        // SAFETY: the module is owned, and is unloaded only once the device has finished with it.
        let unload = || unsafe { result::module::unload(self.handle) };
        self.context.run(|| result::ctx::synchronize().and_then(|()| unload())).ok();
    }
}
