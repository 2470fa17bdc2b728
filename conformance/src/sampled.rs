//! Holding samples of results to the reference, where the whole would take it too long.

use std::ops::Range;

use tilefold::reference::{self, Attention};
use tilefold::{Alignment, HostTensor, Layout, Offsets, Operation, Options, Problem, Role, Tensors};

use crate::{Failure, compare};

/// `count` indices below `length`, the first and the last among them.
fn spaced(length: usize, count: usize) -> Vec<usize> {
    let mut picks: Vec<_> = (0..count.min(length)).map(|n| n * (length - 1) / (count.min(length) - 1).max(1)).collect();
    picks.dedup();
    picks
}

/// Holds a sample of the rows of a large `out` to the reference, and returns their relative error.
pub fn sampled_error(problem: &Problem, inputs: &Tensors<HostTensor>, out: &HostTensor) -> Result<f64, Failure> {
    let (attention, shape) = (Attention::new(problem, inputs)?, problem.shape());
    let rows = out.layout().shape().len() - 1;
    let (mut got, mut want) = (Vec::new(), Vec::new());
    for b in spaced(shape.batch, 4) {
        let queries = attention.sequences()[b].queries.clone();
        let picks = spaced(queries.len(), 12);
        for head in spaced(shape.heads, 3) {
            want.extend(attention.rows(b, head, &picks).into_iter().flat_map(|row| row.out));
            for token in picks.iter().map(|i| queries.start + i) {
                let index = [token / shape.queries, token % shape.queries, head];
                let row =
                    index[3 - rows..].iter().try_fold(out.layout().clone(), |layout, &at| layout.select(0, at))?;
                got.extend(out.view(row)?.values());
            }
        }
    }
    compare(Role::Out, problem.dtype(), &got, &want, shape.value_dim, 0.0)
}

/// Holds samples of the gradients among a backward call's `tensors` to the reference, and returns their largest relative
/// error. Given `lse`, a run of one sequence's queries or keys is a backward call of its own, which is quick. The call
/// may have masks, but no dropout, ALiBi or sinks.
pub fn sampled_gradient_error(problem: &Problem, tensors: &Tensors<HostTensor>) -> Result<f64, Failure> {
    let (shape, mut worst) = (problem.shape(), 0.0f64);
    let rows = |role: Role, b: usize, dense: usize| match tensors.get(role) {
        Some(boundaries) => {
            boundaries.values().nth(b).unwrap_or(0.0) as usize..boundaries.values().nth(b + 1).unwrap_or(0.0) as usize
        }
        None => 0..dense,
    };
    for (b, kv_head) in spaced(shape.batch, 2).into_iter().zip([0, shape.kv_heads - 1]) {
        let (queries, keys) = (rows(Role::CuSeqlensQ, b, shape.queries), rows(Role::CuSeqlensK, b, shape.keys));
        let run = |all: &Range<usize>, start: usize| all.start + start..all.end.min(all.start + start + 6);
        let of_queries =
            spaced(queries.len(), 4).into_iter().map(|start| (run(&queries, start), keys.clone(), &[Role::Dq][..]));
        let of_keys = spaced(keys.len(), 3)
            .into_iter()
            .map(|start| (queries.clone(), run(&keys, start), &[Role::Dk, Role::Dv][..]));
        let mut pairs = Tensors::<[Vec<f64>; 2]>::new();
        for (some_queries, some_keys, roles) in of_queries.chain(of_keys) {
            let part = |role: Role| {
                let (tensor, group) = (tensors.require(role)?, shape.group());
                let layout = if shape.packed { tensor.layout().clone() } else { tensor.layout().select(0, b)? };
                let layout = match role {
                    Role::K | Role::V | Role::Dk | Role::Dv => {
                        layout.narrow(0, some_keys.clone())?.narrow(1, kv_head..kv_head + 1)
                    }
                    Role::Lse => {
                        layout.narrow(1, some_queries.clone())?.narrow(0, kv_head * group..(kv_head + 1) * group)
                    }
                    _ => layout.narrow(0, some_queries.clone())?.narrow(1, kv_head * group..(kv_head + 1) * group),
                }?;
                let (shape, strides) = ([&[1], layout.shape()].concat(), [&[0], layout.strides()].concat());
                tensor.view(Layout::strided(layout.dtype(), &shape, &strides, layout.offset())?)
            };
            let inputs =
                [Role::Q, Role::K, Role::V, Role::Out, Role::Lse, Role::Dout].map(|role| Ok((role, part(role)?)));
            let mut small = inputs.into_iter().collect::<tilefold::Result<Tensors<_>>>()?;
            let query = (some_queries.start - queries.start + keys.len()) as u32;
            let offsets = Offsets { query, key: (some_keys.start - keys.start + queries.len()) as u32, head: 0 };
            let options = Options { alignment: Alignment::TopLeft, offsets, f32_output: true, ..*problem.options() };
            reference::run(
                &Problem::new(Operation::Backward, small.map(|tensor| tensor.layout().clone()), &options)?,
                &mut small,
            )?;
            for &role in roles {
                let [mut got, mut want] = pairs.take(role).unwrap_or_default();
                got.extend(part(role)?.values());
                want.extend(small.require(role)?.values());
                pairs.set(role, [got, want]);
            }
        }
        for (role, [got, want]) in pairs.iter() {
            let width = if role == Role::Dv { shape.value_dim } else { shape.head_dim };
            worst = worst.max(compare(role, problem.dtype(), got, want, width, 1e-6)?);
        }
    }
    Ok(worst)
}
