//! Choosing a device, and running on tensors that it owns.

use std::fmt;
use std::sync::Arc;

#[cfg(not(target_family = "wasm"))]
use crate::CudaBackend;
use crate::{
    Backend, Choice, Element, Error, Family, HostTensor, Layout, Operation, Options, Plan, Problem, Result, Role,
    Stage, Tensor, Tensors, WgpuBackend,
};

#[derive(Debug)]
pub(crate) enum Kind {
    #[cfg(not(target_family = "wasm"))]
    Cuda(CudaBackend),
    Wgpu(Box<WgpuBackend>),
    Reference,
}

/// A GPU, or the CPU reference. Clones are the same device, and can be used from any thread.
#[derive(Clone, Debug)]
pub struct Device(pub(crate) Arc<Kind>);

/// What attention returns.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Output {
    /// `[B, Sq, H, Dv]`, or `[Tq, H, Dv]` when packed.
    pub out: Tensor,
    /// `[B, H, Sq]`, or `[H, Tq]` when packed.
    pub lse: Tensor,
    /// The kernels that computed it.
    pub choice: Choice,
}

/// What the backward pass returns, shaped like the inputs.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Gradients {
    /// Of the queries.
    pub dq: Tensor,
    /// Of the keys.
    pub dk: Tensor,
    /// Of the values.
    pub dv: Tensor,
    /// Of the sinks, if there are any.
    pub dsinks: Option<Tensor>,
    /// Of the bias, with [`Options::bias_gradient`].
    pub dbias: Option<Tensor>,
}

impl Gradients {
    pub(crate) fn among(mut tensors: Tensors<Tensor>) -> Result<Self> {
        let [dq, dk, dv] = [Role::Dq, Role::Dk, Role::Dv].map(|role| tensors.require(role).cloned());
        Ok(Gradients {
            dq: dq?,
            dk: dk?,
            dv: dv?,
            dsinks: tensors.take(Role::Dsinks),
            dbias: tensors.take(Role::Dbias),
        })
    }
}

#[cfg(not(target_family = "wasm"))]
impl Device {
    /// The first GPU that CUDA can use, or else the best that wgpu can. With neither, the error says what to install.
    pub fn best() -> Result<Self> {
        crate::cuda::Compiler::require_nvrtc().and_then(|()| Self::cuda(0)).or_else(|_| Self::wgpu())
    }

    /// A CUDA device.
    pub fn cuda(ordinal: usize) -> Result<Self> {
        CudaBackend::new(ordinal).map(Self::from)
    }

    /// The best wgpu adapter that works.
    pub fn wgpu() -> Result<Self> {
        pollster::block_on(Self::wgpu_async())
    }

    /// Waits for the device, and returns any bad index that a kernel has met since the last check.
    pub fn check(&self) -> Result<()> {
        pollster::block_on(self.check_async())
    }

    /// The CUDA backend, if this is one.
    pub fn as_cuda(&self) -> Option<&CudaBackend> {
        if let Kind::Cuda(backend) = &*self.0 { Some(backend) } else { None }
    }
}

impl Device {
    /// The f64 reference on the CPU. It is slow, and needs no driver.
    pub fn reference() -> Self {
        Device(Arc::new(Kind::Reference))
    }

    /// The best wgpu adapter that works, for callers that cannot block.
    pub async fn wgpu_async() -> Result<Self> {
        let adapters = crate::portable::adapters().await?;
        let mut opened = WgpuBackend::open(&adapters[0]).await;
        for adapter in &adapters[1..] {
            let Err(first) = opened else { break };
            opened = WgpuBackend::open(adapter).await.or(Err(first));
        }
        opened.map(Self::from)
    }

    /// The wgpu backend, if this is one.
    pub fn as_wgpu(&self) -> Option<&WgpuBackend> {
        if let Kind::Wgpu(backend) = &*self.0 { Some(backend) } else { None }
    }

    /// The kernel families that it can run, fastest first.
    pub fn families(&self) -> Vec<Family> {
        match &*self.0 {
            #[cfg(not(target_family = "wasm"))]
            Kind::Cuda(backend) => backend.families(),
            Kind::Wgpu(backend) => backend.families(),
            Kind::Reference => vec![Family::Reference],
        }
    }

    /// A contiguous tensor that holds `data`.
    pub fn tensor<T: Element>(&self, shape: &[usize], data: &[T]) -> Result<Tensor> {
        self.upload(&HostTensor::new(shape, data)?)
    }

    /// A tensor of zeros.
    pub fn zeros(&self, layout: &Layout) -> Result<Tensor> {
        Tensor::zeroed(self, layout, layout.bytes())
    }

    /// A copy of a host tensor's whole memory, with the same layout.
    pub fn upload(&self, host: &HostTensor) -> Result<Tensor> {
        let tensor = Tensor::zeroed(self, host.layout(), host.memory().len() as u64)?;
        tensor.write_bytes(0, host.memory())?;
        Ok(tensor)
    }

    /// Copies of host tensors. Those that share memory on the host share it here.
    pub fn upload_all(&self, host: &Tensors<HostTensor>) -> Result<Tensors<Tensor>> {
        let mut tensors = Tensors::<Tensor>::new();
        for (role, tensor) in host.iter() {
            let twin =
                host.iter().find(|(other, its)| tensors.has(*other) && Arc::ptr_eq(its.memory(), tensor.memory()));
            let copy = match twin {
                Some((other, _)) => tensors.require(other)?.view(tensor.layout().clone())?,
                None => self.upload(tensor)?,
            };
            tensors.set(role, copy);
        }
        Ok(tensors)
    }

    /// Attention. With a cache and new tokens, it appends them to the cache first.
    pub fn attention(&self, inputs: &Tensors<&Tensor>, options: &Options) -> Result<Output> {
        if inputs.has(Role::Out) && !inputs.has(Role::Lse) {
            return Err(Error::invalid("lse", "nothing", "a tensor beside `out`; `Device::run` can leave it out"));
        }
        let (tensors, choice) = self.run(Operation::Forward, inputs, options)?;
        Ok(Output { out: tensors.require(Role::Out)?.clone(), lse: tensors.require(Role::Lse)?.clone(), choice })
    }

    /// The gradients of an attention call, from its inputs, options and output, and the gradient of `output.out`. For a
    /// gradient that flows into `output.lse`, add [`Role::Dlse`] to the inputs.
    pub fn backward(
        &self,
        inputs: &Tensors<&Tensor>,
        output: &Output,
        dout: &Tensor,
        options: &Options,
    ) -> Result<Gradients> {
        let given = inputs.clone().with(Role::Out, &output.out).with(Role::Lse, &output.lse).with(Role::Dout, dout);
        Gradients::among(self.run(Operation::Backward, &given, options)?.0)
    }

    /// Any operation, once. It returns the given tensors together with the results that it had to allocate.
    pub fn run(
        &self,
        operation: Operation,
        given: &Tensors<&Tensor>,
        options: &Options,
    ) -> Result<(Tensors<Tensor>, Choice)> {
        let plan = self.plan(&Problem::new(operation, given.map(|tensor| tensor.layout().clone()), options)?)?;
        let tensors = plan.complete(given)?;
        plan.run(Stage::All, &tensors.as_ref())?;
        Ok((tensors, *plan.choice()))
    }

    /// Compiles a problem and allocates its workspace, so that it can run many times.
    pub fn plan(&self, problem: &Problem) -> Result<Plan> {
        Plan::new(self, problem)
    }

    /// The same as `check`, for callers that cannot block.
    pub async fn check_async(&self) -> Result<()> {
        match &*self.0 {
            #[cfg(not(target_family = "wasm"))]
            Kind::Cuda(backend) => backend.check_status(),
            Kind::Wgpu(backend) => backend.check_status().await,
            Kind::Reference => Ok(()),
        }
    }
}

#[cfg(not(target_family = "wasm"))]
impl From<CudaBackend> for Device {
    fn from(backend: CudaBackend) -> Self {
        Device(Arc::new(Kind::Cuda(backend)))
    }
}

impl From<WgpuBackend> for Device {
    fn from(backend: WgpuBackend) -> Self {
        Device(Arc::new(Kind::Wgpu(Box::new(backend))))
    }
}

impl fmt::Display for Device {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match &*self.0 {
            #[cfg(not(target_family = "wasm"))]
            Kind::Cuda(backend) => write!(f, "{} (CUDA, sm_{})", backend.name(), backend.gpu().architecture),
            Kind::Wgpu(backend) => {
                let info = backend.device().adapter_info();
                write!(f, "{} (wgpu, {:?})", info.name, info.backend)
            }
            Kind::Reference => write!(f, "the CPU reference"),
        }
    }
}
