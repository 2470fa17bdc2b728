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
        DType::U8 => tilefold::DType::Bool,
        DType::F8E4M3 => tilefold::DType::E4m3,
        other => {
            let expected = "f16, bf16 or f32; u32, i32 or i64 for an index, u8 for a mask, or f8e4m3 for a cache";
            return refuse(format!("dtype {}", other.as_str()), expected.into());
        }
    };
    let mut tensor = tensor.detach();
    if tensor.dtype() == DType::I64 {
        // Clamped, so that an index past 32 bits stays a bad one.
        tensor = tensor.clamp(i64::from(i32::MIN), i64::from(i32::MAX))?.to_dtype(DType::U32)?;
    }
    // A cache is too large to copy, and may be written.
    if tensor.stride().last().is_some_and(|&step| step != 1) && !matches!(role, Role::KCache | Role::VCache) {
        let is_pattern = role == Role::Bias || Role::MASKS.contains(&role);
        tensor = if is_pattern {
            distinct(&tensor)?.contiguous()?.broadcast_as(tensor.shape())?
        } else {
            tensor.contiguous()?
        };
    }
    let layout = Layout::strided(dtype, tensor.dims(), tensor.stride(), 0).map_err(failed)?;
    Ok((tensor, layout))
}

/// One entry of each leading axis that is broadcast, so that a copy is no larger than it has to be.
pub fn distinct(tensor: &Tensor) -> Result<Tensor> {
    let mut repeated = (0..tensor.rank().saturating_sub(1)).filter(|&axis| tensor.stride()[axis] == 0);
    repeated.try_fold(tensor.clone(), |part, axis| part.narrow(axis, 0, tensor.dims()[axis].min(1)))
}

/// The dtype of a result, or of a cache.
pub fn float(layout: &Layout) -> DType {
    match layout.dtype() {
        tilefold::DType::F16 => DType::F16,
        tilefold::DType::Bf16 => DType::BF16,
        tilefold::DType::E4m3 => DType::F8E4M3,
        _ => DType::F32,
    }
}
