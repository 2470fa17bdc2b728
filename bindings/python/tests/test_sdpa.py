"""The stand-in for PyTorch's own attention."""

import pytest
import torch
from reference import assert_close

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


def test_masks_and_unasked_for_groups_are_refused():
    q, k = torch.ones(1, 4, 8, 32), torch.ones(1, 2, 8, 32)
    with pytest.raises(ValueError, match="`attn_mask`"):
        tilefold.scaled_dot_product_attention(q, q, q, torch.ones(8, 8, dtype=torch.bool))
    with pytest.raises(ValueError, match="enable_gqa=True"):
        tilefold.scaled_dot_product_attention(q, k, k)
