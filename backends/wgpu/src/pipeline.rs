//! Compiling a shader.

use tilefold_core::Result;
use tilefold_shaders::Key;

use crate::guard::guarded;

#[derive(Clone, Debug)]
pub(crate) struct Pipeline {
    pub layout: wgpu::BindGroupLayout,
    pub pipeline: wgpu::ComputePipeline,
}

impl Pipeline {
    pub fn new(device: &wgpu::Device, key: &Key) -> Result<Self> {
        let (label, source) = (Some(key.file()), wgpu::ShaderSource::Wgsl(key.render()?.into()));
        let bound = key.bindings.iter().filter(|binding| !binding.stashed);
        let storage = bound.map(|binding| wgpu::BufferBindingType::Storage { read_only: !binding.writable });
        let entry = |(ty, binding)| wgpu::BindGroupLayoutEntry {
            binding,
            visibility: wgpu::ShaderStages::COMPUTE,
            ty: wgpu::BindingType::Buffer { ty, has_dynamic_offset: false, min_binding_size: None },
            count: None,
        };
        let entries: Vec<_> =
            [wgpu::BufferBindingType::Uniform; 2].into_iter().chain(storage).zip(0..).map(entry).collect();
        guarded(device, || {
            let descriptor = wgpu::ShaderModuleDescriptor { label, source };
            // SAFETY: the kernels bound their own accesses and loops. The host checks every layout against its buffer,
            // and the schedule checks every length and page number before another kernel uses it.
            let module =
                unsafe { device.create_shader_module_trusted(descriptor, wgpu::ShaderRuntimeChecks::unchecked()) };
            let layout = device.create_bind_group_layout(&wgpu::BindGroupLayoutDescriptor { label, entries: &entries });
            let groups =
                wgpu::PipelineLayoutDescriptor { label, bind_group_layouts: &[Some(&layout)], immediate_size: 0 };
            let pipeline = device.create_compute_pipeline(&wgpu::ComputePipelineDescriptor {
                label,
                layout: Some(&device.create_pipeline_layout(&groups)),
                module: &module,
                entry_point: Some("main"),
                compilation_options: wgpu::PipelineCompilationOptions {
                    constants: &[],
                    zero_initialize_workgroup_memory: false,
                },
                cache: None,
            });
            Ok(Pipeline { layout, pipeline })
        })
    }
}
