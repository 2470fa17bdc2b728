"""The functions of ring-flash-attention. `attention` describes the arguments.

With `return_attn_probs` each returns `(out, lse, None)`. The longest lengths are not needed, and are ignored.
"""

import itertools
from collections.abc import Callable, Mapping
from typing import Any

from torch import Tensor

from .._attention import Window
from .._flash_attn import split
from .._native import Sharding
from ._attention import Documents, attend, numbers
from ._peers import Group

Arguments = Mapping[str, Any]


def _call(scheme: str, documents: Callable[[Arguments], Documents], given: Arguments) -> Any:
    out, lse = attend(
        tuple(given[name] for name in ("q", "k", "v", "alibi_slopes", "sinks")),
        (scheme, given.get("heads_k_stride", 1)),
        lambda: documents(given),
        tuple(given[name] for name in ("softmax_scale", "causal", "window_size", "softcap", "dropout_p")),
        given["deterministic"],
        given["group"],
    )
    return (out, lse, None) if given["return_attn_probs"] else out


def _dense(given: Arguments) -> Documents:
    return "dense", []


def _local(given: Arguments) -> Documents:
    return "local", [numbers("cu_seqlens", given["cu_seqlens"])]


def _slice(given: Arguments) -> Documents:
    keys = given["local_k_slice"]
    if not isinstance(keys, slice):
        raise TypeError(f"`local_k_slice`: found {type(keys).__name__}, expected a slice")
    lists = [numbers(name, given[name]) for name in ("cu_seqlens_q", "cu_seqlens_k")]
    return "slice", [*lists, [keys.start, keys.stop]]


def ring_flash_attn_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Window = (-1, -1),
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    group: Group = None,
    *,
    softcap: float = 0.0,
    sinks: Tensor | None = None,
) -> Any:
    """Rank r of W holds chunk r of each sequence."""
    return _call("ring", _dense, locals())


def zigzag_ring_flash_attn_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Window = (-1, -1),
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    group: Group = None,
    *,
    softcap: float = 0.0,
    sinks: Tensor | None = None,
) -> Any:
    """Rank r of W holds chunks r and 2W - 1 - r of each sequence."""
    return _call("zigzag", _dense, locals())


def ring_flash_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens: Tensor,
    max_seqlen: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Window = (-1, -1),
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    group: Group = None,
    *,
    softcap: float = 0.0,
    sinks: Tensor | None = None,
) -> Any:
    """Rank r holds chunk r of each document. `cu_seqlens` divides its own tokens, as `shard_cu_seqlens` says."""
    return _call("ring", _local, locals())


def zigzag_ring_flash_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens: Tensor,
    max_seqlen: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Window = (-1, -1),
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    group: Group = None,
    *,
    softcap: float = 0.0,
    sinks: Tensor | None = None,
) -> Any:
    """The same with chunks r and 2W - 1 - r of each document."""
    return _call("zigzag", _local, locals())


def llama3_flash_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    heads_k_stride: int,
    local_k_slice: slice,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Window = (-1, -1),
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    group: Group = None,
    *,
    softcap: float = 0.0,
    sinks: Tensor | None = None,
) -> Any:
    """Rank r holds slice r of the packed stream, which `llama3_flash_attn_prepare_cu_seqlens` describes."""
    return _call("llama3", _slice, locals())


def llama3_flash_attn_prepare_cu_seqlens(
    cu_seqlens: Tensor, causal: bool, rank: int, world_size: int
) -> tuple[Tensor, Tensor, int, int, slice]:
    """A rank's `cu_seqlens_q`, `cu_seqlens_k`, `max_seqlen_q`, `max_seqlen_k` and `local_k_slice`, from the whole's."""
    queries, keys, start, stop = Sharding("llama3", world_size, numbers("cu_seqlens", cu_seqlens)).llama3_slice(
        rank, bool(causal)
    )
    most_queries, most_keys = (max((b - a for a, b in itertools.pairwise(ends)), default=0) for ends in (queries, keys))
    return cu_seqlens.new_tensor(queries), cu_seqlens.new_tensor(keys), most_queries, most_keys, slice(start, stop)


def _packed(function: Callable[..., Any]) -> tuple[Callable[..., Any], Callable[..., Any]]:
    """The forms of a function that take `kv` [..., 2, Hkv, D], and `qkv` [..., 3, H, D]."""

    def kvpacked(q: Tensor, kv: Tensor, *arguments: Any, **keywords: Any) -> Any:
        return function(q, *split("kv", kv, 2), *arguments, **keywords)

    def qkvpacked(qkv: Tensor, *arguments: Any, **keywords: Any) -> Any:
        return function(*split("qkv", qkv, 3), *arguments, **keywords)

    kvpacked.__doc__ = qkvpacked.__doc__ = f"`{function.__name__}` on tensors that are stacked before their heads."
    return kvpacked, qkvpacked


ring_flash_attn_kvpacked_func, ring_flash_attn_qkvpacked_func = _packed(ring_flash_attn_func)
ring_flash_attn_varlen_kvpacked_func, ring_flash_attn_varlen_qkvpacked_func = _packed(ring_flash_attn_varlen_func)
zigzag_ring_flash_attn_kvpacked_func, zigzag_ring_flash_attn_qkvpacked_func = _packed(zigzag_ring_flash_attn_func)
zigzag_ring_flash_attn_varlen_kvpacked_func, zigzag_ring_flash_attn_varlen_qkvpacked_func = _packed(
    zigzag_ring_flash_attn_varlen_func
)
llama3_flash_attn_varlen_kvpacked_func, llama3_flash_attn_varlen_qkvpacked_func = _packed(llama3_flash_attn_varlen_func)
