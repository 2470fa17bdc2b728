//! The structs and constants that the host and both kernel languages share. Each backend declares them from here.

use super::{BIAS_TILE, MOST_OPERANDS};
use crate::Status;

/// A member of a shared struct: its name, and `u32`, `i32` or `f32`.
pub type Field = (&'static str, &'static str);

macro_rules! shared_struct {
    ($(#[$meta:meta])* $visibility:vis struct $name:ident { $($(#[$doc:meta])* $field:ident: $type:ident,)* }) => {
        $(#[$meta])*
        #[derive(Clone, Copy, Debug, Default, bytemuck::Pod, bytemuck::Zeroable)]
        #[repr(C)]
        $visibility struct $name { $($(#[$doc])* pub(super) $field: $type,)* }

        impl $name {
            const FIELDS: &[Field] = &[$((stringify!($field), stringify!($type)),)*];
        }
    };
}

shared_struct! {
    /// The scalar arguments of every kernel.
    ///
    /// A launch covers a region of the problem. Kernels keep the whole problem's coordinates.
    pub struct Params {
        /// Sequences.
        batch: i32,
        /// Whether the sequences are packed.
        packed: u32,
        /// Queries of a dense sequence, or of all packed ones.
        queries: i32,
        /// The most keys that a sequence can have.
        keys: i32,
        /// Query heads for each KV head.
        heads_per_kv: i32,
        /// A query at position p sees keys `p - left ..= p + right`.
        left: i32,
        right: i32,
        /// Added to every position.
        shift: i32,
        bottom_right: u32,
        scale: f32,
        softcap: f32,
        /// NaN, which WGSL cannot spell.
        nan: f32,
        /// A probability is dropped when its hash is below this.
        dropout_threshold: u32,
        dropout_scale: f32,
        seed_low: u32,
        seed_high: u32,
        /// Whether those two are not the seed but its address.
        seed_in_memory: u32,
        query_offset: i32,
        key_offset: i32,
        head_offset: i32,

        /// The region: sequences, tokens, heads, and the query heads ("members") of each KV head.
        first_batch: i32,
        batches: i32,
        first_token: i32,
        tokens: i32,
        first_head: i32,
        heads: i32,
        first_member: i32,
        members: i32,
        /// The part of the key tensors that is bound: a range of their first axis, and one of their second.
        first_key_batch: i32,
        key_batches: i32,
        first_key_row: i32,
        key_rows: i32,
        /// Which of how many such parts this is.
        cut: i32,
        cuts: i32,
        /// The work index of the launch's first workgroup.
        first_work: i32,

        /// Rows that each token has in a tile.
        group: i32,
        /// `n / group` is `(2 * n * group_magic) >> (32 + group_shift)`.
        group_magic: u32,
        group_shift: u32,
        tile_rows: i32,
        tile_keys: i32,
        /// Into how many parts each tile's keys are split. In a list, 0 leaves that to the schedule.
        parts: i32,
        /// How many pairs of a sequence and a KV head run side by side, so that their keys share the L2 cache.
        section: i32,
        /// Whether masked arithmetic is used on every tile, so that a row's bits do not depend on its neighbours.
        invariant: u32,
        /// Whether the blocks of a fused backward pass take turns at dQ.
        deterministic: u32,

        /// The length of the work list.
        capacity: i32,
        /// How many items fill the device once, and how many such waves splitting may aim for.
        wave: i32,
        waves: i32,
        /// The fewest tiles of keys that are worth a part.
        part_tiles: i32,
        /// The list takes only sequences whose rows number between these two.
        least_rows: i32,
        most_rows: i32,
        /// Whether to look for shared prefixes.
        sharing: u32,

        /// Appended tokens of a dense sequence, or of all packed ones.
        new_tokens: i32,
        page_size: i32,
        /// The length of the cache's first axis, and the shape of the block table or of the unpaged cache.
        pool: i32,
        cache_rows: i32,
        table_width: i32,
        /// The shape of the rotary tables.
        rotary_positions: i32,
        rotary_pairs: i32,
        rotary_interleaved: u32,
        /// Whether query i is rotated to the cache's length plus i, and not to the length itself.
        rotary_advances: u32,

        /// Where the parts of the workspace start, in units of 16 bytes.
        items_at: u32,
        pages_at: u32,
        states_at: u32,
        partials_at: u32,
        /// One unit for each workgroup: whether it declined its tile.
        flags_at: u32,

        /// The length of a chunk of positions.
        chunk: i32,
        /// The most queries and keys that the bias and the mask have room for.
        covered_queries: i32,
        covered_keys: i32,
        /// The mask as bits: where they start, their shape, the words of a row, and what one of them stands for.
        mask_at: u32,
        mask_batches: i32,
        mask_heads: i32,
        mask_rows: i32,
        mask_columns: i32,
        mask_words: i32,
        block_queries: i32,
        block_keys: i32,
        /// The mask's survey: where it starts, its tiles of rows, and how many pairs of words each of those has. A pair has
        /// two bits for each of 32 tiles of keys: whether the mask shows any of it, and whether it shows all.
        survey_at: u32,
        survey_rows: i32,
        survey_words: i32,
        /// Which of a bias's batch, heads and queries its gradient is summed over, as bits 0 to 2.
        summed: u32,
        /// Query heads.
        all_heads: i32,
    }
}

/// By their bits, since one member is NaN.
impl PartialEq for Params {
    fn eq(&self, other: &Self) -> bool {
        bytemuck::bytes_of(self) == bytemuck::bytes_of(other)
    }
}

impl Params {
    /// Has a kernel that can follow pointers read its dropout seed from the 8 bytes at `address`.
    pub fn read_seed_at(&mut self, address: u64) {
        (self.seed_low, self.seed_high, self.seed_in_memory) = (address as u32, (address >> 32) as u32, 1);
    }
}

shared_struct! {
    /// What the schedule knows of a sequence, of the padding before or after the packed ones, or of a shared prefix.
    pub(super) struct Record {
        sequence: i32,
        /// Its first row of `q`, and how many it has.
        token: i32,
        tokens: i32,
        /// Its first query's position.
        position: i32,
        /// Key j lies at `[key_batch, key_origin + j]`, and exists for `key_begin <= j < key_end`.
        key_batch: i32,
        key_origin: i32,
        key_begin: i32,
        key_end: i32,
        /// Its first row of the new tokens, and where in the cache that goes.
        new_token: i32,
        cached: i32,
        flags: u32,
        parts: i32,
        /// How many items of each class, and how many rows of partial results, earlier records have.
        merged_before: i32,
        heavy_before: i32,
        light_before: i32,
        slots_before: i32,
        /// The record of its shared prefix, or 0.
        prefix: i32,
        /// Whether it needs a page that is not in the pool.
        bad_page: u32,
        /// How many first pages it has in common with the sequence before it.
        common_pages: i32,
    }
}

shared_struct! {
    /// One workgroup's work: a tile of rows and a range of keys. A row is a token and a member, members fastest.
    pub(super) struct Item {
        sequence: i32,
        /// The first row's token and member.
        token: i32,
        member: i32,
        rows: i32,
        /// The first token's position among the keys, and its index in its sequence.
        position: i32,
        index: i32,
        key_batch: i32,
        key_origin: i32,
        key_begin: i32,
        key_end: i32,
        part: i32,
        parts: i32,
        /// Row r of part p leaves its partial result in `slot + p * slot_step + r`.
        slot: i32,
        slot_step: i32,
        flags: u32,
        head: i32,
        /// The shared prefix's first slot, parts and rows, and which of those rows is this tile's first.
        prefix_slot: i32,
        prefix_parts: i32,
        prefix_rows: i32,
        prefix_row: i32,
    }
}

/// The shared structs, by name.
pub const STRUCTS: [(&str, &[Field]); 3] =
    [("Params", Params::FIELDS), ("Record", Record::FIELDS), ("Item", Item::FIELDS)];

/// The shared `u32` constants, by name: the flags of records and items, and each tensor's word of the [`Status`].
pub fn constants() -> Vec<(String, u32)> {
    // BAD rows come out NaN. MERGED items leave partial results. PREFIX items are merged by their sharers. HELPED
    // items take in one partial result themselves.
    // From ANCHOR_SHIFT on, the flags hold the key at which a sequence's chunks start, or its bidirectional prefix ends.
    let flags = [("BAD", 1), ("MERGED", 2), ("PREFIX", 4), ("HELPED", 8), ("ANCHOR_SHIFT", 4)];
    let sizes = [("BIAS_TILE", BIAS_TILE), ("MOST_OPERANDS", MOST_OPERANDS as u32)];
    let flags = flags.into_iter().chain(sizes).map(|(name, bit)| (name.to_string(), bit));
    let words =
        Status::TENSORS.iter().zip(0..).map(|(role, word)| (format!("IN_{}", role.name().to_uppercase()), word));
    flags.chain(words).collect()
}
