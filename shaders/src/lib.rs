//! tilefold's WGSL kernels, and the renderer that specialises them.
//!
//! Templates do includes, types and unrolling only. A line that starts with `#` is a template statement.

mod geometry;
mod key;
mod render;

pub use geometry::{Abilities, Geometry, Subgroups};
pub use key::{Binding, Key};

/// A shader that leaves 100,000 in its one storage word, unless the driver cuts loops short.
pub const LOOP_PROBE: &str = include_str!("../wgsl/loop_probe.wgsl");
