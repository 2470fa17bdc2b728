"""A forward call's way from its arguments to an operator: autocast, the shortcut, and what autograd records."""

from typing import Any, NoReturn

import torch
from torch import Tensor, is_grad_enabled
from torch._C import _is_any_autocast_enabled

from ._inputs import adapt
from ._native import OPTIONS, Schedule
from ._operation import Tensors, is_eager
from ._ops import APPEND, ATTEND, differentiate_attention, save_attention

_K, _K_CACHE, _BIAS = (ATTEND.names.index(name) for name in ("k", "k_cache", "bias"))
_BLOCK_SIZE = [name for _, name in OPTIONS].index("block_size")
_AUTOCAST_DTYPES = (torch.float32, torch.float16, torch.bfloat16)


def attend(
    tensors: tuple[Any, ...], options: tuple[object, ...], return_lse: bool, schedule: Schedule | None
) -> Tensor | tuple[Tensor, Tensor]:
    """Takes the tensors in the order of `ATTEND.names`, and the options in that of `_native.OPTIONS`."""
    if _is_any_autocast_enabled():
        tensors = _autocast(tensors)
    results = ATTEND.native.shortcut(tensors, options, is_grad_enabled(), return_lse, schedule) if is_eager() else None
    if results is None:
        results = _record(tensors, options, schedule)
    return (results[0], results[1]) if return_lse else results[0]


def _autocast(tensors: Tensors) -> Tensors:
    """Casts `q`, `k` and `v`. What autocast would leave alone is left for the library to refuse."""
    q, cache = tensors[0], tensors[_K_CACHE]
    if not isinstance(q, Tensor) or q.is_meta or not torch.is_autocast_enabled(q.device.type):
        return tensors
    dtype = torch.get_autocast_dtype(q.device.type)
    if isinstance(cache, Tensor) and cache.dtype in _AUTOCAST_DTYPES:
        dtype = cache.dtype
    others = [other for other in _AUTOCAST_DTYPES if other != dtype]
    return (*[x.to(dtype) if isinstance(x, Tensor) and x.dtype in others else x for x in tensors[:3]], *tensors[3:])


def _record(tensors: Tensors, options: tuple[object, ...], schedule: Schedule | None) -> Any:
    if any(x is not None for x in tensors[_BIAS:]):
        given = dict(zip(ATTEND.names, tensors, strict=True))
        adapt(given, options[_BLOCK_SIZE])
        tensors = tuple(given.values())
    learned = [x for x in tensors if isinstance(x, Tensor) and x.requires_grad] if is_grad_enabled() else []
    if tensors[_K] is not None and tensors[_K_CACHE] is not None:
        with torch.no_grad():
            results = APPEND(tensors, options, schedule)
        return [_WithoutGradient.apply(result, *learned) for result in results] if learned else results
    if learned and not torch.compiler.is_compiling():
        return _Attend.apply(*tensors, options)
    return ATTEND(tensors, options, schedule)


class _Attend(torch.autograd.Function):
    """`ATTEND` and its gradient without the dispatcher, which costs the host more than a small layer's kernels."""

    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> Any:
        results = ATTEND(inputs[:-1], inputs[-1])
        save_attention(ctx, inputs[:-1] + inputs[-1], results)
        return results

    backward = staticmethod(differentiate_attention)


class _WithoutGradient(torch.autograd.Function):
    """Ties a result to inputs whose gradient cannot be had, so that asking for it is an error and not a zero."""

    @staticmethod
    def forward(ctx: Any, result: Tensor, *inputs: Tensor) -> Tensor:
        return result.clone()

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> NoReturn:
        raise ValueError("`k_cache`: found a KV cache, expected dense or packed keys in a backward pass")
