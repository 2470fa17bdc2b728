"""flash-attn 3's `qv`. Its scores, q·k + qv·v, are those of longer queries and of keys that include the values."""

from typing import Any

import torch
from torch import Tensor

from ._attention import Keywords
from ._inputs import same_rows


def _side_by_side(name: str, first: Tensor | None, second: Tensor | None) -> Tensor:
    if not (isinstance(first, Tensor) and isinstance(second, Tensor)):
        raise TypeError(f"{name}: found {type(first).__name__} and {type(second).__name__}, expected two tensors")
    if first.shape[:-1] != second.shape[:-1] or first.dtype != second.dtype or first.device != second.device:
        found = " and ".join([f"{x.dtype} {list(x.shape)} on {x.device}" for x in (first, second)])
        raise ValueError(f"{name}: found {found}, expected tensors that differ only in their last axis")
    return torch.cat([first, second], -1)


def _check_qv(qv: Tensor, values: Tensor) -> None:
    if isinstance(qv, Tensor) and isinstance(values, Tensor) and qv.shape[-1:] != values.shape[-1:]:
        raise ValueError(f"`qv`: found shape {list(qv.shape)}, expected the last axis of values {list(values.shape)}")


def with_qv(q: Tensor, k: Tensor, v: Tensor, qv: Tensor | None) -> tuple[Tensor, Tensor, Tensor]:
    if qv is None:
        return q, k, v
    _check_qv(qv, v)
    return _side_by_side("`q` and `qv`", q, qv), _side_by_side("`k` and `v`", k, v), v


def _whole_rows(left: Tensor, right: Tensor) -> Tensor | None:
    """The view that spans two caches, if each row of `right` directly follows that of `left`."""
    is_shared = left.untyped_storage().data_ptr() == right.untyped_storage().data_ptr()
    if not (is_shared and same_rows(left, right) and left.ndim == 4 and left.stride(-1) == 1):
        return None
    if right.storage_offset() != left.storage_offset() + left.shape[-1]:
        return None
    return left.as_strided((*left.shape[:-1], left.shape[-1] + right.shape[-1]), left.stride())


def cached_qv(q: Tensor, qv: Tensor, k: Tensor | None, v: Tensor | None, caches: Keywords, rotates: bool) -> Any:
    """The `q`, `k`, `v` and caches of the same attention over keys that include the values."""
    k_cache, v_cache, scale, v_scale = caches["k_cache"], caches["v_cache"], caches["k_scale"], caches["v_scale"]
    if not (isinstance(k_cache, Tensor) and isinstance(v_cache, Tensor)):
        raise TypeError("`k_cache` and `v_cache`: expected two tensors")
    _check_qv(qv, v_cache)
    if scale is not v_scale:
        raise ValueError("`qv`: found two descales, expected one tensor for both: a score has only one scale")
    appends = k is not None or v is not None
    if (whole := _whole_rows(k_cache, v_cache)) is not None:
        new = _side_by_side("`k` and `v`", k, v) if appends else None
        return _side_by_side("`q` and `qv`", q, qv), new, v, caches | {"k_cache": whole}
    if (whole := _whole_rows(v_cache, k_cache)) is None:
        raise ValueError(
            "`qv`: found separate caches, expected `v_cache` and `k_cache` to be neighbouring columns of one tensor, "
            "as `pages[..., :512]` and `pages[..., 512:]` are. Others would have to be copied in every call"
        )
    if rotates:
        raise ValueError("`qv`: found rotary tables, expected tokens that are already rotated: values lead these rows")
    new = _side_by_side("`v` and `k`", v, k) if appends else None
    latent: Keywords = {"k_cache": whole, "k_scale": scale, "latent": v_cache.shape[-1]}
    return _side_by_side("`qv` and `q`", qv, q), new, None, latent
