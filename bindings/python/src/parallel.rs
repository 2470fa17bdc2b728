//! Context parallelism's schedules, for `tilefold.distributed` to execute.

use std::ops::Range;

use pyo3::prelude::*;
use pyo3::types::{PyBytes, PySlice, PyTuple};
use tilefold::parallel::schedule::{self, Buffer, Documents, Llama3Slice, Message, Pass, Rows, Scheme, Step, View};
use tilefold::{DType, Error, Layout, Options, Result, Role, Tensors};

use crate::call::unknown_dtype;
use crate::dlpack::Torch;
use crate::error::Outcome;
use crate::operator::{Operator, launch};
use crate::settings::Settings;

fn counts(name: &'static str, numbers: &[i64]) -> Result<Vec<usize>> {
    numbers.iter().map(|&number| number.try_into().map_err(|_| Error::invalid(name, number, "at least 0"))).collect()
}

fn count(name: &'static str, number: i64) -> Result<usize> {
    Ok(counts(name, &[number])?[0])
}

fn scheme(name: &str, heads_k_stride: i64) -> Result<Scheme> {
    match name {
        "ring" => Ok(Scheme::Ring),
        "zigzag" => Ok(Scheme::Zigzag),
        "llama3" => Ok(Scheme::Llama3 { heads_k_stride: count("heads_k_stride", heads_k_stride)? }),
        "ulysses" => Ok(Scheme::Ulysses),
        _ => Err(Error::invalid("scheme", format!("{name:?}"), r#""ring", "zigzag", "llama3" or "ulysses""#)),
    }
}

/// The start and the end of each range.
type Runs = Vec<(usize, usize)>;

fn runs(ranges: Vec<Range<usize>>) -> Runs {
    ranges.into_iter().map(|range| (range.start, range.end)).collect()
}

/// Which rank holds which tokens.
#[pyclass(frozen, module = "tilefold._native")]
pub struct Sharding(schedule::Sharding);

#[pymethods]
impl Sharding {
    #[new]
    fn new(scheme: &str, world_size: i64, cu_seqlens: Vec<i64>) -> Outcome<Self> {
        let (world, boundaries) = (count("world_size", world_size)?, counts("cu_seqlens", &cu_seqlens)?);
        Ok(Sharding(schedule::Sharding::new(self::scheme(scheme, 1)?, world, &boundaries)?))
    }

    fn tokens(&self, rank: i64) -> Outcome<Runs> {
        Ok(runs(self.0.tokens(count("rank", rank)?)?))
    }

    fn positions(&self, rank: i64) -> Outcome<Runs> {
        Ok(runs(self.0.positions(count("rank", rank)?)?))
    }

    fn local_boundaries(&self, rank: i64) -> Outcome<Vec<usize>> {
        Ok(self.0.local_boundaries(count("rank", rank)?)?)
    }

    fn llama3_slice(&self, rank: i64, causal: bool) -> Outcome<(Vec<usize>, Vec<usize>, usize, usize)> {
        let slice = self.0.llama3_slice(count("rank", rank)?, causal)?;
        Ok((slice.cu_seqlens_q, slice.cu_seqlens_k, slice.keys.start, slice.keys.end))
    }
}

/// One rank's call, checked.
#[pyclass(frozen, module = "tilefold._native")]
pub struct Request(schedule::Request);

/// Runs a Python function that gathers bytes from all ranks.
fn gathering<'a>(gather: &'a Bound<PyAny>) -> impl FnMut(&[u8]) -> Outcome<Vec<u8>> + 'a {
    |bytes| Ok(gather.call1((PyBytes::new(gather.py(), bytes),))?.extract::<Vec<u8>>()?)
}

#[pymethods]
impl Request {
    /// `options` is the start of the tuple that operators take.
    #[new]
    fn new(
        scheme: (String, i64),
        documents: (String, Vec<Vec<i64>>),
        tensors: [Option<Bound<PyAny>>; 5],
        options: &Bound<PyTuple>,
        deterministic: bool,
        purpose: &str,
    ) -> Outcome<Self> {
        let (torch, mut layouts) = (Torch::get(options.py())?, Tensors::new());
        for (role, tensor) in [Role::Q, Role::K, Role::V, Role::AlibiSlopes, Role::Sinks].into_iter().zip(tensors) {
            let Some(tensor) = tensor else { continue };
            match torch.describe(role.name(), &tensor)?.geometry.layout() {
                Some(layout) => layouts.set(role, layout),
                None => return Err(unknown_dtype(role.name(), &tensor, "f16, bf16 or f32")?.into()),
            }
        }
        let lists: Vec<_> = documents.1.iter().map(|list| counts("cu_seqlens", list)).collect::<Result<_>>()?;
        let documents = match (documents.0.as_str(), &lists[..]) {
            ("dense", []) => Documents::Dense,
            ("whole", [boundaries]) => Documents::Whole(boundaries.clone()),
            ("local", [boundaries]) => Documents::Local(boundaries.clone()),
            ("slice", [queries, keys, ends]) if ends.len() == 2 => Documents::Slice(Llama3Slice {
                cu_seqlens_q: queries.clone(),
                cu_seqlens_k: keys.clone(),
                keys: ends[0]..ends[1],
            }),
            (kind, _) => return Err(Error::invalid("documents", kind, "a known kind, with its lists").into()),
        };
        let options = Options { deterministic, ..Settings::read(options)?.options(0)? };
        Ok(Request(schedule::Request::new(self::scheme(&scheme.0, scheme.1)?, documents, &layouts, &options, purpose)?))
    }

    fn agree(&self, gather: &Bound<PyAny>) -> Outcome<Job> {
        Ok(Job(self.0.agree(gathering(gather))?))
    }

    /// The job of ranks that hold `total` dense tokens together, with no peer to ask.
    fn assume(&self, world_size: usize, total: usize) -> Outcome<Job> {
        Ok(Job(self.0.assume(world_size, &[0, total])?))
    }
}

/// Tells the other ranks why this one has no valid call.
#[pyfunction]
pub fn decline(why: &str, gather: &Bound<PyAny>) -> Outcome<()> {
    schedule::decline(why, gathering(gather))
}

/// A call that all ranks agree on. Equal jobs have equal programs.
#[pyclass(frozen, eq, hash, module = "tilefold._native")]
#[derive(PartialEq)]
pub struct Job(schedule::Job);

impl std::hash::Hash for Job {
    fn hash<H: std::hash::Hasher>(&self, state: &mut H) {
        self.0.sharding().boundaries().hash(state);
    }
}

type Object<'py> = Bound<'py, PyAny>;

fn object<'py>(py: Python<'py>, value: impl IntoPyObject<'py>) -> PyResult<Object<'py>> {
    pyo3::IntoPyObjectExt::into_bound_py_any(value, py)
}

/// A buffer's name or number, and the index that picks the view from it.
fn view<'py>(py: Python<'py>, view: &View) -> PyResult<Object<'py>> {
    let name = match view.buffer {
        Buffer::Input(role) | Buffer::Result(role) => object(py, role.name()),
        Buffer::Scratch(id) => object(py, id),
        Buffer::Table => object(py, "table"),
    };
    let slices = view.ranges.iter().map(|range| PySlice::new(py, range.start as isize, range.end as isize, 1));
    object(py, (name?, PyTuple::new(py, slices)?))
}

fn allocation<'py>(py: Python<'py>, name: impl IntoPyObject<'py>, layout: &Layout) -> PyResult<Object<'py>> {
    let dtype = match layout.dtype() {
        DType::F16 => "float16",
        DType::Bf16 => "bfloat16",
        _ => "float32",
    };
    object(py, ("allocate", name, layout.shape(), py.import("torch")?.getattr(dtype)?))
}

/// The name of a method of `_execute.Run`, and its arguments.
fn step<'py>(py: Python<'py>, step: &Step) -> PyResult<Object<'py>> {
    let messages = |all: &[Message]| -> PyResult<Vec<_>> {
        all.iter().map(|message| Ok((message.peer, view(py, &message.view)?, message.view.bytes()))).collect()
    };
    match step {
        Step::Allocate(id, layout) => allocation(py, id, layout),
        Step::Free(id) => object(py, ("free", id)),
        Step::Zero(to) => object(py, ("zero", view(py, to)?)),
        Step::Copy { from, to, rows, add } => {
            let (from, to) = (view(py, from)?, view(py, to)?);
            match rows {
                Rows::All => object(py, ("copy", from, to, add)),
                Rows::Gather(index) => object(py, ("gather", from, to, view(py, index)?)),
                Rows::Scatter(index) => object(py, ("scatter", from, to, view(py, index)?, add)),
            }
        }
        Step::Kernel { operation, tensors, options, scores } => {
            let roles = tensors.iter().map(|(role, _)| Some(*role)).chain([None]).collect();
            let (operator, settings) = (Operator { operation: *operation, roles }, Settings::of_step(options));
            let views: Vec<_> = tensors.iter().map(|(_, tensor)| view(py, tensor)).collect::<PyResult<_>>()?;
            object(py, ("kernel", Kernel { operator, settings, scores: *scores }, views))
        }
        Step::Start { sends, receives } => object(py, ("start", messages(sends)?, messages(receives)?)),
        Step::Wait => object(py, ("wait",)),
    }
}

#[pymethods]
impl Job {
    /// The names of a pass's results, its table, and its steps, which start by allocating the results.
    fn program<'py>(&self, py: Python<'py>, rank: usize, backward: bool, dlse: bool) -> Outcome<Object<'py>> {
        let pass = if backward { Pass::Backward { dlse } } else { Pass::Forward };
        let program = py.detach(|| self.0.program(rank, pass))?;
        let names: Vec<_> = program.results.iter().map(|(role, _)| role.name()).collect();
        let results = program.results.iter().map(|(role, layout)| allocation(py, role.name(), layout));
        let steps: Vec<_> = results.chain(program.steps.iter().map(|one| step(py, one))).collect::<PyResult<_>>()?;
        Ok(object(py, (names, &program.table, steps))?)
    }
}

/// One of a program's operations, with its options.
#[pyclass(frozen, module = "tilefold._native")]
pub struct Kernel {
    operator: Operator,
    settings: Settings,
    /// How many scores it needs.
    #[pyo3(get)]
    scores: u64,
}

#[pymethods]
impl Kernel {
    /// Runs it on its views, results included, and then the seed.
    fn run(&self, tensors: &Bound<PyTuple>) -> Outcome<()> {
        let call = self.operator.read(tensors, self.settings.clone(), true)?;
        let launched = call.map_or(Ok(None), |call| launch(call, None))?;
        let why = "context parallelism takes tensors on the CPU, or on one CUDA device of sm_80 or later";
        Ok(launched.map(drop).ok_or_else(|| Error::Unsupported(why.into()))?)
    }
}
