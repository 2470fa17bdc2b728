//! `tilefold._native`: runs one operation on PyTorch's tensors. Autograd, compilation and the public functions are in
//! `python/tilefold`, and validation is in [`tilefold::Problem`].

mod call;
mod cuda;
mod dlpack;
mod error;
mod operator;
mod parallel;
mod portable;
mod settings;

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Mutex, MutexGuard, PoisonError};

use pyo3::exceptions::PyRuntimeError;
use pyo3::prelude::*;

/// Whether a driver may have been started, and whether that was before a fork.
static STARTED: AtomicBool = AtomicBool::new(false);
static FORKED: AtomicBool = AtomicBool::new(false);

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// A driver's threads do not survive a fork, so a call in the child would hang.
fn refuse_forked() -> PyResult<()> {
    STARTED.store(true, Relaxed);
    if FORKED.load(Relaxed) {
        let why = "tilefold cannot run in a fork of a process that has used it; use the \"spawn\" start method";
        return Err(PyRuntimeError::new_err(why));
    }
    Ok(())
}

#[pymodule]
mod _native {
    use std::path::PathBuf;

    use super::*;
    #[pymodule_export]
    use crate::cuda::Schedule;
    use crate::error::Outcome;
    #[pymodule_export]
    use crate::operator::Operator;
    #[pymodule_export]
    use crate::parallel::{Job, Kernel, Request, Sharding, decline};

    #[pymodule_init]
    fn init(module: &Bound<PyModule>) -> PyResult<()> {
        dlpack::Torch::get(module.py())?;
        module.add("__version__", env!("CARGO_PKG_VERSION"))?;
        module.add("OPTIONS", settings::Settings::SCHEMA)
    }

    /// Waits for the GPU, and raises `ValueError` if a CUDA kernel has met a bad length, page number or slot since the
    /// last check. Such a sequence's rows are NaN. On wgpu, the call itself raises.
    #[pyfunction]
    fn check(py: Python) -> Outcome<()> {
        refuse_forked()?;
        Ok(py.detach(cuda::Card::check_all)?)
    }

    /// The name of the wgpu adapter that runs tensors which CUDA's kernels cannot.
    #[pyfunction]
    fn wgpu_adapter(py: Python) -> Outcome<String> {
        refuse_forked()?;
        Ok(py.detach(portable::device)?.to_string())
    }

    /// Compiles with the NVRTC in this file.
    #[pyfunction]
    fn load_nvrtc(path: PathBuf) -> Outcome<()> {
        // SAFETY: `_nvrtc.py` passes the library that came with PyTorch.
        Ok(unsafe { tilefold::cuda::Compiler::load_nvrtc(&path) }?)
    }

    /// Notes that this process is a fork.
    #[pyfunction]
    fn after_fork() {
        FORKED.store(STARTED.load(Relaxed), Relaxed);
    }
}
