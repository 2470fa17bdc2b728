"""The attention function that a model's layers call."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from .._attention import Keywords, attention
from .._native import Schedule
from ._mask import USE_ANOTHER, Mask, boundaries_of, require, same_document

# Keywords by which some models change what attention computes. Models pass on many others that mean nothing here.
_REFUSED = ("head_mask", "sinks", "indices", "block_indices", "block_table")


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
    position_bias: Tensor | None = None,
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
    scores: Keywords = {
        "scale": scaling,
        "softcap": softcap,
        "sinks": s_aux,
        "bias": position_bias,
        "dropout_p": dropout,
        "deterministic": bool(deterministic),
    }
    shape = (q.shape[0], 1, q.shape[1], k.shape[1])
    if attention_mask is None:
        causal = getattr(module, "is_causal", True) if is_causal is None else is_causal
        window = (sliding_window - 1,) * 2 if isinstance(sliding_window, int) else sliding_window or (-1, -1)
        mask = Mask(shape, causal, (window[0], window[1]))
    elif not isinstance(attention_mask, Mask):
        return attention(q, k, v, **(scores | _ready_made(attention_mask, position_bias))), None
    elif attention_mask.shape != shape:
        raise ValueError(f"`attention_mask`: found one for {attention_mask.shape}, expected {shape}. {USE_ANOTHER}")
    else:
        mask = attention_mask

    if not torch.compiler.is_compiling():
        scores["schedule"] = mask.memo.setdefault((), Schedule())
    rule: Keywords = {
        "causal": mask.causal,
        "window_size": mask.window,
        "chunk": mask.chunk,
        "prefix_lens": mask.prefix,
    }
    learned = (q, k, v, s_aux, position_bias)
    trains = dropout or torch.is_grad_enabled() and any(x is not None and x.requires_grad for x in learned)
    if mask.prefix is not None:
        rule["prefix_lens"] = mask.prefix.to(q.device)
    if mask.span is not None and not trains and mask.boundaries is None and cu_seq_lens_q is None:
        first, stop = mask.span[0].to(q.device), mask.span[1].to(q.device)
        cache: Keywords = {"k_cache": k, "v_cache": v, "cache_leftpad": first, "cache_seqlens": stop}
        return attention(q, **(cache | rule | scores)), None

    if (cu_seq_lens_q is None) != (cu_seq_lens_k is None):
        raise ValueError("`cu_seq_lens_q` and `cu_seq_lens_k`: found one, expected both or neither")
    # A bias belongs to the tokens' places, so under one they stay where they are.
    moves = mask.is_packable and position_bias is None
    given = (position_ids, cu_seq_lens_q, cu_seq_lens_k)
    if torch.compiler.is_compiling():
        layout = _arrange(mask, moves, q.device, *given)
    else:
        call = (q.get_device(), moves, *map(id, given))
        if call not in mask.memo:
            # The tensors are kept, so that no others can take their ids.
            mask.memo[call] = (_arrange(mask, moves, q.device, *given), given)
        layout = mask.memo[call][0]
    if isinstance(layout, dict):
        return attention(q, k, v, **(rule | scores | layout)), None
    queries, keys = layout
    where: Keywords = {"cu_seqlens_q": queries.boundaries, "cu_seqlens_k": keys.boundaries}
    out = attention(queries.gather(q), keys.gather(k), keys.gather(v), **(where | rule | scores))
    return queries.scatter(out).unflatten(0, q.shape[:2]), None


def _ready_made(mask: Tensor, bias: Tensor | None) -> Keywords:
    """Such a mask is the whole pattern, causality included."""
    if not isinstance(mask, Tensor) or not (mask.dtype == torch.bool or mask.is_floating_point()):
        found = f"dtype {mask.dtype}" if isinstance(mask, Tensor) else type(mask).__name__
        raise TypeError(f"`attention_mask`: found {found}, expected a tensor of booleans, or of floats to add")
    return {"mask": mask} if mask.dtype == torch.bool else {"bias": mask if bias is None else bias + mask}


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


def _arrange(
    mask: Mask, moves: bool, device: torch.device, position_ids: Tensor | None, cu_q: Tensor | None, cu_k: Tensor | None
) -> tuple[_Side, _Side] | Keywords:
    """The batch as packed sequences, or the keywords under which it is dense as it stands."""
    batch, _, queries, keys = mask.shape
    documents = mask.boundaries
    if documents is None and cu_q is None and position_ids is not None:
        documents = _restarts(mask, position_ids)
    is_split = documents is not None or cu_q is not None
    # A prefix is a row's, and not a document's.
    if not moves or is_split and mask.prefix is not None:
        if cu_q is not None and cu_k is not None:
            message = f"With this mask or bias, `cu_seq_lens_q` and `cu_seq_lens_k` must be equal. {USE_ANOTHER}"
            is_alike = queries == keys and cu_q.shape == cu_k.shape
            require((cu_q == cu_k).all() if is_alike else cu_q.new_zeros((), dtype=torch.bool), message)
        return _in_place(mask, _joined(device, documents, cu_q), device)
    if not is_split and mask.valid is None:
        return {}
    sides = []
    for given, length, kept in ((cu_q, queries, mask.active), (cu_k, keys, mask.valid)):
        known = _joined(device, documents, given)
        sides.append(_side(torch.arange(batch + 1, device=device) * length if known is None else known, kept))
    return sides[0], sides[1]


def _joined(device: torch.device, *boundaries: Tensor | None) -> Tensor | None:
    known = [x.to(device, torch.int32) for x in boundaries if x is not None]
    return None if not known else known[0] if len(known) == 1 else torch.cat(known).sort().values


def _in_place(mask: Mask, boundaries: Tensor | None, device: torch.device) -> Keywords:
    """Hides padding and other documents with a boolean mask, and keeps the rule beside it where that still holds."""
    batch, _, queries, _ = mask.shape
    seen = None if mask.valid is None else mask.valid.to(device)[:, None, None]
    counts_from_padding = seen is not None and (mask.chunk is not None or mask.prefix is not None)
    keywords: Keywords = {}
    if mask.entries is not None or mask.end is not None or counts_from_padding:
        keywords = {"causal": False, "window_size": (None, None), "chunk": None, "prefix_lens": None}
        if mask.entries is not None:
            seen = mask.entries.to(device)
        else:
            rule = mask.rule(0, queries, None, device)
            seen = rule if seen is None else seen & rule
    if boundaries is not None:
        tokens = torch.arange(batch * queries, device=device, dtype=torch.int32).view(batch, queries)
        together = same_document(torch.bucketize(tokens, boundaries, right=True), 0, queries)
        seen = together if seen is None else seen & together
    keywords["mask"] = seen
    return keywords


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
