//! `tilefold check`.

use std::io::Write;

use anyhow::{Result, bail, ensure};
use clap::Args;
use tilefold_conformance::{Entry, Outcome, Subject, property_cases, table};

use crate::devices::Selection;

#[derive(Args)]
pub struct Arguments {
    /// Run only the cases whose names contain one of these
    #[arg(long, value_delimiter = ',', value_name = "TEXT,...")]
    only: Vec<String>,
    /// How many random cases to add
    #[arg(long, default_value_t = 16, value_parser = clap::value_parser!(u32).range(..=100_000))]
    random: u32,
    /// The seed of the random cases
    #[arg(long, default_value_t = 0)]
    seed: u64,
}

pub fn main(selection: &Selection, arguments: &Arguments, out: &mut impl Write) -> Result<()> {
    let mut entries = table();
    entries.extend(property_cases(arguments.seed, arguments.random as usize));
    entries.retain(|entry| arguments.only.is_empty() || arguments.only.iter().any(|text| entry.name.contains(text)));
    ensure!(!entries.is_empty(), "no case's name contains {}", arguments.only.join(" or "));
    writeln!(out, "tilefold {} on {} {}", env!("CARGO_PKG_VERSION"), std::env::consts::OS, std::env::consts::ARCH)?;
    let (mut subjects, mut failures) = (0, 0);
    for gpu in selection.gpus() {
        let Ok(device) = gpu.map_err(|why| writeln!(out, "\nSkipped: {why}")) else { continue };
        crate::info::describe(&device, out)?;
        for subject in Subject::all_of(device, "")
            .iter()
            .filter(|subject| selection.kernels.is_none_or(|family| family == subject.family))
        {
            subjects += 1;
            failures += report(subject, &entries, out)?;
        }
    }
    match (subjects, failures) {
        (0, _) => bail!("there is no GPU with these kernels to check"),
        (_, 0) => Ok(()),
        _ => bail!("{failures} cases failed; please put this report in a bug report"),
    }
}

/// Runs the cases on one family, and returns how many failed.
fn report(subject: &Subject, entries: &[Entry], out: &mut impl Write) -> Result<usize> {
    let bar = crate::progress(entries.len()).with_message(subject.to_string());
    let outcomes = subject.run_all(entries, || bar.inc(1));
    drop(bar);
    let (mut passed, mut failed, mut skipped) = (0, 0, Vec::new());
    for (entry, outcome) in entries.iter().zip(outcomes) {
        match outcome {
            Outcome::Passed(_) => passed += 1,
            Outcome::Skipped(why) => skipped.push(why),
            Outcome::Failed(why) => {
                failed += 1;
                writeln!(out, "  FAILED {}: {why}", entry.name)?;
            }
        }
    }
    writeln!(out, "  {}: {passed} passed, {failed} failed, {} skipped", subject.family, skipped.len())?;
    skipped.sort();
    skipped.dedup();
    skipped.iter().try_for_each(|why| writeln!(out, "    skipped because {why}"))?;
    Ok(failed)
}
