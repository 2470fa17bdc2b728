//! Causal attention on the best GPU.
use tilefold::{Device, Options, Tensors, f16};

fn main() -> tilefold::Result<()> {
    let device = Device::best()?;
    let data: Vec<f16> = (0..128 * 8 * 64).map(|n| f16::from_f32((n as f32).sin())).collect();
    let x = device.tensor(&[1, 128, 8, 64], &data)?; // [batch, tokens, heads, head dimension]
    let result = device.attention(&Tensors::qkv(&x, &x, &x), &Options::causal())?;
    println!("{:?} on {device}", &result.out.to_vec::<f32>()?[..4]);
    Ok(())
}
