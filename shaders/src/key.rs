//! Everything that a shader's text depends on.

use serde::Serialize;
use tilefold_core::plan::{Kernel, Launch, Operand, Variant};
use tilefold_core::{DType, Family, Tile};

use crate::{Abilities, Geometry};

/// A storage buffer of a shader. Bindings 0 and 1 are the params and the views, and these follow in order.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize)]
pub struct Binding {
    /// Whether it is declared `read_write`.
    pub writable: bool,
    /// Whether it is read through the workspace's binding, and so has none.
    pub stashed: bool,
    pub(crate) name: &'static str,
    pub(crate) dtype: DType,
    /// The bytes of an element.
    size: usize,
    index: usize,
    /// The array's element type.
    element: &'static str,
    /// How many elements of a row the kernel moves at a time, or 0 if it moves single ones.
    run: u32,
    /// Whether an array element is one such run.
    vectors: bool,
}

/// Identifies a shader.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Key {
    pub(crate) kernel: Kernel,
    /// The family that the shader belongs to. Kernels without a tile are all `core`.
    pub family: Family,
    pub(crate) variant: Variant,
    pub(crate) abilities: Abilities,
    /// `None` if the family cannot have the tile.
    pub(crate) geometry: Option<Geometry>,
    /// Its storage buffers.
    pub bindings: Vec<Binding>,
}

impl Key {
    /// The shader of a launch that was planned for `family`.
    pub fn new(launch: &Launch, family: Family, abilities: Abilities) -> Self {
        let (kernel, variant) = (launch.kernel, launch.variant);
        let tiled = variant.tile != Tile::default();
        let family = if tiled && !variant.plain { family } else { Family::Core };
        let streamed = variant.quantised.unwrap_or(launch.operands[0].dtype);
        let geometry = Geometry::new(family, &variant, &abilities).map(|geometry| geometry.for_dtype(streamed));
        let binding = |(index, operand): (usize, &Operand)| {
            let Operand { name, dtype, writable, wide, stashed, .. } = *operand;
            let feeds_matrices = family == Family::Matrix && ["q", "dout", "k", "v"].contains(&name);
            let joined = geometry.filter(|_| ["k", "v"].contains(&name)).map_or(1, |geometry| geometry.joined.max(1));
            let (run, size) = (if feeds_matrices { 8 } else { 4 * joined * u32::from(wide) }, dtype.size());
            let vectors = wide && variant.aligned;
            let element = match name {
                "records" => "Record",
                "items" => "Item",
                "workspace" | "statistics" => "vec4<u32>",
                "status" | "arrivals" => "atomic<u32>",
                _ if dtype == DType::I32 => "i32",
                _ if vectors => ["u32", "vec2<u32>", "vec4<u32>"][run as usize * size / 8],
                _ if writable && size < 4 => "atomic<u32>",
                _ => "u32",
            };
            Binding { writable, stashed, name, dtype, size, index, element, run, vectors }
        };
        let bindings = launch.operands.iter().enumerate().map(binding).collect();
        // WGSL always scales before it compares scores, so the scale's sign needs no shader of its own.
        Key { kernel, family, variant: Variant { unordered: false, ..variant }, abilities, geometry, bindings }
    }
}
