//! Tensors in the safetensors format, under their [`Role`]s' names.

use safetensors::tensor::TensorView;
use safetensors::{Dtype, SafeTensors};

use crate::{DType, Error, HostTensor, Layout, Result, Role, Tensors};

const DTYPES: [(Dtype, DType); 7] = [
    (Dtype::F16, DType::F16),
    (Dtype::BF16, DType::Bf16),
    (Dtype::F32, DType::F32),
    (Dtype::I32, DType::I32),
    (Dtype::F8_E4M3, DType::E4m3),
    (Dtype::I8, DType::I8),
    (Dtype::BOOL, DType::Bool),
];

/// Reads a file's bytes. A name that is not among `known` is an error.
///
/// Index tensors may be int32 or int64, and slopes, sinks and scales any float: they come back as i32 and f32.
pub fn read(bytes: &[u8], known: &[Role]) -> Result<Tensors<HostTensor>> {
    let file = SafeTensors::deserialize(bytes)
        .map_err(|error| Error::invalid("file", format!("other data ({error})"), "a whole safetensors file"))?;
    let mut named = file.tensors();
    named.sort_by(|a, b| a.0.cmp(&b.0));
    let tensor = |(name, view): (String, TensorView)| {
        let Some(&role) = known.iter().find(|role| role.name() == name) else {
            let names: Vec<_> = known.iter().map(|role| role.name()).collect();
            return Err(Error::invalid(
                "file",
                format!("a tensor named {name:?}"),
                format!("only {}", names.join(", ")),
            ));
        };
        Ok((role, convert(role, &view)?))
    };
    named.into_iter().map(tensor).collect()
}

fn convert(role: Role, view: &TensorView) -> Result<HostTensor> {
    let per_head = matches!(role, Role::AlibiSlopes | Role::Sinks | Role::KScale | Role::VScale);
    match (view.dtype(), DTYPES.iter().find(|(stored, _)| *stored == view.dtype())) {
        (_, Some(&(_, dtype))) => {
            let tensor = HostTensor::from_bytes(Layout::contiguous(dtype, view.shape()), view.data().to_vec())?;
            Ok(if per_head && DType::FLOATS.contains(&dtype) { tensor.to_dtype(DType::F32) } else { tensor })
        }
        (Dtype::F64, _) if per_head => {
            let values: Vec<f64> = bytemuck::pod_collect_to_vec(view.data());
            Ok(HostTensor::from_fn(DType::F32, view.shape(), |n| values[n]))
        }
        (Dtype::I64, _) if !role.is_wide() && role != Role::Bias && !Role::MASKS.contains(&role) => {
            let narrow = |value: i64| {
                i32::try_from(value).map_err(|_| Error::invalid(role.name(), value, "an index that fits 32 bits"))
            };
            let values = bytemuck::pod_collect_to_vec::<u8, i64>(view.data()).into_iter().map(narrow);
            HostTensor::new(view.shape(), &values.collect::<Result<Vec<_>>>()?)
        }
        (other, _) => Err(Error::invalid(
            role.name(),
            format!("dtype {other}"),
            "F16, BF16 or F32; I32 or I64 for indices; BOOL for masks; F8_E4M3 or I8 for caches",
        )),
    }
}

/// The bytes of a file that holds these tensors.
pub fn write(tensors: &Tensors<HostTensor>) -> Result<Vec<u8>> {
    let failed = |error| Error::invalid("tensors", error, "ones that safetensors can hold");
    let contiguous = tensors.map(|tensor| tensor.to_dtype(tensor.layout().dtype()));
    let mut views = Vec::new();
    for (role, tensor) in contiguous.iter() {
        let stored =
            DTYPES.iter().find(|(_, dtype)| *dtype == tensor.layout().dtype()).expect("every dtype is listed").0;
        views.push((role.name(), TensorView::new(stored, tensor.shape().to_vec(), tensor.memory()).map_err(failed)?));
    }
    safetensors::serialize(views, None).map_err(failed)
}
