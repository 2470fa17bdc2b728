//! The scheme in which ranks trade tokens for heads.
//!
//! Each rank takes an even share of the query heads, over all tokens. It does so in stages of a few heads, so that
//! transfers overlap its kernels. A KV head that several stages read is sent to each, and its gradients add up in f32.

use std::ops::Range;

use super::builder::{Builder, Parcel, is_of_keys};
use super::calls::Call;
use super::job::{Job, Pass};
use super::program::View;
use super::sharding::part;
use crate::Role::{self, *};
use crate::{DType, Tensors};

/// More stages than this would hide little more, and make the kernels small.
const MOST_STAGES: usize = 4;

/// A rank's query heads for each stage: whole groups, or part of one group.
fn stages(job: &Job, rank: usize) -> Vec<Range<usize>> {
    let (own, group) = (part(job.shape.heads, job.sharding.world(), rank), job.shape.group());
    let first = own.start.next_multiple_of(group).min(own.end);
    let groups = (own.end - first) / group;
    let count = groups.min(MOST_STAGES);
    let mut cuts = vec![own.start, first];
    cuts.extend((0..count).map(|n| first + part(groups, count, n).end * group));
    cuts.push(own.end);
    cuts.dedup();
    if cuts.len() == 2 && own.len() > 1 && job.sharding.world() > 1 {
        cuts.insert(1, own.start + own.len() / 2);
    }
    cuts.windows(2).map(|pair| pair[0]..pair[1]).collect()
}

/// The heads of a role's tensor that go with some query heads.
fn heads_of(job: &Job, role: Role, heads: &Range<usize>) -> Range<usize> {
    let group = if is_of_keys(role) { job.shape.group() } else { 1 };
    heads.start / group..heads.end.div_ceil(group)
}

/// Who has which heads in which stage.
struct Trade<'a> {
    job: &'a Job,
    stages: Vec<Vec<Range<usize>>>,
}

impl Trade<'_> {
    /// The parcels of this rank's tokens: for each rank, the heads that it has in stage `n`.
    fn by_heads(&self, n: usize, role: Role, view: &View) -> Vec<Parcel> {
        let parcel = |(peer, stages): (usize, &Vec<Range<usize>>)| {
            Some(Parcel::new(peer, view.heads(&heads_of(self.job, role, stages.get(n)?))))
        };
        self.stages.iter().enumerate().filter_map(parcel).collect()
    }

    /// The parcels of this rank's heads: for each rank, the tokens that it holds.
    fn by_tokens(&self, role: Role, view: &View) -> Vec<Parcel> {
        let parcel = |peer: usize| {
            let tokens = part(self.job.sharding.total(), self.stages.len(), peer);
            Parcel::new(peer, if role.is_wide() { view.rows(&tokens) } else { view.last(&tokens) })
        };
        (0..self.stages.len()).map(parcel).collect()
    }

    /// Memory for all tokens of this rank's heads in stage `n`, if it has any.
    fn gathered(&self, builder: &mut Builder, n: usize, role: Role, dtype: DType) -> Option<View> {
        let heads = heads_of(self.job, role, self.stages[builder.rank].get(n)?);
        Some(builder.scratch(role, dtype, self.job.sharding.total(), heads.len()))
    }
}

pub(super) fn trade(builder: &mut Builder, pass: Pass) {
    let job = builder.job;
    let trade = Trade { job, stages: (0..job.sharding.world()).map(|rank| stages(job, rank)).collect() };
    let (inputs, results): (&[Role], &[Role]) = match pass {
        Pass::Forward => (&[Q, K, V], &[Out, Lse]),
        Pass::Backward { .. } => (&[Q, K, V, Out, Lse, Dout, Dlse], &[Dq, Dk, Dv]),
    };
    let mut inputs: Tensors<View> = inputs.iter().map(|&role| (role, builder.input(role))).collect();
    if pass == (Pass::Backward { dlse: false }) {
        // Another rank may have one.
        let zeros = builder.scratch(Dlse, DType::F32, builder.tokens, job.shape.heads);
        builder.zero(&zeros);
        inputs.set(Dlse, zeros);
    }
    if pass != Pass::Forward && job.sinks {
        builder.zero(&builder.result(Dsinks));
    }
    let shares_keys = trade.stages.iter().flatten().any(|heads| heads.start % job.shape.group() != 0);
    let is_summed = |role: Role| shares_keys && is_of_keys(role);
    let results: Tensors<View> = results
        .iter()
        .map(|&role| (role, if is_summed(role) { builder.sum(role) } else { builder.result(role) }))
        .collect();

    let fetch = |builder: &mut Builder, n: usize| {
        let (mut outgoing, mut incoming, mut tensors) = (vec![], vec![], Tensors::new());
        for (role, view) in inputs.iter() {
            outgoing.extend(trade.by_heads(n, role, view));
            if let Some(gathered) = trade.gathered(builder, n, role, view.dtype()) {
                incoming.extend(trade.by_tokens(role, &gathered));
                tensors.set(role, gathered);
            }
        }
        (builder.start(outgoing, incoming), tensors)
    };
    let call = Call::whole(job);
    let compute = |builder: &mut Builder, n: usize, mut tensors: Tensors<View>| {
        let (mut outgoing, mut incoming) = (vec![], vec![]);
        for (role, view) in results.iter() {
            incoming.extend(
                trade.by_heads(n, role, view).into_iter().map(|parcel| Parcel { add: is_summed(role), ..parcel }),
            );
            if let Some(gathered) = trade.gathered(builder, n, role, view.dtype()) {
                outgoing.extend(trade.by_tokens(role, &gathered));
                tensors.set(role, gathered);
            }
        }
        if let Some(heads) = trade.stages[builder.rank].get(n) {
            call.launch(builder, tensors, heads, false);
        }
        [outgoing, incoming]
    };
    builder.pipeline(trade.stages.iter().map(Vec::len).max().unwrap_or(0), fetch, compute);
    results.iter().for_each(|(role, view)| builder.round(role, view));
}
