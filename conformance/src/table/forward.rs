//! Dense and packed inputs of the kinds that have broken attention kernels.

use tilefold::DType::{Bf16, F16, F32};
use tilefold::Role::{CuSeqlensK, CuSeqlensQ, K, Lse, Out, Q, Sinks, V};
use tilefold::{Alignment, Dropout, Layout, Offsets, Options, Window};

use super::Table;
use crate::{Batch, Case, Storage, indices};

pub(super) fn one(queries: usize, keys: usize) -> Batch {
    Batch::new(&[[queries, keys]])
}

pub(super) fn window(left: u32, right: u32) -> Options {
    Options { window: Window { left: Some(left), right: Some(right) }, ..Options::default() }
}

pub(super) fn masks(table: &mut Table) {
    let top_left = Options { alignment: Alignment::TopLeft, ..Options::causal() };
    table.add("rows-that-see-no-key", || Case::from(one(5, 2)).causal().ramp().expect_rows(&[0.0, 0.0, 0.0, 0.0, 0.5]));
    table.add("whole-tiles-that-see-no-key", || Case::from(one(400, 70)).causal());
    table.add("a-sink-is-the-lse-of-a-row-with-no-key", || Case::from(one(5, 2)).causal().sinks());
    table.add("a-sink-of-minus-infinity-is-no-sink", || {
        Case::from(one(5, 2)).causal().sinks().fill(Sinks, f64::NEG_INFINITY)
    });
    table.add("a-huge-sink-takes-all", || Case::from(one(5, 9)).sinks().fill(Sinks, 1e30).expect_rows(&[0.0; 5]));
    table.add("only-a-middle-run-of-keys-is-seen", move || {
        let options =
            Options { window: window(60, 0).window, offsets: Offsets { query: 575, ..Offsets::default() }, ..top_left };
        Case::from(one(1, 700)).options(options).ramp().expect_rows(&[545.0])
    });
    table.add("softcap-comes-before-the-mask", || {
        let case = Case::from(one(2, 2)).options(Options { softcap: Some(1.0), ..Options::causal() });
        case.ramp().scale(V, 100.0).expect_rows(&[0.0, 50.0])
    });
    table.add("bottom-right-alignment", || Case::from(one(2, 5)).causal().ramp().expect_rows(&[1.5, 2.0]));
    table.add("top-left-alignment", move || Case::from(one(2, 5)).options(top_left).ramp().expect_rows(&[0.0, 0.5]));
    table.add("a-window-includes-both-ends", || {
        Case::from(one(8, 8)).options(window(3, 0)).ramp().expect_rows(&[0.0, 0.5, 1.0, 1.5, 2.5, 3.5, 4.5, 5.5])
    });
    table.add("a-window-wider-than-any-sequence", || Case::from(one(70, 90)).options(window(u32::MAX, u32::MAX)));
    table.add("a-window-across-many-tiles", || Case::from(one(600, 700)).options(window(200, 77)));
    table.add("offsets-place-a-call-in-a-longer-sequence", move || {
        let offsets = Offsets { query: 1000, key: 950, head: 3 };
        let dropout = Some(Dropout { probability: 0.25, seed: 7 << 40 | 9 });
        Case::from(one(90, 200).heads(4, 2, 64)).options(Options { offsets, dropout, ..top_left }).alibi(None)
    });
}

pub(super) fn range(table: &mut Table) {
    table.add("products-past-f16", || Case::from(one(3, 8)).ramp().fill(Q, 40.0).fill(K, 40.0).expect_rows(&[3.5; 3]));
    table.add("sums-past-f16", || Case::from(one(20, 4096)).fill(Q, 0.0).fill(V, 100.0).expect_rows(&[100.0; 20]));
    table.add("tanh-of-a-huge-score", || {
        let options = Options { softcap: Some(50.0), ..Options::default() };
        Case::from(one(3, 4)).options(options).ramp().fill(Q, 32.0).fill(K, 32.0).expect_rows(&[1.5; 3])
    });
    for cap in [50.0, 1e6] {
        table.add(format!("a-softcap-of-{cap}"), move || {
            Case::from(one(40, 200)).scale(Q, 6.0).options(Options { softcap: Some(cap), ..Options::default() })
        });
    }
    for scale in [0.0, -0.3, 1e-30, 1e25] {
        table.add(format!("a-scale-of-{scale:e}"), move || {
            // Whole numbers keep the products exact, so that scores are equal or far apart.
            let whole = |_, _, value: f64| (value * 0.7).round();
            Case::from(one(40, 300))
                .map(Q, whole)
                .map(K, whole)
                .options(Options { scale: Some(scale), ..Options::causal() })
        });
    }
    for dtype in [F16, Bf16, F32] {
        let big = if dtype == F16 { 32768.0 } else { 2f64.powi(58) };
        for (name, sign) in [("high", 1.0), ("low", -1.0)] {
            let equal = move || Case::from(one(20, 300).dtype(dtype)).fill(Q, big).fill(K, sign * big);
            table.add(format!("equal-{name}-scores-in-{dtype}"), equal);
            table.add(format!("equal-{name}-scores-in-uneven-splits-in-{dtype}"), move || {
                equal().options(Options { splits: Some(3), ..Options::default() })
            });
        }
        for (name, slope) in [("rising", 1.0), ("falling", -1.0)] {
            table.add(format!("steeply-{name}-scores-in-{dtype}"), move || {
                Case::from(one(40, 400).dtype(dtype)).fill(Q, slope).map(K, |row, _, _| (row / 25) as f64 * 4.0 - 30.0)
            });
        }
        table.add(format!("one-early-key-far-above-the-rest-in-{dtype}"), move || {
            Case::from(one(40, 500).dtype(dtype))
                .map(Q, |_, _, q| q.abs())
                .map(K, |row, _, k| if row == 3 { 2.0 } else { k })
        });
    }
    let bf16 = || Case::from(one(40, 150).heads(2, 1, 64).dtype(Bf16));
    for factor in [1e-30, 1e-7, 1e5, 1e30] {
        table.add(format!("bf16-values-near-{factor:e}"), move || bf16().scale(V, factor));
        table.add(format!("bf16-queries-near-{factor:e}"), move || bf16().scale(Q, factor).scale(K, 1.0 / factor));
    }
    table.add("bf16-values-at-the-top-of-their-range", move || bf16().map(V, |_, _, v| (2.5 + 0.1 * v) * 1e38));
    table.add("bf16-values-at-the-bottom-of-their-range", move || bf16().map(V, |_, _, v| (3.0 + 0.3 * v) * 1e-37));
    table.add("bf16-channels-of-very-different-sizes", move || {
        let size = |column: usize| 2f64.powi(column as i32 * 2 - 64);
        bf16().map(Q, |_, column, q| q * size(column)).map(K, |_, column, k| k / size(column))
    });
    table.add("bf16-with-a-huge-value-that-most-rows-do-not-see", move || {
        bf16().causal().map(V, |row, _, v| if row == 149 { v * 1e20 } else { v * 1e-3 })
    });
}

pub(super) fn shapes(table: &mut Table) {
    for (dim, dtype) in [
        (1, F16),
        (7, Bf16),
        (20, F16),
        (72, Bf16),
        (80, F16),
        (96, F32),
        (112, F16),
        (128, Bf16),
        (160, F16),
        (255, Bf16),
        (256, F16),
    ] {
        table.add(format!("a-head-of-{dim}"), move || Case::from(one(150, 170).heads(2, 1, dim).dtype(dtype)).causal());
    }
    for dims in [[192, 128], [32, 136]] {
        table.add(format!("keys-of-{}-and-values-of-{}", dims[0], dims[1]), move || Batch {
            dims,
            ..one(70, 100).heads(2, 2, 0)
        });
    }
    for [heads, kv_heads] in [[6, 2], [7, 1], [150, 1]] {
        table.add(format!("{heads}-heads-on-{kv_heads}"), move || {
            Case::from(Batch::new(&[[45, 80]; 2]).heads(heads, kv_heads, 64)).causal()
        });
    }
    for (dim, dtype) in [(64, F16), (128, Bf16), (256, Bf16)] {
        table.add(format!("many-full-tiles-of-{dim}"), move || {
            let invariant = Options { splits: Some(1), ..Options::causal() };
            Case::from(Batch::new(&[[300, 330]; 2]).heads(8, 4, dim).dtype(dtype)).options(invariant)
        });
    }
    table.add("empty-sequences", || Case::from(Batch::new(&[[0, 4], [3, 0], [2, 5]]).heads(1, 1, 256)));
    table.add("no-keys", || one(3, 0));
    table.add("no-queries", || one(0, 3));
    table.add("no-sequences", || Batch::new(&[]));
    table.add("hundreds-of-packed-sequences", || {
        Case::from(Batch::new(&(0..700).map(|b| [b % 5, b * 7 % 11]).collect::<Vec<_>>()).heads(2, 1, 64)).causal()
    });
    table.add("packed-rows-outside-every-sequence", || {
        let case = Case::from(one(200, 60).stored(Storage::Packed))
            .with(CuSeqlensQ, indices([3, 10, 40]))
            .with(CuSeqlensK, indices([5, 25, 50]));
        let poison =
            |range: std::ops::Range<usize>| move |row, _, value| if range.contains(&row) { value } else { f64::NAN };
        case.map(Q, poison(3..40)).map(K, poison(5..50)).map(V, poison(5..50))
    });
    table.add("wrong-length-hints", || {
        let options = Options { max_query_len: Some(1), max_key_len: Some(1), ..Options::causal() };
        Case::from(Batch::new(&[[150, 200], [1, 9]])).options(options)
    });
}

pub(super) fn layouts(table: &mut Table) {
    let base = || Case::from(Batch::new(&[[37, 37]; 2]).heads(3, 3, 64)).causal();
    table.add("contiguous", base);
    table.add("the-same-shape-in-bf16", || Case::from(Batch::new(&[[37, 37]; 2]).heads(3, 3, 64).dtype(Bf16)).causal());
    table.add("heads-before-tokens", move || {
        [Q, K, V, Out]
            .into_iter()
            .fold(base().moved(Lse, &[1, 0, 2], 3, 1), |case, role| case.moved(role, &[0, 2, 1, 3], 8, 16))
    });
    table.add("tokens-before-sequences", move || {
        [Q, K, V, Out].into_iter().fold(base(), |case, role| case.moved(role, &[1, 0, 2, 3], 0, 0))
    });
    table.add("q-k-and-v-in-one-buffer", move || base().fused(&[Q, K, V], &[0, 1, 4, 2, 3]));
    for offset in 1..=3 {
        table.add(format!("views-at-element-{offset}"), move || {
            [Q, K, V, Out].into_iter().fold(base(), |case, role| case.moved(role, &[], offset - 1, offset))
        });
    }
    table.add("keys-broadcast-over-the-batch", move || {
        let case = base();
        let k = case.tensor(K);
        let broadcast = Layout::strided(F16, k.shape(), &[0, 3 * 64, 64, 1], 0).and_then(|layout| k.view(layout));
        case.with(K, broadcast.expect("the view lies in the first sequence"))
    });
    table.add("f32-output", move || base().options(Options { f32_output: true, ..Options::causal() }));
    table.add("misaligned-f32-output", move || {
        base().options(Options { f32_output: true, ..Options::causal() }).moved(Out, &[], 1, 1)
    });
}

/// Layouts that a device with small bindings has to cut along each axis.
pub(super) fn cuts(table: &mut Table) {
    let heads_first = |case: Case| {
        [Q, K, V, Out].into_iter().fold(case, |case, role| {
            let order: &[usize] = if case.tensors.has(CuSeqlensQ) { &[1, 0, 2] } else { &[0, 2, 1, 3] };
            case.moved(role, order, 0, 0)
        })
    };
    let ragged = || Batch::new(&[[500, 900], [3, 1], [260, 700], [0, 50], [77, 600]]).heads(6, 2, 64);
    table.add("long-dense-heads", move || heads_first(Case::from(one(700, 1500).heads(6, 2, 64)).causal().sinks()));
    table.add("long-packed-heads", move || heads_first(Case::from(ragged()).causal().alibi(Some(5))));
    table.add("long-packed-sequences", move || Case::from(ragged().dtype(Bf16)).options(window(300, 9)).sinks());
    table.add("many-dense-sequences", || Case::from(Batch::new(&[[30, 50]; 40]).heads(4, 2, 64)).alibi(Some(40)));
    table.add("many-rows-of-a-cache", || {
        let case = Case::from(Batch::new(&[[30, 90]; 40]).heads(4, 2, 64).stored(Storage::Cache).appending()).causal();
        case.with(tilefold::Role::CacheBatchIdx, indices((0..40).rev()))
    });
}
