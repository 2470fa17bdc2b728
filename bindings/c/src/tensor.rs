//! Tensors as C describes them. They are found by name, so a new one changes nothing here.

use std::ffi::{c_char, c_void};

use tilefold::{DType, Error, Layout, Result, Role, Tensors};

use crate::pointers::{slice, text};

/// The type of a tensor's elements: one of the `TILEFOLD_DTYPE_` constants.
pub type tilefold_dtype = u32;
/// IEEE half precision.
pub const TILEFOLD_DTYPE_F16: tilefold_dtype = 1;
/// bfloat16.
pub const TILEFOLD_DTYPE_BF16: tilefold_dtype = 2;
/// IEEE single precision.
pub const TILEFOLD_DTYPE_F32: tilefold_dtype = 3;
/// Lengths, page numbers and slots.
pub const TILEFOLD_DTYPE_I32: tilefold_dtype = 4;
/// 8-bit floats that reach 448, for caches. CUDA calls them `__nv_fp8_e4m3`.
pub const TILEFOLD_DTYPE_E4M3: tilefold_dtype = 5;
/// `int8_t`, for caches.
pub const TILEFOLD_DTYPE_I8: tilefold_dtype = 6;
/// One byte that is true unless it is 0, for masks.
pub const TILEFOLD_DTYPE_BOOL: tilefold_dtype = 7;

/// Far more than any tensor has. It keeps a stray number from being followed through memory.
const MOST_AXES: u64 = 16;

/// One tensor of a call. A call takes an array of them, in any order, and keeps none of these pointers.
#[repr(C)]
pub struct tilefold_tensor {
    /// What it is to the operation: "q", "k", "v", "out", "lse", "block_table" and so on.
    pub name: *const c_char,
    /// Its first element. It may be null when planning, or if there are no elements.
    pub data: *mut c_void,
    /// The type of its elements.
    pub dtype: tilefold_dtype,
    /// How many axes it has.
    pub rank: u32,
    /// The length of each axis. It may be null if there is none, as for one scale.
    pub shape: *const i64,
    /// The step along each axis, in elements; or null for row-major with no gaps. The last step must be 1.
    pub strides: *const i64,
}

/// A tensor whose pointers and enums have been checked.
pub(crate) struct Described<'a> {
    pub data: *mut c_void,
    dtype: DType,
    shape: &'a [i64],
    strides: Option<&'a [i64]>,
}

impl Described<'_> {
    pub fn layout(&self, role: Role) -> Result<Layout> {
        let sizes = |what: &str, values: &[i64]| {
            let sizes: Result<Vec<_>, _> = values.iter().map(|&value| usize::try_from(value)).collect();
            sizes.map_err(|_| Error::invalid(role.name(), format!("{what} {values:?}"), "no negative number"))
        };
        let shape = sizes("shape", self.shape)?;
        match self.strides {
            Some(strides) => Layout::strided(self.dtype, &shape, &sizes("strides", strides)?, 0),
            None => Ok(Layout::contiguous(self.dtype, &shape)),
        }
    }

    /// Whether its elements lie as in `layout`. It allocates nothing, since every run asks.
    pub fn matches(&self, layout: &Layout) -> bool {
        let mut contiguous = 1i64;
        let same_axis = |axis: usize| {
            let (length, stride) = (self.shape[axis], self.strides.map_or(contiguous, |strides| strides[axis]));
            contiguous = contiguous.saturating_mul(length.max(1));
            length == layout.shape()[axis] as i64 && (length <= 1 || stride == layout.strides()[axis] as i64)
        };
        (self.dtype, self.shape.len()) == (layout.dtype(), layout.shape().len())
            && (0..self.shape.len()).rev().all(same_axis)
    }
}

fn role(name: &str) -> Result<Role> {
    Role::ALL.iter().copied().find(|role| role.name() == name).ok_or_else(|| {
        let known: Vec<_> = Role::ALL.iter().map(|role| role.name()).collect();
        Error::invalid("name", format!("{name:?}"), format!("one of {}", known.join(", ")))
    })
}

/// # Safety
/// `tensors` is null or has `count` entries, whose pointers are null or as the header describes, for `'a`.
pub(crate) unsafe fn describe<'a>(tensors: *const tilefold_tensor, count: usize) -> Result<Tensors<Described<'a>>> {
    if count > Role::ALL.len() {
        return Err(Error::invalid("count", count, format!("at most {} tensors", Role::ALL.len())));
    }
    let mut all = Tensors::new();
    // SAFETY: the caller's promise.
    for tensor in unsafe { slice("tensors", tensors, count) }? {
        // SAFETY: the caller's promise.
        let role = role(unsafe { text("name", tensor.name) }?)?;
        if all.has(role) {
            return Err(Error::invalid(role.name(), "two tensors", "one"));
        }
        let dtype = match tensor.dtype {
            TILEFOLD_DTYPE_F16 => DType::F16,
            TILEFOLD_DTYPE_BF16 => DType::Bf16,
            TILEFOLD_DTYPE_F32 => DType::F32,
            TILEFOLD_DTYPE_I32 => DType::I32,
            TILEFOLD_DTYPE_E4M3 => DType::E4m3,
            TILEFOLD_DTYPE_I8 => DType::I8,
            TILEFOLD_DTYPE_BOOL => DType::Bool,
            other => return Err(Error::invalid(role.name(), format!("dtype {other}"), "a TILEFOLD_DTYPE_ constant")),
        };
        Error::check_limit(format_args!("the rank of `{role}`"), tensor.rank.into(), MOST_AXES)?;
        if tensor.shape.is_null() && tensor.rank > 0 {
            return Err(Error::invalid(role.name(), "a null shape", "the length of each axis"));
        }
        // SAFETY: the caller's promise.
        let axes = |pointer| unsafe { slice(role.name(), pointer, tensor.rank as usize) };
        let strides = (!tensor.strides.is_null()).then(|| axes(tensor.strides)).transpose()?;
        all.set(role, Described { data: tensor.data, dtype, shape: axes(tensor.shape)?, strides });
    }
    Ok(all)
}
