//! Gradients.

use tilefold::DType::{Bf16, F16, F32};
use tilefold::Role::*;
use tilefold::{Alignment, Dropout, HostTensor, Offsets, Options};

use super::Table;
use super::forward::{one, window};
use crate::{Batch, Case, Storage, indices, normal};

pub(super) fn ragged() -> Batch {
    Batch::new(&[[70, 70], [0, 0], [130, 130], [3, 3], [40, 40]]).heads(4, 2, 64)
}

/// With f32 gradients that already hold something.
pub(super) fn accumulating(mut case: Case) -> Case {
    case.options.accumulate = true;
    let pairs = [(Q, Dq), (K, Dk), (V, Dv), (Sinks, Dsinks), (Bias, Dbias)];
    let sums =
        pairs.map(|(input, gradient)| Some((gradient, normal(F32, case.tensors.get(input)?.shape(), gradient as u64))));
    case.tensors.extend(sums.into_iter().flatten());
    pairs[..3].iter().fold(case, |case, (_, gradient)| case.scale(*gradient, 0.1))
}

pub(super) fn cases(table: &mut Table) {
    table.add("one-key-far-below-zero", || {
        let mut case = Case::from(one(1, 1).heads(1, 1, 16)).fill(Q, 8.0).fill(K, -8.0).backward().fill(Dout, 1.0);
        case.known.extend(
            [(Dq, 0.0), (Dk, 0.0), (Dv, 1.0)]
                .map(|(role, value)| (role, HostTensor::from_fn(F32, &[1, 1, 1, 16], |_| value))),
        );
        case
    });
    table.add("rows-outside-every-sequence", || {
        let case = Case::from(one(10, 10).stored(Storage::Packed))
            .with(CuSeqlensQ, indices([0, 8]))
            .with(CuSeqlensK, indices([0, 8]))
            .sinks();
        [Q, K, V, Dout]
            .into_iter()
            .fold(case.backward(), |case, role| case.map(role, |row, _, value| if row < 8 { value } else { f64::NAN }))
    });
    table.add("keys-that-no-query-sees", || Case::from(one(20, 400)).options(window(30, 0)).backward());
    table.add("queries-that-see-no-key", || Case::from(one(300, 40)).causal().backward().dlse());
    table.add("no-keys", || Case::from(one(3, 0)).backward());
    table.add("no-queries", || Case::from(one(0, 3)).sinks().backward());
    table.add("empty-sequences", || Case::from(Batch::new(&[[0, 4], [3, 0], [2, 5]])).backward());
    table.add("the-gradient-of-lse-alone", || {
        let mut case = Case::from(one(1, 50)).fill(Q, 0.0).backward().fill(Dout, 0.0).dlse().fill(Dlse, 1.0);
        let keys: Vec<f64> = case.tensor(K).values().collect();
        case.known.set(
            Dq,
            HostTensor::from_fn(F32, &[1, 1, 1, 64], |e| keys.iter().skip(e).step_by(64).sum::<f64>() / 50.0 / 8.0),
        );
        case
    });
    table.add("the-dropout-mask-is-the-forward-one", || {
        let identity = |row, column, _| f64::from(row == column);
        let options =
            Options { dropout: Some(Dropout { probability: 0.5, seed: 11 }), f32_output: true, ..Options::default() };
        let mut case = Case::from(one(64, 64)).options(options).map(V, identity).backward().map(Dout, identity);
        let out: Vec<f64> = case.tensor(Out).values().collect();
        case.known.set(Dv, HostTensor::from_fn(F32, &[1, 64, 1, 64], |n| out[n % 64 * 64 + n / 64]));
        case
    });
    for (dim, dtype) in [(7, F16), (40, F32), (80, Bf16), (128, F16), (160, Bf16), (256, F16)] {
        table.add(format!("a-head-of-{dim}"), move || {
            Case::from(one(150, 170).heads(2, 1, dim).dtype(dtype)).causal().backward()
        });
    }
    table.add("keys-of-192-and-values-of-24", || {
        Case::from(Batch { dims: [192, 24], ..one(70, 100).heads(2, 2, 0) }).backward()
    });
    for (deterministic, dim, dtype) in [(false, 64, F16), (true, 128, Bf16)] {
        table.add(format!("many-full-tiles-of-{dim}"), move || {
            let options = Options { deterministic, splits: Some(1), ..Options::causal() };
            Case::from(Batch::new(&[[400, 430]; 2]).heads(6, 2, dim).dtype(dtype)).options(options).backward()
        });
    }
    for splits in [1, 3] {
        table.add(format!("every-option-in-{splits}"), move || {
            let (dropout, offsets) =
                (Some(Dropout { probability: 0.2, seed: 5 << 33 }), Offsets { query: 500, key: 490, head: 1 });
            let options = Options {
                dropout,
                offsets,
                softcap: Some(3.0),
                scale: Some(-0.2),
                alignment: Alignment::TopLeft,
                ..window(60, 9)
            };
            let options = Options { splits: Some(splits), deterministic: true, ..options };
            Case::from(ragged()).options(options).sinks().alibi(Some(5)).backward().dlse()
        });
    }
    table.add("accumulating", || accumulating(Case::from(ragged().dtype(Bf16)).causal().sinks().backward()));
    table.add("accumulating-against-the-lse-of-more-keys", || {
        accumulating(
            Case::from(one(90, 70).heads(2, 1, 160)).backward().map(Lse, |_, query, lse| lse + 0.01 * query as f64),
        )
    });
    for (dtype, factor) in [(F16, 3e-4), (F16, 2e3), (Bf16, 1e-20), (Bf16, 1e20)] {
        table.add(format!("{dtype}-gradients-near-{factor:e}"), move || {
            Case::from(one(40, 900).dtype(dtype))
                .options(Options { f32_output: true, ..Options::default() })
                .backward()
                .scale(Dout, factor)
        });
    }
    let bf16 = || Case::from(one(150, 150).dtype(Bf16)).causal();
    table.add("one-gradient-far-above-the-rest", move || {
        bf16().backward().map(Dout, |row, _, dout| if row == 0 { dout * 1e3 } else { dout })
    });
    for factor in [1e-10, 1e10] {
        table.add(format!("bf16-values-near-{factor:e}"), move || bf16().scale(V, factor).backward());
        table.add(format!("bf16-queries-near-{factor:e}"), move || {
            bf16().scale(Q, factor).scale(K, 1.0 / factor).backward()
        });
    }
    table.add("misaligned-gradients", || {
        [Dout, Dq, Dk, Dv].into_iter().fold(Case::from(ragged()).backward(), |case, role| case.moved(role, &[], 1, 3))
    });
    table.add("a-bad-boundary", || Case::from(ragged()).causal().backward().corrupt(CuSeqlensK, 3, -1, 70..203));
    table.add("cuts/long-dense-heads", || {
        let case = Case::from(one(700, 900).heads(4, 2, 64)).causal().backward();
        [Q, K, V, Dout, Dq, Dk].into_iter().fold(case, |case, role| case.moved(role, &[0, 2, 1, 3], 0, 0))
    });
    table.add("cuts/long-packed-sequences", || {
        Case::from(Batch::new(&[[400, 600], [3, 1], [160, 300]]).heads(2, 2, 64).dtype(Bf16))
            .options(window(300, 9))
            .backward()
    });
}
