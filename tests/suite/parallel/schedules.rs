//! What programs do and leave undone, at sizes that only a cluster could run.

use tilefold::parallel::schedule::{Documents, Pass, Program, Request, Scheme, Sharding, Step};
use tilefold::{DType, Layout, Operation, Options, Tensors, Window};

use super::trial::SCHEMES;

const SHARD: usize = 8192;
const HEADS: usize = 32;
const PASSES: [Pass; 2] = [Pass::Forward, Pass::Backward { dlse: false }];

/// Each rank's program. More than one document is packed.
fn programs(
    scheme: Scheme,
    world: usize,
    boundaries: &[usize],
    options: &Options,
    pass: Pass,
) -> impl Iterator<Item = Program> + use<> {
    let is_packed = boundaries.len() > 2;
    let [q, k] =
        [HEADS, 8].map(|heads| Layout::contiguous(DType::Bf16, &[1, SHARD, heads, 128][usize::from(is_packed)..]));
    let documents = if is_packed { Documents::Whole(boundaries.to_vec()) } else { Documents::Dense };
    let request = Request::new(scheme, documents, &Tensors::qkv(q, k.clone(), k), options, "a test").unwrap();
    let job = request.assume(world, boundaries).unwrap();
    (0..world).map(move |rank| job.program(rank, pass).unwrap())
}

/// The scores of each attention kernel.
fn kernels(program: &Program) -> Vec<u64> {
    let scores = |step: &Step| match step {
        Step::Kernel { operation, scores, .. } if *operation != Operation::Merge => Some(*scores),
        _ => None,
    };
    program.steps.iter().filter_map(scores).collect()
}

/// Each message's receiver and bytes.
fn sent(program: &Program) -> Vec<(usize, u64)> {
    let sends =
        program.steps.iter().flat_map(|step| if let Step::Start { sends, .. } = step { &sends[..] } else { &[] });
    sends.map(|message| (message.peer, message.view.bytes())).collect()
}

#[test]
fn chunks_are_those_of_ring_flash_attention_and_the_first_take_what_is_left_over() {
    let tokens =
        |scheme, boundaries: &[usize], rank| Sharding::new(scheme, 2, boundaries).unwrap().tokens(rank).unwrap();
    assert_eq!(tokens(Scheme::Zigzag, &[0, 8, 13], 0), [0..2, 6..8, 8..10, 12..13]);
    assert_eq!(tokens(Scheme::Ring, &[0, 8, 13], 1), [4..8, 11..13]);
    assert_eq!(tokens(Scheme::Ulysses, &[0, 8, 13], 1), [7..8, 8..13]);
    let slice = Sharding::new(SCHEMES[2], 4, &[0, 7, 14, 16]).unwrap().llama3_slice(1, true).unwrap();
    assert_eq!((slice.cu_seqlens_q, slice.cu_seqlens_k, slice.keys), (vec![0, 3, 4], vec![0, 7, 8], 0..8));
}

#[test]
fn zigzag_gives_every_rank_an_equal_share_in_few_kernels() {
    let total = 8 * SHARD as u64;
    for program in
        PASSES.into_iter().flat_map(|pass| programs(Scheme::Zigzag, 8, &[0, 8 * SHARD], &Options::causal(), pass))
    {
        let kernels = kernels(&program);
        assert_eq!(kernels.iter().sum::<u64>(), HEADS as u64 * total * (total + 1) / 2 / 8);
        assert!(kernels.len() <= 5, "{kernels:?}");
    }
}

#[test]
fn the_number_of_causal_kernels_does_not_follow_that_of_documents() {
    let boundaries: Vec<usize> = (0..=60).map(|n| 17 * n * n + 40 * n).collect();
    for (scheme, most) in SCHEMES.into_iter().zip([3, 5, 8, 2]) {
        for program in programs(scheme, 8, &boundaries, &Options::causal(), Pass::Forward) {
            assert!(kernels(&program).len() <= most, "{scheme:?}: {:?}", kernels(&program));
        }
    }
}

#[test]
fn a_window_sends_only_what_is_seen() {
    let options = Options { window: Window { left: Some(1000), right: None }, ..Options::causal() };
    for (rank, program) in programs(Scheme::Ring, 16, &[0, 16 * SHARD], &options, Pass::Forward).enumerate() {
        let keys_and_values = vec![(rank + 1, 1000 * 8 * 128 * 2); if rank < 15 { 2 } else { 0 }];
        assert_eq!(sent(&program), keys_and_values);
        assert!(kernels(&program).len() <= 2);
    }
    for (rank, program) in programs(Scheme::Zigzag, 16, &[0, 16 * SHARD], &options, PASSES[1]).enumerate() {
        assert!(sent(&program).iter().all(|(peer, _)| peer.abs_diff(rank) == 1));
    }
}

#[test]
fn a_rings_memory_is_bounded_by_its_shard() {
    let inputs = (SHARD * (HEADS + 2 * 8) * 128 * 2) as u64;
    for (scheme, pass) in
        [Scheme::Ring, Scheme::Zigzag].into_iter().flat_map(|scheme| PASSES.map(|pass| (scheme, pass)))
    {
        for world in [8, 64] {
            let programs = programs(scheme, world, &[0, world * SHARD], &Options::causal(), pass);
            let most = programs.map(|program| program.scratch_bytes()).max().unwrap();
            assert!(most <= 13 * inputs, "{scheme:?} {pass:?} on {world} ranks: {most} for inputs of {inputs}");
        }
    }
}

#[test]
fn kernels_run_while_transfers_are_under_way() {
    for (scheme, pass) in SCHEMES.into_iter().flat_map(|scheme| PASSES.map(|pass| (scheme, pass))) {
        let program = programs(scheme, 8, &[0, 8 * SHARD], &Options::default(), pass).next().unwrap();
        let mut has_company = Vec::new();
        let mut waited = 0;
        for step in &program.steps {
            match step {
                Step::Start { .. } => has_company.push(false),
                Step::Kernel { .. } => has_company[waited..].fill(true),
                Step::Wait => waited += 1,
                _ => {}
            }
        }
        assert_eq!(waited, has_company.len());
        // Only the rings have work that needs nothing from elsewhere.
        let edge = usize::from(!matches!(scheme, Scheme::Ring | Scheme::Zigzag));
        assert!(
            has_company[edge..waited - edge].iter().all(|&overlaps| overlaps),
            "{scheme:?} {pass:?}: {has_company:?}"
        );
    }
}
