"""The one context-parallel call, on which the others are built."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, Literal

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from .. import _native
from .._attention import Window, _seed
from .._forward import _autocast
from .._operation import _narrowed
from .._ops import ATTEND
from ._execute import Run, program
from ._peers import Group, Peers

Scheme = Literal["ring", "zigzag", "llama3", "ulysses"]
Boundaries = Tensor | Sequence[int]
# How a call describes its documents, and the lists that it does so with.
Documents = tuple[str, list[list[int]]]

_INPUTS = ("q", "k", "v", "alibi_slopes", "sinks")


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    scheme: Scheme = "zigzag",
    group: Group = None,
    cu_seqlens: Boundaries | None = None,
    heads_k_stride: int = 1,
    scale: float | None = None,
    causal: bool = False,
    window_size: Window = (-1, -1),
    softcap: float | None = None,
    alibi_slopes: Tensor | None = None,
    sinks: Tensor | None = None,
    dropout_p: float = 0.0,
    seed: int | None = None,
    deterministic: bool = False,
    return_lse: bool = False,
) -> Any:
    """Attention of this rank's queries to the keys of all ranks. Every rank of the group has to call it alike.

    `tilefold.attention` describes the other arguments. Slopes and sinks must have the same values on every rank, and
    the ranks' gradients of `sinks` add up to the whole. Dropout takes rank 0's seed.

    Args:
        q: This rank's tokens, as `shard` gives them: [B, S, H, D], or [T, H, D] with `cu_seqlens`.
        k: The same tokens, with Hkv heads.
        v: Like `k`, with a last axis of its own.
        scheme: How the tokens are divided, and what travels.
        group: The ranks that share the sequence. The default is all.
        cu_seqlens: Where each document starts in the whole stream, and the last one's end.
        heads_k_stride: How many KV heads "llama3" gathers at a time.

    Returns:
        `out` for this rank's queries, or `(out, lse)` with `return_lse`. Both have gradients.

    Raises:
        ValueError: This rank's call is wrong, or the ranks disagree. A wrong type or dtype is a `TypeError`.
        RuntimeError: Another rank's call is wrong, or a peer was lost.
    """
    out, lse = attend(
        (q, k, v, alibi_slopes, sinks),
        (scheme, heads_k_stride),
        lambda: ("dense", []) if cu_seqlens is None else ("whole", [numbers("cu_seqlens", cu_seqlens)]),
        (scale, causal, window_size, softcap, dropout_p),
        deterministic,
        group,
        seed,
    )
    return (out, lse) if return_lse else out


def numbers(name: str, boundaries: Boundaries) -> list[int]:
    """Boundaries, on the host."""
    found = boundaries.tolist() if isinstance(boundaries, Tensor) else boundaries
    if not isinstance(found, Sequence) or not all(isinstance(number, int) for number in found):
        raise TypeError(f"`{name}`: found {boundaries!r:.80}, expected one axis of integers")
    return list(found)


def attend(*arguments: Any) -> Any:
    """`_attend`, which a compiler has to leave alone since it asks the other ranks for their shapes."""
    return (torch.compiler.disable(_attend) if torch.compiler.is_compiling() else _attend)(*arguments)


def _attend(
    given: tuple[Tensor | None, ...],
    scheme: tuple[str, int],
    documents: Callable[[], Documents],
    options: tuple[float | None, bool, Window, float | None, float],
    deterministic: bool,
    group: Group,
    seed: int | None = None,
) -> Any:
    peers = Peers(group)
    device = peers.device(given[0])
    gather = functools.partial(peers.gather_bytes, device)
    scale, causal, window_size, softcap, dropout_p = options
    try:
        tensors = _prepare(given, peers)
        learns = torch.is_grad_enabled() and any(x is not None and x.requires_grad for x in tensors)
        left, right = window_size
        request = _native.Request(
            scheme,
            documents(),
            [x if x is None else x.detach() for x in tensors],
            (scale, causal, False, left, right, softcap, dropout_p),
            bool(deterministic) or torch.are_deterministic_algorithms_enabled(),
            f"a forward pass {'with' if learns else 'without'} gradients",
        )
        key = _seed(seed, device) if dropout_p else None
    except Exception as error:
        _native.decline(str(error), gather)
        raise
    job = request.agree(gather)
    return _Attend.apply(*tensors, key if key is None else peers.gather(key)[0], job, peers)


def _prepare(given: tuple[Tensor | None, ...], peers: Peers) -> list[Tensor | None]:
    """Casts and checks what only PyTorch knows about."""
    qkv = _autocast((*given[:3], *[None] * (len(ATTEND.names) - 3)))[:3]
    tensors = [x if x is None else _narrowed(name, x) for name, x in zip(_INPUTS, (*qkv, *given[3:]), strict=True)]
    q, slopes = tensors[0], tensors[3]
    if q is None:
        raise TypeError("`q`: found None, expected a tensor")
    if q.device.type not in peers.devices():
        expected = f"one on {' or '.join(peers.devices())}, which this group can send; use NCCL for CUDA"
        raise ValueError(f"`q`: found a tensor on {q.device}, expected {expected}")
    if q.is_cuda and q.dtype == torch.float32:
        raise TypeError("`q`: found dtype torch.float32, expected float16 or bfloat16 on CUDA: use torch.autocast")
    for name, x in zip(_INPUTS, tensors, strict=True):
        if x is not None and x.device != q.device:
            raise ValueError(f"`{name}`: found a tensor on {x.device}, expected one on {q.device}")
    if slopes is not None and slopes.requires_grad and torch.is_grad_enabled():
        raise ValueError("`alibi_slopes` has no gradient; detach it")
    return list(map(_with_rows, tensors))


def _with_rows(x: Tensor | None) -> Tensor | None:
    return x if x is None or not x.ndim or x.stride(-1) == 1 else x.clone(memory_format=torch.contiguous_format)


class _Attend(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> Any:
        *tensors, ctx.job, ctx.peers = inputs
        run = Run(ctx.peers, dict(zip((*_INPUTS, "seed"), tensors, strict=True)))
        out, lse = run.execute(program(ctx.job, ctx.peers.rank, False, False, tensors[0].device))
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*tensors, out, lse)
        return out, lse

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, dout: Tensor | None, dlse: Tensor | None) -> Any:
        inputs = dict(zip((*_INPUTS, "seed", "out", "lse"), ctx.saved_tensors, strict=True))
        out = inputs["out"]
        inputs |= {"dout": torch.zeros_like(out) if dout is None else _with_rows(dout), "dlse": _with_rows(dlse)}
        backward = program(ctx.job, ctx.peers.rank, True, dlse is not None, out.device)
        dq, dk, dv, *dsinks = Run(ctx.peers, inputs).execute(backward)
        return dq, dk, dv, None, dsinks[0] if dsinks else None, None, None, None
