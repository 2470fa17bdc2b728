//! Heads wider than 256, and values that are part of their keys.

use tilefold::DType::{Bf16, F16, F32};
use tilefold::Role::*;
use tilefold::{Operation, Options};

use super::Table;
use super::backward::accumulating;
use super::forward::one;
use super::serving::{copies, decode, mixed, rotary, slots};
use crate::{Batch, Case};

fn sized(batch: Batch, heads: [usize; 2], dims: [usize; 2]) -> Batch {
    Batch { heads, dims, ..batch }
}

pub(super) fn wide(table: &mut Table) {
    for (dims, dtype) in [([512, 512], Bf16), ([320, 320], F16), ([40, 300], F32), ([259, 64], F16), ([192, 128], Bf16)]
    {
        let case = move || Case::from(sized(one(140, 150), [2, 1], dims).dtype(dtype)).causal();
        table.add(format!("keys-of-{}-and-values-of-{}", dims[0], dims[1]), case);
        table.add(format!("backward-keys-of-{}-and-values-of-{}", dims[0], dims[1]), move || case().backward());
    }
    table.add("backward-values-wider-than-keys-accumulating", || {
        let case = Case::from(sized(Batch::new(&[[70, 90], [5, 3]]), [2, 2], [64, 264]));
        accumulating(case.options(Options { deterministic: true, ..Options::causal() }).backward())
    });
    table.add("backward-taking-turns", || {
        let case = Case::from(sized(one(140, 150), [2, 1], [512, 512]).dtype(Bf16));
        case.options(Options { deterministic: true, ..Options::causal() }).backward()
    });
    table.add("in-decode", || Case::from(sized(decode(&[700, 1, 65]), [4, 2], [512, 512])).causal().sinks());
    table.add("values-of-their-own-under-keys-of-576", || {
        Case::from(sized(mixed(), [4, 1], [576, 512]).dtype(Bf16).appending()).causal().sinks()
    });
    table.add("values-near-the-top-of-bf16", || {
        Case::from(sized(one(140, 150), [2, 1], [512, 512]).dtype(Bf16))
            .causal()
            .map(V, |_, _, v| v.abs().min(3.0) * 1e38)
    });
}

/// Without the values and their cache.
fn keys_alone(mut case: Case) -> Case {
    assert!(case.operation != Operation::Forward);
    [V, VCache].into_iter().for_each(|role| drop(case.tensors.take(role)));
    case
}

pub(super) fn latent(table: &mut Table) {
    let deepseek = |batch: Batch, heads: usize| batch.heads(heads, 1, 576).latent(512).dtype(Bf16);
    table.add("decode", move || Case::from(deepseek(decode(&[1500, 1, 65, 0]), 16)).causal());
    table.add("decode-with-a-shared-prefix", move || {
        let case = Case::from(deepseek(Batch { shared: vec![128; 3], ..decode(&[160, 129, 200]) }, 16));
        case.options(Options { shared_prefix: true, ..Options::causal() })
    });
    table.add("a-mixed-batch-appending", move || {
        rotary(Case::from(deepseek(mixed(), 3).appending()).causal(), 300, 32, F32)
    });
    table.add("narrow-heads", || Case::from(mixed().latent(40)).causal());
    table.add("by-slot", || keys_alone(slots(Bf16, 64)));
    table.add("copying-pages", || keys_alone(copies()));
}
