"""The functions of flash-attn 2. `attention` describes the arguments.

Two results differ from flash-attn 2's: a row that sees no key has an `lse` of -inf, and ALiBi does not shift `lse`.
"""

from typing import Any

import torch
from torch import Tensor

from ._attention import Keywords, Window, attention
from ._forward import attend


def split(name: str, tensor: Tensor, parts: int) -> tuple[Tensor, ...]:
    """The views of a [..., parts, heads, head dimension] tensor."""
    if not isinstance(tensor, Tensor):
        raise TypeError(f"`{name}`: found {type(tensor).__name__}, expected a tensor")
    if tensor.ndim < 4 or tensor.shape[-3] != parts:
        raise ValueError(f"`{name}`: found shape {list(tensor.shape)}, expected [..., tokens, {parts}, heads, D]")
    return tensor.unbind(-3)


def whole_cache(
    q: Tensor,
    k: Tensor | None,
    k_cache: Tensor,
    table: Tensor | None,
    cu_seqlens_q: Tensor | None,
    lengths: int | None,
) -> Tensor:
    """`cache_seqlens` as a tensor, where the caller gave one number for all, or none for a cache that is full."""
    if lengths is None and k is not None:
        raise ValueError("`cache_seqlens`: found nothing, expected the lengths at which to append `k` and `v`")
    if lengths is None:
        lengths = k_cache.shape[1] * (1 if table is None else table.shape[-1])
    batch = q.shape[0] if cu_seqlens_q is None else cu_seqlens_q.shape[0] - 1
    return torch.full((batch,), max(-1, min(lengths, 2**31 - 1)), dtype=torch.int32, device=q.device)


def first_rows(k_cache: Tensor, v_cache: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor]:
    """flash-attn lets a batch use the first rows of a larger unpaged cache."""
    batch = lengths.numel()
    larger = isinstance(k_cache, Tensor) and k_cache.ndim == 4 and k_cache.size(0) > batch
    return (k_cache[:batch], v_cache[:batch]) if larger else (k_cache, v_cache)


def _with_tail(
    qkv: tuple[Tensor | None, ...],
    where: Keywords,
    dropout_p: float,
    softmax_scale: float | None,
    causal: bool,
    window_size: Window,
    softcap: float,
    alibi_slopes: Tensor | None,
    deterministic: bool,
    return_attn_probs: bool,
) -> Any:
    if return_attn_probs and dropout_p:
        raise ValueError(
            "`return_attn_probs`: tilefold never stores the probabilities or the dropout mask. For `lse` alone, call "
            "`tilefold.attention` with `return_lse=True`"
        )
    results: Any = attention(  # type: ignore[call-overload]
        *qkv,
        **where,
        dropout_p=dropout_p,
        scale=softmax_scale,
        causal=causal,
        window_size=window_size,
        softcap=softcap,
        alibi_slopes=alibi_slopes,
        deterministic=deterministic,
        return_lse=return_attn_probs,
    )
    return (*results, results[0].new_empty(0)) if return_attn_probs else results


def packed(cu_seqlens_q: Tensor, cu_seqlens_k: Tensor, max_seqlen_q: int, max_seqlen_k: int) -> Keywords:
    return {
        "cu_seqlens_q": cu_seqlens_q,
        "cu_seqlens_k": cu_seqlens_k,
        "max_seqlen_q": max_seqlen_q,
        "max_seqlen_k": max_seqlen_k,
    }


def flash_attn_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Window = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """Attention of `q`, [B, Sq, H, D], over `k` and `v`, [B, Sk, Hkv, D].

    It returns `out`, or `(out, lse, an empty tensor)` with `return_attn_probs`, which dropout does not allow.
    """
    tail = (dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic, return_attn_probs)
    return _with_tail((q, k, v), {}, *tail)


def flash_attn_kvpacked_func(
    q: Tensor,
    kv: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Window = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """`flash_attn_func` with `k` and `v` in one tensor, [B, Sk, 2, Hkv, D]."""
    tail = (dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic, return_attn_probs)
    return _with_tail((q, *split("kv", kv, 2)), {}, *tail)


def flash_attn_qkvpacked_func(
    qkv: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Window = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """`flash_attn_func` with `q`, `k` and `v` in one tensor, [B, S, 3, H, D]."""
    tail = (dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic, return_attn_probs)
    return _with_tail(split("qkv", qkv, 3), {}, *tail)


def flash_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Window = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    block_table: Tensor | None = None,
) -> Any:
    """`flash_attn_func` on packed sequences: `q` is [Tq, H, D], and `k` and `v` are [Tk, Hkv, D].

    With `block_table`, `k` and `v` are pages of any size, [pages, page size, Hkv, D], and there are no gradients.
    """
    tail = (dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic, return_attn_probs)
    where = packed(cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k)
    if block_table is None:
        return _with_tail((q, k, v), where, *tail)
    where |= {"cu_seqlens_k": None, "cache_seqlens": torch.diff(cu_seqlens_k)}
    return _with_tail((q,), where | {"k_cache": k, "v_cache": v, "block_table": block_table}, *tail)


def flash_attn_varlen_kvpacked_func(
    q: Tensor,
    kv: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Window = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """`flash_attn_varlen_func` with `k` and `v` in one tensor, [Tk, 2, Hkv, D]."""
    tail = (dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic, return_attn_probs)
    return _with_tail((q, *split("kv", kv, 2)), packed(cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k), *tail)


def flash_attn_varlen_qkvpacked_func(
    qkv: Tensor,
    cu_seqlens: Tensor,
    max_seqlen: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Window = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """`flash_attn_varlen_func` with `q`, `k` and `v` in one tensor, [T, 3, H, D]."""
    tail = (dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic, return_attn_probs)
    return _with_tail(split("qkv", qkv, 3), packed(cu_seqlens, cu_seqlens, max_seqlen, max_seqlen), *tail)


def flash_attn_with_kvcache(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    k: Tensor | None = None,
    v: Tensor | None = None,
    rotary_cos: Tensor | None = None,
    rotary_sin: Tensor | None = None,
    cache_seqlens: int | Tensor | None = None,
    cache_batch_idx: Tensor | None = None,
    cache_leftpad: Tensor | None = None,
    block_table: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Window = (-1, -1),
    softcap: float = 0.0,
    rotary_interleaved: bool = True,
    alibi_slopes: Tensor | None = None,
    num_splits: int = 0,
    return_softmax_lse: bool = False,
) -> Any:
    """Writes any `k` and `v` into the caches at `cache_seqlens`, and then attends to the caches.

    Pages may have any size. It returns `out`, or `(out, lse)` with `return_softmax_lse`, and has no gradients.
    """
    if not isinstance(cache_seqlens, Tensor):
        cache_seqlens = whole_cache(q, k, k_cache, block_table, None, cache_seqlens)
    if block_table is None and cache_batch_idx is None:
        k_cache, v_cache = first_rows(k_cache, v_cache, cache_seqlens)
    # This is the call of a decoding loop, and `attention`'s keywords would take as long as a kernel launch.
    left, right = window_size
    # fmt: off
    tensors = (
        q, k, v, None, alibi_slopes, None, None, None, k_cache, v_cache,
        cache_seqlens, block_table, cache_batch_idx, cache_leftpad, rotary_cos, rotary_sin,
        None, None, None, None, None, None, None,
    )
    options = (
        softmax_scale, causal, False, left, right, softcap, 0.0, 0, 0, 0,
        rotary_interleaved, False, False, False, False, None, None,
        num_splits, None, None, None, None, None, False,
    )
    # fmt: on
    return attend(tensors, options, return_softmax_lse, None)
