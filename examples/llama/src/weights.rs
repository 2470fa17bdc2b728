//! Weights, from a safetensors file onto the device. They pass one at a time, so the host never holds the whole file.

use std::ops::Range;

use anyhow::{Context, Result, bail, ensure};
use safetensors::Dtype;
use safetensors::tensor::Metadata;
use tilefold::portable::Watch;
use tilefold::{DType, Error, HostTensor, Layout, WgpuBackend, wgpu};

/// The most that the format allows.
const HEADER_BYTES: u64 = 100_000_000;

/// A matrix on the device, with a row for each output.
pub struct Matrix {
    pub buffer: wgpu::Buffer,
    pub dtype: DType,
    pub rows: usize,
    pub columns: usize,
}

pub struct Weights<'a, R> {
    backend: &'a WgpuBackend,
    metadata: Metadata,
    start: u64,
    read: R,
}

impl<'a, R: AsyncFnMut(Range<u64>) -> Result<Vec<u8>>> Weights<'a, R> {
    pub async fn open(backend: &'a WgpuBackend, size: u64, mut read: R) -> Result<Self> {
        let foreign = "model.safetensors is not a safetensors file";
        ensure!(size >= 8, foreign);
        let header = u64::from_le_bytes(read(0..8).await?[..].try_into()?);
        ensure!(header <= HEADER_BYTES.min(size - 8), foreign);
        let metadata: Metadata = serde_json::from_slice(&read(8..8 + header).await?).context(foreign)?;
        let whole = 8 + header + metadata.data_len() as u64;
        ensure!(size == whole, "model.safetensors has {size} bytes, and its header describes {whole}");
        Ok(Weights { backend, metadata, start: 8 + header, read })
    }

    async fn tensor(&mut self, name: &str, shape: &[usize]) -> Result<HostTensor> {
        let name = format!("{name}.weight");
        let info = self.metadata.info(&name).with_context(|| format!("model.safetensors has no `{name}`"))?;
        ensure!(info.shape == shape, "`{name}` has the shape {:?}, and config.json implies {shape:?}", info.shape);
        let dtype = match info.dtype {
            Dtype::BF16 => DType::Bf16,
            Dtype::F16 => DType::F16,
            Dtype::F32 => DType::F32,
            other => bail!("`{name}` is {other}, and only BF16, F16 and F32 run here"),
        };
        let (first, end) = info.data_offsets;
        let bytes = (self.read)(self.start + first as u64..self.start + end as u64).await?;
        Ok(HostTensor::from_bytes(Layout::contiguous(dtype, shape), bytes)?)
    }

    async fn upload(&self, bytes: &[u8]) -> Result<wgpu::Buffer> {
        let most = self.backend.device().limits().max_storage_buffer_binding_size;
        Error::check_limit("the size of a weight matrix in bytes", bytes.len() as u64, most)?;
        let watch = Watch::start(self.backend.device());
        let buffer = self.backend.allocate(bytes.len() as u64)?;
        watch.finish(self.backend.write(&buffer, 0, bytes)).await?;
        Ok(buffer)
    }

    /// An RMSNorm's gains, as f32.
    pub async fn gains(&mut self, name: &str, length: usize) -> Result<wgpu::Buffer> {
        let gains = self.tensor(name, &[length]).await?.to_dtype(DType::F32);
        self.upload(gains.memory()).await
    }

    /// Matrices that take the same input, stacked into one. Each comes with its number of rows.
    pub async fn matrix(&mut self, parts: &[(String, usize)], columns: usize) -> Result<Matrix> {
        let (mut bytes, mut dtype) = (Vec::new(), None);
        for (name, rows) in parts {
            let part = self.tensor(name, &[*rows, columns]).await?;
            let own = part.layout().dtype();
            ensure!(*dtype.get_or_insert(own) == own, "`{name}` is {own}, unlike `{}`", parts[0].0);
            bytes.extend_from_slice(part.memory());
        }
        let (buffer, rows) = (self.upload(&bytes).await?, parts.iter().map(|(_, rows)| rows).sum());
        Ok(Matrix { buffer, dtype: dtype.context("a matrix has at least one part")?, rows, columns })
    }
}
