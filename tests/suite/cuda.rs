//! The CUDA kernels compile for every architecture, their cache is robust, and they respect the caller's stream.

use std::fs;
use std::path::PathBuf;

use rayon::prelude::*;
use sha2::{Digest, Sha256};
use tilefold::cuda::cudarc::driver::{CudaContext, DevicePtr, result};
use tilefold::cuda::{Compiler, DeviceMemory, Gpu};
use tilefold::{
    Backend, CudaBackend, DType, Error, Family, Layout, Operation, Options, Problem, Role, Shape, Stage, Tensors, f16,
};
use tilefold_conformance::{Batch, Case, Storage, table};

use crate::sampling::is_exhaustive;
use crate::subjects::{self, is_required, skip};

fn has_nvrtc() -> bool {
    let found = Compiler::require_nvrtc().inspect_err(|why| skip(&why.to_string())).is_ok();
    assert!(found || !is_required("nvrtc"), "NVRTC is required");
    found
}

fn problem_of(dim: usize, queries: usize, options: &Options) -> Problem {
    let [q, k] = [[8, queries, 8, dim], [8, 2048, 2, dim]].map(|shape| Layout::contiguous(DType::Bf16, &shape));
    Problem::new(Operation::Forward, Tensors::qkv(q, k.clone(), k), options).unwrap()
}

fn backward_of(forward: Problem) -> Problem {
    let layouts = forward.layouts().clone().with(Role::Dout, forward.layouts().get(Role::Out).unwrap().clone());
    Problem::new(Operation::Backward, layouts, forward.options()).unwrap()
}

fn forced(problem: &Problem, family: Family) -> Problem {
    let options = Options { kernels: Some(family), ..*problem.options() };
    Problem::new(problem.operation(), problem.layouts().clone(), &options).unwrap()
}

/// A problem for each entry of a family's tile table.
fn tile_problems(family: Family) -> Vec<Problem> {
    let (causal, mut problems) = (Options::causal(), Vec::new());
    if family == Family::Hopper {
        for dim in [64, 128, 192, 256, 512] {
            let tiles = Gpu::hopper_tiles(dim as u32).step_by(if is_exhaustive() { 1 } else { 2 });
            problems.extend(tiles.map(|tile| problem_of(dim, 2048, &Options { tile: Some(tile), ..causal })));
        }
        problems.push(backward_of(problem_of(128, 16384, &causal)));
    } else {
        for dim in [64, 128, 256] {
            problems.extend([1, 4, 12, 200, 2048].map(|queries| problem_of(dim, queries, &causal)));
        }
    }
    problems.extend([64, 128, 256].map(|dim| backward_of(problem_of(dim, 9, &causal))));
    problems
}

#[test]
fn every_tile_and_feature_compiles_within_each_architectures_shared_memory() {
    if !has_nvrtc() {
        return;
    }
    let features = [
        "offsets-place",
        "splits/paged-in-7",
        "a-head-of-7",
        "scale-of--3e-1",
        "rotary-of-7",
        "by-slot",
        "copying",
        "merging-two-states",
        "a-shared-prefix",
        "backward/every-option-in-1",
        "backward/accumulating-against",
        "bias/packed-with",
        "bias/backward-packed",
        "blocks-of-128-for-each-head-causal",
        "a-tree-of-3-",
        "backward-a-prefix-under",
        "backward-taking-turns",
        "8-bit/latent",
        "i8-decode-in-f16",
        "e4m3-decode-in-bf16",
    ];
    let cases = table().into_iter().filter(|entry| features.iter().any(|feature| entry.name.contains(feature)));
    let features: Vec<_> = cases.map(|entry| entry.case().problem().unwrap()).collect();
    let folder = tempfile::tempdir().unwrap();
    if !is_exhaustive() {
        skip(
            "of `mma`, sm_80, sm_90 and sm_120 compile each kernel file once, and `hopper` every other tile; the rest needs TILEFOLD_EXHAUSTIVE=1",
        );
    }
    // Each family is compiled whole once. Elsewhere these reach every kernel file, and both sides of every `#if`.
    let is_typical = |shape: &Shape| shape.head_dim == 128 && [1, 9, 2048].contains(&shape.queries);
    let (mma, hopper) = (Family::Mma, Family::Hopper);
    let targets = [(90, hopper, 227), (80, mma, 163), (89, mma, 99), (90, mma, 227), (120, mma, 99)];
    targets.into_par_iter().for_each(|(architecture, family, kib)| {
        let (gpu, whole) = (Gpu::typical(architecture), architecture == 89 || family == hopper || is_exhaustive());
        for problem in features.iter().chain(&tile_problems(family)) {
            let problem = forced(problem, family);
            match gpu.shared_bytes_of(&problem) {
                Err(Error::Unsupported(_)) if family == hopper => continue,
                bytes => assert!(bytes.unwrap() <= kib << 10),
            }
            if whole || is_typical(problem.shape()) {
                let files = Compiler::in_directory(folder.path()).precompile(&gpu, &problem).unwrap();
                assert!(!files.is_empty() && files.iter().all(|file| fs::read(file).unwrap().starts_with(b"\x7fELF")));
            }
        }
    });
}

#[test]
fn every_head_dimension_has_a_tile_on_every_architecture() {
    let dims = [8, 72, 136, 256, 264, 392, 512];
    let sizes = dims.into_iter().flat_map(|key| dims.map(|value| [key, value])).chain([[576, 512]]);
    for (dims, queries) in sizes.flat_map(|dims| [1, 3, 12, 700].map(|queries| (dims, queries))) {
        let rows = |dtype, tokens, heads, dim| Layout::contiguous(dtype, &[64, tokens, heads, dim]);
        let q = Tensors::new().with(Role::Q, rows(DType::F16, queries, 8, dims[0]));
        let with = |roles: [Role; 2], dtype| {
            q.clone().with(roles[0], rows(dtype, 900, 2, dims[0])).with(roles[1], rows(dtype, 900, 2, dims[1]))
        };
        let cached = with([Role::KCache, Role::VCache], DType::E4m3)
            .with(Role::CacheSeqlens, Layout::contiguous(DType::I32, &[64]));
        let dense = with([Role::K, Role::V], DType::F16);
        let biased = dense.clone().with(Role::Bias, Layout::contiguous(DType::F16, &[900]));
        let mut problems = Vec::from(
            [dense, biased, cached]
                .map(|layouts| Problem::new(Operation::Forward, layouts, &Options::causal()).unwrap()),
        );
        problems.extend((dims[0] <= 512).then(|| backward_of(problems[1].clone())));
        for (gpu, problem) in
            [80, 89, 90].map(Gpu::typical).iter().flat_map(|gpu| problems.iter().map(move |problem| (gpu, problem)))
        {
            let tile = gpu.program(problem).unwrap().choice().tile;
            assert!(gpu.shared_bytes_of(problem).unwrap() <= gpu.shared_bytes, "{:?} on {gpu:?}", problem.shape());
            // The checks that a caller's own tile gets.
            let own =
                Problem::new(problem.operation(), problem.layouts().clone(), &Options { tile, ..*problem.options() });
            gpu.program(&own.unwrap()).unwrap_or_else(|why| panic!("{:?} on {gpu:?}: {why}", problem.shape()));
        }
    }
}

#[test]
fn the_cache_survives_racing_writers_and_damaged_entries() {
    if !has_nvrtc() {
        return;
    }
    let (folder, problem) = (
        tempfile::tempdir().unwrap(),
        Case::from(Batch::new(&[[1, 9]]).heads(1, 1, 16).stored(Storage::Plain)).problem().unwrap(),
    );
    let fill = || Compiler::in_directory(folder.path()).precompile(&Gpu::typical(80), &problem).unwrap();
    let racers: Vec<Vec<PathBuf>> =
        std::thread::scope(|scope| [(); 3].map(|()| scope.spawn(fill)).map(|racer| racer.join().unwrap()).into());
    assert_eq!(fs::read_dir(folder.path()).unwrap().count(), 1);
    let (file, whole) = (&racers[0][0], fs::read(&racers[0][0]).unwrap());
    let mut flipped = whole.clone();
    flipped[whole.len() / 2] ^= 1;
    for damaged in [&flipped[..], &whole[..100], &[]] {
        fs::write(file, damaged).unwrap();
        fill();
        // NVRTC allocates registers differently from one compilation to the next, so the bytes may be new.
        let mended = fs::read(file).unwrap();
        let (cubin, digest) = mended.split_at(mended.len() - 32);
        assert!(cubin.starts_with(b"\x7fELF") && Sha256::digest(cubin)[..] == *digest);
    }
}

#[test]
fn work_runs_on_the_callers_stream_and_pointers_and_leaves_its_context_alone() {
    if subjects::of(Family::Mma).is_none() {
        return;
    }
    let (backend, layout) = (CudaBackend::new(0).unwrap(), Layout::contiguous(DType::F16, &[1, 40, 2, 64]));
    let layouts = Tensors::qkv(layout.clone(), layout.clone(), layout.clone()).with(Role::Out, layout.clone());
    let plan = backend.plan(&Problem::new(Operation::Forward, layouts, &Options::causal()).unwrap()).unwrap();
    let stream = CudaContext::new(0).unwrap().new_stream().unwrap();
    let count = layout.elements();
    let sevens = stream.clone_htod(&vec![f16::from_f32(7.0).to_bits(); count + 8]).unwrap();
    for offset in [0, 1, 2, 3] {
        let [zeros, mut v, out] = [(); 3].map(|()| stream.alloc_zeros::<u16>(count + 8).unwrap());
        // Long enough that a kernel on any other stream would read V before it is set.
        let mut ballast = stream.alloc_zeros::<u8>(1 << 30).unwrap();
        (0..50).for_each(|_| stream.memset_zeros(&mut ballast).unwrap());
        stream.memcpy_dtod(&sevens, &mut v).unwrap();
        // SAFETY: the slices have room for the offset, and outlive the copy below, which waits for the stream.
        let [zeros_at, v_at, out_at] = [&zeros, &v, &out]
            .map(|slice| unsafe { DeviceMemory::from_raw(slice.device_ptr(&stream).0 + 2 * offset, layout.bytes()) });
        let tensors = Tensors::qkv(zeros_at, zeros_at, v_at).with(Role::Out, out_at);
        // SAFETY: no context is a valid state, and cudarc binds its own again when it needs it.
        unsafe { result::ctx::set_current(std::ptr::null_mut()) }.unwrap();
        backend.enqueue(&plan, Stage::All, &tensors, None, (&*stream).into()).unwrap();
        assert_eq!(result::ctx::get_current().unwrap(), None);
        let written = |n: usize| (offset as usize..offset as usize + count).contains(&n);
        let wanted: Vec<u16> =
            (0..count + 8).map(|n| if written(n) { f16::from_f32(7.0).to_bits() } else { 0 }).collect();
        assert!(stream.clone_dtoh(&out).unwrap() == wanted, "offset {offset}");
    }
}
