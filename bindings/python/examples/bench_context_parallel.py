"""Replays each rank's kernels of a context-parallel call on one device, and models larger clusters from the times.

    python examples/bench_context_parallel.py

The call is causal, forward and backward. A replay runs all of a rank's kernels and copies, and no transfer: what would
arrive is random numbers. Ideal is one device's time for the whole sequence, over the number of ranks.
"""

import argparse
import functools
import statistics
import time
import typing
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

import tilefold
from tilefold._native import Job, Request
from tilefold.distributed import Scheme
from tilefold.distributed._execute import Message, Program, Run

GPUS_IN_A_NODE = 8
# Long enough for a chip to leave its power limit.
REST_SECONDS = 0.1


class Clock:
    """Adds up the device's time between each odd mark and the next."""

    def __init__(self, device: torch.device) -> None:
        self.is_cuda = device.type == "cuda"
        self.marks: list[Any] = []

    def mark(self) -> None:
        self.marks.append(torch.cuda.Event(enable_timing=True) if self.is_cuda else time.perf_counter())
        if self.is_cuda:
            self.marks[-1].record()

    def seconds(self) -> float:
        spans = zip(self.marks[::2], self.marks[1::2], strict=True)
        if not self.is_cuda:
            return float(sum(end - start for start, end in spans))
        torch.cuda.synchronize()
        return float(sum(start.elapsed_time(end) for start, end in spans)) / 1e3


class Replay(Run):
    """A rank with no peers."""

    def __init__(self, clock: Clock, inputs: dict[str, Tensor]) -> None:
        super().__init__(typing.cast(Any, None), inputs)
        self.clock = clock

    def start(self, sends: Sequence[Message], receives: Sequence[Message]) -> None:
        self.clock.mark()
        for _, view, _ in receives:
            # Zeros would draw less power than real keys, and so run faster.
            self.view(view).normal_()
        self.clock.mark()

    def wait(self) -> None:
        pass


def draw(arguments: argparse.Namespace, tokens: int) -> dict[str, Tensor]:
    heads = {"q": arguments.heads, "k": arguments.kv_heads, "v": arguments.kv_heads, "dout": arguments.heads}
    dtype = torch.bfloat16 if arguments.device.type == "cuda" else torch.float32
    return {
        name: torch.randn(1, tokens, count, arguments.head_dim, dtype=dtype, device=arguments.device)
        for name, count in heads.items()
    }


def job(arguments: argparse.Namespace, scheme: str, inputs: dict[str, Tensor], ranks: int) -> Job:
    tensors = [inputs["q"], inputs["k"], inputs["v"], None, None]
    request = Request((scheme, arguments.heads_k_stride), ("dense", []), tensors, (None, True), False, "a replay")
    return request.assume(ranks, ranks * arguments.tokens)


def measure(
    arguments: argparse.Namespace, passes: Callable[[Clock, Clock], None], repeats: int
) -> tuple[list[float], float]:
    """The median seconds of the forward and of the backward pass, and the most MiB that they allocate on a GPU."""
    is_cuda, rounds = arguments.device.type == "cuda", []
    if is_cuda:
        torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated() if is_cuda else 0
    for _ in range(1 + arguments.rounds):
        time.sleep(REST_SECONDS if is_cuda else 0)
        clocks = Clock(arguments.device), Clock(arguments.device)
        for _ in range(repeats):
            passes(*clocks)
        rounds.append([clock.seconds() / repeats for clock in clocks])
    most = (torch.cuda.max_memory_allocated() - before) / 2**20 if is_cuda else float("nan")
    return [statistics.median(times) for times in zip(*rounds[1:], strict=True)], most


def run_whole(inputs: dict[str, Tensor], forward: Clock, backward: Clock) -> None:
    q, k, v = (inputs[name].requires_grad_() for name in "qkv")
    forward.mark()
    out = tilefold.attention(q, k, v, causal=True)
    forward.mark()
    backward.mark()
    torch.autograd.grad(out, (q, k, v), inputs["dout"])
    backward.mark()


def run_rank(programs: Sequence[Program], inputs: dict[str, Tensor], *clocks: Clock) -> None:
    for program, clock in zip(programs, clocks, strict=True):
        clock.mark()
        inputs = inputs | dict(zip(program.results, Replay(clock, inputs).execute(program), strict=True))
        clock.mark()


def programs_of(job: Job, rank: int, device: torch.device) -> list[Program]:
    return [Program(job, rank, backward, False, device) for backward in (False, True)]


def scores(program: Program) -> int:
    return sum(step[1].scores for step in program.steps if step[0] == "kernel")


def model(arguments: argparse.Namespace, program: Program, rank: int, pace: float, node: int) -> float:
    """A pass's seconds, if a score takes `pace` and transfers queue up beside the kernels, each on its own link."""
    now = links_free = 0.0
    ends: deque[float] = deque()
    for name, *details in program.steps:
        if name == "kernel":
            now += details[0].scores * pace
        elif name == "start":
            seconds = [
                sum(size for peer, _, size in messages if (peer // node == rank // node) == is_near) / (1e9 * speed)
                for messages in details
                for is_near, speed in ((True, arguments.nvlink), (False, arguments.infiniband))
            ]
            links_free = max(now, links_free) + arguments.latency * 1e-6 + max(seconds)
            ends.append(links_free)
        elif name == "wait":
            now = max(now, ends.popleft())
    return now


def report(arguments: argparse.Namespace, scheme: str, whole: float) -> None:
    inputs, ideal = draw(arguments, arguments.tokens), whole / arguments.ranks
    print(f"\n{scheme}, measured\n| Rank | Forward ms | Backward ms | Of ideal | MiB allocated |\n{'| --: ' * 5}|")
    ranks = []
    for rank in range(arguments.ranks):
        programs = programs_of(job(arguments, scheme, inputs, arguments.ranks), rank, arguments.device)
        # As long a burst as the whole sequence's, so that both meet the same power limit.
        times, memory = measure(arguments, functools.partial(run_rank, programs, inputs), arguments.ranks)
        ranks.append(
            (sum(times), [seconds / scores(program) for seconds, program in zip(times, programs, strict=True)])
        )
        print(f"| {rank} | {times[0] * 1e3:.2f} | {times[1] * 1e3:.2f} | {ideal / sum(times):.1%} | {memory:.0f} |")
    slowest, paces = max(ranks)
    print(f"The slowest rank reaches {ideal / slowest:.1%} of ideal.")

    print(f"\n{scheme}, a MODEL and no measurement: {arguments.tokens} tokens a GPU, as a share of ideal")
    print(f"| GPUs | GB sent by a rank | All on NVLink | Nodes of {GPUS_IN_A_NODE} on InfiniBand |\n{'| --: ' * 4}|")
    for world in arguments.model:
        larger = job(arguments, scheme, inputs, world)
        sample = {rank: programs_of(larger, rank, torch.device("cpu")) for rank in {0, world // 2, world - 1}}
        sent = max(
            sum(size for one in both for step in one.steps if step[0] == "start" for *_, size in step[1])
            for both in sample.values()
        )
        shares = []
        for node in (world, GPUS_IN_A_NODE):
            seconds = sum(
                max(model(arguments, both[n], rank, paces[n], node) for rank, both in sample.items()) for n in (0, 1)
            )
            shares.append(ideal * world / arguments.ranks / seconds)
        print(f"| {world} | {sent / 1e9:.2f} | {shares[0]:.1%} | {shares[1]:.1%} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--device", type=torch.device, default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--schemes", nargs="+", choices=typing.get_args(Scheme), default=["zigzag"])
    sizes = {"ranks": 8, "tokens": 8192, "heads": 32, "kv-heads": 8, "head-dim": 128, "heads-k-stride": 2, "rounds": 5}
    for name, default in sizes.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    parser.add_argument("--model", type=int, nargs="*", default=[8, 16, 32, 64, 128, 256, 512], help="numbers of GPUs")
    parser.add_argument("--nvlink", type=float, default=300, help="assumed GB/s, each way, for each GPU")
    parser.add_argument("--infiniband", type=float, default=40, help="assumed GB/s, each way, for each GPU")
    parser.add_argument("--latency", type=float, default=20, help="assumed microseconds for each batch of transfers")
    arguments = parser.parse_args()

    total = arguments.ranks * arguments.tokens
    times, memory = measure(arguments, functools.partial(run_whole, draw(arguments, total)), 1)
    name = torch.cuda.get_device_name() if arguments.device.type == "cuda" else tilefold.wgpu_adapter()
    print(
        f"{total} tokens on {name}: forward {times[0] * 1e3:.2f} ms, backward {times[1] * 1e3:.2f} ms, {memory:.0f} MiB"
    )
    for scheme in arguments.schemes:
        report(arguments, scheme, sum(times))


if __name__ == "__main__":
    main()
