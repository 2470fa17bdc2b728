//! Context parallelism as pure functions: which rank holds which tokens, and what each sends and computes.
//!
//! Each rank's [`Request`] becomes the [`Job`] that all agree on. A job gives one rank's [`Program`] for a pass, which is
//! a list of kernels, copies and transfers. The `tilefold` crate and the Python package only execute programs.

mod agreement;
mod blocks;
mod builder;
mod calls;
mod job;
mod program;
mod rounds;
mod sharding;
mod states;
mod ulysses;

pub use agreement::{Documents, Request, decline};
pub use job::{Job, Pass};
pub use program::{Buffer, Message, Program, Rows, Step, View};
pub use sharding::{Llama3Slice, Scheme, Sharding};
