"""The ways from tensors to a kernel: straight to the extension, or through PyTorch's dispatcher."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, is_grad_enabled
from torch._C import _is_tracing, _len_torch_dispatch_stack
from torch.autograd import forward_ad
from torch.compiler import is_dynamo_compiling

from . import _native
from ._inputs import PATTERNS, copy_distinct, same_rows
from ._native import Schedule

Tensors = tuple[Tensor | None, ...]

_CACHES = ("k_cache", "v_cache")
_INDICES = (
    *("cu_seqlens_q", "cu_seqlens_k", "cache_seqlens", "cache_batch_idx", "cache_leftpad"),
    *("block_table", "slot_mapping", "page_copies", "prefix_lens"),
)
_LATENT = {"v": "k", "v_cache": "k_cache", "v_scale": "k_scale"}
_PER_HEAD = ("alibi_slopes", "sinks")
_LIBRARY = torch.library.Library("tilefold", "DEF")


def is_eager() -> bool:
    """Whether nothing records operators, so that a call may go around the dispatcher."""
    return not (is_dynamo_compiling() or _len_torch_dispatch_stack() or _is_tracing() or forward_ad._current_level >= 0)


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
        self._fake = fake
        torch.library.register_fake(self.op, self._describe_results, lib=_LIBRARY)

    def __call__(self, given: Tensors, options: tuple[object, ...] = (), schedule: Schedule | None = None) -> Any:
        """Runs it by the shortest way that is open, on indices and per-head numbers of any width."""
        tensors = tuple([x if x is None else _narrowed(name, x) for name, x in zip(self.names, given, strict=True)])
        results = self.native.shortcut(tensors, options, is_grad_enabled(), True, schedule) if is_eager() else None
        return self.op(*tensors, *options) if results is None else results

    def _present(self, tensors: Tensors) -> dict[str, Tensor]:
        """The tensors that were given, which have to be on one device."""
        given = {name: tensor for name, tensor in zip(self.names, tensors, strict=True) if tensor is not None}
        device = next(iter(given.values())).device
        for name, tensor in given.items():
            if tensor.device != device:
                raise ValueError(f"`{name}`: found a tensor on {tensor.device}, expected one on {device}")
        return given

    def _describe_results(self, *values: Any) -> tuple[Tensor, ...] | None:
        self._present(values[: len(self.names)])
        return self._fake(dict(zip(self.arguments, values, strict=True)))

    def _run(self, *values: Any) -> tuple[Tensor, ...] | None:
        tensors, options = values[: len(self.names)], values[len(self.names) :]
        results = self.native.run(tensors, options)
        if results is None:
            results = self._run_on_copies(tensors, options)
        # An operator has no optional results, so one that is absent is empty.
        absent = [results[0].new_empty(0) for _ in range(len(results), self._results)]
        return (*results, *absent) or None

    def _run_on_copies(self, tensors: Tensors, options: tuple[object, ...]) -> tuple[Tensor, ...]:
        given = self._present(tensors)
        for name, tensor in given.items():
            if name not in _CACHES and tensor.ndim and tensor.stride(-1) != 1:
                given[name] = copy_distinct(tensor, _with_rows) if name in PATTERNS else _with_rows(tensor)
        results = self.native.run(tuple(map(given.get, self.names)), options)
        if results is not None:
            return results
        # Only wgpu can run this device's tensors, and the way there leads through host memory.
        host = {name: copy_distinct(x, _on_host) if name in PATTERNS else _on_host(x) for name, x in given.items()}
        for part, whole in _LATENT.items():
            # The extension knows latent values by their address.
            if part in given and whole in given and _starts(given[part], given[whole]):
                host[part] = host[whole].as_strided(given[part].shape, host[whole].stride())
        results = self.native.run(tuple(map(host.get, self.names)), options)
        assert results is not None
        for name in _CACHES if self._writes_cache else ():
            if name in given:
                given[name].copy_(host[name])
        return tuple(result.to(given[self.names[0]].device) for result in results)


def _with_rows(tensor: Tensor) -> Tensor:
    return tensor.clone(memory_format=torch.contiguous_format)


def _on_host(tensor: Tensor) -> Tensor:
    return torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu").copy_(tensor)


def _starts(part: Tensor, whole: Tensor) -> bool:
    return part.data_ptr() == whole.data_ptr() and same_rows(part, whole) and part.shape[-1:] <= whole.shape[-1:]


def _narrowed(name: str, tensor: Tensor) -> Tensor:
    if not isinstance(tensor, Tensor):
        raise TypeError(f"`{name}`: found {type(tensor).__name__}, expected a tensor")
    if forward_ad._current_level >= 0 and forward_ad.unpack_dual(tensor).tangent is not None:
        # PyTorch would take the result's tangent for zero.
        raise ValueError(f"`{name}`: found a tangent, but tilefold has no forward-mode derivative")
    if tensor.dtype == torch.int64 and name in _INDICES:
        # An index that is out of range must stay so, and not wrap around.
        return tensor.clamp(-(2**31), 2**31 - 1).int()
    if tensor.dtype != torch.float32 and name in _PER_HEAD and tensor.is_floating_point():
        return tensor.float()
    return tensor
