//! `tilefold precompile`.

use std::collections::BTreeSet;
use std::io::Write;
use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use clap::Args;
use rayon::prelude::*;
use tilefold::cuda::{Compiler, Gpu};
use tilefold::{Options, Problem, Tile};

use crate::devices::{BackendName, Selection};
use crate::passes;
use crate::workload::{Precision, Workloads};

#[derive(Args)]
pub struct Arguments {
    /// The architectures to compile for, as in 80,sm_90
    #[arg(long, required = true, value_delimiter = ',', value_parser = architecture)]
    arch: Vec<u32>,
    #[command(flatten)]
    workloads: Workloads,
    /// The dtypes to compile for, where a workload names none
    #[arg(long, value_delimiter = ',', default_value = "f16,bf16")]
    dtype: Vec<Precision>,
    /// The cache to fill [default: TILEFOLD_CACHE_DIR, or the user's cache folder]
    #[arg(long, value_name = "FOLDER")]
    cache: Option<PathBuf>,
    /// For tuning: compile this tile instead of the table's
    #[arg(long)]
    tile: Option<Tile>,
}

fn architecture(text: &str) -> Result<u32, std::num::ParseIntError> {
    text.trim_start_matches("sm_").parse()
}

pub fn main(selection: &Selection, arguments: &Arguments, out: &mut impl Write) -> Result<()> {
    ensure!(selection.backends().contains(&BackendName::Cuda), "only the CUDA kernels are compiled ahead of time");
    Compiler::require_nvrtc()?;
    let compiler = arguments.cache.as_ref().map_or_else(Compiler::default, Compiler::in_directory);
    let workloads = arguments.workloads.load()?;
    let mut jobs = Vec::new();
    for workload in &workloads {
        let options = Options { kernels: selection.kernels, ..workload.options() };
        for &dtype in workload.dtype.as_ref().map_or(&arguments.dtype[..], std::slice::from_ref) {
            let problems = passes::tuned(passes::problems(&workload.inputs(dtype.into())?, &options)?, arguments.tile)?;
            for problem in problems {
                jobs.extend(arguments.arch.iter().map(|&arch| (&workload.name, Gpu::typical(arch), problem.clone())));
            }
        }
    }
    let bar = crate::progress(jobs.len());
    let compile = |(name, gpu, problem): (&String, Gpu, Problem)| {
        bar.set_message(name.clone());
        compiler.precompile(&gpu, &problem).inspect(|_| bar.inc(1)).with_context(|| format!("workload {name:?}"))
    };
    let files = jobs.into_par_iter().map(compile).collect::<Result<Vec<_>>>()?;
    let files = BTreeSet::from_iter(files.concat());
    drop(bar);
    let folder = compiler.directory().unwrap_or("".as_ref()).display();
    Ok(writeln!(out, "{} kernels are in {folder}", files.len())?)
}
