//! Tensors on the CPU or Metal, which are copied to wgpu and back.

use std::sync::{Mutex, PoisonError};

use candle_core::{CpuStorage, Device, InplaceOp1, Layout, Result, Storage, Tensor};
use tilefold::{HostTensor, Problem, Tensors};

use crate::Fresh;
use crate::convert::{distinct, failed, float};

/// Locked for a whole call, so that a bad index is reported to the thread that gave it.
static DEVICE: Mutex<Option<tilefold::Device>> = Mutex::new(None);

/// A storage's bytes, through one of bytemuck's casts.
macro_rules! bytes {
    ($storage:expr, $cast:path) => {
        match $storage {
            CpuStorage::F16(data) => $cast(data),
            CpuStorage::BF16(data) => $cast(data),
            CpuStorage::F32(data) => $cast(data),
            CpuStorage::I32(data) => $cast(data),
            CpuStorage::U32(data) => $cast(data),
            CpuStorage::U8(data) => $cast(data),
            CpuStorage::F8E4M3(data) => $cast(data),
            _ => unreachable!("the tensor's dtype was checked"),
        }
    };
}

fn to_host(tensor: &Tensor, dtype: tilefold::DType) -> Result<HostTensor> {
    let tensor = distinct(tensor)?.contiguous()?.to_device(&Device::Cpu)?.broadcast_as(tensor.shape())?;
    let (storage, layout) = tensor.storage_and_layout();
    let Storage::Cpu(storage) = &*storage else { unreachable!("the tensor is on the CPU") };
    let all: &[u8] = bytes!(storage, bytemuck::cast_slice);
    let bytes = all.get(layout.start_offset() * dtype.size()..).unwrap_or_default();
    let layout = tilefold::Layout::strided(dtype, tensor.dims(), tensor.stride(), 0).map_err(failed)?;
    HostTensor::from_bytes(layout.clone(), bytes[..layout.bytes() as usize].to_vec()).map_err(failed)
}

/// Overwrites a strided tensor on the CPU.
struct Assign<'a>(&'a HostTensor);

impl InplaceOp1 for Assign<'_> {
    fn name(&self) -> &'static str {
        "tilefold-append"
    }

    fn cpu_fwd(&self, storage: &mut CpuStorage, layout: &Layout) -> Result<()> {
        let dtype = self.0.layout().dtype();
        let view = tilefold::Layout::strided(dtype, layout.dims(), layout.stride(), layout.start_offset());
        let rows = view.and_then(|view| view.select(layout.dims().len() - 1, 0)).map_err(failed)?;
        let bytes: &mut [u8] = bytes!(storage, bytemuck::cast_slice_mut);
        let length = layout.dims()[layout.dims().len() - 1] * dtype.size();
        for (start, row) in rows.positions().zip(self.0.memory().chunks_exact(length)) {
            bytes[start * dtype.size()..][..length].copy_from_slice(row);
        }
        Ok(())
    }
}

fn compute(problem: &Problem, host: &Tensors<HostTensor>) -> tilefold::Result<Tensors<HostTensor>> {
    let mut opened = DEVICE.lock().unwrap_or_else(PoisonError::into_inner);
    let device = match &*opened {
        Some(device) => device,
        None => opened.insert(tilefold::Device::wgpu()?),
    };
    let (tensors, _) = device.run(problem.operation(), &device.upload_all(host)?.as_ref(), problem.options())?;
    problem.written().iter().map(|&role| Ok((role, tensors.require(role)?.read()?))).collect()
}

pub fn run(device: &Device, problem: &Problem, tensors: &Tensors<Tensor>) -> Result<Tensors<Fresh>> {
    let mut host = Tensors::new();
    for (role, tensor) in tensors.iter() {
        host.set(role, to_host(tensor, problem.layouts().require(role).map_err(failed)?.dtype())?);
    }
    let mut fresh = Tensors::new();
    for (role, result) in compute(problem, &host).map_err(failed)?.iter() {
        let tensor = || Tensor::from_raw_buffer(result.memory(), float(result.layout()), result.shape(), device);
        match tensors.get(role) {
            Some(cache) if device.is_cpu() => cache.inplace_op1(&Assign(result))?,
            Some(cache) => cache.slice_set(&tensor()?, 0, 0)?,
            None => fresh.set(role, Fresh::copy_of(&tensor()?)?),
        }
    }
    Ok(fresh)
}
