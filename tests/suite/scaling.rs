//! Ten times the length, the batch or the pages plan no more memory or workgroups than the job needs. No GPU is needed.

use tilefold::Role::*;
use tilefold::cuda::Gpu;
use tilefold::portable::{Abilities, Profile};
use tilefold::{DType, Layout, Operation, Options, Problem, Stage, Tensors, wgpu};

fn rows(shape: &[usize]) -> Layout {
    Layout::contiguous(DType::F16, shape)
}

fn forward(layouts: Tensors<Layout>) -> Problem {
    Problem::new(Operation::Forward, layouts, &Options::causal()).unwrap()
}

fn prefill([batch, length, _]: [usize; 3]) -> Problem {
    let [q, k] = [8, 2].map(|heads| rows(&[batch, length, heads, 128]));
    forward(Tensors::qkv(q, k.clone(), k))
}

fn training(size: [usize; 3]) -> Problem {
    let layouts = prefill(size).layouts().clone();
    let dout = layouts.get(Out).unwrap().clone();
    Problem::new(Operation::Backward, layouts.with(Dout, dout), &Options::causal()).unwrap()
}

fn decode([batch, length, pages]: [usize; 3]) -> Problem {
    let (cache, indices) = (rows(&[pages, 16, 2, 128]), |shape: &[usize]| Layout::contiguous(DType::I32, shape));
    let caches = Tensors::new().with(KCache, cache.clone()).with(VCache, cache);
    forward(
        caches
            .with(Q, rows(&[batch, 1, 8, 128]))
            .with(BlockTable, indices(&[batch, length / 16]))
            .with(CacheSeqlens, indices(&[batch])),
    )
}

/// The workspace's bytes and the workgroups, on an H100 and on a portable device.
fn costs(problem: &Problem) -> Vec<u64> {
    let limits =
        wgpu::Limits { max_storage_buffer_binding_size: 1 << 31, max_buffer_size: 1 << 32, ..Default::default() };
    let portable = Profile { flops_per_processor: 4e10, ..Profile::new(Abilities::default(), limits) };
    let programs = [Gpu::typical(90).program(problem), portable.program(problem)].map(Result::unwrap);
    let workgroups =
        |launches: &[_]| launches.iter().map(|launch: &tilefold_core::plan::Launch| u64::from(launch.workgroups)).sum();
    programs
        .iter()
        .flat_map(|program| [program.choice().workspace_bytes, workgroups(program.stage(Stage::All))])
        .collect()
}

#[test]
fn plans_grow_no_faster_than_their_tensors() {
    let usual = [16, 4096, 20_000];
    for (name, make) in [("prefill", prefill as fn(_) -> _), ("training", training), ("decode", decode)] {
        // A larger pool of pages is no more work.
        for (axis, most) in [10, 10, 1].into_iter().enumerate() {
            let mut larger = usual;
            larger[axis] *= 10;
            let (before, after) = (costs(&make(usual)), costs(&make(larger)));
            let within = before.iter().zip(&after).all(|(before, after)| *after <= most * before);
            assert!(within, "{name} at {larger:?} costs {after:?}, and at {usual:?} {before:?}");
        }
    }
}
