"""The functions of flash-attn 3. `tilefold.attention` describes the arguments.

These are refused unless they have their defaults: `rotary_seqlens`, `sm_margin`, and descale factors without an 8-bit
cache. So is `pack_gqa=False`, since query heads always share their KV head's tile.
"""

from typing import Any

import torch
from torch import Tensor

from ._attention import Keywords, Window, attention
from ._flash_attn import first_rows, packed, split, whole_cache
from ._native import Schedule
from ._qv import cached_qv, with_qv
from ._states import merge

__all__ = [
    "flash_attn_combine",
    "flash_attn_func",
    "flash_attn_qkvpacked_func",
    "flash_attn_varlen_func",
    "flash_attn_with_kvcache",
]


def _refuse_tuning(pack_gqa: bool | None, sm_margin: int) -> None:
    if pack_gqa is not None and not pack_gqa:
        raise ValueError("`pack_gqa`: found False, expected None or True: tilefold always packs the heads of a group")
    if sm_margin:
        raise ValueError(f"`sm_margin`: found {sm_margin}, expected 0: tilefold cannot leave multiprocessors free")


def _refuse_descales(*descales: Tensor | None) -> None:
    for name, descale in zip(("q_descale", "k_descale", "v_descale"), descales, strict=True):
        if descale is not None:
            raise ValueError(f"`{name}`: found a tensor, expected None: only 8-bit caches have scales")


def flash_attn_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    softmax_scale: float | None = None,
    causal: bool = False,
    qv: Tensor | None = None,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    window_size: Window = (-1, -1),
    attention_chunk: int = 0,
    softcap: float = 0.0,
    num_splits: int = 1,
    pack_gqa: bool | None = None,
    deterministic: bool = False,
    sm_margin: int = 0,
    return_attn_probs: bool = False,
) -> Any:
    """Attention of `q`, [B, Sq, H, D], over `k` and `v`. It returns `out`, or `(out, lse)` with `return_attn_probs`."""
    _refuse_tuning(pack_gqa, sm_margin)
    _refuse_descales(q_descale, k_descale, v_descale)
    scores = _scores(softmax_scale, causal, window_size, attention_chunk, softcap, num_splits, deterministic)
    return attention(*with_qv(q, k, v, qv), return_lse=return_attn_probs, **scores)


def _scores(
    scale: float | None,
    causal: bool,
    window_size: Window,
    chunk: int,
    softcap: float,
    num_splits: int,
    deterministic: bool,
) -> Keywords:
    return {
        "scale": scale,
        "causal": causal,
        "window_size": window_size,
        "chunk": chunk or None,
        "softcap": softcap,
        "num_splits": num_splits,
        "deterministic": deterministic,
    }


def flash_attn_qkvpacked_func(
    qkv: Tensor,
    softmax_scale: float | None = None,
    causal: bool = False,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    window_size: Window = (-1, -1),
    attention_chunk: int = 0,
    softcap: float = 0.0,
    deterministic: bool = False,
    num_heads_q: int | None = None,
    sm_margin: int = 0,
    return_attn_probs: bool = False,
) -> Any:
    """`flash_attn_func` on one tensor: [B, S, 3, H, D], or [B, S, H + 2 Hkv, D] with H in `num_heads_q`."""
    _refuse_tuning(None, sm_margin)
    _refuse_descales(q_descale, k_descale, v_descale)
    if num_heads_q is not None and isinstance(qkv, Tensor) and qkv.ndim == 4:
        kv_heads, odd = divmod(qkv.shape[2] - num_heads_q, 2)
        if odd or min(kv_heads, num_heads_q) < 1:
            raise ValueError(f"`num_heads_q`: found {num_heads_q}, expected H such that H + 2 Hkv is {qkv.shape[2]}")
        q, k, v = qkv.split([num_heads_q, kv_heads, kv_heads], dim=2)
    else:
        q, k, v = split("qkv", qkv, 3)
        if num_heads_q is not None and num_heads_q != q.shape[-2]:
            raise ValueError(f"`num_heads_q`: found {num_heads_q}, expected the {q.shape[-2]} heads of `qkv`")
    scores = _scores(softmax_scale, causal, window_size, attention_chunk, softcap, 1, deterministic)
    return attention(q, k, v, return_lse=return_attn_probs, **scores)


def flash_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    seqused_q: Tensor | None = None,
    seqused_k: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    qv: Tensor | None = None,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    window_size: Window = (-1, -1),
    attention_chunk: int = 0,
    softcap: float = 0.0,
    num_splits: int = 1,
    pack_gqa: bool | None = None,
    deterministic: bool = False,
    sm_margin: int = 0,
    return_attn_probs: bool = False,
) -> Any:
    """`flash_attn_func` on packed sequences: `q` is [Tq, H, D], and `k` and `v` are [Tk, Hkv, D].

    `seqused_q` and `seqused_k`, [B], keep only the first tokens of each sequence. The other rows of `out` are 0.
    """
    _refuse_tuning(pack_gqa, sm_margin)
    _refuse_descales(q_descale, k_descale, v_descale)
    if seqused_q is not None or seqused_k is not None:
        # Each sequence becomes three: its used tokens, its other queries with no keys, and its other keys.
        q_start, q_used, q_end = _marks("seqused_q", cu_seqlens_q, seqused_q)
        k_start, k_used, _ = _marks("seqused_k", cu_seqlens_k, seqused_k)
        cu_seqlens_q = torch.cat([torch.stack([q_start, q_used, q_end], 1).flatten(), cu_seqlens_q[-1:]])
        cu_seqlens_k = torch.cat([torch.stack([k_start, k_used, k_used], 1).flatten(), cu_seqlens_k[-1:]])
    where = packed(cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k)
    scores = _scores(softmax_scale, causal, window_size, attention_chunk, softcap, num_splits, deterministic)
    return attention(*with_qv(q, k, v, qv), return_lse=return_attn_probs, **(where | scores))


def _marks(name: str, boundaries: Tensor, used: Tensor | None) -> tuple[Tensor, Tensor, Tensor]:
    """Where each sequence starts, where its used tokens end, and where it ends."""
    start, end = boundaries[:-1], boundaries[1:]
    if used is not None and (used.shape != start.shape or used.device != start.device):
        found, expected = (f"shape {list(x.shape)} on {x.device}" for x in (used, start))
        raise ValueError(f"`{name}`: found {found}, expected {expected}")
    return start, end if used is None else start + used, end


def _widened(queries: Tensor) -> Tensor:
    """bfloat16 holds 8-bit queries exactly, and is the dtype of flash-attn's result for them."""
    return queries.bfloat16() if isinstance(queries, Tensor) and queries.dtype == torch.float8_e4m3fn else queries


def _key_scale(k: Tensor | None, k_cache: Tensor, *descales: Tensor | None) -> Tensor | None:
    """The queries' factor joins that of the keys."""
    q_descale, k_descale, _ = descales
    if isinstance(k_cache, Tensor) and k_cache.element_size() != 1:
        _refuse_descales(*descales)
    if q_descale is not None:
        if k is not None:
            raise ValueError("`q_descale`: found a tensor beside `k`, expected None, or keys that are already cached")
        k_descale = q_descale if k_descale is None else q_descale * k_descale
    return k_descale


def flash_attn_with_kvcache(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    k: Tensor | None = None,
    v: Tensor | None = None,
    qv: Tensor | None = None,
    rotary_cos: Tensor | None = None,
    rotary_sin: Tensor | None = None,
    cache_seqlens: int | Tensor | None = None,
    cache_batch_idx: Tensor | None = None,
    cache_leftpad: Tensor | None = None,
    page_table: Tensor | None = None,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k_new: Tensor | None = None,
    max_seqlen_q: int | None = None,
    rotary_seqlens: Tensor | None = None,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Window = (-1, -1),
    attention_chunk: int = 0,
    softcap: float = 0.0,
    rotary_interleaved: bool = True,
    scheduler_metadata: Schedule | None = None,
    num_splits: int = 0,
    pack_gqa: bool | None = None,
    sm_margin: int = 0,
    return_softmax_lse: bool = False,
) -> Any:
    """Writes any `k` and `v` into the caches at `cache_seqlens`, and then attends to the caches.

    The caches may be 8-bit, with descale factors of [B, Hkv], and `k` and `v` are then quantised. `qv` needs caches
    that are neighbouring columns of one tensor. `scheduler_metadata` is a `tilefold.Schedule`.

    It returns `out`, or `(out, lse)` with `return_softmax_lse`.
    """
    _refuse_tuning(pack_gqa, sm_margin)
    if rotary_seqlens is not None:
        raise ValueError("`rotary_seqlens`: found a tensor, expected None: rotary positions follow `cache_seqlens`")
    if not (scheduler_metadata is None or isinstance(scheduler_metadata, Schedule)):
        found = type(scheduler_metadata).__name__
        raise TypeError(f"`scheduler_metadata`: found {found}, expected None or a `tilefold.Schedule`")
    if not isinstance(cache_seqlens, Tensor):
        cache_seqlens = whole_cache(q, k, k_cache, page_table, cu_seqlens_q, cache_seqlens)
    if page_table is None and cache_batch_idx is None:
        k_cache, v_cache = first_rows(k_cache, v_cache, cache_seqlens)
    if q_descale is not None or k_descale is not None or v_descale is not None:
        k_descale = _key_scale(k, k_cache, q_descale, k_descale, v_descale)
    q, latent = _widened(q), None
    if qv is not None:
        caches: Keywords = {"k_cache": k_cache, "v_cache": v_cache, "k_scale": k_descale, "v_scale": v_descale}
        q, k, v, joined = cached_qv(q, _widened(qv), k, v, caches, rotary_cos is not None)
        k_cache, v_cache, v_descale, latent = map(joined.get, ("k_cache", "v_cache", "v_scale", "latent"))
    return attention(
        q,
        k,
        v,
        k_cache=k_cache,
        v_cache=v_cache,
        k_scale=k_descale,
        v_scale=v_descale,
        latent=latent,
        chunk=attention_chunk or None,
        rotary_cos=rotary_cos,
        rotary_sin=rotary_sin,
        cache_seqlens=cache_seqlens,
        cache_batch_idx=cache_batch_idx,
        cache_leftpad=cache_leftpad,
        block_table=page_table,
        cu_seqlens_q=cu_seqlens_q,
        cu_seqlens_k=cu_seqlens_k_new,
        max_seqlen_q=max_seqlen_q,
        scale=softmax_scale,
        causal=causal,
        window_size=window_size,
        softcap=softcap,
        rotary_interleaved=rotary_interleaved,
        schedule=scheduler_metadata,
        num_splits=num_splits,
        return_lse=return_softmax_lse,
    )


def flash_attn_combine(
    out_partial: Tensor, lse_partial: Tensor, out: Tensor | None = None, out_dtype: torch.dtype | None = None
) -> tuple[Tensor, Tensor]:
    """Merges results over disjoint sets of keys: [parts, B, S, H, D] and [parts, B, S, H].

    It returns `out`, [B, S, H, D], in `out_dtype` or else that of the parts, and `lse`, [B, S, H].
    """
    if out_partial.ndim != 5 or lse_partial.shape != out_partial.shape[:4] or not out_partial.shape[0]:
        found = f"shapes {list(out_partial.shape)} and {list(lse_partial.shape)}"
        raise ValueError(f"`out_partial`, `lse_partial`: found {found}, expected [parts, B, S, H, D], [parts, B, S, H]")
    dtype, shape = out_dtype or out_partial.dtype, out_partial.shape[1:]
    if out is not None and (out.shape != shape or out.dtype != dtype):
        raise ValueError(f"`out`: found {out.dtype} {list(out.shape)}, expected {dtype} {list(shape)}")
    total, lse = out_partial[0].to(torch.float32, copy=True), lse_partial[0].mT.clone()
    for part in range(1, out_partial.shape[0]):
        total, lse = merge(total, lse, out_partial[part], lse_partial[part].mT)
    return total.to(dtype) if out is None else out.copy_(total), lse.mT
