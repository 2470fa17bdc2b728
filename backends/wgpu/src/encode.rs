//! Binding a launch's operands.

use std::num::NonZero;
use std::ops::Range;

use tilefold_core::plan::{Launch, Operand, Params, Source};
use tilefold_core::{Error, Result};

use crate::pipeline::Pipeline;

/// No device asks more of a binding's offset.
pub(crate) const ALIGNMENT: u64 = 256;
/// A launch's uniforms: its views, and its params one alignment later.
const PARAMS_BYTES: u64 = (size_of::<Params>() as u64).next_multiple_of(ALIGNMENT);
const UNIFORM_BYTES: u64 = ALIGNMENT + PARAMS_BYTES;

/// A compiled launch.
#[derive(Debug)]
pub(crate) struct Step {
    pub pipeline: Pipeline,
    pub workgroups: u32,
    /// Where its uniforms are in the plan's buffer.
    uniforms: u64,
    operands: Vec<Operand>,
}

/// The bytes of its buffer that are bound for an operand.
fn bound(operand: &Operand) -> Range<u64> {
    operand.bytes.start / ALIGNMENT * ALIGNMENT..operand.bytes.end.next_multiple_of(4)
}

fn name(operand: &Operand) -> &'static str {
    if let Source::Tensor(role) = operand.source { role.name() } else { "workspace" }
}

/// The buffers that launches bind.
pub(crate) struct Buffers<'a, F> {
    pub uniforms: &'a wgpu::Buffer,
    /// What stands in for an empty tensor that is read, and for one that is written.
    pub blanks: &'a [wgpu::Buffer; 2],
    pub find: F,
}

impl Step {
    /// Adds the launch's uniforms to `uniforms`.
    pub fn new(launch: Launch, pipeline: Pipeline, uniforms: &mut Vec<u8>) -> Self {
        let start = uniforms.len();
        for operand in &launch.operands {
            let offset = operand.offset.wrapping_sub(bound(operand).start / operand.dtype.size() as u64);
            let [batch, token, head] = operand.strides;
            uniforms.extend([offset, batch, token, head].iter().flat_map(|&word| (word as u32).to_le_bytes()));
        }
        uniforms.resize(start + ALIGNMENT as usize, 0);
        uniforms.extend(bytemuck::bytes_of(&launch.params));
        uniforms.resize(start + UNIFORM_BYTES as usize, 0);
        let operands = launch.operands.into_iter().filter(|operand| !operand.stashed).collect();
        Step { pipeline, workgroups: launch.workgroups, uniforms: start as u64, operands }
    }

    pub fn bind<'a>(
        &self,
        device: &wgpu::Device,
        buffers: &Buffers<'a, impl Fn(Source) -> Result<&'a wgpu::Buffer>>,
    ) -> Result<wgpu::BindGroup> {
        let slice = |buffer, offset, size| wgpu::BufferBinding { buffer, offset, size: NonZero::new(size) };
        let mut bindings = vec![
            slice(buffers.uniforms, self.uniforms + ALIGNMENT, PARAMS_BYTES),
            slice(buffers.uniforms, self.uniforms, ALIGNMENT),
        ];
        for (n, operand) in self.operands.iter().enumerate() {
            if operand.bytes.is_empty() {
                bindings.push(slice(&buffers.blanks[usize::from(operand.writable)], n as u64 * ALIGNMENT, ALIGNMENT));
                continue;
            }
            let (buffer, range) = ((buffers.find)(operand.source)?, bound(operand));
            if !buffer.usage().contains(wgpu::BufferUsages::STORAGE) {
                return Err(Error::invalid(
                    name(operand),
                    format!("a buffer with {:?}", buffer.usage()),
                    "STORAGE among its usages",
                ));
            }
            if buffer.size() < range.end {
                return Err(Error::invalid(
                    name(operand),
                    format!("a buffer of {} bytes", buffer.size()),
                    "a multiple of 4",
                ));
            }
            let clashes = |(other, binding): &(&Operand, &wgpu::BufferBinding)| {
                let overlap = bound(other).start < range.end && range.start < bound(other).end;
                binding.buffer == buffer && (other.writable != operand.writable || other.writable && overlap)
            };
            if let Some((other, _)) = self.operands.iter().zip(&bindings[2..]).find(clashes) {
                let expected = "another buffer, since wgpu cannot bind one both to read and to write";
                return Err(Error::invalid(name(operand), format!("the buffer of `{}`", name(other)), expected));
            }
            bindings.push(slice(buffer, range.start, range.end - range.start));
        }
        let entry = |(slice, binding)| wgpu::BindGroupEntry { binding, resource: wgpu::BindingResource::Buffer(slice) };
        let entries: Vec<_> = bindings.into_iter().zip(0..).map(entry).collect();
        Ok(device.create_bind_group(&wgpu::BindGroupDescriptor {
            label: None,
            layout: &self.pipeline.layout,
            entries: &entries,
        }))
    }
}
