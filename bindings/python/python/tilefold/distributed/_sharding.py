"""Dividing tokens among ranks, and putting them together again."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from .._native import Sharding
from ._attention import Boundaries, Scheme, numbers
from ._peers import Group, Peers

# The label that transformers' losses skip.
IGNORED = -100


def divide(scheme: Scheme, world: int, total: int, cu_seqlens: Boundaries | None) -> Sharding:
    boundaries = [0, total] if cu_seqlens is None else numbers("cu_seqlens", cu_seqlens)
    sharding = Sharding(scheme, world, boundaries)
    if boundaries[-1] != total:
        raise ValueError(f"`cu_seqlens`: found an end of {boundaries[-1]}, expected the {total} tokens of all ranks")
    return sharding


def spell_out(runs: list[tuple[int, int]], device: torch.device | str) -> Tensor:
    """Every number of each run."""
    return torch.cat([torch.arange(*run, device="cpu") for run in [(0, 0), *runs]]).to(device)


def _axis(dim: int | None, cu_seqlens: Boundaries | None) -> int:
    return int(cu_seqlens is None) if dim is None else dim


def shard(
    x: Tensor,
    *,
    scheme: Scheme = "zigzag",
    group: Group = None,
    cu_seqlens: Boundaries | None = None,
    dim: int | None = None,
) -> Tensor:
    """This rank's tokens of a tensor that every rank has whole. Ranks may get different numbers, and none is padding.

    The tokens lie along `dim`, which is 1 by default, or 0 with the whole stream's `cu_seqlens`.
    """
    peers, dim = Peers(group), _axis(dim, cu_seqlens)
    sharding = divide(scheme, peers.world, x.shape[dim], cu_seqlens)
    return x.index_select(dim, spell_out(sharding.tokens(peers.rank), x.device))


def gather(
    x: Tensor,
    *,
    scheme: Scheme = "zigzag",
    group: Group = None,
    cu_seqlens: Boundaries | None = None,
    dim: int | None = None,
) -> Tensor:
    """Undoes `shard`, on every rank. Gradients flow back to this rank's own tokens, from its own use of the result."""
    peers, dim = Peers(group), _axis(dim, cu_seqlens)
    own = x.movedim(dim, 0)
    boundaries = None if cu_seqlens is None else numbers("cu_seqlens", cu_seqlens)
    lengths, calls = zip(*everyone(peers, (len(own), (x.dtype, list(own.shape[1:]), scheme, boundaries))), strict=True)
    if any(call != calls[0] for call in calls):
        raise ValueError(f"The ranks disagree on a dtype, the other axes, the scheme or `cu_seqlens`: {calls!r:.400}")
    sharding = divide(scheme, peers.world, sum(lengths), boundaries)
    places = [spell_out(sharding.tokens(rank), x.device) for rank in range(peers.world)]
    if list(lengths) != (expected := list(map(len, places))):
        raise ValueError(f"The ranks disagree: they hold {list(lengths)} tokens, where `shard` gives {expected}")
    parts = peers.gather(torch.cat([own.detach(), own.new_zeros((max(lengths) - len(own), *own.shape[1:]))]))
    rows = [own if rank == peers.rank else parts[rank, :length] for rank, length in enumerate(lengths)]
    return torch.cat(rows)[torch.cat(places).argsort()].movedim(0, dim)


def everyone(peers: Peers, own: object) -> list[Any]:
    """Every rank's small object."""
    found = [None] * peers.world
    with peers.answering():
        dist.all_gather_object(found, own, group=peers.group)
    return found


def shard_cu_seqlens(cu_seqlens: Tensor, *, scheme: Scheme = "zigzag", group: Group = None) -> tuple[Tensor, int]:
    """The `cu_seqlens` and `max_seqlen` of this rank's own tokens, from the whole stream's."""
    peers = Peers(group)
    own = Sharding(scheme, peers.world, numbers("cu_seqlens", cu_seqlens)).local_boundaries(peers.rank)
    return cu_seqlens.new_tensor(own), int(torch.tensor(own, device="cpu").diff().max())


def shard_batch(
    input_ids: Tensor,
    labels: Tensor | None = None,
    position_ids: Tensor | None = None,
    attention_mask: Tensor | None = None,
    *,
    scheme: Scheme = "zigzag",
    group: Group = None,
) -> dict[str, Tensor]:
    """This rank's part of a causal language model's batch, as the keywords that a transformers model takes.

    Args:
        input_ids: [B, S], the same on every rank.
        labels: [B, S], not shifted. -100 is skipped.
        position_ids: [B, S] or [1, S]. Packed documents start where it is 0, and each counts up from there.
        attention_mask: [B, S]. It may only mark padding at the ends of rows, which no token sees anyway.

    Returns:
        `input_ids` and `position_ids`. With labels also `labels`; `shift_labels`, which are shifted before they are
        divided; and `num_items_in_batch`, which counts those of all ranks, so that the ranks' losses and gradients add
        up to one device's. Packed documents become one row, and `cu_seq_lens_q` has their boundaries on all ranks.
    """
    if input_ids.ndim != 2:
        raise ValueError(f"`input_ids`: found shape {list(input_ids.shape)}, expected [B, S]")
    if position_ids is not None and len(position_ids) == 1:
        position_ids = position_ids.expand(len(input_ids), *position_ids.shape[1:])
    for name, x in (("labels", labels), ("position_ids", position_ids), ("attention_mask", attention_mask)):
        if x is not None and x.shape != input_ids.shape:
            raise ValueError(f"`{name}`: found shape {list(x.shape)}, expected {list(input_ids.shape)}")
    is_real = torch.ones_like(input_ids, dtype=torch.bool) if attention_mask is None else attention_mask.bool()
    if (is_real[:, 1:] & ~is_real[:, :-1]).any():
        raise ValueError("`attention_mask`: found padding before a token, expected it only at the ends of rows")

    columns = torch.arange(input_ids.shape[1], device=input_ids.device).expand_as(input_ids)
    starts = columns == 0 if position_ids is None else (columns == 0) | (position_ids == 0) & is_real
    positions = columns - (columns * starts).cummax(1).values
    if position_ids is not None and ((position_ids != positions) & is_real).any():
        raise ValueError("`position_ids`: found a jump, expected each document to count up from 0")
    whole, extras = {"input_ids": input_ids, "position_ids": positions}, {}
    if labels is not None:
        shifted = torch.nn.functional.pad(labels.masked_fill(~is_real, IGNORED), (0, 1), value=IGNORED)[:, 1:]
        whole |= {"labels": labels, "shift_labels": shifted}
        extras["num_items_in_batch"] = (shifted != IGNORED).sum()
    cu_seqlens = None
    if starts[:, 1:].any():
        whole = {name: x.reshape(1, -1) for name, x in whole.items()}
        cu_seqlens = extras["cu_seq_lens_q"] = torch.cat([starts.flatten(), starts.new_ones(1)]).nonzero()[:, 0].int()
    own = {name: shard(x, scheme=scheme, group=group, cu_seqlens=cu_seqlens, dim=1) for name, x in whole.items()}
    return own | extras
