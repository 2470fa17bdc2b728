//! Context parallelism: one sequence across many devices, forward and backward.
//!
//! Each rank makes a [`Group`] from its device and a [`Transport`], and calls it with its own tokens, as [`Sharding`]
//! divides them. Here the ranks are threads. With the feature `nccl`, `Nccl` joins processes.
//!
//! ```
//! use std::time::Duration;
//! use tilefold::parallel::{Documents, Group, Scheme, Sharding, Threads};
//! use tilefold::{Device, Options, Tensors};
//!
//! let sharding = Sharding::new(Scheme::Zigzag, 2, &[0, 11])?;
//! let rank = |(rank, transport)| {
//!     let device = Device::reference();
//!     let tokens = sharding.tokens(rank)?.into_iter().flatten();
//!     let data: Vec<f32> = tokens.flat_map(|token| [token as f32; 4]).collect();
//!     let x = device.tensor(&[1, data.len() / 4, 1, 4], &data)?;
//!     let mut group = Group::new(&device, transport)?;
//!     group.attention(Scheme::Zigzag, &Documents::Dense, &Tensors::qkv(&x, &x, &x), &Options::causal())
//! };
//! std::thread::scope(|scope| {
//!     for member in Threads::group(2, Duration::from_secs(60)).into_iter().enumerate() {
//!         scope.spawn(move || rank(member).unwrap());
//!     }
//! });
//! # Ok::<(), tilefold::Error>(())
//! ```

mod execute;
mod moves;
#[cfg(feature = "nccl")]
mod nccl;
mod threads;
mod transport;

#[cfg(feature = "nccl")]
pub use nccl::Nccl;
pub use threads::Threads;
pub use tilefold_core::parallel::{Documents, Llama3Slice, Scheme, Sharding};
pub use transport::{Message, Transport};

/// The schedules as data, for an executor of your own.
pub use tilefold_core::parallel as schedule;

use execute::Executor;
use schedule::{Pass, Request};

use crate::{DType, Device, Error, Gradients, Layout, Operation, Options, Problem, Result, Role, Tensor, Tensors};

/// What attention returns for a rank's own queries.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Output {
    /// `[B, S, H, Dv]`, or `[T, H, Dv]` when packed.
    pub out: Tensor,
    /// `[B, H, S]`, or `[H, T]` when packed.
    pub lse: Tensor,
}

/// One rank of those that share a sequence. All of them have to make the same calls in the same order.
///
/// A call that any rank refuses, or that ranks disagree on, is an error on all of them, and the group stays usable. After
/// any other error it is closed. It keeps its scratch memory between calls, so let a model's layers share one.
pub struct Group {
    /// It is dropped before the memory that it may be using.
    transport: Option<Box<dyn Transport>>,
    executor: Executor,
}

impl Group {
    /// A rank that computes on `device`.
    pub fn new(device: &Device, transport: impl Transport + 'static) -> Result<Self> {
        Ok(Group { transport: Some(Box::new(transport)), executor: Executor::new(device)? })
    }

    /// Attention of this rank's queries to all ranks' keys.
    ///
    /// `inputs` has its `q`, `k` and `v`, and any `alibi_slopes` and `sinks`, whose values are the same on every rank.
    pub fn attention(
        &mut self,
        scheme: Scheme,
        documents: &Documents,
        inputs: &Tensors<&Tensor>,
        options: &Options,
    ) -> Result<Output> {
        let request = Request::new(scheme, documents.clone(), &layouts(inputs), options, "a forward pass");
        let results = self.run(request, Pass::Forward, inputs)?;
        Ok(Output { out: results.require(Role::Out)?.clone(), lse: results.require(Role::Lse)?.clone() })
    }

    /// The gradients of this rank's inputs, from an attention call's arguments and output, and the gradient of
    /// `output.out`. `inputs` may also have [`Role::Dlse`]. The ranks' `dsinks` add up to the gradient of `sinks`.
    pub fn backward(
        &mut self,
        scheme: Scheme,
        documents: &Documents,
        inputs: &Tensors<&Tensor>,
        output: &Output,
        dout: &Tensor,
        options: &Options,
    ) -> Result<Gradients> {
        let given = inputs.clone().with(Role::Out, &output.out).with(Role::Lse, &output.lse).with(Role::Dout, dout);
        let mut attended = layouts(inputs);
        let pass = Pass::Backward { dlse: attended.take(Role::Dlse).is_some() };
        let request = Request::new(scheme, documents.clone(), &attended, options, "a backward pass");
        let request = request.and_then(|request| check_backward(&given, options).map(|()| request));
        Gradients::among(self.run(request, pass, &given)?)
    }

    fn run(&mut self, request: Result<Request>, pass: Pass, inputs: &Tensors<&Tensor>) -> Result<Tensors<Tensor>> {
        let closed = || Error::Peer("this group was closed by an earlier error".into());
        let (mut transport, mut is_sound) = (self.transport.take().ok_or_else(closed)?, true);
        let gather = |bytes: &[u8]| transport.gather(bytes).inspect_err(|_| is_sound = false);
        let job = match request.and_then(|request| self.executor.check(inputs).map(|()| request)) {
            Ok(request) => request.agree(gather),
            Err(error) => schedule::decline(&error.to_string(), gather).and(Err(error)),
        };
        let results = job.and_then(|job| {
            let program = job.program(transport.rank(), pass);
            program
                .and_then(|program| self.executor.run(&program, inputs, &mut *transport))
                .inspect_err(|_| is_sound = false)
        });
        self.transport = is_sound.then_some(transport);
        results
    }
}

fn layouts(tensors: &Tensors<&Tensor>) -> Tensors<Layout> {
    tensors.map(|tensor| tensor.layout().clone())
}

/// Checks the tensors that only the backward pass takes, once the others are known to be valid.
fn check_backward(given: &Tensors<&Tensor>, options: &Options) -> Result<()> {
    let mut layouts = layouts(given);
    layouts.take(Role::AlibiSlopes);
    if layouts.require(Role::Q)?.shape().len() == 3 {
        layouts.extend([Role::CuSeqlensQ, Role::CuSeqlensK].map(|role| (role, Layout::contiguous(DType::I32, &[2]))));
    }
    let problem = Problem::new(Operation::Backward, layouts, options)?;
    let [found, expected] =
        [Role::Out, Role::Dq].map(|role| problem.layouts().get(role).map_or(DType::F32, Layout::dtype));
    if found != expected {
        return Err(Error::invalid(
            Role::Out.name(),
            format!("dtype {found}"),
            format!("{expected}, as these options give"),
        ));
    }
    Ok(())
}
