//! Everything that can go wrong, as values.

use std::fmt::Display;

use crate::Role;

/// A result whose error is tilefold's.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why a call was refused, or failed.
#[derive(Clone, Debug, PartialEq, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// A tensor or an option is not what the operation takes. Nothing was written.
    #[error("`{name}`: found {found}, expected {expected}")]
    Invalid {
        /// The tensor or option.
        name: &'static str,
        /// What the caller gave.
        found: String,
        /// What would have been right.
        expected: String,
    },
    /// A request is past a documented limit. Nothing was written.
    #[error("{what} is {found}, past the limit of {limit}")]
    Limit {
        /// The quantity that is too large.
        what: String,
        /// Its value.
        found: u64,
        /// The largest value that works.
        limit: u64,
    },
    /// The problem is valid, but this backend or kernel family cannot run it.
    #[error("{0}")]
    Unsupported(String),
    /// A driver, library or device is missing. The message says what to install.
    #[error("{0}")]
    Unavailable(String),
    /// A kernel met a bad length, page number or slot in device memory, and did not follow it.
    #[error("`{tensor}` is out of range or out of order at index {index}; that entry was skipped and its rows are NaN")]
    BadIndex {
        /// The tensor that holds the bad value.
        tensor: Role,
        /// The sequence; for `slot_mapping` the token, and for `page_copies` the pair.
        index: u32,
    },
    /// A [`PagePool`](crate::PagePool) has too few free pages. It is as it was before the call.
    #[error("the page pool is full: {needed} more pages are needed and {free} are free")]
    PoolFull {
        /// Pages that the call needed.
        needed: usize,
        /// Pages that are free.
        free: usize,
    },
    /// The device has too little memory.
    #[error("out of device memory: {0}")]
    OutOfMemory(String),
    /// The device was lost, or its driver or compiler failed.
    #[error("device error: {0}")]
    Device(String),
    /// Another rank of a context-parallel call refused its part, left, or did not answer in time.
    #[error("{0}")]
    Peer(String),
}

impl Error {
    /// The error for a kernel family that is not among a device's.
    pub fn lacks_family(families: &[crate::Family], wanted: crate::Family) -> Self {
        let known: Vec<_> = families.iter().map(|family| format!("`{family}`")).collect();
        Error::Unsupported(format!("this device has the kernels {}, not `{wanted}`", known.join(" and ")))
    }

    /// An [`Error::Invalid`].
    pub fn invalid(name: &'static str, found: impl Display, expected: impl Display) -> Self {
        Error::Invalid { name, found: found.to_string(), expected: expected.to_string() }
    }

    /// Refuses a `found` above `limit`.
    pub fn check_limit(what: impl Display, found: u64, limit: u64) -> Result<()> {
        if found > limit { Err(Error::Limit { what: what.to_string(), found, limit }) } else { Ok(()) }
    }
}

/// The device words in which kernels report bad indices: one per tensor of [`Status::TENSORS`], holding 0 or the
/// bitwise complement of the first bad index.
#[derive(Clone, Copy, Default, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(C)]
pub struct Status([u32; Status::TENSORS.len()]);

impl Status {
    /// The tensor that each word speaks of.
    pub const TENSORS: [Role; 9] = [
        Role::CuSeqlensQ,
        Role::CuSeqlensK,
        Role::CacheSeqlens,
        Role::CacheBatchIdx,
        Role::CacheLeftpad,
        Role::BlockTable,
        Role::SlotMapping,
        Role::PageCopies,
        Role::PrefixLens,
    ];

    /// The words that were read back from a device.
    ///
    /// # Panics
    /// If `bytes` is not as long as a status.
    pub fn from_bytes(bytes: &[u8]) -> Self {
        bytemuck::pod_read_unaligned(bytes)
    }

    /// The first report, as an error.
    pub fn into_result(self) -> Result<()> {
        match self.0.into_iter().zip(Self::TENSORS).find(|(word, _)| *word != 0) {
            Some((word, tensor)) => Err(Error::BadIndex { tensor, index: !word }),
            None => Ok(()),
        }
    }
}
