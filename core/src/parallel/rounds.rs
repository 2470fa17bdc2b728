//! The schemes in which queries stay and keys travel: the two rings, and the all-gather.
//!
//! In step s, rank r gets from rank r - s the keys that it sees, and sends rank r + s those that that rank sees. A round
//! takes some steps and some KV heads: it lays their keys side by side in the order of their positions, and attends to
//! them at once. A ring's rounds divide the steps, and the all-gather's divide the heads. In the backward pass, a round
//! sends its f32 sums for `dk` and `dv` back the same way, and their owners add them up.

use std::ops::Range;

use super::blocks::{blocks, needed};
use super::builder::{Builder, Parcel, Pending};
use super::calls::{Call, calls};
use super::program::View;
use super::sharding::{Piece, Scheme, part, rows_of};
use super::states::{States, open_rows};
use crate::Role::*;
use crate::{DType, Tensors};

/// Each call makes passes over f32 copies of its rows, which more keys pay for. So a ring's round takes as many steps as
/// bring this many keys.
const ROUND_KEYS: usize = 32_768;
/// The most steps in a ring's round, which bounds its memory.
const ROUND_STEPS: usize = 4;
/// Up to this many runs of rows travel as a message each, straight to their places. More are packed into one.
const LOOSE_RUNS: usize = 2;

/// The runs of rows that one rank shares with this one.
type Route = (usize, Vec<Range<usize>>);

/// The steps of a round, for any heads.
struct Visit {
    /// The keys at hand. `None` if they are this rank's own, where they lie.
    keys: Option<usize>,
    /// Which of those come from whom.
    borrowed: Vec<Route>,
    /// Which of this rank's own keys go to whom.
    lent: Vec<Route>,
    calls: Vec<Call>,
}

impl Visit {
    fn new(builder: &Builder, pieces: &[Vec<Piece>], steps: &[usize]) -> Self {
        let (job, rank, world) = (builder.job, builder.rank, pieces.len());
        let own = &pieces[rank];
        if steps == [0] {
            return Visit { keys: None, borrowed: vec![], lent: vec![], calls: calls(job, blocks(job, own, own)) };
        }
        let lend = |peer: usize| (peer, needed(job, &pieces[peer], own).map(|piece| piece.rows()).collect());
        let mut borrowed: Vec<Route> = steps.iter().map(|step| ((rank + world - step) % world, vec![])).collect();
        let from = |(n, (peer, _)): (usize, &Route)| needed(job, own, &pieces[*peer]).map(move |piece| (n, piece));
        let mut arriving: Vec<(usize, Piece)> = borrowed.iter().enumerate().flat_map(from).collect();
        arriving.sort_by_key(|(_, piece)| (piece.document, piece.positions.start));
        let mut row = 0;
        for (n, piece) in &arriving {
            borrowed[*n].1.push(row..row + piece.positions.len());
            row += piece.positions.len();
        }
        let keys = Piece::in_a_row(arriving.into_iter().map(|(_, piece)| (piece.document, piece.positions)));
        let lent = steps.iter().map(|step| lend((rank + step) % world)).collect();
        Visit { keys: Some(rows_of(&keys)), borrowed, lent, calls: calls(job, blocks(job, own, &keys)) }
    }
}

/// The parcels that carry routes' rows of keys and of values, or of their gradients.
fn parcels(routes: &[Route], views: &[View; 2]) -> Vec<Parcel> {
    let mut parcels = Vec::new();
    for (peer, runs) in routes {
        for runs in runs.chunks(if runs.len() <= LOOSE_RUNS { 1 } else { runs.len() }) {
            parcels.extend(views.iter().map(|view| Parcel::of_runs(*peer, view, runs)));
        }
    }
    parcels
}

/// The visits, which start with one that has this rank's own keys, and the KV heads that make them together.
fn divide(builder: &Builder) -> (Vec<Visit>, Vec<Range<usize>>) {
    let (job, world, kv_heads) = (builder.job, builder.job.sharding.world(), builder.job.shape.kv_heads);
    let pieces: Vec<Vec<Piece>> = (0..world).map(|rank| job.sharding.pieces(rank)).collect();
    let sees = |rank: usize, step: usize| needed(job, &pieces[(rank + step) % world], &pieces[rank]).next().is_some();
    let steps: Vec<usize> = (1..world).filter(|&step| (0..world).any(|rank| sees(rank, step))).collect();
    let (rounds, stride) = match job.sharding.scheme() {
        Scheme::Llama3 { heads_k_stride } => (vec![[&[0], &steps[..]].concat()], heads_k_stride.min(kv_heads)),
        _ => {
            let count = steps.len().div_ceil((ROUND_KEYS / rows_of(&pieces[0]).max(1)).clamp(1, ROUND_STEPS));
            // The shorter rounds come first, since the first has the least work to hide behind.
            let round = |n: usize| part(steps.len(), count, n).rev().map(|n| steps[steps.len() - 1 - n]).collect();
            ([vec![0]].into_iter().chain((0..count).rev().map(round)).collect(), kv_heads)
        }
    };
    let mut visits: Vec<Visit> = rounds.iter().map(|steps| Visit::new(builder, &pieces, steps)).collect();
    // Every query sees itself, so the first visit reaches every row.
    visits[0].calls = open_rows(job, std::mem::take(&mut visits[0].calls), builder.tokens);
    (visits, (0..kv_heads).step_by(stride).map(|first| first..kv_heads.min(first + stride)).collect())
}

/// Starts the keys and values of rounds, and keeps those that it sends side by side while the heads stay the same.
#[derive(Default)]
struct Fetcher(Option<(Range<usize>, [View; 2])>);

impl Fetcher {
    fn fetch(&mut self, builder: &mut Builder, visit: &Visit, heads: &Range<usize>) -> (Pending, [View; 2]) {
        let mut own = [K, V].map(|role| builder.input(role).heads(heads));
        let Some(keys) = visit.keys else { return (builder.start(vec![], vec![]), own) };
        if visit.lent.iter().filter(|(_, runs)| (1..=LOOSE_RUNS).contains(&runs.len())).count() > 1 {
            let kept = self.0.take().filter(|(kept, _)| kept == heads);
            own = kept.map_or_else(|| own.map(|view| builder.contiguous(&view)), |(_, views)| views);
            self.0 = Some((heads.clone(), own.clone()));
        }
        let at_hand = [K, V].map(|role| builder.scratch(role, builder.job.dtype, keys, heads.len()));
        (builder.start(parcels(&visit.lent, &own), parcels(&visit.borrowed, &at_hand)), at_hand)
    }
}

pub(super) fn forward(builder: &mut Builder) {
    let ((visits, groups), mut fetcher) = (divide(builder), Fetcher::default());
    let all: Vec<&Call> = visits.iter().flat_map(|visit| &visit.calls).collect();
    let mut states: Vec<States> =
        groups.iter().map(|heads| States::new(builder, &all, builder.job.query_heads(heads))).collect();
    let count = visits.len();
    builder.pipeline(
        groups.len() * count,
        |builder, n| fetcher.fetch(builder, &visits[n % count], &groups[n / count]),
        |builder, n, at_hand| {
            visits[n % count].calls.iter().for_each(|call| states[n / count].attend(builder, call, &at_hand));
            Default::default()
        },
    );
}

pub(super) fn backward(builder: &mut Builder, has_dlse: bool) {
    let ((visits, groups), mut fetcher) = (divide(builder), Fetcher::default());
    let mut rounds: Vec<(&Visit, Range<usize>)> =
        groups.iter().flat_map(|heads| visits.iter().map(|visit| (visit, heads.clone()))).collect();
    let kv_heads = builder.job.shape.kv_heads;
    if visits.len() > 1 && kv_heads > 1 {
        // Half of a ring's own keys hide the first keys to arrive, and the other half the last gradients to leave.
        rounds[0].1 = part(kv_heads, 2, 0);
        rounds.push((&visits[0], part(kv_heads, 2, 1)));
    }
    let [dq, dk, dv] = [Dq, Dk, Dv].map(|role| builder.sum(role));
    if builder.job.sinks {
        builder.zero(&builder.result(Dsinks));
    }
    let compute = |builder: &mut Builder, n: usize, [k, v]: [View; 2]| {
        let (visit, kv_heads) = &rounds[n];
        let (heads, own) = (builder.job.query_heads(kv_heads), [&dk, &dv].map(|sum| sum.heads(kv_heads)));
        let sums = visit.keys.map_or(own.clone(), |keys| {
            let sums = [Dk, Dv].map(|role| builder.scratch(role, DType::F32, keys, kv_heads.len()));
            sums.iter().for_each(|sum| builder.zero(sum));
            sums
        });
        for call in &visit.calls {
            let (rows, keys) = (call.queries(), call.keys());
            let mut tensors = Tensors::new().with(Dq, dq.rows(&rows).heads(&heads));
            tensors.extend([Q, Out, Dout].map(|role| (role, builder.input(role).rows(&rows).heads(&heads))));
            let statistics = [Lse].into_iter().chain(has_dlse.then_some(Dlse));
            tensors.extend(statistics.map(|role| (role, builder.input(role).last(&rows).heads(&heads))));
            tensors.extend(
                [(K, &k), (V, &v), (Dk, &sums[0]), (Dv, &sums[1])].map(|(role, view)| (role, view.rows(&keys))),
            );
            call.launch(builder, tensors, &heads, true);
        }
        let added = parcels(&visit.lent, &own).into_iter().map(|parcel| Parcel { add: true, ..parcel });
        [parcels(&visit.borrowed, &sums), added.collect()]
    };
    builder.pipeline(rounds.len(), |builder, n| fetcher.fetch(builder, rounds[n].0, &rounds[n].1), compute);
    [(Dq, dq), (Dk, dk), (Dv, dv)].iter().for_each(|(role, sum)| builder.round(*role, sum));
}
