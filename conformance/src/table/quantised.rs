//! Caches of 8 bits.

use tilefold::DType::{self, Bf16, E4m3, F16, F32, I8};
use tilefold::Role::*;
use tilefold::{HostTensor, Options};

use super::Table;
use super::serving::{copies, decode, mixed, rotary, slots};
use crate::{Batch, Case, Storage};

fn with_caches_of(case: Case, dtype: DType) -> Case {
    [KCache, VCache].into_iter().fold(case, |case, role| {
        let narrow = case.tensor(role).to_dtype(dtype);
        case.with(role, narrow)
    })
}

fn scales(shape: &[usize], first: f64) -> HostTensor {
    HostTensor::from_fn(F32, shape, |n| first * (1.0 + 0.3 * n as f64))
}

pub(super) fn cases(table: &mut Table) {
    for (stored, dtype, dim) in [(E4m3, Bf16, 128), (E4m3, F16, 64), (I8, Bf16, 64), (I8, F16, 128)] {
        table.add(format!("{stored}-decode-in-{dtype}"), move || {
            let case = Case::from(decode(&[700, 1, 65]).heads(8, 2, dim).dtype(dtype).quantised(stored)).causal();
            case.with(KScale, scales(&[3, 2], 0.021)).with(VScale, scales(&[], 0.7))
        });
        // One key, whose value holds every byte but those of NaN, comes out as it is.
        table.add(format!("every-{stored}-is-exact-in-{dtype}"), move || {
            let batch = Batch::new(&vec![[1, 1]; 256 / dim]).heads(4, 1, dim).stored(Storage::Cache);
            let value = |n: usize| Some(stored.decode(&[n as u8])).filter(|value| !value.is_nan()).unwrap_or(0.0);
            let mut case = Case::from(batch.dtype(dtype).quantised(stored)).fill(VScale, 1.0);
            case = case.map(VCache, |row, e, _| value(row / 6 * dim + e));
            let shape = case.layout(Out).shape().to_vec();
            case.known.set(Out, HostTensor::from_fn(F32, &shape, |n| value(n / (4 * dim) * dim + n % dim)));
            case
        });
    }
    for (stored, dtype) in [(E4m3, Bf16), (I8, F16)] {
        table.add(format!("{stored}-a-mixed-batch-appending"), move || {
            let case = Case::from(mixed().dtype(dtype).quantised(stored).appending());
            rotary(case.options(Options { softcap: Some(20.0), ..Options::causal() }), 300, 16, dtype)
                .sinks()
                .alibi(None)
        });
        // From far below the smallest step to far past the largest number.
        table.add(format!("{stored}-by-slot-rounds-and-saturates"), move || {
            let case = with_caches_of(slots(F16, 64), stored).map(K, |_, e, k| k * 2f64.powi(e as i32 / 2 - 20));
            case.with(KScale, scales(&[1], 0.25)).with(VScale, scales(&[], 2.0))
        });
    }
    table.add("e4m3-needs-no-scale", || {
        let mut case = Case::from(decode(&[90, 3]).quantised(E4m3)).scale(Q, 1.0 / 32.0).causal();
        [KScale, VScale].into_iter().for_each(|role| drop(case.tensors.take(role)));
        case
    });
    table.add("an-odd-head-misaligned", || {
        let case = Case::from(mixed().heads(8, 2, 37).quantised(I8).appending()).causal();
        case.moved(KCache, &[0, 2, 1, 3], 1, 3)
    });
    table.add("heads-of-80-with-a-shared-prefix", || {
        let batch = Batch { shared: vec![128; 5], ..decode(&[160; 5]) }.heads(6, 2, 80).quantised(E4m3);
        Case::from(batch).options(Options { shared_prefix: true, ..Options::causal() })
    });
    table.add("latent-decode", || {
        Case::from(decode(&[300, 65]).heads(16, 1, 576).latent(512).dtype(Bf16).quantised(E4m3).appending()).causal()
    });
    table.add("copying-pages", || with_caches_of(copies(), E4m3));
}
