//! Calls on tensors in host memory, which are copied to wgpu's device and back.

use std::sync::{Mutex, OnceLock};

use pyo3::prelude::*;
use pyo3::types::PyTuple;
use tilefold::{Device, Error, HostTensor, Layout, Problem, Result, Role, Stage, Tensors};

use crate::call::Call;
use crate::error::Outcome;
use crate::lock;

/// The best adapter, which is opened on first use.
pub fn device() -> Result<&'static Device> {
    static DEVICE: OnceLock<Result<Device>> = OnceLock::new();
    DEVICE.get_or_init(Device::wgpu).as_ref().map_err(Error::clone)
}

pub fn run(mut call: Call<'_>) -> Outcome<Bound<'_, PyTuple>> {
    let py = call.first.py();
    // SAFETY: the seed is one int64 in host memory, which the caller holds.
    let seed = call.seed.map_or(0, |address| unsafe { (address as *const u64).read_unaligned() });
    let problem = call.request.problem(seed)?;
    let results = call.allocate(&call.request.results(py, &problem)?)?;
    let (inputs, addresses) = (call.request.inputs.len(), &call.addresses);
    // SAFETY: the caller holds the tensors, which are in host memory and have the problem's layouts.
    py.detach(|| unsafe { compute(&problem, &addresses[..inputs], addresses) })?;
    Ok(results)
}

/// # Safety
/// Each address must be that of host memory with its role's layout.
unsafe fn compute(problem: &Problem, inputs: &[(Role, u64)], all: &[(Role, u64)]) -> Result<()> {
    // The device has one status, so calls take turns, and a bad index is reported to the call that holds it.
    static TURN: Mutex<()> = Mutex::new(());
    let device = device()?;
    let plan = device.plan(problem)?;
    let copy = |&(role, address): &(Role, u64)| {
        let layout = problem.layouts().require(role)?;
        let bytes = match layout.bytes() as usize {
            0 => Vec::new(),
            _ if address == 0 => {
                return Err(Error::invalid(role.name(), "a tensor with no memory", "one with elements"));
            }
            // SAFETY: the layout spans these bytes.
            bytes => unsafe { std::slice::from_raw_parts(address as *const u8, bytes) }.to_vec(),
        };
        Ok((role, HostTensor::from_bytes(layout.clone(), bytes)?))
    };
    let before = inputs.iter().map(copy).collect::<Result<Tensors<_>>>()?;
    let _turn = lock(&TURN);
    let tensors = plan.complete(&device.upload_all(&before)?.as_ref())?;
    plan.run(Stage::All, &tensors.as_ref())?;
    device.check()?;
    for &(role, address) in all.iter().filter(|(role, _)| problem.written().contains(role)) {
        let (after, before) = (tensors.require(role)?.read()?, before.get(role));
        // Only rows that changed go back: the gaps between them, and a cache's other slots, may be another tensor's.
        for row in rows(after.layout())? {
            let bytes = &after.memory()[row.clone()];
            if before.is_none_or(|before| before.memory()[row.clone()] != *bytes) {
                // SAFETY: the row is inside the tensor.
                unsafe { (address as *mut u8).add(row.start).copy_from_nonoverlapping(bytes.as_ptr(), bytes.len()) };
            }
        }
    }
    Ok(())
}

/// The bytes of each run along the last axis.
fn rows(layout: &Layout) -> Result<Vec<std::ops::Range<usize>>> {
    if layout.elements() == 0 {
        return Ok(Vec::new());
    }
    let (last, size) = (layout.shape().len() - 1, layout.dtype().size());
    let width = layout.shape()[last];
    Ok(layout.select(last, 0)?.positions().map(|first| first * size..(first + width) * size).collect())
}
