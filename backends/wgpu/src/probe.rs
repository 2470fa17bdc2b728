//! Tiny known problems that a driver has to get right before it is trusted.

use pollster::block_on;
use tilefold_core::{
    Backend, DType, Error, Family, HostTensor, Operation, Options, Problem, Result, Role, Stage, Tensors, reference,
};

use crate::WgpuBackend;

pub(crate) fn prove(mut backend: WgpuBackend, info: &wgpu::AdapterInfo) -> Result<WgpuBackend> {
    if info.device_type == wgpu::DeviceType::Cpu && !finishes_loops(&backend)? {
        return Err(Error::Unavailable(format!(
            "the software driver {} ({}) silently ends long loops, so its answers would be wrong. Install a GPU's driver, \
             or Mesa 25 or later",
            info.name, info.driver_info
        )));
    }
    if backend.profile.abilities.matrix.is_some() && !matrices_work(&backend).unwrap_or(false) {
        backend.profile.abilities.matrix = None;
    }
    Ok(backend)
}

fn finishes_loops(backend: &WgpuBackend) -> Result<bool> {
    let (device, count) = (&backend.device, backend.allocate(4)?);
    backend.submit(|encoder| {
        let source = wgpu::ShaderSource::Wgsl(tilefold_shaders::LOOP_PROBE.into());
        let pipeline = device.create_compute_pipeline(&wgpu::ComputePipelineDescriptor {
            label: None,
            layout: None,
            module: &device.create_shader_module(wgpu::ShaderModuleDescriptor { label: None, source }),
            entry_point: None,
            compilation_options: Default::default(),
            cache: None,
        });
        let entries = &[wgpu::BindGroupEntry { binding: 0, resource: count.as_entire_binding() }];
        let group = device.create_bind_group(&wgpu::BindGroupDescriptor {
            label: None,
            layout: &pipeline.get_bind_group_layout(0),
            entries,
        });
        let mut pass = encoder.begin_compute_pass(&Default::default());
        pass.set_pipeline(&pipeline);
        pass.set_bind_group(0, &group, &[]);
        pass.dispatch_workgroups(1, 1, 1);
        Ok(())
    })?;
    Ok(block_on(backend.read(&count, 0, 4))? == 100_000u32.to_le_bytes())
}

fn matrices_work(backend: &WgpuBackend) -> Result<bool> {
    let tensor = |phase: f64| HostTensor::from_fn(DType::F16, &[1, 40, 1, 16], |n| (n as f64 * phase).sin());
    let mut host = Tensors::qkv(tensor(0.7), tensor(1.9), tensor(0.3));
    let options = Options { kernels: Some(Family::Matrix), splits: Some(1), ..Options::causal() };
    let problem = Problem::new(Operation::Forward, host.map(|tensor| tensor.layout().clone()), &options)?;
    let mut buffers = Tensors::new();
    for (role, layout) in problem.layouts().iter() {
        let buffer = backend.allocate(layout.bytes())?;
        backend.write(&buffer, 0, host.get(role).map_or(&[][..], |tensor| tensor.memory()))?;
        buffers.set(role, buffer);
    }
    let plan = backend.plan(&problem)?;
    backend.submit(|encoder| backend.enqueue(&plan, Stage::All, &buffers.as_ref(), None, encoder))?;
    reference::run(&problem, &mut host)?;
    let (wanted, out) = (host.require(Role::Out)?, buffers.require(Role::Out)?);
    let got = HostTensor::from_bytes(wanted.layout().clone(), block_on(backend.read(out, 0, out.size()))?)?;
    Ok(got.values().zip(wanted.values()).all(|(got, wanted)| (got - wanted).abs() < 4e-3))
}
