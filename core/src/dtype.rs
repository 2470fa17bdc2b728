//! Element types.

use std::fmt;

use float8::F8E4M3;
use half::{bf16, f16};
use serde::Serialize;

/// The type of a tensor's elements.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum DType {
    /// IEEE half precision.
    F16,
    /// Brain floating point: f32's range with 8 bits of precision.
    Bf16,
    /// IEEE single precision.
    F32,
    /// Lengths, page numbers and slots.
    I32,
    /// 8-bit floats with 4 bits of exponent, which reach 448, for caches. PyTorch calls it `float8_e4m3fn`.
    E4m3,
    /// 8-bit integers, for caches.
    I8,
    /// One byte that is true unless it is 0, for masks.
    Bool,
}

impl DType {
    /// The types that `q`, `k` and `v` may have.
    pub const FLOATS: [DType; 3] = [DType::F16, DType::Bf16, DType::F32];

    /// The types that only a cache may have. Its elements stand for themselves times a scale.
    pub const QUANTISED: [DType; 2] = [DType::E4m3, DType::I8];

    /// Bytes per element.
    pub const fn size(self) -> usize {
        match self {
            DType::E4m3 | DType::I8 | DType::Bool => 1,
            DType::F16 | DType::Bf16 => 2,
            DType::F32 | DType::I32 => 4,
        }
    }

    /// The value of the element that `bytes` starts with.
    pub fn decode(self, bytes: &[u8]) -> f64 {
        match self {
            DType::F16 => f16::from_le_bytes([bytes[0], bytes[1]]).to_f64(),
            DType::Bf16 => bf16::from_le_bytes([bytes[0], bytes[1]]).to_f64(),
            DType::F32 => bytemuck::pod_read_unaligned::<f32>(&bytes[..4]).into(),
            DType::I32 => bytemuck::pod_read_unaligned::<i32>(&bytes[..4]).into(),
            DType::E4m3 => F8E4M3::from_bits(bytes[0]).to_f64(),
            DType::I8 => (bytes[0] as i8).into(),
            DType::Bool => (bytes[0] != 0).into(),
        }
    }

    /// Rounds `value` to this type and writes it at the start of `bytes`. The quantised types saturate.
    pub fn encode(self, value: f64, bytes: &mut [u8]) {
        match self {
            DType::F16 => bytes[..2].copy_from_slice(&f16::from_f32(value as f32).to_le_bytes()),
            DType::Bf16 => bytes[..2].copy_from_slice(&bf16::from_f32(value as f32).to_le_bytes()),
            DType::F32 => bytes[..4].copy_from_slice(&(value as f32).to_le_bytes()),
            DType::I32 => bytes[..4].copy_from_slice(&(value as i32).to_le_bytes()),
            DType::E4m3 => bytes[0] = F8E4M3::from_f32(value as f32).to_bits(),
            DType::I8 => bytes[0] = (value as f32).round_ties_even() as i8 as u8,
            DType::Bool => bytes[0] = (value != 0.0).into(),
        }
    }
}

impl fmt::Display for DType {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.pad(&format!("{self:?}").to_lowercase())
    }
}

/// A Rust type that a tensor can hold.
pub trait Element: bytemuck::Pod {
    /// The matching dtype.
    const DTYPE: DType;
}

impl Element for f16 {
    const DTYPE: DType = DType::F16;
}

impl Element for bf16 {
    const DTYPE: DType = DType::Bf16;
}

impl Element for f32 {
    const DTYPE: DType = DType::F32;
}

impl Element for i32 {
    const DTYPE: DType = DType::I32;
}

impl Element for F8E4M3 {
    const DTYPE: DType = DType::E4m3;
}

impl Element for i8 {
    const DTYPE: DType = DType::I8;
}

impl Element for u8 {
    const DTYPE: DType = DType::Bool;
}
