"""Bad input is refused, in words that name it."""

import pytest
import torch

import tilefold


@pytest.mark.parametrize("grad", [False, True])
@pytest.mark.parametrize(
    ("change", "kind", "message"),
    [
        (lambda q, k: {"k": k[..., :16]}, ValueError, r"`k`: found shape \[2, 40, 2, 16\], expected"),
        (lambda q, k: {"q": q[:, :, :3]}, ValueError, "`k`: found 2 heads, expected a divisor"),
        (lambda q, k: {"q": q[0]}, ValueError, "`q`: found shape"),
        (lambda q, k: {"q": q[None, None, None, None]}, ValueError, "`q`: found 8 axes"),
        (lambda q, k: {"q": None}, ValueError, "`q`: found nothing"),
        (lambda q, k: {"v": None}, ValueError, "`v`: found nothing"),
        (lambda q, k: {"v": k.repeat(1, 1, 1, 17)}, ValueError, "544, past the limit of 512"),
        (lambda q, k: {"v": k.half()}, TypeError, "`v`: found dtype f16"),
        (lambda q, k: {"q": q.double()}, TypeError, "`q`: found dtype torch.float64"),
        (lambda q, k: {"v": k.to(torch.float8_e4m3fn)}, TypeError, "`v`: found dtype e4m3"),
        (lambda q, k: {"v": k.to(torch.float8_e5m2)}, TypeError, "`v`: found dtype torch.float8_e5m2"),
        (lambda q, k: {"bias": k[0, :, 0, :1].expand(40, 39)}, ValueError, r"`bias`: found shape \[40, 39\]"),
        (lambda q, k: {"bias": k[0, :, 0, 0] > 0}, TypeError, "`bias`: found dtype bool"),
        (lambda q, k: {"bias": 1.0}, TypeError, "`bias`: found float"),
        (lambda q, k: {"mask": k[0, :, 0, 0]}, TypeError, "`mask`: found dtype"),
        (lambda q, k: {"block_mask": k[0, :3, 0, 0] > 0}, ValueError, "`block_size`: found nothing"),
        (lambda q, k: {"block_mask": k[0, :1, 0, 0] > 0, "block_size": (8, 0)}, ValueError, "`block_size`"),
        (lambda q, k: {"block_mask": k[0, :1, 0, 0] > 0, "block_size": 16}, TypeError, "`block_size`"),
        (lambda q, k: {"chunk": 0}, ValueError, "`chunk`"),
        (lambda q, k: {"latent": 16}, ValueError, "`latent`: found 16 without a cache"),
        (lambda q, k: {"k_scale": 0.5}, ValueError, "`k_scale`: .* no meaning"),
        (lambda q, k: {"k": [1.0]}, TypeError, "`k`: found list, expected a tensor"),
        (lambda q, k: {"v": k.to("meta")}, ValueError, "`v`: found a tensor on meta"),
        (lambda q, k: {"window_size": 3}, TypeError, "`window_size`"),
        (lambda q, k: {"scale": "1"}, TypeError, "`scale`"),
        (lambda q, k: {"scale": float("nan")}, ValueError, "`scale`: found NaN"),
        (lambda q, k: {"softcap": -1.0}, ValueError, "`softcap`"),
        (lambda q, k: {"dropout_p": 1.0}, ValueError, "`dropout`"),
        (lambda q, k: {"dropout_p": 0.1, "seed": 0.5}, TypeError, "`seed`"),
        (lambda q, k: {"window_size": (-2, 0)}, ValueError, "`window_size`"),
        (lambda q, k: {"window_size": (1.5, 0)}, TypeError, "`window_left`"),
        (lambda q, k: {"alignment": "left"}, ValueError, "`alignment`"),
        (lambda q, k: {"num_splits": -1}, ValueError, "`num_splits`"),
        (lambda q, k: {"kernels": "fast"}, ValueError, "`kernels`"),
        (lambda q, k: {"tile": "big"}, ValueError, "`tile`"),
        (lambda q, k: {"sinks": q[0, 0, 0, :3]}, ValueError, "`sinks`: found shape"),
        (lambda q, k: {"cache_leftpad": q[:, 0, 0, 0].int()}, ValueError, "`cache_leftpad`: .* no meaning"),
    ],
)
def test_bad_arguments_raise_the_librarys_message(qkv, change, kind, message, grad):
    q, k, v = qkv
    with torch.set_grad_enabled(grad), pytest.raises(kind, match=message):
        tilefold.attention(**{"q": q, "k": k, "v": v} | change(q, k))


@pytest.mark.parametrize("length", [41, -1, 2**32 + 3])
def test_a_bad_length_is_reported_and_writes_nothing(rand, device, length):
    q, new, caches = rand(1, 1, 4, 32), rand(1, 1, 2, 32), rand(2, 1, 40, 2, 32)
    before = caches.clone()
    with pytest.raises(ValueError, match="`cache_seqlens` is out of range"):
        out = tilefold.flash_attn_with_kvcache(
            q, *caches, new, new, cache_seqlens=torch.tensor([length], device=device)
        )
        assert out.isnan().all()
        tilefold.check()
    assert torch.equal(caches, before)
    tilefold.check()


def test_a_cache_with_strided_heads_is_not_copied(rand):
    cache = rand(2, 40, 32, 2).transpose(2, 3)
    with pytest.raises(ValueError, match="`k_cache`: .* a last stride of 1"):
        tilefold.flash_attn_with_kvcache(rand(2, 1, 4, 32), cache, cache)


@pytest.mark.parametrize("appends", [False, True])
def test_a_cache_gives_an_error_and_not_a_zero_gradient(rand, appends):
    q, new = rand(2, 1, 4, 32, grad=True), [rand(2, 1, 2, 32, grad=True)] * 2 * appends
    out = tilefold.flash_attn_with_kvcache(q, *rand(2, 2, 40, 2, 32), *new, cache_seqlens=9)
    with pytest.raises(ValueError, match="found a KV cache"):
        out.sum().backward()


def test_gradients_that_do_not_exist_are_errors(qkv, device):
    (dq,) = torch.autograd.grad(tilefold.attention(*qkv).square().sum(), qkv[0], create_graph=True)
    with pytest.raises(ValueError, match="no second derivative"):
        dq.sum().backward()
    with pytest.raises(ValueError, match="no forward-mode derivative"):
        torch.func.jvp(tilefold.attention, qkv, qkv)
    slopes = torch.ones(4, device=device, requires_grad=True)
    with pytest.raises(ValueError, match="`alibi_slopes` has no gradient"):
        tilefold.attention(*qkv, alibi_slopes=slopes, softcap=3.0).sum().backward()


def test_f32_on_cuda_names_the_fix(cuda):
    q = torch.randn(1, 8, 2, 32, device=cuda)
    with pytest.raises(TypeError, match="torch.autocast"):
        tilefold.flash_attn_func(q, q, q)


def test_tensors_on_two_devices_are_refused(cuda):
    q = torch.randn(1, 8, 2, 32, device=cuda).bfloat16()
    with pytest.raises(ValueError, match="`v`: found a tensor on cpu, expected one on cuda:0"):
        tilefold.flash_attn_func(q, q, q.cpu())
