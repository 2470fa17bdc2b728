//! The `tilefold` command.

mod bench;
mod check;
mod demo;
mod devices;
mod info;
mod models;
mod passes;
mod precompile;
mod random;
mod run;
mod shaping;
mod workload;

use std::io::ErrorKind;
use std::process::ExitCode;

use clap::{Parser, Subcommand};

/// Exact flash attention on every GPU. With no command, it runs a real model's activations on the best device.
#[derive(Parser)]
#[command(name = "tilefold", version)]
struct Cli {
    #[command(flatten)]
    selection: devices::Selection,
    #[command(subcommand)]
    command: Option<Command>,
}

#[derive(Subcommand)]
enum Command {
    /// List the devices, their capabilities and their kernel families
    Info,
    /// Run the conformance cases on this machine's GPUs
    Check(check::Arguments),
    /// Compute attention on the tensors of a safetensors file
    Run(run::Arguments),
    /// Time workloads, and check every timed result
    Bench(bench::Arguments),
    /// Print random workloads with the shapes of published models, as a file for `bench`
    Workloads(random::Arguments),
    /// Fill the CUDA kernel cache; this needs NVRTC but no GPU
    Precompile(precompile::Arguments),
}

fn main() -> ExitCode {
    let Cli { selection, command } = Cli::parse();
    let out = &mut std::io::stdout();
    let outcome = match command {
        None => demo::main(&selection, out),
        Some(Command::Info) => info::main(&selection, out),
        Some(Command::Check(arguments)) => check::main(&selection, &arguments, out),
        Some(Command::Run(arguments)) => run::main(&selection, &arguments, out),
        Some(Command::Bench(arguments)) => bench::main(&selection, &arguments, out),
        Some(Command::Workloads(arguments)) => random::main(&arguments, out),
        Some(Command::Precompile(arguments)) => precompile::main(&selection, &arguments, out),
    };
    let Err(error) = outcome else { return ExitCode::SUCCESS };
    if error.downcast_ref::<std::io::Error>().is_none_or(|error| error.kind() != ErrorKind::BrokenPipe) {
        eprintln!("error: {error:#}");
    }
    ExitCode::FAILURE
}

/// A bar on standard error, which shows only on a terminal.
fn progress(steps: usize) -> indicatif::ProgressBar {
    let style =
        indicatif::ProgressStyle::with_template("{bar:30} {pos}/{len} {wide_msg}").expect("the template is valid");
    indicatif::ProgressBar::new(steps as u64).with_style(style).with_finish(indicatif::ProgressFinish::AndClear)
}
