//! The transport between CUDA devices.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use super::{Message, Transport};
use crate::cuda::Stream;
use crate::cuda::nccl::{Communicator, Transfer, UniqueId};
use crate::{Device, Error, Result};

/// Ranks that NCCL joins. Transfers run on a stream of their own, beside the kernels.
#[derive(Debug)]
pub struct Nccl {
    /// It is dropped before the memory that it may be using.
    communicator: Communicator,
    /// The memory of each start that has not been waited for.
    held: VecDeque<[Vec<Message>; 2]>,
    device: Device,
}

impl Nccl {
    /// A name for a new group. One rank makes it, and gets it to the others by any means.
    pub fn unique_id() -> Result<UniqueId> {
        Communicator::unique_id()
    }

    /// Joins the other ranks. Neither this nor any later call waits longer than `timeout` for them.
    pub fn new(device: &Device, id: &UniqueId, rank: usize, world: usize, timeout: Duration) -> Result<Self> {
        let backend = device.as_cuda().ok_or_else(|| Error::Unsupported(format!("NCCL needs CUDA, not {device}")))?;
        let communicator = Communicator::new(backend, id, rank, world, timeout)?;
        Ok(Nccl { communicator, held: VecDeque::new(), device: device.clone() })
    }
}

fn transfers(messages: &[Message]) -> Vec<Transfer<'_>> {
    messages.iter().map(|message| (message.peer, message.tensor.cuda_memory(), message.bytes())).collect()
}

impl Transport for Nccl {
    fn rank(&self) -> usize {
        self.communicator.rank()
    }

    fn gather(&mut self, bytes: &[u8]) -> Result<Vec<u8>> {
        self.communicator.gather(bytes)
    }

    fn start(&mut self, sends: Vec<Message>, receives: Vec<Message>) -> Result<()> {
        if sends.iter().chain(&receives).any(|message| !Arc::ptr_eq(&message.tensor.device.0, &self.device.0)) {
            return Err(Error::invalid("transport", "one for another device", "one for the group's"));
        }
        // SAFETY: the messages are held until they have been waited for, and a failed start closes the communicator.
        unsafe { self.communicator.start(&transfers(&sends), &transfers(&receives), Stream::DEFAULT) }?;
        self.held.push_back([sends, receives]);
        Ok(())
    }

    fn wait(&mut self) -> Result<()> {
        self.communicator.wait().map(|()| drop(self.held.pop_front()))
    }
}
