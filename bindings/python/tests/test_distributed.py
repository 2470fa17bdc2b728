"""Context parallelism on real processes: over Gloo on the CPU, and over NCCL on CUDA. The checks are in `ranks`."""

import inspect
import json
import os
import re
import runpy
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from conftest import require_cuda

from tilefold import distributed as cp

RANKS, EXAMPLES = Path(__file__).parent / "ranks", Path(__file__).parents[1] / "examples"
CHECKS = [
    name
    for part in ("attention", "model", "failure")
    for name in re.findall(r"^def (check_\w+)", (RANKS / f"{part}_checks.py").read_text(), re.MULTILINE)
]


@pytest.fixture(scope="module", params=["cpu", "cuda"])
def outcomes(request, tmp_path_factory):
    if request.param == "cuda":
        require_cuda()
    folder = tmp_path_factory.mktemp("ranks")
    subprocess.run([sys.executable, RANKS / "launch.py", request.param, folder], check=False)
    return [json.loads((folder / f"{rank}.json").read_text()) for rank in range(4)]


@pytest.mark.parametrize("check", CHECKS)
def test_on_every_rank(outcomes, check):
    found = [outcome.get(check, "not reached") for outcome in outcomes]
    assert found == ["passed"] * 4, "\n".join(found)


def test_torchrun_trains_as_one_device_does(device):
    torchrun = "-m torch.distributed.run --standalone --local-addr 127.0.0.1 --nproc-per-node 2"
    sizes = "" if device.type == "cuda" else "--steps 5 --length 37 --layers 1 --head-dim 32"
    environment = os.environ | ({} if device.type == "cuda" else {"CUDA_VISIBLE_DEVICES": ""})
    command = [sys.executable, *torchrun.split(), EXAMPLES / "train_context_parallel.py", *sizes.split()]
    run = subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
    assert run.returncode == 0, run.stderr
    losses = [tuple(map(float, pair)) for pair in re.findall(r"loss (\S+) on 2 ranks, (\S+) on one", run.stdout)]
    assert len(losses) >= 5 and losses[-1][0] < losses[0][0] - 0.5
    assert all(divided == pytest.approx(whole, 1e-2 if device.type == "cuda" else 1e-5) for divided, whole in losses)


def test_the_benchmark_replays_and_models(device, monkeypatch, capsys):
    sizes = "--ranks 2 --tokens 24 --heads 4 --kv-heads 2 --head-dim 32 --rounds 1 --model 8 512"
    monkeypatch.setattr(sys, "argv", f"bench.py --device {device} {sizes}".split())
    runpy.run_path(str(EXAMPLES / "bench_context_parallel.py"), run_name="__main__")
    measured, modelled = capsys.readouterr().out.split("MODEL")
    assert re.findall(r"^\| (\d+) \|", measured, re.MULTILINE) == ["0", "1"]
    rows = re.findall(r"^\| (\d+) \| \S+ \| (\S+)% \| (\S+)% \|", modelled, re.MULTILINE)
    assert [gpus for gpus, *_ in rows] == ["8", "512"] and all(0 < float(far) <= float(near) for _, near, far in rows)


@pytest.mark.parametrize(
    ("name", "leading"),
    [
        ("ring_flash_attn_func", ""),
        ("zigzag_ring_flash_attn_func", ""),
        ("ring_flash_attn_varlen_func", "cu_seqlens, max_seqlen, "),
        ("zigzag_ring_flash_attn_varlen_func", "cu_seqlens, max_seqlen, "),
        (
            "llama3_flash_attn_varlen_func",
            "cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, heads_k_stride, local_k_slice, ",
        ),
    ],
)
def test_signatures_are_ring_flash_attentions(name, leading):
    parameters = [one.replace(annotation=one.empty) for one in inspect.signature(getattr(cp, name)).parameters.values()]
    assert str(inspect.Signature(parameters)) == (
        f"(q, k, v, {leading}dropout_p=0.0, softmax_scale=None, causal=False, window_size=(-1, -1), alibi_slopes=None, "
        "deterministic=False, return_attn_probs=False, group=None, *, softcap=0.0, sinks=None)"
    )


def test_llama3_prepares_each_ranks_documents():
    def prepare(causal, rank):
        found = cp.llama3_flash_attn_prepare_cu_seqlens(
            torch.tensor([0, 7, 14, 16], dtype=torch.int32), causal, rank, 4
        )
        assert found[0].dtype == found[1].dtype == torch.int32
        return found[0].tolist(), found[1].tolist(), *found[2:]

    assert prepare(True, 1) == ([0, 3, 4], [0, 7, 8], 3, 7, slice(0, 8))
    assert prepare(True, 2) == ([0, 4], [0, 5], 4, 5, slice(7, 12))
    assert prepare(False, 2) == ([0, 4], [0, 7], 4, 7, slice(7, 14))
    with pytest.raises(ValueError, match="`rank`"):
        prepare(True, 4)


def test_lse_converts_both_ways():
    flat, cu_seqlens = torch.arange(10.0).view(2, 5), torch.tensor([0, 2, 2, 5])
    padded = cp.unflatten_varlen_lse(flat, cu_seqlens, 3)
    assert padded[:, 1].tolist() == [[5, 6, -torch.inf], [-torch.inf] * 3, [7, 8, 9]]
    assert cp.flatten_varlen_lse(padded, cu_seqlens).equal(flat)
    with pytest.raises(ValueError, match="a document of 3 tokens"):
        cp.unflatten_varlen_lse(flat, cu_seqlens, 2)
