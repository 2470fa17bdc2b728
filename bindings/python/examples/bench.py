"""Times the workloads of `tilefold bench` through Python on a CUDA device, by that command's method.

    tilefold bench --json > native.jsonl
    python examples/bench.py ../../cli/data/workloads.json --against native.jsonl

"GPU" and "host" are microseconds a call. For paged and packed inference they are with a `Schedule` that an earlier
layer has prepared, which is what the command times. "Alone" is for a call that also prepares.
"""

import argparse
import itertools
import json
import statistics
import time
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch

import tilefold

COLD_BYTES, MOST_COPIES = 256e6, 64
Workload = dict[str, Any]


def indices(values: Any) -> torch.Tensor:
    return torch.tensor(values, dtype=torch.int32, device="cuda")


def describe(workload: Workload) -> tuple[dict[str, tuple[int, ...]], dict[str, Any]]:
    """The shapes of the large tensors, and the other arguments."""
    queries, keys = zip(*[lengths for count, *lengths in workload["seqs"] for _ in range(count)], strict=True)
    page, heads = workload.get("page_size", 0), (workload["kv_heads"], workload["head_dim"])
    rest = {"causal": workload.get("causal", False), "window_size": (workload.get("window_left", -1), -1)}
    rest |= {"max_seqlen_q": max(queries), "max_seqlen_k": max(keys)}
    packed = len(set(queries)) > 1 or not page and len(set(keys)) > 1
    q_rows, k_rows = ((sum(side),) if packed else (len(side), side[0]) for side in (queries, keys))
    for name, side in (("cu_seqlens_q", queries), ("cu_seqlens_k", keys))[: packed * (1 if page else 2)]:
        rest[name] = indices([0, *itertools.accumulate(side)])
    shapes = {"q": (*q_rows, workload["heads"], workload["head_dim"])}
    if not page:
        return shapes | {"k": (*k_rows, *heads), "v": (*k_rows, *heads)}, rest
    shared, counts = workload.get("shared_prefix", 0) // page, [-(-length // page) for length in keys]
    pool = shared + sum(count - shared for count in counts)
    free = iter(torch.randperm(pool).tolist())
    prefix = list(itertools.islice(free, shared))
    table = [[*prefix, *itertools.islice(free, count - shared), *[-1] * (max(counts) - count)] for count in counts]
    rest |= {"block_table": indices(table), "cache_seqlens": indices(keys), "shared_prefix": shared > 0}
    return shapes | {"k_cache": (pool, page, *heads), "v_cache": (pool, page, *heads)}, rest


def gpu_microseconds(calls: Sequence[Callable[[], object]]) -> float:
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=torch.cuda.current_stream()):
        for call in calls:
            call()
    time.sleep(0.1)
    marks = [torch.cuda.Event(enable_timing=True) for _ in range(10)]
    for mark in marks:
        graph.replay()
        mark.record()
    torch.cuda.synchronize()
    return float(statistics.median(a.elapsed_time(b) for a, b in itertools.pairwise(marks))) * 1e3 / len(calls)


def host_microseconds(calls: Sequence[Callable[[], object]], rounds: int) -> float:
    """Over rounds of as many calls as a model has layers."""
    layers, times = list(itertools.islice(itertools.cycle(calls), 32)), []
    for _ in range(rounds):
        torch.cuda.synchronize()
        began = time.perf_counter()
        for call in layers:
            call()
        times.append((time.perf_counter() - began) * 1e6 / len(layers))
    return statistics.median(times)


def train_step(dout: torch.Tensor, **arguments: Any) -> object:
    return torch.autograd.grad(tilefold.attention(**arguments), [arguments[name] for name in "qkv"], dout)


def measure(workload: Workload) -> list[float]:
    """GPU and host time, and where layers can share a schedule, the same alone."""
    shapes, rest = describe(workload)
    trains = workload.get("backward", False)
    shares = not trains and ("k_cache" in shapes or "cu_seqlens_q" in rest)
    size = 2 * sum(torch.Size(shape).numel() for shape in (shapes["q"], *shapes.values()))
    rand = partial(torch.randn, device="cuda", dtype=torch.bfloat16)
    count = min(int(-(-COLD_BYTES // size)), MOST_COPIES)
    copies = [{name: rand(shape, requires_grad=trains) for name, shape in shapes.items()} for _ in range(count)]
    function: Callable[..., object] = partial(train_step, rand(shapes["q"])) if trains else tilefold.attention
    figures = []
    for schedule in (tilefold.Schedule(), None) if shares else (None,):
        calls = [partial(function, **copy, **rest, schedule=schedule) for copy in copies]
        calls[0]()
        gpu = gpu_microseconds(calls)
        figures += [gpu, host_microseconds(calls, 1 if gpu > 500 else 15)]
    return figures


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("workloads", type=Path)
    parser.add_argument("--only", help="names or groups, with commas between them")
    parser.add_argument("--against", type=Path, help="the output of `tilefold bench --json`")
    arguments = parser.parse_args()
    rows = map(json.loads, arguments.against.read_text().splitlines() if arguments.against else [])
    native = {row["workload"]: row["us"] for row in rows if "us" in row}
    print(f"{'workload':22}{'ratio':>7}{'GPU':>10}{'host':>10}{'GPU alone':>10}{'host':>10}")
    with torch.cuda.stream(torch.cuda.Stream()):
        for workload in json.loads(arguments.workloads.read_text()):
            name = workload["name"]
            if not arguments.only or {name, workload.get("group")} & set(arguments.only.split(",")):
                figures = measure(workload)
                ratio = f"{figures[0] / native[name]:.3f}" if name in native else ""
                print(f"{name:22}{ratio:>7}" + "".join(f"{figure:10.1f}" for figure in figures), flush=True)


if __name__ == "__main__":
    main()
