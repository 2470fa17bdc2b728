//! Processes that NCCL joins. Each takes itself for another host, so they can share one GPU.

use std::env;
use std::process::Command;
use std::time::Duration;

use tilefold::cuda::{Compiler, Mover};
use tilefold::parallel::{Group, Nccl, Scheme};
use tilefold::{CudaBackend, Device, Error};

use super::trial::{PATIENCE, Trial};
use crate::subjects::{is_required, skip};

/// A process's rank, the number of ranks, and NCCL's id.
const MEMBER: &str = "TILEFOLD_TEST_MEMBER";

/// Runs the calling test again in a process for each rank, where this calls `work`.
fn on_processes(worlds: &[usize], timeout: Duration, work: impl Fn(&Device, Group, usize, usize)) {
    if let Ok(member) = env::var(MEMBER) {
        let (rank, world, id): (usize, usize, Vec<u8>) = serde_json::from_str(&member).unwrap();
        let device = Device::cuda(rank % CudaBackend::count().unwrap()).unwrap();
        let transport = Nccl::new(&device, &id.try_into().unwrap(), rank, world, timeout).unwrap();
        return work(&device, Group::new(&device, transport).unwrap(), rank, world);
    }
    let test = std::thread::current().name().unwrap().to_owned();
    for &world in worlds {
        let id = match CudaBackend::count().and_then(|_| Nccl::unique_id()) {
            Ok(id) => id.to_vec(),
            Err(why) if is_required("nccl") => panic!("NCCL is required: {why}"),
            Err(why) => return skip(&format!("{test}: {why}")),
        };
        let spawn = |rank: usize| {
            Command::new(env::current_exe().unwrap())
                .args(["--exact", &test, "--nocapture", "--quiet"])
                .env(MEMBER, serde_json::to_string(&(rank, world, &id)).unwrap())
                .env("NCCL_HOSTID", format!("rank{rank}"))
                .env("NCCL_IB_DISABLE", "1")
                .spawn()
                .unwrap()
        };
        let ranks: Vec<_> = (0..world).map(spawn).collect();
        let statuses: Vec<_> = ranks.into_iter().map(|mut rank| rank.wait().unwrap()).collect();
        assert!(statuses.iter().all(|status| status.success()), "on {world} ranks: {statuses:?}");
    }
}

#[test]
fn ranks_match_one_device() {
    on_processes(&[2, 3], PATIENCE, |device, mut group, rank, world| {
        for trial in Trial::of_every_kind(true) {
            let found = trial.run(device, &mut group, rank, world).unwrap();
            trial.judge(world, &[(rank, found)], &trial.on_one_device());
        }
        // Keys and values of 64 MiB, which no buffer on the way can hold.
        let large = Trial { heads: [8, 8], dims: [128; 2], ..Trial::dense(Scheme::Ring, 1, world * 16384) };
        let found = large.run(device, &mut group, rank, world).unwrap();
        assert!(found.iter().all(|(_, result)| result.values().all(f64::is_finite)));
    });
}

#[test]
fn a_peer_that_dies_or_stalls_is_an_error() {
    const TIMEOUT: Duration = Duration::from_secs(15);
    on_processes(&[2, 3], TIMEOUT, |device, mut group, rank, world| {
        let trial = Trial::dense(Scheme::Zigzag, 1, 256);
        trial.run(device, &mut group, rank, world).unwrap();
        if rank == 1 {
            std::thread::sleep(if world == 2 { Duration::from_secs(1) } else { TIMEOUT + Duration::from_secs(3) });
            std::process::exit(0);
        }
        assert!(matches!(trial.run(device, &mut group, rank, world), Err(Error::Peer(_))));
        // Nothing is left running.
        device.check().unwrap();
    });
}

#[test]
fn the_copy_kernel_compiles() {
    match Compiler::require_nvrtc() {
        Ok(()) => assert!(
            [80, 90, 120].into_iter().all(|architecture| Mover::compile(architecture).unwrap().starts_with(b"\x7fELF"))
        ),
        Err(why) if is_required("nvrtc") => panic!("NVRTC is required: {why}"),
        Err(why) => skip(&why.to_string()),
    }
}
