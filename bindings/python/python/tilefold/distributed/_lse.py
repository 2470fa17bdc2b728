"""The two layouts of packed documents' `lse`."""

import torch
from torch import Tensor

from .._native import Sharding
from ._attention import Boundaries, numbers


def _filled(cu_seqlens: Boundaries, max_seqlen: int, device: torch.device) -> Tensor:
    """[B, max_seqlen]: the places that hold a token."""
    boundaries = Sharding("ring", 1, numbers("cu_seqlens", cu_seqlens)).local_boundaries(0)
    lengths = torch.tensor(boundaries, device="cpu").diff()
    if lengths.max() > max_seqlen:
        raise ValueError(f"`cu_seqlens`: found a document of {lengths.max()} tokens, expected at most {max_seqlen}")
    return torch.arange(max_seqlen, device=device) < lengths.to(device)[:, None]


def flatten_varlen_lse(lse: Tensor, cu_seqlens: Boundaries) -> Tensor:
    """From [B, H, max_seqlen] to [H, total]."""
    if lse.ndim != 3 or len(lse) != len(cu_seqlens) - 1:
        raise ValueError(f"`lse`: found shape {list(lse.shape)}, expected [{len(cu_seqlens) - 1}, H, max_seqlen]")
    return lse.transpose(0, 1)[:, _filled(cu_seqlens, lse.shape[2], lse.device)]


def unflatten_varlen_lse(lse: Tensor, cu_seqlens: Boundaries, max_seqlen: int) -> Tensor:
    """From [H, total] to [B, H, max_seqlen], with -inf after each document's end."""
    filled = _filled(cu_seqlens, max_seqlen, lse.device)
    if lse.ndim != 2 or lse.shape[1] != cu_seqlens[-1]:
        raise ValueError(f"`lse`: found shape {list(lse.shape)}, expected [H, {cu_seqlens[-1]}]")
    padded = lse.new_full((len(filled), len(lse), max_seqlen), -torch.inf)
    padded.transpose(0, 1)[:, filled] = lse
    return padded
