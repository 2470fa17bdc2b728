//! CUDA tensors, which run where they are, on candle's stream and with candle's allocator.

use std::cell::Cell;
use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, PoisonError};

use candle_core::cuda::cudarc::driver::{CudaSlice, CudaStream, DevicePtr, DevicePtrMut, SyncOnDrop};
use candle_core::cuda::{CudaStorageSlice, DeviceId};
use candle_core::{CpuStorage, CudaDevice, CudaStorage, DType, InplaceOp1, Layout, Result, Storage, Tensor, TensorId};
use tilefold::cuda::{CudaPlan, DeviceMemory, Stream};
use tilefold::{Backend, CudaBackend, Problem, Stage, Tensors};

use crate::Fresh;
use crate::convert::{failed, float};

/// A plan, and the workspace in which it has been prepared for some index tensors.
#[derive(Debug)]
pub struct Prepared {
    key: (DeviceId, Vec<TensorId>, Problem),
    backend: Arc<CudaBackend>,
    plan: CudaPlan,
    workspace: Option<CudaSlice<u8>>,
}

fn backend(device: &CudaDevice) -> Result<Arc<CudaBackend>> {
    static BACKENDS: Mutex<BTreeMap<usize, Arc<CudaBackend>>> = Mutex::new(BTreeMap::new());
    let ordinal = device.cuda_stream().context().ordinal();
    let mut backends = BACKENDS.lock().unwrap_or_else(PoisonError::into_inner);
    if let Some(backend) = backends.get(&ordinal) {
        return Ok(backend.clone());
    }
    Ok(backends.entry(ordinal).or_insert(Arc::new(CudaBackend::new(ordinal).map_err(failed)?)).clone())
}

pub fn check(device: &CudaDevice) -> Result<()> {
    backend(device)?.check_status().map_err(failed)
}

/// Calls a method of a storage's slice, whatever its type.
macro_rules! on_slice {
    ($slice:expr, $($call:tt)*) => {
        match $slice {
            CudaStorageSlice::F16(slice) => slice.$($call)*,
            CudaStorageSlice::BF16(slice) => slice.$($call)*,
            CudaStorageSlice::F32(slice) => slice.$($call)*,
            CudaStorageSlice::I32(slice) => slice.$($call)*,
            CudaStorageSlice::U32(slice) => slice.$($call)*,
            CudaStorageSlice::U8(slice) => slice.$($call)*,
            CudaStorageSlice::F8E4M3(slice) => slice.$($call)*,
            _ => unreachable!("the tensor's dtype was checked"),
        }
    };
}

/// Takes part in cudarc's ordering of streams. Before the launch, asking for an address makes the stream wait for the
/// memory's other users. After it, dropping the guard makes later users wait for the launch.
struct Access<'a> {
    stream: &'a CudaStream,
    launched: bool,
    address: Cell<u64>,
}

impl Access<'_> {
    fn finish(&self, (address, guard): (u64, SyncOnDrop)) -> u64 {
        if !self.launched {
            std::mem::forget(guard);
        }
        address
    }

    fn write(&self, storage: &mut CudaStorage) -> u64 {
        self.finish(on_slice!(&mut storage.slice, device_ptr_mut(self.stream)))
    }

    /// The address of a tensor's first element.
    fn tensor(&self, tensor: &Tensor, written: bool) -> Result<u64> {
        let start = if written {
            tensor.inplace_op1(self)?;
            self.address.get()
        } else {
            let Storage::Cuda(storage) = &*tensor.storage_and_layout().0 else {
                unreachable!("its device was checked")
            };
            self.finish(on_slice!(&storage.slice, device_ptr(self.stream)))
        };
        Ok(start + (tensor.layout().start_offset() * tensor.dtype().size_in_bytes()) as u64)
    }
}

impl InplaceOp1 for Access<'_> {
    fn name(&self) -> &'static str {
        "tilefold-append"
    }

    fn cpu_fwd(&self, _: &mut CpuStorage, _: &Layout) -> Result<()> {
        unreachable!("the tensor's device was checked")
    }

    fn cuda_fwd(&self, storage: &mut CudaStorage, _: &Layout) -> Result<()> {
        self.address.set(self.write(storage));
        Ok(())
    }
}

fn allocate(device: &CudaDevice, layout: &tilefold::Layout) -> Result<CudaStorage> {
    // SAFETY: the kernels write every element of a result.
    let slice = unsafe {
        match float(layout) {
            DType::F16 => CudaStorageSlice::F16(device.alloc(layout.elements())?),
            DType::BF16 => CudaStorageSlice::BF16(device.alloc(layout.elements())?),
            _ => CudaStorageSlice::F32(device.alloc(layout.elements())?),
        }
    };
    Ok(CudaStorage { slice, device: device.clone() })
}

impl Prepared {
    fn new(device: &CudaDevice, key: (DeviceId, Vec<TensorId>, Problem)) -> Result<Self> {
        let backend = backend(device)?;
        let plan = backend.plan(&key.2).map_err(failed)?;
        let bytes = plan.as_ref().workspace_bytes as usize;
        // SAFETY: a workspace may hold anything.
        let workspace = (bytes > 0).then(|| unsafe { device.alloc(bytes) }).transpose()?;
        Ok(Prepared { key, backend, plan, workspace })
    }

    fn launch(&mut self, device: &CudaDevice, stage: Stage, tensors: &Tensors<Tensor>) -> Result<Tensors<Fresh>> {
        let (problem, stream) = (&self.key.2, device.cuda_stream());
        let missing = problem.layouts().iter().filter(|(role, _)| !tensors.has(*role));
        let mut results =
            missing.map(|(role, layout)| Ok((role, layout, allocate(device, layout)?))).collect::<Result<Vec<_>>>()?;
        let mut addresses = |launched: bool| -> Result<Tensors<u64>> {
            let access = Access { stream: &stream, launched, address: Cell::new(0) };
            let mut all: Tensors<_> =
                results.iter_mut().map(|(role, _, storage)| (*role, access.write(storage))).collect();
            for (role, tensor) in tensors.iter() {
                all.set(role, access.tensor(tensor, problem.written().contains(&role))?);
            }
            Ok(all)
        };
        let (found, scratch) = (addresses(false)?, self.workspace.as_mut().map(|bytes| bytes.device_ptr_mut(&stream)));
        // SAFETY: each tensor's storage covers its layout, and all the memory is freed in the order of this stream.
        unsafe {
            let placed = problem.layouts().iter().zip(found.iter());
            let memory = placed.map(|((role, layout), (_, &at))| (role, DeviceMemory::from_raw(at, layout.bytes())));
            let bytes = self.plan.as_ref().workspace_bytes;
            let workspace = scratch.as_ref().map(|(at, _)| DeviceMemory::from_raw(*at, bytes));
            let queue = Stream::from_raw(stream.cu_stream().cast());
            self.backend.enqueue(&self.plan, stage, &memory.collect(), workspace, queue).map_err(failed)?;
        }
        addresses(true)?;
        let fresh = |(role, layout, storage): (_, &tilefold::Layout, _)| {
            (role, Fresh { storage: Storage::Cuda(storage), shape: layout.shape().into() })
        };
        Ok(results.into_iter().map(fresh).collect())
    }
}

/// `given` are the caller's own tensors, by which a later layer is known to have the same lengths and mask.
pub fn run(
    prepared: &mut Vec<Prepared>,
    device: &CudaDevice,
    problem: Problem,
    given: &Tensors<&Tensor>,
    tensors: &Tensors<Tensor>,
) -> Result<Tensors<Fresh>> {
    let indices = given.iter().filter(|(_, tensor)| tensor.dtype().is_int()).map(|(_, tensor)| tensor.id());
    let key = (device.id(), indices.collect(), problem);
    if let Some(known) = prepared.iter_mut().find(|known| known.key == key) {
        return known.launch(device, Stage::Compute, tensors);
    }
    let mut new = Prepared::new(device, key)?;
    let results = new.launch(device, Stage::All, tensors)?;
    // Layers that each make index tensors of their own must not pile up workspaces.
    prepared.retain(|old| old.key.2 != new.key.2);
    prepared.push(new);
    Ok(results)
}
