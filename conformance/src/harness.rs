//! Running a case on a device, and checking all that it did.

use std::fmt;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex, OnceLock};

use tilefold::{
    DType, Device, Error, Family, HostTensor, Layout, Operation, Plan, Problem, Role, Stage, Tensor, Tensors, reference,
};

use crate::relayout::poisoned;
use crate::{Case, Entry, Failure, compare};

/// A device, forced onto one kernel family.
#[derive(Clone, Debug)]
pub struct Subject {
    /// The device.
    pub device: Device,
    /// The family.
    pub family: Family,
    /// What sets it apart from the device as users get it; or nothing.
    pub label: &'static str,
    /// Whose turn it is, since a device has one status for all callers.
    turn: Arc<Mutex<()>>,
}

/// How a case went.
#[derive(Clone, Debug, PartialEq)]
pub enum Outcome {
    /// Everything was right, with this largest relative error.
    Passed(f64),
    /// The family does not take such a problem, and said so.
    Skipped(String),
    /// Something was wrong.
    Failed(String),
}

impl fmt::Display for Subject {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{} on {}{}{}", self.family, self.device, if self.label.is_empty() { "" } else { ", " }, self.label)
    }
}

impl Subject {
    /// One subject for each family of a device.
    pub fn all_of(device: Device, label: &'static str) -> Vec<Subject> {
        let turn = Arc::<Mutex<()>>::default();
        device
            .families()
            .into_iter()
            .map(|family| Subject { device: device.clone(), family, label, turn: turn.clone() })
            .collect()
    }

    /// Does something with the device while no other user of this subject or its siblings does.
    pub fn alone<T>(&self, work: impl FnOnce() -> T) -> T {
        let _turn = self.turn.lock().unwrap_or_else(|poisoned| poisoned.into_inner());
        work()
    }

    /// Runs a case twice with its results, padding and workspace full of NaN. The results have to match the reference
    /// and each other, and nothing else may have changed.
    pub fn run(&self, case: &Case) -> Outcome {
        let mut case = case.clone();
        case.options.kernels = Some(self.family);
        match case.problem().and_then(|problem| self.device.plan(&problem)) {
            Err(Error::Unsupported(why)) if self.may_refuse(&case) => Outcome::Skipped(why),
            Err(error) => Outcome::Failed(error.to_string()),
            Ok(plan) => self
                .check(&case, &plan)
                .map_or_else(|why| Outcome::Failed(format!("{why} [{}]", plan.choice())), Outcome::Passed),
        }
    }

    /// Runs cases side by side, since most of their time goes into compiling, and calls `done` after each.
    pub fn run_all(&self, entries: &[Entry], done: impl Fn() + Sync) -> Vec<Outcome> {
        let (next, outcomes) = (AtomicUsize::new(0), Vec::from_iter(entries.iter().map(|_| OnceLock::new())));
        // Not rayon's threads: the reference uses those, and one that waits for them would start another case.
        std::thread::scope(|scope| {
            for _ in 0..std::thread::available_parallelism().map_or(1, usize::from) {
                scope.spawn(|| {
                    while let Some((entry, outcome)) =
                        entries.iter().zip(&outcomes).nth(next.fetch_add(1, Ordering::Relaxed))
                    {
                        outcome.get_or_init(|| self.run(&entry.case()));
                        done();
                    }
                });
            }
        });
        outcomes.into_iter().filter_map(OnceLock::into_inner).collect()
    }

    /// The documented gaps of the families. Any other refusal is a failure.
    fn may_refuse(&self, case: &Case) -> bool {
        let Ok(problem) = case.problem() else { return false };
        let (f32, shape) = (problem.dtype() == DType::F32, problem.shape());
        let invariant_bf16 = case.options.batch_invariant && problem.dtype() == DType::Bf16;
        let wide_backward = case.operation == Operation::Backward && shape.head_dim.max(shape.value_dim) > 256;
        match self.family {
            Family::Matrix => f32 || invariant_bf16 || wide_backward,
            Family::Mma => f32,
            Family::Hopper => f32 || wide_backward || problem.quantised().is_some(),
            _ => false,
        }
    }

    fn check(&self, case: &Case, plan: &Plan) -> Result<f64, Failure> {
        if plan.choice().family != self.family {
            return Err(format!("`{}` ran instead", plan.choice().family).into());
        }
        let before = starting_memory(case, plan.problem());
        let [after, again] =
            self.alone(|| Ok::<_, Failure>([self.execute(case, plan, &before)?, self.execute(case, plan, &before)?]))?;
        for (role, tensor) in after.iter() {
            let reordered = role == Role::Dq && self.family.is_cuda() && !case.options.deterministic;
            if tensor.memory() != again.require(role)?.memory() && !reordered {
                return Err(format!("`{role}` differs between two runs").into());
            }
        }
        judge(case, plan.problem(), &before, &after)
    }

    /// Every tensor's whole memory after a run.
    fn execute(&self, case: &Case, plan: &Plan, before: &Tensors<HostTensor>) -> Result<Tensors<HostTensor>, Failure> {
        let tensors = self.device.upload_all(before)?;
        plan.poison_workspace()?;
        plan.run(Stage::All, &tensors.as_ref())?;
        match (self.device.check(), &case.fault) {
            (Ok(()), None) => {}
            (Err(Error::BadIndex { tensor, .. }), Some(fault)) if tensor == fault.tensor => {}
            (Ok(()), Some(fault)) => return Err(format!("the bad `{}` was not reported", fault.tensor).into()),
            (Err(error), _) => return Err(error.into()),
        }
        let read = |(role, tensor): (Role, &Tensor)| {
            let elements = before.require(role)?.memory().len() / tensor.layout().dtype().size();
            let memory = tensor.view(Layout::contiguous(tensor.layout().dtype(), &[elements]))?.read()?;
            Ok((role, memory.view(tensor.layout().clone())?))
        };
        tensors.iter().map(read).collect()
    }
}

/// A case's tensors, and its other results full of NaN.
pub fn starting_memory(case: &Case, problem: &Problem) -> Tensors<HostTensor> {
    let mut before = case.tensors.clone();
    let missing = problem.layouts().iter().filter(|(role, _)| !case.tensors.has(*role));
    before.extend(missing.map(|(role, layout)| (role, poisoned(layout.clone(), 8))));
    before
}

/// Holds every tensor's whole memory after a run to the reference, and returns the largest relative error.
pub fn judge(
    case: &Case,
    problem: &Problem,
    before: &Tensors<HostTensor>,
    after: &Tensors<HostTensor>,
) -> Result<f64, Failure> {
    after.iter().try_for_each(|(role, tensor)| untouched(role, problem, before, tensor))?;
    let want = expected(case, problem)?;
    let mut worst = 0.0f64;
    for &role in problem.written() {
        worst = worst.max(verify(role, case, problem, after.require(role)?, want.require(role)?)?);
    }
    Ok(worst)
}

/// Fails if a tensor's memory has changed anywhere but in the elements of results.
fn untouched(role: Role, problem: &Problem, before: &Tensors<HostTensor>, after: &HostTensor) -> Result<(), Failure> {
    let (old, mut new) = (before.require(role)?.memory(), after.memory().to_vec());
    for result in problem
        .written()
        .iter()
        .filter_map(|&result| before.get(result))
        .filter(|result| Arc::ptr_eq(result.memory(), old))
    {
        let size = result.layout().dtype().size();
        result.layout().positions().for_each(|at| new[at * size..][..size].copy_from_slice(&old[at * size..][..size]));
    }
    match new.iter().zip(old.iter()).position(|(new, old)| new != old) {
        Some(byte) => {
            Err(format!("byte {byte} of the memory of `{role}` belongs to no result, and has changed").into())
        }
        None => Ok(()),
    }
}

/// The reference's results in f32, held to the case's known answers.
fn expected(case: &Case, problem: &Problem) -> Result<Tensors<HostTensor>, Failure> {
    let mut tensors = case.fault.as_ref().map_or(&case.tensors, |fault| &fault.clean).clone();
    for &role in problem.written().iter().filter(|role| !matches!(role, Role::KCache | Role::VCache)) {
        let zeros = || HostTensor::from_fn(DType::F32, problem.layouts().get(role).map_or(&[], Layout::shape), |_| 0.0);
        tensors.set(role, tensors.get(role).map_or_else(zeros, |given| given.to_dtype(DType::F32)));
    }
    let layouts = tensors.map(|tensor| tensor.layout().clone());
    reference::run(&Problem::new(case.operation, layouts, &case.options)?, &mut tensors)?;
    for (role, known) in case.known.iter() {
        let [ours, theirs] = [tensors.require(role)?, known].map(|tensor| tensor.values().collect::<Vec<_>>());
        compare(role, DType::F32, &ours, &theirs, width(known), noise(role, case, problem))
            .map_err(|why| format!("the reference is wrong: {why}"))?;
    }
    Ok(tensors)
}

/// The f32 rounding of dP and delta, which cancel in a score's gradient, as it reaches an element of dQ, dK or `dbias`.
fn noise(role: Role, case: &Case, problem: &Problem) -> f64 {
    let size = |role: Role| {
        let squares: Vec<f64> =
            case.tensor(role).values().filter(|value| value.is_finite()).map(|value| value * value).collect();
        (squares.iter().sum::<f64>() / squares.len().max(1) as f64).sqrt()
    };
    let other = match role {
        Role::Dq => Role::K,
        Role::Dk => Role::Q,
        Role::Dbias => role,
        _ => return 0.0,
    };
    let terms = f64::from(f32::EPSILON) * problem.shape().value_dim as f64 * size(Role::Dout) * size(Role::V);
    if other == role { terms } else { terms * f64::from(problem.scale().abs()) * size(other) }
}

fn width(tensor: &HostTensor) -> usize {
    tensor.shape().last().map_or(1, |&width| width.max(1))
}

fn verify(role: Role, case: &Case, problem: &Problem, got: &HostTensor, want: &HostTensor) -> Result<f64, Failure> {
    let (shape, mut pairs) = (problem.shape(), got.values().zip(want.values()).enumerate().collect::<Vec<_>>());
    if matches!(role, Role::KCache | Role::VCache) {
        // Unused slots are NaN, and have to stay so. Only rotation may round differently.
        pairs.retain(|(_, (got, want))| !(got.is_nan() && want.is_nan()));
        if let Some((n, _)) = pairs.iter().find(|(_, (got, want))| got != want && !problem.has(Role::RotaryCos)) {
            return Err(format!("element {n} of `{role}` is not what was put there").into());
        }
    } else if let Some(fault) = &case.fault {
        let token = |n: usize| match role {
            Role::Lse => n / (shape.heads * shape.queries) * shape.queries + n % shape.queries,
            Role::Dk | Role::Dv => n / (shape.kv_heads * width(got)),
            _ => n / (shape.heads * width(got)),
        };
        if let Some((n, _)) = pairs.iter().find(|(n, (got, _))| fault.spoiled.contains(&token(*n)) && !got.is_nan()) {
            return Err(format!("element {n} of `{role}` belongs to a bad sequence, and is not NaN").into());
        }
        pairs.retain(|(n, _)| !fault.spoiled.contains(&token(*n)));
    }
    let (values, wanted): (Vec<f64>, Vec<f64>) = pairs.into_iter().map(|(_, pair)| pair).unzip();
    compare(role, problem.dtype(), &values, &wanted, width(got), noise(role, case, problem))
}
