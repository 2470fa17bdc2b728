//! The devices under test. `TILEFOLD_REQUIRE=core,matrix,mma,hopper` makes a missing family a failure instead of a skip.

use std::io::Write;
use std::sync::LazyLock;

use pollster::block_on;
use tilefold::portable::{self, Profile};
use tilefold::{Device, Family, HostTensor, Role, Tensors, WgpuBackend, wgpu};
use tilefold_conformance::{Case, Subject};

/// Prints past the test runner's capture, which `eprintln!` would not.
pub fn report(line: &str) {
    std::io::stderr().write_all(format!("{line}\n").as_bytes()).unwrap();
}

/// Says that something did not run.
pub fn skip(what: &str) {
    report(&format!("SKIPPED: {what}"));
}

pub fn is_required(name: &str) -> bool {
    std::env::var("TILEFOLD_REQUIRE").is_ok_and(|names| names.split(',').any(|required| required == name))
}

pub fn adapter() -> Option<&'static wgpu::Adapter> {
    static BEST: LazyLock<Option<wgpu::Adapter>> =
        LazyLock::new(|| block_on(portable::adapters()).ok()?.into_iter().next());
    BEST.as_ref()
}

/// A wgpu device with a changed descriptor and profile.
pub fn wgpu_device(describe: impl Fn(&mut wgpu::DeviceDescriptor), change: impl Fn(&mut Profile)) -> Option<Device> {
    let mut descriptor = portable::device_descriptor(adapter()?);
    describe(&mut descriptor);
    let (device, queue) = block_on(adapter()?.request_device(&descriptor)).unwrap();
    let backend = WgpuBackend::new(adapter()?, &device, &queue).inspect_err(|why| skip(&why.to_string())).ok()?;
    let mut profile = backend.profile().clone();
    change(&mut profile);
    // SAFETY: the tests only take abilities away, or change how they are used.
    Some(unsafe { backend.with_profile(profile) }.into())
}

/// Every family, on the devices that users get.
pub fn all() -> &'static [Subject] {
    static ALL: LazyLock<Vec<Subject>> = LazyLock::new(|| {
        let devices = [wgpu_device(|_| {}, |_| {}), Device::cuda(0).ok()];
        devices.into_iter().flatten().flat_map(|device| Subject::all_of(device, "")).collect()
    });
    for family in Family::ON_GPUS {
        assert!(
            ALL.iter().any(|subject| subject.family == family) || !is_required(&family.to_string()),
            "`{family}` is required"
        );
    }
    &ALL
}

pub fn of(family: Family) -> Option<&'static Subject> {
    let subject = all().iter().find(|subject| subject.family == family);
    subject.or_else(|| {
        skip(&format!("no device has the `{family}` kernels"));
        None
    })
}

pub fn is_hardware(subject: &Subject) -> bool {
    subject.device.as_wgpu().is_none_or(|backend| !backend.profile().abilities.software)
}

/// The subjects that are real GPUs.
pub fn gpus(what: &str) -> Vec<&'static Subject> {
    let gpus: Vec<_> = all().iter().filter(|subject| is_hardware(subject)).collect();
    if gpus.is_empty() {
        skip(&format!("{what} needs a GPU"));
    }
    gpus
}

/// A case's tensors after one run.
pub fn results(subject: &Subject, case: &Case) -> Tensors<HostTensor> {
    let options = tilefold::Options { kernels: Some(subject.family), ..case.options };
    subject.alone(|| {
        let given = subject.device.upload_all(&case.tensors).unwrap();
        let (tensors, choice) = subject.device.run(case.operation, &given.as_ref(), &options).unwrap();
        assert_eq!(choice.family, subject.family);
        tensors
            .iter()
            .filter(|(role, _)| !given.has(*role))
            .map(|(role, tensor)| (role, tensor.read().unwrap()))
            .collect()
    })
}

pub fn values(tensors: &Tensors<HostTensor>, role: Role) -> Vec<f64> {
    tensors.get(role).unwrap().values().collect()
}
