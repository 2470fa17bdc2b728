//! A compiled problem with its workspace.

use std::sync::Arc;

use tilefold_wgpu::WgpuPlan;

use crate::device::Kind;
use crate::tensor::{Storage, lock};
use crate::{
    Backend, Choice, DType, Device, Error, Family, HostTensor, Layout, Problem, Result, Stage, Tensor, Tensors,
    reference, wgpu,
};

#[derive(Debug)]
enum Kernels {
    #[cfg(not(target_family = "wasm"))]
    Cuda(crate::cuda::CudaPlan),
    Wgpu(WgpuPlan),
    Reference,
}

/// A problem that is ready to run on a [`Device`], any number of times and without allocating.
///
/// It has one workspace, so threads need a plan each.
#[derive(Debug)]
pub struct Plan {
    problem: Problem,
    kernels: Kernels,
    choice: Choice,
    pub(crate) workspace: Tensor,
    prepared: std::cell::Cell<bool>,
}

fn buffer(tensor: &Tensor) -> &wgpu::Buffer {
    let Storage::Wgpu(buffer) = &*tensor.storage else { unreachable!("the tensor's device was checked") };
    buffer
}

/// A browser would keep the workspace until its next garbage collection. Work that is already submitted still finishes.
#[cfg(target_family = "wasm")]
impl Drop for Plan {
    fn drop(&mut self) {
        self.workspace.as_wgpu().inspect(|buffer| buffer.destroy());
    }
}

impl Plan {
    pub(crate) fn new(device: &Device, problem: &Problem) -> Result<Self> {
        Self::with_workspace(device, problem, |layout| device.zeros(layout))
    }

    pub(crate) fn with_workspace(
        device: &Device,
        problem: &Problem,
        workspace: impl FnOnce(&Layout) -> Result<Tensor>,
    ) -> Result<Self> {
        let (choice, kernels) = match &*device.0 {
            #[cfg(not(target_family = "wasm"))]
            Kind::Cuda(backend) => backend.plan(problem).map(|plan| (*plan.as_ref(), Kernels::Cuda(plan)))?,
            Kind::Wgpu(backend) => backend.plan(problem).map(|plan| (*plan.as_ref(), Kernels::Wgpu(plan)))?,
            Kind::Reference => match problem.options().kernels {
                None | Some(Family::Reference) => (Choice::REFERENCE, Kernels::Reference),
                Some(family) => return Err(Error::Unsupported(format!("the CPU reference has no `{family}` kernels"))),
            },
        };
        let workspace = workspace(&Layout::contiguous(DType::I32, &[choice.workspace_bytes as usize / 4]))?;
        Ok(Plan { problem: problem.clone(), kernels, choice, workspace, prepared: false.into() })
    }

    /// The problem.
    pub fn problem(&self) -> &Problem {
        &self.problem
    }

    /// The device that it runs on.
    pub fn device(&self) -> &Device {
        &self.workspace.device
    }

    /// What it runs.
    pub fn choice(&self) -> &Choice {
        &self.choice
    }

    /// Fills the workspace with NaN, for tests: no result may depend on what it held.
    pub fn poison_workspace(&self) -> Result<()> {
        self.prepared.set(false);
        self.workspace.write_bytes(0, &vec![0xff; self.choice.workspace_bytes as usize])
    }

    /// The given tensors, and a new one for each result that they lack.
    pub fn complete(&self, given: &Tensors<&Tensor>) -> Result<Tensors<Tensor>> {
        let mut tensors = given.map(|&tensor| tensor.clone());
        for &role in self.problem.written().iter().filter(|&&role| !given.has(role)) {
            tensors.set(role, self.device().zeros(self.problem.layouts().require(role)?)?);
        }
        Ok(tensors)
    }

    /// Enqueues a stage on tensors that have the problem's layouts, its results included.
    pub fn run(&self, stage: Stage, tensors: &Tensors<&Tensor>) -> Result<()> {
        self.check(stage, tensors)?;
        match (&self.kernels, &*self.device().0) {
            #[cfg(not(target_family = "wasm"))]
            (Kernels::Cuda(_), _) => self.launch(stage, tensors, crate::cuda::Stream::DEFAULT),
            (Kernels::Wgpu(_), Kind::Wgpu(backend)) => backend
                .submit(|encoder| self.encode(stage, tensors, &mut encoder.begin_compute_pass(&Default::default()))),
            _ if stage == Stage::Prepare => Ok(()),
            _ => self.run_reference(tensors),
        }?;
        self.prepared.set(true);
        Ok(())
    }

    pub(crate) fn check(&self, stage: Stage, tensors: &Tensors<&Tensor>) -> Result<()> {
        if stage == Stage::Compute && !self.prepared.get() {
            return Err(Error::invalid("stage", "Compute on a plan that was never prepared", "Prepare or All first"));
        }
        self.problem.check_memory(tensors, |_| u64::MAX)?;
        for (role, tensor) in tensors.iter() {
            let planned = self.problem.layouts().require(role)?;
            if !Arc::ptr_eq(&tensor.device.0, &self.device().0) {
                return Err(Error::invalid(role.name(), "a tensor of another device", "one that this device made"));
            }
            if tensor.layout() != planned {
                return Err(Error::invalid(
                    role.name(),
                    format!("{:?}", tensor.layout()),
                    format!("the planned {planned:?}"),
                ));
            }
        }
        Ok(())
    }

    pub(crate) fn encode(&self, stage: Stage, tensors: &Tensors<&Tensor>, pass: &mut wgpu::ComputePass) -> Result<()> {
        let (Kernels::Wgpu(plan), Some(backend)) = (&self.kernels, self.device().as_wgpu()) else {
            unreachable!("a plan's kernels are its device's")
        };
        backend.enqueue_in_pass(plan, stage, &tensors.map(|tensor| buffer(tensor)), Some(buffer(&self.workspace)), pass)
    }

    #[cfg(not(target_family = "wasm"))]
    pub(crate) fn launch(&self, stage: Stage, tensors: &Tensors<&Tensor>, stream: crate::cuda::Stream) -> Result<()> {
        let (Kernels::Cuda(plan), Some(backend)) = (&self.kernels, self.device().as_cuda()) else {
            unreachable!("a plan's kernels are its device's")
        };
        backend.enqueue(
            plan,
            stage,
            &tensors.map(|tensor| tensor.cuda_memory()),
            Some(self.workspace.cuda_memory()),
            stream,
        )
    }

    fn run_reference(&self, tensors: &Tensors<&Tensor>) -> Result<()> {
        let bytes = |tensor: &Tensor| match &*tensor.storage {
            Storage::Host(bytes) => HostTensor::from_bytes(tensor.layout().clone(), lock(bytes).clone()),
            _ => unreachable!("the tensor's device was checked"),
        };
        let mut host = tensors.iter().map(|(role, tensor)| Ok((role, bytes(tensor)?))).collect::<Result<_>>()?;
        reference::run(&self.problem, &mut host)?;
        // Results may share memory, so each is written into what the last one left.
        self.problem.written().iter().try_for_each(|&role| {
            let (tensor, mut merged) = (tensors.require(role)?, bytes(tensors.require(role)?)?);
            merged.assign(host.require(role)?.values());
            tensor.write_bytes(0, merged.memory())
        })
    }
}
