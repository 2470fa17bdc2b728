//! The part of tilefold that needs no GPU.
//!
//! A caller's [`Tensors`] and [`Options`] become a validated [`Problem`]. A [`Backend`] turns that into a plan, with
//! the pure functions in [`plan`], and enqueues it. The [`reference`](mod@reference) says what the answer must be.

mod backend;
mod dtype;
mod error;
mod host;
mod layout;
mod options;
mod pages;
pub mod parallel;
pub mod plan;
mod problem;
pub mod reference;
mod tensors;
mod tile;

pub use backend::{Backend, Choice, Stage};
pub use dtype::{DType, Element};
pub use error::{Error, Result, Status};
pub use float8::F8E4M3;
pub use host::HostTensor;
pub use layout::Layout;
pub use options::{Alignment, Dropout, Family, Offsets, Options, Window};
pub use pages::{PageCopy, PagePool, SequenceId};
pub use problem::{Addressing, MAX_HEAD_DIM, MAX_KEY_DIM, MAX_ROWS, Operation, Problem, Shape};
pub use tensors::{Role, Tensors};
pub use tile::Tile;
