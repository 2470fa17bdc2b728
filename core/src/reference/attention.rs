//! Attention, one row at a time.

use super::parallel::*;
use super::sequences::chunk_of;
use super::{Sequence, State, cache, sequences, softmax};
use crate::{DType, HostTensor, Problem, Result, Role, Tensors};

/// The index of a row in a dense or packed tensor, from its token counted through the whole batch.
pub(super) fn token_index(tensor: &HostTensor, token: usize, head: usize) -> Vec<usize> {
    match tensor.shape() {
        [_, length, _, _] => vec![token / length, token % length, head],
        _ => vec![token, head],
    }
}

pub(super) fn dot(a: &[f64], b: &[f64]) -> f64 {
    a.iter().zip(b).map(|(a, b)| a * b).sum()
}

/// Adds `weight * row` to `sum`.
pub(super) fn accumulate(sum: &mut [f64], weight: f64, row: &[f64]) {
    sum.iter_mut().zip(row).for_each(|(sum, element)| *sum += weight * element);
}

/// A 32-bit hash in which each input bit changes each output bit about half the time.
fn mix(x: u32) -> u32 {
    let x = (x ^ (x >> 16)).wrapping_mul(0x7feb_352d);
    let x = (x ^ (x >> 15)).wrapping_mul(0x846c_a68b);
    x ^ (x >> 16)
}

/// An attention call whose rows can be computed singly, so that a sample of a large one can be checked.
pub struct Attention<'a> {
    pub(super) problem: &'a Problem,
    tensors: Tensors<HostTensor>,
    sequences: Vec<Sequence>,
    slopes: Vec<f64>,
    sinks: Vec<f64>,
}

/// One sequence's keys and values for one KV head.
pub(super) struct Context {
    pub keys: Vec<Vec<f64>>,
    pub values: Vec<Vec<f64>>,
}

/// One query's softmax.
pub(super) struct Weights {
    /// The keys that it sees.
    pub seen: Vec<usize>,
    /// Their probabilities, and then the sink's.
    pub shares: Vec<f64>,
    /// What dropout multiplies each probability by.
    pub kept: Vec<f64>,
    pub lse: f64,
}

impl<'a> Attention<'a> {
    /// Reads the lengths, and appends any new tokens to its own copy of the cache.
    pub fn new(problem: &'a Problem, tensors: &Tensors<HostTensor>) -> Result<Self> {
        let mut tensors = tensors.clone();
        let sequences = sequences::read(problem, &tensors)?;
        if problem.written().contains(&Role::KCache) {
            cache::append(problem, &sequences, &mut tensors)?;
        }
        let column =
            |role: Role, absent: f64| tensors.get(role).map_or(vec![absent], |tensor| tensor.values().collect());
        let (slopes, sinks) = (column(Role::AlibiSlopes, 0.0), column(Role::Sinks, f64::NEG_INFINITY));
        Ok(Attention { problem, tensors, sequences, slopes, sinks })
    }

    /// The call's sequences.
    pub fn sequences(&self) -> &[Sequence] {
        &self.sequences
    }

    /// The results of one head for some queries of one sequence, counted from its first.
    ///
    /// # Panics
    /// If the sequence, the head or a query does not exist.
    pub fn rows(&self, b: usize, head: usize, queries: &[usize]) -> Vec<State> {
        let context = self.context(b, head / self.problem.shape().group());
        queries.into_par_iter().map(|&i| self.state(&self.weights(b, head, i, &context), &context)).collect()
    }

    /// Every row of `out` in order. Packed rows outside every sequence see no key.
    pub(super) fn all_rows(&self) -> Vec<State> {
        let shape = self.problem.shape();
        let unseen = |row: usize| State { out: vec![0.0; shape.value_dim], lse: self.sink(row % shape.heads) };
        let mut rows: Vec<State> = (0..shape.total_queries() * shape.heads).map(unseen).collect();
        for (b, sequence) in self.sequences.iter().enumerate() {
            let queries: Vec<usize> = (0..sequence.queries.len()).collect();
            let heads: Vec<_> = (0..shape.heads).into_par_iter().map(|head| self.rows(b, head, &queries)).collect();
            for (head, states) in heads.into_iter().enumerate() {
                sequence
                    .queries
                    .clone()
                    .zip(states)
                    .for_each(|(token, state)| rows[token * shape.heads + head] = state);
            }
        }
        rows
    }

    pub(super) fn tensor(&self, role: Role) -> &HostTensor {
        self.tensors.get(role).expect("a valid problem has this tensor")
    }

    /// A row of a tensor that is shaped like the queries.
    pub(super) fn query_row(&self, role: Role, b: usize, head: usize, i: usize) -> Vec<f64> {
        self.tensor(role).row(&token_index(self.tensor(role), self.sequences[b].queries.start + i, head))
    }

    pub(super) fn context(&self, b: usize, kv_head: usize) -> Context {
        let shape = self.problem.shape();
        let gather = |role: Role, width: usize| {
            let (tensor, scale) = (self.tensor(role), cache::scale(&self.tensors, role, b, kv_head));
            let row = |[batch, row]: [usize; 2]| {
                let stored = tensor.row(&[batch, row, kv_head][4 - tensor.shape().len()..]);
                stored[..width].iter().map(|element| element * scale).collect()
            };
            self.sequences[b].keys.iter().map(|place| place.map(row).unwrap_or_default()).collect()
        };
        let [k, v] = if shape.is_cached() { [Role::KCache, Role::VCache] } else { [Role::K, Role::V] };
        let v = if self.problem.options().latent.is_some() { k } else { v };
        Context { keys: gather(k, shape.head_dim), values: gather(v, shape.value_dim) }
    }

    /// What is added to a score; minus infinity where the bias or a mask hides the key.
    fn bias(&self, b: usize, head: usize, i: usize, j: usize) -> f64 {
        let (sequence, options) = (&self.sequences[b], self.problem.options());
        let slot = sequence.pad + j;
        let allows = |role: Role, i: usize, j: usize| {
            self.tensors.get(role).is_none_or(|mask| mask.broadcast_at([b, head, i, j]) != 0.0)
        };
        let node = (j + sequence.queries.len()).checked_sub(sequence.keys.len());
        let shown = allows(Role::Mask, i, slot)
            && options
                .block_size
                .is_none_or(|[rows, keys]| allows(Role::BlockMask, i / rows as usize, slot / keys as usize))
            && node.is_none_or(|node| allows(Role::TreeMask, i, node));
        let (bias, dtype) = (self.tensors.get(Role::Bias))
            .map_or((0.0, DType::F32), |bias| (bias.broadcast_at([b, head, i, slot]), bias.layout().dtype()));
        let lowest = if dtype == DType::F16 { half::f16::MIN.to_f64() } else { half::bf16::MIN.to_f64() };
        if !shown || bias <= lowest { f64::NEG_INFINITY } else { bias }
    }

    /// A score before ALiBi.
    pub(super) fn capped(&self, q: &[f64], k: &[f64]) -> f64 {
        let score = f64::from(self.problem.scale()) * dot(q, k);
        self.problem.options().softcap.map_or(score, |cap| f64::from(cap) * (score / f64::from(cap)).tanh())
    }

    pub(super) fn weights(&self, b: usize, head: usize, i: usize, context: &Context) -> Weights {
        let options = self.problem.options();
        let (q, p) = (self.query_row(Role::Q, b, head, i), self.sequences[b].position + i as i64);
        let sees = |&j: &usize| {
            let ahead = j as i64 - p;
            let reached =
                !(options.causal && ahead > 0) && options.window.right.is_none_or(|right| ahead <= i64::from(right));
            (reached || j + (options.offsets.key as usize) < self.sequences[b].prefix)
                && options.window.left.is_none_or(|left| -ahead <= i64::from(left))
                && chunk_of(options, j as i64) == chunk_of(options, p)
                && self.bias(b, head, i, j) != f64::NEG_INFINITY
        };
        let seen: Vec<usize> = (0..context.keys.len()).filter(sees).collect();
        let slope = self.slopes[(b * self.problem.shape().heads + head) % self.slopes.len()];
        let score = |&j: &usize| {
            self.capped(&q, &context.keys[j]) - slope * (p - j as i64).abs() as f64 + self.bias(b, head, i, j)
        };
        let (lse, shares) = softmax(&seen.iter().map(score).chain([self.sink(head)]).collect::<Vec<_>>());
        Weights { kept: seen.iter().map(|&j| self.kept(b, head, i, j)).collect(), seen, shares, lse }
    }

    pub(super) fn state(&self, weights: &Weights, context: &Context) -> State {
        let mut out = vec![0.0; self.problem.shape().value_dim];
        for (n, &j) in weights.seen.iter().enumerate() {
            accumulate(&mut out, weights.shares[n] * weights.kept[n], &context.values[j]);
        }
        State { out, lse: weights.lse }
    }

    pub(super) fn sink(&self, head: usize) -> f64 {
        self.sinks[head % self.sinks.len()]
    }

    fn kept(&self, b: usize, head: usize, i: usize, j: usize) -> f64 {
        let options = self.problem.options();
        let Some(dropout) = options.dropout else { return 1.0 };
        let (offsets, probability) = (options.offsets, f64::from(dropout.probability));
        let counters = [b as u32, offsets.head.wrapping_add(head as u32), offsets.query + i as u32];
        let row =
            counters.into_iter().fold(mix(dropout.seed as u32), |state, counter| mix(state.wrapping_add(counter)));
        let column = mix(mix((dropout.seed >> 32) as u32 ^ 0x9e37_79b9).wrapping_add(offsets.key + j as u32));
        if f64::from(mix(row ^ column)) < (probability * 2f64.powi(32)).floor() {
            0.0
        } else {
            1.0 / (1.0 - probability)
        }
    }
}
