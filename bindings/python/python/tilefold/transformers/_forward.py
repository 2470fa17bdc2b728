"""The attention function that a model's layers call."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from .._attention import Keywords, attention
from .._native import Schedule
from ._mask import USE_ANOTHER, Mask, boundaries_of, require

# Keywords by which some models change what attention computes. Models pass on many others that mean nothing here.
_REFUSED = ("position_bias", "head_mask", "sinks", "indices", "block_indices", "block_table")


def attention_forward(
    module: torch.nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Mask | Tensor | None,
    dropout: float = 0.0,
    scaling: float | None = None,
    sliding_window: int | tuple[int, int] | None = None,
    softcap: float | None = None,
    is_causal: bool | None = None,
    s_aux: Tensor | None = None,
    deterministic: bool | None = None,
    position_ids: Tensor | None = None,
    cu_seq_lens_q: Tensor | None = None,
    cu_seq_lens_k: Tensor | None = None,
    output_attentions: bool | None = False,
    **others: Any,
) -> tuple[Tensor, None]:
    """The attention interface of transformers: [B, H, S, D] tensors in, and [B, S, H, Dv] out."""
    for name in _REFUSED:
        if others.get(name) is not None:
            raise ValueError(
                f"This model passes `{name}` to its attention, which tilefold cannot honour. {USE_ANOTHER}"
            )
    if output_attentions:
        raise ValueError('`output_attentions`: tilefold never stores the weights. Use `attn_implementation="eager"`')
    q, k, v = query.transpose(1, 2), key.transpose(1, 2), value.transpose(1, 2)
    if q.dtype != v.dtype or k.dtype != v.dtype:
        # Norms and rotary tables that are kept in float32, as in adapter training, widen only these two.
        q, k = q.to(v.dtype), k.to(v.dtype)
    if q.shape[0] == 1 and k.shape[0] > 1:
        q = q.expand(k.shape[0], -1, -1, -1)
    shape = (q.shape[0], 1, q.shape[1], k.shape[1])
    if attention_mask is None:
        causal = getattr(module, "is_causal", True) if is_causal is None else is_causal
        window = (sliding_window - 1,) * 2 if isinstance(sliding_window, int) else sliding_window or (-1, -1)
        mask = Mask(shape, causal, (window[0], window[1]))
    elif not isinstance(attention_mask, Mask):
        raise ValueError(f"`attention_mask`: found a ready-made mask, which tilefold cannot honour. {USE_ANOTHER}")
    elif attention_mask.shape != shape:
        raise ValueError(f"`attention_mask`: found one for {attention_mask.shape}, expected {shape}. {USE_ANOTHER}")
    else:
        mask = attention_mask

    scores: Keywords = {
        "scale": scaling,
        "causal": mask.causal,
        "window_size": mask.window,
        "softcap": softcap,
        "sinks": s_aux,
        "dropout_p": dropout,
        "deterministic": bool(deterministic),
        "schedule": None if torch.compiler.is_compiling() else mask.memo.setdefault((), Schedule()),
    }
    trains = dropout or torch.is_grad_enabled() and any(x is not None and x.requires_grad for x in (q, k, v, s_aux))
    if mask.span is not None and not trains and mask.boundaries is None and cu_seq_lens_q is None:
        first, stop = mask.span[0].to(q.device), mask.span[1].to(q.device)
        cache: Keywords = {"k_cache": k, "v_cache": v, "cache_leftpad": first, "cache_seqlens": stop}
        return attention(q, **(cache | scores)), None

    given = (position_ids, cu_seq_lens_q, cu_seq_lens_k)
    if torch.compiler.is_compiling():
        packing = _pack(mask, q.device, *given)
    else:
        call = (q.get_device(), *map(id, given))
        if call not in mask.memo:
            # The tensors are kept, so that no others can take their ids.
            mask.memo[call] = (_pack(mask, q.device, *given), given)
        packing = mask.memo[call][0]
    if packing is None:
        return attention(q, k, v, **scores), None
    queries, keys = packing
    where: Keywords = {"cu_seqlens_q": queries.boundaries, "cu_seqlens_k": keys.boundaries}
    out = attention(queries.gather(q), keys.gather(k), keys.gather(v), **(where | scores))
    return queries.scatter(out).unflatten(0, q.shape[:2]), None


@dataclass
class _Side:
    """The queries or the keys of a batch as packed sequences, with all padding moved behind the last."""

    boundaries: Tensor
    order: Tensor | None = None
    inverse: Tensor | None = None

    def gather(self, tokens: Tensor) -> Tensor:
        return tokens.flatten(0, 1) if self.order is None else tokens.flatten(0, 1).index_select(0, self.order)

    def scatter(self, tokens: Tensor) -> Tensor:
        return tokens if self.inverse is None else tokens.index_select(0, self.inverse)


def _side(boundaries: Tensor, kept: Tensor | None) -> _Side:
    """No shape depends on `kept`'s values, so the host never waits for them."""
    if kept is None:
        return _Side(boundaries.int())
    kept = kept.to(boundaries.device).flatten()
    before = torch.nn.functional.pad(kept.cumsum(0), (1, 0))
    tokens = torch.arange(kept.shape[0], device=kept.device)
    inverse = torch.where(kept, before[:-1], before[-1] + tokens - before[:-1])
    return _Side(before[boundaries].int(), torch.empty_like(tokens).scatter(0, inverse, tokens), inverse)


def _pack(
    mask: Mask, device: torch.device, position_ids: Tensor | None, cu_q: Tensor | None, cu_k: Tensor | None
) -> tuple[_Side, _Side] | None:
    """None for a batch that is dense as it stands."""
    batch, _, queries, keys = mask.shape
    if (cu_q is None) != (cu_k is None):
        raise ValueError("`cu_seq_lens_q` and `cu_seq_lens_k`: found one, expected both or neither")
    documents = mask.boundaries
    if documents is None and cu_q is None and position_ids is not None:
        documents = _restarts(mask, position_ids)
    if documents is None and cu_q is None and mask.valid is None:
        return None
    sides = []
    for given, length, kept in ((cu_q, queries, mask.active), (cu_k, keys, mask.valid)):
        known = [x.to(device, torch.int32) for x in (documents, given) if x is not None]
        known = known or [torch.arange(batch + 1, device=device) * length]
        sides.append(_side(known[0] if len(known) == 1 else torch.cat(known).sort().values, kept))
    return sides[0], sides[1]


def _restarts(mask: Mask, position_ids: Tensor) -> Tensor | None:
    """The documents that start where `position_ids` goes back to its first and least value, as under flash-attn.

    transformers leaves these out of the mask when there is a cache, which is the default, or an `attention_mask`.
    """
    batch, _, queries, keys = mask.shape
    is_text = position_ids.ndim == 2 and position_ids.shape[1] == queries == keys > 1 and (mask.causal or batch == 1)
    if not is_text or mask.valid is not None and not torch.compiler.is_compiling():
        return None
    least = position_ids.amin(1, keepdim=True)
    starts = ((position_ids[:, 1:] == least) & (position_ids[:, :1] == least)).expand(batch, -1)
    if not torch.compiler.is_compiling():
        return boundaries_of(starts)
    # Their number would break the graph in every layer.
    is_packed = starts.any() if mask.valid is None else starts.any() & mask.valid.all()
    require(~is_packed, "To compile on packed documents, pass `use_cache=False` and no `attention_mask`")
    return None
