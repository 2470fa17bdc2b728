//! Tensors, and their way to and from typed arrays.

use js_sys::{Float32Array, Int32Array, Promise, Uint8Array};
use tilefold::{DType, Device, Error, F8E4M3, HostTensor, Layout, Result, Role, Tensor, Tensors, bf16, f16, files};
use wasm_bindgen::prelude::*;

use crate::device::{checked, promise};
use crate::values::{self, Thrown, array, object};

/// A copy passes through wasm32's memory, where running out is a trap and not an error.
const COPY_BYTES: u64 = 1 << 30;

fn check_copy(bytes: u64) -> Result<()> {
    Error::check_limit("the number of bytes in one copy to or from JavaScript", bytes, COPY_BYTES)
}

fn is_float(dtype: DType) -> bool {
    !matches!(dtype, DType::I32 | DType::I8 | DType::Bool)
}

/// The bytes of a typed array of `held` elements, rounded to a contiguous layout.
pub fn host(bytes: &Uint8Array, held: &JsValue, wanted: &Layout) -> Result<HostTensor> {
    check_copy(bytes.length().into())?;
    let bytes = bytes.to_vec();
    let (held, dtype) = (values::dtype(held)?, wanted.dtype());
    if bytes.len() / held.size() != wanted.elements() || held != dtype && !(is_float(held) && is_float(dtype)) {
        let found = format!("{} elements of {held}", bytes.len() / held.size());
        let expected = format!("{} of {dtype} for shape {:?}", wanted.elements(), wanted.shape());
        return Err(Error::invalid("data", found, expected));
    }
    let tensor = HostTensor::from_bytes(Layout::contiguous(held, wanted.shape()), bytes)?;
    Ok(converted(tensor, dtype))
}

/// A contiguous tensor of `dtype`, which is the same one if it can be.
fn converted(tensor: HostTensor, dtype: DType) -> HostTensor {
    if *tensor.layout() == Layout::contiguous(dtype, tensor.shape()) { tensor } else { tensor.to_dtype(dtype) }
}

#[wasm_bindgen]
pub struct RawTensor {
    device: Device,
    tensor: Tensor,
}

impl RawTensor {
    pub fn new(device: &Device, tensor: Tensor) -> Self {
        RawTensor { device: device.clone(), tensor }
    }
}

#[wasm_bindgen]
impl RawTensor {
    pub fn layout(&self) -> JsValue {
        let layout = self.tensor.layout();
        object([
            ("dtype", layout.dtype().to_string().into()),
            ("shape", array(layout.shape())),
            ("strides", array(layout.strides())),
            ("offset", layout.offset().into()),
        ])
    }

    #[wasm_bindgen(unchecked_return_type = "GPUBuffer | undefined")]
    pub fn buffer(&self) -> JsValue {
        self.tensor.as_wgpu().and_then(|buffer| buffer.as_webgpu()).cloned().into()
    }

    pub fn view(&self, layout: &JsValue) -> Result<RawTensor, Thrown> {
        let view = self.tensor.view(values::layout(self.tensor.layout().dtype(), layout)?)?;
        Ok(RawTensor::new(&self.device, view))
    }

    #[wasm_bindgen(unchecked_return_type = "Promise<void>")]
    pub fn write(&self, bytes: &Uint8Array, held: &JsValue) -> Promise {
        checked(&self.device, || {
            let (tensor, data) = (&self.tensor, host(bytes, held, self.tensor.layout())?);
            match tensor.layout().dtype() {
                DType::F16 => tensor.write::<f16>(&bytemuck::pod_collect_to_vec(data.memory())),
                DType::Bf16 => tensor.write::<bf16>(&bytemuck::pod_collect_to_vec(data.memory())),
                DType::F32 => tensor.write::<f32>(&bytemuck::pod_collect_to_vec(data.memory())),
                DType::E4m3 => tensor.write::<F8E4M3>(bytemuck::cast_slice(data.memory())),
                DType::I8 => tensor.write::<i8>(bytemuck::cast_slice(data.memory())),
                DType::Bool => tensor.write::<u8>(data.memory()),
                _ => tensor.write::<i32>(&bytemuck::pod_collect_to_vec(data.memory())),
            }
            .map(|()| JsValue::UNDEFINED)
        })
    }

    /// Settles to the elements in row-major order: widened to f32 or i32, or else as they are stored.
    #[wasm_bindgen(unchecked_return_type = "Promise<unknown>")]
    pub fn read(&self, widen: bool) -> Promise {
        let tensor = self.tensor.clone();
        promise(async move {
            let stored = tensor.layout().dtype();
            let wide = if is_float(stored) { DType::F32 } else { DType::I32 };
            let dtype = if widen { wide } else { stored };
            let layout = tensor.layout();
            let span = layout.bytes().saturating_sub(layout.offset() as u64 * stored.size() as u64);
            check_copy(span.max(layout.elements() as u64 * dtype.size() as u64))?;
            let bytes = Uint8Array::from(&converted(tensor.read_async().await?, dtype).memory()[..]);
            Ok::<JsValue, _>(match dtype {
                _ if !widen => bytes.into(),
                DType::I32 => Int32Array::new(&bytes.buffer()).into(),
                _ => Float32Array::new(&bytes.buffer()).into(),
            })
        })
    }
}

/// The tensors of a call. wasm-bindgen cannot lend a whole object of them.
#[wasm_bindgen]
#[derive(Default)]
pub struct RawTensors(Tensors<Tensor>);

impl RawTensors {
    pub fn all(&self) -> Tensors<&Tensor> {
        self.0.as_ref()
    }

    pub fn has(&self, role: Role) -> bool {
        self.0.has(role)
    }
}

#[wasm_bindgen]
impl RawTensors {
    #[wasm_bindgen(constructor)]
    pub fn new() -> Self {
        Self::default()
    }

    pub fn set(&mut self, name: &JsValue, tensor: &RawTensor) -> Result<(), Thrown> {
        self.0.set(values::role(name)?, tensor.tensor.clone());
        Ok(())
    }
}

/// One tensor of a safetensors file, as `{ data, shape, dtype }`.
#[wasm_bindgen(js_name = readEntry)]
pub fn read_entry(name: &str, dtype: &str, shape: &JsValue, bytes: &Uint8Array) -> Result<JsValue, Thrown> {
    check_copy(bytes.length().into())?;
    let tensor = files::read_entry(name, dtype, values::sizes("file", shape)?, &bytes.to_vec(), Role::ALL)?;
    let (data, dtype) = (Uint8Array::from(&tensor.memory()[..]), tensor.layout().dtype().to_string());
    Ok(object([("data", data.into()), ("shape", array(tensor.shape())), ("dtype", dtype.into())]))
}
