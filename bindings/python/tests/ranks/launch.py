"""Runs every check of this folder on four processes, and leaves each rank's outcomes in a folder.

    python tests/ranks/launch.py cpu|cuda FOLDER

The ranks are forks, so that PyTorch and transformers are imported once.
"""

import datetime
import json
import multiprocessing
import os
import sys
import time
import traceback
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))
# Asking CUDA itself whether there is a GPU would keep forks from using it.
os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"

import attention_checks
import failure_checks
import model_checks
import pytest
import torch
import torch.distributed as dist

WORLD = 4
MODULES = (attention_checks, model_checks, failure_checks)


class Ranks:
    """What a check is given."""

    def __init__(self, device):
        self.device, self.dtype = device, torch.bfloat16 if device.type == "cuda" else torch.float32
        # Ranks in a group differ from those in the world.
        self.groups = {size: dist.new_group(range(WORLD - size, WORLD)) for size in (2, 3)} | {WORLD: None}

    def of(self, *sizes):
        """Those groups that this process is in."""
        return [self.groups[size] for size in sizes if dist.get_rank() >= WORLD - size]

    def rand(self, *shape, dtype=None):
        """The same on every rank."""
        return torch.randn(shape).to(self.device, dtype or self.dtype)


def run(rank, kind, folder):
    # NCCL lets ranks share a GPU if each takes itself for another host.
    os.environ.update(NCCL_HOSTID=f"rank{rank}", NCCL_IB_DISABLE="1", NCCL_SOCKET_IFNAME="lo")
    device = torch.device("cuda", rank % torch.cuda.device_count()) if kind == "cuda" else torch.device("cpu")
    if kind == "cuda":
        torch.cuda.set_device(device)
    backend, patience = "nccl" if kind == "cuda" else "gloo", datetime.timedelta(seconds=240)
    dist.init_process_group(backend, (folder / "store").as_uri(), patience, WORLD, rank)
    ranks, outcomes = Ranks(device), {}
    for name, check in [item for module in MODULES for item in vars(module).items() if item[0].startswith("check_")]:
        torch.manual_seed(0)
        start = time.monotonic()
        try:
            check(ranks)
            outcomes[name] = "passed"
        except (Exception, pytest.fail.Exception):  # noqa: BLE001
            outcomes[name] = traceback.format_exc()
        print(f"rank {rank}: {name} in {time.monotonic() - start:.1f} s: {outcomes[name]}", flush=True)
        (folder / f"{rank}.json").write_text(json.dumps(outcomes))
        if outcomes[name] != "passed":
            os._exit(1)
    # Peers may be dead or out of step, so nothing waits for them.
    os._exit(0)


if __name__ == "__main__":
    if sys.platform == "linux":
        os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    # An earlier run's store would name ports that are no longer its ranks'.
    Path(sys.argv[2], "store").unlink(missing_ok=True)
    fork = multiprocessing.get_context("fork")
    processes = [fork.Process(target=run, args=(rank, sys.argv[1], Path(sys.argv[2]))) for rank in range(WORLD)]
    for process in processes:
        process.start()
    while any(process.is_alive() for process in processes) and not any(process.exitcode for process in processes):
        time.sleep(0.1)
    # After a failure, the others get a moment to report theirs.
    for process in processes:
        process.join(3)
        process.kill()
    sys.exit(any(process.exitcode != 0 for process in processes))
