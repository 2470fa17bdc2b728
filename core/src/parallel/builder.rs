//! Writing a program: its buffers, and transfers between views of any layout.

use std::collections::{HashMap, VecDeque};
use std::ops::Range;

use super::job::{Job, Pass};
use super::program::{Buffer, Message, Program, Rows, Step, View};
use super::sharding::rows_of;
use crate::Role::{self, *};
use crate::{DType, Layout, Operation, Options, Tensors};

/// What goes to a rank or comes from it, in one message. The rank may be this one.
#[derive(Clone)]
pub(super) struct Parcel {
    pub peer: usize,
    pub view: View,
    /// Runs of the view's tokens, if it is not all of them.
    pub runs: Option<Vec<Range<usize>>>,
    /// Whether what arrives is added to the view.
    pub add: bool,
}

impl Parcel {
    pub fn new(peer: usize, view: View) -> Self {
        Parcel { peer, view, runs: None, add: false }
    }

    /// Some runs of a view's tokens, one after another.
    pub fn of_runs(peer: usize, view: &View, runs: &[Range<usize>]) -> Self {
        match runs {
            [first, .., last] if runs.windows(2).all(|pair| pair[0].end == pair[1].start) => {
                Parcel::new(peer, view.rows(&(first.start..last.end)))
            }
            [only] => Parcel::new(peer, view.rows(only)),
            _ => Parcel { runs: Some(runs.to_vec()), ..Parcel::new(peer, view.clone()) },
        }
    }

    /// The shape of its message.
    fn shape(&self) -> Vec<usize> {
        let tokens = |runs: &Vec<Range<usize>>| self.view.rows(&(0..runs.iter().map(Range::len).sum())).shape();
        self.runs.as_ref().map_or_else(|| self.view.shape(), tokens)
    }
}

/// Transfers that have been started.
#[must_use]
pub(super) struct Pending {
    /// Which of the program's starts it is, if anything travels.
    start: Option<usize>,
    /// Where things arrive, and where they belong.
    deliveries: Vec<(View, Parcel)>,
}

pub(super) struct Builder<'a> {
    pub job: &'a Job,
    pub rank: usize,
    /// This rank's tokens.
    pub tokens: usize,
    steps: Vec<Step>,
    table: Vec<i32>,
    tabled: HashMap<Vec<usize>, Range<usize>>,
    scratches: usize,
    /// How many starts there have been, and how many waits.
    progress: [usize; 2],
}

impl<'a> Builder<'a> {
    pub fn new(job: &'a Job, rank: usize) -> Self {
        let tokens = rows_of(&job.sharding.pieces(rank));
        Builder {
            job,
            rank,
            tokens,
            steps: vec![],
            table: vec![],
            tabled: HashMap::new(),
            scratches: 0,
            progress: [0; 2],
        }
    }

    pub fn finish(self, pass: Pass) -> Program {
        let roles = if pass == Pass::Forward {
            &[Out, Lse][..]
        } else {
            &[Dq, Dk, Dv, Dsinks][..3 + usize::from(self.job.sinks)]
        };
        let layout = |view: View| Layout::contiguous(view.dtype(), &view.shape());
        let results = roles.iter().map(|&role| (role, layout(self.result(role)))).collect();
        Program::new(results, self.table, self.steps)
    }

    /// The shape of a role's tensor, with so many tokens and heads.
    fn shape(&self, role: Role, tokens: usize, heads: usize) -> Vec<usize> {
        let shape = &self.job.shape;
        let inner = match role {
            AlibiSlopes => return self.job.slopes.clone().unwrap_or_default(),
            Sinks | Dsinks => return vec![heads],
            Lse | Dlse => vec![heads, tokens],
            Q | K | Dq | Dk => vec![tokens, heads, shape.head_dim],
            _ => vec![tokens, heads, shape.value_dim],
        };
        (!shape.packed).then_some(shape.batch).into_iter().chain(inner).collect()
    }

    /// The dtype that the caller's tensor of a role has.
    pub fn dtype(&self, role: Role) -> DType {
        match role {
            Q | K | V | Dout => self.job.dtype,
            Out | Dq | Dk | Dv => self.job.result_dtype(),
            _ => DType::F32,
        }
    }

    fn whole(&self, buffer: Buffer, role: Role) -> View {
        let heads = if is_of_keys(role) { self.job.shape.kv_heads } else { self.job.shape.heads };
        View::new(buffer, self.dtype(role), &self.shape(role, self.tokens, heads))
    }

    pub fn input(&self, role: Role) -> View {
        self.whole(Buffer::Input(role), role)
    }

    pub fn result(&self, role: Role) -> View {
        self.whole(Buffer::Result(role), role)
    }

    /// New memory that is shaped like a role's tensor.
    pub fn scratch(&mut self, role: Role, dtype: DType, tokens: usize, heads: usize) -> View {
        self.allocate(dtype, &self.shape(role, tokens, heads))
    }

    fn allocate(&mut self, dtype: DType, shape: &[usize]) -> View {
        self.scratches += 1;
        View::new(Buffer::Scratch(self.scratches - 1), dtype, shape)
    }

    /// Numbers on the device.
    pub fn table(&mut self, numbers: Vec<usize>) -> View {
        let range = self.tabled.entry(numbers).or_insert_with_key(|numbers| {
            self.table.extend(numbers.iter().map(|&number| number as i32));
            self.table.len() - numbers.len()..self.table.len()
        });
        View::new(Buffer::Table, DType::I32, &[range.end]).last(range)
    }

    pub fn zero(&mut self, view: &View) {
        self.steps.extend((view.bytes() > 0).then(|| Step::Zero(view.clone())));
    }

    pub fn copy(&mut self, from: &View, to: &View) {
        self.push_copy(from, to, Rows::All, false);
    }

    /// A copy that has no gaps.
    pub fn contiguous(&mut self, from: &View) -> View {
        self.pack(&Parcel::new(self.rank, from.clone()))
    }

    fn push_copy(&mut self, from: &View, to: &View, rows: Rows, add: bool) {
        self.steps.extend((to.bytes() > 0).then(|| Step::Copy { from: from.clone(), to: to.clone(), rows, add }));
    }

    /// `pairs` counts the scores of one head of one dense sequence, or of all packed ones.
    pub fn kernel(&mut self, operation: Operation, tensors: Tensors<View>, options: Options, pairs: u64) {
        let rows = tensors.get(if operation == Operation::Merge { OutA } else { Q }).expect("a kernel has rows");
        if rows.bytes() == 0 {
            return;
        }
        let (shape, axes) = (rows.shape(), rows.ranges.len());
        let scores = pairs * (shape[..axes - 3].iter().product::<usize>() * shape[axes - 2]) as u64;
        let tensors = tensors.iter().map(|(role, view)| (role, view.clone())).collect();
        self.steps.push(Step::Kernel { operation, tensors, options: Box::new(options), scores });
    }

    fn index(&mut self, runs: &[Range<usize>]) -> View {
        self.table(runs.iter().cloned().flatten().collect())
    }

    /// A parcel's elements, side by side.
    fn pack(&mut self, parcel: &Parcel) -> View {
        if parcel.runs.is_none() && parcel.view.is_contiguous() {
            return parcel.view.clone();
        }
        let packed = self.allocate(parcel.view.dtype(), &parcel.shape());
        let rows = parcel.runs.as_ref().map_or(Rows::All, |runs| Rows::Gather(self.index(runs)));
        self.push_copy(&parcel.view, &packed, rows, false);
        packed
    }

    /// Starts transfers. A sender's parcels pair up with its receiver's in order, and have their dtypes and shapes.
    pub fn start(&mut self, outgoing: Vec<Parcel>, incoming: Vec<Parcel>) -> Pending {
        let (mut sends, mut receives, mut deliveries, mut kept) = (vec![], vec![], vec![], VecDeque::new());
        let is_filled = |parcel: &Parcel| parcel.view.bytes() > 0;
        for parcel in outgoing.into_iter().filter(is_filled) {
            match parcel.peer == self.rank {
                true if parcel.runs.is_none() => kept.push_back(parcel.view),
                true => kept.push_back(self.pack(&parcel)),
                false => sends.push(Message { peer: parcel.peer, view: self.pack(&parcel) }),
            }
        }
        for parcel in incoming.into_iter().filter(is_filled) {
            if parcel.peer == self.rank {
                deliveries.push((kept.pop_front().expect("a rank sends itself what it receives"), parcel));
            } else if parcel.runs.is_none() && !parcel.add && parcel.view.is_contiguous() {
                receives.push(Message { peer: parcel.peer, view: parcel.view });
            } else {
                let view = self.allocate(parcel.view.dtype(), &parcel.shape());
                receives.push(Message { peer: parcel.peer, view: view.clone() });
                deliveries.push((view, parcel));
            }
        }
        let start = (!sends.is_empty() || !receives.is_empty()).then(|| {
            self.steps.push(Step::Start { sends, receives });
            self.progress[0] += 1;
            self.progress[0] - 1
        });
        Pending { start, deliveries }
    }

    /// Waits for the earliest transfers that are under way, and puts what they bring in its place.
    pub fn complete(&mut self, pending: Pending) {
        if let Some(start) = pending.start {
            assert_eq!(start, self.progress[1], "transfers are completed in the order of their starts");
            self.steps.push(Step::Wait);
            self.progress[1] += 1;
        }
        for (arrived, parcel) in pending.deliveries {
            let rows = parcel.runs.as_ref().map_or(Rows::All, |runs| Rows::Scatter(self.index(runs)));
            self.push_copy(&arrived, &parcel.view, rows, parcel.add);
        }
    }

    /// Runs stages so that one's inputs arrive, and another's results leave, while the one between them computes.
    ///
    /// `fetch` starts a stage's inputs. `compute` gives what the stage sends and receives afterwards.
    pub fn pipeline<T>(
        &mut self,
        stages: usize,
        mut fetch: impl FnMut(&mut Self, usize) -> (Pending, T),
        mut compute: impl FnMut(&mut Self, usize, T) -> [Vec<Parcel>; 2],
    ) {
        let (mut next, mut returning) = ((stages > 0).then(|| fetch(self, 0)), None);
        for n in 0..stages {
            let (pending, inputs) = next.take().expect("each stage is fetched ahead");
            self.complete(pending);
            next = (n + 1 < stages).then(|| fetch(self, n + 1));
            let [outgoing, incoming] = compute(self, n, inputs);
            returning.take().into_iter().for_each(|pending| self.complete(pending));
            returning = Some(self.start(outgoing, incoming));
        }
        returning.into_iter().for_each(|pending| self.complete(pending));
    }

    /// Zeros to add a gradient's terms to: the result itself if it is f32.
    pub fn sum(&mut self, role: Role) -> View {
        let result = self.result(role);
        let sum = if result.dtype() == DType::F32 { result } else { self.allocate(DType::F32, &result.shape()) };
        self.zero(&sum);
        sum
    }

    /// Rounds a finished [`Self::sum`] to its result.
    pub fn round(&mut self, role: Role, sum: &View) {
        let result = self.result(role);
        if *sum != result {
            self.copy(sum, &result);
        }
    }
}

/// Whether a role's tensor has KV heads.
pub(super) fn is_of_keys(role: Role) -> bool {
    matches!(role, K | V | Dk | Dv)
}
