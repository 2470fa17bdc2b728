//! Attention's place in candle's graph.
//!
//! A custom operator has at most three inputs. With more, the extra ones feed a chain of scalar links. The last link's
//! result is `out`, and its backward step computes every gradient and leaves the others' for them to collect.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::thread::{self, ThreadId};

use candle_core::{CpuStorage, CudaStorage, CustomOp3, DType, Layout, MetalStorage, Result, Shape, Storage, Tensor};
use tilefold::{Error, Operation, Options, Role, Tensors};

use crate::convert::failed;
use crate::{Fresh, Step};

/// Each input that has a gradient, and that gradient.
const GRADIENTS: [(Role, Role); 5] = [
    (Role::Q, Role::Dq),
    (Role::K, Role::Dk),
    (Role::V, Role::Dv),
    (Role::Sinks, Role::Dsinks),
    (Role::Bias, Role::Dbias),
];

/// What the links of one call share.
struct Saved {
    /// The inputs and `lse`.
    tensors: Tensors<Tensor>,
    options: Options,
    /// By thread, since several may differentiate one graph.
    gradients: Mutex<HashMap<ThreadId, Tensors<Fresh>>>,
}

#[derive(Clone, Copy)]
enum Input {
    Tensor(Role),
    Link,
    Unused,
}

struct Link {
    saved: Arc<Saved>,
    inputs: [Input; 3],
    is_first: bool,
    is_last: bool,
    /// Already computed, and handed over when candle asks for it.
    result: Mutex<Option<Fresh>>,
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// `out` as a tensor that leads back to those inputs that are in a graph.
pub fn record(inputs: &Tensors<&Tensor>, options: &Options, mut results: Tensors<Fresh>) -> Result<Tensor> {
    let [out, lse] = [Role::Out, Role::Lse].map(|role| results.take(role).expect("a forward call has both results"));
    let tracked = inputs.iter().filter(|(_, tensor)| tensor.track_op() && tensor.dtype().is_float());
    let mut waiting: Vec<_> = tracked.map(|(role, &tensor)| (Input::Tensor(role), tensor.clone())).collect();
    let Some((_, any)) = waiting.first().cloned() else { return Ok(out.into()) };
    let bias_gradient = inputs.get(Role::Bias).is_some_and(|bias| bias.track_op());
    let saved = Arc::new(Saved {
        tensors: inputs.map(|tensor| tensor.detach()).with(Role::Lse, lse.into()),
        options: Options { f32_output: false, bias_gradient, ..*options },
        gradients: Mutex::default(),
    });
    let mut is_first = true;
    let mut link = |group: Vec<(Input, Tensor)>, result: Fresh, is_last: bool| {
        let unused = (Input::Unused, any.detach());
        let [a, b, c] = [0, 1, 2].map(|n| group.get(n).unwrap_or(&unused));
        let (is_first, result) = (std::mem::take(&mut is_first), Mutex::new(Some(result)));
        a.1.apply_op3(&b.1, &c.1, Link { saved: saved.clone(), inputs: [a.0, b.0, c.0], is_first, is_last, result })
    };
    while waiting.len() > 3 {
        let scalar = Fresh::copy_of(&Tensor::zeros((), DType::F32, any.device())?)?;
        let joined = link(waiting.split_off(waiting.len() - 3), scalar, false)?;
        waiting.push((Input::Link, joined));
    }
    link(waiting, out, true)
}

impl Saved {
    fn differentiate(&self, out: &Tensor, dout: &Tensor) -> Result<Tensors<Fresh>> {
        let dout = dout.to_dtype(self.tensors.require(Role::Q).map_err(failed)?.dtype())?;
        let tensors = self.tensors.as_ref().with(Role::Out, out).with(Role::Dout, &dout);
        Step::new().run(Operation::Backward, &tensors, &self.options)
    }
}

/// The forward step on one kind of device.
macro_rules! hand_over {
    ($method:ident, $storage:ty, $variant:path) => {
        fn $method(
            &self,
            _: &$storage,
            _: &Layout,
            _: &$storage,
            _: &Layout,
            _: &$storage,
            _: &Layout,
        ) -> Result<($storage, Shape)> {
            match lock(&self.result).take() {
                Some(Fresh { storage: $variant(storage), shape }) => Ok((storage, shape)),
                _ => unreachable!("a link is applied once, on its inputs' device"),
            }
        }
    };
}

impl CustomOp3 for Link {
    fn name(&self) -> &'static str {
        "tilefold-attention"
    }

    hand_over!(cpu_fwd, CpuStorage, Storage::Cpu);
    hand_over!(cuda_fwd, CudaStorage, Storage::Cuda);
    hand_over!(metal_fwd, MetalStorage, Storage::Metal);

    fn bwd(
        &self,
        a: &Tensor,
        b: &Tensor,
        c: &Tensor,
        result: &Tensor,
        gradient: &Tensor,
    ) -> Result<(Option<Tensor>, Option<Tensor>, Option<Tensor>)> {
        let thread = thread::current().id();
        let mut gradients = if self.is_last {
            self.saved.differentiate(result, gradient)?
        } else {
            lock(&self.saved.gradients).remove(&thread).expect("the link after this one has run")
        };
        let mut collect = |n: usize, input: &Tensor| match self.inputs[n] {
            Input::Tensor(role) => {
                let found = GRADIENTS.iter().find(|pair| pair.0 == role).and_then(|pair| gradients.take(pair.1));
                let refusal = || Error::invalid(role.name(), "a tensor that needs a gradient", "a detached one");
                found.map(|found| Some(found.into())).ok_or_else(|| failed(refusal()))
            }
            Input::Link => input.zeros_like().map(Some),
            Input::Unused => Ok(None),
        };
        let collected = (collect(0, a)?, collect(1, b)?, collect(2, c)?);
        if !self.is_first {
            lock(&self.saved.gradients).insert(thread, gradients);
        }
        Ok(collected)
    }
}
