//! One table of cases, and one harness that holds any device and kernel family to the CPU reference.
//!
//! The tests and `tilefold check` both run it.

mod accuracy;
mod case;
mod harness;
mod inputs;
mod relayout;
mod sampled;
mod table;

pub use accuracy::{compare, tolerance};
pub use case::{Case, Fault};
pub use harness::{Outcome, Subject, judge, starting_memory};
pub use inputs::{Batch, Storage, descends, indices, mask, normal};
pub use sampled::{sampled_error, sampled_gradient_error};
pub use table::{Entry, property_cases, sample, table};

/// Why a result was not accepted.
pub type Failure = Box<dyn std::error::Error + Send + Sync>;
