//! Planning a call, and running it.

use std::ffi::{CString, c_char, c_void};

use tilefold::cuda::{CudaPlan, DeviceMemory, Stream};
use tilefold::{Backend, Choice, Device, Error, Operation, Problem, Result, Stage, Tensors};

use crate::device::tilefold_device;
use crate::host::HostPlan;
use crate::options::{self, tilefold_options};
use crate::pointers::{borrow, c_string, create, destroy};
use crate::status::{guard, tilefold_status};
use crate::tensor::{describe, tilefold_tensor};

/// What a call computes: one of the `TILEFOLD_OPERATION_` constants.
pub type tilefold_operation = u32;
/// "out", and "lse" if it is given, from "q" and either "k" and "v" or a cache. Given both, it appends them first.
pub const TILEFOLD_OPERATION_FORWARD: tilefold_operation = 1;
/// "dq", "dk" and "dv", "dsinks" if there are "sinks", and "dbias" if it is given, from a forward call's tensors and
/// options, and "dout".
pub const TILEFOLD_OPERATION_BACKWARD: tilefold_operation = 2;
/// The "out" and "lse" of attention over two disjoint sets of keys, from "out_a", "lse_a", "out_b" and "lse_b".
pub const TILEFOLD_OPERATION_MERGE: tilefold_operation = 3;
/// Writes packed "k" and "v" into "k_cache" and "v_cache" at "slot_mapping".
pub const TILEFOLD_OPERATION_WRITE_CACHE: tilefold_operation = 4;
/// Copies whole pages within "k_cache" and "v_cache", as "page_copies" says.
pub const TILEFOLD_OPERATION_COPY_PAGES: tilefold_operation = 5;

/// Which part of a plan to run: one of the `TILEFOLD_STAGE_` constants.
pub type tilefold_stage = u32;
/// Everything.
pub const TILEFOLD_STAGE_ALL: tilefold_stage = 0;
/// Only checking the lengths and pages, packing a boolean mask and dividing the work. An engine does this once a step for
/// all its layers.
pub const TILEFOLD_STAGE_PREPARE: tilefold_stage = 1;
/// Only the arithmetic. The workspace must hold what this plan last prepared in it; otherwise the behaviour is undefined.
pub const TILEFOLD_STAGE_COMPUTE: tilefold_stage = 2;

enum Kernels {
    Cuda(Device, Box<CudaPlan>),
    Host(Box<HostPlan>),
}

/// Compiled kernels for an operation, good for any memory with the same dtypes, shapes and strides.
pub struct tilefold_plan {
    problem: Problem,
    kernels: Kernels,
    description: CString,
}

// The header promises that threads can share handles.
const _: () = {
    const fn shareable<T: Send + Sync>() {}
    shareable::<tilefold_plan>();
    shareable::<tilefold_device>();
};

impl tilefold_plan {
    fn new(device: &tilefold_device, problem: Problem) -> Result<Self> {
        let (choice, kernels): (Choice, _) = match device.device.as_cuda() {
            Some(cuda) => {
                cuda.plan(&problem).map(|plan| (*plan.as_ref(), Kernels::Cuda(device.device.clone(), plan.into())))
            }
            None => HostPlan::new(device, &problem).map(|plan| (plan.choice(), Kernels::Host(plan.into()))),
        }?;
        Ok(tilefold_plan { problem, kernels, description: c_string(choice) })
    }

    /// The address and the size of each tensor, once it is known to be laid out as planned.
    ///
    /// # Safety
    /// As for [`describe`].
    unsafe fn memory(&self, tensors: *const tilefold_tensor, count: usize) -> Result<Tensors<(*mut c_void, u64)>> {
        // SAFETY: the caller's promise.
        let given = unsafe { describe(tensors, count) }?;
        let mut memory = Tensors::new();
        for (role, planned) in self.problem.layouts().iter() {
            let (tensor, bytes) = (given.require(role)?, planned.bytes());
            if !tensor.matches(planned) {
                let found = format!("{:?}", tensor.layout(role)?);
                return Err(Error::invalid(role.name(), found, format!("the planned {planned:?}")));
            }
            if tensor.data.is_null() && bytes > 0 {
                return Err(Error::invalid(role.name(), "null data", "the address of its first element"));
            }
            memory.set(role, (tensor.data, bytes));
        }
        if memory.iter().count() < count {
            self.problem.check_memory(&given, |_| u64::MAX)?;
        }
        Ok(memory)
    }
}

/// Checks a call and compiles its kernels, which takes about a second the first time that a machine meets them.
/// `tensors` has the inputs and the results, whose `data` is not used. `options` may be null, for the defaults. On failure
/// `*plan` is null.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tilefold_plan_create(
    device: *const tilefold_device,
    operation: tilefold_operation,
    tensors: *const tilefold_tensor,
    count: usize,
    options: *const tilefold_options,
    plan: *mut *mut tilefold_plan,
) -> tilefold_status {
    let make = || {
        // SAFETY: the header's contract.
        let (device, given, options) =
            unsafe { (borrow("device", device)?, describe(tensors, count)?, options::read(options)?) };
        let operation = match operation {
            TILEFOLD_OPERATION_FORWARD => Operation::Forward,
            TILEFOLD_OPERATION_BACKWARD => Operation::Backward,
            TILEFOLD_OPERATION_MERGE => Operation::Merge,
            TILEFOLD_OPERATION_WRITE_CACHE => Operation::WriteCache,
            TILEFOLD_OPERATION_COPY_PAGES => Operation::CopyPages,
            other => return Err(Error::invalid("operation", other, "a TILEFOLD_OPERATION_ constant")),
        };
        let layouts = given.iter().map(|(role, tensor)| Ok((role, tensor.layout(role)?))).collect::<Result<_>>()?;
        let problem = Problem::new(operation, layouts, &options)?;
        // The library allocates no results, so the caller has to name them all.
        problem.check_memory(&given, |_| u64::MAX)?;
        tilefold_plan::new(device, problem)
    };
    // SAFETY: the header's contract.
    guard(|| unsafe { create("plan", plan, make) })
}

/// The bytes of device memory that `tilefold_run` needs as its workspace. It is 0 for null, and for a plan on wgpu, which
/// has its own.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tilefold_plan_workspace_bytes(plan: *const tilefold_plan) -> usize {
    // SAFETY: the header's contract.
    match unsafe { plan.as_ref() }.map(|plan| &plan.kernels) {
        Some(Kernels::Cuda(_, plan)) => CudaPlan::as_ref(plan).workspace_bytes as usize,
        _ => 0,
    }
}

/// The kernel family and tile that the plan runs, for logs, valid until it is destroyed; or "" for null.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tilefold_plan_kernels(plan: *const tilefold_plan) -> *const c_char {
    // SAFETY: the header's contract.
    unsafe { plan.as_ref() }.map_or(c"", |plan| &plan.description).as_ptr()
}

/// Destroys a plan. Work and graphs that were made from it stay valid while its device is open. Null is ignored.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tilefold_plan_destroy(plan: *mut tilefold_plan) {
    // SAFETY: the header's contract.
    unsafe { destroy(plan) }
}

/// Enqueues a CUDA plan on `stream`, a `cudaStream_t` or `CUstream`; null is the legacy default stream. It neither
/// allocates, copies nor waits, so a graph can capture it.
///
/// `tensors` are the plan's, with device pointers. `workspace` is device memory that is aligned to 16 bytes, with any
/// contents; it may be null if the plan needs none. All that memory must stay allocated until the work has finished, and
/// no result may overlap another tensor.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tilefold_run(
    plan: *const tilefold_plan,
    stage: tilefold_stage,
    tensors: *const tilefold_tensor,
    count: usize,
    workspace: *mut c_void,
    workspace_bytes: usize,
    stream: *mut c_void,
) -> tilefold_status {
    guard(|| {
        // SAFETY: the header's contract.
        let plan = unsafe { borrow("plan", plan) }?;
        let stage = match stage {
            TILEFOLD_STAGE_ALL => Stage::All,
            TILEFOLD_STAGE_PREPARE => Stage::Prepare,
            TILEFOLD_STAGE_COMPUTE => Stage::Compute,
            other => return Err(Error::invalid("stage", other, "a TILEFOLD_STAGE_ constant")),
        };
        let Kernels::Cuda(device, kernels) = &plan.kernels else {
            return Err(Error::invalid("plan", "one on wgpu", "one on CUDA; use tilefold_run_host for this one"));
        };
        let backend = device.as_cuda().expect("a CUDA plan is a CUDA device's");
        // SAFETY: the header's contract.
        unsafe {
            let on_device = |&(data, bytes): &(*mut c_void, u64)| DeviceMemory::from_raw(data as u64, bytes);
            let workspace = (!workspace.is_null()).then(|| on_device(&(workspace, workspace_bytes as u64)));
            let memory = plan.memory(tensors, count)?.map(on_device);
            backend.enqueue(kernels, stage, &memory, workspace, Stream::from_raw(stream))
        }
    })
}

/// Runs a wgpu plan on host memory: it copies the inputs to the GPU, waits, and copies the results back. `tensors` are the
/// plan's, with host pointers. Calls on one device take turns. With `TILEFOLD_BAD_INDEX` the results are still written.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tilefold_run_host(
    plan: *const tilefold_plan,
    tensors: *const tilefold_tensor,
    count: usize,
) -> tilefold_status {
    // SAFETY: the header's contract.
    guard(|| unsafe {
        let plan = borrow("plan", plan)?;
        let Kernels::Host(kernels) = &plan.kernels else {
            return Err(Error::invalid("plan", "one on CUDA", "one on wgpu; use tilefold_run for this one"));
        };
        kernels.run(&plan.problem, &plan.memory(tensors, count)?.map(|(data, _)| data.cast()))
    })
}
