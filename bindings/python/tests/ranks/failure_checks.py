"""Ranks that disagree, refuse, stall or die. These come last."""

import datetime
import os
import time

import pytest
import torch.distributed as dist
from torch.distributed.distributed_c10d import _set_pg_timeout

from tilefold import distributed as cp


def check_ranks_that_disagree_are_all_told_on_what(ranks):
    x, is_odd = ranks.rand(2, 8, 4, 32), dist.get_rank() == 2
    usual = {"q": x, "k": x[:, :, :2], "v": x[:, :, :2]}
    for name, odd in [
        ("causal", {"causal": True}),
        ("window", {"window_size": (3, 0)}),
        ("scheme", {"scheme": "ring"}),
        ("k", {"k": x, "v": x}),
        ("q", {name: tensor[:, :5] for name, tensor in usual.items()}),
        ("sinks", {"sinks": x[0, 0, :, 0]}),
        ("group", {"q": x.clone().requires_grad_()}),
    ]:
        with pytest.raises(ValueError, match=f"`{name}`: found that the ranks disagree"):
            cp.attention(**usual | odd if is_odd else usual)
    for odd in [{"k": "keys"}, {"window_size": 3}, {"cu_seqlens": [0, 9, 3]}, {"q": x.double()}]:
        with pytest.raises((TypeError, ValueError) if is_odd else RuntimeError) as raised:
            cp.attention(**usual | odd if is_odd else usual)
        assert is_odd or "rank 2 refused its call" in str(raised.value)
    with pytest.raises(ValueError, match="disagree"):
        cp.gather(x[:, :5] if is_odd else x)
    assert cp.attention(**usual).isfinite().all()


def check_a_stalled_or_dead_peer_is_an_error(ranks):
    # Without this, PyTorch ends the process on NCCL's time-out, and raises nothing.
    os.environ["TORCH_NCCL_BLOCKING_WAIT"] = "1"
    pairs = [dist.new_group(pair) for pair in ([0, 1], [2, 3])]
    rank, x = dist.get_rank(), ranks.rand(2, 8, 4, 32).requires_grad_()
    out = cp.attention(x, x[:, :, :2], x[:, :, :2], group=pairs[rank // 2])
    dist.barrier(pairs[rank // 2])
    # Only now, since a busy machine could miss it on the way here.
    _set_pg_timeout(datetime.timedelta(seconds=2), pairs[rank // 2])
    if rank % 2:
        # Rank 1 stays silent past the time-out, and rank 3 exits before it.
        time.sleep(5 if rank == 1 else 0.5)
    else:
        with pytest.raises(RuntimeError, match="lost a peer, or got no answer in time"):
            out.sum().backward()
