//! The reference's backward pass, which every kernel is held to, against finite differences of its forward pass.

use tilefold::Role::*;
use tilefold::{DType, Device, Dropout, HostTensor, Operation, Options, Role, Tensors, Window};
use tilefold_conformance::{Batch, Case, Storage, normal};

use crate::subjects::values;

/// Inputs are f32, so a much smaller step would drown in the rounding of the results.
const STEP: f64 = 1.0 / 128.0;

fn reference(operation: Operation, tensors: &Tensors<HostTensor>, options: &Options) -> Tensors<HostTensor> {
    let device = Device::reference();
    let (all, _) = device.run(operation, &device.upload_all(tensors).unwrap().as_ref(), options).unwrap();
    all.map(|tensor| tensor.read().unwrap())
}

fn assert_matches_finite_differences(case: &Case, pairs: &[(Role, Role)]) {
    let mut saved = reference(Operation::Forward, &case.tensors, &case.options);
    for (result, gradient) in [(Out, Dout), (Lse, Dlse)] {
        saved.set(gradient, normal(DType::F32, saved.get(result).unwrap().shape(), gradient as u64));
    }
    let gradients = reference(Operation::Backward, &saved, &case.options);
    // The loss whose gradients are `dout` and `dlse`, with one element of an input moved.
    let loss = |input: Role, element: usize, step: f64| {
        let mut moved = values(&case.tensors, input);
        moved[element] += step;
        let moved = HostTensor::from_fn(DType::F32, case.tensor(input).shape(), |n| moved[n]);
        let results = reference(Operation::Forward, &case.tensors.clone().with(input, moved), &case.options);
        let term = |(result, gradient)| values(&results, result).into_iter().zip(values(&saved, gradient));
        [(Out, Dout), (Lse, Dlse)].into_iter().flat_map(term).map(|(value, weight)| value * weight).sum::<f64>()
    };
    for &(input, gradient) in pairs {
        let found = values(&gradients, gradient);
        assert!(found.iter().any(|slope| slope.abs() > 0.1), "`{gradient}` is too small to test anything");
        for (element, found) in found.into_iter().enumerate() {
            let wanted = (loss(input, element, STEP) - loss(input, element, -STEP)) / (2.0 * STEP);
            assert!((found - wanted).abs() < 2e-4, "element {element} of `{gradient}` is {found}, not {wanted}");
        }
    }
}

#[test]
fn dense_gradients_match_finite_differences() {
    let case = Case::from(Batch::new(&[[3, 5]; 2]).heads(4, 2, 4).dtype(DType::F32)).causal();
    assert_matches_finite_differences(&case, &[(Q, Dq), (K, Dk), (V, Dv)]);
}

#[test]
fn packed_gradients_match_finite_differences_under_every_option() {
    let options = Options {
        scale: Some(-0.4),
        softcap: Some(2.0),
        window: Window { left: Some(3), right: Some(1) },
        dropout: Some(Dropout { probability: 0.25, seed: 3 }),
        ..Options::default()
    };
    let batch = Batch::new(&[[4, 6], [0, 2], [5, 2]]).heads(4, 2, 4).dtype(DType::F32).stored(Storage::Packed);
    let case = Case::from(batch).options(options).sinks().alibi(Some(3));
    assert_matches_finite_differences(&case, &[(Q, Dq), (K, Dk), (V, Dv), (Sinks, Dsinks)]);
}

#[test]
fn the_gradient_of_a_broadcast_bias_matches_finite_differences() {
    let options = Options { softcap: Some(2.0), chunk: Some(4), bias_gradient: true, ..Options::default() };
    for shape in [&[2, 1, 3, 5][..], &[4, 1, 5]] {
        let case = Case::from(Batch::new(&[[3, 5]; 2]).heads(4, 2, 4).dtype(DType::F32)).options(options).bias(shape);
        assert_matches_finite_differences(&case.mask(Mask, &[3, 5], |i, j| i != j), &[(Q, Dq), (K, Dk), (Bias, Dbias)]);
    }
}
