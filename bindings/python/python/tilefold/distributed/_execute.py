"""Running the programs that the library's schedules give."""

import functools
from collections import deque
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from .._native import Job, Kernel
from ._peers import Peers

# A buffer's name or number, and a slice of each axis.
View = tuple[str | int, tuple[slice, ...]]
# The other rank, the memory, and its bytes.
Message = tuple[int, View, int]


class Program:
    """One rank's part of one pass."""

    def __init__(self, job: Job, rank: int, backward: bool, dlse: bool, device: torch.device) -> None:
        self.results, table, self.steps = job.program(rank, backward, dlse)
        self.table = torch.tensor(table, dtype=torch.int32, device=device)


# A model's layers share a few programs.
program = functools.lru_cache(maxsize=16)(Program)


class Run:
    """A program's memory, and a method for each kind of step."""

    def __init__(self, peers: Peers, inputs: Mapping[str, Tensor | None]) -> None:
        self.peers, self.seed = peers, inputs.get("seed")
        self.buffers: dict[str | int, Tensor] = {name: x for name, x in inputs.items() if x is not None}
        self.started: deque[Any] = deque()

    def execute(self, program: Program) -> list[Tensor]:
        self.buffers["table"] = program.table
        for name, *arguments in program.steps:
            getattr(self, name)(*arguments)
        return [self.buffers[name] for name in program.results]

    def view(self, view: View) -> Tensor:
        return self.buffers[view[0]][view[1]]

    def allocate(self, name: str | int, shape: Sequence[int], dtype: torch.dtype) -> None:
        self.buffers[name] = self.buffers["q"].new_empty(shape, dtype=dtype)

    def free(self, name: int) -> None:
        del self.buffers[name]

    def zero(self, to: View) -> None:
        self.view(to).zero_()

    def copy(self, source: View, to: View, add: bool) -> None:
        (Tensor.add_ if add else Tensor.copy_)(self.view(to), self.view(source))

    def gather(self, source: View, to: View, index: View) -> None:
        torch.index_select(self.view(source), -3, self.view(index), out=self.view(to))

    def scatter(self, source: View, to: View, index: View, add: bool) -> None:
        (Tensor.index_add_ if add else Tensor.index_copy_)(
            self.view(to), -3, self.view(index).long(), self.view(source)
        )

    def kernel(self, kernel: Kernel, views: Sequence[View]) -> None:
        kernel.run((*map(self.view, views), self.seed))

    def start(self, sends: Sequence[Message], receives: Sequence[Message]) -> None:
        outgoing, incoming = ([(peer, self.view(view)) for peer, view, _ in side] for side in (sends, receives))
        self.started.append(self.peers.start(outgoing, incoming))

    def wait(self) -> None:
        self.peers.wait(self.started.popleft())
