//! Which cases are worth their compile time on a software driver, where each kernel variant costs a second or more.
//!
//! A case is left out only if it needs a variant that merely combines features which the cases that do run have in the
//! same kernel. `matrix` still gets every variant that several cases share. On a restricted device, only its features that
//! decide how memory is reached count. `TILEFOLD_EXHAUSTIVE=1` leaves nothing out.

use std::cmp::Reverse;
use std::collections::{HashMap, HashSet};

use tilefold::portable::Profile;
use tilefold::{Family, Options, Stage};
use tilefold_conformance::{Entry, Subject};

use crate::subjects::{is_hardware, skip};

/// The fields of a variant that decide how memory is reached.
const ADDRESSING: &[&str] = &["cut", "listed", "page_size", "partial_pool", "redo", "sharing", "transposed"];

/// A variant is worth compiling for so many cases.
const SEVERAL: usize = 8;

/// Whether a subject runs everything.
pub fn runs_all(subject: &Subject) -> bool {
    is_hardware(subject) || is_exhaustive()
}

pub fn is_exhaustive() -> bool {
    std::env::var_os("TILEFOLD_EXHAUSTIVE").is_some_and(|value| !value.is_empty() && value != "0")
}

/// What a case needs compiled.
#[derive(Default)]
struct Needs {
    shaders: HashSet<String>,
    features: HashSet<String>,
}

fn needs(profile: &Profile, subject: &Subject, entry: &Entry) -> Option<Needs> {
    let case = entry.case();
    let options = Options { kernels: Some(subject.family), ..case.options };
    let problem = case.options(options).problem().ok()?;
    let shaders = profile.shaders(&problem).ok()?.into_iter().collect();
    let mut needs = Needs { shaders, features: HashSet::new() };
    for launch in profile.program(&problem).ok()?.stage(Stage::All) {
        let mut variant = launch.variant;
        let (head_dim, value_dim) = (variant.head_dim, variant.value_dim);
        (variant.page_size, variant.slice) = (variant.page_size.min(1), 0);
        // The kernel that redoes what `matrix` declines is `core`'s, like those without a tile, and `core` runs every case.
        let features = if variant.plain || variant.tile.rows() == 0 {
            vec!["as in core".into()]
        } else if subject.family == Family::Matrix && !subject.label.is_empty() {
            let fields = serde_json::to_value(variant).unwrap();
            ADDRESSING.iter().map(|&name| format!("{name} {}", fields.get(name).unwrap())).collect()
        } else {
            // Of a head's size, what counts is the tile table's row, and whether it fills its matrices.
            (variant.head_dim, variant.value_dim) = (head_dim.max(value_dim).next_power_of_two().max(64), 0);
            let fields = serde_json::to_value(variant).unwrap();
            let fields = fields.as_object().unwrap().iter().map(|(name, value)| format!("{name} {value}"));
            let operands = launch.operands.iter().map(|operand| format!("{} {}", operand.name, operand.dtype));
            fields.chain(operands).chain([format!("{:?}", (head_dim % 16 == 0, head_dim == value_dim))]).collect()
        };
        needs.features.extend(features.into_iter().map(|feature| format!("{:?} {feature}", launch.kernel)));
    }
    Some(needs)
}

/// The entries to run on a subject. The rest are reported as skipped.
pub fn sample(subject: &Subject, entries: Vec<Entry>) -> Vec<Entry> {
    let Some(backend) = subject.device.as_wgpu().filter(|_| !runs_all(subject)) else {
        return entries;
    };
    // A case that cannot be planned needs nothing, so it runs, and the harness judges the refusal.
    let all: Vec<_> =
        entries.iter().map(|entry| needs(backend.profile(), subject, entry).unwrap_or_default()).collect();
    let mut users = HashMap::<&String, usize>::new();
    all.iter().flat_map(|needs| &needs.shaders).for_each(|shader| *users.entry(shader).or_default() += 1);
    let sharers = |needs: &Needs| needs.shaders.iter().map(|shader| users[shader]).min().unwrap_or(usize::MAX);
    let is_due = |needs: &Needs| subject.family == Family::Matrix && sharers(needs) >= SEVERAL;
    // A feature is left to the case that brings it with the fewest shaders, and among those with the most useful.
    let mut ranked: Vec<_> = all.iter().collect();
    ranked.sort_by_key(|needs| (!is_due(needs), needs.shaders.len(), Reverse(sharers(needs))));
    let (mut covered, mut compiled) = (HashSet::<&String>::new(), HashSet::new());
    for needs in ranked {
        if is_due(needs) || needs.features.iter().any(|feature| !covered.contains(feature)) {
            covered.extend(&needs.features);
            compiled.extend(&needs.shaders);
        }
    }
    let (mut kept, mut skipped) = (Vec::new(), Vec::new());
    for (entry, needs) in entries.into_iter().zip(&all) {
        if needs.shaders.iter().all(|shader| compiled.contains(shader)) {
            kept.push(entry);
        } else {
            skipped.push(entry.name.split(' ').next().unwrap().to_owned());
        }
    }
    skipped.sort();
    if !skipped.is_empty() {
        let (count, names) = (skipped.len(), skipped.join(", "));
        skip(&format!("{subject}: {count} cases need a GPU or TILEFOLD_EXHAUSTIVE=1: {names}"));
    }
    kept
}
