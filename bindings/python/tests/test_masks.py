"""Biases, boolean masks, chunks and prefixes."""

import pytest
import reference
import torch
from reference import assert_close

import tilefold


@pytest.fixture
def coins(device):
    return lambda *shape: torch.rand(shape, device=device) < 0.7


@pytest.mark.parametrize("shape", [(2, 4, 24, 40), (4, 24, 40), (2, 1, 1, 40), (40,)], ids=str)
def test_a_bias_broadcasts_and_has_a_gradient(qkv, rand, shape):
    bias = rand(*shape, grad=True)
    out = tilefold.attention(*qkv, bias=bias, causal=True)
    assert_close(out, reference.dense(*qkv, bias=bias, causal=True)[0], (*qkv, bias))
    with torch.no_grad():
        assert torch.equal(tilefold.attention(*qkv, bias=bias, causal=True), out)


def test_a_bias_may_be_transposed_expanded_or_constant_along_keys(qkv, rand):
    stored = rand(40, 24, grad=True)
    for bias in (stored.T, stored.T.expand(2, 4, -1, -1), stored[:, 0].expand(24, -1)):
        assert_close(tilefold.attention(*qkv, bias=bias), reference.dense(*qkv, bias=bias)[0], (*qkv, stored))
    for bias in (stored[0, :, None], stored[0, 0]):
        found, wanted = tilefold.attention(*qkv, bias=bias, return_lse=True), reference.dense(*qkv, bias=bias)
        reference.assert_lse(found[1], wanted[1])
        reference.assert_gradients(found[1].sum(), wanted[1].sum(), (qkv[0], stored))


def test_only_the_bias_or_only_the_others_may_need_a_gradient(qkv, rand):
    bias, sinks, fixed = rand(24, 40, grad=True), rand(4).float().requires_grad_(), [x.detach() for x in qkv]
    for inputs, given, leaves in [
        (fixed, {"bias": bias}, (bias,)),
        (qkv, {"bias": bias.detach()}, qkv),
        (qkv, {"bias": bias, "sinks": sinks}, (bias, sinks)),
    ]:
        assert_close(tilefold.attention(*inputs, **given), reference.dense(*inputs, **given)[0], leaves)


@pytest.mark.parametrize("own", [torch.float16, torch.float64], ids=str)
def test_a_bias_in_another_dtype_keeps_its_gradient_and_its_minimum_hides(qkv, rand, own):
    bias = rand(24, 40).to(own)
    bias[3], bias[5, :9] = torch.finfo(own).min, -torch.inf
    out = tilefold.attention(*qkv, bias=bias.requires_grad_())
    hidden = bias <= torch.finfo(own).min
    kept = ~hidden.all(1)
    wanted = reference.dense(qkv[0][:, kept], *qkv[1:], bias=bias[kept], mask=~hidden[kept])[0]
    assert not out[:, 3].any()
    assert_close(out[:, kept], wanted)
    found, wanted = (torch.autograd.grad(x.square().sum(), bias)[0] for x in (out, wanted))
    assert found.dtype == own and reference.error(found, wanted) <= reference.BOUNDS[torch.bfloat16][1]
    with torch.no_grad():
        assert torch.equal(tilefold.attention(*qkv, bias=bias.detach().expand(2, 4, -1, -1)), out)


def test_autocast_leaves_a_float32_bias_its_precision(qkv, device):
    narrow = [x.detach().bfloat16().requires_grad_() for x in qkv]
    bias = (torch.randn(24, 40, device=device) + 300).requires_grad_()
    with torch.autocast(device.type, torch.bfloat16):
        out = tilefold.attention(*[x.float() for x in narrow], bias=bias)
    assert out.dtype == torch.bfloat16
    assert_close(out, reference.dense(*narrow, bias=bias)[0], (*narrow, bias))


def test_a_mask_may_have_any_broadcast_shape_and_strides(qkv, coins):
    for mask in (coins(2, 4, 24, 40), coins(2, 1, 1, 40).expand(2, 4, 24, 40), coins(40, 24).T.expand(2, 4, -1, -1)):
        assert_close(tilefold.attention(*qkv, mask=mask), reference.dense(*qkv, mask=mask)[0], qkv)
    rows = coins(24, 1)
    with torch.no_grad():
        assert_close(tilefold.attention(*qkv, mask=rows), reference.dense(*qkv, mask=rows)[0])


def test_a_block_mask_stands_for_its_blocks(qkv, coins):
    for blocks in (coins(2, 1, 3, 3), coins(2, 1, 3, 1)):
        mask = blocks.expand(2, 1, 3, 3).repeat_interleave(8, 2).repeat_interleave(16, 3)[..., :40]
        with torch.no_grad():
            out = tilefold.attention(*qkv, block_mask=blocks, block_size=(8, 16))
        assert_close(out, reference.dense(*qkv, mask=mask)[0])


def test_chunks_and_prefixes(qkv, ints, device):
    keys, positions = torch.arange(40, device=device), torch.arange(16, 40, device=device)[:, None]
    chunks, prefixes = keys // 9 == positions // 9, (keys <= positions) | (keys < ints(30, 0)[:, None, None, None])
    assert_close(tilefold.attention(*qkv, chunk=9), reference.dense(*qkv, mask=chunks)[0], qkv)
    out = tilefold.attention(*qkv, causal=True, prefix_lens=ints(30, 0).long())
    assert_close(out, reference.dense(*qkv, mask=prefixes)[0], qkv)


def test_a_tree_of_drafts_is_verified_over_pages(rand, ints):
    q, caches, table = rand(1, 3, 4, 32), rand(2, 8, 16, 2, 32), ints([5, 1])
    tree = ints([1, 0, 0], [1, 1, 0], [1, 0, 1]).bool()
    where = {"k_cache": caches[0], "v_cache": caches[1], "block_table": table, "cache_seqlens": ints(20)}
    wanted = reference.cached(q, *caches, ints(20), table, mask=torch.nn.functional.pad(tree, (17, 0), value=True))
    assert_close(tilefold.attention(q, tree_mask=tree, **where), wanted)


def test_a_schedule_tells_masks_apart(qkv, coins):
    schedule, masks = tilefold.Schedule(), [coins(24, 40), coins(24, 40)]
    with torch.no_grad():
        for mask in masks * 2:
            assert_close(tilefold.attention(*qkv, mask=mask, schedule=schedule), reference.dense(*qkv, mask=mask)[0])


def test_a_learned_bias_and_masks_compile_to_one_graph_for_all_lengths(rand, coins, compiler):
    def layers(x, bias, mask):
        x = tilefold.attention(x, x[:, :, :2], x[:, :, 2:], bias=bias.mT.double(), chunk=20).transpose(1, 2)
        return tilefold.scaled_dot_product_attention(x, x[:, :2], x[:, 2:], mask, enable_gqa=True)

    compiled = torch.compile(layers, fullgraph=True, dynamic=True, backend=compiler)
    for length in (24, 29):
        x, bias, mask = rand(2, length, 4, 32, grad=True), rand(4, length, length, grad=True), coins(2, 1, length, 1)
        with torch._dynamo.config.patch(error_on_recompile=True), torch._functorch.config.patch(donated_buffer=False):
            assert_close(compiled(x, bias, mask), layers(x, bias, mask), (x, bias))
