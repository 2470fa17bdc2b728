//! What only large problems reach in the `hopper` kernels: each tile, blocks that take many items, and partners.

use tilefold::cuda::Gpu;
use tilefold::{DType, Family, Options, Role, Stage, Tile, Window};
use tilefold_conformance::{Batch, Case, Outcome, Storage, Subject};

use crate::subjects;

fn assert_all_pass(subject: &Subject, cases: Vec<(String, Case)>) {
    let run = |(name, case): &(String, Case)| match subject.run(case) {
        Outcome::Passed(_) => None,
        outcome => Some(format!("{name}: {outcome:?}")),
    };
    let failures: Vec<_> = std::thread::scope(|scope| {
        let threads: Vec<_> = cases.iter().map(|case| scope.spawn(|| run(case))).collect();
        threads.into_iter().filter_map(|thread| thread.join().unwrap()).collect()
    });
    assert!(failures.is_empty(), "{}", failures.join("\n"));
}

/// More sequences than the GPU has blocks, with lengths on both sides of a tile's.
fn many_sequences(dim: usize) -> Batch {
    Batch::new(&(0..220).map(|b| [b * 7 % 45, b * 13 % 150]).collect::<Vec<_>>()).heads(2, 2, dim)
}

/// A triangle of 72 tiles, so that some blocks both help a partner and have a tile of their own.
fn triangle(tile_rows: u32, dim: usize) -> Case {
    let heads = tile_rows as usize / 10;
    Case::from(Batch::new(&[[720, 720]]).heads(heads, 1, dim).dtype(DType::Bf16)).causal().sinks()
}

fn mixed_batch(dim: usize, page: usize) -> Case {
    Case::from(Batch::new(&[[150, 1500], [1, 1700], [1, 33]]).heads(3, 1, dim).stored(Storage::Paged(page))).causal()
}

fn cases_for(tile: Tile, dim: usize) -> [(&'static str, Case); 5] {
    let window = Options { window: Window { left: Some(70), right: Some(5) }, ..Options::default() };
    let helped = Case::from(Batch::new(&[[20, 700]]).heads(1, 1, dim).dtype(DType::Bf16));
    [
        ("many sequences", Case::from(many_sequences(dim)).options(window)),
        ("a triangle", triangle(tile.rows(), dim)),
        ("pages of 16", mixed_batch(dim, 16)),
        ("pages of 5", mixed_batch(dim, 5).alibi(None)),
        ("huge values", helped.sinks().map(Role::V, |_, _, v| (2.5 + 0.1 * v) * 1e38)),
    ]
}

#[test]
fn every_forward_tile_matches_the_reference() {
    let Some(subject) = subjects::of(Family::Hopper) else { return };
    for dim in [64, 128, 192, 256, 320, 512] {
        let named = |tile: Tile| {
            cases_for(tile, dim).map(|(name, mut case)| {
                case.options.tile = Some(tile);
                (format!("{name} at {dim}"), case)
            })
        };
        assert_all_pass(subject, Gpu::hopper_tiles(dim as u32).flat_map(named).collect());
    }
}

#[test]
fn backward_blocks_take_many_items() {
    let Some(subject) = subjects::of(Family::Hopper) else { return };
    let kinds = [64, 128, 256].into_iter().flat_map(|dim| [(dim, DType::F16, true), (dim, DType::Bf16, false)]);
    let case = |(dim, dtype, deterministic)| {
        let case = Case::from(many_sequences(dim).dtype(dtype)).options(Options { deterministic, ..Options::causal() });
        (format!("{dtype} at {dim}"), if deterministic { case.alibi(None) } else { case }.backward())
    };
    let long = Case::from(Batch::new(&[[3100, 140]]).heads(4, 1, 128)).backward();
    assert_all_pass(subject, kinds.map(case).chain([("many queries".into(), long)]).collect());
}

#[test]
fn biases_and_masks_follow_blocks_from_item_to_item() {
    let Some(subject) = subjects::of(Family::Hopper) else { return };
    let dense = |dim| Case::from(Batch::new(&[[70, 400]; 70]).heads(4, 4, dim).dtype(DType::Bf16));
    let shows = |i: usize, j: usize| (i * 31 + j * j) % 7 < 2;
    let cases = [64, 128].into_iter().flat_map(|dim| {
        [
            ("a bias", dense(dim).bias(&[4, 70, 400])),
            (
                "a bias under a mask",
                dense(dim).bias(&[70, 400]).mask(Role::Mask, &[70, 1, 1, 400], |b, j| shows(b, j / 90)),
            ),
            ("blocks", dense(dim).blocks([64, 128], &[70, 4, 2, 4], shows)),
            ("packed blocks", Case::from(many_sequences(dim)).blocks([16, 32], &[220, 1, 3, 5], shows)),
        ]
        .map(|(name, case)| (format!("{name} at {dim}"), case))
    });
    let both = |(name, case): (String, Case)| [(format!("backward, {name}"), case.clone().backward()), (name, case)];
    assert_all_pass(subject, cases.flat_map(both).collect());
}

#[test]
fn a_thousand_runs_give_the_same_bits() {
    let Some(subject) = subjects::of(Family::Hopper) else { return };
    let ordered = Case::from(Batch::new(&[[400, 500]]).heads(2, 1, 128))
        .options(Options { deterministic: true, ..Options::causal() });
    for mut case in [Case::from(many_sequences(64)), triangle(20, 128), mixed_batch(128, 16), ordered.backward()] {
        case.options.kernels = Some(Family::Hopper);
        let plan = subject.device.plan(&case.problem().unwrap()).unwrap();
        let tensors = plan.complete(&subject.device.upload_all(&case.tensors).unwrap().as_ref()).unwrap();
        let run = || -> Vec<_> {
            plan.run(Stage::All, &tensors.as_ref()).unwrap();
            let read = |&role: &Role| tensors.get(role).unwrap().read().unwrap().memory().clone();
            plan.problem().written().iter().map(read).collect()
        };
        let first = subject.alone(run);
        assert!((1..1000).all(|_| subject.alone(run) == first), "{}", plan.choice());
    }
}
