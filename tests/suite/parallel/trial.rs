//! A call on a whole sequence, and each rank's part of it against the reference on one device.

use std::ops::Range;
use std::time::Duration;

use tilefold::Role::{self, *};
use tilefold::parallel::{Documents, Group, Scheme, Sharding, Threads};
use tilefold::{DType, Device, Dropout, HostTensor, Operation, Options, Result, Tensors, Window};
use tilefold_conformance::{compare, indices, normal};

pub const SCHEMES: [Scheme; 4] = [Scheme::Ring, Scheme::Zigzag, Scheme::Llama3 { heads_k_stride: 1 }, Scheme::Ulysses];
/// Long enough for a peer to compile its kernels on a busy machine.
pub const PATIENCE: Duration = Duration::from_secs(300);

/// The f32 rounding of terms that cancel.
const NOISE: f64 = 1e-6;

type Host = Tensors<HostTensor>;

#[derive(Clone, Debug)]
pub struct Trial {
    pub scheme: Scheme,
    /// Each document's, or the one of all dense sequences.
    pub lengths: Vec<usize>,
    /// `None` if packed.
    pub batch: Option<usize>,
    pub heads: [usize; 2],
    pub dims: [usize; 2],
    pub dtype: DType,
    pub options: Options,
    /// 0 for no ALiBi.
    pub slope_axes: usize,
    pub sinks: bool,
    /// Whether rank 0's `lse` has a gradient.
    pub dlse: bool,
    /// Whether ranks describe only their own documents.
    pub local: bool,
}

/// Some tokens of a tensor.
fn cut(role: Role, tensor: &HostTensor, tokens: &[Range<usize>]) -> HostTensor {
    if matches!(role, AlibiSlopes | Sinks | Dsinks) {
        return tensor.clone();
    }
    let (mut shape, values): (_, Vec<f64>) = (tensor.shape().to_vec(), tensor.values().collect());
    let (axis, tokens): (_, Vec<usize>) =
        (shape.len() - if role.is_wide() { 3 } else { 1 }, tokens.iter().cloned().flatten().collect());
    let (all, width) = (std::mem::replace(&mut shape[axis], tokens.len()), shape[axis + 1..].iter().product::<usize>());
    let row = |n: usize| n / tokens.len() * all + tokens[n % tokens.len()];
    HostTensor::from_fn(tensor.layout().dtype(), &shape, |n| values[row(n / width) * width + n % width])
}

impl Trial {
    pub fn dense(scheme: Scheme, batch: usize, tokens: usize) -> Self {
        Trial {
            scheme,
            lengths: vec![tokens],
            batch: Some(batch),
            heads: [4, 2],
            dims: [64; 2],
            dtype: DType::F16,
            options: Options::causal(),
            slope_axes: 0,
            sinks: false,
            dlse: false,
            local: false,
        }
    }

    /// A few of each scheme. Unless they are thorough, they are small and need few shaders.
    pub fn of_every_kind(is_thorough: bool) -> Vec<Self> {
        let (size, dim) = if is_thorough { (15, 128) } else { (1, 16) };
        let kinds = |scheme: Scheme| {
            let plain = Trial { dims: [dim; 2], ..Trial::dense(scheme, 2, 40 * size + 1) };
            let lengths = vec![3, 0, 29 * size, 1, 14 * size + 1, 2];
            let packed = Trial { lengths, batch: None, local: true, sinks: true, dlse: true, ..plain.clone() };
            let options = Options { window: Window { left: Some(6 * size as u32), right: None }, ..plain.options };
            let windowed = Trial { options, ..packed.clone() };
            if !is_thorough {
                return vec![packed, windowed];
            }
            let dropout = Some(Dropout { probability: 0.2, seed: 5 });
            let options = Options { causal: false, softcap: Some(3.0), dropout, ..options };
            let everything = |trial: &Trial| Trial { options, slope_axes: 2, dtype: DType::Bf16, ..trial.clone() };
            vec![everything(&plain), everything(&packed), plain, packed, windowed]
        };
        SCHEMES.into_iter().flat_map(kinds).collect()
    }

    fn result_dtype(&self) -> DType {
        if self.options.f32_output { DType::F32 } else { self.dtype }
    }

    fn boundaries(&self) -> Vec<usize> {
        (0..=self.lengths.len()).map(|n| self.lengths[..n].iter().sum()).collect()
    }

    pub fn sharding(&self, world: usize) -> Sharding {
        Sharding::new(self.scheme, world, &self.boundaries()).unwrap()
    }

    /// The inputs of both passes, but for the forward pass's results.
    pub fn inputs(&self) -> Host {
        let ([heads, kv_heads], [dim, value_dim], total) = (self.heads, self.dims, self.lengths.iter().sum());
        let batched = |shape: &[usize]| [self.batch.as_slice(), shape].concat();
        let rows = [(Q, heads, dim), (K, kv_heads, dim), (V, kv_heads, value_dim), (Dout, heads, value_dim)];
        let mut inputs: Host = rows
            .into_iter()
            .map(|(role, heads, dim)| (role, normal(self.dtype, &batched(&[total, heads, dim]), role as u64)))
            .collect();
        let slopes = &[self.batch.unwrap_or(self.lengths.len()), heads][2 - self.slope_axes..];
        inputs.extend(
            (self.slope_axes > 0)
                .then(|| (AlibiSlopes, HostTensor::from_fn(DType::F32, slopes, |n| 0.3 / (n + 1) as f64))),
        );
        inputs.extend(self.sinks.then(|| (Sinks, normal(DType::F32, &[heads], 9))));
        // Rank 0 holds the first token, so the others need not be given their zeros.
        let dlse = HostTensor::from_fn(DType::F32, &batched(&[heads, total]), |n| f64::from(n % total == 0));
        inputs.extend(self.dlse.then_some((Dlse, dlse)));
        inputs
    }

    /// The inputs, and the results of both passes in f32.
    pub fn on_one_device(&self) -> Host {
        let (device, options) = (Device::reference(), Options { f32_output: true, kernels: None, ..self.options });
        let mut tensors = device.upload_all(&self.inputs()).unwrap();
        if self.batch.is_none() {
            let boundaries = device.upload(&indices(self.boundaries().into_iter().map(|n| n as i64))).unwrap();
            tensors.extend([(CuSeqlensQ, boundaries.clone()), (CuSeqlensK, boundaries)]);
        }
        let pulls = [Dout, Dlse].map(|role| Some((role, tensors.take(role)?)));
        let mut tensors = device.run(Operation::Forward, &tensors.as_ref(), &options).unwrap().0;
        tensors.extend(pulls.into_iter().flatten());
        // The backward pass reads `out` as the caller got it.
        let out = tensors.get(Out).unwrap().read().unwrap();
        tensors.set(Out, device.upload(&out.to_dtype(self.result_dtype())).unwrap());
        let (tensors, _) = device.run(Operation::Backward, &tensors.as_ref(), &options).unwrap();
        tensors.map(|tensor| tensor.read().unwrap()).with(Out, out)
    }

    pub fn documents(&self, rank: usize, world: usize) -> Documents {
        let sharding = self.sharding(world);
        match (self.batch, self.local, self.scheme) {
            (Some(_), ..) => Documents::Dense,
            (_, false, _) => Documents::Whole(self.boundaries()),
            (.., Scheme::Llama3 { .. }) => Documents::Slice(sharding.llama3_slice(rank, self.options.causal).unwrap()),
            _ => Documents::Local(sharding.local_boundaries(rank).unwrap()),
        }
    }

    /// One rank's results of both passes.
    pub fn run(&self, device: &Device, group: &mut Group, rank: usize, world: usize) -> Result<Host> {
        let (tokens, documents) = (self.sharding(world).tokens(rank)?, self.documents(rank, world));
        let mut own =
            device.upload_all(&self.inputs().iter().map(|(role, x)| (role, cut(role, x, &tokens))).collect())?;
        let (dout, dlse) = (own.take(Dout).unwrap(), own.take(Dlse).filter(|_| rank == 0 || self.lengths[0] == 0));
        let output = group.attention(self.scheme, &documents, &own.as_ref(), &self.options)?;
        own.extend(dlse.map(|dlse| (Dlse, dlse)));
        let gradients = group.backward(self.scheme, &documents, &own.as_ref(), &output, &dout, &self.options)?;
        let results =
            [(Out, output.out), (Lse, output.lse), (Dq, gradients.dq), (Dk, gradients.dk), (Dv, gradients.dv)];
        results
            .into_iter()
            .chain(gradients.dsinks.map(|dsinks| (Dsinks, dsinks)))
            .map(|(role, x)| Ok((role, x.read()?)))
            .collect()
    }

    /// Holds some ranks' results to one device's, and returns their errors. `dsinks` takes all the ranks.
    pub fn judge(&self, world: usize, found: &[(usize, Host)], wanted: &Host) -> Tensors<f64> {
        let (sharding, mut errors) = (self.sharding(world), Tensors::new());
        for (role, first) in found[0].1.iter().filter(|(role, _)| *role != Dsinks || found.len() == world) {
            let (mut got, mut want): (Vec<f64>, Vec<f64>) = (vec![], vec![]);
            for (rank, results) in found {
                let (own, part) = (
                    results.get(role).unwrap(),
                    cut(role, wanted.get(role).unwrap(), &sharding.tokens(*rank).unwrap()),
                );
                let dtype = if role.is_wide() { self.result_dtype() } else { DType::F32 };
                assert_eq!((own.shape(), own.layout().dtype()), (part.shape(), dtype), "`{role}` of {self:?}");
                got.extend(own.values());
                want.extend(part.values());
            }
            let width = if role == Lse { 1 } else { first.shape()[first.shape().len() - 1] };
            if role == Dsinks {
                got = (0..width).map(|head| got[head..].iter().step_by(width).sum()).collect();
                want.truncate(width);
            }
            let error = compare(role, self.dtype, &got, &want, width, NOISE);
            errors.set(role, error.unwrap_or_else(|why| panic!("{why}, on {world} ranks: {self:?}")));
        }
        errors
    }

    pub fn errors_on_threads(&self, device: &Device, world: usize, wanted: &Host) -> Tensors<f64> {
        let found = on_threads(device, world, PATIENCE, |rank, group| (rank, self.run(device, group, rank, world)));
        let unwrap = |(rank, results): (_, Result<_>)| {
            (rank, results.unwrap_or_else(|why| panic!("{why}, on {world} ranks: {self:?}")))
        };
        self.judge(world, &found.into_iter().map(unwrap).collect::<Vec<_>>(), wanted)
    }

    pub fn on_threads(&self, device: &Device, world: usize) {
        self.errors_on_threads(device, world, &self.on_one_device());
    }
}

/// What each rank of a new group returns.
pub fn on_threads<T: Send>(
    device: &Device,
    world: usize,
    timeout: Duration,
    work: impl Fn(usize, &mut Group) -> T + Sync,
) -> Vec<T> {
    std::thread::scope(|scope| {
        let work = &work;
        let spawn = |(rank, transport)| scope.spawn(move || work(rank, &mut Group::new(device, transport).unwrap()));
        let ranks: Vec<_> = Threads::group(world, timeout).into_iter().enumerate().map(spawn).collect();
        ranks.into_iter().map(|rank| rank.join().unwrap()).collect()
    })
}
