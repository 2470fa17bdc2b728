//! Workload files, which `bench` times and `precompile` compiles for.

use std::path::PathBuf;

use anyhow::{Context, Result, bail, ensure};
use clap::{Args, ValueEnum};
use serde::Deserialize;
use tilefold::{DType, Error, HostTensor, MAX_HEAD_DIM, MAX_ROWS, Options, Role, Tensors, Window};
use tilefold_conformance::{Batch, Storage, normal};

/// The most memory that one copy of a workload's inputs may take.
const MOST_BYTES: u64 = 16 << 30;

#[derive(Clone, Copy, Deserialize, ValueEnum)]
#[serde(rename_all = "lowercase")]
pub enum Precision {
    F16,
    Bf16,
}

impl From<Precision> for DType {
    fn from(precision: Precision) -> Self {
        match precision {
            Precision::F16 => DType::F16,
            Precision::Bf16 => DType::Bf16,
        }
    }
}

#[derive(Args)]
pub struct Workloads {
    /// A JSON list of workloads, as in docs/benchmarks.md [default: the built-in ones]
    #[arg(long = "workloads", value_name = "FILE")]
    file: Option<PathBuf>,
    /// Take only these workloads or groups
    #[arg(long, value_delimiter = ',', value_name = "NAME,...")]
    only: Vec<String>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Workload {
    pub name: String,
    #[serde(default)]
    group: String,
    /// It overrides the command's.
    pub dtype: Option<Precision>,
    heads: u32,
    kv_heads: u32,
    head_dim: u32,
    #[serde(default)]
    causal: bool,
    /// Runs of `[count, queries, keys]`.
    seqs: Vec<[u32; 3]>,
    window_left: Option<i32>,
    #[serde(default)]
    page_size: u32,
    #[serde(default)]
    shared_prefix: u32,
    #[serde(default)]
    backward: bool,
}

impl Workloads {
    pub fn load(&self) -> Result<Vec<Workload>> {
        let parse = |text: &str| serde_json::from_str::<Vec<Workload>>(text.trim_start_matches('\u{feff}'));
        let mut all = match &self.file {
            None => parse(include_str!("../data/workloads.json"))?,
            Some(path) => {
                let read = || Ok::<_, anyhow::Error>(parse(&std::fs::read_to_string(path)?)?);
                read().with_context(|| format!("cannot read {}", path.display()))?
            }
        };
        let is = |workload: &Workload, name: &String| workload.name == *name || workload.group == *name;
        if let Some(unknown) = self.only.iter().find(|name| !all.iter().any(|workload| is(workload, name))) {
            let names: Vec<_> = all.iter().map(|workload| workload.name.as_str()).collect();
            bail!("no workload or group is named {unknown:?}; the workloads are {}", names.join(", "));
        }
        all.retain(|workload| self.only.is_empty() || self.only.iter().any(|name| is(workload, name)));
        ensure!(!all.is_empty(), "the file has no workloads");
        all.iter()
            .try_for_each(|workload| workload.check().with_context(|| format!("workload {:?}", workload.name)))?;
        Ok(all)
    }
}

impl Workload {
    /// Refuses what would otherwise fail only after its inputs had been made.
    fn check(&self) -> Result<()> {
        ensure!(
            self.heads > 0 && self.kv_heads > 0 && self.head_dim > 0,
            "heads, kv_heads and head_dim must be at least 1"
        );
        ensure!(self.sum(|queries, _| queries) > 0.0, "seqs has no queries");
        ensure!(self.window_left.is_none_or(|left| left >= -1), "window_left must be at least -1");
        ensure!(self.page_size > 0 || self.shared_prefix == 0, "shared_prefix needs a page_size");
        ensure!(self.page_size == 0 || !self.backward, "backward takes no pages");
        ensure!(
            self.seqs.iter().all(|[_, _, keys]| *keys >= self.shared_prefix),
            "shared_prefix is longer than a sequence"
        );
        Error::check_limit("head_dim", self.head_dim.into(), MAX_HEAD_DIM as u64)?;
        Error::check_limit("the number of sequences", self.sum(|_, _| 1.0) as u64, MAX_ROWS as u64 >> 8)?;
        let padding =
            self.sum(|_, _| f64::from(self.page_size)) * f64::from(4 * self.head_dim) * f64::from(self.kv_heads);
        Ok(Error::check_limit("the tensors' size in bytes", (self.bytes() + padding) as u64, MOST_BYTES)?)
    }

    fn sum(&self, each: impl Fn(f64, f64) -> f64) -> f64 {
        self.seqs.iter().map(|&[count, queries, keys]| f64::from(count) * each(queries.into(), keys.into())).sum()
    }

    /// Random inputs, `dout` among them if it has a backward pass.
    pub fn inputs(&self, dtype: DType) -> Result<Tensors<HostTensor>> {
        let mut inputs = self.batch(dtype).tensors();
        if self.backward {
            inputs.set(Role::Dout, normal(dtype, inputs.require(Role::Q)?.shape(), 1 << 40));
        }
        Ok(inputs)
    }

    fn batch(&self, dtype: DType) -> Batch {
        let run = |&[count, queries, keys]: &[u32; 3]| vec![[queries as usize, keys as usize]; count as usize];
        let lengths: Vec<_> = self.seqs.iter().flat_map(run).collect();
        let batch = Batch { shared: vec![self.shared_prefix as usize; lengths.len()], ..Batch::new(&lengths) };
        let storage = if self.page_size > 0 { Storage::Paged(self.page_size as usize) } else { Storage::Plain };
        batch.heads(self.heads as usize, self.kv_heads as usize, self.head_dim as usize).dtype(dtype).stored(storage)
    }

    pub fn options(&self) -> Options {
        let longest = |side: usize| self.seqs.iter().map(|run| run[side] as usize).max();
        let left = self.window_left.and_then(|left| left.try_into().ok());
        Options {
            causal: self.causal,
            window: Window { left, right: None },
            shared_prefix: self.shared_prefix > 0,
            max_query_len: longest(1),
            max_key_len: longest(2),
            ..Options::default()
        }
    }

    /// One pass over Q, K, V and the output, in 16 bits.
    pub fn bytes(&self) -> f64 {
        let shared = f64::from(self.shared_prefix);
        let keys = shared + self.sum(|_, keys| keys - shared);
        4.0 * f64::from(self.head_dim)
            * (self.sum(|queries, _| queries) * f64::from(self.heads) + keys * f64::from(self.kv_heads))
    }

    /// The arithmetic on unmasked scores.
    pub fn flops(&self) -> f64 {
        let left = self.options().window.left.map_or(f64::INFINITY, f64::from);
        let pairs = self.sum(|queries, keys| {
            let seen =
                |position: f64| (if self.causal { position + 1.0 } else { keys } - (position - left).max(0.0)).max(0.0);
            (0..queries as u64).map(|i| seen(keys - queries + i as f64)).sum()
        });
        pairs * f64::from(self.heads) * f64::from(4 * self.head_dim) * if self.backward { 3.5 } else { 1.0 }
    }
}
