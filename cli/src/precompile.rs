//! `tilefold precompile`.

use std::collections::BTreeSet;
use std::io::Write;
use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use clap::Args;
use rayon::prelude::*;
use tilefold::cuda::{Compiler, Gpu};
use tilefold::{Options, Tile};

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
    /// The dtypes to compile for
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
    let (bar, mut files) = (crate::progress(workloads.len() * arguments.dtype.len()), BTreeSet::new());
    for (workload, &dtype) in
        bar.wrap_iter(workloads.iter().flat_map(|workload| arguments.dtype.iter().map(move |dtype| (workload, dtype))))
    {
        bar.set_message(workload.name.clone());
        let options = Options { kernels: selection.kernels, ..workload.options() };
        let problems = passes::tuned(passes::problems(&workload.inputs(dtype.into())?, &options)?, arguments.tile)?;
        let pairs = arguments
            .arch
            .par_iter()
            .flat_map_iter(|&architecture| problems.iter().map(move |problem| (architecture, problem)));
        let compiled = pairs
            .map(|(architecture, problem)| compiler.precompile(&Gpu::typical(architecture), problem))
            .collect::<Result<Vec<_>, _>>();
        files.extend(compiled.with_context(|| format!("workload {:?}", workload.name))?.into_iter().flatten());
    }
    drop(bar);
    let folder = compiler.directory().unwrap_or("".as_ref()).display();
    Ok(writeln!(out, "{} kernels are in {folder}", files.len())?)
}
