//! Tensors that own device memory.

use std::sync::{Arc, Mutex, MutexGuard};

use crate::device::Kind;
use crate::{Device, Element, Error, HostTensor, Layout, Result, wgpu};

#[derive(Debug)]
pub(crate) enum Storage {
    #[cfg(not(target_family = "wasm"))]
    Cuda(crate::cuda::DeviceBuffer),
    Wgpu(wgpu::Buffer),
    Host(Mutex<Vec<u8>>),
}

pub(crate) fn lock(bytes: &Mutex<Vec<u8>>) -> MutexGuard<'_, Vec<u8>> {
    bytes.lock().unwrap_or_else(|poisoned| poisoned.into_inner())
}

/// A view of device memory. Clones and views share the memory, which lives as long as any of them.
#[derive(Clone, Debug)]
pub struct Tensor {
    pub(crate) device: Device,
    pub(crate) storage: Arc<Storage>,
    bytes: u64,
    layout: Layout,
}

impl Tensor {
    pub(crate) fn zeroed(device: &Device, layout: &Layout, bytes: u64) -> Result<Self> {
        let storage = match &*device.0 {
            #[cfg(not(target_family = "wasm"))]
            Kind::Cuda(backend) => Storage::Cuda(backend.allocate(bytes)?),
            Kind::Wgpu(backend) => Storage::Wgpu(backend.allocate(bytes)?),
            Kind::Reference => {
                let (mut zeros, length) = (Vec::new(), usize::try_from(bytes).unwrap_or(usize::MAX));
                zeros.try_reserve_exact(length).map_err(|error| Error::OutOfMemory(error.to_string()))?;
                zeros.resize(length, 0);
                Storage::Host(Mutex::new(zeros))
            }
        };
        Ok(Tensor { device: device.clone(), storage: Arc::new(storage), bytes, layout: layout.clone() })
    }

    /// Where the elements lie.
    pub fn layout(&self) -> &Layout {
        &self.layout
    }

    /// The length of each axis.
    pub fn shape(&self) -> &[usize] {
        self.layout.shape()
    }

    /// The whole buffer that it is a view of, if it is on a wgpu device.
    pub fn as_wgpu(&self) -> Option<&wgpu::Buffer> {
        if let Storage::Wgpu(buffer) = &*self.storage { Some(buffer) } else { None }
    }

    #[cfg(not(target_family = "wasm"))]
    pub(crate) fn cuda_memory(&self) -> crate::cuda::DeviceMemory<'_> {
        let Storage::Cuda(buffer) = &*self.storage else { unreachable!("the tensor's device was checked") };
        buffer.memory()
    }

    /// Another view of the same memory, such as `tensor.view(tensor.layout().transpose(1, 2)?)`.
    pub fn view(&self, layout: Layout) -> Result<Self> {
        layout.check_fits("layout", self.bytes)?;
        Ok(Tensor { layout, ..self.clone() })
    }

    /// Overwrites a contiguous tensor, after the work enqueued so far.
    pub fn write<T: Element>(&self, data: &[T]) -> Result<()> {
        if (T::DTYPE, data.len()) != (self.layout.dtype(), self.layout.elements()) {
            let expected = format!("{} of {}", self.layout.elements(), self.layout.dtype());
            return Err(Error::invalid("data", format!("{} elements of {}", data.len(), T::DTYPE), expected));
        }
        let start = (self.layout.offset() * T::DTYPE.size()) as u64;
        let whole_words =
            start.is_multiple_of(4) && (self.layout.bytes().is_multiple_of(4) || self.layout.bytes() == self.bytes);
        if !whole_words || !self.layout.positions().zip(self.layout.offset()..).all(|(found, wanted)| found == wanted) {
            return Err(Error::invalid(
                "tensor",
                "a view with gaps or odd ends",
                "a contiguous one of whole 4-byte words",
            ));
        }
        self.write_bytes(start, bytemuck::cast_slice(data))
    }

    pub(crate) fn write_bytes(&self, offset: u64, data: &[u8]) -> Result<()> {
        match (&*self.storage, self.device.as_wgpu()) {
            #[cfg(not(target_family = "wasm"))]
            (Storage::Cuda(buffer), _) => buffer.write(offset, data),
            (Storage::Wgpu(buffer), Some(backend)) => {
                let (words, rest) = data.split_at(data.len() / 4 * 4);
                backend.write(buffer, offset, words)?;
                backend.write(
                    buffer,
                    offset + words.len() as u64,
                    &[rest, &[0; 3][..rest.len().next_multiple_of(4) - rest.len()]].concat(),
                )
            }
            (Storage::Host(bytes), _) => {
                lock(bytes)[offset as usize..][..data.len()].copy_from_slice(data);
                Ok(())
            }
            _ => unreachable!("a tensor's storage is its device's"),
        }
    }

    /// The same as `read`, for callers that cannot block.
    pub async fn read_async(&self) -> Result<HostTensor> {
        self.device.check_async().await?;
        let layout = &self.layout;
        let start = ((layout.offset() * layout.dtype().size()) as u64).min(layout.bytes());
        let data = match (&*self.storage, self.device.as_wgpu()) {
            #[cfg(not(target_family = "wasm"))]
            (Storage::Cuda(buffer), _) => buffer.read(start, layout.bytes() - start)?,
            (Storage::Wgpu(buffer), Some(backend)) => backend.read(buffer, start, layout.bytes() - start).await?,
            (Storage::Host(bytes), _) => lock(bytes)[start as usize..layout.bytes() as usize].to_vec(),
            _ => unreachable!("a tensor's storage is its device's"),
        };
        HostTensor::from_bytes(Layout::strided(layout.dtype(), layout.shape(), layout.strides(), 0)?, data)
    }
}

#[cfg(not(target_family = "wasm"))]
impl Tensor {
    /// Waits for the device and copies the tensor to the host. A bad index that a kernel has met is an error here, once.
    pub fn read(&self) -> Result<HostTensor> {
        pollster::block_on(self.read_async())
    }

    /// The elements in row-major order, converted to `T`.
    pub fn to_vec<T: Element>(&self) -> Result<Vec<T>> {
        if (T::DTYPE == crate::DType::I32) != (self.layout.dtype() == crate::DType::I32) {
            return Err(Error::invalid("T", T::DTYPE, format!("a type that can hold {}", self.layout.dtype())));
        }
        Ok(bytemuck::pod_collect_to_vec(self.read()?.to_dtype(T::DTYPE).memory()))
    }
}
