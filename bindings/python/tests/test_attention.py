"""`tilefold.attention` and the operations beside it."""

import inspect

import pytest
import reference
import torch
from reference import assert_close, assert_gradients, assert_lse

import tilefold
from tilefold._attention import Keywords


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"causal": True},
        {"causal": True, "alignment": "top_left"},
        {"window_size": (5, 3), "scale": 0.3},
        {"causal": True, "window_size": (7, -1)},
    ],
    ids=str,
)
def test_masks_and_scale(qkv, options):
    out, lse = tilefold.attention(*qkv, return_lse=True, **options)
    wanted, wanted_lse = reference.dense(*qkv, **options)
    assert_lse(lse, wanted_lse)
    assert_close(out, wanted, qkv)
    with torch.no_grad():
        assert torch.equal(tilefold.attention(*qkv, **options), out)


def test_softcap_alibi_and_sinks_with_the_sinks_gradient(qkv, device, rand):
    sinks = rand(4).float().requires_grad_()
    options = {"softcap": 3.0, "alibi_slopes": torch.rand(2, 4, device=device), "sinks": sinks, "causal": True}
    assert_close(tilefold.attention(*qkv, **options), reference.dense(*qkv, **options)[0], (*qkv, sinks))


def test_sinks_and_slopes_may_be_16_bit(qkv, rand):
    options = {"softcap": 3.0, "alibi_slopes": rand(4).abs().half(), "sinks": rand(4).bfloat16().requires_grad_()}
    wanted = reference.dense(*qkv, **options)[0]
    with torch.no_grad():
        assert_close(tilefold.attention(*qkv, **options), wanted)
    gradients = [torch.autograd.grad(x.sum(), options["sinks"]) for x in (tilefold.attention(*qkv, **options), wanted)]
    assert reference.error(*gradients[0], *gradients[1]) <= reference.BOUNDS[torch.bfloat16][1]


def test_a_gradient_flows_through_lse(qkv):
    _, lse = tilefold.attention(*qkv, return_lse=True)
    assert_gradients(lse.sum(), reference.dense(*qkv)[1].sum(), qkv[:2])


def test_f32_output_keeps_gradients_in_the_inputs_dtype(qkv):
    inputs = [x.detach().bfloat16().requires_grad_() for x in qkv]
    out = tilefold.attention(*inputs, f32_output=True)
    assert out.dtype == torch.float32
    assert_close(out, reference.dense(*inputs)[0], inputs)


def test_values_may_have_a_size_of_their_own(qkv, rand):
    q, k, v = qkv[0].detach(), qkv[1].detach(), rand(2, 40, 2, 16)
    assert_close(tilefold.attention(q, k, v), reference.dense(q, k, v)[0])


def test_any_strides_and_offsets_work(rand):
    q = rand(2, 32, 24, 4, grad=True)
    k = rand(2 * 40 * 2 * 32 + 1, grad=True)
    v = rand(1, 2, 40, 32, grad=True)
    views = q.permute(0, 2, 3, 1), k[1:].view(2, 40, 2, 32), v.expand(2, -1, -1, -1).transpose(1, 2)
    out, wanted = tilefold.attention(*views), reference.dense(*views)[0]
    assert_close(out, wanted, (q, k, v))
    assert_gradients(out.sum(), wanted.sum(), (q, k, v))


@pytest.mark.parametrize(("batch", "queries", "keys"), [(0, 24, 40), (2, 0, 40), (2, 24, 0)])
def test_empty_tensors_give_zeros(rand, batch, queries, keys):
    q, k = rand(batch, queries, 4, 32, grad=True), rand(batch, keys, 2, 32, grad=True)
    out, lse = tilefold.attention(q, k, k, return_lse=True)
    assert out.shape == q.shape and not out.any() and lse.isneginf().all()
    assert not any(gradient.any() for gradient in torch.autograd.grad(out.sum(), (q, k)))


@pytest.mark.parametrize("index", [torch.int32, torch.int64])
def test_packed_sequences(qkv, ints, index):
    inputs = [x.flatten(0, 1) for x in qkv]
    cu_q, cu_k = ints(0, 5, 5, 48).to(index), ints(0, 20, 27, 80).to(index)
    out, lse = tilefold.attention(*inputs, cu_seqlens_q=cu_q, cu_seqlens_k=cu_k, causal=True, return_lse=True)
    wanted, wanted_lse = reference.packed(*inputs, cu_q, cu_k, causal=True)
    assert_lse(lse, wanted_lse)
    assert_close(out, wanted, qkv)


def test_blocks_of_keys_merge_into_the_whole_with_its_gradients(qkv):
    q, k, v = qkv
    options = {"causal": True, "alignment": "top_left"}
    early = tilefold.attention(q, k[:, :9], v[:, :9], return_lse=True, f32_output=True, **options)
    late = tilefold.attention(q, k[:, 9:], v[:, 9:], return_lse=True, f32_output=True, offsets=(0, 9, 0), **options)
    (out, lse), (wanted, wanted_lse) = tilefold.merge(*early, *late), reference.dense(*qkv, **options)
    assert_lse(lse, wanted_lse)
    assert_close(out, wanted, qkv)
    assert_gradients(lse.sum(), wanted_lse.sum(), qkv[:2])


def test_forced_splits_give_the_same_result(rand):
    q, k = rand(1, 24, 4, 32), rand(1, 700, 2, 32)
    assert_close(tilefold.attention(q, k, k, num_splits=3), reference.dense(q, k, k)[0])


def test_batch_invariance_keeps_a_tokens_bits(rand):
    q, k = rand(3, 24, 4, 32), rand(3, 700, 2, 32)
    whole = tilefold.attention(q, k, k, causal=True, batch_invariant=True)
    assert torch.equal(tilefold.attention(q[:1, -1:], k[:1], k[:1], causal=True, batch_invariant=True), whole[:1, -1:])


def test_wgpu_takes_tensors_of_any_device(qkv, ints):
    """On a CUDA device, this is the way that cards before sm_80 and other makers' devices go."""
    q, k, v = inputs = [x.detach().float().requires_grad_() for x in qkv]
    out = tilefold.attention(q, k, v, kernels="core")
    assert out.device == q.device and "wgpu" in tilefold.wgpu_adapter()
    assert_close(out, reference.dense(q, k, v)[0], inputs)
    with torch.no_grad():
        caches = {"k_cache": k.clone(), "v_cache": v.clone(), "cache_seqlens": ints(3, 3)}
        tilefold.attention(q[:, :1], k[:, :1], v[:, :1], kernels="core", **caches)
    assert torch.equal(caches["k_cache"][:, 3], k[:, 0]) and torch.equal(caches["v_cache"][:, 3], v[:, 0])


def test_an_append_leaves_the_rest_of_a_shared_pool_alone(rand, ints):
    pool = rand(8, 3, 2, 16, 32)
    before, (k_cache, _, v_cache) = pool.clone(), pool.transpose(2, 3).unbind(1)
    q, k, v, table, lengths = rand(2, 1, 4, 32), rand(2, 1, 2, 32), rand(2, 1, 2, 32), ints([5, 1], [2, 7]), ints(17, 3)
    out = tilefold.attention(q, k, v, k_cache=k_cache, v_cache=v_cache, block_table=table, cache_seqlens=lengths)
    assert_close(out, reference.cached(q, k_cache, v_cache, lengths + 1, table))
    before[1, 0, :, 1], before[1, 2, :, 1], before[2, 0, :, 3], before[2, 2, :, 3] = k[0, 0], v[0, 0], k[1, 0], v[1, 0]
    assert torch.equal(pool, before)


def test_layers_share_a_schedule_and_a_prefix(rand, ints):
    schedule, table = tilefold.Schedule(), ints([5, 1], [5, 7])
    short, long = ints(18, 20), ints(32, 25)
    for lengths, window in [(short, -1), (short, -1), (long, -1), (short, 4), (short, -1)]:
        q, k_cache, v_cache = rand(2, 1, 4, 32), rand(8, 16, 2, 32), rand(8, 16, 2, 32)
        caches = {"k_cache": k_cache, "v_cache": v_cache, "block_table": table, "cache_seqlens": lengths}
        out = tilefold.attention(q, window_size=(window, 0), schedule=schedule, shared_prefix=True, **caches)
        assert_close(out, reference.cached(q, k_cache, v_cache, lengths, table, window_size=(window, 0)))


def test_a_schedule_never_takes_new_lengths_for_freed_ones(rand, ints):
    schedule, q, (k, v) = tilefold.Schedule(), rand(2, 1, 4, 32), rand(2, 2, 40, 2, 32)
    outs = [
        tilefold.attention(q, k_cache=k, v_cache=v, cache_seqlens=ints(n, n), schedule=schedule) for n in (5, 9, 30)
    ]
    for out, length in zip(outs, (5, 9, 30), strict=True):
        assert_close(out, reference.dense(q, k[:, :length], v[:, :length])[0])


def test_slots_are_written_and_pages_copied(rand, ints):
    caches, new = rand(2, 4, 16, 2, 32), rand(2, 3, 2, 32)
    wanted = caches.clone()
    tilefold.write_cache(*new, *caches, ints(17, -1, 5).long())
    tilefold.copy_pages(*caches, ints([1, 3]))
    wanted[:, 1, 1], wanted[:, 0, 5] = new[:, 0], new[:, 2]
    wanted[:, 3] = wanted[:, 1]
    assert torch.equal(caches, wanted)


def test_the_typed_keywords_and_the_docstring_list_every_argument():
    names = list(inspect.signature(tilefold.attention).parameters)
    assert list(Keywords.__annotations__) == names[3:-1]
    assert all(f"    {name}: " in tilefold.attention.__doc__ for name in names)
