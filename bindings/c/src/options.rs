//! The options struct, which callers built against older and newer headers can both pass.
//!
//! To add an option, append fields whose zero is the default, and leave no padding.

use std::ffi::c_char;

use tilefold::{Alignment, Dropout, Error, Offsets, Options, Result, Window};

use crate::pointers::{borrow, slice, text};

/// Where the queries stand among the keys: one of the `TILEFOLD_ALIGN_` constants.
pub type tilefold_alignment = u32;
/// The last query stands at the last key, as in flash-attn.
pub const TILEFOLD_ALIGN_BOTTOM_RIGHT: tilefold_alignment = 0;
/// The first query stands at the first key, as with PyTorch's `is_causal`.
pub const TILEFOLD_ALIGN_TOP_LEFT: tilefold_alignment = 1;

/// The struct's size in the first version, and a size that no version will reach.
const SIZES: std::ops::RangeInclusive<usize> = 112 + size_of::<usize>()..=4096;

/// How to attend. Zero is every field's default, so start from `{.size = sizeof(tilefold_options)}`. A flag is on unless
/// it is 0. Later versions only append fields.
#[derive(Default)]
#[repr(C)]
pub struct tilefold_options {
    /// `sizeof(tilefold_options)`.
    pub size: u32,
    /// Whether a query sees no key after its own position.
    pub causal: u32,
    /// Where the queries stand among the keys.
    pub alignment: tilefold_alignment,
    /// Whether `scale` is given. The default is 1 / sqrt(head dimension).
    pub has_scale: u32,
    /// What multiplies q.k.
    pub scale: f32,
    /// Whether `window_left` and `window_right` are given.
    pub has_window: u32,
    /// How many earlier keys a query sees, or -1 for all.
    pub window_left: i32,
    /// How many later keys a query sees, or -1 for all.
    pub window_right: i32,
    /// A cap c that turns each score s into c * tanh(s / c), or 0 for none.
    pub softcap: f32,
    /// The chance that a probability is dropped.
    pub dropout_probability: f32,
    /// Give the backward pass the forward call's seed.
    pub dropout_seed: u64,
    /// Added to each query's position, where the call is part of a longer sequence. Use `TILEFOLD_ALIGN_TOP_LEFT`.
    pub query_offset: u32,
    /// Added to each key's index.
    pub key_offset: u32,
    /// Added to each head's index, for dropout.
    pub head_offset: u32,
    /// Whether rotary embedding pairs neighbouring elements, and not those half the rotary dimension apart.
    pub rotary_interleaved: u32,
    /// Whether a sequence's bits must depend neither on its batch-mates nor on how its prompt was chunked.
    pub batch_invariant: u32,
    /// Whether the backward pass must give the same bits every time.
    pub deterministic: u32,
    /// Whether the backward pass adds to f32 gradients instead of overwriting them.
    pub accumulate: u32,
    /// Whether neighbouring sequences that start with the same pages read those pages once.
    pub shared_prefix: u32,
    /// The most queries that a packed sequence is expected to have, or 0. A wrong value only costs time.
    pub max_query_len: u32,
    /// The most keys that a sequence is expected to have, or 0. A wrong value only costs time.
    pub max_key_len: u32,
    /// Into how many parts to split each sequence's keys, or 0 to let the planner pick.
    pub splits: u32,
    /// The length of the chunks within which queries see keys, as in Llama 4, or 0 for none.
    pub chunk: u32,
    /// The queries that one entry of a "block_mask" stands for.
    pub block_queries: u32,
    /// The keys that it stands for: a multiple of 16.
    pub block_keys: u32,
    /// For a cache without "v_cache": how many of each key's first elements are also its value, as in DeepSeek's MLA.
    pub latent: u32,
    /// Must be 0.
    pub reserved: u32,
    /// The kernel family to use, such as "mma", or null to let the device pick.
    pub kernels: *const c_char,
}

/// # Safety
/// `options` is null, or points to as many bytes as its `size` says, with `kernels` null or a C string.
pub(crate) unsafe fn read(options: *const tilefold_options) -> Result<Options> {
    if options.is_null() {
        return Ok(Options::default());
    }
    // SAFETY: every version starts with its size.
    let size = *unsafe { borrow("options", options.cast::<u32>()) }? as usize;
    if !SIZES.contains(&size) {
        return Err(Error::invalid("options", format!("a size of {size}"), "sizeof(tilefold_options)"));
    }
    // SAFETY: the caller's promise.
    let bytes = unsafe { slice("options", options.cast::<u8>(), size) }?;
    let (known, newer) = bytes.split_at(size.min(size_of::<tilefold_options>()));
    let mut given = tilefold_options::default();
    // SAFETY: the bytes fit, and every field is valid with any bits.
    unsafe { (&raw mut given).cast::<u8>().copy_from(known.as_ptr(), known.len()) };
    if given.reserved != 0 || newer.iter().any(|&byte| byte != 0) {
        let version = env!("CARGO_PKG_VERSION");
        return Err(Error::Unsupported(format!(
            "an option is set that tilefold {version} lacks; link a later version"
        )));
    }
    // SAFETY: the caller's promise.
    let kernels = (!given.kernels.is_null()).then(|| unsafe { text("kernels", given.kernels) }?.parse()).transpose()?;
    Ok(Options { kernels, ..translate(&given)? })
}

fn translate(given: &tilefold_options) -> Result<Options> {
    // A value whose flag was forgotten must not be ignored.
    let flagged = |name, flag: u32, is_set: bool| match flag {
        0 if is_set => Err(Error::invalid(name, "0 beside a value", "1, so that the value is used")),
        _ => Ok(flag != 0),
    };
    let has_scale = flagged("has_scale", given.has_scale, given.scale != 0.0)?;
    let has_window = flagged("has_window", given.has_window, given.window_left > 0 || given.window_right > 0)?;
    let side = |name, keys: i32| match keys {
        ..-1 => Err(Error::invalid(name, keys, "at least 0, or -1 for no bound")),
        _ => Ok(u32::try_from(keys).ok().filter(|_| has_window)),
    };
    let alignment = match given.alignment {
        TILEFOLD_ALIGN_BOTTOM_RIGHT => Alignment::BottomRight,
        TILEFOLD_ALIGN_TOP_LEFT => Alignment::TopLeft,
        other => return Err(Error::invalid("alignment", other, "a TILEFOLD_ALIGN_ constant")),
    };
    let dropout = Dropout { probability: given.dropout_probability, seed: given.dropout_seed };
    let nonzero = |count: u32| (count != 0).then_some(count);
    Ok(Options {
        scale: has_scale.then_some(given.scale),
        causal: given.causal != 0,
        alignment,
        window: Window {
            left: side("window_left", given.window_left)?,
            right: side("window_right", given.window_right)?,
        },
        chunk: nonzero(given.chunk),
        block_size: Some([given.block_queries, given.block_keys]).filter(|&size| size != [0, 0]),
        latent: nonzero(given.latent),
        softcap: (given.softcap != 0.0).then_some(given.softcap),
        dropout: (dropout.probability != 0.0).then_some(dropout),
        offsets: Offsets { query: given.query_offset, key: given.key_offset, head: given.head_offset },
        rotary_interleaved: given.rotary_interleaved != 0,
        batch_invariant: given.batch_invariant != 0,
        deterministic: given.deterministic != 0,
        accumulate: given.accumulate != 0,
        shared_prefix: given.shared_prefix != 0,
        max_query_len: nonzero(given.max_query_len).map(|count| count as usize),
        max_key_len: nonzero(given.max_key_len).map(|count| count as usize),
        splits: nonzero(given.splits),
        ..Options::default()
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_field_sets_its_own_option() {
        type Change = (fn(&mut tilefold_options), fn(&mut Options));
        let changes: [Change; _] = [
            (|_| {}, |_| {}),
            (|c| c.causal = 2, |o| o.causal = true),
            (|c| c.alignment = TILEFOLD_ALIGN_TOP_LEFT, |o| o.alignment = Alignment::TopLeft),
            (|c| c.has_scale = 1, |o| o.scale = Some(0.0)),
            (|c| (c.has_window, c.window_right) = (1, -1), |o| o.window.left = Some(0)),
            (|c| (c.has_window, c.window_left, c.window_right) = (1, -1, 7), |o| o.window.right = Some(7)),
            (|c| (c.window_left, c.window_right) = (-1, -1), |_| {}),
            (|c| c.softcap = 30.0, |o| o.softcap = Some(30.0)),
            (
                |c| (c.dropout_probability, c.dropout_seed) = (0.5, 1 << 40),
                |o| o.dropout = Some(Dropout { probability: 0.5, seed: 1 << 40 }),
            ),
            (|c| c.query_offset = 3, |o| o.offsets.query = 3),
            (|c| c.key_offset = 3, |o| o.offsets.key = 3),
            (|c| c.head_offset = 3, |o| o.offsets.head = 3),
            (|c| c.rotary_interleaved = 1, |o| o.rotary_interleaved = true),
            (|c| c.batch_invariant = 1, |o| o.batch_invariant = true),
            (|c| c.deterministic = 1, |o| o.deterministic = true),
            (|c| c.accumulate = 1, |o| o.accumulate = true),
            (|c| c.shared_prefix = 1, |o| o.shared_prefix = true),
            (|c| c.max_query_len = 3, |o| o.max_query_len = Some(3)),
            (|c| c.max_key_len = 3, |o| o.max_key_len = Some(3)),
            (|c| c.splits = 3, |o| o.splits = Some(3)),
            (|c| c.chunk = 3, |o| o.chunk = Some(3)),
            (|c| (c.block_queries, c.block_keys) = (3, 16), |o| o.block_size = Some([3, 16])),
            (|c| c.latent = 3, |o| o.latent = Some(3)),
            (|c| c.kernels = c"mma".as_ptr(), |o| o.kernels = Some(tilefold::Family::Mma)),
        ];
        for (in_c, in_rust) in changes {
            let mut given = tilefold_options { size: size_of::<tilefold_options>() as u32, ..Default::default() };
            let mut wanted = Options::default();
            in_c(&mut given);
            in_rust(&mut wanted);
            // SAFETY: the struct has its own size.
            assert_eq!(unsafe { read(&given) }, Ok(wanted));
        }
    }
}
