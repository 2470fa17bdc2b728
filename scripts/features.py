#!/usr/bin/env python3
"""Times the rows of cli/data/features.json that have a target, beside PyTorch's kernels, and scores them.

docs/sweep.md gives the targets.
"""

import argparse
import json
import math
import sys
import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import torch
from sweep import Result, time_graph, time_tilefold
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.flex_attention import BlockMask, create_block_mask, flex_attention

FEATURES = Path(__file__).parent.parent / "cli/data/features.json"
BLOCK = 128
# A row on a backend, what it is compared with, and the least speed-up. A number is a time in µs.
TARGETS: list[tuple[str, str, str | float, float]] = [
    *[(f"decode-{dtype}", backend, "decode-128x2k", 1.6) for backend in ("cuda", "wgpu") for dtype in ("e4m3", "i8")],
    ("blocks-16k", "cuda", "dense-16k", 6),
    ("blocks-16k", "cuda", "pytorch", 1),
    ("bias-4k", "cuda", "pytorch", 1),
    ("d512-8k", "cuda", "pytorch", 2),
    ("latent-128x4k", "cuda", 128 * 4096 * 576 * 2 / 2.5e6, 1),
]
Step = Callable[[list[Tensor]], Tensor]


def random_blocks(share: float, heads: int, queries: int, keys: int, device: str) -> BlockMask:
    shown = torch.rand(1, heads, queries // BLOCK, keys // BLOCK, device=device) < share
    counts, order = shown.sum(-1, dtype=torch.int32), shown.int().argsort(dim=-1, descending=True, stable=True).int()
    return BlockMask.from_kv_blocks(torch.zeros_like(counts), torch.zeros_like(order), counts, order, BLOCK)


def peers(row: Result, device: str) -> Iterator[tuple[str, Step]]:
    """Each takes q, k and v as [B, H, S, D]. SDPA cannot skip blocks, so it sits those rows out."""
    (_, queries, keys), shaping, causal = row["seqs"][0], row.get("shaping"), row.get("causal", False)
    flex = partial(torch.compile(flex_attention, dynamic=False), enable_gqa=row["heads"] != row["kv_heads"])
    bias = torch.randn(row["heads"], queries, keys, dtype=torch.bfloat16, device=device) if shaping == "bias" else None
    if isinstance(shaping, dict):
        flex = partial(flex, block_mask=random_blocks(shaping["blocks"], row["heads"], queries, keys, device))
    if causal:
        flex = partial(flex, block_mask=create_block_mask(lambda b, h, i, j: i >= j, None, None, queries, keys, device))
    if bias is not None:
        flex = partial(flex, score_mod=lambda score, b, h, i, j: score + bias[h, i, j])
    yield "flex", lambda qkv: flex(qkv[0], qkv[1], qkv[2])

    def sdpa(backend: SDPBackend, qkv: list[Tensor]) -> Tensor:
        with sdpa_kernel(backend):
            (q, k, v), mask = qkv, None if bias is None else bias[None]
            return torch.nn.functional.scaled_dot_product_attention(q, k, v, attn_mask=mask, is_causal=causal)

    for backend in () if isinstance(shaping, dict) else (SDPBackend.CUDNN_ATTENTION, SDPBackend.EFFICIENT_ATTENTION):
        yield backend.name.lower(), partial(sdpa, backend)


def best_peer(row: Result) -> float:
    batch, queries, keys = row["seqs"][0]
    make = partial(torch.randn, dtype=torch.bfloat16, device="cuda")
    sizes = [(row["heads"], queries), (row["kv_heads"], keys), (row["kv_heads"], keys)]
    copies, best = [[make(batch, *size, row["head_dim"]) for size in sizes] for _ in range(3)], math.inf
    for name, step in peers(row, "cuda"):
        try:
            step(copies[0])
            us = time_graph(step, copies)
        except (RuntimeError, ValueError) as refusal:
            print(f"{row['name']} on {name}: {str(refusal).splitlines()[0]}")
            continue
        print(f"{row['name']} on {name}: {us} µs", flush=True)
        best = min(best, us)
    return best


def time_own(program: str, backend: str, rows: list[Result]) -> dict[str, float]:
    wanted = {name for target in TARGETS if target[1] == backend for name in (target[0], target[2])}
    with tempfile.NamedTemporaryFile("w", suffix=".json") as file:
        json.dump([row for row in rows if row["name"] in wanted], file)
        file.flush()
        return {line["workload"]: line.get("us", math.nan) for line in time_tilefold(program, backend, file.name)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tilefold", default="target/release/tilefold", help="the command (default: %(default)s)")
    program = parser.parse_args().tilefold
    if not torch.cuda.is_available():
        parser.error("this needs an NVIDIA GPU, and a PyTorch with CUDA")
    rows = {row["name"]: row for row in json.loads(FEATURES.read_text())}
    own = {backend: time_own(program, backend, list(rows.values())) for backend in ("cuda", "wgpu")}
    torch.cuda.set_stream(torch.cuda.Stream())
    passed = True
    for name, backend, against, least in TARGETS:
        ours = own[backend].get(name, math.nan)
        if isinstance(against, str):
            theirs = best_peer(rows[name]) if against == "pytorch" else own[backend].get(against, math.nan)
        else:
            theirs, against = against, "2.5 TB/s"
        print(f"{name:15}{backend:6}{ours:9.1f} µs, {theirs / ours:5.2f}× {against} (at least {least}×)", flush=True)
        passed &= least <= theirs / ours < math.inf
    sys.exit(not passed)


if __name__ == "__main__":
    main()
