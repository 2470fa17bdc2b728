import os
from collections.abc import Sequence
from typing import final

from torch import Tensor

__all__ = ["OPTIONS", "Operator", "Schedule", "__version__", "after_fork", "check", "load_nvrtc", "wgpu_adapter"]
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

def check() -> None:
    """Waits for the GPU, and raises `ValueError` if a CUDA kernel has met a bad length, page number or slot."""

def wgpu_adapter() -> str:
    """The name of the wgpu adapter that runs tensors which CUDA's kernels cannot."""

def load_nvrtc(path: str | os.PathLike[str]) -> None: ...
def after_fork() -> None: ...
