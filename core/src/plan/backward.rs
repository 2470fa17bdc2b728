//! The launches of the backward pass.
//!
//! A first kernel leaves each query row's lse and delta (dout·out - dlse) in the workspace. The pass for dK and dV is
//! the forward schedule transposed: its rows are keys, and its "keys" are queries. A backend either adds up dQ in that
//! same pass, or runs the untransposed pass for it.

use super::builder::{Builder, Call, scratch};
use super::forward::variant;
use super::region::{Axis, Extent, View};
use super::sweep::{PROGRESS_BYTES, Sweep, most_keys};
use super::{Dispatch, HELPER_THREADS, Kernel, Params, Variant};
use crate::Role::{self, *};
use crate::{Error, Result};

/// Threads that share a row in the kernels before and after the main ones.
const ROW_THREADS: u32 = 8;

pub(super) fn differentiate(builder: &mut Builder) -> Result<()> {
    let (problem, shape) = (builder.problem, builder.problem.shape());
    let rows = (shape.total_queries() * shape.heads) as u64;
    Error::check_limit("the number of queries times heads in a backward pass", rows, builder.binding_bytes() / 32)?;
    let fused = builder.target.slices.is_none();
    let sums = builder.reserve(if fused {
        rows.next_multiple_of(2) * 4 * shape.head_dim.next_multiple_of(16) as u64
    } else {
        0
    });
    // Persistent workgroups count their items. Without a list, the first kernel clears that counter.
    let counts = builder.target.dispatch == Dispatch::Persistent && !shape.packed && rows > 0;
    let counter = counts.then(|| scratch("arrivals", &builder.reserve(PROGRESS_BYTES)));
    let statistics = builder.reserve(rows * 16);
    let (sums, start) = (fused.then(|| scratch("dq_sums", &sums)), statistics.start);
    let statistics = scratch("statistics", &statistics);
    let Variant { head_dim, value_dim, .. } = variant(builder);
    let plain = Variant { accumulate: problem.options().accumulate, ..Variant::default() };

    let mut views = vec![builder.query_rows(Dout)?, builder.query_rows(Out)?, statistics.clone()];
    views.extend(
        [builder.statistics(Lse)?, builder.statistics(Dlse)?, sums.clone(), counter.clone()].into_iter().flatten(),
    );
    let delta = Call { kernel: Kernel::Delta, variant: Variant { head_dim, value_dim, ..Variant::default() }, views };
    builder.spread_rows(&delta, builder.extent(), HELPER_THREADS / ROW_THREADS)?;
    if problem.has(Dsinks) {
        let views = vec![builder.whole(&[Sinks]).remove(0), builder.whole(&[Dsinks]).remove(0).written(), statistics];
        let call = Call { kernel: Kernel::SinkGradient, variant: plain, views };
        builder.spread(&call, builder.params, builder.extent(), |_| shape.heads as u64)?;
    }

    let Some([query_slices, key_slices]) = builder.target.slices else {
        let mut sweep = pass(builder, true, [0, 1], start)?;
        sweep.main.views.extend([sums.clone(), counter].into_iter().flatten());
        let schedule = sweep.schedule(builder)?;
        let mut views = vec![builder.query_rows(Dq)?.written(), scratch("records", &schedule.records)];
        views.extend(sums);
        schedule.launch(builder);
        let call = Call { kernel: Kernel::FinishDq, variant: Variant { head_dim, ..plain }, views };
        return builder.spread_rows(&call, builder.extent(), HELPER_THREADS / ROW_THREADS);
    };
    for (transposed, slices) in [(false, query_slices), (true, key_slices)] {
        for slice in 0..slices {
            pass(builder, transposed, [slice, slices], start)?.schedule(builder)?.launch(builder);
        }
    }
    Ok(())
}

/// One slice of the columns of dQ, or of dK and dV. Its kernel calls the tensors of its rows `q` and `dout`, and those
/// that it streams `k` and `v`, also when transposed.
fn pass(builder: &Builder, transposed: bool, [slice, slices]: [u32; 2], start: u64) -> Result<Sweep> {
    let (problem, shape) = (builder.problem, builder.problem.shape());
    let view = |role: Role, name: &'static str| -> Result<View> {
        let of_queries = matches!(role, Q | Dout | Dq);
        let axes = [Axis::Batch, if of_queries == transposed { Axis::KeyRow } else { Axis::Token }];
        let members = if of_queries { shape.group() as u64 } else { 1 };
        Ok(View::rows(role, problem.layouts().require(role)?, axes, members).named(name))
    };
    let (inputs, results): (_, &[Role]) =
        if transposed { ([K, V, Q, Dout], &[Dk, Dv]) } else { ([Q, Dout, K, V], &[Dq]) };
    let inputs = inputs.into_iter().zip(["q", "dout", "k", "v"]).map(|(role, name)| view(role, name));
    let results = results.iter().zip(["first", "second"]).map(|(&role, name)| view(role, name).map(View::written));
    let (inputs, results) = (inputs.collect::<Result<Vec<_>>>()?, results.collect::<Result<Vec<_>>>()?);

    let accumulate = problem.options().accumulate;
    let main = Variant { transposed, slice, slices, accumulate, unordered: false, ..variant(builder) };
    let Variant { head_dim, value_dim, listed, .. } = main;
    let sum = Variant { head_dim, value_dim, listed, transposed, slice, slices, accumulate, ..Variant::default() };
    let (mut params, mut extent): (Params, Extent) = (builder.params, builder.extent());
    let mut lengths = builder.whole(&[CuSeqlensQ, CuSeqlensK]);
    params.invariant = problem.options().deterministic.into();
    if transposed {
        (params.queries, params.keys) = (params.keys, params.queries);
        (params.left, params.right, params.shift) = (params.right, params.left, -params.shift);
        extent.swap(Axis::Token as usize, Axis::KeyRow as usize);
        lengths =
            lengths.into_iter().zip([CuSeqlensK, CuSeqlensQ]).map(|(view, role)| view.named(role.name())).collect();
    }
    let most_queries =
        problem.options().max_query_len.filter(|_| shape.packed).unwrap_or(usize::MAX).min(shape.queries);
    let streams = if transposed { shape.group() } else { 1 };
    Ok(Sweep {
        main: Call {
            kernel: Kernel::Gradient,
            variant: main,
            views: [inputs, results.clone(), builder.whole(&[AlibiSlopes])].concat(),
        },
        redo: builder.target.redo,
        finish: Call { kernel: Kernel::Sum, variant: sum, views: results },
        params,
        extent,
        lengths,
        table: None,
        keys: if transposed { most_queries } else { most_keys(problem) } as u64,
        partial_width: u64::from(head_dim.next_multiple_of(4) + u32::from(transposed) * value_dim.next_multiple_of(4)),
        pair_flops: (4 * (shape.head_dim + shape.value_dim) * streams) as u64,
        start,
    })
}
