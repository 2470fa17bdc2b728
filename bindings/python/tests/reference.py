"""Plain attention in float64, and the comparison with it."""

import itertools

import torch

# The library's bounds on the relative error of `out` and of gradients.
BOUNDS = {torch.float32: (2e-5, 1e-4), torch.float16: (1e-3, 3e-3), torch.bfloat16: (6e-3, 1.5e-2)}


def dense(q, k, v, *, scale=None, causal=False, alignment="bottom_right", window_size=(-1, -1), softcap=0.0, **tensors):
    """Returns (out, lse)."""
    slopes, sinks, bias, mask = (tensors.pop(name, None) for name in ("alibi_slopes", "sinks", "bias", "mask"))
    assert not tensors
    q, (k, v) = q.double(), (x.double().repeat_interleave(q.shape[2] // k.shape[2], 2) for x in (k, v))
    scores = torch.einsum("bihd,bjhd->bhij", q, k) * (q.shape[-1] ** -0.5 if scale is None else scale)
    if softcap:
        scores = softcap * torch.tanh(scores / softcap)
    first = k.shape[1] - q.shape[1] if alignment == "bottom_right" else 0
    ahead = torch.arange(k.shape[1], device=q.device) - torch.arange(q.shape[1], device=q.device)[:, None] - first
    if slopes is not None:
        scores = scores - slopes.double()[..., None, None] * ahead.abs()
    if bias is not None:
        scores = scores + bias.double()
    if mask is not None:
        scores = scores.masked_fill(~mask, -torch.inf)
    left, right = (torch.inf if reach == -1 else reach for reach in window_size)
    scores = scores.masked_fill((ahead < -left) | (ahead > (0 if causal else right)), -torch.inf)
    logits = scores if sinks is None else torch.cat([scores, sinks[:, None, None].expand(*scores.shape[:3], 1)], -1)
    lse = logits.logsumexp(-1)
    return torch.einsum("bhij,bjhd->bihd", (scores - lse[..., None]).exp().nan_to_num(0.0), v), lse


def packed(q, k, v, cu_q, cu_k, **options):
    spans = zip(itertools.pairwise(cu_q.tolist()), itertools.pairwise(cu_k.tolist()), strict=True)
    parts = [dense(q[None, a:b], k[None, c:d], v[None, c:d], **options) for (a, b), (c, d) in spans]
    return torch.cat([out[0] for out, _ in parts]), torch.cat([lse[0] for _, lse in parts], -1)


def cached(q, k_cache, v_cache, lengths, table=None, pads=None, **options):
    """The `out` of dense queries."""
    rows = [x if table is None else x[table.long()].flatten(1, 2) for x in (k_cache, v_cache)]
    spans = enumerate(zip([0] * len(lengths) if pads is None else pads.tolist(), lengths.tolist(), strict=True))
    return torch.cat([dense(q[b, None], *(x[b, None, lo:hi] for x in rows), **options)[0] for b, (lo, hi) in spans])


def error(found, wanted):
    assert found.shape == wanted.shape
    return ((found.double() - wanted.double()).norm() / wanted.double().norm()).item()


def assert_close(found, wanted, inputs=()):
    """Compares `out`, and the gradients of `inputs` under a random loss."""
    assert error(found, wanted) <= BOUNDS[inputs[0].dtype if inputs else found.dtype][0]
    if inputs:
        pull = torch.randn_like(found, dtype=inputs[0].dtype)
        assert_gradients((found * pull).sum(), (wanted * pull).sum(), inputs)


def assert_gradients(found_loss, wanted_loss, inputs):
    found, wanted = (torch.autograd.grad(loss, inputs, retain_graph=True) for loss in (found_loss, wanted_loss))
    for one, other in zip(found, wanted, strict=True):
        assert error(one, other) <= BOUNDS[inputs[0].dtype][1]


def assert_lse(found, wanted):
    assert found.dtype == torch.float32
    torch.testing.assert_close(found.double(), wanted, atol=1e-3, rtol=1e-5)
