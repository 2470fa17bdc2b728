//! A transport between the threads of one process.

use std::collections::VecDeque;
use std::sync::mpsc::{Receiver, RecvTimeoutError, Sender, channel};
use std::time::Duration;

use super::{Message, Transport};
use crate::{Error, Result};

/// Ranks that are threads, on any devices. Messages pass through host memory, so it is for tests and not for speed.
#[derive(Debug)]
pub struct Threads {
    rank: usize,
    timeout: Duration,
    outgoing: Vec<Sender<Vec<u8>>>,
    incoming: Vec<Receiver<Vec<u8>>>,
    /// What each start that has not been waited for receives.
    due: VecDeque<Vec<Message>>,
}

impl Threads {
    /// A transport for each of `world` ranks, in order. None waits longer than `timeout` for a message.
    pub fn group(world: usize, timeout: Duration) -> Vec<Self> {
        let member = |rank| Threads { rank, timeout, outgoing: vec![], incoming: vec![], due: VecDeque::new() };
        let mut members: Vec<Self> = (0..world).map(member).collect();
        for (from, to) in (0..world).flat_map(|from| (0..world).map(move |to| (from, to))) {
            let (sender, receiver) = channel();
            members[from].outgoing.push(sender);
            members[to].incoming.push(receiver);
        }
        members
    }

    fn send(&self, peer: usize, bytes: Vec<u8>) -> Result<()> {
        self.outgoing[peer].send(bytes).map_err(|_| left(peer))
    }

    fn receive(&self, peer: usize) -> Result<Vec<u8>> {
        self.incoming[peer].recv_timeout(self.timeout).map_err(|why| match why {
            RecvTimeoutError::Timeout => Error::Peer(format!("rank {peer} did not answer in {:?}", self.timeout)),
            RecvTimeoutError::Disconnected => left(peer),
        })
    }
}

fn left(peer: usize) -> Error {
    Error::Peer(format!("rank {peer} has left the group"))
}

impl Transport for Threads {
    fn rank(&self) -> usize {
        self.rank
    }

    fn gather(&mut self, bytes: &[u8]) -> Result<Vec<u8>> {
        let peers = 0..self.outgoing.len();
        peers.clone().try_for_each(|peer| self.send(peer, bytes.to_vec()))?;
        Ok(peers.map(|peer| self.receive(peer)).collect::<Result<Vec<_>>>()?.concat())
    }

    fn start(&mut self, sends: Vec<Message>, receives: Vec<Message>) -> Result<()> {
        self.due.push_back(receives);
        sends.iter().try_for_each(|message| self.send(message.peer(), message.read()?))
    }

    fn wait(&mut self) -> Result<()> {
        self.due.pop_front().iter().flatten().try_for_each(|message| message.write(self.receive(message.peer())?))
    }
}
