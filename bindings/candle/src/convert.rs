//! candle's dtypes, layouts and errors in tilefold's terms.

use candle_core::{DType, Device, Error, Result, Tensor};
use tilefold::{Layout, Role};

pub fn failed(error: tilefold::Error) -> Error {
    Error::msg(format!("tilefold: {error}"))
}

/// The tensor as the kernels can take it, outside the graph, and its layout from its first element on.
pub fn adopt(role: Role, tensor: &Tensor, device: &Device) -> Result<(Tensor, Layout)> {
    let refuse = |found: String, expected: String| Err(failed(tilefold::Error::invalid(role.name(), found, expected)));
    if !tensor.device().same_device(device) {
        let [found, wanted] = [tensor.device(), device].map(|device| format!("{device:?}"));
        return refuse(format!("a tensor on {found}"), format!("one on {wanted}, as `q` is"));
    }
    let dtype = match tensor.dtype() {
        DType::F16 => tilefold::DType::F16,
        DType::BF16 => tilefold::DType::Bf16,
        DType::F32 => tilefold::DType::F32,
        DType::I32 | DType::U32 | DType::I64 => tilefold::DType::I32,
        other => {
            return refuse(format!("dtype {}", other.as_str()), "f16, bf16 or f32, or u32, i32 or i64 indices".into());
        }
    };
    let mut tensor = tensor.detach();
    if tensor.dtype() == DType::I64 {
        // Clamped, so that an index past 32 bits stays a bad one.
        tensor = tensor.clamp(i64::from(i32::MIN), i64::from(i32::MAX))?.to_dtype(DType::U32)?;
    }
    // A cache is too large to copy, and may be written.
    if tensor.stride().last().is_some_and(|&step| step != 1) && !matches!(role, Role::KCache | Role::VCache) {
        tensor = tensor.contiguous()?;
    }
    let layout = Layout::strided(dtype, tensor.dims(), tensor.stride(), 0).map_err(failed)?;
    Ok((tensor, layout))
}

/// The dtype of a result.
pub fn float(layout: &Layout) -> DType {
    match layout.dtype() {
        tilefold::DType::F16 => DType::F16,
        tilefold::DType::Bf16 => DType::BF16,
        _ => DType::F32,
    }
}
