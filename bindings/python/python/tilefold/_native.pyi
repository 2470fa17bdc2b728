import os
from collections.abc import Callable, Sequence
from typing import Any, final

from torch import Tensor

__all__ = ["OPTIONS", "Operator", "Schedule", "__version__", "after_fork", "check", "load_nvrtc", "wgpu_adapter"]
__all__ += ["Job", "Kernel", "Request", "Sharding", "decline"]
__version__: str
OPTIONS: list[tuple[str, str]]

@final
class Schedule:
    """What the layers of one decoding step share. Make a new one whenever the lengths, pages or mask change."""

@final
class Operator:
    def __new__(cls, operation: str, tensors: Sequence[str]) -> Operator: ...
    def run(self, tensors: tuple[Tensor | None, ...], options: tuple[object, ...]) -> tuple[Tensor, ...] | None: ...
    def shortcut(
        self,
        tensors: tuple[Tensor | None, ...],
        options: tuple[object, ...],
        records_gradients: bool,
        wants_lse: bool,
        schedule: Schedule | None,
    ) -> tuple[Tensor, ...] | None: ...

@final
class Sharding:
    def __new__(cls, scheme: str, world_size: int, cu_seqlens: Sequence[int]) -> Sharding: ...
    def tokens(self, rank: int) -> list[tuple[int, int]]: ...
    def positions(self, rank: int) -> list[tuple[int, int]]: ...
    def local_boundaries(self, rank: int) -> list[int]: ...
    def llama3_slice(self, rank: int, causal: bool) -> tuple[list[int], list[int], int, int]: ...

@final
class Request:
    def __new__(
        cls,
        scheme: tuple[str, int],
        documents: tuple[str, list[list[int]]],
        tensors: Sequence[Tensor | None],
        options: tuple[object, ...],
        deterministic: bool,
        purpose: str,
    ) -> Request: ...
    def agree(self, gather: Callable[[bytes], bytes]) -> Job: ...
    def assume(self, world_size: int, total: int) -> Job: ...

@final
class Job:
    def program(self, rank: int, backward: bool, dlse: bool) -> tuple[list[str], list[int], list[tuple[Any, ...]]]: ...

@final
class Kernel:
    @property
    def scores(self) -> int: ...
    def run(self, tensors: tuple[Tensor | None, ...]) -> None: ...

def decline(why: str, gather: Callable[[bytes], bytes]) -> None: ...
def check() -> None:
    """Waits for the GPU, and raises `ValueError` if a CUDA kernel has met a bad length, page number or slot."""

def wgpu_adapter() -> str:
    """The name of the wgpu adapter that runs tensors which CUDA's kernels cannot."""

def load_nvrtc(path: str | os.PathLike[str]) -> None: ...
def after_fork() -> None: ...
