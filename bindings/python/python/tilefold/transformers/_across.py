"""The attention and mask functions of a model that is divided among ranks."""

from collections.abc import Callable
from dataclasses import dataclass
from types import FunctionType
from typing import Any

import torch
from torch import Tensor
from transformers import masking_utils

from ..distributed import attention
from ._switch import NAME

# Keywords by which some models change what attention computes.
_REFUSED = ("position_bias", "head_mask", "sinks", "indices", "block_indices", "block_table", "output_attentions")
_ONLY_CAUSAL = "Across ranks, a model's mask can only be causal, with or without a sliding window"


@dataclass
class Causal:
    """Travels through a model in place of a mask. It is no tensor, so a layer that tries to use it fails."""

    sliding_window: int | None


def describe_mask(mask_function: Callable[..., Any], local_size: int | None = None, **_: Any) -> Causal:
    """The mask interface of transformers. A rank cannot try a mask on all indices, so it takes only those it knows."""
    if mask_function is masking_utils.causal_mask_function:
        return Causal(None)
    if local_size is not None and _is_same(
        mask_function, masking_utils.sliding_window_causal_mask_function(local_size)
    ):
        return Causal(local_size)
    raise ValueError(_ONLY_CAUSAL)


def _is_same(a: object, b: object) -> bool:
    """Whether two closures have the same code over the same numbers."""
    if isinstance(a, FunctionType) and isinstance(b, FunctionType):
        cells = [tuple(cell.cell_contents for cell in function.__closure__ or ()) for function in (a, b)]
        return a.__code__ is b.__code__ and _is_same(*cells)
    if isinstance(a, tuple) and isinstance(b, tuple):
        return len(a) == len(b) and all(map(_is_same, a, b))
    return a is b or isinstance(a, int) and isinstance(b, int) and a == b


def attention_forward(
    module: torch.nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: object,
    dropout: float = 0.0,
    scaling: float | None = None,
    **others: Any,
) -> tuple[Tensor, None]:
    """The attention interface of transformers: [B, H, S, D] tensors in, and [B, S, H, Dv] out."""
    if (split := others.get(NAME)) is None:
        raise ValueError(
            "This attention layer was not told its process group. Call `tilefold.transformers.enable_context_parallel`"
            "; if you did, this model does not pass keywords on to its layers, and cannot be divided among ranks"
        )
    for name in _REFUSED:
        if others.get(name) is not None and others[name] is not False:
            raise ValueError(f"This model passes `{name}` to its attention, which cannot be honoured across ranks")
    if not isinstance(attention_mask, Causal):
        raise ValueError(_ONLY_CAUSAL)  # noqa: TRY004
    # Norms and rotary tables that are kept in float32 widen only the queries and keys.
    q, k, v = (x.transpose(1, 2).to(value.dtype) for x in (query, key, value))
    rows, window = q.shape[:2], attention_mask.sliding_window
    if split.cu_seqlens is not None:
        q, k, v = (x.flatten(0, 1) for x in (q, k, v))
    out = attention(
        q,
        k,
        v,
        scheme=split.scheme,
        group=split.group,
        cu_seqlens=split.cu_seqlens,
        heads_k_stride=split.heads_k_stride,
        scale=scaling,
        causal=True,
        window_size=(-1 if window is None else window - 1, -1),
        softcap=others.get("softcap"),
        sinks=others.get("s_aux"),
        dropout_p=dropout,
        deterministic=bool(others.get("deterministic")),
    )
    split.layers += 1
    return out.view(*rows, *out.shape[-2:]), None
