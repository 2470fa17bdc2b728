"""PyTorch's own signature."""

import torch
from torch import Tensor

from ._attention import Keywords, attention


def scaled_dot_product_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """`torch.nn.functional.scaled_dot_product_attention`, on [..., heads, tokens, head dimension] tensors.

    Leading axes broadcast, and `is_causal` puts the first query at the first key. `attn_mask` holds booleans that are
    true where a key is seen, or floats to add to the scores. A row that is all the dtype's minimum comes out as 0.
    """
    for name, tensor in (("query", query), ("key", key), ("value", value)):
        if not isinstance(tensor, Tensor):
            raise TypeError(f"`{name}`: found {type(tensor).__name__}, expected a tensor")
        if tensor.ndim < 2:
            raise ValueError(f"`{name}`: found shape {list(tensor.shape)}, expected [..., tokens, head dimension]")
    heads_agree = query.ndim == 4 and key.shape[:-2] == value.shape[:-2] and key.ndim == 4
    if heads_agree and query.shape[0] == key.shape[0] and (enable_gqa or query.shape[1] == key.shape[1]):
        return _attend(query, key, value, dropout_p, is_causal, scale, attn_mask, query.shape[:-2])

    tensors = (query, key, value)
    axes = max([x.ndim for x in tensors])
    q, k, v = [x[(None,) * (max(axes, 3) - x.ndim)] for x in tensors]
    try:
        batch = torch.broadcast_shapes(q.shape[:-3], k.shape[:-3], v.shape[:-3])
        kv_heads = torch.broadcast_shapes(k.shape[-3:-2], v.shape[-3:-2])
        heads = q.shape[-3:-2] if enable_gqa else torch.broadcast_shapes(q.shape[-3:-2], kv_heads)
    except RuntimeError as error:
        found = ", ".join(str(list(x.shape)) for x in tensors)
        expected = "leading axes that broadcast; for fewer key heads than query heads, pass `enable_gqa=True`"
        raise ValueError(f"`query`, `key` and `value`: found shapes {found}, expected {expected}") from error
    q, k, v = [
        x.expand(*batch, *count, -1, -1)[None].flatten(0, -4) for x, count in ((q, heads), (k, kv_heads), (v, kv_heads))
    ]
    out = _attend(q, k, v, dropout_p, is_causal, scale, attn_mask, (*batch, *heads) if axes > 2 else ())
    return out.reshape((*batch, *out.shape[1:])[-axes:])


def _attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dropout_p: float,
    causal: bool,
    scale: float | None,
    mask: Tensor | None,
    leading: tuple[int, ...],
) -> Tensor:
    """`leading` are the caller's axes, which have been flattened into the batch and the heads."""
    q, k, v = q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2)
    if mask is None:
        out = attention(q, k, v, scale=scale, causal=causal, alignment="top_left", dropout_p=dropout_p)
    else:
        keywords: Keywords = {"scale": scale, "causal": causal, "alignment": "top_left", "dropout_p": dropout_p}
        out = attention(q, k, v, **(keywords | _masking(mask, causal, (*leading, q.shape[1], k.shape[1]))))
    return out.transpose(1, 2)


def _masking(mask: Tensor, causal: bool, scores: tuple[int, ...]) -> Keywords:
    if not isinstance(mask, Tensor):
        raise TypeError(f"`attn_mask`: found {type(mask).__name__}, expected a tensor")
    if hasattr(mask, "variant"):
        # A `torch.nn.attention.bias.CausalBias`, whose elements mean nothing. Importing that module takes seconds.
        if causal:
            raise ValueError("`is_causal`: found True beside a `CausalBias`, expected only one of the two")
        return {"causal": True, "alignment": "top_left" if mask.variant.name == "UPPER_LEFT" else "bottom_right"}
    if not (mask.dtype == torch.bool or mask.is_floating_point()):
        raise TypeError(f"`attn_mask`: found dtype {mask.dtype}, expected booleans or floats")
    pairs = zip(mask.shape[::-1], scores[::-1], strict=False)
    if mask.ndim > len(scores) or any(own != 1 and own != wanted for own, wanted in pairs):
        raise ValueError(f"`attn_mask`: found shape {list(mask.shape)}, expected one that broadcasts to {list(scores)}")
    if mask.ndim > 3:
        is_shared = all(length == 1 for length in mask.shape[:-3])
        mask = (mask if is_shared else mask.expand(*scores[:-3], -1, -1, -1)).flatten(0, -4)
    return {"mask": mask} if mask.dtype == torch.bool else {"bias": mask}
