#!/usr/bin/env python3
"""Times a workloads file on tilefold and on PyTorch's attention kernels, and lists the rows, worst first.

    tilefold workloads --seed 1 > workloads.json
    scripts/sweep.py workloads.json times.jsonl --time peers,cuda,wgpu

New times are appended to the results, and a row's latest counts. docs/sweep.md gives the method and the targets.
"""

import argparse
import json
import math
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from itertools import accumulate
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

Result = dict[str, Any]
Attend = Callable[[Tensor, Tensor, Tensor], Tensor]

# An H100 SXM, in µs.
LAUNCH, FLOPS_EACH, BYTES_EACH = 1.0, 989e6, 3.1e6
COLD_BYTES, MOST_COPIES, REST_SECONDS, REPLAYS = 256e6, 64, 0.1, 9
PEER_TOLERANCE, MEAN_TARGET = 2e-2, 1.15
DTYPES = {"f16": torch.float16, "bf16": torch.bfloat16}


@dataclass(frozen=True)
class Workload:
    name: str
    heads: int
    kv_heads: int
    head_dim: int
    seqs: list[list[int]]
    group: str = ""
    dtype: str | None = None
    causal: bool = False
    window_left: int = -1
    page_size: int = 0
    shared_prefix: int = 0
    backward: bool = False

    def lengths(self, side: int) -> list[int]:
        """Each sequence's queries for side 1, or keys for side 2."""
        return [run[side] for run in self.seqs for _ in range(run[0])]

    def unpaged(self) -> "Workload | None":
        """What a paged prefill is compared with."""
        is_paged_prefill = self.page_size and max(self.lengths(1)) > 1
        return replace(self, name=f"{self.name}/unpaged", page_size=0, shared_prefix=0) if is_paged_prefill else None

    def seen(self, queries: int, keys: int) -> tuple[Tensor, Tensor]:
        """Where the keys that each query of a sequence sees start and end."""
        position = torch.arange(keys - queries, keys)
        start = position - self.window_left if self.window_left >= 0 else torch.zeros_like(position)
        return start.clamp(min=0), (position + 1 if self.causal else torch.full_like(position, keys)).clamp(min=0)

    def floor(self) -> float:
        """A launch, and the longer of the unmasked arithmetic and one pass over what has to be read and written."""
        pairs = rows = 0
        for count, queries, keys in (run for run in self.seqs if run[1]):
            start, end = self.seen(queries, keys)
            pairs += count * int((end - start).sum())
            rows += count * (queries * self.heads + (keys - max(int(start[0]), self.shared_prefix)) * self.kv_heads)
        flops, moved = 4 * self.head_dim * self.heads * pairs, 4 * self.head_dim * rows
        moved += 4 * self.head_dim * self.kv_heads * self.shared_prefix
        work, traffic = (3.5, 3) if self.backward else (1, 1)
        return LAUNCH + max(work * flops / FLOPS_EACH, traffic * moved / BYTES_EACH)

    def describe(self) -> str:
        span = lambda lengths: "..".join(map(str, sorted({min(lengths), max(lengths)})))  # noqa: E731
        queries, keys = self.lengths(1), self.lengths(2)
        text = f"{len(keys)}x{span(queries)}x{span(keys)} {self.heads}/{self.kv_heads}x{self.head_dim}"
        return (
            text
            + f" window {self.window_left}" * (self.window_left >= 0)
            + f" page {self.page_size}" * (self.page_size > 0)
        )


def flash_attention_2(workload: Workload, device: str) -> Attend | None:
    """It and `cudnn` take and return [tokens, heads, head dimension]."""
    sides = [workload.lengths(1), workload.lengths(2)]
    batch, is_dense = len(sides[0]), all(len(set(side)) == 1 for side in sides)
    starts = [torch.tensor([0, *accumulate(side)], dtype=torch.int32, device=device) for side in sides]
    arguments = [*([None, None] if is_dense else starts), *map(max, sides), 0.0, workload.causal, False]
    window = {"window_size_left": workload.window_left, "window_size_right": 0 if workload.causal else -1}

    def attend(*qkv: Tensor) -> Tensor:
        inputs = [tensor.unflatten(0, (batch, -1)) if is_dense else tensor for tensor in qkv]
        out, *_ = torch.ops.aten._flash_attention_forward(
            *inputs, *arguments, **window if workload.window_left >= 0 else {}
        )
        return torch.reshape(out, qkv[0].shape)

    return attend


def cudnn(workload: Workload, device: str) -> Attend | None:
    """PyTorch gives it only dense batches without a window, and aligns its causal mask top-left."""
    (_, queries, keys), batch = workload.seqs[0], len(workload.lengths(1))
    causal = workload.causal and queries > 1
    if any(run[1:] != [queries, keys] for run in workload.seqs) or causal and queries != keys:
        return None
    if 0 <= workload.window_left < keys - 1:
        return None

    def attend(*qkv: Tensor) -> Tensor:
        q, k, v = (tensor.unflatten(0, (batch, -1)).transpose(1, 2) for tensor in qkv)
        with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
            out = torch.nn.functional.scaled_dot_product_attention(q, k, v, is_causal=causal, enable_gqa=True)
        return out.transpose(1, 2).flatten(0, 1)

    return attend


PEERS = {"fa2": flash_attention_2, "cudnn": cudnn}


@torch.no_grad()
def sampled_error(workload: Workload, qkv: list[Tensor], out: Tensor) -> float:
    """Of the middle and the last query of the last sequence, against float32."""
    _, queries, keys = workload.seqs[-1]
    (q, k, v), (starts, ends) = qkv, workload.seen(queries, keys)
    picks, wanted = [queries // 2 - queries, -1], []
    for pick in picks:
        seen = slice(len(k) - keys + int(starts[pick]), len(k) - keys + int(ends[pick]))
        grouped = q[pick].float().unflatten(0, (workload.kv_heads, -1))
        scores = torch.einsum("hgd,khd->hgk", grouped, k[seen].float()) / math.sqrt(workload.head_dim)
        wanted.append(torch.einsum("hgk,khd->hgd", scores.softmax(-1), v[seen].float()).flatten(0, 1))
    return float(torch.dist(out[picks].float(), torch.stack(wanted)) / torch.stack(wanted).norm())


def random_inputs(workload: Workload, device: str) -> list[list[Tensor]]:
    """Enough copies of q, k and v to keep the L2 cache cold."""
    q, k = (sum(workload.lengths(1)), workload.heads), (sum(workload.lengths(2)), workload.kv_heads)
    copies = min(MOST_COPIES, math.ceil(COLD_BYTES / (4 * workload.head_dim * (math.prod(q) + math.prod(k)))))
    make = partial(torch.randn, dtype=DTYPES[workload.dtype or "bf16"], device=device, requires_grad=workload.backward)
    return [[make(*rows, workload.head_dim) for rows in (q, k, k)] for _ in range(copies)]


def time_peer(workload: Workload, attend: Attend, copies: list[list[Tensor]]) -> Result:
    dout = torch.randn_like(copies[0][0])

    def step(qkv: list[Tensor]) -> Tensor:
        out = attend(*qkv)
        if workload.backward:
            torch.autograd.grad(out, qkv, dout)
        return out.detach()

    error = sampled_error(workload, copies[0], step(copies[0]))
    if not error < PEER_TOLERANCE:
        return {"failed": f"its result is off by {error:.1e}"}
    return {"us": time_graph(step, copies), "error": error}


def time_graph(step: Callable[[list[Tensor]], Tensor], copies: list[list[Tensor]]) -> float:
    """The microseconds of one step, on a stream that is not the default one."""
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=torch.cuda.current_stream()):
        for qkv in copies:
            step(qkv)
    time.sleep(REST_SECONDS)
    spans = [[torch.cuda.Event(enable_timing=True) for _ in range(2)] for _ in range(REPLAYS)]
    # This one keeps the GPU busy while the timed ones are enqueued.
    graph.replay()
    for start, end in spans:
        start.record()
        graph.replay()
        end.record()
    torch.cuda.synchronize()
    milliseconds: float = statistics.median(start.elapsed_time(end) for start, end in spans)
    return round(1e3 * milliseconds / len(copies), 2)


def time_peers(workloads: list[Workload]) -> Iterator[Result]:
    torch.cuda.set_stream(torch.cuda.Stream())
    for workload in (workload for workload in workloads if not workload.page_size):
        copies = random_inputs(workload, "cuda")
        for peer, prepare in PEERS.items():
            if attend := prepare(workload, "cuda"):
                try:
                    result = time_peer(workload, attend, copies)
                except RuntimeError as refusal:
                    result = {"failed": str(refusal).partition("\n")[0]}
                yield {"workload": workload.name, "peer": peer} | result


def write(workloads: list[Workload], path: Path) -> str:
    path.write_text(json.dumps([vars(workload) for workload in workloads]))
    return str(path)


def time_tilefold(program: str, backend: str, file: str) -> Iterator[Result]:
    command = [program, "bench", "--backend", backend, "--workloads", file, "--json", "--quick"]
    # Two cores are left to the thread that feeds the GPU.
    threads = {"RAYON_NUM_THREADS": str(max(1, (os.cpu_count() or 1) - 2))}
    with subprocess.Popen(command, stdout=subprocess.PIPE, env=threads | dict(os.environ)) as bench:
        yield from (json.loads(line) | {"peer": backend} for line in bench.stdout or [])


def measure(workloads: list[Workload], runs: list[str], program: str, results: Path) -> None:
    with tempfile.TemporaryDirectory() as folder, results.open("a") as log:
        twins = [twin for workload in workloads if (twin := workload.unpaged())]
        files = {"cuda": write(workloads + twins, Path(folder, "cuda")), "wgpu": write(workloads, Path(folder, "wgpu"))}
        compiler = None
        if "peers" in runs and "cuda" in runs:
            architecture = "".join(map(str, torch.cuda.get_device_capability()))
            command = [program, "precompile", "--arch", architecture, "--dtype", "bf16", "--workloads", files["cuda"]]
            compiler = subprocess.Popen(["nice", *command], stdout=sys.stderr)
        for run in (run for run in ("peers", "cuda", "wgpu") if run in runs):
            began = time.monotonic()
            for result in time_peers(workloads) if run == "peers" else time_tilefold(program, run, files[run]):
                print(json.dumps(result), file=log, flush=True)
            torch.cuda.empty_cache()
            if compiler:
                compiler.wait()
            print(f"{run} took {time.monotonic() - began:.0f} s", file=sys.stderr)


@dataclass(frozen=True)
class Verdict:
    """A time beside the one that it is judged by, and the most that it may be."""

    workload: Workload
    target: str
    ours: Result
    against: str
    theirs: float
    allowed: float

    @property
    def share(self) -> float:
        return float(self.ours["us"]) / self.allowed


def verdicts(workload: Workload, results: dict[tuple[str, str], Result]) -> Iterator[Verdict]:
    def us(peer: str, name: str = workload.name) -> float:
        return float(results.get((name, peer), {}).get("us", math.inf))

    if us("cuda") == math.inf:
        return
    on_cuda = partial(Verdict, workload, ours=results[workload.name, "cuda"])
    if twin := workload.unpaged():
        unpaged = us("cuda", twin.name)
        yield on_cuda(target="paged prefill", against="unpaged", theirs=unpaged, allowed=1.15 * unpaged)
    elif workload.page_size:
        floor = workload.floor()
        yield on_cuda(target="paged decode", against="floor", theirs=floor, allowed=1.15 * floor + 7)
    else:
        best = min(PEERS, key=us)
        yield on_cuda(target="peers", against=best, theirs=us(best), allowed=us(best) / 0.9)
    if us("wgpu") < math.inf:
        yield Verdict(workload, "wgpu", results[workload.name, "wgpu"], "cuda", us("cuda"), 4 * us("cuda") + 10)


def report(workloads: list[Workload], results: dict[tuple[str, str], Result], most: int) -> bool:
    """Prints the worst rows and each target's totals. It is true only if every row was timed and meets its targets."""
    judged = [verdict for row in workloads for verdict in verdicts(row, results) if verdict.theirs < math.inf]
    judged.sort(key=lambda verdict: -verdict.share)
    print(f"{'of limit':>8}  {'target':14}{'workload':32}{'µs':>10}{'floor':>10}{'against':>19}  shape and kernel")
    for verdict in judged[:most]:
        row, ours = verdict.workload, verdict.ours
        times = f"{ours['us']:10.1f}{row.floor():10.1f}{verdict.against:>9}{verdict.theirs:10.1f}"
        what = f"{row.describe()} {ours['dtype']}: {ours['kernel']}"
        print(f"{verdict.share:8.2f}  {verdict.target:14}{row.name:32}{times}  {what}")
    print()
    passed = len(judged) == 2 * len(workloads) and all(verdict.share <= 1 for verdict in judged)
    for target in sorted({verdict.target for verdict in judged}):
        rows = [verdict for verdict in judged if verdict.target == target]
        speeds = [verdict.theirs / verdict.ours["us"] for verdict in rows]
        mean, missed = statistics.geometric_mean(speeds), sum(verdict.share > 1 for verdict in rows)
        note = f" (the mean has to be {MEAN_TARGET}×)" if target == "peers" else ""
        print(f"{target}: {missed} of {len(rows)} rows miss; speed {mean:.2f}×, at worst {min(speeds):.2f}×{note}")
        passed &= target != "peers" or mean >= MEAN_TARGET
    for (name, peer), result in results.items():
        if "failed" in result:
            print(f"{name} failed on {peer}: {result['failed']}")
    if unjudged := 2 * len(workloads) - len(judged):
        print(f"{unjudged} of {2 * len(workloads)} comparisons lack a time")
    return passed


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("workloads", type=Path)
    parser.add_argument("results", type=Path)
    parser.add_argument("--time", type=lambda text: text.split(","), default=[], help="any of peers,cuda,wgpu")
    parser.add_argument("--only", type=lambda text: text.split(","), help="take only these workloads or groups")
    parser.add_argument("--tilefold", default="target/release/tilefold", help="the command (default: %(default)s)")
    parser.add_argument("--most", type=int, default=40, help="how many rows to list (default: %(default)s)")
    arguments = parser.parse_args()
    if unknown := set(arguments.time) - {"peers", "cuda", "wgpu"}:
        parser.error(f"--time takes peers, cuda and wgpu, not {', '.join(unknown)}")
    if "peers" in arguments.time and not torch.cuda.is_available():
        parser.error("timing the peers needs an NVIDIA GPU, and a PyTorch with CUDA")
    workloads = [Workload(**row) for row in json.loads(arguments.workloads.read_text())]
    workloads = [row for row in workloads if not arguments.only or {row.name, row.group} & set(arguments.only)]
    if not workloads:
        parser.error("there are no such workloads")
    measure(workloads, arguments.time, arguments.tilefold, arguments.results)
    lines = map(json.loads, arguments.results.read_text().splitlines())
    sys.exit(not report(workloads, {(line["workload"], line["peer"]): line for line in lines}, arguments.most))


if __name__ == "__main__":
    main()
