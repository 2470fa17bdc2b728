//! Attention on your own wgpu device and buffers, recorded into your own encoder. Nothing is copied.

use tilefold::wgpu::{self, BufferUsages, util::DeviceExt};
use tilefold::{Backend, DType, Layout, Operation, Options, Problem, Role, Stage, Tensors, WgpuBackend, f16, portable};

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let adapter = pollster::block_on(wgpu::Instance::default().request_adapter(&Default::default()))?;
    // Any device works. This descriptor asks for the features that make the kernels faster.
    let (device, queue) = pollster::block_on(adapter.request_device(&portable::device_descriptor(&adapter)))?;
    let backend = WgpuBackend::new(&adapter, &device, &queue)?;

    // Q, K and V are slices of one projection's output: [batch, tokens, 3, heads, head dimension].
    let (tokens, heads, dim) = (256, 4, 64);
    let fused: Vec<f16> = (0..tokens * 3 * heads * dim).map(|n| f16::from_f32((n as f32).sin())).collect();
    let strides = [fused.len(), 3 * heads * dim, dim, 1];
    let slice = |part: usize| Layout::strided(DType::F16, &[1, tokens, heads, dim], &strides, part * heads * dim);
    let out_layout = Layout::contiguous(DType::F32, &[1, tokens, heads, dim]);
    let layouts = Tensors::qkv(slice(0)?, slice(1)?, slice(2)?).with(Role::Out, out_layout.clone());
    let plan = backend.plan(&Problem::new(Operation::Forward, layouts, &Options::causal())?)?;

    let buffer = |size, usage| {
        device.create_buffer(&wgpu::BufferDescriptor { label: None, size, usage, mapped_at_creation: false })
    };
    let contents = bytemuck::cast_slice(&fused);
    let qkv = device.create_buffer_init(&wgpu::util::BufferInitDescriptor {
        label: None,
        contents,
        usage: BufferUsages::STORAGE,
    });
    let out = buffer(out_layout.bytes(), BufferUsages::STORAGE | BufferUsages::COPY_SRC);
    let workspace = buffer(plan.as_ref().workspace_bytes, BufferUsages::STORAGE);
    let readback = buffer(16, BufferUsages::MAP_READ | BufferUsages::COPY_DST);

    let mut encoder = device.create_command_encoder(&Default::default());
    let buffers = Tensors::qkv(&qkv, &qkv, &qkv).with(Role::Out, &out);
    backend.enqueue(&plan, Stage::All, &buffers, Some(&workspace), &mut encoder)?;
    encoder.copy_buffer_to_buffer(&out, 0, &readback, 0, 16);
    encoder.map_buffer_on_submit(&readback, wgpu::MapMode::Read, .., |mapped| mapped.expect("the device is alive"));
    queue.submit([encoder.finish()]);
    device.poll(wgpu::PollType::wait_indefinitely())?;

    // The first token sees only itself, so its output is its own value.
    let found: Vec<f32> = bytemuck::pod_collect_to_vec(&readback.get_mapped_range(..)?);
    assert!(found.iter().zip(&fused[2 * heads * dim..]).all(|(out, value)| (out - value.to_f32()).abs() < 1e-3));
    println!("{found:?} with {}", plan.as_ref());
    Ok(())
}
