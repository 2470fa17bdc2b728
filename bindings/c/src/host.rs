//! Calls on host memory. Rows are copied one by one, so that the gaps between them are never touched.

use std::sync::{Arc, Mutex, PoisonError};

use tilefold::{Choice, Error, HostTensor, Layout, Plan, Problem, Result, Role, Stage, Tensors};

use crate::device::tilefold_device;

/// A plan on compact copies of a problem's tensors.
pub(crate) struct HostPlan {
    plan: Mutex<Plan>,
    choice: Choice,
    turn: Arc<Mutex<()>>,
}

/// The layout with one entry of each axis that is broadcast.
fn distinct(layout: &Layout) -> Result<Layout> {
    let mut repeated = (0..layout.shape().len()).filter(|&axis| layout.strides()[axis] == 0);
    repeated.try_fold(layout.clone(), |layout, axis| layout.narrow(axis, 0..layout.shape()[axis].min(1)))
}

/// The layout of a copy, which has no gaps and stays broadcast.
fn compact(layout: &Layout) -> Result<Layout> {
    let stored = Layout::contiguous(layout.dtype(), distinct(layout)?.shape());
    let stride = |axis: usize| if stored.shape()[axis] < layout.shape()[axis] { 0 } else { stored.strides()[axis] };
    Layout::strided(layout.dtype(), layout.shape(), &Vec::from_iter((0..layout.shape().len()).map(stride)), 0)
}

/// The bytes of a row, and where each distinct one starts.
fn rows(layout: &Layout) -> Result<(usize, Vec<usize>)> {
    if layout.elements() == 0 {
        return Ok((0, Vec::new()));
    }
    let size = layout.dtype().size();
    let Some(last) = layout.shape().len().checked_sub(1) else { return Ok((size, vec![0])) };
    let starts = distinct(layout)?.select(last, 0)?.positions().map(|position| position * size).collect();
    Ok((layout.shape()[last] * size, starts))
}

impl HostPlan {
    pub fn new(device: &tilefold_device, problem: &Problem) -> Result<Self> {
        let copies =
            problem.layouts().iter().map(|(role, layout)| Ok((role, compact(layout)?))).collect::<Result<_>>()?;
        let plan = device.device.plan(&Problem::new(problem.operation(), copies, problem.options())?)?;
        Ok(HostPlan { choice: *plan.choice(), plan: Mutex::new(plan), turn: device.turn.clone() })
    }

    pub fn choice(&self) -> Choice {
        self.choice
    }

    /// # Safety
    /// Each pointer is to host memory with the layout in `problem`, which nothing else writes meanwhile.
    pub unsafe fn run(&self, problem: &Problem, memory: &Tensors<*mut u8>) -> Result<()> {
        let _turn = self.turn.lock();
        let plan = self.plan.lock().unwrap_or_else(PoisonError::into_inner);
        let mut tensors = Tensors::new();
        for (role, copy) in plan.problem().layouts().iter() {
            // First, so that a tensor past the device's limit is refused before any host memory is taken.
            let zeros = plan.device().zeros(copy)?;
            let overwritten =
                matches!(role, Role::Out | Role::Lse) || role.is_gradient() && !problem.options().accumulate;
            if overwritten && problem.written().contains(&role) {
                tensors.set(role, zeros);
                continue;
            }
            drop(zeros);
            let (data, mut bytes) = (*memory.require(role)?, Vec::new());
            bytes.try_reserve_exact(copy.bytes() as usize).map_err(|error| Error::OutOfMemory(error.to_string()))?;
            let (length, starts) = rows(problem.layouts().require(role)?)?;
            for start in starts {
                // SAFETY: the row is part of the caller's tensor.
                bytes.extend_from_slice(unsafe { std::slice::from_raw_parts(data.add(start), length) });
            }
            tensors.set(role, plan.device().upload(&HostTensor::from_bytes(copy.clone(), bytes)?)?);
        }
        plan.run(Stage::All, &tensors.as_ref())?;
        let status = match plan.device().check() {
            status @ (Ok(()) | Err(Error::BadIndex { .. })) => status,
            failure => return failure,
        };
        // All are read before any is written, so that a failure leaves the caller's memory as it was.
        let results = problem.written().iter().map(|&role| Ok((role, tensors.require(role)?.read()?)));
        for (role, result) in results.collect::<Result<Vec<_>>>()? {
            let (data, (length, starts)) = (*memory.require(role)?, rows(problem.layouts().require(role)?)?);
            for (row, start) in result.memory().chunks_exact(length.max(1)).zip(starts) {
                // SAFETY: the row is part of the caller's tensor.
                unsafe { data.add(start).copy_from(row.as_ptr(), length) };
            }
        }
        status
    }
}
