"""The stand-in for PyTorch's own attention."""

import pytest
import torch
from reference import assert_close
from torch.nn.attention.bias import causal_lower_right, causal_upper_left

import tilefold


@pytest.mark.parametrize(
    ("query", "key", "options"),
    [
        ((2, 4, 24), (2, 4, 40), {}),
        ((2, 4, 24), (2, 2, 40), {"is_causal": True, "enable_gqa": True, "scale": 0.1}),
        ((2, 4, 24), (1, 1, 40), {}),
        ((2, 1, 24), (4, 40), {}),
        ((24,), (40,), {"is_causal": True}),
        ((3, 24), (3, 40), {}),
        ((3, 2, 4, 24), (1, 2, 2, 40), {"enable_gqa": True}),
    ],
    ids=str,
)
def test_it_matches_pytorch(rand, query, key, options):
    inputs = rand(*query, 32, grad=True), rand(*key, 32, grad=True), rand(*key, 32, grad=True)
    wanted = torch.nn.functional.scaled_dot_product_attention(*(x.double() for x in inputs), **options)
    assert_close(tilefold.scaled_dot_product_attention(*inputs, **options), wanted, inputs)


def test_dropout_is_honoured(qkv):
    x = qkv[0].transpose(1, 2)
    assert not torch.equal(*(tilefold.scaled_dot_product_attention(x, x, x, None, 0.5) for _ in range(2)))


@pytest.mark.parametrize("kind", ["bool", "float"])
@pytest.mark.parametrize(
    ("leading", "shape"),
    [
        ((2, 4), (24, 40)),
        ((2, 4), (4, 1, 40)),
        ((2, 4), (2, 1, 24, 40)),
        ((2, 4), (2, 4, 24, 40)),
        ((), (24, 40)),
        ((3,), (3, 24, 40)),
        ((3, 2, 4), (2, 1, 24, 40)),
        ((3, 2, 4), (3, 1, 4, 1, 40)),
        ((3, 2, 4), (1, 1, 1, 24, 40)),
    ],
    ids=str,
)
def test_masks_match_pytorch(rand, leading, shape, kind):
    inputs = rand(*leading, 24, 32, grad=True), rand(*leading, 40, 32, grad=True), rand(*leading, 40, 32, grad=True)
    mask = rand(*shape).masked_fill(rand(*shape) > 1, -torch.inf)
    if shape[-2] > 1:
        mask[..., 2, :] = -torch.inf
    mask = mask > -1 if kind == "bool" else mask.requires_grad_()
    wide = [x.double() if x.is_floating_point() else x for x in (*inputs, mask)]
    wanted = torch.nn.functional.scaled_dot_product_attention(*wide)
    assert_close(tilefold.scaled_dot_product_attention(*inputs, mask), wanted, inputs + (mask,) * (kind == "float"))


def test_values_may_have_a_size_of_their_own(rand):
    inputs = rand(2, 4, 24, 32, grad=True), rand(2, 2, 40, 32, grad=True), rand(2, 2, 40, 16, grad=True)
    wanted = torch.nn.functional.scaled_dot_product_attention(*(x.double() for x in inputs), enable_gqa=True)
    assert_close(tilefold.scaled_dot_product_attention(*inputs, enable_gqa=True), wanted, inputs)


@pytest.mark.parametrize(("bias", "diagonal"), [(causal_upper_left, 0), (causal_lower_right, 16)])
def test_pytorchs_causal_biases_are_rules(rand, device, bias, diagonal):
    q, k = rand(2, 4, 24, 32), rand(2, 4, 40, 32)
    mask = torch.ones(24, 40, dtype=torch.bool, device=device).tril(diagonal)
    wanted = torch.nn.functional.scaled_dot_product_attention(q.double(), k.double(), k.double(), mask)
    assert_close(tilefold.scaled_dot_product_attention(q, k, k, bias(24, 40)), wanted)


def test_bad_masks_and_unasked_for_groups_are_refused():
    q, k = torch.ones(1, 4, 8, 32), torch.ones(1, 2, 8, 32)
    with pytest.raises(ValueError, match=r"`attn_mask`: found shape \[3, 8, 8\], .* to \[1, 4, 8, 8\]"):
        tilefold.scaled_dot_product_attention(q, q, q, torch.ones(3, 8, 8))
    with pytest.raises(TypeError, match="`attn_mask`: found dtype torch.int64"):
        tilefold.scaled_dot_product_attention(q, q, q, torch.ones(8, 8, dtype=torch.long))
    with pytest.raises(ValueError, match="enable_gqa=True"):
        tilefold.scaled_dot_product_attention(q, k, k)
