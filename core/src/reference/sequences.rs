//! Which rows and keys belong to each sequence.

use std::ops::Range;

use crate::{Alignment, Error, HostTensor, Layout, MAX_ROWS, Options, Problem, Result, Role, Tensors};

/// One sequence of an attention call.
#[derive(Clone, Debug)]
pub struct Sequence {
    /// Its queries, counted through the whole batch.
    pub queries: Range<usize>,
    /// Its first query's position among its keys.
    pub(super) position: i64,
    /// Where each key lies on the first two axes of its tensor, or on the first alone when packed. A key in a page
    /// that no query reaches has no place.
    pub(super) keys: Vec<Option<[usize; 2]>>,
    /// The tokens that it appends, counted through the whole batch. They become its last keys.
    pub(super) appended: Range<usize>,
    /// Slots of its cache that were in use before the call.
    pub(super) cached: usize,
    /// Slots of its cache before its first key.
    pub(super) pad: usize,
    /// Its first keys, which the queries before them see too.
    pub(super) prefix: usize,
}

/// The most queries and keys that the bias and the mask have room for.
fn covered(problem: &Problem) -> [usize; 2] {
    let room = |(role, layout): (Role, &Layout)| {
        let (keys, queries) = (layout.shape()[layout.shape().len() - 1], layout.shape().iter().rev().nth(1));
        let block = problem.options().block_size.filter(|_| role == Role::BlockMask).unwrap_or([1, 1]);
        let queries = queries.filter(|&&rows| rows != 1).map_or(MAX_ROWS, |rows| rows * block[0] as usize);
        if role == Role::TreeMask { [keys, MAX_ROWS] } else { [queries, keys * block[1] as usize] }
    };
    let tensors = problem.layouts().iter().filter(|(role, _)| *role == Role::Bias || Role::MASKS.contains(role));
    tensors.map(room).fold([MAX_ROWS; 2], |a, b| [a[0].min(b[0]), a[1].min(b[1])])
}

/// The chunk that a position lies in.
pub(super) fn chunk_of(options: &Options, position: i64) -> Option<i64> {
    options.chunk.map(|length| (position + i64::from(options.offsets.key)).div_euclid(length.into()))
}

fn entry(role: Role, index: usize, value: f64, range: Range<usize>) -> Result<usize> {
    if value < range.start as f64 || value >= range.end as f64 {
        let expected = format!("at least {} and below {}", range.start, range.end);
        return Err(Error::invalid(role.name(), format!("{value} for sequence {index}"), expected));
    }
    Ok(value as usize)
}

/// Each sequence's rows of a tensor that has `tokens` in all if packed, or in each sequence if not.
fn ranges(tensors: &Tensors<HostTensor>, role: Role, batch: usize, tokens: usize) -> Result<Vec<Range<usize>>> {
    let Some(boundaries) = tensors.get(role) else {
        return Ok((0..batch).map(|b| b * tokens..(b + 1) * tokens).collect());
    };
    let boundaries: Vec<f64> = boundaries.values().collect();
    let range = |b: usize| {
        let start = entry(role, b, boundaries[b], 0..tokens + 1)?;
        Ok(start..entry(role, b, boundaries[b + 1], start..tokens + 1)?)
    };
    (0..batch).map(range).collect()
}

pub(super) fn read(problem: &Problem, tensors: &Tensors<HostTensor>) -> Result<Vec<Sequence>> {
    let (shape, options) = (problem.shape(), problem.options());
    let queries = ranges(tensors, Role::CuSeqlensQ, shape.batch, shape.queries)?;
    let tokens = tensors.get(Role::K).map_or(0, |k| k.shape()[usize::from(!shape.packed)]);
    let keys = match tensors.has(Role::K) && shape.packed && !tensors.has(Role::CuSeqlensK) {
        true => queries.clone(),
        false => ranges(tensors, Role::CuSeqlensK, shape.batch, tokens)?,
    };
    let column = |role: Role| tensors.get(role).map(|tensor| tensor.values().collect::<Vec<_>>());
    let (lengths, rows, pads) = (column(Role::CacheSeqlens), column(Role::CacheBatchIdx), column(Role::CacheLeftpad));
    let (prefixes, [most_queries, most_keys]) = (column(Role::PrefixLens), covered(problem));
    let sequence = |(b, (queries, keys)): (usize, (Range<usize>, Range<usize>))| {
        let prefix = prefixes.as_ref().map_or(Ok(0), |all| entry(Role::PrefixLens, b, all[b], 0..1 << 31))?;
        let held = lengths.as_ref().map_or(0.0, |lengths| lengths[b]) + keys.len() as f64;
        let of_keys = if lengths.is_some() { Role::CacheSeqlens } else { Role::CuSeqlensK };
        for (role, count, most) in [(Role::CuSeqlensQ, queries.len() as f64, most_queries), (of_keys, held, most_keys)]
        {
            if count > most as f64 && most < MAX_ROWS {
                let expected = format!("at most {most}, which is all that the mask or the bias has room for");
                return Err(Error::invalid(role.name(), format!("{count} tokens in sequence {b}"), expected));
            }
        }
        let first_position = |keys: usize| {
            let ahead = if options.alignment == Alignment::TopLeft { 0 } else { keys as i64 - queries.len() as i64 };
            ahead + i64::from(options.offsets.query) - i64::from(options.offsets.key)
        };
        let Some(lengths) = &lengths else {
            let place = |row: usize| Some(if shape.packed { [0, row] } else { [b, row - b * tokens] });
            let position = first_position(keys.len());
            let keys = keys.map(place).collect();
            return Ok(Sequence { queries, position, keys, appended: 0..0, cached: 0, pad: 0, prefix });
        };
        let (cache, table) = (tensors.require(Role::KCache)?.shape(), tensors.get(Role::BlockTable));
        let cached = entry(Role::CacheSeqlens, b, lengths[b], 0..(shape.keys + 1).saturating_sub(keys.len()))?;
        if let Some(cos) = tensors.get(Role::RotaryCos) {
            let turned = keys.len().max(if super::cache::queries_advance(options) { queries.len() } else { 1 });
            entry(Role::CacheSeqlens, b, lengths[b], 0..(cos.shape()[0] + 1).saturating_sub(turned))?;
        }
        let pad = pads.as_ref().map_or(Ok(0), |pads| entry(Role::CacheLeftpad, b, pads[b], 0..cached + 1))?;
        let choices = 0..table.map_or(cache[0], |table| table.shape()[0]);
        let row = rows.as_ref().map_or(Ok(b), |rows| entry(Role::CacheBatchIdx, b, rows[b], choices))?;
        let position = first_position(cached + keys.len() - pad);
        let pages = table.map(|table| table.row(&[row]));
        let place = |slot: usize| {
            let Some(pages) = &pages else { return Ok(Some([row, slot])) };
            let key = (slot - pad) as i64;
            let behind = options.window.left.is_some_and(|left| key < position - i64::from(left))
                || chunk_of(options, key) < chunk_of(options, position);
            if slot < cached && (behind || queries.is_empty()) {
                return Ok(None);
            }
            Ok(Some([entry(Role::BlockTable, b, pages[slot / cache[1]], 0..cache[0])?, slot % cache[1]]))
        };
        let places = (pad..cached + keys.len()).map(place).collect::<Result<_>>()?;
        Ok(Sequence { queries, position, keys: places, appended: keys, cached, pad, prefix })
    };
    queries.into_iter().zip(keys).enumerate().map(sequence).collect()
}
