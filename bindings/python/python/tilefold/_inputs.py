"""Biases, masks and scales as PyTorch's users have them, brought into the forms that the library takes."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

Scale = Tensor | float | None

PATTERNS = ("bias", "mask", "block_mask", "tree_mask")


def _distinct(tensor: Tensor, axes: int) -> Tensor:
    """One entry of each of the first `axes` that is expanded."""
    return tensor[tuple([slice(0, 1) if tensor.stride(axis) == 0 else slice(None) for axis in range(axes)])]


def copy_distinct(tensor: Tensor, copy: Callable[[Tensor], Tensor]) -> Tensor:
    """A copy whose expanded leading axes stay expanded, so that it takes no more memory than the original."""
    return copy(_distinct(tensor, tensor.ndim - 1)).expand(tensor.shape)


def same_rows(a: Tensor, b: Tensor) -> bool:
    """Whether two tensors differ at most in their width and in where they start."""
    is_alike = a.dtype == b.dtype and a.ndim == b.ndim and a.shape[:-1] == b.shape[:-1]
    return is_alike and all(a.stride(axis) == b.stride(axis) for axis in range(a.ndim) if a.shape[axis] > 1)


def scales(k_scale: Scale, v_scale: Scale, like: Tensor) -> tuple[Any, Any]:
    """Numbers become tensors. One scale for both stays one, as latent values need."""
    is_shared = v_scale is k_scale or isinstance(k_scale, float) and isinstance(v_scale, float) and k_scale == v_scale
    first = _scale(k_scale, like)
    return first, first if is_shared else _scale(v_scale, like)


def _scale(scale: Scale, like: Tensor) -> Tensor | None:
    if isinstance(scale, Tensor):
        scale = _distinct(scale, scale.ndim)
        return scale.float() if scale.is_floating_point() else scale
    if isinstance(scale, int | float) and isinstance(like, Tensor):
        return like.new_full((), scale, dtype=torch.float32)
    return scale


def adapt(given: dict[str, Any], block_size: Any) -> None:
    """Converts a forward call's tensors, differentiably. What is malformed is left for the library to refuse."""
    q, bias = given["q"], given["bias"]
    given["k_scale"], given["v_scale"] = scales(given["k_scale"], given["v_scale"], q)
    is_float = isinstance(bias, Tensor) and bias.is_floating_point()
    if is_float and isinstance(q, Tensor) and bias.dtype not in (q.dtype, torch.float32):
        # Each entry of an expanded bias has a gradient of its own.
        given["bias"] = _widen(bias) if bias.requires_grad else copy_distinct(bias, _widen)
    for name, step in (("bias", 1), ("mask", 1), ("block_mask", block_size[-1] if block_size else 1)):
        tensor = given[name]
        if isinstance(tensor, Tensor) and (tensor.ndim == 0 or tensor.shape[-1] == 1) and step > 0:
            given[name] = tensor.expand(*tensor.shape[:-1], (_most_keys(given) + step - 1) // step)


def _widen(bias: Tensor) -> Tensor:
    """float16's minimum hides a key, but is an ordinary number in float32."""
    wide = bias.float()
    return wide.masked_fill(bias == torch.finfo(bias.dtype).min, -torch.inf) if bias.dtype == torch.float16 else wide


def _most_keys(given: dict[str, Any]) -> int:
    keys, table = given["k"] if given["k_cache"] is None else given["k_cache"], given["block_table"]
    if not isinstance(keys, Tensor) or keys.ndim < 3:
        return 1
    return keys.shape[-3] * (table.shape[-1] if isinstance(table, Tensor) and table.ndim else 1)
