//! Attention on your own CUDA stream and device pointers. Nothing is copied.

use tilefold::cuda::DeviceMemory;
use tilefold::cuda::cudarc::driver::{CudaContext, DevicePtr};
use tilefold::{Backend, CudaBackend, DType, Layout, Operation, Options, Problem, Role, Stage, Tensors, bf16};

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let backend = CudaBackend::new(0)?;
    let stream = CudaContext::new(0)?.new_stream()?;

    // The tensors are stored as [batch, heads, tokens, head dimension], and attended to through a transposed view.
    let layout = Layout::contiguous(DType::Bf16, &[2, 8, 1024, 128]).transpose(1, 2)?;
    let layouts = Tensors::qkv(layout.clone(), layout.clone(), layout.clone()).with(Role::Out, layout.clone());
    let plan = backend.plan(&Problem::new(Operation::Forward, layouts, &Options::causal())?)?;

    let data: Vec<u16> = (0..layout.elements()).map(|n| bf16::from_f32((n as f32).sin()).to_bits()).collect();
    let x = stream.clone_htod(&data)?;
    let out = stream.alloc_zeros::<u16>(data.len())?;
    let workspace = stream.alloc_zeros::<u16>(1 + plan.as_ref().workspace_bytes as usize / 2)?;
    // SAFETY: the slices outlive the copy below, which waits for the stream, and no other stream uses them.
    let [x_at, out_at, workspace_at] = [&x, &out, &workspace]
        .map(|slice| unsafe { DeviceMemory::from_raw(slice.device_ptr(&stream).0, slice.num_bytes() as u64) });

    let tensors = Tensors::qkv(x_at, x_at, x_at).with(Role::Out, out_at);
    backend.enqueue(&plan, Stage::All, &tensors, Some(workspace_at), (&*stream).into())?;

    // The first token sees only itself, so its output is its own value.
    let found = stream.clone_dtoh(&out)?;
    assert_eq!(found[..128], data[..128]);
    println!("{:?} with {}", bytemuck::cast_slice::<u16, bf16>(&found[..4]), plan.as_ref());
    Ok(())
}
