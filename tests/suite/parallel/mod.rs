//! Context parallelism: ranks against one device, on threads and over NCCL, and what the schedules promise.

mod errors;
mod nccl;
mod schedules;
mod trial;

use rand::prelude::*;
use tilefold::parallel::Scheme;
use tilefold::{DType, Device, Dropout, Family, Options, Role, Window};

use crate::sampling::is_exhaustive;
use crate::subjects::{self, is_hardware};
use trial::{SCHEMES, Trial};

fn random_trial(rng: &mut SmallRng) -> (Trial, usize) {
    let mut lengths = vec![rng.random_range(0..40)];
    let packed = rng.random();
    if packed {
        lengths.extend((0..rng.random_range(0..5)).map(|_| [0, 1, 2, 5, 8, 13, 24].choose(rng).unwrap()));
    }
    let mut reach = || rng.random_ratio(1, 3).then(|| rng.random_range(0..12));
    let options = Options {
        window: Window { left: reach(), right: reach() },
        causal: rng.random_ratio(2, 3),
        softcap: rng.random_ratio(1, 5).then_some(1.5),
        dropout: rng.random_ratio(1, 5).then_some(Dropout { probability: 0.3, seed: 7 }),
        f32_output: rng.random_ratio(1, 5),
        ..Options::default()
    };
    let (kv_heads, group) = (rng.random_range(1..5), rng.random_range(1..4));
    let trial = Trial {
        scheme: match *SCHEMES.choose(rng).unwrap() {
            Scheme::Llama3 { .. } => Scheme::Llama3 { heads_k_stride: rng.random_range(1..4) },
            scheme => scheme,
        },
        batch: (!packed).then(|| rng.random_range(1..3)),
        heads: [kv_heads * group, kv_heads],
        dims: [3, 2],
        dtype: *[DType::F32, DType::F32, DType::F16].choose(rng).unwrap(),
        slope_axes: *[0, 0, 0, 0, 1, 2].choose(rng).unwrap(),
        sinks: rng.random(),
        dlse: rng.random(),
        local: rng.random(),
        lengths,
        options,
    };
    (trial, rng.random_range(1..8))
}

#[test]
fn random_calls_match_one_device() {
    let (mut rng, device) = (SmallRng::seed_from_u64(1), Device::reference());
    for _ in 0..if is_exhaustive() { 5_000 } else { 400 } {
        let (trial, world) = random_trial(&mut rng);
        trial.on_threads(&device, world);
    }
}

#[test]
fn every_scheme_matches_one_device_on_every_kernel_family() {
    for subject in subjects::all().iter().filter(|subject| is_hardware(subject) || subject.family == Family::Core) {
        for mut trial in Trial::of_every_kind(is_hardware(subject) || is_exhaustive()) {
            trial.options.kernels = Some(subject.family);
            subject.alone(|| trial.on_threads(&subject.device, 3));
        }
    }
}

#[test]
fn the_error_in_bf16_does_not_grow_with_the_ranks() {
    let gpu = subjects::gpus("the error at 8,192 tokens").pop().map(|gpu| (gpu.device.clone(), 8192, 64));
    for (device, tokens, dim) in gpu.into_iter().chain([(Device::reference(), 256, 8)]) {
        let trial =
            |scheme| Trial { heads: [2, 1], dims: [dim; 2], dtype: DType::Bf16, ..Trial::dense(scheme, 1, tokens) };
        let wanted = trial(Scheme::Ring).on_one_device();
        for scheme in SCHEMES {
            let errors = [1, 4, 8].map(|world| trial(scheme).errors_on_threads(&device, world, &wanted));
            for role in [Role::Out, Role::Dq, Role::Dk, Role::Dv] {
                let [alone, four, eight] = errors.each_ref().map(|errors| *errors.get(role).unwrap());
                assert!(four.max(eight) < 1.1 * alone, "`{role}` under {scheme:?}: {alone}, {four} and {eight}");
            }
        }
    }
}
