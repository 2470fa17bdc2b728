//! The backward pass, against the `out` and `lse` that it is given.

use super::attention::{accumulate, dot};
use super::parallel::*;
use super::{Attention, by_row};
use crate::Role::{self, *};
use crate::{HostTensor, Result, Tensors};

type Rows = Vec<Vec<f64>>;
/// A query, a key, and the gradient of their score.
type Scores = Vec<(usize, usize, f64)>;

/// Each gradient's elements in row-major order.
pub(super) fn gradients(attention: &Attention, tensors: &Tensors<HostTensor>) -> Result<Vec<(Role, Vec<f64>)>> {
    let (problem, shape) = (attention.problem, attention.problem.shape());
    let lse = by_row(problem, tensors.require(Lse)?);
    let dlse = tensors.get(Dlse).map_or(vec![0.0; lse.len()], |dlse| by_row(problem, dlse));
    let (out, dout): (Vec<f64>, Vec<f64>) =
        (tensors.require(Out)?.values().collect(), tensors.require(Dout)?.values().collect());
    // The gradient of a row that came out as zero may hold anything.
    let term = |(&out, &dout): (&f64, &f64)| if out == 0.0 { 0.0 } else { out * dout };
    let products = out
        .chunks(shape.value_dim)
        .zip(dout.chunks(shape.value_dim))
        .map(|(out, dout)| out.iter().zip(dout).map(term).sum::<f64>());
    let delta: Vec<f64> = products.zip(dlse).map(|(product, dlse)| product - dlse).collect();

    let zeros = |role: Role| Ok(vec![0.0; tensors.require(role)?.layout().elements()]);
    let (mut dq, mut dk, mut dv) = (zeros(Q)?, zeros(K)?, zeros(V)?);
    let mut dbias = if problem.has(Dbias) { zeros(Bias)? } else { vec![] };
    let bias_shape = tensors.get(Bias).map_or(&[][..], HostTensor::shape);
    for (b, sequence) in attention.sequences().iter().enumerate() {
        let heads: Vec<_> =
            (0..shape.heads).into_par_iter().map(|head| of_head(attention, b, head, &lse, &delta)).collect();
        for (head, ([of_queries, of_keys, of_values], of_scores)) in heads.into_iter().enumerate() {
            for (i, j, gradient) in of_scores {
                let index = [b, head, i, j].into_iter().skip(4 - bias_shape.len());
                dbias[index.zip(bias_shape).fold(0, |before, (at, length)| before * length + at % length)] += gradient;
            }
            for (token, row) in sequence.queries.clone().zip(of_queries) {
                accumulate(&mut dq[(token * shape.heads + head) * shape.head_dim..], 1.0, &row);
            }
            for (j, [batch, key]) in sequence.keys.iter().flatten().enumerate() {
                let row = (batch * shape.keys + key) * shape.kv_heads + head / shape.group();
                accumulate(&mut dk[row * shape.head_dim..], 1.0, &of_keys[j]);
                accumulate(&mut dv[row * shape.value_dim..], 1.0, &of_values[j]);
            }
        }
    }
    let of_sink = |head: usize| {
        let rows = (head..lse.len()).step_by(shape.heads).filter(|&row| lse[row] > f64::NEG_INFINITY);
        rows.map(|row| -(attention.sink(head) - lse[row]).exp() * delta[row]).sum()
    };
    Ok(vec![(Dq, dq), (Dk, dk), (Dv, dv), (Dbias, dbias), (Dsinks, (0..shape.heads).map(of_sink).collect())])
}

/// What one head of one sequence adds to dQ, dK and dV, and to `dbias` if that is wanted.
fn of_head(attention: &Attention, b: usize, head: usize, lse: &[f64], delta: &[f64]) -> ([Rows; 3], Scores) {
    let (problem, shape) = (attention.problem, attention.problem.shape());
    let (queries, context) = (attention.sequences()[b].queries.clone(), attention.context(b, head / shape.group()));
    let zeros = |rows: usize, width: usize| vec![vec![0.0; width]; rows];
    let keys = context.keys.len();
    let (mut dq, mut dk, mut dv) =
        (zeros(queries.len(), shape.head_dim), zeros(keys, shape.head_dim), zeros(keys, shape.value_dim));
    let mut scores = Scores::new();
    for (i, row) in queries.map(|token| token * shape.heads + head).enumerate() {
        let (q, dout) = (attention.query_row(Q, b, head, i), attention.query_row(Dout, b, head, i));
        let weights = attention.weights(b, head, i, &context);
        for (n, &j) in weights.seen.iter().enumerate() {
            let p = weights.shares[n] * (weights.lse - lse[row]).exp();
            let slope = problem
                .options()
                .softcap
                .map_or(1.0, |cap| 1.0 - (attention.capped(&q, &context.keys[j]) / f64::from(cap)).powi(2));
            let of_score = p * (weights.kept[n] * dot(&dout, &context.values[j]) - delta[row]);
            let of_product = of_score * slope * f64::from(problem.scale());
            scores.extend(problem.has(Dbias).then_some((i, j, of_score)));
            accumulate(&mut dq[i], of_product, &context.keys[j]);
            accumulate(&mut dk[j], of_product, &q);
            accumulate(&mut dv[j], p * weights.kept[n], &dout);
        }
    }
    ([dq, dk, dv], scores)
}
