//! A compiled problem with its workspace.

use std::sync::Arc;

use tilefold_wgpu::WgpuPlan;

use crate::device::Kind;
use crate::tensor::{Storage, lock};
use crate::{
    Backend, Choice, DType, Device, Error, Family, HostTensor, Layout, Problem, Result, Stage, Tensor, Tensors,
    WgpuBackend, reference, wgpu,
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
    workspace: Tensor,
    prepared: std::cell::Cell<bool>,
}

/// How long a call takes, in seconds.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Timing {
    /// On the device, by its own timers.
    pub device: f64,
    /// On the host, to enqueue it.
    pub host: f64,
}

fn buffer(tensor: &Tensor) -> &wgpu::Buffer {
    let Storage::Wgpu(buffer) = &*tensor.storage else { unreachable!("the tensor's device was checked") };
    buffer
}

impl Plan {
    pub(crate) fn new(device: &Device, problem: &Problem) -> Result<Self> {
        let (choice, kernels) = match &*device.0 {
            #[cfg(not(target_family = "wasm"))]
            Kind::Cuda(backend) => backend.plan(problem).map(|plan| (*plan.as_ref(), Kernels::Cuda(plan)))?,
            Kind::Wgpu(backend) => backend.plan(problem).map(|plan| (*plan.as_ref(), Kernels::Wgpu(plan)))?,
            Kind::Reference => match problem.options().kernels {
                None | Some(Family::Reference) => (Choice::REFERENCE, Kernels::Reference),
                Some(family) => return Err(Error::Unsupported(format!("the CPU reference has no `{family}` kernels"))),
            },
        };
        let workspace = device.zeros(&Layout::contiguous(DType::I32, &[choice.workspace_bytes as usize / 4]))?;
        Ok(Plan { problem: problem.clone(), kernels, choice, workspace, prepared: false.into() })
    }

    /// The problem.
    pub fn problem(&self) -> &Problem {
        &self.problem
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
            tensors.set(role, self.workspace.device.zeros(self.problem.layouts().require(role)?)?);
        }
        Ok(tensors)
    }

    /// Enqueues a stage on tensors that have the problem's layouts, its results included.
    pub fn run(&self, stage: Stage, tensors: &Tensors<&Tensor>) -> Result<()> {
        self.check(stage, tensors)?;
        match (&self.kernels, &*self.workspace.device.0) {
            #[cfg(not(target_family = "wasm"))]
            (Kernels::Cuda(_), _) => self.launch(stage, tensors, crate::cuda::Stream::DEFAULT),
            (Kernels::Wgpu(_), Kind::Wgpu(backend)) => {
                backend.submit(|encoder| self.encode(backend, stage, std::slice::from_ref(tensors), encoder))
            }
            _ if stage == Stage::Prepare => Ok(()),
            _ => self.run_reference(tensors),
        }?;
        self.prepared.set(true);
        Ok(())
    }

    fn check(&self, stage: Stage, tensors: &Tensors<&Tensor>) -> Result<()> {
        if stage == Stage::Compute && !self.prepared.get() {
            return Err(Error::invalid("stage", "Compute on a plan that was never prepared", "Prepare or All first"));
        }
        self.problem.check_memory(tensors, |_| u64::MAX)?;
        for (role, tensor) in tensors.iter() {
            let planned = self.problem.layouts().require(role)?;
            if !Arc::ptr_eq(&tensor.device.0, &self.workspace.device.0) {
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

    fn encode(
        &self,
        backend: &WgpuBackend,
        stage: Stage,
        sets: &[Tensors<&Tensor>],
        encoder: &mut wgpu::CommandEncoder,
    ) -> Result<()> {
        let Kernels::Wgpu(plan) = &self.kernels else { unreachable!("a plan's kernels are its device's") };
        let (workspace, mut pass) = (Some(buffer(&self.workspace)), encoder.begin_compute_pass(&Default::default()));
        sets.iter().try_for_each(|set| {
            backend.enqueue_in_pass(plan, stage, &set.map(|tensor| buffer(tensor)), workspace, &mut pass)
        })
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

#[cfg(not(target_family = "wasm"))]
mod native {
    use std::time::{Duration, Instant};

    use super::*;
    use crate::cuda::{DeviceMemory, Graph, Stream};

    /// Replays, of which the median counts.
    const REPLAYS: usize = 9;
    /// Long enough for a chip to leave its power limit.
    const REST: Duration = Duration::from_millis(100);

    const WAKE: Duration = Duration::from_millis(200);

    fn memory(tensor: &Tensor) -> DeviceMemory<'_> {
        let Storage::Cuda(buffer) = &*tensor.storage else { unreachable!("the tensor's device was checked") };
        buffer.memory()
    }

    fn median(mut seconds: Vec<f64>) -> f64 {
        seconds.sort_by(f64::total_cmp);
        seconds[seconds.len() / 2]
    }

    impl Plan {
        pub(super) fn launch(&self, stage: Stage, tensors: &Tensors<&Tensor>, stream: Stream) -> Result<()> {
            let (Kernels::Cuda(plan), Some(backend)) = (&self.kernels, self.workspace.device.as_cuda()) else {
                unreachable!("a plan's kernels are its device's")
            };
            backend.enqueue(plan, stage, &tensors.map(|tensor| memory(tensor)), Some(memory(&self.workspace)), stream)
        }

        /// Captures one call on each set of tensors as a CUDA graph.
        pub fn capture<'a>(&'a self, stage: Stage, sets: &'a [Tensors<&Tensor>]) -> Result<Graph<'a>> {
            let backend =
                self.workspace.device.as_cuda().ok_or_else(|| Error::Unsupported("only CUDA has graphs".into()))?;
            sets.iter().try_for_each(|tensors| self.check(stage, tensors))?;
            backend.capture(move |stream| sets.iter().try_for_each(|tensors| self.launch(stage, tensors, stream)))
        }

        /// Times a call. One call on each set goes into a CUDA graph or a wgpu compute pass, and after a rest of 0.1 s the
        /// median of nine replays counts. The sets should share their results, so that each call waits for the last.
        pub fn time(&self, stage: Stage, sets: &[Tensors<&Tensor>]) -> Result<Timing> {
            let device = &self.workspace.device;
            let eager = |calls: usize| {
                device.check()?;
                let start = Instant::now();
                sets.iter().cycle().take(calls).try_for_each(|tensors| self.run(stage, tensors))?;
                let enqueued = start.elapsed().as_secs_f64();
                device.check().map(|()| [enqueued, start.elapsed().as_secs_f64()].map(|seconds| seconds / calls as f64))
            };
            // As many calls as a model has layers, unless that would take long.
            let [once, whole] = eager(1)?;
            let host =
                if whole < 2e-3 { median((0..3).map(|_| Ok(eager(32)?[0])).collect::<Result<_>>()?) } else { once };
            let rest = || device.check().map(|()| std::thread::sleep(REST));
            let replays = match &*device.0 {
                Kind::Cuda(_) => {
                    self.capture(stage, sets).and_then(|graph| rest().and_then(|()| graph.time(REPLAYS)))?
                }
                Kind::Wgpu(backend) => {
                    let record = |encoder: &mut _| self.encode(backend, stage, sets, encoder);
                    // Unlike CUDA, graphics drivers leave an idle GPU at a low clock until they have seen it busy.
                    let start = Instant::now();
                    while start.elapsed() < WAKE {
                        pollster::block_on(backend.time(REPLAYS, record))?;
                    }
                    rest()?;
                    pollster::block_on(backend.time(REPLAYS, record))?
                }
                Kind::Reference => vec![whole * sets.len() as f64],
            };
            Ok(Timing { device: median(replays) / sets.len() as f64, host })
        }
    }
}
