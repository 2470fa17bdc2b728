//! Caches, pages, splits and bad indices.

use tilefold::DType::{Bf16, F16, F32};
use tilefold::Role::*;
use tilefold::{HostTensor, Operation, Options, Tensors};

use super::Table;
use super::forward::{one, window};
use crate::Storage::{Cache, Packed, Paged};
use crate::{Batch, Case, indices, normal};

pub(super) fn decode(keys: &[usize]) -> Batch {
    Batch::new(&keys.iter().map(|&keys| [1, keys]).collect::<Vec<_>>()).heads(8, 2, 64).stored(Paged(16))
}

pub(super) fn mixed() -> Batch {
    Batch::new(&[[1, 300], [70, 200], [0, 40], [4, 77], [1, 1], [33, 33]]).heads(8, 2, 64).stored(Paged(16))
}

/// With rotary tables of this many pairs.
pub(super) fn rotary(case: Case, positions: usize, pairs: usize, dtype: tilefold::DType) -> Case {
    let table = |turn: fn(f64) -> f64| {
        HostTensor::from_fn(dtype, &[positions, pairs], |n| turn((n / pairs) as f64 * 0.7f64.powi((n % pairs) as i32)))
    };
    case.with(RotaryCos, table(f64::cos)).with(RotarySin, table(f64::sin))
}

pub(super) fn paged(table: &mut Table) {
    table.add("unused-slots-hold-nan", || Case::from(decode(&[32, 64, 96, 48]).stored(Cache)).causal());
    table.add("many-short-sequences", || Case::from(decode(&Vec::from_iter((0..600).map(|b| b * 7 % 45)))).causal());
    table.add("a-tile-longer-than-the-table", || Case::from(decode(&[17])).causal());
    table.add("a-table-padded-with-minus-one", || Case::from(decode(&[17, 64, 0])).causal());
    for page in [1, 3, 256] {
        table.add(format!("decode-on-pages-of-{page}"), move || {
            Case::from(decode(&[1, 700, 65]).stored(Paged(page))).causal()
        });
        table.add(format!("a-mixed-batch-on-pages-of-{page}"), move || {
            Case::from(mixed().stored(Paged(page)).dtype(Bf16)).causal()
        });
    }
    for (name, order) in [
        ("pages", [0, 4, 1, 2, 3]),
        ("head-major-pages", [0, 4, 2, 1, 3]),
        ("rows", [0, 2, 1, 4, 3]),
        ("heads", [2, 0, 1, 4, 3]),
    ] {
        table.add(format!("k-and-v-interleaved-by-{name}"), move || {
            Case::from(mixed().appending()).causal().fused(&[KCache, VCache], &order)
        });
    }
    for [heads, kv_heads, dim] in [[4, 4, 128], [4, 2, 80], [7, 1, 128], [32, 1, 64], [3, 1, 20]] {
        table.add(format!("decode-with-{heads}-heads-on-{kv_heads}-of-{dim}"), move || {
            Case::from(decode(&[900, 5]).heads(heads, kv_heads, dim)).causal()
        });
    }
    table.add("decode-in-f32", || Case::from(decode(&[300, 5]).dtype(F32)).causal());
    table.add("speculative-decode", || {
        Case::from(Batch::new(&[[4, 600], [4, 4], [4, 130]]).heads(8, 2, 128).stored(Paged(16))).causal()
    });
    table.add("4-heads-of-256-on-45455-keys", || Case::from(decode(&[45_455]).heads(4, 1, 256).dtype(Bf16)).causal());
    table.add("a-17-token-chunk-on-two-pages", || {
        Case::from(one(17, 32).heads(4, 1, 256).dtype(Bf16).stored(Paged(16))).causal()
    });
    table.add("one-long-sequence-among-short-ones", || {
        Case::from(decode(&[[50; 20].as_slice(), &[6000]].concat())).causal()
    });
    table.add("pages-behind-a-window-may-be-gone", || {
        Case::from(decode(&[200, 190]))
            .options(window(40, 0))
            .map(BlockTable, |_, page, entry| if page < 9 { -1.0 } else { entry })
    });
    table.add("a-batch-index-picks-the-row", || {
        Case::from(decode(&[50, 50, 50]).stored(Cache)).with(CacheBatchIdx, indices([2, 0, 0]))
    });
    table.add("left-padding-is-not-seen", || {
        let case = Case::from(Batch::new(&[[3, 150]; 2]).stored(Cache))
            .causal()
            .alibi(None)
            .with(CacheLeftpad, indices([70, 0]));
        case.map(VCache, |row, _, value| if row < 70 { f64::NAN } else { value })
    });
    let sharing = Options { shared_prefix: true, ..Options::causal() };
    table.add("a-shared-prefix", move || {
        Case::from(Batch { shared: vec![1200; 40], ..decode(&(1201..1241).collect::<Vec<_>>()) })
            .options(sharing)
            .sinks()
    });
    table.add("several-shared-prefixes-in-a-mixed-batch", move || {
        let lengths =
            [[1, 400], [3, 390], [40, 500], [1, 90], [2, 200], [150, 200], [1, 170], [1, 161], [0, 161], [1, 180]];
        let batch =
            Batch { shared: vec![0, 384, 320, 0, 0, 160, 160, 160, 160, 160], ..Batch::new(&lengths).heads(6, 2, 64) };
        Case::from(batch.stored(Paged(16))).options(sharing)
    });
    table.add("a-shared-prefix-under-speculative-decode", move || {
        let batch = Batch { shared: vec![256; 5], ..Batch::new(&[[3, 300]; 5]).heads(8, 2, 64).dtype(Bf16) };
        rotary(Case::from(batch.stored(Paged(16)).appending()).options(sharing), 300, 32, F32)
    });
    table.add("no-prefix-to-share", move || Case::from(decode(&[100, 200, 300])).options(sharing));
}

pub(super) fn splits(table: &mut Table) {
    table.add("each-sequence-keeps-its-own-values", || {
        let case =
            Case::from(Batch::new(&[[1, 8192]; 2]).heads(32, 4, 64)).map(V, |row, _, _| (row / (8192 * 4)) as f64);
        case.expect_rows(&[[0.0; 32], [1.0; 32]].concat())
    });
    for splits in [1, 2, 7, 100] {
        let every_option = Options { splits: Some(splits), softcap: Some(4.0), scale: Some(0.2), ..window(250, 3) };
        table.add(format!("dense-in-{splits}"), move || {
            Case::from(Batch::new(&[[50, 400]; 2]).heads(4, 2, 64)).options(every_option).sinks().alibi(Some(2))
        });
        table.add(format!("paged-in-{splits}"), move || {
            Case::from(mixed()).options(every_option).sinks().alibi(Some(6))
        });
    }
    table.add("packed-in-3", || {
        Case::from(mixed().stored(Packed).dtype(Bf16)).options(Options { splits: Some(3), ..Options::causal() })
    });
    let states = |lse_a: f64, lse_b: f64| {
        let tensors = [
            (OutA, normal(F32, &[9, 3, 40], 1)),
            (OutB, normal(F32, &[9, 3, 40], 2)),
            (LseA, normal(F32, &[3, 9], 3)),
            (LseB, normal(F32, &[3, 9], 4)),
        ];
        Case::new(Operation::Merge, tensors.into_iter().collect())
            .map(LseA, |_, _, lse| lse + lse_a)
            .map(LseB, |_, _, lse| lse + lse_b)
    };
    let none = f64::NEG_INFINITY;
    table.add("merging-two-states", move || states(0.0, 1.0));
    table.add("merging-two-empty-states", move || states(none, none).fill(OutA, f64::NAN).expect_rows(&[0.0; 27]));
    table.add("merging-a-distant-state-second", move || states(0.0, 200.0).fill(OutB, 3.0).expect_rows(&[3.0; 27]));
    table.add("merging-a-distant-state-first", move || states(200.0, 0.0).fill(OutA, 3.0).expect_rows(&[3.0; 27]));
    table.add("merging-dense-16-bit-states", || {
        let out = |seed| normal(Bf16, &[2, 5, 3, 7], seed);
        Case::new(
            Operation::Merge,
            [(OutA, out(1)), (OutB, out(2)), (LseA, normal(F32, &[2, 3, 5], 3)), (LseB, normal(F32, &[2, 3, 5], 4))]
                .into_iter()
                .collect(),
        )
    });
}

fn pool(dtype: tilefold::DType, dim: usize) -> Tensors<HostTensor> {
    [(KCache, normal(dtype, &[40, 4, 2, dim], 1)), (VCache, normal(dtype, &[40, 4, 2, dim], 2))].into_iter().collect()
}

pub(super) fn slots(dtype: tilefold::DType, dim: usize) -> Case {
    let new = |seed| normal(dtype, &[5, 2, dim], seed);
    Case::new(
        Operation::WriteCache,
        pool(dtype, dim).with(K, new(3)).with(V, new(4)).with(SlotMapping, indices([159, -1, 0, 6, -1])),
    )
}

pub(super) fn copies() -> Case {
    let pairs = HostTensor::new(&[3, 2], &[3, 39, 39, 0, 3, 7]).expect("there are three pairs");
    Case::new(Operation::CopyPages, pool(F16, 64).with(PageCopies, pairs)).fused(&[KCache, VCache], &[0, 4, 1, 2, 3])
}

pub(super) fn append(table: &mut Table) {
    table.add("one-token-each", || Case::from(decode(&[1, 16, 17, 200]).appending()).causal());
    table.add("into-rows-of-a-cache", || Case::from(mixed().stored(Cache).appending().dtype(Bf16)).causal());
    table.add("into-misaligned-pages-of-an-odd-head", || {
        Case::from(mixed().heads(2, 2, 7).appending()).causal().moved(KCache, &[], 1, 3)
    });
    table.add("more-new-tokens-than-queries", || {
        let case = Case::from(Batch::new(&[[3, 40], [2, 20]]).stored(Paged(16)).appending()).causal();
        case.with(CuSeqlensK, indices([0, 3, 5])).with(CuSeqlensQ, indices([0, 0, 1]))
    });
    for (interleaved, pairs, causal) in [(false, 32, true), (true, 32, true), (false, 10, false), (true, 7, true)] {
        let name = format!("rotary-of-{pairs}-{}-pairs", if interleaved { "neighbouring" } else { "distant" });
        table.add(name, move || {
            let options = Options { rotary_interleaved: interleaved, causal, ..Options::default() };
            rotary(Case::from(mixed().appending()).options(options), 300, pairs, if causal { F16 } else { F32 })
        });
    }
    table.add("by-slot", || slots(Bf16, 64));
    table.add("by-slot-in-f32-with-an-odd-head", || slots(F32, 5));
    table.add("copying-pages", copies);
}

pub(super) fn faults(table: &mut Table) {
    let paged = || Case::from(decode(&[20, 30, 17])).causal();
    for page in [7, -1, i64::from(i32::MAX)] {
        table.add(format!("a-page-number-of-{page}"), move || paged().corrupt(BlockTable, 3, page, 1..2));
    }
    for length in [33, -1, i64::from(i32::MAX), i64::from(i32::MIN)] {
        table.add(format!("a-cache-length-of-{length}"), move || paged().corrupt(CacheSeqlens, 2, length, 2..3));
    }
    table.add("a-bad-page-among-splits", || {
        Case::from(decode(&[900, 800])).options(Options { splits: Some(3), ..Options::causal() }).corrupt(
            BlockTable,
            40,
            1 << 20,
            0..1,
        )
    });
    table.add("a-bad-page-in-a-shared-prefix", || {
        let case = Case::from(Batch { shared: vec![128; 5], ..decode(&[160; 5]) });
        case.options(Options { shared_prefix: true, ..Options::causal() }).corrupt(BlockTable, 21, -5, 2..3)
    });
    table.add("a-batch-index-past-the-cache", || {
        Case::from(decode(&[9, 9]).stored(Cache)).with(CacheBatchIdx, indices([0, 1])).corrupt(
            CacheBatchIdx,
            0,
            2,
            0..1,
        )
    });
    table.add("left-padding-past-the-length", || {
        Case::from(decode(&[9, 9]).stored(Cache)).with(CacheLeftpad, indices([0, 1])).corrupt(CacheLeftpad, 1, 10, 1..2)
    });
    let appending = || {
        Case::from(Batch::new(&[[2, 20], [1, 32]]).stored(Paged(16)).appending())
            .causal()
            .with(CuSeqlensK, indices([0, 2, 3]))
    };
    let nothing_appended = |mut case: Case| {
        case.fault.iter_mut().for_each(|fault| fault.clean.set(CuSeqlensK, indices([0, 2, 2])));
        case
    };
    table.add("an-append-past-the-table", move || nothing_appended(appending().corrupt(CacheSeqlens, 1, 32, 2..3)));
    table.add("an-append-to-a-bad-page", move || nothing_appended(appending().corrupt(BlockTable, 3, 99, 2..3)));
    table.add("a-position-past-the-rotary-table", move || {
        let mut case = nothing_appended(rotary(appending(), 25, 8, F16).corrupt(CacheSeqlens, 1, 31, 2..3));
        case.fault.iter_mut().for_each(|fault| fault.clean.set(CacheSeqlens, indices([18, 5])));
        case
    });
    let packed = || Case::from(Batch::new(&[[5, 9], [7, 30], [100, 100], [3, 8], [10, 10], [20, 20]])).causal();
    for (name, value) in [("negative", -3), ("past-the-end", 1_000_000), ("too-low", 2), ("too-high", 140)] {
        table.add(format!("a-query-boundary-{name}"), move || packed().corrupt(CuSeqlensQ, 3, value, 12..115));
    }
    table.add("a-key-boundary-past-the-end", move || packed().corrupt(CuSeqlensK, 6, 178, 125..145));
    for slot in [160, -2] {
        table.add(format!("a-slot-of-{slot}"), move || slots(Bf16, 64).corrupt(SlotMapping, 1, slot, 0..0));
    }
    table.add("a-copy-from-past-the-pool", || {
        copies().map(PageCopies, |pair, _, page| if pair == 2 { 7.0 } else { page }).corrupt(PageCopies, 4, 40, 0..0)
    });
}
