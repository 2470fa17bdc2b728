//! Calls on CUDA tensors: in place, on PyTorch's stream, from a cache of plans.

use std::collections::BTreeMap;
use std::hash::BuildHasherDefault;
use std::num::NonZeroUsize;
use std::sync::{Arc, Mutex};

use lru::LruCache;
use pyo3::prelude::*;
use pyo3::types::PyTuple;
use rustc_hash::FxHasher;
use tilefold::cuda::cudarc::driver::sys;
use tilefold::cuda::{CudaPlan, DeviceMemory, Stream};
use tilefold::{Backend, CudaBackend, DType, Error, Result, Role, Stage, Tensors};

use crate::call::{Call, Output, Request, is_length};
use crate::dlpack::{Allocation, Torch};
use crate::error::Outcome;
use crate::lock;

/// A model's layers share a few plans, but lengths may change with every step, so old ones have to go. Compiled kernels
/// stay in the backend.
const MOST_PLANS: NonZeroUsize = NonZeroUsize::new(1024).unwrap();

/// The devices that have been opened, which stay open. `None` is a card before sm_80.
static CARDS: Mutex<BTreeMap<usize, Option<&'static Card>>> = Mutex::new(BTreeMap::new());

/// A device that the CUDA kernels run on.
pub struct Card {
    backend: CudaBackend,
    plans: Mutex<LruCache<Request, Arc<Planned>, BuildHasherDefault<FxHasher>>>,
}

struct Planned {
    plan: CudaPlan,
    /// The memory that each tensor spans.
    bytes: Tensors<u64>,
    results: Vec<Output>,
}

impl Card {
    /// Whether [`Self::get`] would have to open the device.
    pub fn is_open(ordinal: usize) -> bool {
        lock(&CARDS).contains_key(&ordinal)
    }

    pub fn get(ordinal: usize) -> Result<Option<&'static Card>> {
        let mut cards = lock(&CARDS);
        if let Some(&card) = cards.get(&ordinal) {
            return Ok(card);
        }
        let card = match open(ordinal) {
            Err(Error::Unsupported(_)) => None,
            backend => {
                let plans = Mutex::new(LruCache::with_hasher(MOST_PLANS, Default::default()));
                Some(&*Box::leak(Box::new(Card { backend: backend?, plans })))
            }
        };
        cards.insert(ordinal, card);
        Ok(card)
    }

    /// Waits for every open device, and returns the first bad index that a kernel has met.
    pub fn check_all() -> Result<()> {
        let cards: Vec<_> = lock(&CARDS).values().flatten().copied().collect();
        cards.into_iter().try_for_each(|card| card.backend.check_status())
    }

    fn plan(&self, py: Python, request: &Request) -> Outcome<Arc<Planned>> {
        if let Some(planned) = lock(&self.plans).get(request) {
            return Ok(planned.clone());
        }
        let problem = request.problem(0)?;
        if problem.dtype() == DType::F32 && problem.operation().is_tiled() {
            let fix = "float16 or bfloat16 on CUDA: use torch.autocast, or convert the tensors or the model with \
                `.to(torch.bfloat16)`";
            return Err(Error::invalid(Role::Q.name(), "dtype torch.float32", fix).into());
        }
        let plan = py.detach(|| self.backend.plan(&problem))?;
        let bytes = problem.layouts().map(|layout| layout.bytes());
        let planned = Arc::new(Planned { plan, bytes, results: request.results(py, &problem)? });
        let _evicted = lock(&self.plans).push(request.clone(), planned.clone());
        Ok(planned)
    }

    pub fn run<'py>(&self, mut call: Call<'py>, schedule: Option<&Schedule>) -> Outcome<Bound<'py, PyTuple>> {
        let (py, place) = (call.first.py(), call.place);
        let (torch, planned) = (Torch::get(py)?, self.plan(py, &call.request)?);
        let (results, stream) = (call.allocate(&planned.results)?, torch.current_stream(py, place)?);
        let (addresses, seed) = (&call.addresses, call.seed);
        let bytes = planned.plan.as_ref().workspace_bytes;
        // SAFETY: the caller holds the tensors, whose layouts span these bytes on this device. PyTorch gives their memory,
        // and the workspace's, only to later work on the stream, which is its own for the device.
        let enqueue = |stage: Stage, workspace: Option<&Allocation>| unsafe {
            let span = |role: Role| planned.bytes.get(role).copied().unwrap_or(0);
            let tensors = addresses.iter().map(|&(role, at)| (role, DeviceMemory::from_raw(at, span(role)))).collect();
            let workspace = workspace.map(|memory| DeviceMemory::from_raw(memory.address(), bytes));
            let (seed, stream) = (seed.map(|at| DeviceMemory::from_raw(at, 8)), Stream::from_raw(stream as *mut _));
            self.backend.enqueue_seeded(&planned.plan, stage, &tensors, workspace, seed, stream)
        };
        // A launch waits when the stream's queue is full, so other threads may run meanwhile.
        let has_prepared = py.detach(|| {
            let mut prepared = schedule.map(|schedule| lock(&schedule.prepared));
            let lengths = || addresses.iter().copied().filter(|&(role, _)| is_length(role));
            let fits = |step: &&Prepared| {
                Arc::ptr_eq(&step.planned, &planned)
                    && step.stream == stream
                    && lengths().eq(step.lengths.iter().copied())
            };
            if let Some(step) = prepared.iter().flat_map(|steps| steps.iter()).find(fits) {
                return enqueue(Stage::Compute, Some(&step.workspace)).map(|()| false);
            }
            let workspace = (bytes > 0).then(|| torch.allocate(place, bytes)).transpose()?;
            enqueue(Stage::All, workspace.as_ref())?;
            if let (Some(steps), Some(workspace)) = (&mut prepared, workspace) {
                steps.push(Prepared { planned: planned.clone(), stream, lengths: lengths().collect(), workspace });
            }
            Ok(true)
        })?;
        if let Some(schedule) = schedule.filter(|_| has_prepared) {
            lock(&schedule.kept).extend(call.lengths.into_iter().map(Bound::unbind));
        }
        Ok(results)
    }
}

/// Opening a device allocates, which a graph that is being captured forbids unless the thread says that it is no part of it.
fn open(ordinal: usize) -> Result<CudaBackend> {
    CudaBackend::count()?;
    let mut mode = sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_RELAXED;
    // SAFETY: the driver is there, and the second exchange undoes the first.
    let mut exchange = || _ = unsafe { sys::cuThreadExchangeStreamCaptureMode(&mut mode) };
    exchange();
    let backend = CudaBackend::new(ordinal);
    exchange();
    backend
}

/// A workspace that holds a plan's checked lengths and divided work.
struct Prepared {
    planned: Arc<Planned>,
    stream: usize,
    lengths: Vec<(Role, u64)>,
    workspace: Allocation,
}

/// What the layers of one decoding step share.
///
/// A call starts by checking its lengths and pages, packing its mask and dividing its work, on the GPU. Calls that are given
/// the same `Schedule` do that once for all that have the same shapes, options, stream, and length, page and mask tensors.
/// Make a new one whenever the values in those tensors change.
#[pyclass(frozen, module = "tilefold")]
#[derive(Default)]
pub struct Schedule {
    prepared: Mutex<Vec<Prepared>>,
    /// The tensors that were read, so that no others can take their addresses.
    kept: Mutex<Vec<Py<PyAny>>>,
}

#[pymethods]
impl Schedule {
    #[new]
    fn new() -> Self {
        Self::default()
    }
}
