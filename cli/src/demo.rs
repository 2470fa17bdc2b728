//! `tilefold` with no command: the bundled activations, checked and timed.

use std::io::Write;
use std::time::Instant;

use anyhow::{Result, anyhow};
use tilefold::{Error, Family, Role, Stage};
use tilefold_conformance::{compare, sample, tolerance};

use crate::devices::{Chosen, Selection, is_software};

pub fn main(selection: &Selection, out: &mut impl Write) -> Result<()> {
    let mut case = sample();
    case.options.kernels = selection.kernels;
    let problem = case.problem()?;
    let Chosen { device, made: (plan, compiling), passed_over } = selection.first(|device| {
        let start = Instant::now();
        Ok((device.plan(&problem)?, start.elapsed()))
    })?;
    let tensors = plan.complete(&device.upload_all(&case.tensors)?.as_ref())?;
    plan.run(Stage::All, &tensors.as_ref())?;
    let (shape, dtype) = (problem.shape(), problem.dtype());
    let [got, want] = [&tensors.require(Role::Out)?.read()?, case.known.require(Role::Out)?]
        .map(|out| out.values().collect::<Vec<_>>());
    let error =
        compare(Role::Out, dtype, &got, &want, shape.value_dim, 0.0).map_err(|why| anyhow!("{why} on {device}"))?;

    writeln!(out, "Causal attention on real activations: layer 11 of SmolLM2-135M-Instruct")?;
    writeln!(
        out,
        "  input   {} tokens, {} heads on {} KV heads of {}, {dtype}",
        shape.queries, shape.heads, shape.kv_heads, shape.head_dim
    )?;
    writeln!(out, "  device  {device}")?;
    writeln!(out, "  kernel  {}, ready in {:.2} s", plan.choice(), compiling.as_secs_f64())?;
    writeln!(out, "  error   {error:.1e} against float64; {dtype} allows {:.0e}", tolerance(Role::Out, dtype))?;
    let calls = vec![(&plan, tensors.as_ref()); if is_software(&device) { 1 } else { 32 }];
    match device.time(Stage::All, &calls) {
        Ok(timing) => writeln!(out, "  time    {:.1} µs a call", timing.device / calls.len() as f64 * 1e6)?,
        Err(Error::Unsupported(why)) => writeln!(out, "  time    unknown: {why}")?,
        Err(error) => return Err(error.into()),
    }
    if is_software(&device) && !passed_over.is_empty() {
        let how = if plan.choice().family == Family::Reference { "the CPU reference" } else { "a software driver" };
        writeln!(out, "\nNo GPU could be used, so this ran on {how}:")?;
        passed_over.iter().try_for_each(|why| writeln!(out, "  - {why}"))?;
    }
    Ok(writeln!(
        out,
        "\nNext: `tilefold info`, `tilefold check`, `tilefold bench`, or `tilefold run --help` for your own tensors."
    )?)
}
