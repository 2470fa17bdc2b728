//! DLPack's C exchange API, through which PyTorch shows its tensors, current stream and allocator. It is a table of
//! function pointers with a stable layout, so nothing of PyTorch is linked.

use std::ffi::{CStr, c_char, c_int, c_void};
use std::ptr::{self, NonNull};

use pyo3::exceptions::{PyImportError, PyTypeError};
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use pyo3::types::{PyCapsule, PyType};
use tilefold::{DType, Error, Layout};

use crate::error::Outcome;

/// One more than any operation takes, so that the library can say what is wrong with a fused tensor.
const MOST_AXES: usize = 5;

/// `DLDevice`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(C)]
pub struct Place {
    kind: i32,
    index: i32,
}

impl Place {
    pub const CPU: Place = Place { kind: 1, index: 0 };
    const CUDA: i32 = 2;

    pub fn is_cpu(self) -> bool {
        self.kind == Self::CPU.kind
    }

    /// The ordinal of a CUDA device.
    pub fn cuda(self) -> Option<usize> {
        (self.kind == Self::CUDA).then_some(self.index as usize)
    }
}

/// `DLDataType`.
#[derive(Clone, Copy, PartialEq, Eq)]
#[repr(C)]
struct Element {
    code: u8,
    bits: u8,
    lanes: u16,
}

impl Element {
    const BYTE: Element = Element { code: 1, bits: 8, lanes: 1 };
    const I64: Element = Element { code: 0, bits: 64, lanes: 1 };

    fn dtype(self) -> Option<DType> {
        match (self.code, self.bits, self.lanes) {
            (0, 8, 1) => Some(DType::I8),
            (0, 32, 1) => Some(DType::I32),
            (2, 16, 1) => Some(DType::F16),
            (2, 32, 1) => Some(DType::F32),
            (4, 16, 1) => Some(DType::Bf16),
            (6, 8, 1) => Some(DType::Bool),
            (10, 8, 1) => Some(DType::E4m3),
            _ => None,
        }
    }
}

/// `DLTensor`.
#[repr(C)]
struct Raw {
    data: *mut c_void,
    place: Place,
    axes: i32,
    element: Element,
    shape: *const i64,
    strides: *const i64,
    byte_offset: u64,
}

impl Raw {
    /// Bytes on a device, with no memory yet.
    fn bytes(place: Place, length: &i64) -> Self {
        let element = Element::BYTE;
        Raw { data: ptr::null_mut(), place, axes: 1, element, shape: length, strides: ptr::null(), byte_offset: 0 }
    }

    fn address(&self) -> u64 {
        self.data as u64 + self.byte_offset
    }
}

/// `DLManagedTensorVersioned`.
#[repr(C)]
struct Managed {
    version: [u32; 2],
    context: *mut c_void,
    deleter: Option<unsafe extern "C" fn(*mut Managed)>,
    flags: u64,
    raw: Raw,
}

type Report = unsafe extern "C" fn(context: *mut c_void, kind: *const c_char, message: *const c_char);

/// `DLPackExchangeAPI`.
#[repr(C)]
struct Table {
    version: [u32; 2],
    _previous: usize,
    allocate: unsafe extern "C" fn(*mut Raw, *mut *mut Managed, *mut c_void, Report) -> c_int,
    _owning_conversions: [usize; 2],
    describe: unsafe extern "C" fn(*mut c_void, *mut Raw) -> c_int,
    current_stream: unsafe extern "C" fn(i32, i32, *mut *mut c_void) -> c_int,
}

/// What is used of PyTorch.
pub struct Torch {
    table: &'static Table,
    /// `Tensor` and `Parameter`. Other subclasses give their operations a meaning of their own.
    plain: [Py<PyType>; 2],
}

impl Torch {
    pub fn get(py: Python) -> PyResult<&'static Self> {
        static TORCH: PyOnceLock<Torch> = PyOnceLock::new();
        TORCH.get_or_try_init(py, || {
            let tensor = py.import("torch")?.getattr("Tensor")?.cast_into::<PyType>()?;
            let parameter = py.import("torch.nn")?.getattr("Parameter")?.cast_into::<PyType>()?;
            let missing = || PyImportError::new_err("tilefold needs PyTorch 2.11 or later, with DLPack 1");
            let capsule = tensor.getattr("__dlpack_c_exchange_api__").map_err(|_| missing())?;
            let table = capsule.cast::<PyCapsule>()?.pointer_checked(Some(c"dlpack_exchange_api"))?.cast::<Table>();
            // SAFETY: every version of the table starts with its major number.
            if unsafe { table.cast::<u32>().read() } != 1 {
                return Err(missing());
            }
            // SAFETY: that version has this layout, and the table lives as long as the process.
            let table = unsafe { table.as_ref() };
            Ok(Torch { table, plain: [tensor.unbind(), parameter.unbind()] })
        })
    }

    /// Whether an object is a tensor of no special class.
    pub fn is_plain(&self, object: &Bound<PyAny>) -> bool {
        self.plain.iter().any(|class| class.as_ptr() == object.get_type_ptr().cast())
    }

    /// Looks at a tensor. Anything else, and a tensor that has no memory, is an error.
    pub fn describe(&self, name: &'static str, tensor: &Bound<PyAny>) -> Outcome<Description> {
        if !tensor.is_instance(self.plain[0].bind(tensor.py()))? {
            return Err(
                PyTypeError::new_err(format!("`{name}`: found {}, expected a tensor", tensor.get_type())).into()
            );
        }
        let mut raw = Raw::bytes(Place::CPU, &0);
        // SAFETY: the object is a tensor, and the thread is attached to the interpreter.
        if unsafe { (self.table.describe)(tensor.as_ptr().cast(), &mut raw) } != 0 {
            return Err(PyErr::fetch(tensor.py()).into());
        }
        let axes = raw.axes as usize;
        if axes > MOST_AXES {
            return Err(Error::invalid(name, format!("{axes} axes"), "at most 4").into());
        }
        // SAFETY: PyTorch gives a length and a stride for each axis, which stay put while the thread is attached.
        let [shape, strides] = [raw.shape, raw.strides].map(|from| unsafe { copy_axes(from, axes) });
        let geometry = Geometry { dtype: raw.element.dtype(), axes, shape, strides };
        let is_seed = raw.element == Element::I64 && axes == 0;
        Ok(Description { address: raw.address(), place: raw.place, geometry, is_seed })
    }

    /// PyTorch's current stream on a CUDA device.
    pub fn current_stream(&self, py: Python, place: Place) -> PyResult<usize> {
        let mut stream = ptr::null_mut();
        // SAFETY: the thread is attached, so a failure can set an exception.
        match unsafe { (self.table.current_stream)(place.kind, place.index, &mut stream) } {
            0 => Ok(stream as usize),
            _ => Err(PyErr::fetch(py)),
        }
    }

    /// Memory from PyTorch's allocator, for use on the current stream.
    pub fn allocate(&self, place: Place, bytes: u64) -> tilefold::Result<Allocation> {
        unsafe extern "C" fn report(text: *mut c_void, _: *const c_char, message: *const c_char) {
            // SAFETY: the context is the string below, and the message is a C string.
            unsafe { *text.cast::<String>() = CStr::from_ptr(message).to_string_lossy().into_owned() }
        }
        let (length, mut managed, mut why) = (bytes as i64, ptr::null_mut(), String::new());
        // SAFETY: the prototype's shape outlives the call, and so does the context.
        unsafe { (self.table.allocate)(&mut Raw::bytes(place, &length), &mut managed, (&raw mut why).cast(), report) };
        NonNull::new(managed).map(Allocation).ok_or(Error::OutOfMemory(why))
    }
}

/// # Safety
/// There must be `axes` numbers to read.
unsafe fn copy_axes(from: *const i64, axes: usize) -> [usize; MOST_AXES] {
    // SAFETY: the caller vouches for these.
    std::array::from_fn(|n| if n < axes { unsafe { *from.add(n) as usize } } else { 0 })
}

/// A tensor's dtype, shape and strides, in a form that is quick to compare.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Geometry {
    pub dtype: Option<DType>,
    axes: usize,
    shape: [usize; MOST_AXES],
    strides: [usize; MOST_AXES],
}

impl Geometry {
    /// The layout, if tilefold has the dtype.
    pub fn layout(&self) -> Option<Layout> {
        Layout::strided(self.dtype?, &self.shape[..self.axes], &self.strides[..self.axes], 0).ok()
    }

    /// The length of the last axis.
    pub fn width(&self) -> usize {
        self.axes.checked_sub(1).map_or(1, |last| self.shape[last])
    }

    /// Whether this tensor, if it had the address of `whole`, would be the start of each of its rows.
    pub fn starts(&self, whole: &Geometry) -> bool {
        let same =
            |n: usize| self.shape[n] == whole.shape[n] && (self.shape[n] <= 1 || self.strides[n] == whole.strides[n]);
        (self.dtype, self.axes) == (whole.dtype, whole.axes)
            && (1..=whole.width()).contains(&self.width())
            && self.has_rows()
            && (0..self.axes.saturating_sub(1)).all(same)
    }

    /// Whether the last axis is contiguous.
    pub fn has_rows(&self) -> bool {
        self.axes.checked_sub(1).is_none_or(|last| self.shape[last] <= 1 || self.strides[last] == 1)
    }
}

/// Where a tensor's elements are.
#[derive(Clone, Copy)]
pub struct Description {
    pub address: u64,
    pub place: Place,
    pub geometry: Geometry,
    /// Whether it is one int64.
    pub is_seed: bool,
}

/// Device memory that goes back to PyTorch's allocator when dropped. The allocator hands it out again only to later work
/// on the same stream, so it may be dropped as soon as its kernels are enqueued.
pub struct Allocation(NonNull<Managed>);

// SAFETY: the allocator takes memory back on any thread, and the description is never written.
unsafe impl Send for Allocation {}
// SAFETY: as above.
unsafe impl Sync for Allocation {}

impl Allocation {
    pub fn address(&self) -> u64 {
        // SAFETY: the tensor is owned.
        unsafe { self.0.as_ref() }.raw.address()
    }
}

impl Drop for Allocation {
    fn drop(&mut self) {
        // SAFETY: the tensor is owned, and is not used again.
        unsafe { self.0.as_ref().deleter.inspect(|delete| delete(self.0.as_ptr())) };
    }
}
