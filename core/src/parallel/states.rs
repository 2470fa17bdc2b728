//! Where each row's `(out, lse)` lies while the calls of a forward pass are merged into it.
//!
//! A merge cannot write what it reads, so rows go back and forth between two f32 states. A row's last merge writes the
//! result, and so does a call that is alone in its rows.

use std::ops::Range;

use super::blocks::{Band, Block};
use super::builder::Builder;
use super::calls::Call;
use super::job::Job;
use super::program::View;
use super::sharding::overlap;
use crate::Role::*;
use crate::{Alignment, DType, Operation, Options, Tensors};

/// Marks the calls that are the first in all their rows. A call that is the first in only some comes after calls
/// without keys for those.
pub(super) fn open_rows(job: &Job, calls: Vec<Call>, tokens: usize) -> Vec<Call> {
    let (mut untouched, mut opened) = (Vec::from_iter(Some(0..tokens)), Vec::new());
    for mut call in calls {
        let rows = call.queries();
        let new: Vec<_> = untouched.iter().map(|run| overlap(run, &rows)).filter(|run| !run.is_empty()).collect();
        let rest = |run: &Range<usize>| [overlap(run, &(0..rows.start)), overlap(run, &(rows.end..tokens))];
        untouched = untouched.iter().flat_map(rest).filter(|run| !run.is_empty()).collect();
        call.is_first = new.first() == Some(&rows);
        for queries in new.into_iter().filter(|_| !call.is_first) {
            let block = Block { document: 0, queries, keys: 0..0, origin: [0; 2], band: Band::of(job, 0) };
            let mut blank = Call::new(block, Alignment::TopLeft);
            blank.is_first = true;
            opened.push(blank);
        }
        opened.push(call);
    }
    opened
}

/// `out` and `lse`.
#[derive(Clone)]
struct State(View, View);

impl State {
    fn new(builder: &mut Builder, tokens: usize, heads: usize) -> Self {
        State(builder.scratch(Out, DType::F32, tokens, heads), builder.scratch(Lse, DType::F32, tokens, heads))
    }

    fn rows(&self, rows: &Range<usize>) -> Self {
        State(self.0.rows(rows), self.1.last(rows))
    }
}

/// Rows that all the same calls write.
struct Run {
    rows: Range<usize>,
    /// Which of the two states holds them.
    side: usize,
    calls_left: usize,
}

/// The rows of some heads.
pub(super) struct States {
    heads: Range<usize>,
    runs: Vec<Run>,
    sides: [State; 2],
    result: State,
}

impl States {
    pub fn new(builder: &mut Builder, calls: &[&Call], heads: Range<usize>) -> Self {
        let mut cuts: Vec<usize> = calls.iter().flat_map(|call| [call.queries().start, call.queries().end]).collect();
        cuts.sort_unstable();
        cuts.dedup();
        let mut states = States {
            runs: cuts.windows(2).map(|pair| Run { rows: pair[0]..pair[1], side: 0, calls_left: 0 }).collect(),
            sides: [(); 2].map(|()| State::new(builder, builder.tokens, heads.len())),
            result: State(builder.result(Out).heads(&heads), builder.result(Lse).heads(&heads)),
            heads,
        };
        calls.iter().for_each(|call| states.runs(&call.queries()).iter_mut().for_each(|run| run.calls_left += 1));
        states
    }

    fn runs(&mut self, rows: &Range<usize>) -> &mut [Run] {
        let [first, end] = [rows.start, rows.end].map(|row| self.runs.partition_point(|run| run.rows.start < row));
        &mut self.runs[first..end]
    }

    /// Runs the next of the calls on `keys` and `values`, and merges what it finds.
    pub fn attend(&mut self, builder: &mut Builder, call: &Call, [keys, values]: &[View; 2]) {
        let (rows, sides, result, heads) =
            (call.queries(), self.sides.clone(), self.result.clone(), self.heads.clone());
        let runs = self.runs(&rows);
        runs.iter_mut().for_each(|run| run.calls_left -= 1);
        let is_alone = call.is_first && runs.iter().all(|run| run.calls_left == 0);
        let found = match call.is_first {
            true if is_alone => result.rows(&rows),
            true => sides[0].rows(&rows),
            false => State::new(builder, rows.len(), heads.len()),
        };
        let inputs = Tensors::qkv(
            builder.input(Q).rows(&rows).heads(&heads),
            keys.rows(&call.keys()),
            values.rows(&call.keys()),
        );
        call.launch(builder, inputs.with(Out, found.0.clone()).with(Lse, found.1.clone()), &heads, false);
        if is_alone {
            return;
        }
        for alike in runs.chunk_by_mut(|a, b| a.side == b.side && (a.calls_left == 0) == (b.calls_left == 0)) {
            let (part, side, is_done) =
                (alike[0].rows.start..alike[alike.len() - 1].rows.end, alike[0].side, alike[0].calls_left == 0);
            let (old, merged) = (sides[side].rows(&part), if is_done { &result } else { &sides[1 - side] }.rows(&part));
            if !call.is_first {
                let new = found.rows(&(part.start - rows.start..part.end - rows.start));
                let tensors =
                    [(OutA, old.0), (LseA, old.1), (OutB, new.0), (LseB, new.1), (Out, merged.0), (Lse, merged.1)];
                let options = Options { kernels: builder.job.options.kernels, ..Options::default() };
                builder.kernel(Operation::Merge, Tensors::from_iter(tensors), options, 0);
                alike.iter_mut().for_each(|run| run.side = 1 - side);
            } else if is_done {
                builder.copy(&old.0, &merged.0);
                builder.copy(&old.1, &merged.1);
            }
        }
    }
}
