//! The case table, on every family and under every restriction that a device can have.

use tilefold::{CudaBackend, Device, Family, wgpu};
use tilefold_conformance::{Entry, Outcome, Subject, property_cases, table};

use crate::sampling::sample;
use crate::subjects::{self, is_hardware, wgpu_device};

fn assert_passes(subject: &Subject, entries: &[Entry]) {
    let outcomes = subject.run_all(entries, || {});
    let failure = |(entry, outcome): (&Entry, &Outcome)| match outcome {
        Outcome::Failed(why) => Some(format!("{}: {why}", entry.name)),
        _ => None,
    };
    let failures: Vec<_> = entries.iter().zip(&outcomes).filter_map(failure).collect();
    let passed = outcomes.iter().filter(|outcome| matches!(outcome, Outcome::Passed(_))).count();
    subjects::report(&format!("{subject}: {passed} of {} cases right, {} wrong", entries.len(), failures.len()));
    assert!(failures.is_empty() && passed > 0, "on {subject}:\n{}", failures.join("\n"));
}

/// Software drivers compile slowly, so they get fewer random cases.
fn everything(subject: &Subject, seed: u64) -> Vec<Entry> {
    table().into_iter().chain(property_cases(seed, if is_hardware(subject) { 48 } else { 8 })).collect()
}

fn only(names: &[&str]) -> Vec<Entry> {
    table().into_iter().filter(|entry| names.iter().any(|name| entry.name.contains(name))).collect()
}

/// On a software driver, `matrix` takes four times as long as `core` to compile.
fn affordable(subject: &Subject, entries: Vec<Entry>) -> Vec<Entry> {
    if subject.family == Family::Matrix { sample(subject, entries) } else { entries }
}

fn conforms(family: Family) {
    let Some(shared) = subjects::of(family) else { return };
    // lavapipe compiles on each device's one thread, so this gets a device of its own.
    let device = if family.is_cuda() { None } else { wgpu_device(|_| {}, |_| {}) };
    let own =
        device.into_iter().flat_map(|device| Subject::all_of(device, "")).find(|subject| subject.family == family);
    let subject = own.as_ref().unwrap_or(shared);
    assert_passes(subject, &affordable(subject, everything(subject, 1)));
}

#[test]
fn core_matches_the_reference() {
    conforms(Family::Core);
}

#[test]
fn matrix_matches_the_reference() {
    conforms(Family::Matrix);
}

#[test]
fn mma_matches_the_reference() {
    conforms(Family::Mma);
}

#[test]
fn hopper_matches_the_reference() {
    conforms(Family::Hopper);
}

#[test]
fn the_reference_device_matches_the_stored_answers() {
    assert_passes(&Subject::all_of(Device::reference(), "")[0], &only(&["stored/", "masks/", "merging", "by-slot"]));
}

#[test]
fn core_needs_no_feature_and_only_default_limits() {
    let plain = wgpu_device(|descriptor| *descriptor = wgpu::DeviceDescriptor::default(), |_| {});
    for subject in plain.into_iter().flat_map(|device| Subject::all_of(device, "WebGPU's defaults")) {
        assert_eq!(subject.family, Family::Core);
        assert_passes(&subject, &sample(&subject, everything(&subject, 2)));
    }
}

#[test]
fn the_other_vendors_tiles_and_metals_scalar_arrays_work() {
    let device = wgpu_device(
        |_| {},
        |profile| {
            profile.many_registers = !profile.many_registers;
            profile.abilities.scalar_arrays = true;
        },
    );
    for subject in device.into_iter().flat_map(|device| Subject::all_of(device, "other tiles")) {
        assert_passes(&subject, &sample(&subject, only(&["stored/", "full-tiles-of-64", "steeply-rising"])));
    }
}

#[test]
fn calls_larger_than_a_binding_or_a_grid_are_cut_up() {
    let small = |descriptor: &mut wgpu::DeviceDescriptor| {
        descriptor.required_limits.max_storage_buffer_binding_size = 192 << 10;
        descriptor.required_limits.max_compute_workgroups_per_dimension = 24;
    };
    let names = [
        "stored/smollm2",
        "stored/gpt2",
        "stored/paged-decode",
        "150-heads",
        "shapes/many-full-tiles-of-64",
        "shapes/many-full-tiles-of-128",
        "cuts/",
        "heads-before",
        "on-pages-of-3",
        "interleaved",
        "a-shared-prefix",
        "in-7",
        "packed-in-3",
        "append/into-rows",
        "rotary-of-32-distant",
        "a-bad-page-among",
        "boolean/on-a-mixed-batch",
    ];
    for subject in wgpu_device(small, |_| {}).into_iter().flat_map(|device| Subject::all_of(device, "small bindings")) {
        assert_passes(&subject, &affordable(&subject, only(&names)));
    }
}

#[test]
fn calls_longer_than_a_watchdog_period_are_cut_up() {
    let device = wgpu_device(|_| {}, |profile| (profile.processors, profile.flops_per_processor) = (2, 1e6));
    for subject in device.into_iter().flat_map(|device| Subject::all_of(device, "a short watchdog")) {
        assert_passes(&subject, &only(&["stored/smollm2", "stored/packed", "each-sequence-keeps"]));
    }
}

#[test]
fn mma_fits_the_shared_memory_of_consumer_gpus() {
    if subjects::of(Family::Mma).is_some() {
        let device = CudaBackend::new(0).unwrap().limit_shared_memory(99 << 10).into();
        assert_passes(
            &Subject::all_of(device, "99 KiB")[0],
            &only(&["256", "255", "128", "160", "stored/", "wide/", "latent"]),
        );
    }
}
