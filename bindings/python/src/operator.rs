//! An operation, with the order in which Python passes its tensors.

use pyo3::exceptions::PyValueError;
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::PyTuple;
use tilefold::{DType, Error, Operation, Role};

use crate::call::{Call, Request, unknown_dtype};
use crate::cuda::{Card, Schedule};
use crate::dlpack::{Geometry, Place, Torch};
use crate::error::Outcome;
use crate::settings::Settings;
use crate::{portable, refuse_forked};

/// The name of the one int64 that keys dropout. It is no role, since the planner never sees it.
const SEED: &str = "seed";

/// An operation, and the names of its tensors in the order in which they are passed.
#[pyclass(frozen, module = "tilefold._native")]
pub struct Operator {
    pub operation: Operation,
    pub roles: Vec<Option<Role>>,
}

#[pymethods]
impl Operator {
    #[new]
    fn new(operation: &str, tensors: Vec<String>) -> PyResult<Self> {
        let unknown = |name: &str| PyValueError::new_err(format!("unknown name {name:?}"));
        let operation = match operation {
            "forward" => Operation::Forward,
            "backward" => Operation::Backward,
            "merge" => Operation::Merge,
            "write_cache" => Operation::WriteCache,
            "copy_pages" => Operation::CopyPages,
            _ => return Err(unknown(operation)),
        };
        let role = |name: &String| match Role::ALL.iter().find(|role| role.name() == name) {
            None if name != SEED => Err(unknown(name)),
            role => Ok(role.copied()),
        };
        Ok(Operator { operation, roles: tensors.iter().map(role).collect::<PyResult<_>>()? })
    }

    /// Runs it, and returns the new tensors. It returns `None`, having done nothing, unless the tensors are all on one
    /// device that tilefold reaches, with contiguous last axes.
    fn run<'py>(
        &self,
        tensors: &Bound<'py, PyTuple>,
        options: &Bound<'py, PyTuple>,
    ) -> Outcome<Option<Bound<'py, PyTuple>>> {
        self.read(tensors, Settings::read(options)?, true)?.map_or(Ok(None), |call| launch(call, None))
    }

    /// The same for a call that has not been through PyTorch's dispatcher. It also returns `None` for whatever that, or a
    /// conversion, has to see first: subclasses, tensors that need gradients, other dtypes, and masks to broadcast.
    fn shortcut<'py>(
        &self,
        tensors: &Bound<'py, PyTuple>,
        options: &Bound<'py, PyTuple>,
        records_gradients: bool,
        wants_lse: bool,
        schedule: Option<&Schedule>,
    ) -> Outcome<Option<Bound<'py, PyTuple>>> {
        let (py, torch, settings) = (tensors.py(), Torch::get(tensors.py())?, Settings::read(options)?);
        for tensor in tensors.iter_borrowed().filter(|tensor| !tensor.is_none()) {
            if !torch.is_plain(&tensor)
                || records_gradients && tensor.getattr(intern!(py, "requires_grad"))?.is_truthy()?
            {
                return Ok(None);
            }
        }
        match self.read(tensors, settings, wants_lse) {
            Ok(Some(call)) if !needs_converting(&call.request.inputs) => launch(call, schedule),
            _ => Ok(None),
        }
    }
}

impl Operator {
    pub fn read<'py>(
        &self,
        tensors: &Bound<'py, PyTuple>,
        settings: Settings,
        wants_lse: bool,
    ) -> Outcome<Option<Call<'py>>> {
        let (torch, first, count) = (Torch::get(tensors.py())?, tensors.get_item(0)?, self.roles.len());
        if first.is_none() {
            return Err(Error::invalid(self.roles[0].map_or(SEED, Role::name), "nothing", "a tensor").into());
        }
        let request = Request { operation: self.operation, inputs: Vec::with_capacity(count), settings, wants_lse };
        let (addresses, lengths) = (Vec::with_capacity(count + 4), Vec::new());
        let mut call = Call { request, place: Place::CPU, seed: None, addresses, lengths, first };
        for (&role, tensor) in self.roles.iter().zip(tensors.iter_borrowed()).filter(|(_, tensor)| !tensor.is_none()) {
            let found = torch.describe(role.map_or(SEED, Role::name), &tensor)?;
            if call.addresses.is_empty() {
                call.place = found.place;
            }
            // A cache is never copied to suit the kernels: its strides are for the library to refuse.
            let is_cache = matches!(role, Some(Role::KCache | Role::VCache));
            if found.place != call.place || !(is_cache || found.geometry.has_rows()) {
                return Ok(None);
            }
            match role {
                Some(role) if found.geometry.dtype.is_some() => call.add(role, &tensor, &found),
                Some(role) => {
                    let expected = "f16, bf16 or f32; i32 for an index, bool for a mask, or e4m3 or i8 for a cache";
                    return Err(unknown_dtype(role.name(), &tensor, expected)?.into());
                }
                None if found.is_seed => call.seed = Some(found.address),
                None => return Err(unknown_dtype(SEED, &tensor, "one int64, with no axes")?.into()),
            }
        }
        if call.request.settings.drops() && call.seed.is_none() {
            return Err(Error::invalid(SEED, "nothing", "a tensor, since there is dropout").into());
        }
        call.find_latent()?;
        Ok(Some(call))
    }
}

/// Whether there is work for `_inputs.py`.
fn needs_converting(inputs: &[(Role, Geometry)]) -> bool {
    inputs.iter().any(|(role, geometry)| match role {
        Role::Sinks | Role::AlibiSlopes | Role::KScale | Role::VScale => geometry.dtype != Some(DType::F32),
        Role::Bias if ![Some(DType::F32), inputs[0].1.dtype].contains(&geometry.dtype) => true,
        Role::Bias | Role::Mask | Role::BlockMask => geometry.width() == 1,
        _ => false,
    })
}

pub fn launch<'py>(call: Call<'py>, schedule: Option<&Schedule>) -> Outcome<Option<Bound<'py, PyTuple>>> {
    refuse_forked()?;
    if call.place.is_cpu() {
        return portable::run(call).map(Some);
    }
    let Some(ordinal) = call.place.cuda().filter(|_| !call.request.settings.asks_for_wgpu()) else { return Ok(None) };
    if !Card::is_open(ordinal) {
        call.first.py().import("tilefold._nvrtc")?;
    }
    Card::get(ordinal)?.map(|card| card.run(call, schedule)).transpose()
}
