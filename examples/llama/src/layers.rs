//! The layers that are not attention.

use std::collections::HashMap;

use tilefold::wgpu::{self, util::DeviceExt};
use tilefold::{DType, Error, Result};

use crate::weights::Matrix;

/// The outputs that a workgroup of a linear layer takes, and the tokens that it takes of a prompt.
const ROWS: usize = 4;
const PROMPT_TOKENS: usize = 8;

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum Kind {
    Embedding,
    /// RMSNorm, then the matrix.
    Normed,
    /// RMSNorm, both halves of the matrix, and SwiGLU.
    Gated,
    /// The matrix, added to the output.
    Residual,
    /// As `Normed`, for a step's last token alone.
    Head,
}

/// A layer, bound to its buffers.
pub struct Layer {
    /// For one token, and for several.
    pipelines: [wgpu::ComputePipeline; 2],
    group: wgpu::BindGroup,
    kind: Kind,
    rows: usize,
}

impl Layer {
    pub fn record(&self, tokens: usize, pass: &mut wgpu::ComputePass) {
        let [across, down] = match self.kind {
            Kind::Embedding => [1, tokens],
            Kind::Head => [self.rows.div_ceil(ROWS), 1],
            _ => [self.rows.div_ceil(ROWS), tokens.div_ceil(PROMPT_TOKENS)],
        };
        pass.set_pipeline(&self.pipelines[usize::from(tokens > 1)]);
        pass.set_bind_group(0, &self.group, &[]);
        pass.dispatch_workgroups(across as u32, down as u32, 1);
    }
}

/// Makes layers, and compiles each shader once.
pub struct Layers<'a> {
    device: &'a wgpu::Device,
    bounds: &'a wgpu::Buffer,
    epsilon: f32,
    layout: wgpu::BindGroupLayout,
    compiled: HashMap<String, wgpu::ComputePipeline>,
}

impl<'a> Layers<'a> {
    pub fn new(device: &'a wgpu::Device, bounds: &'a wgpu::Buffer, epsilon: f32) -> Self {
        let entry = |binding| {
            let storage = wgpu::BufferBindingType::Storage { read_only: binding != 4 };
            let ty = if binding == 0 { wgpu::BufferBindingType::Uniform } else { storage };
            let ty = wgpu::BindingType::Buffer { ty, has_dynamic_offset: false, min_binding_size: None };
            wgpu::BindGroupLayoutEntry { binding, visibility: wgpu::ShaderStages::COMPUTE, ty, count: None }
        };
        let entries = &Vec::from_iter((0..6).map(entry));
        let layout = device.create_bind_group_layout(&wgpu::BindGroupLayoutDescriptor { label: None, entries });
        Layers { device, bounds, epsilon, layout, compiled: HashMap::new() }
    }

    pub fn layer(
        &mut self,
        kind: Kind,
        matrix: &Matrix,
        gains: Option<&wgpu::Buffer>,
        [input, output]: [&wgpu::Buffer; 2],
    ) -> Result<Layer> {
        let rows = if kind == Kind::Gated { matrix.rows / 2 } else { matrix.rows };
        let most = u64::from(self.device.limits().max_compute_workgroups_per_dimension) * ROWS as u64;
        Error::check_limit("the number of a layer's outputs", rows as u64, most)?;
        let shape = [matrix.columns as u32 / 8, rows as u32, self.epsilon.to_bits(), (kind == Kind::Head).into()];
        let shape = self.device.create_buffer_init(&wgpu::util::BufferInitDescriptor {
            label: None,
            contents: bytemuck::cast_slice(&shape),
            usage: wgpu::BufferUsages::UNIFORM,
        });
        let buffers = [&shape, &matrix.buffer, self.bounds, input, output, gains.unwrap_or(&matrix.buffer)];
        let resources = buffers.map(wgpu::Buffer::as_entire_binding).into_iter().zip(0..);
        let entries = &Vec::from_iter(resources.map(|(resource, binding)| wgpu::BindGroupEntry { binding, resource }));
        let group =
            self.device.create_bind_group(&wgpu::BindGroupDescriptor { label: None, layout: &self.layout, entries });
        let several = if matches!(kind, Kind::Embedding | Kind::Head) { 1 } else { PROMPT_TOKENS };
        Ok(Layer { pipelines: [1, several].map(|tokens| self.pipeline(kind, matrix.dtype, tokens)), group, kind, rows })
    }

    fn pipeline(&mut self, kind: Kind, dtype: DType, tokens: usize) -> wgpu::ComputePipeline {
        let source = format!(
            "const ROWS = {ROWS}u; const TOKENS = {tokens}u; const NORM = {}; const GATED = {};\n\
             const F16 = {}; const F32 = {};\n{}{}",
            kind != Kind::Residual,
            kind == Kind::Gated,
            dtype == DType::F16,
            dtype == DType::F32,
            include_str!("../wgsl/weights.wgsl"),
            if kind == Kind::Embedding {
                include_str!("../wgsl/embed.wgsl")
            } else {
                include_str!("../wgsl/linear.wgsl")
            },
        );
        let (device, label) = (self.device, Some("llama"));
        let groups =
            wgpu::PipelineLayoutDescriptor { label, bind_group_layouts: &[Some(&self.layout)], immediate_size: 0 };
        let compile = |source: &String| {
            let source = wgpu::ShaderSource::Wgsl(source.into());
            device.create_compute_pipeline(&wgpu::ComputePipelineDescriptor {
                label,
                layout: Some(&device.create_pipeline_layout(&groups)),
                module: &device.create_shader_module(wgpu::ShaderModuleDescriptor { label, source }),
                entry_point: None,
                compilation_options: Default::default(),
                cache: None,
            })
        };
        self.compiled.entry(source).or_insert_with_key(compile).clone()
    }
}
