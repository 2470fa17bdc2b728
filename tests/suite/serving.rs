//! What an inference engine relies on across calls.

use rand::rngs::SmallRng;
use rand::{Rng, SeedableRng};
use tilefold::Role::*;
use tilefold::{
    Backend, DType, Family, HostTensor, Layout, Operation, Options, PagePool, Problem, SequenceId, Stage, Tensors, f16,
};
use tilefold_conformance::{Batch, Case, Storage, Subject, compare, indices, normal};

use crate::sampling::runs_all;
use crate::subjects::{self, results, values};

fn invariant(case: Case) -> Case {
    case.options(Options { batch_invariant: true, f32_output: true, ..Options::causal() })
}

/// The case with only some tokens of its packed `q`, divided as `boundaries` says, on the given rows of its block table.
fn part(whole: &Case, tokens: std::ops::Range<usize>, boundaries: &[i64], rows: &[i64], lengths: &[i64]) -> Case {
    let q = whole.tensor(Q);
    let q = q.view(q.layout().narrow(0, tokens).unwrap()).unwrap();
    let column = |values: &[i64]| indices(values.iter().copied());
    whole
        .clone()
        .with(Q, q)
        .with(CuSeqlensQ, column(boundaries))
        .with(CacheBatchIdx, column(rows))
        .with(CacheSeqlens, column(lengths))
}

#[test]
fn in_batch_invariant_mode_bits_depend_on_neither_batch_mates_nor_chunks() {
    for subject in subjects::all() {
        let dtype = if subject.family == Family::Matrix { DType::F16 } else { DType::Bf16 };
        let lengths: Vec<_> = [[150, 8192]].into_iter().chain((0..63).map(|b| [1 + b % 3, 9 + 5 * b])).collect();
        let whole = invariant(Batch::new(&lengths).heads(3, 1, 64).dtype(dtype).stored(Storage::Paged(16)).into())
            .scale(Q, 4.0);
        let among_others = values(&results(subject, &whole), Out);
        for tokens in [0..150, 0..37, 37..149, 149..150] {
            let (count, length) = (tokens.len() as i64, 8192 - 150 + tokens.end as i64);
            let alone = values(&results(subject, &part(&whole, tokens.clone(), &[0, count], &[0], &[length])), Out);
            assert!(alone == among_others[tokens.start * 192..tokens.end * 192], "{subject}: tokens {tokens:?}");
        }
    }
}

/// One query over a cache of 4096 slots in which V[j] = j / 4.
fn ramp() -> Case {
    let case = Case::from(Batch::new(&[[1, 4096]]).stored(Storage::Cache)).fill(Q, 0.0);
    case.map(VCache, |row, _, _| row as f64 / 4.0).options(Options { f32_output: true, ..Options::causal() })
}

fn assert_mean_of(keys: i32, out: &[f32]) {
    assert!(out.iter().all(|value| (value * 8.0 / (keys - 1) as f32 - 1.0).abs() < 1e-3), "{keys} keys: {out:?}");
}

#[test]
fn a_captured_graph_follows_the_lengths() {
    [Family::Mma, Family::Hopper].into_iter().filter_map(subjects::of).for_each(assert_graph_follows_the_lengths);
}

fn assert_graph_follows_the_lengths(subject: &Subject) {
    let mut case = ramp().with(CacheSeqlens, indices([128]));
    case.options.kernels = Some(subject.family);
    let plan = subject.device.plan(&case.problem().unwrap()).unwrap();
    let tensors = plan.complete(&subject.device.upload_all(&case.tensors).unwrap().as_ref()).unwrap();
    let calls = [(&plan, tensors.as_ref())];
    let graph = subject.device.capture(Stage::All, &calls).unwrap();
    for keys in [128, 4096, 17] {
        tensors.get(CacheSeqlens).unwrap().write(&[keys]).unwrap();
        graph.replay().unwrap();
        assert_mean_of(keys, &subject.alone(|| tensors.get(Out).unwrap().to_vec()).unwrap());
    }
}

#[test]
fn a_plan_that_runs_again_and_again_follows_each_calls_tensors() {
    for subject in subjects::all() {
        let case = |keys: i32| {
            let case = ramp().with(CacheSeqlens, indices([keys.into()]));
            Case { options: Options { kernels: Some(subject.family), ..case.options }, ..case }
        };
        let plan = subject.device.plan(&case(2).problem().unwrap()).unwrap();
        let lengths = [900, 17, 4096, 128, 2000, 33];
        let calls = lengths
            .map(|keys| plan.complete(&subject.device.upload_all(&case(keys).tensors).unwrap().as_ref()).unwrap());
        calls.iter().for_each(|tensors| plan.run(Stage::All, &tensors.as_ref()).unwrap());
        for (keys, tensors) in lengths.into_iter().zip(&calls) {
            assert_mean_of(keys, &subject.alone(|| tensors.get(Out).unwrap().to_vec()).unwrap());
        }
    }
}

#[test]
fn one_preparation_serves_every_layer() {
    for subject in subjects::all() {
        let mut case = ramp().with(CacheSeqlens, indices([900]));
        case.options.kernels = Some(subject.family);
        let plan = subject.device.plan(&case.problem().unwrap()).unwrap();
        let layer = || plan.complete(&subject.device.upload_all(&case.tensors).unwrap().as_ref()).unwrap();
        let layers = [layer(), layer(), layer()];
        assert!(plan.run(Stage::Compute, &layers[0].as_ref()).is_err());
        plan.run(Stage::Prepare, &layers[0].as_ref()).unwrap();
        layers.iter().for_each(|layer| plan.run(Stage::Compute, &layer.as_ref()).unwrap());
        layers
            .iter()
            .for_each(|layer| assert_mean_of(900, &subject.alone(|| layer.get(Out).unwrap().to_vec()).unwrap()));
    }
}

#[test]
fn two_calls_in_one_submission_keep_their_own_parameters() {
    let Some(backend) = subjects::of(Family::Core).and_then(|subject| subject.device.as_wgpu()) else { return };
    let calls = [17, 900].map(|keys| {
        let case = Case::from(Batch::new(&[[1, keys]]))
            .ramp()
            .scale(V, 0.25)
            .options(Options { f32_output: true, ..Options::default() });
        let (problem, mut buffers) = (case.problem().unwrap(), Tensors::new());
        problem
            .layouts()
            .iter()
            .for_each(|(role, layout)| buffers.set(role, backend.allocate(layout.bytes()).unwrap()));
        case.tensors
            .iter()
            .for_each(|(role, tensor)| backend.write(buffers.get(role).unwrap(), 0, tensor.memory()).unwrap());
        (keys as i32, backend.plan(&problem).unwrap(), buffers)
    });
    let workspace =
        backend.allocate(calls.iter().map(|(_, plan, _)| plan.as_ref().workspace_bytes).max().unwrap()).unwrap();
    let record = |encoder: &mut _| {
        calls.iter().try_for_each(|(_, plan, buffers)| {
            backend.enqueue(plan, Stage::All, &buffers.as_ref(), Some(&workspace), encoder)
        })
    };
    backend.submit(record).unwrap();
    for (keys, _, buffers) in &calls {
        let bytes = pollster::block_on(backend.read(buffers.get(Out).unwrap(), 0, 256)).unwrap();
        assert_mean_of(*keys, &bytemuck::pod_collect_to_vec(&bytes));
    }
}

const SLOTS: usize = 6;
const DIM: usize = 16;
const PAGE: usize = 4;
const PAGES: usize = 60;
const WIDTH: usize = 24;
const TOKENS: usize = 12;

/// A sequence of the soak, with its own record of what the cache should hold.
#[derive(Clone)]
struct Live {
    id: SequenceId,
    keys: Vec<f16>,
    values: Vec<f16>,
}

/// Attention of the last token of a history, by the reference and without any pages.
fn last_token(q: &[f16], live: &Live) -> Vec<f64> {
    let kv = |data: &[f16]| HostTensor::new(&[1, data.len() / DIM, 1, DIM], data).unwrap();
    let mut tensors = Tensors::qkv(HostTensor::new(&[1, 1, 2, DIM], q).unwrap(), kv(&live.keys), kv(&live.values));
    let options = Options { f32_output: true, ..Options::default() };
    let problem = Problem::new(Operation::Forward, tensors.map(|tensor| tensor.layout().clone()), &options).unwrap();
    tilefold::reference::run(&problem, &mut tensors).unwrap();
    values(&tensors, Out)
}

fn soak(subject: &Subject) {
    let (device, mut rng, mut pool) =
        (&subject.device, SmallRng::seed_from_u64(3), PagePool::new(PAGES, PAGE).unwrap());
    let floats = [
        (Q, vec![TOKENS, 2, DIM]),
        (K, vec![TOKENS, 1, DIM]),
        (V, vec![TOKENS, 1, DIM]),
        (KCache, vec![PAGES, PAGE, 1, DIM]),
        (VCache, vec![PAGES, PAGE, 1, DIM]),
    ];
    let ints = [(CuSeqlensQ, vec![SLOTS + 1]), (CacheSeqlens, vec![SLOTS]), (BlockTable, vec![SLOTS, WIDTH])];
    let zeros = |dtype, shape: &[usize]| device.zeros(&Layout::contiguous(dtype, shape)).unwrap();
    let given: Tensors<_> = floats
        .map(|(role, shape)| (role, zeros(DType::F16, &shape)))
        .into_iter()
        .chain(ints.map(|(role, shape)| (role, zeros(DType::I32, &shape))))
        .collect();
    let plan_for = |operation, tensors: &Tensors<&tilefold::Tensor>| {
        let options = Options { kernels: Some(subject.family), shared_prefix: true, ..Options::causal() };
        device.plan(&Problem::new(operation, tensors.map(|tensor| tensor.layout().clone()), &options).unwrap()).unwrap()
    };
    let attend = plan_for(Operation::Forward, &given.as_ref());
    let (tensors, pair) = (attend.complete(&given.as_ref()).unwrap(), zeros(DType::I32, &[1, 2]));
    let tensor = |role| tensors.get(role).unwrap();
    let copying = Tensors::new().with(KCache, tensor(KCache)).with(VCache, tensor(VCache)).with(PageCopies, &pair);
    let copy = plan_for(Operation::CopyPages, &copying);
    let reserved = || {
        device
            .as_wgpu()
            .and_then(|backend| backend.device().generate_allocator_report())
            .map(|report| report.total_reserved_bytes)
    };

    let (mut batch, mut settled, mut seen) = (Vec::<Live>::new(), None, [0; 3]);
    let steps = if subject.family == Family::Matrix && !runs_all(subject) { 1000 } else { 10_000 };
    if steps < 10_000 {
        subjects::skip(&format!("{subject}: the soak's steps after {steps} need a GPU or TILEFOLD_EXHAUSTIVE=1"));
    }
    for step in 0..steps {
        let chosen = rng.random_range(0..batch.len().max(1));
        match rng.random_range(0..30) {
            0..3 if batch.len() < SLOTS => {
                batch.push(Live { id: pool.allocate(0).unwrap(), keys: vec![], values: vec![] })
            }
            3..6 if (1..SLOTS).contains(&batch.len()) => {
                batch.insert(chosen, Live { id: pool.fork(batch[chosen].id).unwrap(), ..batch[chosen].clone() })
            }
            6 if !batch.is_empty() => pool.free(batch.remove(chosen).id).unwrap(),
            _ => {}
        }
        let [q, k, v] = [2, 1, 1].map(|heads| {
            normal(DType::F16, &[TOKENS * heads * DIM], rng.random()).values().map(f16::from_f64).collect::<Vec<_>>()
        });
        let (mut boundaries, mut lengths) = (vec![0], vec![]);
        batch.retain_mut(|live| {
            let (start, cached, count) =
                (*boundaries.last().unwrap(), live.keys.len() / DIM, rng.random_range(1..=TOKENS / SLOTS));
            let Some(Ok(replaced)) = (cached + count <= WIDTH * PAGE).then(|| pool.extend(live.id, count)) else {
                seen[usize::from(cached + count <= WIDTH * PAGE)] += 1;
                return pool.free(live.id).is_err();
            };
            if let Some(page) = replaced {
                seen[2] += 1;
                pair.write(&[page.from, page.to]).and_then(|()| copy.run(Stage::All, &copying)).unwrap();
            }
            live.keys.extend(&k[start * DIM..][..count * DIM]);
            live.values.extend(&v[start * DIM..][..count * DIM]);
            boundaries.push(start + count);
            lengths.push(cached);
            true
        });
        let padded = |list: &[usize], length: usize, filler: usize| {
            (0..length).map(|n| *list.get(n).unwrap_or(&filler) as i32).collect::<Vec<_>>()
        };
        let mut table = pool.block_table(&batch.iter().map(|live| live.id).collect::<Vec<_>>(), WIDTH).unwrap();
        table.resize(SLOTS * WIDTH, -1);
        [(Q, &q), (K, &k), (V, &v)].iter().for_each(|(role, data)| tensor(*role).write(data).unwrap());
        let columns = [
            (CuSeqlensQ, padded(&boundaries, SLOTS + 1, boundaries[batch.len()])),
            (CacheSeqlens, padded(&lengths, SLOTS, 0)),
            (BlockTable, table),
        ];
        columns.iter().for_each(|(role, data)| tensor(*role).write(data).unwrap());
        attend.run(Stage::All, &tensors.as_ref()).unwrap();

        let out: Vec<f64> = tensor(Out).read().unwrap().values().collect();
        for (live, end) in batch.iter().zip(&boundaries[1..]) {
            let rows = (end - 1) * 2 * DIM..end * 2 * DIM;
            compare(Out, DType::F16, &out[rows.clone()], &last_token(&q[rows], live), DIM, 0.0)
                .unwrap_or_else(|why| panic!("{subject}, step {step}: {why}"));
        }
        if step == 100 {
            settled = reserved();
        }
    }
    assert!(seen.iter().all(|&count| count > 0), "the soak must meet full tables, a full pool and copies: {seen:?}");
    assert!(reserved() <= settled, "{subject}: memory grew from {settled:?} to {:?}", reserved());
    batch.into_iter().for_each(|live| pool.free(live.id).unwrap());
    assert_eq!(pool.free_pages(), PAGES);
}

#[test]
fn ten_thousand_steps_of_admit_decode_fork_and_free_stay_right_in_flat_memory() {
    // Devices of its own, so that no other test's memory or status is seen.
    let devices = [subjects::wgpu_device(|_| {}, |_| {}), tilefold::Device::cuda(0).ok()];
    devices.into_iter().flatten().flat_map(|device| Subject::all_of(device, "")).for_each(|subject| soak(&subject));
}
