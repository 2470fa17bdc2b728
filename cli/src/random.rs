//! `tilefold workloads`: seeded, realistic workloads, for finding the shapes that nobody tuned.

use std::io::Write;

use anyhow::Result;
use clap::Args;
use rand::rngs::SmallRng;
use rand::seq::{IndexedRandom, SliceRandom};
use rand::{Rng, SeedableRng};
use serde::Deserialize;
use serde_json::{Value, json};

use crate::models::{Kind, MODELS, Model};
use crate::workload::Workload;

/// These keep a call to about 10 ms on an H100, and its upload to about 0.1 s.
const MOST_FLOPS: f64 = 4e12;
const MOST_BYTES: f64 = 750e6;
const MOST_SEQUENCES: u32 = 512;
const LONGEST_CHUNK: u32 = 4096;
const PAGE_SIZES: &[u32] = &[1, 2, 4, 8, 16, 16, 16, 32, 48, 64, 128, 256];

#[derive(Args)]
pub struct Arguments {
    /// How many workloads to draw
    #[arg(long, value_name = "N", default_value = "150", value_parser = clap::value_parser!(u32).range(1..=100_000))]
    random: u32,
    /// What to draw them from
    #[arg(long, default_value = "0")]
    seed: u64,
}

pub fn main(arguments: &Arguments, out: &mut impl Write) -> Result<()> {
    let mut draw = Draw(SmallRng::seed_from_u64(arguments.seed));
    let mut models: Vec<_> = MODELS.iter().collect();
    models.shuffle(&mut draw.0);
    let rows = (0..arguments.random).zip(models.iter().cycle()).map(|(n, model)| Ok(draw.row(n, model)?.to_string()));
    Ok(writeln!(out, "[\n  {}\n]", rows.collect::<Result<Vec<_>>>()?.join(",\n  "))?)
}

#[derive(Clone, Copy, PartialEq)]
enum Job {
    Prefill,
    Train,
    /// Queries of one length on keys of another.
    Cross(u32),
    Decode,
    /// Several queries of each sequence on its cache: draft tokens, or a chunk of a prompt.
    Chunk,
    /// Decoding beside one chunk.
    Mixed,
}

impl Job {
    fn name(self) -> &'static str {
        match self {
            Job::Prefill => "prefill",
            Job::Train => "train",
            Job::Cross(_) => "cross",
            Job::Decode => "decode",
            Job::Chunk => "chunk",
            Job::Mixed => "mixed",
        }
    }
}

struct Draw(SmallRng);

impl Draw {
    fn pick<T: Copy>(&mut self, choices: &[T]) -> T {
        *choices.choose(&mut self.0).expect("there are choices")
    }

    /// Each doubling is as likely as the next, and the two ends get a share of their own.
    fn between(&mut self, [least, most]: [u32; 2]) -> u32 {
        let (low, high) = (f64::from(least).ln(), f64::from(most + 1).ln());
        let exponent = low + (high - low) * self.0.random_range(-0.05..1.1);
        (exponent.exp() as u32).clamp(least, most)
    }

    fn row(&mut self, n: u32, model: &Model) -> Result<Value> {
        use Job::*;
        let (job, lengths, window) = match model.kind {
            Kind::Decoder { context, window } => {
                let job = self.pick(&[Prefill, Prefill, Prefill, Train, Train, Decode, Decode, Decode, Chunk, Mixed]);
                // Most work is on sequences of some length, so only a few are drawn from the whole range.
                let shortest = self.pick(&[1, 128, 128, 512]);
                (job, [shortest, context], window.filter(|_| self.0.random_ratio(2, 3)))
            }
            Kind::Encoder { tokens, cross } => {
                (self.pick(&[Prefill, Train, cross.map_or(Prefill, Cross)]), tokens, None)
            }
        };
        let ([heads, kv_heads, head_dim], dtype) = (model.heads, self.pick(&["f16", "bf16"]));
        let mut row = json!({
            "name": format!("{n}-{}-{}", model.name, job.name()),
            "group": job.name(),
            "dtype": dtype,
            "heads": heads,
            "kv_heads": kv_heads,
            "head_dim": head_dim,
            "causal": matches!(model.kind, Kind::Decoder { .. }),
            "backward": job == Train,
        });
        if let Some(window) = window {
            row["window_left"] = json!(window - 1);
        }
        if matches!(job, Decode | Chunk | Mixed) && self.0.random_ratio(3, 4) {
            row["page_size"] = json!(self.pick(PAGE_SIZES));
        }
        // A length that is too much for its batch is tried in smaller ones first, so that long sequences are not rare.
        loop {
            let (longest, ragged) = (self.between(lengths), lengths[0] < lengths[1] && self.0.random_ratio(2, 5));
            let mut batch = self.between([1, MOST_SEQUENCES]);
            while batch > 0 {
                row["seqs"] = json!(self.sequences(job, batch, [lengths[0], longest], ragged));
                let workload = Workload::deserialize(&row)?;
                if workload.bytes() <= MOST_BYTES && workload.flops() <= MOST_FLOPS {
                    return Ok(row);
                }
                batch /= 3;
            }
            // Even the shortest may be too long to train on.
            if job == Train && longest == lengths[0] {
                return self.row(n, model);
            }
        }
    }

    /// Runs of `[count, queries, keys]`, the first of them the longest.
    fn sequences(&mut self, job: Job, batch: u32, [shortest, longest]: [u32; 2], ragged: bool) -> Vec<[u32; 3]> {
        let chunk = self.between([2, LONGEST_CHUNK]);
        let runs = if ragged || job == Job::Mixed { batch.clamp(2, 24) } else { 1 };
        let run = |n: u32| {
            let length = if n == 0 { longest } else { self.between([shortest.max(longest / 64), longest]) };
            let count = (batch / runs + u32::from(n < batch % runs)).max(1);
            match job {
                Job::Prefill | Job::Train => [count, length, length],
                Job::Cross(keys) => [count, length, keys],
                Job::Chunk => [count, chunk.min(length), length],
                Job::Mixed if n == 0 => [1, chunk.min(length), length],
                Job::Decode | Job::Mixed => [count, 1, length],
            }
        };
        (0..runs).map(run).collect()
    }
}
