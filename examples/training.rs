//! Forward and backward: gradient descent on the values, until attention's output is a target.

use tilefold::{Device, Options, Tensors, bf16};

const SHAPE: [usize; 4] = [1, 64, 2, 32];

fn main() -> tilefold::Result<()> {
    let (device, options) = (Device::best()?, Options::causal());
    let upload = |values: &[f32]| device.tensor(&SHAPE, &Vec::from_iter(values.iter().map(|&x| bf16::from_f32(x))));
    let wave = |rate: f32| Vec::from_iter((0..SHAPE.iter().product()).map(|n: usize| (n as f32 * rate).sin()));
    let x = upload(&wave(1.0))?;
    let target = device.attention(&Tensors::qkv(&x, &x, &upload(&wave(0.3))?), &options)?.out.to_vec::<f32>()?;

    let (mut values, mut losses) = (wave(0.0), Vec::new());
    for _ in 0..20 {
        let v = upload(&values)?;
        let inputs = Tensors::qkv(&x, &x, &v);
        let output = device.attention(&inputs, &options)?;
        let errors: Vec<f32> = output.out.to_vec::<f32>()?.iter().zip(&target).map(|(out, want)| out - want).collect();
        let gradients = device.backward(&inputs, &output, &upload(&errors)?, &options)?;
        values.iter_mut().zip(gradients.dv.to_vec::<f32>()?).for_each(|(value, slope)| *value -= 0.5 * slope);
        losses.push(errors.iter().map(|error| error * error / 2.0).sum::<f32>());
    }
    assert!(losses[19] < losses[0] / 4.0);
    println!("the loss fell from {:.2} to {:.2} on {device}", losses[0], losses[19]);
    Ok(())
}
