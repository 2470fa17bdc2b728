//! An NCCL communicator that never waits longer than its time-out.
//!
//! NCCL runs without blocking, on a stream of its own. Only the host ever waits for it, by polling. So no other stream
//! can get stuck behind a transfer, and aborting the communicator is enough to recover from a dead peer.

use std::collections::VecDeque;
use std::ffi::{CStr, c_int, c_uint};
use std::ops::Range;
use std::ptr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use cudarc::driver::result::{event, stream};
use cudarc::driver::sys::{CUevent, CUevent_flags, CUevent_wait_flags, CUresult, CUstream};
use cudarc::nccl::sys::ncclDataType_t::ncclUint8;
use cudarc::nccl::sys::ncclResult_t::{ncclInProgress, ncclSuccess};
use cudarc::nccl::sys::{self, ncclComm_t, ncclResult_t, ncclUniqueId};
use tilefold_core::{Error, Result};

use crate::driver::Context;
use crate::{CudaBackend, DeviceBuffer, DeviceMemory, Stream};

const NO_NCCL: &str = "NCCL was not found. Put a file or link named libnccl.so on the library path; the libnccl.so.2 \
    that `pip install nvidia-nccl-cu13` brings needs such a link";

/// Waits that are longer than this sleep between polls.
const SPIN: Duration = Duration::from_millis(20);
const NAP: Duration = Duration::from_micros(100);

/// The first fields of `ncclConfig_t`, which are all that it had in NCCL 2.14. Later versions read `size` bytes.
#[repr(C)]
struct Config {
    size: usize,
    magic: c_uint,
    version: c_uint,
    blocking: c_int,
}

/// What names a communicator before it exists. One rank makes it, and gets it to the others by any means.
pub type UniqueId = [u8; 128];

/// The other rank, and the bytes of some memory that go to it or come from it.
pub type Transfer<'a> = (usize, DeviceMemory<'a>, Range<u64>);

/// One rank of an NCCL communicator. After any error it is closed.
#[derive(Debug)]
pub struct Communicator {
    context: Arc<Context>,
    /// Null once it is closed.
    handle: ncclComm_t,
    stream: CUstream,
    /// What marks the end of each start that has not been waited for.
    ends: VecDeque<CUevent>,
    rank: usize,
    world: usize,
    timeout: Duration,
    /// For [`Self::gather`].
    gathered: DeviceBuffer,
}

// SAFETY: NCCL's communicators and the driver's streams and events may be used from any thread, one at a time.
unsafe impl Send for Communicator {}

fn require_nccl() -> Result<()> {
    // SAFETY: this loads NVIDIA's library, whose initialisers have no preconditions.
    let found = unsafe { libloading::Library::new("libnccl.so") };
    // It is kept, since cudarc is about to ask for it.
    found.map(std::mem::forget).map_err(|why| Error::Unavailable(format!("{NO_NCCL} ({why})")))
}

/// Whether what gave `status` has finished.
fn is_done(status: ncclResult_t) -> Result<bool> {
    if status == ncclSuccess || status == ncclInProgress {
        return Ok(status == ncclSuccess);
    }
    // SAFETY: both return a static C string, and the second does not use its communicator.
    let [kind, detail] = unsafe {
        [sys::ncclGetErrorString(status), sys::ncclGetLastError(ptr::null_mut())]
            .map(|text| CStr::from_ptr(text).to_string_lossy())
    };
    Err(Error::Peer(format!("NCCL: {kind}. {detail}")))
}

impl Communicator {
    /// A name for a new communicator. The process that makes it has to live until all ranks have joined.
    pub fn unique_id() -> Result<UniqueId> {
        require_nccl()?;
        let mut id = ncclUniqueId { internal: [0; 128] };
        // SAFETY: the pointer is to an id.
        is_done(unsafe { sys::ncclGetUniqueId(&mut id) }).map(|_| id.internal.map(|byte| byte as u8))
    }

    /// Joins the other ranks.
    pub fn new(backend: &CudaBackend, id: &UniqueId, rank: usize, world: usize, timeout: Duration) -> Result<Self> {
        Error::check_limit("the number of ranks", world as u64, c_int::MAX as u64)?;
        if rank >= world {
            return Err(Error::invalid("rank", rank, format!("one below {world}")));
        }
        require_nccl()?;
        let (context, gathered) = (backend.context.clone(), backend.allocate(0)?);
        let stream = context.run(|| stream::create(stream::StreamKind::NonBlocking))?;
        let (mut handle, ends) = (ptr::null_mut(), VecDeque::new());
        let mut this = Communicator { context, handle, stream, ends, rank, world, timeout, gathered };
        let mut config = Config {
            size: std::mem::offset_of!(Config, blocking) + 4,
            magic: 0xcafe_beef,
            version: 21400,
            blocking: 0,
        };
        let id = ncclUniqueId { internal: id.map(|byte| byte as _) };
        // SAFETY: NCCL copies the configuration's `size` bytes, and sets the handle before it returns.
        let status = this.context.run(|| unsafe {
            Ok(sys::ncclCommInitRankConfig(&mut handle, world as c_int, id, rank as c_int, (&raw mut config).cast()))
        });
        this.handle = handle;
        is_done(status.inspect_err(|_| this.abort())?).inspect_err(|_| this.abort())?;
        this.guard(|this| this.poll(None))?;
        Ok(this)
    }

    /// This rank.
    pub fn rank(&self) -> usize {
        self.rank
    }

    /// The number of ranks.
    pub fn world(&self) -> usize {
        self.world
    }

    /// Starts transfers, which follow the work that is on `after` now.
    ///
    /// # Safety
    /// Until [`Self::wait`] has returned for them, or the communicator is closed, their memory must stay allocated.
    pub unsafe fn start(&mut self, sends: &[Transfer], receives: &[Transfer], after: Stream) -> Result<()> {
        self.guard(|this| {
            for (peer, memory, bytes) in sends.iter().chain(receives) {
                Error::check_limit("a peer's rank", *peer as u64, this.world as u64 - 1)?;
                Error::check_limit("the start of a transfer", bytes.start, bytes.end)?;
                Error::check_limit("the end of a transfer", bytes.end, memory.bytes)?;
            }
            let (handle, stream) = (this.handle, this.stream.cast());
            let place = |(peer, memory, bytes): &Transfer| {
                ((memory.address + bytes.start) as *mut _, (bytes.end - bytes.start) as usize, *peer as c_int)
            };
            // SAFETY: the bytes are inside memory that the caller keeps. NCCL wants a group ended even if a call in it fails.
            this.launch(after, || unsafe {
                let mut statuses = vec![sys::ncclGroupStart()];
                for (data, count, peer) in sends.iter().map(place) {
                    statuses.push(sys::ncclSend(data, count, ncclUint8, peer, handle, stream));
                }
                for (data, count, peer) in receives.iter().map(place) {
                    statuses.push(sys::ncclRecv(data, count, ncclUint8, peer, handle, stream));
                }
                statuses.push(sys::ncclGroupEnd());
                statuses
            })
        })
    }

    /// Waits on the host for the earliest start that has not been waited for.
    pub fn wait(&mut self) -> Result<()> {
        self.guard(|this| {
            let Some(&end) = this.ends.front() else { return Ok(()) };
            this.poll(Some(end))?;
            this.ends.pop_front();
            // SAFETY: the event is owned, and is not used again.
            this.context.run(|| unsafe { event::destroy(end) })
        })
    }

    /// Every rank's `bytes`, which are equally many, in order. It first waits for all earlier transfers.
    pub fn gather(&mut self, bytes: &[u8]) -> Result<Vec<u8>> {
        self.guard(|this| {
            (0..this.ends.len()).try_for_each(|_| this.wait())?;
            let (each, all) = (bytes.len() as u64, (bytes.len() * this.world) as u64);
            if this.gathered.memory().bytes < all {
                this.gathered = DeviceBuffer::zeroed(&this.context, all)?;
            }
            this.gathered.write(this.rank as u64 * each, bytes)?;
            let (handle, stream, first) = (this.handle, this.stream.cast(), this.gathered.memory().address);
            let own = (first + this.rank as u64 * each) as *const _;
            // SAFETY: this is NCCL's form of gathering in place, in memory that lives as long as the communicator.
            let gather =
                || vec![unsafe { sys::ncclAllGather(own, first as *mut _, bytes.len(), ncclUint8, handle, stream) }];
            // The write may still be under way on the default stream.
            this.launch(Stream::DEFAULT, gather)?;
            this.wait()?;
            this.gathered.read(0, all)
        })
    }

    /// Makes NCCL calls whose kernels follow `after`, and marks their end.
    fn launch(&mut self, after: Stream, calls: impl FnOnce() -> Vec<ncclResult_t>) -> Result<()> {
        let mark = self.context.run(|| event::create(CUevent_flags::CU_EVENT_DISABLE_TIMING))?;
        self.ends.push_back(mark);
        // SAFETY: the event and both streams are live. A wait holds on to the record before it, so the event is free again.
        let statuses = self.context.run(|| unsafe {
            event::record(mark, after.0)?;
            stream::wait_event(self.stream, mark, CUevent_wait_flags::CU_EVENT_WAIT_DEFAULT).map(|()| calls())
        })?;
        statuses.into_iter().try_for_each(|status| is_done(status).map(drop))?;
        // Only once NCCL is no longer in progress are its kernels on the stream.
        self.poll(None)?;
        // SAFETY: as above.
        self.context.run(|| unsafe { event::record(mark, self.stream) })
    }

    /// Returns when NCCL has nothing in progress on the host, and `end` has passed.
    fn poll(&self, end: Option<CUevent>) -> Result<()> {
        let start = Instant::now();
        loop {
            // SAFETY: the communicator is open, and the event is live.
            let (asked, status, has_passed) = self.context.run(|| unsafe {
                let mut status = ncclSuccess;
                let asked = sys::ncclCommGetAsyncError(self.handle, &mut status);
                match end.map_or(Ok(()), |end| event::query(end)) {
                    Err(error) if error.0 == CUresult::CUDA_ERROR_NOT_READY => Ok((asked, status, false)),
                    passed => passed.map(|()| (asked, status, true)),
                }
            })?;
            if is_done(asked)? && is_done(status)? && has_passed {
                return Ok(());
            }
            if start.elapsed() > self.timeout {
                return Err(Error::Peer(format!("a peer of rank {} did not answer in {:?}", self.rank, self.timeout)));
            }
            if start.elapsed() > SPIN { std::thread::sleep(NAP) } else { std::thread::yield_now() }
        }
    }

    fn guard<T>(&mut self, work: impl FnOnce(&mut Self) -> Result<T>) -> Result<T> {
        if self.handle.is_null() {
            return Err(Error::Peer("this NCCL communicator was closed by an earlier error".into()));
        }
        work(self).inspect_err(|_| self.abort())
    }

    /// Ends NCCL's kernels, wherever they are.
    fn abort(&mut self) {
        let handle = std::mem::replace(&mut self.handle, ptr::null_mut());
        // SAFETY: the communicator is owned and not used again. NCCL ignores a null one.
        self.context.run(|| Ok(unsafe { sys::ncclCommAbort(handle) })).ok();
    }
}

impl Drop for Communicator {
    fn drop(&mut self) {
        // What has been sent may still be on its way, so a communicator that is at rest gets the time to flush it.
        let flush = |this: &mut Self| {
            // SAFETY: the communicator is open, and nothing is in progress.
            is_done(this.context.run(|| Ok(unsafe { sys::ncclCommFinalize(this.handle) }))?)?;
            this.poll(None)
        };
        if self.ends.is_empty() && self.guard(flush).is_ok() {
            // SAFETY: the communicator is finalised, and not used again.
            self.context.run(|| Ok(unsafe { sys::ncclCommDestroy(self.handle) })).ok();
        } else {
            self.abort();
        }
        // SAFETY: the events and the stream are owned, and NCCL has let go of them.
        let release =
            || unsafe { self.ends.drain(..).try_for_each(|end| event::destroy(end)).and(stream::destroy(self.stream)) };
        self.context.run(release).ok();
    }
}
