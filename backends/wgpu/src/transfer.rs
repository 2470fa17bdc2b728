//! Buffers, copies and submissions, for callers who have none of their own.

use tilefold_core::{Error, Result};
use wgpu::BufferUsages as Usages;

use crate::WgpuBackend;
use crate::guard::{Watch, failed, guarded};

/// The most that one copy stages at a time.
const STAGING_BYTES: u64 = 64 << 20;

fn buffer(device: &wgpu::Device, bytes: u64, usage: Usages, mapped_at_creation: bool) -> Result<wgpu::Buffer> {
    Error::check_limit("a buffer's size in bytes", bytes, device.limits().max_buffer_size / 4 * 4)?;
    let descriptor = wgpu::BufferDescriptor {
        label: Some("tilefold"),
        size: bytes.max(4).next_multiple_of(4),
        usage,
        mapped_at_creation,
    };
    guarded(device, || Ok(device.create_buffer(&descriptor)))
}

pub(crate) fn allocate(device: &wgpu::Device, bytes: u64) -> Result<wgpu::Buffer> {
    buffer(device, bytes, Usages::STORAGE | Usages::COPY_SRC | Usages::COPY_DST, false)
}

pub(crate) fn uniforms(device: &wgpu::Device, bytes: &[u8]) -> Result<wgpu::Buffer> {
    let buffer = buffer(device, bytes.len() as u64, Usages::UNIFORM, true)?;
    guarded(device, || {
        buffer.get_mapped_range_mut(..).map_err(failed)?.slice(..bytes.len()).copy_from_slice(bytes);
        buffer.unmap();
        Ok(())
    })?;
    Ok(buffer)
}

impl WgpuBackend {
    /// Allocates a zeroed storage buffer that can be copied to and from.
    pub fn allocate(&self, bytes: u64) -> Result<wgpu::Buffer> {
        allocate(&self.device, bytes)
    }

    /// Submits what `record` encodes, or nothing if it fails.
    pub fn submit(&self, record: impl FnOnce(&mut wgpu::CommandEncoder) -> Result<()>) -> Result<()> {
        guarded(&self.device, || {
            let mut encoder = self.device.create_command_encoder(&Default::default());
            record(&mut encoder)?;
            self.queue.submit([encoder.finish()]);
            Ok(())
        })
    }

    /// Copies `data` into a buffer, after all submitted work. The offset and the length are multiples of 4.
    pub fn write(&self, buffer: &wgpu::Buffer, offset: u64, data: &[u8]) -> Result<()> {
        for (n, part) in (0..).zip(data.chunks(STAGING_BYTES as usize)) {
            self.submit(|_| {
                self.queue.write_buffer(buffer, offset + n * STAGING_BYTES, part);
                Ok(())
            })?;
        }
        Ok(())
    }

    /// Copies `bytes` bytes out of a buffer, after all submitted work.
    pub async fn read(&self, buffer: &wgpu::Buffer, offset: u64, bytes: u64) -> Result<Vec<u8>> {
        let (first, end) = (offset / 4 * 4, offset.saturating_add(bytes));
        Error::check_limit("the end of a copy", end, buffer.size())?;
        let mut data = Vec::with_capacity(bytes as usize);
        for start in (first..end).step_by(STAGING_BYTES as usize) {
            let length = (end - start).min(STAGING_BYTES);
            let (sender, mapped) = futures_channel::oneshot::channel();
            // Were the copy to fail unheard, the staging buffer would read as zeros.
            let watch = Watch::start(&self.device);
            let staging = self::buffer(&self.device, length, Usages::MAP_READ | Usages::COPY_DST, false)?;
            let copied = self.submit(|encoder| {
                encoder.copy_buffer_to_buffer(buffer, start, &staging, 0, staging.size());
                encoder
                    .map_buffer_on_submit(&staging, wgpu::MapMode::Read, .., move |outcome| drop(sender.send(outcome)));
                Ok(())
            });
            watch.finish(copied).await?;
            #[cfg(not(target_family = "wasm"))]
            self.wait()?;
            mapped
                .await
                .map_err(|_| failed("the device was lost"))?
                .map_err(|error| failed(format!("the device was lost ({error})")))?;
            data.extend(
                &staging.get_mapped_range(..).map_err(failed)?[offset.saturating_sub(start) as usize..length as usize],
            );
            // A browser would keep it until its next garbage collection.
            staging.destroy();
        }
        Ok(data)
    }

    #[cfg(not(target_family = "wasm"))]
    fn wait(&self) -> Result<()> {
        // wgpu panics when it polls a device that the driver has lost.
        let poll = std::panic::AssertUnwindSafe(|| self.device.poll(wgpu::PollType::wait_indefinitely()));
        std::panic::catch_unwind(poll).map_err(|_| failed("the device was lost"))?.map(drop).map_err(failed)
    }

    /// Submits what `record` encodes `count` times back to back after one that is not timed, and returns each one's
    /// seconds on the device.
    pub async fn time(
        &self,
        count: usize,
        record: impl Fn(&mut wgpu::CommandEncoder) -> Result<()>,
    ) -> Result<Vec<f64>> {
        if !self.device.features().contains(wgpu::Features::TIMESTAMP_QUERY) {
            return Err(Error::Unsupported("this device has no timestamps, so it cannot time its work".into()));
        }
        let bytes = 8 * (count as u64 + 1);
        let stamps = buffer(&self.device, bytes, Usages::QUERY_RESOLVE | Usages::COPY_SRC, false)?;
        self.submit(|encoder| {
            let descriptor =
                wgpu::QuerySetDescriptor { label: None, ty: wgpu::QueryType::Timestamp, count: count as u32 + 1 };
            let query_set = &self.device.create_query_set(&descriptor);
            for n in 0..descriptor.count {
                record(encoder)?;
                let mark = wgpu::ComputePassTimestampWrites {
                    query_set,
                    beginning_of_pass_write_index: None,
                    end_of_pass_write_index: Some(n),
                };
                encoder.begin_compute_pass(&wgpu::ComputePassDescriptor { label: None, timestamp_writes: Some(mark) });
            }
            encoder.resolve_query_set(query_set, 0..descriptor.count, &stamps, 0);
            Ok(())
        })?;
        let ticks: Vec<u64> = bytemuck::pod_collect_to_vec(&self.read(&stamps, 0, bytes).await?);
        let tick = f64::from(self.queue.get_timestamp_period()) * 1e-9;
        Ok(ticks.windows(2).map(|pair| pair[1].saturating_sub(pair[0]) as f64 * tick).collect())
    }
}
