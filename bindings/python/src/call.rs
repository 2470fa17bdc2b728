//! From Python's tensors to a problem, and the tensors for its results.

use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::{PyDict, PyTuple};
use tilefold::{Error, Layout, Operation, Problem, Result, Role, Tensors};

use crate::dlpack::{Description, Geometry, Place, Torch};
use crate::settings::Settings;

/// Everything that a plan depends on.
#[derive(Clone, PartialEq, Eq, Hash)]
pub struct Request {
    pub operation: Operation,
    pub inputs: Vec<(Role, Geometry)>,
    pub settings: Settings,
    pub wants_lse: bool,
}

impl Request {
    pub fn problem(&self, seed: u64) -> Result<Problem> {
        let layouts = self.inputs.iter().filter_map(|(role, geometry)| Some((*role, geometry.layout()?)));
        let (layouts, options) = (layouts.collect::<Tensors<_>>(), self.settings.options(seed)?);
        let problem = Problem::new(self.operation, layouts.clone(), &options)?;
        if self.wants_lse || self.operation != Operation::Forward {
            return Ok(problem);
        }
        let out = problem.layouts().require(Role::Out)?.clone();
        Problem::new(self.operation, layouts.with(Role::Out, out), &options)
    }

    /// The results that have to be allocated, in the order in which Python gets them.
    pub fn results(&self, py: Python, problem: &Problem) -> PyResult<Vec<Output>> {
        let is_new = |role: Role| self.inputs.iter().all(|(given, _)| *given != role);
        let first = self.inputs[0].1.layout();
        let results = problem.layouts().iter().filter(|(role, _)| is_new(*role));
        results.map(|(role, layout)| Output::new(py, role, layout, first.as_ref())).collect()
    }
}

/// How to allocate a result, on the device of the call's first tensor.
pub struct Output {
    pub role: Role,
    function: Py<PyAny>,
    shape: Option<Py<PyTuple>>,
    keywords: Option<Py<PyDict>>,
}

impl Output {
    fn new(py: Python, role: Role, layout: &Layout, first: Option<&Layout>) -> PyResult<Self> {
        let torch = py.import(intern!(py, "torch"))?;
        // PyTorch takes less time over this than over a shape.
        if first == Some(layout) {
            return Ok(Output { role, function: torch.getattr("empty_like")?.unbind(), shape: None, keywords: None });
        }
        let keywords = PyDict::new(py);
        if first.map(Layout::dtype) != Some(layout.dtype()) {
            // A result has its inputs' dtype, or else f32.
            keywords.set_item("dtype", torch.getattr("float32")?)?;
        }
        Ok(Output {
            role,
            function: torch.getattr("Tensor")?.getattr("new_empty")?.unbind(),
            shape: Some(PyTuple::new(py, layout.shape())?.unbind()),
            keywords: (!keywords.is_empty()).then(|| keywords.unbind()),
        })
    }
}

/// One call, whose tensors are all in one place.
pub struct Call<'py> {
    pub request: Request,
    pub place: Place,
    pub seed: Option<u64>,
    /// The address of each input, and then of each result.
    pub addresses: Vec<(Role, u64)>,
    /// The inputs from which the work is divided.
    pub lengths: Vec<Bound<'py, PyAny>>,
    pub first: Bound<'py, PyAny>,
}

impl<'py> Call<'py> {
    pub fn add(&mut self, role: Role, tensor: &Bound<'py, PyAny>, found: &Description) {
        self.request.inputs.push((role, found.geometry));
        self.addresses.push((role, found.address));
        self.lengths.extend(is_length(role).then(|| tensor.clone()));
    }

    fn find(&self, role: Role) -> Option<(&Geometry, u64)> {
        let n = self.request.inputs.iter().position(|input| input.0 == role)?;
        Some((&self.request.inputs[n].1, self.addresses[n].1))
    }

    /// The width of `part`, if it is a view of the first columns of `whole`.
    fn shared_width(&self, part: Role, whole: Role) -> Option<usize> {
        let ((part, at), (whole, start)) = (self.find(part)?, self.find(whole)?);
        (at == start && at != 0 && part.starts(whole)).then(|| part.width())
    }

    /// Leaves out a `v_cache` that is the first columns of `k_cache`, so that each page is read, and written, once.
    pub fn find_latent(&mut self) -> Result<()> {
        use Role::*;
        let Some(width) = self.shared_width(VCache, KCache) else { return Ok(()) };
        let differs = |part, whole, width| self.find(part).is_some() && self.shared_width(part, whole) != width;
        if differs(V, K, Some(width)) {
            let expected = "none, or a view of the first columns of `k`, as `v_cache` is of `k_cache`";
            return Err(Error::invalid(V.name(), "a tensor of its own", expected));
        }
        let scale = self.find(KScale).map(|(scale, _)| scale.width());
        if self.find(VScale).is_some() && (scale.is_none() || differs(VScale, KScale, scale)) {
            // Elements can be read under two scales, but written under only one.
            let expected = "none, or `k_scale` itself, since `v_cache` is a view of `k_cache`";
            return self.find(K).map_or(Ok(()), |_| Err(Error::invalid(VScale.name(), "a scale of its own", expected)));
        }
        if self.request.settings.share_keys(width) {
            self.request.inputs.retain(|input| !matches!(input.0, V | VCache | VScale));
            self.addresses.retain(|input| !matches!(input.0, V | VCache | VScale));
        }
        Ok(())
    }

    /// Allocates the results.
    pub fn allocate(&mut self, results: &[Output]) -> PyResult<Bound<'py, PyTuple>> {
        let py = self.first.py();
        let allocate = |result: &Output| {
            let function = result.function.bind(py);
            let tensor = match &result.shape {
                None => function.call1((&self.first,)),
                Some(shape) => function.call((&self.first, shape), result.keywords.as_ref().map(|all| all.bind(py))),
            }?;
            self.addresses.push((result.role, Torch::get(py)?.describe(result.role.name(), &tensor)?.address));
            Ok(tensor)
        };
        PyTuple::new(py, results.iter().map(allocate).collect::<PyResult<Vec<_>>>()?)
    }
}

/// Whether the prepare stage reads a tensor.
pub fn is_length(role: Role) -> bool {
    use Role::*;
    matches!(role, CuSeqlensQ | CuSeqlensK | CacheSeqlens | CacheBatchIdx | CacheLeftpad | BlockTable | PrefixLens)
        || Role::MASKS.contains(&role)
}

/// The error for a tensor whose elements tilefold does not know.
pub fn unknown_dtype(name: &'static str, tensor: &Bound<PyAny>, expected: &str) -> PyResult<Error> {
    Ok(Error::invalid(name, format!("dtype {}", tensor.getattr("dtype")?), expected))
}
