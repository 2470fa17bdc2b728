"""The one attention call, on which every other interface is built."""

from typing import TYPE_CHECKING, Literal, TypedDict, overload

import torch
from torch import Tensor

from ._forward import attend
from ._native import Schedule

if TYPE_CHECKING:
    from typing_extensions import Unpack

Window = tuple[int | None, int | None]

_TOP_LEFT = {"bottom_right": False, "top_left": True}


class Keywords(TypedDict, total=False):
    """The keywords of `attention`, but for `return_lse`."""

    scale: float | None
    causal: bool
    alignment: Literal["bottom_right", "top_left"]
    window_size: Window
    softcap: float | None
    alibi_slopes: Tensor | None
    sinks: Tensor | None
    dropout_p: float
    seed: int | None
    cu_seqlens_q: Tensor | None
    cu_seqlens_k: Tensor | None
    max_seqlen_q: int | None
    max_seqlen_k: int | None
    k_cache: Tensor | None
    v_cache: Tensor | None
    cache_seqlens: Tensor | None
    block_table: Tensor | None
    cache_batch_idx: Tensor | None
    cache_leftpad: Tensor | None
    rotary_cos: Tensor | None
    rotary_sin: Tensor | None
    rotary_interleaved: bool
    schedule: Schedule | None
    shared_prefix: bool
    batch_invariant: bool
    deterministic: bool
    offsets: tuple[int, int, int]
    f32_output: bool
    num_splits: int
    kernels: str | None
    tile: str | None


@overload
def attention(
    q: Tensor,
    k: Tensor | None = None,
    v: Tensor | None = None,
    *,
    return_lse: Literal[False] = False,
    **keywords: "Unpack[Keywords]",
) -> Tensor: ...
@overload
def attention(
    q: Tensor,
    k: Tensor | None = None,
    v: Tensor | None = None,
    *,
    return_lse: Literal[True],
    **keywords: "Unpack[Keywords]",
) -> tuple[Tensor, Tensor]: ...
@overload
def attention(
    q: Tensor, k: Tensor | None = None, v: Tensor | None = None, *, return_lse: bool, **keywords: "Unpack[Keywords]"
) -> Tensor | tuple[Tensor, Tensor]: ...
def attention(
    q: Tensor,
    k: Tensor | None = None,
    v: Tensor | None = None,
    *,
    scale: float | None = None,
    causal: bool = False,
    alignment: Literal["bottom_right", "top_left"] = "bottom_right",
    window_size: Window = (-1, -1),
    softcap: float | None = None,
    alibi_slopes: Tensor | None = None,
    sinks: Tensor | None = None,
    dropout_p: float = 0.0,
    seed: int | None = None,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k: Tensor | None = None,
    max_seqlen_q: int | None = None,
    max_seqlen_k: int | None = None,
    k_cache: Tensor | None = None,
    v_cache: Tensor | None = None,
    cache_seqlens: Tensor | None = None,
    block_table: Tensor | None = None,
    cache_batch_idx: Tensor | None = None,
    cache_leftpad: Tensor | None = None,
    rotary_cos: Tensor | None = None,
    rotary_sin: Tensor | None = None,
    rotary_interleaved: bool = False,
    schedule: Schedule | None = None,
    shared_prefix: bool = False,
    batch_invariant: bool = False,
    deterministic: bool = False,
    offsets: tuple[int, int, int] = (0, 0, 0),
    f32_output: bool = False,
    num_splits: int = 0,
    kernels: str | None = None,
    tile: str | None = None,
    return_lse: bool = False,
) -> Tensor | tuple[Tensor, Tensor]:
    """Exact attention over dense, packed or cached keys.

    Args:
        q: [B, Sq, H, D], or [Tq, H, D] with `cu_seqlens_q`. Any strides.
        k: [B, Sk, Hkv, D] or [Tk, Hkv, D], where Hkv divides H. With a cache, new keys to append to it first.
        v: Like `k`, with a last axis Dv of its own.
        scale: What multiplies q·k. The default is D ** -0.5.
        causal: Whether a query sees no key after its own position.
        alignment: Whether the last query stands at the last key, as in flash-attn, or the first at the first, as in
            PyTorch.
        window_size: How many keys a query sees to its (left, right). -1 or None is unbounded.
        softcap: A cap c that turns each score s into c * tanh(s / c). 0 is none.
        alibi_slopes: [H] or [B, H]. Each score loses its slope times its distance.
        sinks: [H]. One logit for each head that joins the softmax's denominator. It has a gradient.
        dropout_p: The chance that a probability is dropped.
        seed: The dropout mask's key. By default it is drawn from PyTorch's generator for `q`'s device.
        cu_seqlens_q: [B + 1]. Where each packed sequence's queries start, and the last one's end.
        cu_seqlens_k: The same for packed keys. New tokens follow `cu_seqlens_q` without it.
        max_seqlen_q: The most queries in a packed sequence. It guides planning; a wrong value only costs time.
        max_seqlen_k: The same for keys, cached ones too.
        k_cache: [pages, page size, Hkv, D] with `block_table`, else [rows, capacity, Hkv, D].
        v_cache: Like `k_cache`, with Dv.
        cache_seqlens: [B]. The tokens in each cache before `k`, left padding included. It is not changed.
        block_table: [B, most pages]. Each sequence's pages, in order.
        cache_batch_idx: [B]. Each sequence's row of the cache, or of the block table.
        cache_leftpad: [B]. Each sequence's first valid slot.
        rotary_cos: [positions, rotary dimension / 2]. With `rotary_sin`, it turns the queries and the appended keys.
        rotary_sin: Like `rotary_cos`.
        rotary_interleaved: Whether the pairs are (2t, 2t + 1), and not (t, t + rotary dimension / 2).
        schedule: A `Schedule` that the layers of one step share, so that the lengths and pages are read once.
        shared_prefix: Whether to read once the pages that neighbouring sequences start with.
        batch_invariant: Whether a token's bits must depend neither on its batch nor on how its prompt was chunked.
        deterministic: Whether the backward pass must give the same bits every time.
            `torch.use_deterministic_algorithms` also turns it on.
        offsets: This call's first (query, key, head) in a larger one, for masks, ALiBi and dropout.
        f32_output: Whether `out` is float32.
        num_splits: Into how many parts to split each sequence's keys. 0 lets the planner pick.
        kernels: A kernel family to force: "mma" or "hopper" on CUDA, or "core" or "matrix", which run on wgpu whatever
            the tensors' device.
        tile: A tile shape to force, for tuning.
        return_lse: Whether to return `lse` too.

    Returns:
        `out`, which is [B, Sq, H, Dv] or [Tq, H, Dv]. With `return_lse`, also the natural log of each softmax's
        denominator, in float32 [B, H, Sq] or [H, Tq]. A row that sees no key has an `out` of 0 and an `lse` of -inf.
        Both have gradients, unless there is a cache.

    Raises:
        TypeError: A tensor's dtype or an option's type is wrong. That includes float32 on CUDA outside autocast.
        ValueError: Anything else is wrong or past a limit. Nothing has been written.
    """
    if alignment not in _TOP_LEFT:
        raise ValueError(f'`alignment`: found {alignment!r}, expected "bottom_right" or "top_left"')
    try:
        (left, right), (first_query, first_key, first_head) = window_size, offsets
    except (TypeError, ValueError) as error:
        found = f"{window_size!r} and {offsets!r}"
        raise TypeError(f"`window_size` and `offsets`: found {found}, expected 2 and 3 numbers") from error
    key = _seed(seed, q.device) if dropout_p and isinstance(q, Tensor) else None
    # fmt: off
    tensors = (
        q, k, v, sinks, alibi_slopes, key, cu_seqlens_q, cu_seqlens_k, k_cache, v_cache,
        cache_seqlens, block_table, cache_batch_idx, cache_leftpad, rotary_cos, rotary_sin,
    )
    options = (
        scale, causal, _TOP_LEFT[alignment], left, right, softcap, dropout_p, first_query, first_key, first_head,
        rotary_interleaved, f32_output, batch_invariant, deterministic, shared_prefix, max_seqlen_q, max_seqlen_k,
        num_splits, kernels, tile,
    )
    # fmt: on
    return attend(tensors, options, return_lse, schedule)


def _seed(seed: int | None, device: torch.device) -> Tensor:
    """The kernels read it on the device, so that each replay of a CUDA graph draws a new one."""
    if seed is None:
        return torch.randint(2**62, (), dtype=torch.int64, device=device)
    if not isinstance(seed, int):
        raise TypeError(f"`seed`: found {type(seed).__name__}, expected an int")
    return torch.full((), (seed + 2**63) % 2**64 - 2**63, dtype=torch.int64, device=device)
