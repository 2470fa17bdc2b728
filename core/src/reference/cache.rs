//! Writing a KV cache.

use super::Sequence;
use super::attention::token_index;
use crate::{Error, HostTensor, Options, Problem, Result, Role, Tensors, Window};

/// Each cache that is there, after the role of its new tokens.
fn pairs(tensors: &Tensors<HostTensor>) -> Vec<(Role, Role)> {
    [(Role::K, Role::KCache), (Role::V, Role::VCache)].into_iter().filter(|(_, cache)| tensors.has(*cache)).collect()
}

/// What multiplies the stored elements of a cache.
pub(super) fn scale(tensors: &Tensors<HostTensor>, cache: Role, b: usize, head: usize) -> f64 {
    let role = if cache == Role::VCache { Role::VScale } else { Role::KScale };
    tensors.get(role).map_or(1.0, |scales| scales.broadcast_at([b, head]))
}

fn divided(row: Vec<f64>, scale: f64) -> Vec<f64> {
    row.into_iter().map(|element| element / scale).collect()
}

/// Whether query i is rotated to the cache's length plus i. Without a mask, all are rotated to the length itself.
pub(super) fn queries_advance(options: &Options) -> bool {
    options.causal || options.chunk.is_some() || options.window != Window::default()
}

fn rotate(problem: &Problem, tensors: &Tensors<HostTensor>, mut row: Vec<f64>, position: usize) -> Vec<f64> {
    if let (Some(cos), Some(sin)) = (tensors.get(Role::RotaryCos), tensors.get(Role::RotarySin)) {
        let (cos, sin) = (cos.row(&[position]), sin.row(&[position]));
        for t in 0..cos.len() {
            let (a, b) = if problem.options().rotary_interleaved { (2 * t, 2 * t + 1) } else { (t, t + cos.len()) };
            (row[a], row[b]) = (row[a] * cos[t] - row[b] * sin[t], row[a] * sin[t] + row[b] * cos[t]);
        }
    }
    row
}

/// Appends the new tokens to the caches and rotates the queries, both rounded to their dtype.
pub(super) fn append(problem: &Problem, sequences: &[Sequence], tensors: &mut Tensors<HostTensor>) -> Result<()> {
    for (new, cached) in pairs(tensors) {
        let (source, mut cache) = (tensors.require(new)?, tensors.require(cached)?.clone());
        for (b, sequence) in sequences.iter().enumerate() {
            let places = sequence.keys[sequence.keys.len() - sequence.appended.len()..].iter().flatten();
            for (t, (token, &[page, slot])) in sequence.appended.clone().zip(places).enumerate() {
                for head in 0..problem.shape().kv_heads {
                    let row = source.row(&token_index(source, token, head));
                    let row = if new == Role::K { rotate(problem, tensors, row, sequence.cached + t) } else { row };
                    cache.set_row(&[page, slot, head], &divided(row, scale(tensors, cached, b, head)));
                }
            }
        }
        tensors.set(cached, cache);
    }
    let mut q = tensors.require(Role::Q)?.to_dtype(problem.dtype());
    for sequence in sequences {
        for (i, token) in sequence.queries.clone().enumerate() {
            let position = sequence.cached + if queries_advance(problem.options()) { i } else { 0 };
            for head in 0..problem.shape().heads {
                let index = token_index(&q, token, head);
                q.set_row(&index, &rotate(problem, tensors, q.row(&index), position));
            }
        }
    }
    tensors.set(Role::Q, q);
    Ok(())
}

/// An index tensor's entries, each at least `lowest` and below `end`.
fn indices(tensors: &Tensors<HostTensor>, role: Role, lowest: f64, end: usize) -> Result<Vec<f64>> {
    let values: Vec<f64> = tensors.require(role)?.values().collect();
    match values.iter().find(|value| !(lowest..end as f64).contains(value)) {
        Some(bad) => Err(Error::invalid(role.name(), bad, format!("at least {lowest} and below {end}"))),
        None => Ok(values),
    }
}

pub(super) fn write(tensors: &mut Tensors<HostTensor>) -> Result<()> {
    for (new, cached) in pairs(tensors) {
        let (source, mut cache) = (tensors.require(new)?, tensors.require(cached)?.clone());
        let (pages, page, heads) = (cache.shape()[0], cache.shape()[1], cache.shape()[2]);
        let slots = indices(tensors, Role::SlotMapping, -1.0, pages * page)?;
        for (token, slot) in slots.into_iter().enumerate().filter(|(_, slot)| *slot >= 0.0) {
            for head in 0..heads {
                let row = divided(source.row(&[token, head]), scale(tensors, cached, 0, head));
                cache.set_row(&[slot as usize / page, slot as usize % page, head], &row);
            }
        }
        tensors.set(cached, cache);
    }
    Ok(())
}

pub(super) fn copy(tensors: &mut Tensors<HostTensor>) -> Result<()> {
    for (_, cached) in pairs(tensors) {
        let before = tensors.require(cached)?;
        let (mut after, page, heads) = (before.clone(), before.shape()[1], before.shape()[2]);
        for pair in indices(tensors, Role::PageCopies, 0.0, before.shape()[0])?.chunks(2) {
            for (slot, head) in (0..page * heads).map(|n| (n / heads, n % heads)) {
                after.set_row(&[pair[1] as usize, slot, head], &before.row(&[pair[0] as usize, slot, head]));
            }
        }
        tensors.set(cached, after);
    }
    Ok(())
}
