//! `tilefold bench`. docs/benchmarks.md gives the method.

use std::io::Write;
use std::sync::{Mutex, mpsc};

use anyhow::{Result, anyhow, ensure};
use clap::Args;
use rayon::prelude::*;
use serde::Serialize;
use tilefold::{
    DType, Device, Family, HostTensor, Options, Plan, Problem, Role, Stage, Tensor, Tensors, Tile, cuda, wgpu,
};
use tilefold_conformance::{Failure, sampled_error, sampled_gradient_error};

use crate::devices::{BackendName, Selection, is_software};
use crate::passes;
use crate::workload::{Precision, Workload, Workloads};

/// Calls rotate through copies of the inputs that add up to this, so that the L2 cache is cold.
const COLD_BYTES: f64 = 256e6;
const MOST_COPIES: usize = 64;
/// The most arithmetic that is worth waiting for on a CPU, unless its backend was asked for by name.
const SOFTWARE_FLOPS: f64 = 5e9;

#[derive(Args)]
pub struct Arguments {
    #[command(flatten)]
    workloads: Workloads,
    /// The inputs' dtype, where a workload names none [default: bf16 on CUDA, else f16]
    #[arg(long)]
    dtype: Option<Precision>,
    /// Print one JSON object a line instead of a table
    #[arg(long)]
    json: bool,
    /// For long lists: compile, make inputs and check results on all cores, and time neither the preparation nor the host
    #[arg(long)]
    quick: bool,
    /// Time batch-invariant mode
    #[arg(long)]
    batch_invariant: bool,
    /// Time the deterministic backward pass
    #[arg(long)]
    deterministic: bool,
    /// Hold wgpu to WebGPU's default limits, buffer sizes aside, and to no optional feature but timestamps
    #[arg(long)]
    default_limits: bool,
    /// For tuning: time this tile instead of the planner's; repeat it to compare several
    #[arg(long)]
    tile: Vec<Tile>,
    /// For tuning: split each sequence's keys into this many parts
    #[arg(long, value_name = "N")]
    splits: Option<u32>,
}

#[derive(Serialize)]
struct Row<'a> {
    workload: &'a str,
    peer: &'static str,
    us: f64,
    error: f64,
    kernel: String,
    dtype: String,
    /// Checking the lengths and dividing the work, which a model does once for all layers.
    prepare_us: Option<f64>,
    host_us: Option<f64>,
    workspace_bytes: u64,
}

pub fn main(selection: &Selection, arguments: &Arguments, out: &mut impl Write) -> Result<()> {
    let mut workloads = arguments.workloads.load()?;
    let device = if arguments.default_limits { plain_device()? } else { best_device(selection)? };
    let dtype = arguments.dtype.map_or(if device.as_cuda().is_some() { DType::Bf16 } else { DType::F16 }, DType::from);
    if is_software(&device) && selection.backend == BackendName::Auto {
        for slow in workloads.extract_if(.., |workload| workload.flops() > SOFTWARE_FLOPS) {
            eprintln!("{}: skipped, since it would take minutes on a CPU; name a --backend to run it", slow.name);
        }
    }
    let width = workloads.iter().map(|workload| workload.name.len()).fold(22, usize::max);
    if !arguments.json {
        writeln!(
            out,
            "{device}\n{:width$}{:>6}{:>11}{:>9}{:>8}{:>9}{:>10}{:>9}  kernel",
            "workload", "dtype", "µs", "TFLOP/s", "GB/s", "error", "prepare", "host µs"
        )?;
    }
    let bench = Bench { device, dtype, kernels: selection.kernels, arguments, turn: Mutex::new(()) };
    if arguments.quick {
        bench.compile(&workloads);
    }
    let (bar, mut failures) = (crate::progress(workloads.len()), 0);
    let queue = Mutex::new(workloads.iter());
    let next = || queue.lock().ok()?.next().inspect(|workload| bar.set_message(workload.name.clone()));
    std::thread::scope(|scope| {
        let (sender, measured) = mpsc::channel();
        // Not rayon's threads: one of those could take up another workload while it holds the turn.
        for sender in std::iter::repeat_n(sender, if arguments.quick { rayon::current_num_threads() } else { 1 }) {
            let rows = |workload| (workload, bench.measure(workload).unwrap_or_else(|error| vec![Err(error)]));
            scope.spawn(move || std::iter::from_fn(next).map(rows).all(|rows| sender.send(rows).is_ok()));
        }
        for (workload, rows) in bar.wrap_iter(measured.into_iter()) {
            for row in rows {
                failures += usize::from(row.is_err());
                bar.suspend(|| print(workload, row, arguments.json, width, out))?;
            }
        }
        ensure!(failures == 0, "{failures} measurements failed");
        Ok(())
    })
}

fn best_device(selection: &Selection) -> Result<Device> {
    let compiles = |device: &Device| match selection.backend {
        BackendName::Auto if device.as_cuda().is_some() => cuda::Compiler::require_nvrtc(),
        _ => Ok(()),
    };
    Ok(selection.first(compiles)?.device)
}

fn plain_device() -> Result<Device> {
    let adapter = pollster::block_on(tilefold::portable::adapters())?.remove(0);
    let wgpu::Limits { max_buffer_size, max_storage_buffer_binding_size, .. } = adapter.limits();
    let (device, queue) = pollster::block_on(adapter.request_device(&wgpu::DeviceDescriptor {
        required_features: adapter.features() & wgpu::Features::TIMESTAMP_QUERY,
        required_limits: wgpu::Limits { max_buffer_size, max_storage_buffer_binding_size, ..Default::default() },
        ..Default::default()
    }))?;
    Ok(tilefold::WgpuBackend::new(&adapter, &device, &queue)?.into())
}

fn print(workload: &Workload, row: Result<Row>, json: bool, width: usize, out: &mut impl Write) -> Result<()> {
    match row {
        Ok(row) if json => writeln!(out, "{}", serde_json::to_string(&row)?),
        Err(why) if json => writeln!(
            out,
            "{}",
            serde_json::json!({"workload": workload.name, "peer": "tilefold", "failed": format!("{why:#}")})
        ),
        Err(why) => writeln!(out, "{:width$} failed: {why:#}", workload.name),
        Ok(Row { us, error, kernel, dtype, prepare_us, host_us, .. }) => {
            let (rate, flow) = (workload.flops() / us / 1e6, workload.bytes() / us / 1e3);
            let [prepare, host] = [prepare_us, host_us].map(|us| us.map_or(String::new(), |us| format!("{us:.1}")));
            writeln!(
                out,
                "{:width$}{dtype:>6}{us:11.1}{rate:9.1}{flow:8.0}{error:9.1e}{prepare:>10}{host:>9}  {kernel}",
                workload.name
            )
        }
    }?;
    Ok(())
}

struct Bench<'a> {
    device: Device,
    dtype: DType,
    kernels: Option<Family>,
    arguments: &'a Arguments,
    /// Held for every use of the device, so that nothing runs beside a timing.
    turn: Mutex<()>,
}

impl Bench<'_> {
    fn problems(&self, workload: &Workload) -> Result<(Tensors<HostTensor>, Vec<Problem>)> {
        let Arguments { batch_invariant, splits, deterministic, .. } = *self.arguments;
        let options = Options { kernels: self.kernels, batch_invariant, splits, deterministic, ..workload.options() };
        let host = workload.inputs(workload.dtype.map_or(self.dtype, DType::from))?;
        let problems = passes::problems(&host, &options)?;
        Ok((host, problems))
    }

    /// The device keeps the kernels. What fails here fails again in `measure`, which reports it.
    fn compile(&self, workloads: &[Workload]) {
        let problems = workloads.iter().filter_map(|workload| Some(self.problems(workload).ok()?.1));
        problems.flatten().par_bridge().for_each(|problem| drop(self.device.plan(&problem)));
    }

    /// One row for each tile, or for the planner's.
    fn measure<'a>(&self, workload: &'a Workload) -> Result<Vec<Result<Row<'a>>>> {
        let (host, problems) = self.problems(workload)?;
        let checked = |timed: Result<(Row<'a>, _)>| {
            let (row, results) = timed?;
            let error = check(&problems, &host, results).map_err(|why| anyhow!("{why} [{}]", row.kernel))?;
            Ok(Row { error, ..row })
        };
        Ok(self.take_turn(workload, &problems, &host)?.into_iter().map(checked).collect())
    }

    fn take_turn<'a>(
        &self,
        workload: &'a Workload,
        problems: &[Problem],
        host: &Tensors<HostTensor>,
    ) -> Result<Vec<Result<Unchecked<'a>>>> {
        let _turn = self.turn.lock();
        let (device, tiles) = (&self.device, &self.arguments.tile);
        let plan = |tile: Option<Tile>| passes::plans(device, &passes::tuned(problems.to_vec(), tile)?);
        let plans: Vec<_> = if tiles.is_empty() {
            vec![Ok(plan(None)?)]
        } else {
            tiles.par_iter().map(|&tile| plan(Some(tile))).collect()
        };
        let copies =
            if is_software(device) { 1 } else { ((COLD_BYTES / workload.bytes()).ceil() as usize).min(MOST_COPIES) };
        let inputs = (0..copies).map(|_| device.upload_all(host)).collect::<Result<Vec<_>, _>>()?;
        Ok(plans.into_iter().map(|plan| self.time(workload, &plan?, host, &inputs)).collect())
    }

    fn time<'a>(
        &self,
        workload: &'a Workload,
        plans: &[Plan],
        host: &Tensors<HostTensor>,
        inputs: &[Tensors<Tensor>],
    ) -> Result<Unchecked<'a>> {
        let (first, last, results) = (&plans[0], &plans[plans.len() - 1], passes::results(plans, host)?);
        let calls: Vec<_> = inputs.iter().flat_map(|copy| passes::calls(plans, copy, &results)).collect();
        calls[..plans.len()].iter().try_for_each(|(plan, tensors)| plan.run(Stage::Prepare, tensors))?;
        let timing = self.device.time(Stage::Compute, &calls)?;
        let found = passes::read(&results)?;
        let (thorough, preparations) = (!self.arguments.quick, [&calls[..plans.len()]; 8].concat());
        let prepares = thorough && first.choice().preparations > 0;
        let prepare = if prepares { self.device.time(Stage::Prepare, &preparations)?.device / 8.0 } else { 0.0 };
        let micros = |seconds: f64| (seconds * 1e8).round() / 100.0;
        let row = Row {
            workload: &workload.name,
            peer: "tilefold",
            us: micros(timing.device / inputs.len() as f64),
            error: f64::NAN,
            kernel: last.choice().to_string(),
            dtype: last.problem().dtype().to_string(),
            prepare_us: thorough.then(|| micros(prepare)),
            host_us: thorough.then(|| micros(timing.host / inputs.len() as f64)),
            workspace_bytes: last.choice().workspace_bytes,
        };
        Ok((row, found))
    }
}

/// A row without its error, and the results that it comes from.
type Unchecked<'a> = (Row<'a>, Tensors<HostTensor>);

fn check(problems: &[Problem], host: &Tensors<HostTensor>, mut results: Tensors<HostTensor>) -> Result<f64, Failure> {
    let error = sampled_error(&problems[0], host, results.require(Role::Out)?)?;
    results.extend(host.iter().map(|(role, tensor)| (role, tensor.clone())));
    problems.get(1).map_or(Ok(error), |backward| Ok(error.max(sampled_gradient_error(backward, &results)?)))
}
