//! Device memory, streams and graphs: borrowed from the caller, or owned for callers who have none.

use std::marker::PhantomData;
use std::sync::Arc;

use cudarc::driver::{CudaStream, result, sys};
use tilefold_core::{Error, Result};

use crate::driver::Context;

/// Borrowed device memory.
#[derive(Clone, Copy, Debug)]
pub struct DeviceMemory<'a> {
    pub(crate) address: u64,
    pub(crate) bytes: u64,
    borrow: PhantomData<&'a ()>,
}

impl DeviceMemory<'_> {
    /// Borrows `bytes` bytes at a device pointer.
    ///
    /// # Safety
    /// They must be memory of the backend's device, and stay allocated until the work enqueued on them has finished.
    /// Nothing else may write them meanwhile, nor read those that the work writes.
    pub unsafe fn from_raw(address: u64, bytes: u64) -> Self {
        DeviceMemory { address, bytes, borrow: PhantomData }
    }
}

/// A borrowed stream.
#[derive(Clone, Copy, Debug)]
pub struct Stream<'a>(pub(crate) sys::CUstream, PhantomData<&'a ()>);

// SAFETY: the driver's streams may be used from any thread.
unsafe impl Send for Stream<'_> {}
// SAFETY: as above.
unsafe impl Sync for Stream<'_> {}

impl Stream<'_> {
    /// The device's legacy default stream.
    pub const DEFAULT: Stream<'static> = Stream(std::ptr::null_mut(), PhantomData);

    /// Borrows a `CUstream` or `cudaStream_t`.
    ///
    /// # Safety
    /// It must be a live stream of the backend's device, in that device's primary context.
    pub unsafe fn from_raw(stream: *mut std::ffi::c_void) -> Self {
        Stream(stream.cast(), PhantomData)
    }
}

impl<'a> From<&'a CudaStream> for Stream<'a> {
    fn from(stream: &'a CudaStream) -> Self {
        Stream(stream.cu_stream(), PhantomData)
    }
}

/// Owned device memory. Its copies and its release wait for earlier work on the default stream.
#[derive(Debug)]
pub struct DeviceBuffer {
    context: Arc<Context>,
    address: u64,
    bytes: u64,
}

impl DeviceBuffer {
    pub(crate) fn zeroed(context: &Arc<Context>, bytes: u64) -> Result<Self> {
        // SAFETY: the memory is owned from here on, and the fill stays inside it.
        unsafe {
            let address = context.run(|| result::malloc_sync(bytes.max(1) as usize))?;
            let buffer = DeviceBuffer { context: context.clone(), address, bytes };
            context.run(|| result::memset_d8_sync(address, 0, bytes as usize))?;
            Ok(buffer)
        }
    }

    /// The memory, for a call.
    pub fn memory(&self) -> DeviceMemory<'_> {
        DeviceMemory { address: self.address, bytes: self.bytes, borrow: PhantomData }
    }

    /// Copies `data` in, `offset` bytes from the start.
    pub fn write(&self, offset: u64, data: &[u8]) -> Result<()> {
        let address = self.range(offset, data.len() as u64)?;
        // SAFETY: the range is inside the buffer.
        self.context.run(|| unsafe { result::memcpy_htod_sync(address, data) })
    }

    /// Copies `bytes` bytes out, from `offset` on.
    pub fn read(&self, offset: u64, bytes: u64) -> Result<Vec<u8>> {
        let address = self.range(offset, bytes)?;
        let mut data = vec![0u8; bytes as usize];
        // SAFETY: the range is inside the buffer.
        self.context.run(|| unsafe { result::memcpy_dtoh_sync(&mut data, address) })?;
        Ok(data)
    }

    fn range(&self, offset: u64, bytes: u64) -> Result<u64> {
        Error::check_limit("the end of a copy", offset.saturating_add(bytes), self.bytes)?;
        Ok(self.address + offset)
    }
}

impl Drop for DeviceBuffer {
    fn drop(&mut self) {
        // SAFETY: the memory is owned, and the driver waits for the device before it frees it.
        self.context.run(|| unsafe { result::free_sync(self.address) }).ok();
    }
}

/// Captured work that can be replayed on the default stream.
#[derive(Debug)]
pub struct Graph<'a> {
    context: Arc<Context>,
    executable: sys::CUgraphExec,
    borrow: PhantomData<&'a ()>,
}

impl<'a> Graph<'a> {
    pub(crate) fn capture(context: &Arc<Context>, record: impl FnOnce(Stream) -> Result<()> + 'a) -> Result<Self> {
        use result::{graph, stream};
        let mut executable = std::ptr::null_mut();
        // SAFETY: the stream and the graph are made here, and destroyed here once nothing uses them.
        let recorded = context.run(|| unsafe {
            let side = stream::create(stream::StreamKind::NonBlocking)?;
            let captured = stream::begin_capture(side, sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_RELAXED)
                .map(|()| record(Stream(side, PhantomData)))
                .and_then(|recorded| Ok((recorded, stream::end_capture(side)?)));
            stream::destroy(side)?;
            let (recorded, captured) = captured?;
            let instantiated = sys::cuGraphInstantiateWithFlags(&mut executable, captured, 0).result();
            graph::destroy(captured).and(instantiated).map(|()| recorded)
        })?;
        let graph = Graph { context: context.clone(), executable, borrow: PhantomData };
        recorded.map(|()| graph)
    }

    /// Enqueues the work again.
    pub fn replay(&self) -> Result<()> {
        // SAFETY: the graph is alive, and borrows the memory that it uses.
        self.context.run(|| unsafe { result::graph::launch(self.executable, Stream::DEFAULT.0) })
    }

    /// Replays the work `count` times back to back after one that is not timed, and returns each one's seconds.
    pub fn time(&self, count: usize) -> Result<Vec<f64>> {
        use result::event;
        // SAFETY: the events are made here, and destroyed once the last has been waited for.
        self.context.run(|| unsafe {
            let marks = (0..=count)
                .map(|_| event::create(sys::CUevent_flags::CU_EVENT_DEFAULT))
                .collect::<Result<Vec<_>, _>>()?;
            for &mark in &marks {
                result::graph::launch(self.executable, Stream::DEFAULT.0)?;
                event::record(mark, Stream::DEFAULT.0)?;
            }
            event::synchronize(marks[count])?;
            let seconds = marks.windows(2).map(|pair| Ok(f64::from(event::elapsed(pair[0], pair[1])?) / 1e3)).collect();
            marks.into_iter().try_for_each(|mark| event::destroy(mark)).and(seconds)
        })
    }
}

impl Drop for Graph<'_> {
    fn drop(&mut self) {
        // SAFETY: the graph is owned; the driver lets a replay that is under way finish.
        self.context.run(|| unsafe { result::graph::exec_destroy(self.executable) }).ok();
    }
}
