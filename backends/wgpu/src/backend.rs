//! The backend trait on a wgpu device.

use std::collections::HashMap;
use std::sync::Mutex;

use tilefold_core::plan::{MOST_OPERANDS, Program, Source};
use tilefold_core::{Backend, Choice, Error, Family, Problem, Result, Stage, Status, Tensors};
use tilefold_shaders::Key;

use crate::encode::{ALIGNMENT, Buffers, Step};
use crate::guard::{failed, guarded};
use crate::pipeline::Pipeline;
use crate::{Profile, device_descriptor, transfer};

/// A wgpu device, the caller's or its own.
#[derive(Debug)]
pub struct WgpuBackend {
    pub(crate) device: wgpu::Device,
    pub(crate) queue: wgpu::Queue,
    pub(crate) profile: Profile,
    pipelines: Mutex<HashMap<Key, Pipeline>>,
    status: wgpu::Buffer,
    blanks: [wgpu::Buffer; 2],
}

/// A problem's pipelines and uniforms on a [`WgpuBackend`].
#[derive(Debug)]
pub struct WgpuPlan {
    problem: Problem,
    program: Program<Step>,
    uniforms: wgpu::Buffer,
    device: wgpu::Device,
}

impl AsRef<Choice> for WgpuPlan {
    fn as_ref(&self) -> &Choice {
        self.program.choice()
    }
}

impl WgpuBackend {
    /// Opens a device of its own on an adapter.
    pub async fn open(adapter: &wgpu::Adapter) -> Result<Self> {
        let (device, queue) = adapter.request_device(&device_descriptor(adapter)).await.map_err(failed)?;
        Self::new(adapter, &device, &queue)
    }

    /// Works on the caller's device, with whatever features and limits it has.
    ///
    /// Natively it first runs tiny known problems: a driver that cuts loops short is refused, and cooperative matrices
    /// that give a wrong answer are left out of [`Backend::families`].
    pub fn new(adapter: &wgpu::Adapter, device: &wgpu::Device, queue: &wgpu::Queue) -> Result<Self> {
        let blank = || transfer::allocate(device, MOST_OPERANDS as u64 * ALIGNMENT);
        let backend = WgpuBackend {
            device: device.clone(),
            queue: queue.clone(),
            profile: Profile::of(adapter, device),
            pipelines: Mutex::default(),
            status: transfer::allocate(device, size_of::<Status>() as u64)?,
            blanks: [blank()?, blank()?],
        };
        #[cfg(not(target_family = "wasm"))]
        let backend = crate::probe::prove(backend, &adapter.get_info())?;
        Ok(backend)
    }

    /// Plans for another profile, such as one with the GPU's true number of multiprocessors.
    ///
    /// # Safety
    /// The device must have the abilities that the profile claims, since shaders run without bounds checks.
    pub unsafe fn with_profile(self, profile: Profile) -> Self {
        WgpuBackend { profile, ..self }
    }

    /// The device.
    pub fn device(&self) -> &wgpu::Device {
        &self.device
    }

    /// Its queue.
    pub fn queue(&self) -> &wgpu::Queue {
        &self.queue
    }

    /// What plans assume of the device.
    pub fn profile(&self) -> &Profile {
        &self.profile
    }

    /// Waits for all submitted work, and returns any bad index that a kernel has met since the last check.
    pub async fn check_status(&self) -> Result<()> {
        let bytes = self.read(&self.status, 0, size_of::<Status>() as u64).await?;
        Status::from_bytes(&bytes)
            .into_result()
            .or_else(|error| self.write(&self.status, 0, &[0; size_of::<Status>()]).and(Err(error)))
    }

    /// The same as [`Backend::enqueue`], into a pass that is already open. A model that records all its layers into one
    /// pass saves the microseconds that each pass costs. It changes the pass's pipeline and bind group 0.
    pub fn enqueue_in_pass(
        &self,
        plan: &WgpuPlan,
        stage: Stage,
        tensors: &Tensors<&wgpu::Buffer>,
        workspace: Option<&wgpu::Buffer>,
        pass: &mut wgpu::ComputePass,
    ) -> Result<()> {
        self.bind(plan, stage, tensors, workspace).map(|groups| dispatch(plan.program.stage(stage), &groups, pass))
    }

    /// Everything that can fail, so that nothing is recorded if it does.
    fn bind(
        &self,
        plan: &WgpuPlan,
        stage: Stage,
        tensors: &Tensors<&wgpu::Buffer>,
        workspace: Option<&wgpu::Buffer>,
    ) -> Result<Vec<wgpu::BindGroup>> {
        if plan.device != self.device {
            return Err(Error::invalid("plan", "another device's", "one that this backend made"));
        }
        plan.problem.check_memory(tensors, |buffer| buffer.size())?;
        plan.as_ref().check_workspace(workspace.map(wgpu::Buffer::size))?;
        let find = |source: Source| match source {
            Source::Tensor(role) => tensors.require(role).copied(),
            Source::Workspace => workspace.ok_or_else(|| Error::invalid("workspace", "nothing", "a buffer")),
            Source::Status => Ok(&self.status),
        };
        let (steps, buffers) =
            (plan.program.stage(stage), Buffers { uniforms: &plan.uniforms, blanks: &self.blanks, find });
        guarded(&self.device, || steps.iter().map(|step| step.bind(&self.device, &buffers)).collect())
    }

    fn pipeline(&self, key: Key) -> Result<Pipeline> {
        let pipelines = || self.pipelines.lock().unwrap_or_else(|poisoned| poisoned.into_inner());
        if let Some(pipeline) = pipelines().get(&key) {
            return Ok(pipeline.clone());
        }
        let pipeline = Pipeline::new(&self.device, &key)?;
        Ok(pipelines().entry(key).or_insert(pipeline).clone())
    }
}

impl Backend for WgpuBackend {
    type Memory<'a> = &'a wgpu::Buffer;
    type Queue<'a> = &'a mut wgpu::CommandEncoder;
    type Plan = WgpuPlan;

    fn families(&self) -> Vec<Family> {
        self.profile.families()
    }

    fn plan(&self, problem: &Problem) -> Result<WgpuPlan> {
        let program = self.profile.program(problem)?;
        let (family, mut bytes) = (program.choice().family, Vec::new());
        let program = program.compile(|launch| {
            let pipeline = self.pipeline(Key::new(&launch, family, self.profile.abilities))?;
            Ok(Step::new(launch, pipeline, &mut bytes))
        })?;
        let uniforms = transfer::uniforms(&self.device, &bytes)?;
        Ok(WgpuPlan { problem: problem.clone(), program, uniforms, device: self.device.clone() })
    }

    fn enqueue(
        &self,
        plan: &WgpuPlan,
        stage: Stage,
        tensors: &Tensors<&wgpu::Buffer>,
        workspace: Option<&wgpu::Buffer>,
        encoder: &mut wgpu::CommandEncoder,
    ) -> Result<()> {
        let groups = self.bind(plan, stage, tensors, workspace)?;
        let descriptor = wgpu::ComputePassDescriptor { label: Some("tilefold"), timestamp_writes: None };
        dispatch(plan.program.stage(stage), &groups, &mut encoder.begin_compute_pass(&descriptor));
        Ok(())
    }
}

fn dispatch(steps: &[Step], groups: &[wgpu::BindGroup], pass: &mut wgpu::ComputePass) {
    for (step, group) in steps.iter().zip(groups) {
        pass.set_pipeline(&step.pipeline.pipeline);
        pass.set_bind_group(0, group, &[]);
        pass.dispatch_workgroups(step.workgroups, 1, 1);
    }
}
