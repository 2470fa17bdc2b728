//! What every kernel must compute: naive, in f64, on the CPU.
//!
//! It shares no masking or addressing code with the planner or the kernels.

mod attention;
mod cache;
mod gradients;
mod parallel;
mod sequences;

use parallel::*;

pub use attention::Attention;
pub use sequences::Sequence;

use crate::{HostTensor, Operation, Problem, Result, Role, Tensors};

/// Runs a problem on host tensors, and leaves its results among them, rounded to their dtypes. Results that `tensors`
/// lacks are allocated. A bad length or page number is an error, and then nothing is written.
pub fn run(problem: &Problem, tensors: &mut Tensors<HostTensor>) -> Result<()> {
    match problem.operation() {
        Operation::Forward => {
            let attention = Attention::new(problem, tensors)?;
            let rows = attention.all_rows();
            for role in [Role::KCache, Role::VCache].into_iter().filter(|role| problem.written().contains(role)) {
                tensors.set(role, attention.tensor(role).clone());
            }
            store_state(problem, tensors, rows)
        }
        Operation::Backward => {
            for (role, mut values) in gradients::gradients(&Attention::new(problem, tensors)?, tensors)? {
                let before = tensors.get(role).filter(|_| problem.options().accumulate);
                values
                    .iter_mut()
                    .zip(before.iter().flat_map(|before| before.values()))
                    .for_each(|(sum, old)| *sum += old);
                store(problem, tensors, role, values.into_iter())?;
            }
            Ok(())
        }
        Operation::Merge => {
            let rows = merge(problem, tensors)?;
            store_state(problem, tensors, rows)
        }
        Operation::WriteCache => cache::write(tensors),
        Operation::CopyPages => cache::copy(tensors),
    }
}

/// Checks every length and page number of an attention call, with a message that gives the bad value.
pub fn check_indices(problem: &Problem, tensors: &Tensors<HostTensor>) -> Result<()> {
    sequences::read(problem, tensors).map(drop)
}

/// One query's result for one head.
#[derive(Clone, Debug, PartialEq)]
pub struct State {
    /// The weighted mean of the values.
    pub out: Vec<f64>,
    /// The log of the softmax's denominator.
    pub lse: f64,
}

/// Writes a result in row-major order, allocating it if need be.
fn store(
    problem: &Problem,
    tensors: &mut Tensors<HostTensor>,
    role: Role,
    values: impl Iterator<Item = f64>,
) -> Result<()> {
    let Some(layout) = problem.layouts().get(role) else { return Ok(()) };
    let fresh = || HostTensor::from_bytes(layout.clone(), vec![0; layout.bytes() as usize]);
    let mut tensor = tensors.take(role).map_or_else(fresh, Ok)?;
    tensor.assign(values);
    tensors.set(role, tensor);
    Ok(())
}

/// For each element of `lse` in row-major order, its row of `out`.
fn rows_of_lse(problem: &Problem) -> impl Iterator<Item = usize> + use<> {
    let (queries, heads) = (problem.shape().queries, problem.shape().heads);
    (0..problem.shape().total_queries() * heads)
        .map(move |n| (n / (heads * queries) * queries + n % queries) * heads + n / queries % heads)
}

/// `lse`, or its gradient, in the order of the rows of `out`.
fn by_row(problem: &Problem, lse: &HostTensor) -> Vec<f64> {
    let mut rows = vec![0.0; lse.layout().elements()];
    rows_of_lse(problem).zip(lse.values()).for_each(|(row, value)| rows[row] = value);
    rows
}

fn store_state(problem: &Problem, tensors: &mut Tensors<HostTensor>, rows: Vec<State>) -> Result<()> {
    store(problem, tensors, Role::Lse, rows_of_lse(problem).map(|row| rows[row].lse))?;
    store(problem, tensors, Role::Out, rows.into_iter().flat_map(|row| row.out))
}

/// log(Σ exp(x)), and each x's share of the sum. The shares are 0 if the sum is.
fn softmax(logits: &[f64]) -> (f64, Vec<f64>) {
    let top = logits.iter().copied().fold(f64::MIN, f64::max);
    let weights: Vec<f64> = logits.iter().map(|logit| (logit - top).exp()).collect();
    let sum: f64 = weights.iter().sum();
    (top + sum.ln(), weights.iter().map(|weight| if sum == 0.0 { 0.0 } else { weight / sum }).collect())
}

fn merge(problem: &Problem, tensors: &Tensors<HostTensor>) -> Result<Vec<State>> {
    let width = problem.shape().value_dim;
    let side = |out: Role, lse: Role| -> Result<(Vec<f64>, Vec<f64>)> {
        Ok((tensors.require(out)?.values().collect(), by_row(problem, tensors.require(lse)?)))
    };
    let ((a, lse_a), (b, lse_b)) = (side(Role::OutA, Role::LseA)?, side(Role::OutB, Role::LseB)?);
    let row = |n: usize| {
        let (lse, shares) = softmax(&[lse_a[n], lse_b[n]]);
        let part = |share: f64, value: f64| if share == 0.0 { 0.0 } else { share * value };
        State {
            out: (n * width..(n + 1) * width).map(|e| part(shares[0], a[e]) + part(shares[1], b[e])).collect(),
            lse,
        }
    };
    Ok((0..lse_a.len()).into_par_iter().map(row).collect())
}
