//! A call, and what is known of its answer.

use std::ops::Range;

use tilefold::{DType, HostTensor, Layout, Operation, Options, Problem, Role, Tensors};

use crate::relayout::{gather, poisoned, spread};
use crate::{Batch, mask, normal};

/// A call to hold to the reference.
#[derive(Clone, Debug)]
pub struct Case {
    /// What to compute.
    pub operation: Operation,
    /// The inputs, and any results that have a layout of their own.
    pub tensors: Tensors<HostTensor>,
    /// The options.
    pub options: Options,
    /// Answers from elsewhere, which the reference has to match as well.
    pub known: Tensors<HostTensor>,
    /// A bad index in the inputs.
    pub fault: Option<Fault>,
}

/// What a bad index has to lead to.
#[derive(Clone, Debug)]
pub struct Fault {
    /// The tensor that the status has to name.
    pub tensor: Role,
    /// Inputs without the fault, whose answers the other rows have to match.
    pub clean: Tensors<HostTensor>,
    /// The queries, and in a backward pass also the keys, that have to come out NaN, counted through the batch.
    pub spoiled: Range<usize>,
}

impl From<Batch> for Case {
    fn from(batch: Batch) -> Self {
        Case { options: batch.options(), ..Case::new(Operation::Forward, batch.tensors()) }
    }
}

impl Case {
    /// An operation with default options.
    pub fn new(operation: Operation, tensors: Tensors<HostTensor>) -> Self {
        Case { operation, tensors, options: Options::default(), known: Tensors::new(), fault: None }
    }

    /// The validated call.
    pub fn problem(&self) -> tilefold::Result<Problem> {
        Problem::new(self.operation, self.tensors.map(|tensor| tensor.layout().clone()), &self.options)
    }

    /// One of its tensors.
    ///
    /// # Panics
    /// If it has none for that role.
    pub fn tensor(&self, role: Role) -> &HostTensor {
        self.tensors.get(role).expect("the case has this tensor")
    }

    /// With these options, and those that its tensors need.
    pub fn options(self, options: Options) -> Self {
        let Options { latent, block_size, .. } = self.options;
        Case { options: Options { latent, block_size, ..options }, ..self }
    }

    /// With a causal mask.
    pub fn causal(mut self) -> Self {
        self.options.causal = true;
        self
    }

    /// With one more tensor, or another in its place.
    pub fn with(self, role: Role, tensor: HostTensor) -> Self {
        Case { tensors: self.tensors.with(role, tensor), ..self }
    }

    /// With each element of a tensor replaced by `change(row, column, value)`.
    pub fn map(self, role: Role, change: impl Fn(usize, usize, f64) -> f64) -> Self {
        let mut tensor = self.tensor(role).clone();
        let (width, values) = (*tensor.shape().last().unwrap_or(&1), tensor.values().collect::<Vec<_>>());
        tensor.assign(values.into_iter().enumerate().map(|(n, value)| change(n / width, n % width, value)));
        self.with(role, tensor)
    }

    /// With every element of a tensor at one value.
    pub fn fill(self, role: Role, value: f64) -> Self {
        self.map(role, |_, _, _| value)
    }

    /// With a tensor multiplied.
    pub fn scale(self, role: Role, factor: f64) -> Self {
        self.map(role, |_, _, value| value * factor)
    }

    /// With q = 0 and V\[j\] = j, so that the output is the mean visible index.
    pub fn ramp(self) -> Self {
        self.fill(Role::Q, 0.0).map(Role::V, |row, _, _| row as f64)
    }

    /// With random sinks.
    pub fn sinks(self) -> Self {
        let heads = self.heads();
        self.with(Role::Sinks, normal(DType::F32, &[heads], 5)).scale(Role::Sinks, 3.0)
    }

    /// With ALiBi slopes, the same for every sequence unless `batch` is given.
    pub fn alibi(self, batch: Option<usize>) -> Self {
        let shape: Vec<usize> = batch.into_iter().chain([self.heads()]).collect();
        self.with(Role::AlibiSlopes, HostTensor::from_fn(DType::F32, &shape, |n| 0.5f64.powi(1 + n as i32 % 8)))
    }

    /// With a random bias of this shape, in the queries' dtype.
    pub fn bias(self, shape: &[usize]) -> Self {
        let bias = normal(self.tensor(Role::Q).layout().dtype(), shape, 6);
        self.with(Role::Bias, bias)
    }

    /// With one of the masks, as [`mask`] makes it.
    pub fn mask(self, role: Role, shape: &[usize], shows: impl Fn(usize, usize) -> bool) -> Self {
        self.with(role, mask(shape, shows))
    }

    /// The same for a mask of blocks of this size.
    pub fn blocks(mut self, size: [u32; 2], shape: &[usize], shows: impl Fn(usize, usize) -> bool) -> Self {
        self.options.block_size = Some(size);
        self.mask(Role::BlockMask, shape, shows)
    }

    /// With the gradient of its bias among the results.
    pub fn dbias(mut self) -> Self {
        self.options.bias_gradient = true;
        self
    }

    /// Knowing that every element of each row of `out` is that row's entry of `rows`.
    pub fn expect_rows(mut self, rows: &[f64]) -> Self {
        let out = self.layout(Role::Out);
        let width = out.shape()[out.shape().len() - 1];
        self.known.set(Role::Out, HostTensor::from_fn(DType::F32, out.shape(), |n| rows[n / width]));
        self
    }

    /// With a tensor or a result laid out in another `order` of its axes, with gaps and an offset. An empty order keeps
    /// the usual one.
    pub fn moved(self, role: Role, order: &[usize], gap: usize, offset: usize) -> Self {
        let old = self.layout(role);
        let usual: Vec<usize> = (0..old.shape().len()).collect();
        let layout = spread(&old, if order.is_empty() { &usual } else { order }, gap, offset);
        let tensor = match self.tensors.get(role) {
            Some(tensor) => gather(&[(tensor, layout)]).remove(0),
            None => poisoned(layout, 8),
        };
        self.with(role, tensor)
    }

    /// With tensors of one shape as slices of one tensor, whose axes lie in `order`. The slices' axis is the last
    /// number, as in `[0, 1, 4, 2, 3]` for `[B, S, 3, H, D]`.
    pub fn fused(mut self, roles: &[Role], order: &[usize]) -> Self {
        let one = self.layout(roles[0]);
        let whole = spread(&Layout::contiguous(one.dtype(), &[one.shape(), &[roles.len()]].concat()), order, 0, 0);
        let slice = |n: usize| whole.select(one.shape().len(), n).expect("there is a slice for each role");
        let parts: Vec<_> = roles.iter().enumerate().map(|(n, &role)| (self.tensor(role), slice(n))).collect();
        let views = gather(&parts);
        self.tensors.extend(roles.iter().copied().zip(views));
        self
    }

    /// The backward pass of this forward case, from the reference's `out` and `lse`, with a random `dout` unless it has one.
    pub fn backward(mut self) -> Self {
        let out = self.layout(Role::Out);
        let dtype = self.tensor(Role::Q).layout().dtype();
        let dout = self.tensors.take(Role::Dout).unwrap_or_else(|| normal(dtype, out.shape(), 77));
        let problem = self.problem().expect("the case is valid");
        tilefold::reference::run(&problem, &mut self.tensors).expect("the case has no fault");
        Case { operation: Operation::Backward, ..self }.with(Role::Dout, dout)
    }

    /// With a random gradient of `lse`.
    pub fn dlse(self) -> Self {
        let dlse = normal(DType::F32, self.tensor(Role::Lse).shape(), 78);
        self.with(Role::Dlse, dlse)
    }

    /// With one entry of an index tensor made bad, which has to spoil just these queries.
    pub fn corrupt(self, role: Role, entry: usize, value: i64, spoiled: Range<usize>) -> Self {
        let fault = Fault { tensor: role, clean: self.tensors.clone(), spoiled };
        let width = *self.tensor(role).shape().last().unwrap_or(&1);
        let case = self.map(role, |row, column, old| if row * width + column == entry { value as f64 } else { old });
        Case { fault: Some(fault), ..case }
    }

    fn heads(&self) -> usize {
        let shape = self.tensor(Role::Q).shape();
        shape[shape.len() - 2]
    }

    /// A tensor's layout, or the one that a result gets by default.
    pub(crate) fn layout(&self, role: Role) -> Layout {
        let default = || {
            let mut inputs = self.clone();
            if self.operation == Operation::Forward {
                inputs.tensors.take(Role::Dout);
                inputs.tensors.take(Role::Out);
            }
            inputs.problem().expect("the case is valid").layouts().get(role).expect("the case has this result").clone()
        };
        self.tensors.get(role).map_or_else(default, |tensor| tensor.layout().clone())
    }
}
