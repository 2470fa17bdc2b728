//! The backend trait on a CUDA device.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, OnceLock};

use cudarc::driver::result;
use tilefold_core::plan::{Launch, Program, Source};
use tilefold_core::{Backend, Choice, Error, Family, Problem, Result, Stage, Status, Tensors};

use crate::chain::Chain;
use crate::driver::{self, Context};
use crate::launch::{Arguments, Function};
use crate::source::Key;
use crate::{Compiler, DeviceBuffer, DeviceMemory, Gpu, Graph, Stream};

/// What vector loads need of an address.
const ALIGNMENT: u64 = 16;

type Loaded = Arc<OnceLock<Result<Arc<Function>>>>;

/// A CUDA device. It works in the device's primary context, and never changes the caller's current one.
#[derive(Debug)]
pub struct CudaBackend {
    pub(crate) context: Arc<Context>,
    name: String,
    gpu: Gpu,
    compiler: Compiler,
    functions: Mutex<HashMap<Key, Loaded>>,
    status: DeviceBuffer,
}

/// A problem's kernels on a [`CudaBackend`].
#[derive(Debug)]
pub struct CudaPlan {
    context: Arc<Context>,
    problem: Problem,
    program: Program<Step>,
    /// One for each [`Stage`].
    chains: [Mutex<Chain>; 3],
}

#[derive(Debug)]
struct Step {
    key: Key,
    function: Arc<Function>,
    arguments: Arguments,
    /// Each view that is present, and whose memory it is in.
    sources: Vec<(usize, Source)>,
}

impl AsRef<Choice> for CudaPlan {
    fn as_ref(&self) -> &Choice {
        self.program.choice()
    }
}

impl CudaBackend {
    /// How many CUDA devices there are. With none, the error says what to install.
    pub fn count() -> Result<usize> {
        driver::device_count()
    }

    /// Opens a device, with the default kernel cache.
    pub fn new(ordinal: usize) -> Result<Self> {
        Self::with_compiler(ordinal, Compiler::default())
    }

    /// Opens a device, with a chosen kernel cache.
    pub fn with_compiler(ordinal: usize, compiler: Compiler) -> Result<Self> {
        let context = Arc::new(Context::retain(ordinal)?);
        let (name, gpu) = (context.name()?, context.gpu()?);
        gpu.check()?;
        let status = DeviceBuffer::zeroed(&context, size_of::<Status>() as u64)?;
        // The caller's streams need not wait for the default one, which fills the status.
        status.read(0, 1)?;
        Ok(CudaBackend { context, name, gpu, compiler, functions: Mutex::default(), status })
    }

    /// Plans as if a block could have at most `bytes` of shared memory, as on a smaller GPU.
    pub fn limit_shared_memory(mut self, bytes: u32) -> Self {
        self.gpu.shared_bytes = bytes.max(Gpu::typical(86).shared_bytes).min(self.gpu.shared_bytes);
        self
    }

    /// The device's name.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// What the device offers.
    pub fn gpu(&self) -> &Gpu {
        &self.gpu
    }

    /// Waits for all work on the device, and returns any bad index that a kernel has met since the last check.
    pub fn check_status(&self) -> Result<()> {
        self.context.run(result::ctx::synchronize)?;
        let bytes = self.status.read(0, size_of::<Status>() as u64)?;
        Status::from_bytes(&bytes).into_result().or_else(|error| {
            self.status.write(0, &[0; size_of::<Status>()])?;
            self.context.run(result::ctx::synchronize).and(Err(error))
        })
    }

    /// Allocates zeroed memory.
    pub fn allocate(&self, bytes: u64) -> Result<DeviceBuffer> {
        DeviceBuffer::zeroed(&self.context, bytes)
    }

    /// Captures what `record` enqueues on the stream that it is given.
    pub fn capture<'a>(&'a self, record: impl FnOnce(Stream) -> Result<()> + 'a) -> Result<Graph<'a>> {
        Graph::capture(&self.context, record)
    }

    /// Threads that need different kernels compile side by side.
    fn function(&self, key: Key) -> Result<Arc<Function>> {
        let functions = || self.functions.lock().unwrap_or_else(|poisoned| poisoned.into_inner());
        let loaded = functions().entry(key).or_default().clone();
        let load =
            || Function::load(&self.context, &key, &self.compiler.cubin(&key, self.gpu.architecture)?).map(Arc::new);
        loaded.get_or_init(load).clone().inspect_err(|_| drop(functions().remove(&key)))
    }

    fn step(&self, launch: Launch) -> Result<Step> {
        let (key, (arguments, places)) = (Key::of(&launch), Arguments::new(&launch)?);
        let present = places.into_iter().zip(&launch.operands);
        let sources = present.map(|(place, operand)| (place, operand.source)).collect();
        Ok(Step { key, function: self.function(key)?, arguments, sources })
    }
}

impl Backend for CudaBackend {
    type Memory<'a> = DeviceMemory<'a>;
    type Queue<'a> = Stream<'a>;
    type Plan = CudaPlan;

    fn families(&self) -> Vec<Family> {
        self.gpu.families()
    }

    fn plan(&self, problem: &Problem) -> Result<CudaPlan> {
        let program = self.gpu.program(problem)?.compile(|launch| self.step(launch))?;
        Ok(CudaPlan { context: self.context.clone(), problem: problem.clone(), program, chains: Default::default() })
    }

    fn enqueue(
        &self,
        plan: &CudaPlan,
        stage: Stage,
        tensors: &Tensors<DeviceMemory>,
        workspace: Option<DeviceMemory>,
        stream: Stream,
    ) -> Result<()> {
        self.enqueue_seeded(plan, stage, tensors, workspace, None, stream)
    }
}

impl CudaBackend {
    /// The same as [`Backend::enqueue`]. Given `seed`, a `u64` in device memory, dropout takes that in place of the plan's
    /// seed. So one plan serves every step, and a captured graph drops other probabilities in each replay.
    pub fn enqueue_seeded(
        &self,
        plan: &CudaPlan,
        stage: Stage,
        tensors: &Tensors<DeviceMemory>,
        workspace: Option<DeviceMemory>,
        seed: Option<DeviceMemory>,
        stream: Stream,
    ) -> Result<()> {
        if let Some(seed) = seed.filter(|seed| seed.bytes < 8 || seed.address == 0 || seed.address % 8 != 0) {
            return Err(Error::invalid(
                "seed",
                format!("{} bytes at {:#x}", seed.bytes, seed.address),
                "an aligned u64",
            ));
        }
        if !Arc::ptr_eq(&plan.context, &self.context) {
            return Err(Error::invalid("plan", "another backend's", "one that this backend made"));
        }
        plan.problem.check_memory(tensors, |memory| memory.bytes)?;
        plan.as_ref().check_workspace(workspace.map(|memory| memory.bytes))?;
        let workspace = workspace.map_or(0, |memory| memory.address);
        if !workspace.is_multiple_of(ALIGNMENT) {
            return Err(Error::invalid("workspace", format!("address {workspace:#x}"), "a multiple of 16"));
        }
        let aligned = check_addresses(&plan.problem, tensors)?;
        let steps = plan.program.stage(stage);
        // A plan assumes aligned memory. Other memory gets the kernels that move single elements.
        let unaligned = |step: &Step| self.function(step.key.unaligned());
        let replacements = if aligned { Vec::new() } else { steps.iter().map(unaligned).collect::<Result<_>>()? };
        let kernels = steps.iter().enumerate().map(|(n, step)| {
            let mut arguments = step.arguments;
            if let Some(seed) = seed {
                arguments.params.read_seed_at(seed.address);
            }
            for &(place, source) in &step.sources {
                arguments.views[place].data += match source {
                    Source::Tensor(role) => tensors.get(role).map_or(0, |memory| memory.address),
                    Source::Workspace => workspace,
                    Source::Status => self.status.memory().address,
                };
            }
            (&**replacements.get(n).unwrap_or(&step.function), arguments)
        });
        let chain = (aligned && steps.len() > 1).then(|| plan.chains[stage as usize].try_lock().ok()).flatten();
        // SAFETY: every tensor and the workspace were just checked to be as large as the plan needs.
        self.context.run(|| unsafe {
            if let Some(mut chain) = chain
                && chain.launch(&self.context, kernels.clone(), stream)?
            {
                return Ok(());
            }
            kernels
                .clone()
                .try_for_each(|(function, arguments)| function.launch(arguments, self.gpu.architecture >= 90, stream))
        })
    }
}

/// Refuses addresses that cannot work, and says whether those of all rows of floats suit vector loads.
fn check_addresses(problem: &Problem, tensors: &Tensors<DeviceMemory>) -> Result<bool> {
    let placed =
        || problem.layouts().iter().filter_map(|(role, layout)| Some((role, layout, tensors.get(role)?.address)));
    let start =
        |layout: &tilefold_core::Layout, address: u64| address + (layout.offset() * layout.dtype().size()) as u64;
    let mut aligned = true;
    for (role, layout, address) in placed().filter(|(_, layout, _)| layout.elements() > 0) {
        if address == 0 || address % layout.dtype().size() as u64 != 0 {
            return Err(Error::invalid(
                role.name(),
                format!("address {address:#x}"),
                "one that is aligned to an element",
            ));
        }
        aligned &= address % ALIGNMENT == 0 || !role.is_wide();
        let same = |&(other, its, at): &(_, &tilefold_core::Layout, u64)| {
            other != role && its.elements() > 0 && start(its, at) == start(layout, address)
        };
        if problem.written().contains(&role)
            && let Some((other, ..)) = placed().find(same)
        {
            return Err(Error::invalid(role.name(), format!("the memory of `{other}`"), "memory of its own"));
        }
    }
    Ok(aligned)
}
