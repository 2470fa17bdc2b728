//! What carries bytes between ranks.

use std::ops::Range;
use std::sync::Arc;

use crate::{Error, HostTensor, Layout, Result, Tensor};

/// One rank's link to the others.
///
/// No method may wait for a peer without a time-out. After an error the transport is dropped.
pub trait Transport: Send {
    /// This rank.
    fn rank(&self) -> usize;

    /// Every rank's `bytes`, which are equally many, in the ranks' order.
    fn gather(&mut self, bytes: &[u8]) -> Result<Vec<u8>>;

    /// Starts transfers, which follow the work that the device has been given, and does not wait for any peer to take
    /// them. Messages between two ranks pair up in the order in which they are started.
    fn start(&mut self, sends: Vec<Message>, receives: Vec<Message>) -> Result<()>;

    /// Returns when the earliest `start` that has not been waited for has finished with its memory.
    fn wait(&mut self) -> Result<()>;
}

/// Contiguous device memory that goes to another rank, or comes from it.
#[derive(Clone, Debug)]
pub struct Message {
    pub(super) peer: usize,
    pub(super) tensor: Tensor,
}

impl Message {
    /// The other rank.
    pub fn peer(&self) -> usize {
        self.peer
    }

    /// The memory.
    pub fn tensor(&self) -> &Tensor {
        &self.tensor
    }

    /// Where it lies in the tensor's buffer.
    pub fn bytes(&self) -> Range<u64> {
        let layout = self.tensor.layout();
        (layout.offset() * layout.dtype().size()) as u64..layout.bytes()
    }

    /// Waits for the device, and copies the message to the host.
    pub fn read(&self) -> Result<Vec<u8>> {
        Ok(Arc::unwrap_or_clone(self.tensor.read()?.memory().clone()))
    }

    /// Fills the message from the host.
    pub fn write(&self, data: Vec<u8>) -> Result<()> {
        let (layout, bytes) = (self.tensor.layout(), self.bytes());
        if data.len() as u64 != bytes.end - bytes.start {
            let sizes = format!("{} bytes where {} were due", data.len(), bytes.end - bytes.start);
            return Err(Error::Peer(format!("rank {} sent {sizes}", self.peer)));
        }
        // wgpu writes whole words.
        if self.tensor.as_wgpu().is_none() || bytes.start % 4 + bytes.end % 4 == 0 {
            return self.tensor.write_bytes(bytes.start, &data);
        }
        let data = HostTensor::from_bytes(Layout::contiguous(layout.dtype(), layout.shape()), data)?;
        super::moves::edit(&self.tensor, |host| host.assign(data.values()))
    }
}
