//! The model's attention: tilefold's plans, and the tensors that they run on.

use tilefold::Role::*;
use tilefold::portable::WgpuPlan;
use tilefold::{
    Backend, DType, HostTensor, Layout, Operation, Options, Problem, Result, Role, Stage, Tensors, WgpuBackend, wgpu,
};

use crate::{CHUNK, Config, PAGE_SIZE};

pub struct Attention {
    /// For decode, and for a chunk of a prompt. Neither depends on a length, so they serve every step.
    plans: [WgpuPlan; 2],
    workspace: wgpu::Buffer,
    /// What all layers share. `q`, `k` and `v` are slices of one projection's output.
    shared: Tensors<wgpu::Buffer>,
    /// Each layer's keys and values.
    caches: Vec<[wgpu::Buffer; 2]>,
}

fn layouts(config: &Config, tokens: usize, pages: usize) -> Result<Tensors<Layout>> {
    let Config { heads, kv_heads, head_dim, .. } = *config;
    let (floats, indices) = (
        |shape: &[usize]| Layout::contiguous(DType::F32, shape),
        |shape: &[usize]| Layout::contiguous(DType::I32, shape),
    );
    let part =
        |first: usize, count: usize| floats(&[tokens, heads + 2 * kv_heads, head_dim]).narrow(1, first..first + count);
    let (cache, turns) = (floats(&[pages, PAGE_SIZE, kv_heads, head_dim]), floats(&[pages * PAGE_SIZE, head_dim / 2]));
    Ok(Tensors::qkv(part(0, heads)?, part(heads, kv_heads)?, part(heads + kv_heads, kv_heads)?)
        .with(Out, floats(&[tokens, heads, head_dim]))
        .with(KCache, cache.clone())
        .with(VCache, cache)
        .with(RotaryCos, turns.clone())
        .with(RotarySin, turns)
        .with(CuSeqlensQ, indices(&[2]))
        .with(CacheSeqlens, indices(&[1]))
        .with(BlockTable, indices(&[1, pages])))
}

impl Attention {
    pub fn new(backend: &WgpuBackend, config: &Config, pages: usize) -> Result<Self> {
        let plan = |tokens| {
            backend.plan(&Problem::new(Operation::Forward, layouts(config, tokens, pages)?, &Options::causal())?)
        };
        let (plans, largest) = ([plan(1)?, plan(CHUNK)?], layouts(config, CHUNK, pages)?);
        let workspace = backend.allocate(plans[0].as_ref().workspace_bytes.max(plans[1].as_ref().workspace_bytes))?;
        let allocate = |role: Role| backend.allocate(largest.require(role)?.bytes());
        let qkv = allocate(V)?;
        let mut shared = Tensors::qkv(qkv.clone(), qkv.clone(), qkv);
        for role in [Out, RotaryCos, RotarySin, CuSeqlensQ, CacheSeqlens, BlockTable] {
            shared.set(role, allocate(role)?);
        }
        let pairs = config.head_dim / 2;
        let angle = |n: usize| (n / pairs) as f64 * config.rope_theta.powf(-((n % pairs) as f64) / pairs as f64);
        for (role, turn) in [(RotaryCos, f64::cos as fn(f64) -> f64), (RotarySin, f64::sin)] {
            let table = HostTensor::from_fn(DType::F32, largest.require(role)?.shape(), |n| turn(angle(n)));
            backend.write(shared.require(role)?, 0, table.memory())?;
        }
        let caches = (0..config.layers).map(|_| Ok([allocate(KCache)?, allocate(VCache)?])).collect::<Result<_>>()?;
        Ok(Attention { plans, workspace, shared, caches })
    }

    pub fn buffer(&self, role: Role) -> Result<&wgpu::Buffer> {
        self.shared.require(role)
    }

    /// Tells the device of a step's `tokens`, which follow `cached` others on these pages.
    pub fn describe(&self, backend: &WgpuBackend, tokens: usize, cached: usize, table: &[i32]) -> Result<()> {
        [(CuSeqlensQ, &[0, tokens as i32][..]), (CacheSeqlens, &[cached as i32]), (BlockTable, table)]
            .into_iter()
            .try_for_each(|(role, values)| backend.write(self.buffer(role)?, 0, bytemuck::cast_slice(values)))
    }

    pub fn record(
        &self,
        backend: &WgpuBackend,
        stage: Stage,
        layer: usize,
        tokens: usize,
        pass: &mut wgpu::ComputePass,
    ) -> Result<()> {
        let [keys, values] = &self.caches[layer];
        let tensors = self.shared.as_ref().with(KCache, keys).with(VCache, values);
        backend.enqueue_in_pass(&self.plans[usize::from(tokens > 1)], stage, &tensors, Some(&self.workspace), pass)
    }
}
