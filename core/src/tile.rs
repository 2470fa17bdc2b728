//! The shape of one workgroup's work.

use std::{fmt, str::FromStr};

use serde::Serialize;

use crate::{Error, Result};

/// How a workgroup divides its tile among groups of threads. A group is a warp in `mma` and `hopper`, a subgroup in
/// `matrix`, and the few threads that share some rows in `core`.
///
/// As text it is the seven fields in order, such as `4x32,1x64,2,64,2`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize)]
pub struct Tile {
    /// Groups that own different rows.
    pub row_groups: u32,
    /// Rows that one group owns.
    pub group_rows: u32,
    /// Groups that own the same rows and take different keys.
    pub key_groups: u32,
    /// Keys that the workgroup takes at a time.
    pub keys: u32,
    /// On CUDA, tiles of keys held in shared memory at once; in `matrix`, steps whose products are held at once.
    pub stages: u32,
    /// In `mma` and `matrix`, keys per sweep of the first product; in `core`, the most elements of a row that one
    /// thread holds; in `hopper`, tiles of rows held in shared memory at once.
    pub step: u32,
    /// Workgroups that are expected to share a multiprocessor.
    pub resident: u32,
}

impl Tile {
    /// A tile from its fields in order, for tables.
    pub const fn new(rows: [u32; 2], keys: [u32; 2], stages: u32, step: u32, resident: u32) -> Self {
        Tile { row_groups: rows[0], group_rows: rows[1], key_groups: keys[0], keys: keys[1], stages, step, resident }
    }

    /// Rows in the whole tile.
    pub const fn rows(&self) -> u32 {
        self.row_groups * self.group_rows
    }

    /// Whether every field is in the range that any family could take.
    pub fn is_plausible(&self) -> bool {
        let Tile { row_groups, group_rows, key_groups, keys, stages, step, resident } = *self;
        [row_groups, group_rows, key_groups, keys, stages, step, resident].iter().all(|field| (1..=256).contains(field))
    }
}

impl fmt::Display for Tile {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let Tile { row_groups, group_rows, key_groups, keys, stages, step, resident } = self;
        write!(f, "{row_groups}x{group_rows},{key_groups}x{keys},{stages},{step},{resident}")
    }
}

impl FromStr for Tile {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        match text.split(['x', ',']).map(str::parse).collect::<Result<Vec<u32>, _>>().as_deref() {
            Ok(&[a, b, c, d, stages, step, resident]) => Ok(Tile::new([a, b], [c, d], stages, step, resident)),
            _ => Err(Error::invalid("tile", text, "seven numbers, as in 4x32,1x64,2,64,2")),
        }
    }
}
