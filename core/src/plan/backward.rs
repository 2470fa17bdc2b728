//! The launches of the backward pass.
//!
//! A first kernel leaves each query row's lse and delta (dout·out - dlse) in the workspace. The pass for dK and dV is
//! the forward schedule transposed: its rows are keys, and its "keys" are queries. A backend either adds up dQ in that
//! same pass, or runs the untransposed pass for it.

use std::ops::Range;

use super::builder::{Builder, Call, scratch};
use super::forward::variant;
use super::region::{Axis, Extent, View};
use super::schedule::PROGRESS_BYTES;
use super::sweep::{Sweep, most_keys};
use super::{BIAS_TILE, Dispatch, HELPER_THREADS, Kernel, Params, Variant, mask};
use crate::Role::{self, *};
use crate::{Error, Result};

/// Threads that share a row in the kernels before and after the main ones.
const ROW_THREADS: u32 = 8;

/// What the passes share.
struct Common {
    /// The statistics, the bits of the mask, and the slopes if they are stashed.
    workspace: Range<u64>,
    bits: Range<u64>,
    slopes: Vec<View>,
}

pub(super) fn differentiate(builder: &mut Builder) -> Result<()> {
    let (problem, shape) = (builder.problem, builder.problem.shape());
    let rows = (shape.total_queries() * shape.heads) as u64;
    Error::check_limit("the number of queries times heads in a backward pass", rows, builder.binding_bytes() / 32)?;
    let ([query_slices, key_slices], Variant { head_dim, value_dim, listed, .. }) =
        (builder.target.slices, variant(builder));
    let fused = query_slices == 0;
    let sums = builder.reserve(if fused {
        rows.next_multiple_of(2) * 4 * shape.head_dim.next_multiple_of(16) as u64
    } else {
        0
    });
    // Persistent workgroups count their items. Without a list, the first kernel clears that counter.
    let counts = builder.target.dispatch == Dispatch::Persistent && !listed && rows > 0;
    let counter = counts.then(|| scratch("arrivals", &builder.reserve(PROGRESS_BYTES)));
    let statistics = builder.reserve(rows * 16);
    let (sums, start) = (fused.then(|| scratch("dq_sums", &sums)), statistics.start);
    let statistics = scratch("statistics", &statistics);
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

    let bits = mask::pack(builder, start)?;
    let slopes = builder.small(&[AlibiSlopes], 7 + usize::from(problem.has(Bias)), start)?;
    let common = Common { workspace: start..builder.reserved().end, bits, slopes };
    let mut records = 0..0;
    for (transposed, slices) in [(false, query_slices), (true, key_slices)] {
        for slice in 0..slices {
            let mut sweep = pass(builder, transposed, [slice, slices], &common)?;
            sweep.main.views.extend([sums.clone(), counter.clone()].into_iter().flatten());
            let schedule = sweep.schedule(builder)?;
            records = schedule.records.clone();
            schedule.launch(builder);
        }
    }
    let records = scratch("records", &records);
    if let Some(sums) = sums {
        let views = vec![builder.query_rows(Dq)?.written(), records.clone(), sums];
        let call = Call { kernel: Kernel::FinishDq, variant: Variant { head_dim, listed, ..plain }, views };
        builder.spread_rows(&call, builder.extent(), HELPER_THREADS / ROW_THREADS)?;
    }
    if problem.has(Dbias) { bias_gradient(builder, common, listed.then_some(records)) } else { Ok(()) }
}

/// A workgroup takes one tile of `dbias`, and goes through everything that the tile is broadcast to. Its regions are those
/// of `dbias`, and its `records` those of the transposed pass.
fn bias_gradient(builder: &mut Builder, common: Common, records: Option<View>) -> Result<()> {
    use Axis::*;
    let (problem, whole) = (builder.problem, builder.extent());
    let (shape, layout) = (problem.shape(), problem.layouts().require(Dbias)?);
    let [batches, heads, queries, keys] = layout.broadcast().0.map(|length| length as u64);
    let members = if heads == 1 { 1 } else { shape.group() as u64 };
    let summed = [(batches, &[Batch][..]), (heads, &[Head, Member]), (queries, &[Token])]
        .map(|(length, axes)| (length == 1, axes));
    let mut uncut: Vec<Axis> =
        summed.iter().filter(|(summed, _)| *summed).flat_map(|(_, axes)| axes.to_vec()).collect();
    uncut.extend(if shape.packed { &[Token, KeyRow][..] } else { &[] });
    let inputs = [builder.query_rows(Q)?, builder.query_rows(Dout)?, builder.key_rows(K)?, builder.key_rows(V)?];
    let mut views = inputs.map(|view| view.uncut(&uncut, whole)).to_vec();
    views.extend(builder.bias([Token, KeyRow]).into_iter().chain(common.slopes).chain(records));
    views.extend([
        View::scores(Dbias, layout, [Token, KeyRow], members).written(),
        scratch("workspace", &common.workspace),
    ]);
    let summed = summed.iter().zip(0..).map(|((summed, _), bit)| u32::from(*summed) << bit).sum();
    let params = Params { summed, group: 1, all_heads: shape.heads as i32, ..builder.params };
    let accumulate = problem.options().accumulate;
    let variant = Variant { tile: Default::default(), sparse: false, unordered: false, accumulate, ..variant(builder) };
    let extent = [batches, queries, heads / members, members, 1, keys];
    builder.spread(&Call { kernel: Kernel::BiasGradient, variant, views }, params, extent, |region| {
        let tiles = |axis: Axis| region.length(axis).div_ceil(BIAS_TILE.into());
        region.length(Batch) * region.length(Head) * region.length(Member) * tiles(Token) * tiles(KeyRow)
    })
}

/// One slice of the columns of dQ, or of dK and dV. Its kernel calls the tensors of its rows `q` and `dout`, and those
/// that it streams `k` and `v`, also when transposed.
fn pass(builder: &Builder, transposed: bool, [slice, slices]: [u32; 2], common: &Common) -> Result<Sweep> {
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
    if transposed {
        (params.queries, params.keys) = (params.keys, params.queries);
        (params.covered_queries, params.covered_keys) = (params.covered_keys, params.covered_queries);
        (params.left, params.right, params.shift) = (params.right, params.left, -params.shift);
        extent.swap(Axis::Token as usize, Axis::KeyRow as usize);
        lengths =
            lengths.into_iter().zip([CuSeqlensK, CuSeqlensQ]).map(|(view, role)| view.named(role.name())).collect();
    }
    let most_queries =
        problem.options().max_query_len.filter(|_| shape.packed).unwrap_or(usize::MAX).min(shape.queries);
    let bias = builder.bias(if transposed { [Axis::KeyRow, Axis::Token] } else { [Axis::Token, Axis::KeyRow] });
    let streams = if transposed { shape.group() } else { 1 };
    Ok(Sweep {
        main: Call {
            kernel: Kernel::Gradient,
            variant: main,
            views: [inputs, results.clone(), common.slopes.clone(), Vec::from_iter(bias)].concat(),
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
        start: common.workspace.start,
        bits: common.bits.clone(),
    })
}
