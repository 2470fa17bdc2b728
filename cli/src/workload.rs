//! Workload files, which `bench` times and `precompile` compiles for.

use std::path::PathBuf;

use anyhow::{Context, Result, bail, ensure};
use clap::{Args, ValueEnum};
use serde::Deserialize;
use tilefold::{DType, Error, HostTensor, MAX_HEAD_DIM, MAX_KEY_DIM, MAX_ROWS, Options, Role, Tensors, Window};
use tilefold_conformance::{Batch, Storage, normal};

use crate::shaping::Shaping;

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
    value_dim: Option<u32>,
    #[serde(default)]
    latent: bool,
    cache: Option<Cache>,
    shaping: Option<Shaping>,
}

#[derive(Clone, Copy, Deserialize)]
#[serde(rename_all = "lowercase")]
enum Cache {
    E4m3,
    I8,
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
            self.heads > 0 && self.kv_heads > 0 && self.head_dim > 0 && self.value_dim() > 0,
            "heads, kv_heads, head_dim and value_dim must be at least 1"
        );
        ensure!(self.sum(|queries, _| queries) > 0.0, "seqs has no queries");
        ensure!(self.window_left.is_none_or(|left| left >= -1), "window_left must be at least -1");
        ensure!(self.page_size > 0 || self.shared_prefix == 0, "shared_prefix needs a page_size");
        ensure!(self.page_size == 0 || !self.backward, "backward takes no pages");
        ensure!(
            self.seqs.iter().all(|[_, _, keys]| *keys >= self.shared_prefix),
            "shared_prefix is longer than a sequence"
        );
        ensure!(self.page_size > 0 || self.cache.is_none() && !self.latent, "cache and latent need a page_size");
        ensure!(self.shaping.is_none() || !self.backward, "backward takes no shaping");
        self.shaping.map_or(Ok(()), Shaping::check)?;
        Error::check_limit("head_dim", self.head_dim.into(), MAX_KEY_DIM as u64)?;
        Error::check_limit("value_dim", self.value_dim().into(), MAX_HEAD_DIM as u64)?;
        Error::check_limit("the number of sequences", self.sum(|_, _| 1.0) as u64, MAX_ROWS as u64 >> 8)?;
        let padding =
            self.sum(|_, _| f64::from(self.page_size)) * f64::from(4 * self.head_dim) * f64::from(self.kv_heads);
        Ok(Error::check_limit("the tensors' size in bytes", (self.bytes() + padding) as u64, MOST_BYTES)?)
    }

    fn value_dim(&self) -> u32 {
        self.value_dim.unwrap_or(self.head_dim)
    }

    /// The sequences, the heads, and the most queries and keys that a sequence has.
    fn scores(&self) -> [usize; 4] {
        let longest = |side: usize| self.seqs.iter().map(|run| run[side] as usize).max().unwrap_or(0);
        [self.sum(|_, _| 1.0) as usize, self.heads as usize, longest(1), longest(2)]
    }

    fn sum(&self, each: impl Fn(f64, f64) -> f64) -> f64 {
        self.seqs.iter().map(|&[count, queries, keys]| f64::from(count) * each(queries.into(), keys.into())).sum()
    }

    /// Random inputs, `dout` among them if it has a backward pass.
    pub fn inputs(&self, dtype: DType) -> Result<Tensors<HostTensor>> {
        let mut inputs = self.batch(dtype).tensors();
        inputs.extend(self.shaping.and_then(|shaping| shaping.tensor(dtype, self.scores())));
        if self.backward {
            let (_, rows) = inputs.require(Role::Q)?.shape().split_last().context("q has no axes")?;
            inputs.set(Role::Dout, normal(dtype, &[rows, &[self.value_dim() as usize]].concat(), 1 << 40));
        }
        Ok(inputs)
    }

    fn batch(&self, dtype: DType) -> Batch {
        let run = |&[count, queries, keys]: &[u32; 3]| vec![[queries as usize, keys as usize]; count as usize];
        let lengths: Vec<_> = self.seqs.iter().flat_map(run).collect();
        let batch = Batch { shared: vec![self.shared_prefix as usize; lengths.len()], ..Batch::new(&lengths) };
        let storage = if self.page_size > 0 { Storage::Paged(self.page_size as usize) } else { Storage::Plain };
        Batch {
            dtype,
            storage,
            heads: [self.heads as usize, self.kv_heads as usize],
            dims: [self.head_dim as usize, self.value_dim() as usize],
            latent: self.latent,
            quantised: self.cache.map(|cache| if let Cache::I8 = cache { DType::I8 } else { DType::E4m3 }),
            ..batch
        }
    }

    pub fn options(&self) -> Options {
        let [.., queries, keys] = self.scores();
        let left = self.window_left.and_then(|left| left.try_into().ok());
        Options {
            causal: self.causal,
            window: Window { left, right: None },
            shared_prefix: self.shared_prefix > 0,
            max_query_len: Some(queries),
            max_key_len: Some(keys),
            latent: self.latent.then_some(self.value_dim()),
            ..self.shaping.map_or(Options::default(), Shaping::options)
        }
    }

    /// One pass over Q, K, V, the output, and any bias or mask.
    pub fn bytes(&self) -> f64 {
        let shared = f64::from(self.shared_prefix);
        let keys = shared + self.sum(|_, keys| keys - shared);
        let (row, element) =
            (f64::from(self.head_dim + self.value_dim()), if self.cache.is_some() { 1.0 } else { 2.0 });
        let key = if self.latent { self.head_dim.into() } else { row };
        2.0 * row * self.sum(|queries, _| queries) * f64::from(self.heads)
            + element * key * keys * f64::from(self.kv_heads)
            + self.shaping.map_or(0.0, |shaping| shaping.bytes(self.scores()))
    }

    /// The arithmetic on unmasked scores.
    pub fn flops(&self) -> f64 {
        let left = self.options().window.left.map_or(f64::INFINITY, f64::from);
        let pairs = self.sum(|queries, keys| {
            let seen = |position: f64| {
                let reach = (position - left).max(0.0)..if self.causal { position + 1.0 } else { keys };
                self.shaping.map_or(reach.end - reach.start, |shaping| shaping.seen(position, reach, keys)).max(0.0)
            };
            (0..queries as u64).map(|i| seen(keys - queries + i as f64)).sum()
        });
        pairs
            * f64::from(self.heads)
            * f64::from(2 * (self.head_dim + self.value_dim()))
            * if self.backward { 3.5 } else { 1.0 }
    }
}
