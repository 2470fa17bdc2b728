//! Problems past the sizes at which indices overflow, grids end and memory runs out.

use tilefold::portable::{Abilities, Profile};
use tilefold::{DType, HostTensor, Layout, Operation, Options, Problem, Role, Stage, Tensors, wgpu};
use tilefold_conformance::{
    Batch, Case, Outcome, Storage, Subject, indices, normal, sampled_error, sampled_gradient_error,
};

use crate::subjects::{self, results};

fn problem(queries: &[usize], keys: &[usize], options: Options) -> Problem {
    let [q, k] = [queries, keys].map(|shape| Layout::contiguous(DType::F16, shape));
    Problem::new(Operation::Forward, Tensors::qkv(q, k.clone(), k), &options).unwrap()
}

#[test]
fn a_sequence_of_131072_tokens_needs_under_5_percent_more_memory() {
    for subject in subjects::gpus("131,072 tokens") {
        for storage in [Storage::Plain, Storage::Packed] {
            let mut case =
                Case::from(Batch::new(&[[131_072; 2]]).heads(2, 1, 64).dtype(DType::Bf16).stored(storage)).causal();
            case.options.kernels = Some(subject.family);
            let problem = case.problem().unwrap();
            let tensors: u64 = problem.layouts().iter().map(|(_, layout)| layout.bytes()).sum();
            assert!(subject.device.plan(&problem).unwrap().choice().workspace_bytes < tensors / 20, "{subject}");
            sampled_error(&problem, &case.tensors, results(subject, &case).get(Role::Out).unwrap()).unwrap();
        }
    }
}

#[test]
fn a_sequence_past_element_2_to_the_31_matches_a_contiguous_copy() {
    assert_right_from_row(225_304);
}

/// For devices whose buffers end before element 2^31.
#[test]
fn a_sequence_past_byte_2_to_the_31_matches_a_contiguous_copy() {
    assert_right_from_row(215_000);
}

fn assert_right_from_row(start: usize) {
    const STRIDE: usize = 9728;
    let case = Case::from(Batch::new(&[[40, 40]]).stored(Storage::Packed)).causal();
    for subject in subjects::gpus("a buffer of 4 GiB") {
        let (device, rows) = (&subject.device, start + 40);
        let memory = match device.zeros(&Layout::contiguous(DType::F16, &[rows, STRIDE])) {
            Err(why @ tilefold::Error::Limit { .. }) if device.as_wgpu().is_some() => {
                subjects::skip(&format!("{subject}: {why}"));
                continue;
            }
            memory => memory.unwrap(),
        };
        let mut tensors = Tensors::new();
        for (n, role) in [Role::Q, Role::K, Role::V].into_iter().enumerate() {
            let values: Vec<_> = case.tensor(role).values().map(tilefold::f16::from_f64).collect();
            let view = Layout::strided(DType::F16, &[rows, 1, 64], &[STRIDE, 64, 1], 64 * n).unwrap();
            for (row, values) in values.chunks(64).enumerate() {
                memory.view(view.select(0, start + row).unwrap()).unwrap().write(values).unwrap();
            }
            tensors.set(role, memory.view(view).unwrap());
        }
        let boundaries = device.upload(&indices([start as i64, rows as i64])).unwrap();
        tensors.extend([(Role::CuSeqlensQ, boundaries.clone()), (Role::CuSeqlensK, boundaries)]);
        let options = Options { kernels: Some(subject.family), ..case.options };
        let out = subject.alone(|| {
            let out = device.attention(&tensors.as_ref(), &options).unwrap().out;
            out.view(out.layout().narrow(0, start..rows).unwrap()).unwrap().read().unwrap()
        });
        sampled_error(&case.problem().unwrap(), &case.tensors, &out).unwrap();
    }
}

#[test]
fn axes_longer_than_a_grid_are_computed_in_full() {
    for subject in subjects::all()
        .iter()
        .filter(|subject| subjects::is_hardware(subject) || subject.family == tilefold::Family::Core)
    {
        for batch in [Batch::new(&vec![[1, 2]; 70_000]).heads(1, 1, 8), Batch::new(&[[1, 2]]).heads(70_000, 70_000, 8)]
        {
            let outcome = subject.run(&batch.into());
            assert!(matches!(outcome, Outcome::Passed(_)), "{subject}: {outcome:?}");
        }
    }
}

#[test]
fn an_integrated_gpu_gets_bounded_dispatches() {
    let profile = Profile::new(Abilities::default(), wgpu::Limits::default());
    let program = profile.program(&problem(&[1, 1088, 32, 64], &[1, 65_536, 32, 64], Options::default())).unwrap();
    let flops = 4.0 * 1088.0 * 65_536.0 * 32.0 * 64.0;
    let attending = program.stage(Stage::All).iter().filter(|launch| launch.variant.tile.rows() > 0).count();
    assert!(flops / attending as f64 <= profile.flops_per_processor * f64::from(profile.processors));
}

#[test]
fn splits_give_way_to_a_binding_that_their_scratch_would_not_fit() {
    let profile = Profile { flops_per_processor: 1e12, ..Profile::new(Abilities::default(), wgpu::Limits::default()) };
    let options = Options { splits: Some(64), ..Options::default() };
    let program = profile.program(&problem(&[1, 1024, 32, 128], &[1, 4096, 32, 128], options)).unwrap();
    assert!((16 << 20..=128 << 20).contains(&program.choice().workspace_bytes), "{:?}", program.choice());
}

#[test]
fn fifty_deterministic_backward_passes_give_the_same_bits() {
    for subject in subjects::gpus("a backward pass on 4096 tokens") {
        let mut case = Case::from(Batch::new(&[[4096; 2]]).heads(4, 2, 64).dtype(DType::Bf16))
            .options(Options { deterministic: true, ..Options::causal() });
        case = after_forward(subject, case);
        let first = results(subject, &case);
        for _ in 0..49 {
            assert!(
                results(subject, &case).iter().all(|(role, again)| again.memory() == first.get(role).unwrap().memory()),
                "{subject}"
            );
        }
        assert_gradients_right(case, first);
    }
}

#[test]
fn thousands_of_one_token_sequences_need_no_padded_scratch() {
    for subject in subjects::gpus("a backward pass on 8300 sequences") {
        let case =
            after_forward(subject, Batch::new(&vec![[1, 2]; 8300]).heads(16, 16, 128).stored(Storage::Packed).into());
        let options = Options { kernels: Some(subject.family), ..case.options };
        let workspace =
            subject.device.plan(&case.clone().options(options).problem().unwrap()).unwrap().choice().workspace_bytes;
        assert!(workspace < 3 * case.tensor(Role::Q).layout().bytes(), "{subject}: {workspace}");
        let gradients = results(subject, &case);
        assert_gradients_right(case, gradients);
    }
}

/// The backward pass of a case, from the subject's own forward pass.
fn after_forward(subject: &Subject, mut case: Case) -> Case {
    let forward = results(subject, &case);
    let out = forward.get(Role::Out).unwrap();
    sampled_error(&case.problem().unwrap(), &case.tensors, out).unwrap();
    case.tensors.set(Role::Dout, normal(out.layout().dtype(), out.shape(), 9));
    case.tensors.extend(forward.iter().map(|(role, tensor)| (role, tensor.clone())));
    Case { operation: Operation::Backward, ..case }
}

fn assert_gradients_right(mut case: Case, gradients: Tensors<HostTensor>) {
    case.tensors.extend(gradients.iter().map(|(role, tensor)| (role, tensor.clone())));
    sampled_gradient_error(&case.problem().unwrap(), &case.tensors).unwrap();
}
