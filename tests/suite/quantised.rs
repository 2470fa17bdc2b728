//! What an 8-bit cache costs in accuracy, on real activations. docs/serving.md gives the figures that this prints.

use tilefold::Role::*;
use tilefold::{DType, Device, HostTensor, Layout, Options, Tensors};
use tilefold_conformance::{Case, indices, table};

use crate::subjects::report;

/// The case's output with its keys and values appended to an empty cache, each head scaled so that it just fits.
fn through_cache(case: &Case, dtype: DType, largest: f64) -> Vec<f32> {
    let mut tensors = case.tensors.clone().with(CacheSeqlens, indices([0]));
    for [new, cache, scale] in [[K, KCache, KScale], [V, VCache, VScale]] {
        let new = case.tensor(new);
        let peak = |head: usize| {
            let own = new.view(new.layout().select(2, head).unwrap()).unwrap();
            own.values().fold(0.0, |peak, value| value.abs().max(peak))
        };
        tensors.set(scale, HostTensor::from_fn(DType::F32, &new.shape()[2..3], |head| peak(head) / largest));
        let layout = Layout::contiguous(dtype, new.shape());
        tensors.set(cache, HostTensor::from_bytes(layout, vec![0; new.layout().elements()]).unwrap());
    }
    output(&tensors, case.options)
}

fn output(tensors: &Tensors<HostTensor>, options: Options) -> Vec<f32> {
    let (device, options) = (Device::reference(), Options { f32_output: true, ..options });
    device.attention(&device.upload_all(tensors).unwrap().as_ref(), &options).unwrap().out.to_vec().unwrap()
}

#[test]
fn real_activations_survive_8_bits() {
    for name in ["stored/smollm2-layer11", "stored/gpt2-layer4"] {
        let case = table().into_iter().find(|entry| entry.name == name).unwrap().case();
        let exact = output(&case.tensors, case.options);
        for (dtype, largest) in [(DType::E4m3, 448.0), (DType::I8, 127.0)] {
            let found = through_cache(&case, dtype, largest);
            let miss: f32 = found.iter().zip(&exact).map(|(found, exact)| (found - exact).powi(2)).sum();
            let error = (miss / exact.iter().map(|exact| exact * exact).sum::<f32>()).sqrt();
            report(&format!("{name} through {dtype}: off by {error:.1e}"));
            assert!((1e-3..0.15).contains(&error));
        }
    }
}
