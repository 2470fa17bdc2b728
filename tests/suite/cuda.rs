//! The CUDA kernels compile for every architecture, their cache is robust, and they respect the caller's stream.

use std::fs;
use std::path::PathBuf;

use rayon::prelude::*;
use sha2::{Digest, Sha256};
use tilefold::cuda::cudarc::driver::{CudaContext, DevicePtr, result};
use tilefold::cuda::{Compiler, DeviceMemory, Gpu};
use tilefold::{Backend, CudaBackend, DType, Family, Layout, Operation, Options, Problem, Role, Stage, Tensors, f16};
use tilefold_conformance::{Batch, Case, Storage, table};

use crate::sampling::is_exhaustive;
use crate::subjects::{self, is_required, skip};

fn has_nvrtc() -> bool {
    let found = Compiler::require_nvrtc().inspect_err(|why| skip(&why.to_string())).is_ok();
    assert!(found || !is_required("nvrtc"), "NVRTC is required");
    found
}

/// A problem for each entry of the tile table.
fn tile_problems() -> Vec<Problem> {
    let shapes = [64, 128, 256].into_iter().flat_map(|dim| [1, 4, 12, 200, 2048].map(|queries| (dim, queries)));
    let problem = |(dim, queries): (usize, usize)| {
        let [q, k] = [[8, queries, 8, dim], [8, 2048, 2, dim]].map(|shape| Layout::contiguous(DType::Bf16, &shape));
        Problem::new(Operation::Forward, Tensors::qkv(q, k.clone(), k), &Options::causal()).unwrap()
    };
    let backward = [64, 128, 256]
        .map(|dim| Case::from(Batch::new(&[[9, 9]]).heads(1, 1, dim).dtype(DType::Bf16)).backward().problem().unwrap());
    shapes.map(problem).chain(backward).collect()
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
    ];
    let cases = table().into_iter().filter(|entry| features.iter().any(|feature| entry.name.contains(feature)));
    let problems: Vec<_> = cases.map(|entry| entry.case().problem().unwrap()).chain(tile_problems()).collect();
    let folder = tempfile::tempdir().unwrap();
    // Between them, sm_89 and sm_90 have both sides of every `#if`, and the least and the most shared memory.
    let whole = |architecture| [89, 90].contains(&architecture) || is_exhaustive();
    if !is_exhaustive() {
        skip("for sm_80 and sm_120 only heads of 128 are compiled; the rest need TILEFOLD_EXHAUSTIVE=1");
    }
    [(80, 163), (89, 99), (90, 227), (120, 99)].into_par_iter().for_each(|(architecture, kib)| {
        let gpu = Gpu::typical(architecture);
        problems.iter().for_each(|problem| assert!(gpu.shared_bytes_of(problem).unwrap() <= kib << 10));
        for problem in problems.iter().filter(|problem| whole(architecture) || problem.shape().head_dim == 128) {
            let files = Compiler::in_directory(folder.path()).precompile(&gpu, problem).unwrap();
            assert!(!files.is_empty() && files.iter().all(|file| fs::read(file).unwrap().starts_with(b"\x7fELF")));
        }
    });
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
