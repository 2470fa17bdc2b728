"""The ways from tensors to a kernel: straight to the extension, or through PyTorch's dispatcher."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._C import _is_tracing, _len_torch_dispatch_stack
from torch.compiler import is_dynamo_compiling

from . import _native

Tensors = tuple[Tensor | None, ...]

_CACHES = ("k_cache", "v_cache")
_INDICES = (
    *("cu_seqlens_q", "cu_seqlens_k", "cache_seqlens", "cache_batch_idx", "cache_leftpad"),
    *("block_table", "slot_mapping", "page_copies"),
)
_PER_HEAD = ("alibi_slopes", "sinks")
_LIBRARY = torch.library.Library("tilefold", "DEF")


def is_eager() -> bool:
    """Whether nothing records operators, so that a call may go around the dispatcher."""
    return not (is_dynamo_compiling() or _len_torch_dispatch_stack() or _is_tracing())


class Operation:
    """One of the library's operations as the operator `torch.ops.tilefold.<name>`.

    The operator takes the tensors in the order of `names`, and then the options in the order of `_native.OPTIONS`.
    """

    def __init__(
        self,
        name: str,
        operation: str,
        names: Sequence[str],
        results: int,
        fake: Callable[[dict[str, Any]], tuple[Tensor, ...] | None],
        *,
        writes_cache: bool = False,
    ) -> None:
        self.names = tuple(names)
        self.native = _native.Operator(operation, self.names)
        self._writes_cache, self._results = writes_cache, results
        options = _native.OPTIONS if operation in ("forward", "backward") else []
        written = {"k_cache": "Tensor(a!)?", "v_cache": "Tensor(b!)?"} if writes_cache else {}
        arguments = [(written.get(tensor, "Tensor?"), tensor) for tensor in self.names] + options
        self.arguments = tuple(argument for _, argument in arguments)
        _LIBRARY.define(
            f"{name}({', '.join(map(' '.join, arguments))}) -> ({', '.join(['Tensor'] * results)})",
            tags=(torch.Tag.pt2_compliant_tag, torch.Tag.needs_exact_strides),
        )
        _LIBRARY.impl(name, self._run, "CompositeExplicitAutograd")
        self.op = getattr(torch.ops.tilefold, name).default
        torch.library.register_fake(self.op, lambda *values: fake(self.by_name(values)), lib=_LIBRARY)

    def by_name(self, values: Sequence[Any]) -> dict[str, Any]:
        """The operator's arguments, by name."""
        return dict(zip(self.arguments, values, strict=True))

    def __call__(self, tensors: Tensors, options: tuple[object, ...] = ()) -> Any:
        """Runs the operator, on indices and per-head numbers of any width."""
        return self.op(*[_narrowed(name, tensor) for name, tensor in zip(self.names, tensors, strict=True)], *options)

    def _run(self, *values: Any) -> tuple[Tensor, ...] | None:
        tensors, options = values[: len(self.names)], values[len(self.names) :]
        results = self.native.run(tensors, options)
        if results is None:
            results = self._run_on_copies(tensors, options)
        # An operator has no optional results, so one that is absent is empty.
        absent = [results[0].new_empty(0) for _ in range(len(results), self._results)]
        return (*results, *absent) or None

    def _run_on_copies(self, tensors: Tensors, options: tuple[object, ...]) -> tuple[Tensor, ...]:
        given = {name: tensor for name, tensor in zip(self.names, tensors, strict=True) if tensor is not None}
        device = given[self.names[0]].device
        for name, tensor in given.items():
            if tensor.device != device:
                raise ValueError(f"`{name}`: found a tensor on {tensor.device}, expected one on {device}")
            if name not in _CACHES and tensor.ndim and tensor.stride(-1) != 1:
                given[name] = tensor.clone(memory_format=torch.contiguous_format)
        results = self.native.run(tuple(map(given.get, self.names)), options)
        if results is not None:
            return results
        # Only wgpu can run this device's tensors, and the way there leads through host memory.
        host = {name: torch.empty(x.shape, dtype=x.dtype, device="cpu").copy_(x) for name, x in given.items()}
        results = self.native.run(tuple(map(host.get, self.names)), options)
        assert results is not None
        for name in _CACHES if self._writes_cache else ():
            given[name].copy_(host[name])
        return tuple(result.to(device) for result in results)


def _narrowed(name: str, tensor: Tensor | None) -> Tensor | None:
    if tensor is None:
        return None
    if not isinstance(tensor, Tensor):
        raise TypeError(f"`{name}`: found {type(tensor).__name__}, expected a tensor")
    if tensor.dtype == torch.int64 and name in _INDICES:
        # An index that is out of range must stay so, and not wrap around.
        return tensor.clamp(-(2**31), 2**31 - 1).int()
    if tensor.dtype != torch.float32 and name in _PER_HEAD and tensor.is_floating_point():
        return tensor.float()
    return tensor
