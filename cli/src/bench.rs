//! `tilefold bench`. docs/benchmarks.md gives the method.

use std::io::Write;

use anyhow::{Result, anyhow, ensure};
use clap::Args;
use rayon::prelude::*;
use serde::Serialize;
use tilefold::{Addressing, DType, Device, HostTensor, Options, Plan, Role, Stage, Tensor, Tensors, Tile, cuda, wgpu};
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
    /// The inputs' dtype [default: bf16 on CUDA, else f16]
    #[arg(long)]
    dtype: Option<Precision>,
    /// Print one JSON object a line instead of a table
    #[arg(long)]
    json: bool,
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
    prepare_us: f64,
    host_us: f64,
    workspace_bytes: u64,
}

pub fn main(selection: &Selection, arguments: &Arguments, out: &mut impl Write) -> Result<()> {
    let workloads = arguments.workloads.load()?;
    let device = if arguments.default_limits { plain_device()? } else { best_device(selection)? };
    let dtype = arguments.dtype.map_or(if device.as_cuda().is_some() { DType::Bf16 } else { DType::F16 }, DType::from);
    if !arguments.json {
        writeln!(
            out,
            "{device}, {dtype}\n{:22}{:>11}{:>9}{:>8}{:>9}{:>10}{:>9}  kernel",
            "workload", "µs", "TFLOP/s", "GB/s", "error", "prepare", "host µs"
        )?;
    }
    let (bar, mut failures) = (crate::progress(workloads.len()), 0);
    for workload in bar.wrap_iter(workloads.iter()) {
        bar.set_message(workload.name.clone());
        if is_software(&device) && selection.backend == BackendName::Auto && workload.flops() > SOFTWARE_FLOPS {
            bar.suspend(|| {
                eprintln!(
                    "{}: skipped, since it would take minutes on a CPU; name a --backend to run it",
                    workload.name
                )
            });
            continue;
        }
        let options = Options {
            kernels: selection.kernels,
            batch_invariant: arguments.batch_invariant,
            splits: arguments.splits,
            deterministic: arguments.deterministic,
            ..workload.options()
        };
        for row in measure(&device, workload, dtype, options, &arguments.tile).unwrap_or_else(|error| vec![Err(error)])
        {
            failures += usize::from(row.is_err());
            bar.suspend(|| print(workload, row, arguments.json, out))?;
        }
    }
    ensure!(failures == 0, "{failures} measurements failed");
    Ok(())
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

fn print(workload: &Workload, row: Result<Row>, json: bool, out: &mut impl Write) -> Result<()> {
    match row {
        Ok(row) if json => writeln!(out, "{}", serde_json::to_string(&row)?),
        Err(why) if json => writeln!(
            out,
            "{}",
            serde_json::json!({"workload": workload.name, "peer": "tilefold", "failed": format!("{why:#}")})
        ),
        Err(why) => writeln!(out, "{:22} failed: {why:#}", workload.name),
        Ok(Row { us, error, kernel, prepare_us, host_us, .. }) => {
            let (rate, flow) = (workload.flops() / us / 1e6, workload.bytes() / us / 1e3);
            writeln!(
                out,
                "{:22}{us:11.1}{rate:9.1}{flow:8.0}{error:9.1e}{prepare_us:10.1}{host_us:9.1}  {kernel}",
                workload.name
            )
        }
    }?;
    Ok(())
}

/// One row for each tile, or for the planner's.
fn measure<'a>(
    device: &Device,
    workload: &'a Workload,
    dtype: DType,
    options: Options,
    tiles: &[Tile],
) -> Result<Vec<Result<Row<'a>>>> {
    let host = workload.inputs(dtype)?;
    let problems = passes::problems(&host, &options)?;
    let plan = |tile: Option<Tile>| passes::plans(device, &passes::tuned(problems.clone(), tile)?);
    let plans: Vec<_> =
        if tiles.is_empty() { vec![Ok(plan(None)?)] } else { tiles.par_iter().map(|&tile| plan(Some(tile))).collect() };
    let copies =
        if is_software(device) { 1 } else { ((COLD_BYTES / workload.bytes()).ceil() as usize).min(MOST_COPIES) };
    let inputs = (0..copies).map(|_| device.upload_all(&host)).collect::<Result<Vec<_>, _>>()?;
    Ok(plans.into_iter().map(|plan| time(workload, &plan?, &host, &inputs)).collect())
}

fn time<'a>(
    workload: &'a Workload,
    plans: &[Plan],
    host: &Tensors<HostTensor>,
    inputs: &[Tensors<Tensor>],
) -> Result<Row<'a>> {
    let (first, last, results) = (&plans[0], &plans[plans.len() - 1], passes::results(plans, host)?);
    let calls: Vec<_> = inputs.iter().flat_map(|copy| passes::calls(plans, copy, &results)).collect();
    calls[..plans.len()].iter().try_for_each(|(plan, tensors)| plan.run(Stage::Prepare, tensors))?;
    let timing = first.device().time(Stage::Compute, &calls)?;
    let error = check(plans, host, passes::read(&results)?).map_err(|why| anyhow!("{why} [{}]", last.choice()))?;
    let preparations = [&calls[..plans.len()]; 8].concat();
    let prepares = first.problem().shape().addressing != Addressing::Dense;
    let prepare = if prepares { first.device().time(Stage::Prepare, &preparations)?.device / 8.0 } else { 0.0 };
    let micros = |seconds: f64| (seconds * 1e8).round() / 100.0;
    Ok(Row {
        workload: &workload.name,
        peer: "tilefold",
        us: micros(timing.device / inputs.len() as f64),
        error,
        kernel: last.choice().to_string(),
        dtype: last.problem().dtype().to_string(),
        prepare_us: micros(prepare),
        host_us: micros(timing.host / inputs.len() as f64),
        workspace_bytes: last.choice().workspace_bytes,
    })
}

fn check(plans: &[Plan], host: &Tensors<HostTensor>, mut results: Tensors<HostTensor>) -> Result<f64, Failure> {
    let error = sampled_error(plans[0].problem(), host, results.require(Role::Out)?)?;
    results.extend(host.iter().map(|(role, tensor)| (role, tensor.clone())));
    plans.get(1).map_or(Ok(error), |backward| Ok(error.max(sampled_gradient_error(backward.problem(), &results)?)))
}
