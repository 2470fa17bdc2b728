//! Biases, boolean masks, chunks and bidirectional prefixes.

use tilefold::DType::{Bf16, F32};
use tilefold::Role::*;
use tilefold::{Alignment, Dropout, Layout, Offsets, Options, bf16, f16};

use super::Table;
use super::backward::{accumulating, ragged};
use super::forward::{one, window};
use super::serving::{decode, mixed};
use crate::Storage::{Cache, Paged};
use crate::{Batch, Case, descends, indices, normal};

/// True for about one in `every`, with no regular pattern.
pub(super) fn scattered(row: usize, column: usize, every: usize) -> bool {
    ((row as u64 * 7919 + column as u64 + 1).wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 29).is_multiple_of(every as u64)
}

/// Two sequences that fill several tiles, and no whole number of them.
fn pair() -> Batch {
    Batch::new(&[[150, 328]; 2]).heads(4, 2, 64)
}

fn everything_else() -> Options {
    let dropout = Some(Dropout { probability: 0.2, seed: 3 });
    Options { dropout, softcap: Some(4.0), splits: Some(2), deterministic: true, ..window(90, 20) }
}

pub(super) fn bias(table: &mut Table) {
    let shapes: [(_, &[usize]); _] = [
        ("nothing", &[2, 4, 150, 328]),
        ("sequences", &[4, 150, 328]),
        ("heads", &[2, 1, 150, 328]),
        ("heads-and-queries", &[2, 1, 1, 328]),
        ("all-but-keys", &[328]),
    ];
    for (over, shape) in shapes {
        table.add(format!("broadcast-over-{over}"), move || Case::from(pair()).bias(shape));
        table.add(format!("backward-summed-over-{over}"), move || {
            Case::from(pair()).causal().bias(shape).backward().dbias()
        });
    }
    table.add("a-broadcast-one-reaches-every-head", || {
        let case = Case::from(Batch::new(&[[16, 16]; 2]).heads(3, 3, 64)).bias(&[1, 1, 16, 16]).fill(Q, 0.0);
        let rows: Vec<f64> = (0..2 * 16 * 3).map(|row| (row / 3 % 16) as f64).collect();
        case.map(V, |row, _, _| (row / 3 % 16) as f64)
            .map(Bias, |i, j, _| if i == j { 0.0 } else { -50.0 })
            .expect_rows(&rows)
    });
    table.add("expanded-with-strides-of-0", || {
        let case = Case::from(pair()).bias(&[328]);
        let layout =
            Layout::strided(case.layout(Bias).dtype(), &[2, 4, 150, 328], &[0, 0, 0, 1], 0).expect("four axes");
        let expanded = case.tensor(Bias).view(layout).expect("it needs no more memory");
        case.with(Bias, expanded).backward().dbias()
    });
    for (name, hidden) in [("minus-infinity", f64::NEG_INFINITY), ("the-minimum", f16::MIN.to_f64())] {
        // The first row sees nothing, and the others nothing in the tiles that come first.
        let hides = move |i: usize, j: usize, _| if i > 0 && (515..=575).contains(&j) { 0.0 } else { hidden };
        let case = move || Case::from(one(3, 704)).bias(&[3, 704]).map(Bias, hides);
        table.add(format!("{name}-is-a-mask"), move || case().ramp().expect_rows(&[0.0, 545.0, 545.0]));
        table.add(format!("backward-where-{name}-is-a-mask"), move || case().backward().dlse().dbias());
    }
    for (dtype, lowest) in [(Bf16, bf16::MIN.to_f64()), (F32, f32::MIN.into())] {
        table.add(format!("padding-of-the-{dtype}-minimum"), move || {
            let case = Case::from(pair().dtype(Bf16)).with(Bias, normal(dtype, &[2, 1, 150, 328], 6));
            case.map(Bias, |i, j, bias| if i % 150 == 7 || j > 250 - i / 2 { lowest } else { bias })
        });
    }
    table.add("large-and-negative-but-finite", || {
        let case = Case::from(pair()).with(Bias, normal(F32, &[150, 328], 6));
        case.map(Bias, |i, j, bias| if j > 20 + i { -1e9 } else { 8.0 * bias })
    });
    table.add("on-rows-of-an-odd-length", || {
        Case::from(one(197, 197).heads(2, 2, 64)).bias(&[2, 197, 197]).moved(Bias, &[], 2, 1)
    });
    table.add("packed-with-every-option", || {
        Case::from(ragged()).options(everything_else()).sinks().alibi(None).bias(&[5, 4, 130, 136])
    });
    table.add("backward-packed-with-every-option", || {
        let case = Case::from(ragged()).options(everything_else()).alibi(None).bias(&[4, 130, 133]);
        case.mask(Mask, &[5, 1, 130, 130], |i, j| !scattered(i, j, 4)).backward().dlse().dbias()
    });
    table.add("backward-accumulating", || accumulating(Case::from(pair()).bias(&[150, 328]).backward()));
    table.add("in-decode", || Case::from(decode(&[300, 1, 77])).causal().bias(&[3, 8, 1, 300]));
    table.add("counts-the-left-padding", || {
        Case::from(decode(&[90, 60]).stored(Cache)).with(CacheLeftpad, indices([33, 0])).bias(&[8, 1, 95])
    });
    table.add("a-sequence-longer-than-it-is-reported", || {
        Case::from(decode(&[300, 20, 30])).causal().bias(&[300]).corrupt(CacheSeqlens, 0, 301, 0..1)
    });
    table.add("cuts/larger-than-a-binding", || Case::from(one(260, 500).heads(2, 1, 64)).bias(&[2, 260, 500]));
    table.add("cuts/backward-larger-than-a-binding", || {
        Case::from(one(260, 500).heads(2, 1, 64)).bias(&[2, 260, 500]).backward().dbias()
    });
}

pub(super) fn boolean(table: &mut Table) {
    table.add("only-a-middle-run-is-shown", || {
        let case = Case::from(one(20, 2500)).mask(Mask, &[20, 2500], |i, j| i > 0 && (515..=575).contains(&j));
        case.fill(Q, 0.0).map(V, |j, _, _| (j % 1024) as f64).expect_rows(&[&[0.0][..], &[545.0; 19]].concat())
    });
    type Shows = fn(usize, usize) -> bool;
    let masks: [(_, &[usize], Shows); _] = [
        ("scattered-for-each-head", &[2, 4, 150, 328], |i, j| scattered(i, j, 3)),
        ("documents", &[150, 328], |i, j| (i + 178) / 100 == j / 100),
        ("padding", &[2, 1, 1, 328], |b, j| (70 * b..328 - 150 * b).contains(&j)),
        ("nothing-shown", &[328], |_, _| false),
    ];
    for (name, shape, shows) in masks {
        table.add(name, move || Case::from(pair()).mask(Mask, shape, shows));
        table.add(format!("backward-{name}"), move || Case::from(pair()).mask(Mask, shape, shows).backward());
    }
    table.add("misaligned", || {
        Case::from(pair()).mask(Mask, &[150, 328], |i, j| scattered(i, j, 2)).moved(Mask, &[], 3, 1)
    });
    table.add("on-a-mixed-batch", || {
        Case::from(mixed()).causal().mask(Mask, &[6, 1, 70, 300], |i, j| j / 40 % 3 != i / 50 % 3)
    });
    table.add("cuts/larger-than-a-binding", || {
        Case::from(one(1600, 300)).mask(Mask, &[1600, 300], |i, j| (i / 90 + j / 70) % 3 == 0)
    });

    let long = || Batch::new(&[[600, 900]]).heads(2, 1, 64);
    for (name, size, heads) in [("128", [128, 128], 1), ("128-for-each-head", [128, 128], 2), ("24-by-48", [24, 48], 1)]
    {
        let shape = [heads, 600usize.div_ceil(size[0] as usize), 900usize.div_ceil(size[1] as usize)];
        let case = move || Case::from(long()).blocks(size, &shape, |i, j| scattered(i, j, 3));
        table.add(format!("blocks-of-{name}"), case);
        table.add(format!("blocks-of-{name}-causal-and-split"), move || {
            case().options(Options { splits: Some(3), ..Options::causal() })
        });
        table.add(format!("backward-blocks-of-{name}"), move || {
            case().options(Options { deterministic: heads == 2, ..Options::causal() }).backward()
        });
    }
    table.add("blocks-far-apart", || {
        Case::from(one(130, 9000).dtype(Bf16))
            .blocks([64, 64], &[3, 141], |i, j| [3 + i, 70, 139 - 60 * i].contains(&j))
    });
    table.add("blocks-in-decode", || {
        Case::from(decode(&[5000, 17, 900])).causal().blocks([1, 64], &[3, 8, 1, 79], |i, j| scattered(i / 4, j, 5))
    });
    table.add("blocks-for-each-head-packed", || {
        let case = Case::from(Batch::new(&[[700, 700], [400, 450]]).heads(2, 1, 64)).causal();
        case.blocks([64, 64], &[2, 2, 11, 11], |i, j| scattered(i, j, 2))
    });

    // Node n's parent is node (n - 1) / 2.
    table.add("a-tree-sees-the-cache-and-its-ancestors", || {
        let case = Case::from(one(4, 6)).mask(TreeMask, &[4, 4], descends);
        case.ramp().expect_rows(&[1.0, 1.5, 1.75, 2.2])
    });
    for nodes in [3, 45] {
        table.add(format!("a-tree-of-{nodes}-appended-to-pages"), move || {
            let batch = Batch::new(&[[nodes, 300], [nodes, nodes], [nodes, 129]]).heads(4, 2, 64).stored(Paged(16));
            Case::from(batch.appending()).mask(TreeMask, &[nodes, nodes], descends)
        });
    }
    table.add("a-tree-for-each-sequence", || {
        Case::from(mixed()).mask(TreeMask, &[6, 1, 70, 70], |i, j| scattered(i, j, 2))
    });
    table.add("backward-through-a-tree", || Case::from(pair()).mask(TreeMask, &[150, 150], descends).backward());
}

pub(super) fn positions(table: &mut Table) {
    let chunks = |length: u32| Options { chunk: Some(length), ..Options::causal() };
    table.add("chunks-start-over", move || {
        Case::from(one(7, 7)).options(chunks(3)).ramp().expect_rows(&[0.0, 0.5, 1.0, 3.0, 3.5, 4.0, 6.0])
    });
    table.add("chunks-across-many-tiles", move || Case::from(one(500, 700)).options(chunks(190)));
    table.add("chunks-with-more-queries-than-keys", move || {
        Case::from(one(300, 120)).options(Options { causal: false, ..chunks(70) })
    });
    let offsets = Offsets { query: 1000, key: 950, head: 0 };
    let placed = move |options: Options| Options { alignment: Alignment::TopLeft, offsets, ..options };
    table.add("chunks-of-a-longer-sequence", move || Case::from(one(90, 200)).options(placed(chunks(64))));
    table.add("chunks-start-after-the-left-padding", move || {
        Case::from(decode(&[90, 60]).stored(Cache)).with(CacheLeftpad, indices([33, 0])).options(chunks(25))
    });
    table.add("the-pages-of-earlier-chunks-may-be-gone", move || {
        let case = Case::from(decode(&[300, 70])).options(chunks(64));
        case.map(BlockTable, |b, n, page| if n < [16, 4][b] { -1.0 } else { page })
    });
    table.add("backward-chunks", move || {
        Case::from(one(500, 430).heads(2, 1, 64))
            .options(Options { deterministic: true, causal: false, ..chunks(150) })
            .backward()
    });
    table.add("backward-chunks-of-a-longer-sequence", move || {
        Case::from(ragged()).options(placed(chunks(45))).backward()
    });

    let prefixed =
        |batch: Batch, lengths: &[i64]| Case::from(batch).causal().with(PrefixLens, indices(lengths.to_vec()));
    table.add("a-prefix-sees-itself", move || prefixed(one(5, 5), &[3]).ramp().expect_rows(&[1.0, 1.0, 1.0, 1.5, 2.0]));
    table.add("a-prefix-for-each-sequence", move || {
        prefixed(Batch::new(&[[300, 300]; 3]).heads(2, 1, 64), &[200, 0, 1 << 30])
    });
    table.add("a-prefix-in-chunked-prefill", move || prefixed(mixed().appending(), &[5, 170, 3, 100, 0, 20]));
    table.add("backward-a-prefix", move || {
        let case = prefixed(Batch::new(&[[300, 340]; 2]).heads(2, 1, 64), &[200, 45]);
        case.options(Options { deterministic: true, ..Options::causal() }).backward()
    });
    table.add("backward-a-prefix-under-a-window", move || {
        prefixed(ragged(), &[30, 0, 100, 9, 1]).options(window(50, 0)).backward()
    });
    table.add("a-negative-prefix", move || prefixed(ragged(), &[30, 0, 100, 9, 1]).corrupt(PrefixLens, 2, -1, 70..200));
}
