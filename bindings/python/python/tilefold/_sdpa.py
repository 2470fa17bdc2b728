"""PyTorch's own signature."""

import torch
from torch import Tensor

from ._attention import attention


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

    Leading axes broadcast, and `is_causal` puts the first query at the first key. `attn_mask` is refused.
    """
    if attn_mask is not None:
        raise ValueError(
            "`attn_mask`: found a mask, expected None: tilefold takes no mask tensors. Use `is_causal`, or "
            "`tilefold.attention` with `window_size`, `cu_seqlens_q` and `cu_seqlens_k`, or `cache_seqlens`"
        )
    for name, tensor in (("query", query), ("key", key), ("value", value)):
        if not isinstance(tensor, Tensor):
            raise TypeError(f"`{name}`: found {type(tensor).__name__}, expected a tensor")
        if tensor.ndim < 2:
            raise ValueError(f"`{name}`: found shape {list(tensor.shape)}, expected [..., tokens, head dimension]")
    heads_agree = query.ndim == 4 and key.shape[:-2] == value.shape[:-2] and key.ndim == 4
    if heads_agree and query.shape[0] == key.shape[0] and (enable_gqa or query.shape[1] == key.shape[1]):
        return _attend(query, key, value, dropout_p, is_causal, scale)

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
    out = _attend(q, k, v, dropout_p, is_causal, scale)
    return out.reshape((*batch, *out.shape[1:])[-axes:])


def _attend(q: Tensor, k: Tensor, v: Tensor, dropout_p: float, causal: bool, scale: float | None) -> Tensor:
    q, k, v = q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2)
    return attention(q, k, v, scale=scale, causal=causal, alignment="top_left", dropout_p=dropout_p).transpose(1, 2)
