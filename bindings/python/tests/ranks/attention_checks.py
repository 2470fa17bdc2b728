"""Each rank's outputs and gradients against one device's. They share a few kernel variants."""

import functools

import pytest
import reference
import torch
import torch.distributed as dist

import tilefold
from tilefold import distributed as cp
from tilefold._native import Request
from tilefold.distributed._execute import Program, Run
from tilefold.distributed._peers import Peers

SCHEMES = ("ring", "zigzag", "llama3", "ulysses")


def scaled(ranks, *lengths):
    """A GPU gets several tiles' worth."""
    return [length * (41 if ranks.device.type == "cuda" else 1) for length in lengths]


def documents(ranks):
    return torch.tensor([0, *scaled(ranks, 3, 3, 32, 33, 50)], dtype=torch.int32, device=ranks.device)


def qkv(ranks, *tokens):
    # Ranks have drawn different amounts, since they are in different groups.
    torch.manual_seed(tokens[-1])
    return [ranks.rand(*tokens, heads, 32).requires_grad_() for heads in (4, 2, 2)]


def compare(ranks, divided, whole, inputs, **sharding):
    """`divided` takes shards and `whole` takes the inputs. Each gives (out, lse), and both get a gradient."""
    own = [cp.shard(x, **sharding) for x in inputs[:3]]
    out, lse = divided(*own)[:2]
    found = cp.gather(out, **sharding), cp.gather(lse, dim=-1, **sharding)
    wanted = whole(*inputs[:3])
    bounds = reference.BOUNDS[ranks.dtype]
    assert out.dtype == ranks.dtype and reference.error(found[0], wanted[0]) <= bounds[0], sharding
    reference.assert_lse(found[1], wanted[1].double())
    pulls = [ranks.rand(*x.shape, dtype=x.dtype) for x in found]
    expected = torch.autograd.grad(wanted, inputs, [pull.to(x.dtype) for pull, x in zip(pulls, wanted, strict=True)])
    for gradient, other in zip(torch.autograd.grad(found, inputs, pulls), expected, strict=True):
        gradient = gradient.contiguous()
        dist.all_reduce(gradient, group=sharding["group"])
        assert reference.error(gradient, other) <= bounds[1], sharding


def check_dense_schemes_match_one_device(ranks):
    for group in ranks.of(4, 3, 2):
        for scheme in SCHEMES:
            sharding = {"scheme": scheme, "group": group}
            divided = functools.partial(cp.attention, causal=True, return_lse=True, **sharding)
            whole = functools.partial(reference.dense, causal=True)
            compare(ranks, divided, whole, qkv(ranks, 2, *scaled(ranks, 37)), **sharding)


def check_ring_flash_attentions_functions_match_one_device(ranks):
    cu = documents(ranks)
    for group, causal in [*((group, True) for group in ranks.of(4, 3, 2)), (None, False)]:
        tail = {"causal": causal, "group": group, "return_attn_probs": True}
        whole = functools.partial(reference.packed, cu_q=cu, cu_k=cu, causal=causal)
        *prepared, keys = cp.llama3_flash_attn_prepare_cu_seqlens(
            cu, causal, dist.get_rank(group), dist.get_world_size(group)
        )
        for scheme, function, where in [
            ("ring", cp.ring_flash_attn_varlen_func, cp.shard_cu_seqlens(cu, scheme="ring", group=group)),
            ("zigzag", cp.zigzag_ring_flash_attn_varlen_func, cp.shard_cu_seqlens(cu, group=group)),
            ("llama3", cp.llama3_flash_attn_varlen_func, (*prepared, 1, keys)),
            ("ulysses", None, ()),
        ]:
            sharding = {"scheme": scheme, "group": group, "cu_seqlens": cu}

            def divided(*own, function=function, where=where, tail=tail, sharding=sharding):
                if function is None:
                    return cp.attention(*own, causal=tail["causal"], return_lse=True, **sharding)
                return function(*own, *where, **tail)

            compare(ranks, divided, whole, qkv(ranks, int(cu[-1])), **sharding)


def check_windows_softcap_alibi_and_sinks_cross_ranks(ranks):
    slopes = torch.tensor([0.3, 0.1, 0.03, 0.01], device=ranks.device)
    for scheme, function in [("ring", cp.ring_flash_attn_func), ("zigzag", cp.zigzag_ring_flash_attn_func)]:
        for group in ranks.of(3):
            sinks = ranks.rand(4, dtype=torch.float32).requires_grad_()
            options = {
                "window_size": tuple(scaled(ranks, 9, 2)),
                "softcap": 2.0,
                "alibi_slopes": slopes,
                "sinks": sinks,
            }
            divided = functools.partial(function, softmax_scale=0.3, return_attn_probs=True, group=group, **options)
            whole = functools.partial(reference.dense, scale=0.3, **options)
            compare(ranks, divided, whole, [*qkv(ranks, 2, *scaled(ranks, 37)), sinks], scheme=scheme, group=group)


def check_dropout_has_one_devices_mask_under_rank_0s_seed(ranks):
    for group in ranks.of(2):
        for scheme in ("zigzag", "ulysses"):
            sharding, options = (
                {"scheme": scheme, "group": group},
                {"causal": True, "dropout_p": 0.3, "return_lse": True},
            )
            divided = functools.partial(cp.attention, seed=5 + dist.get_rank(group), **options, **sharding)

            def whole(*inputs, options=options):
                return tilefold.attention(*inputs, seed=5, f32_output=True, **options)

            compare(ranks, divided, whole, qkv(ranks, 2, *scaled(ranks, 37)), **sharding)


def check_ranks_may_hold_no_tokens(ranks):
    for scheme in SCHEMES:
        divided = functools.partial(cp.attention, scheme=scheme, return_lse=True)
        compare(ranks, divided, reference.dense, qkv(ranks, 2, 3), scheme=scheme, group=None)


def check_stacked_inputs_sums_and_compilation(ranks):
    for group in ranks.of(2):
        q, k, v = (cp.shard(x, group=group) for x in qkv(ranks, 2, *scaled(ranks, 37)))
        wanted = cp.zigzag_ring_flash_attn_func(q, k, v, causal=True, group=group)

        def stacked(q, k, v, group=group):
            return cp.zigzag_ring_flash_attn_kvpacked_func(q, torch.stack([k, v], 2), 0.0, None, True, group=group)

        found = torch.compile(stacked, backend="eager")(q, k, v)
        assert found.equal(wanted)
        # A sum's gradient has strides of 0.
        reference.assert_gradients(found.sum(), (wanted * torch.ones_like(wanted)).sum(), (q, k, v))


def check_shards_of_64_mib_do_not_deadlock(ranks):
    class Transfers(Run):
        """A software driver would take hours over the kernels."""

        def kernel(self, kernel, views):
            self.seen = {*self.seen, *self.view(views[1])[0, ::1024, 0, 0].tolist()}

    for group in ranks.of(3, 2):
        peers = Peers(group)
        x = torch.full((1, 1 << 17, 1, 128), peers.rank, dtype=torch.float16, device=ranks.device)
        job = Request(("ring", 1), ("dense", []), [x, x, x, None, None], (), False, "").assume(
            peers.world, peers.world << 17
        )
        program = Program(job, peers.rank, False, False, ranks.device)
        program.steps = [step for step in program.steps if step[0] != "kernel" or step[1].scores]
        run = Transfers(peers, {"q": x, "k": x, "v": x})
        run.seen = set()
        run.execute(program)
        assert run.seen == set(range(peers.world))


def check_labels_are_shifted_before_they_are_divided(ranks):
    tokens = torch.arange(22, device=ranks.device).view(2, 11)
    mask = (tokens < 20).long()
    own = cp.shard_batch(tokens, tokens, attention_mask=mask)
    assert own["input_ids"][0].tolist() == [[0, 1, 10], [2, 3, 9], [4, 5, 8], [6, 7]][dist.get_rank()]
    assert cp.gather(own["position_ids"]).equal(tokens % 11) and own["num_items_in_batch"] == 18
    assert cp.gather(own["shift_labels"]).tolist() == [[*range(1, 11), -100], [*range(12, 20), -100, -100, -100]]
    with pytest.raises(ValueError, match="padding before a token"):
        cp.shard_batch(tokens, attention_mask=mask.flip(1))
    with pytest.raises(ValueError, match="a jump"):
        cp.shard_batch(tokens, position_ids=tokens)
