//! What one rank does in one pass, as data.

use std::collections::{HashMap, VecDeque};
use std::ops::Range;

use crate::{DType, Layout, Operation, Options, Role, Tensors};

/// A tensor that a program names.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Buffer {
    /// One of the caller's, with any strides. It is only read.
    Input(Role),
    /// One of [`Program::results`].
    Result(Role),
    /// Contiguous memory that lives from its [`Step::Allocate`] to its [`Step::Free`].
    Scratch(usize),
    /// [`Program::table`], on the device.
    Table,
}

/// A range of each axis of a buffer.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct View {
    /// The buffer.
    pub buffer: Buffer,
    /// The ranges.
    pub ranges: Vec<Range<usize>>,
    /// The whole buffer's dtype and shape.
    whole: Layout,
}

impl View {
    pub(super) fn new(buffer: Buffer, dtype: DType, shape: &[usize]) -> Self {
        View {
            buffer,
            ranges: shape.iter().map(|&length| 0..length).collect(),
            whole: Layout::contiguous(dtype, shape),
        }
    }

    /// The length of each axis.
    pub fn shape(&self) -> Vec<usize> {
        self.ranges.iter().map(Range::len).collect()
    }

    /// The bytes of its elements.
    pub fn bytes(&self) -> u64 {
        self.ranges.iter().map(|range| range.len() as u64).product::<u64>() * self.dtype().size() as u64
    }

    pub(super) fn dtype(&self) -> DType {
        self.whole.dtype()
    }

    /// A range of an axis, which is counted back from the last one, 1. The range counts from this view's start.
    pub(super) fn narrow(&self, back: usize, range: &Range<usize>) -> Self {
        let mut view = self.clone();
        let axis = &mut view.ranges[self.ranges.len() - back];
        debug_assert!(range.end <= axis.len());
        *axis = axis.start + range.start..axis.start + range.end;
        view
    }

    /// Some tokens of a tensor that has rows, such as `q`.
    pub(super) fn rows(&self, tokens: &Range<usize>) -> Self {
        self.narrow(3, tokens)
    }

    /// Some heads, of a tensor that has rows or of one like `lse`.
    pub(super) fn heads(&self, heads: &Range<usize>) -> Self {
        self.narrow(2, heads)
    }

    /// A range of the last axis: the tokens of `lse`, or the heads of `sinks`.
    pub(super) fn last(&self, range: &Range<usize>) -> Self {
        self.narrow(1, range)
    }

    /// Whether its elements are known to lie side by side.
    pub(super) fn is_contiguous(&self) -> bool {
        let mut inner = self.ranges.iter().zip(self.whole.shape()).skip_while(|(range, _)| range.len() <= 1).skip(1);
        !matches!(self.buffer, Buffer::Input(_)) && inner.all(|(range, &length)| range.len() == length)
    }
}

/// Contiguous scratch memory or part of a result, and the rank that it goes to or comes from.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Message {
    /// The other rank.
    pub peer: usize,
    /// The memory, which is never empty.
    pub view: View,
}

/// Which tokens a copy pairs, along the third axis from the last. An index has no token twice.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Rows<T = View> {
    /// Token n goes to token n.
    All,
    /// Token `index[n]` goes to token n.
    Gather(T),
    /// Token n goes to token `index[n]`.
    Scatter(T),
}

impl<T> Rows<T> {
    /// The same, with something made from the index.
    pub fn try_map<'a, U, E>(&'a self, convert: impl FnOnce(&'a T) -> Result<U, E>) -> Result<Rows<U>, E> {
        match self {
            Rows::All => Ok(Rows::All),
            Rows::Gather(index) => convert(index).map(Rows::Gather),
            Rows::Scatter(index) => convert(index).map(Rows::Scatter),
        }
    }
}

/// One thing to do. Each follows all earlier ones on the device, but for the transfers that have not been waited for.
#[derive(Clone, Debug, PartialEq)]
#[allow(clippy::large_enum_variant, reason = "most steps are copies")]
pub enum Step {
    /// Makes a scratch buffer, with any contents.
    Allocate(usize, Layout),
    /// Ends its life.
    Free(usize),
    /// Fills with zeros.
    Zero(View),
    /// Copies elements, rounding them to their new dtype.
    Copy {
        /// What is read.
        from: View,
        /// What is written.
        to: View,
        /// Which tokens go where.
        rows: Rows,
        /// Whether they are added to what is there. Both sides are f32 then.
        add: bool,
    },
    /// Runs one of the library's operations.
    Kernel {
        /// Which.
        operation: Operation,
        /// Its inputs and results.
        tensors: Vec<(Role, View)>,
        /// Its options.
        options: Box<Options>,
        /// How many scores it needs, over all its sequences and heads.
        scores: u64,
    },
    /// Starts all these transfers at once. Those between two ranks pair up in the order in which they are started.
    Start {
        /// What leaves.
        sends: Vec<Message>,
        /// What arrives.
        receives: Vec<Message>,
    },
    /// Waits for the transfers of the earliest `Start` that has not been waited for.
    Wait,
}

impl Step {
    fn views(&self) -> Vec<&View> {
        match self {
            Step::Allocate(..) | Step::Free(_) | Step::Wait => vec![],
            Step::Zero(view) => vec![view],
            Step::Copy { from, to, .. } => vec![from, to],
            Step::Kernel { tensors, .. } => tensors.iter().map(|(_, view)| view).collect(),
            Step::Start { sends, receives } => sends.iter().chain(receives).map(|message| &message.view).collect(),
        }
    }
}

/// One rank's part of one pass.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Program {
    /// The tensors that the executor allocates and returns. The steps write every element.
    pub results: Tensors<Layout>,
    /// The boundaries and indices that the steps read.
    pub table: Vec<i32>,
    /// What to do, in order.
    pub steps: Vec<Step>,
}

impl Program {
    /// Gives each scratch buffer the shortest life that `work` allows.
    pub(super) fn new(results: Tensors<Layout>, table: Vec<i32>, work: Vec<Step>) -> Self {
        let (mut lives, mut started) = (HashMap::<usize, (usize, usize, &Layout)>::new(), VecDeque::new());
        for (n, step) in work.iter().enumerate() {
            started.extend(matches!(step, Step::Start { .. }).then_some(step));
            let user = if *step == Step::Wait { started.pop_front().expect("a wait follows its start") } else { step };
            for view in user.views() {
                if let Buffer::Scratch(id) = view.buffer {
                    lives.entry(id).or_insert((n, n, &view.whole)).1 = n;
                }
            }
        }
        let mut steps: Vec<((usize, u8, usize), Step)> = Vec::new();
        for (id, (first, last, layout)) in lives {
            steps.extend([((first, 0, id), Step::Allocate(id, layout.clone())), ((last, 2, id), Step::Free(id))]);
        }
        steps.extend(work.into_iter().enumerate().map(|(n, step)| ((n, 1, 0), step)));
        steps.sort_by_key(|(place, _)| *place);
        Program { results, table, steps: steps.into_iter().map(|(_, step)| step).collect() }
    }

    /// The most scratch memory that is alive at once. Kernels' workspaces come on top.
    pub fn scratch_bytes(&self) -> u64 {
        let (mut sizes, mut alive, mut most) = (HashMap::new(), 0, 0);
        for step in &self.steps {
            match step {
                Step::Allocate(id, layout) => alive += *sizes.entry(id).or_insert(layout.bytes()),
                Step::Free(id) => alive -= sizes[id],
                _ => most = most.max(alive),
            }
        }
        most
    }
}
