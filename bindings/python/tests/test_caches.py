"""8-bit caches, latent values and wide heads."""

import pytest
import reference
import torch
from reference import assert_close

import tilefold
from tilefold import flash_attn_interface as v3

E4M3 = torch.float8_e4m3fn


def quantised(x, dtype):
    return (x.float().round().clamp(-128, 127) if dtype == torch.int8 else x.float().clamp(-448, 448)).to(dtype)


@pytest.fixture
def pages(ints):
    return {"block_table": ints([5, 1], [2, 7]), "cache_seqlens": ints(17, 3)}


def wanted(q, k_cache, v_cache, pages, appended=0):
    return reference.cached(q, k_cache, v_cache, pages["cache_seqlens"] + appended, pages["block_table"])


@pytest.mark.parametrize("narrow", [E4M3, torch.int8], ids=str)
def test_8_bit_caches_are_appended_to_and_read_under_their_scales(rand, pages, device, narrow):
    q, (k, v), (k_cache, v_cache) = (
        rand(2, 1, 4, 32),
        rand(2, 2, 1, 2, 32),
        quantised(rand(2, 8, 16, 2, 32) * 16, narrow),
    )
    v_scale = torch.tensor([1 / 32, 1 / 8], device=device)
    caches = {"k_cache": k_cache, "v_cache": v_cache, "k_scale": 1 / 16, **pages}
    out = tilefold.attention(q, k, v, v_scale=v_scale, **caches)
    assert torch.equal(k_cache[1, 1].float(), quantised(k[0, 0] * 16, narrow).float())
    assert torch.equal(v_cache[2, 3].float(), quantised(v[1, 0] / v_scale[:, None], narrow).float())
    assert_close(out, wanted(q, k_cache.float() / 16, v_cache.float() * v_scale[:, None], pages, 1))
    for same in (v_scale.half(), v_scale.expand(2, 2)):
        assert torch.equal(tilefold.attention(q, k, v, v_scale=same, **caches), out)


def test_8_bit_caches_are_written_by_slot_and_copied(rand, ints):
    new, caches = rand(2, 1, 2, 32), quantised(rand(2, 4, 16, 2, 32), E4M3)
    tilefold.write_cache(*new, *caches, ints(17), k_scale=0.5, v_scale=2)
    tilefold.copy_pages(*caches, ints([1, 3]))
    assert torch.equal(caches[0, 3, 1].float(), quantised(new[0, 0] * 2, E4M3).float())
    assert torch.equal(caches[1, 3, 1].float(), quantised(new[1, 0] / 2, E4M3).float())


def test_autocast_and_compilation_take_an_8_bit_cache(rand, pages, device, compiler):
    @torch.compile(fullgraph=True, backend=compiler)
    def layer(q, caches):
        with torch.autocast(device.type, torch.bfloat16):
            return tilefold.attention(q, k_cache=caches[0], v_cache=caches[1], k_scale=0.5, v_scale=0.5, **pages)

    q, caches = rand(2, 1, 4, 32).bfloat16(), quantised(rand(2, 8, 16, 2, 32), E4M3)
    out = layer(q.float(), caches)
    assert out.dtype == torch.bfloat16
    assert_close(out, wanted(q, *caches.float() / 2, pages))


@pytest.mark.parametrize("kernels", [None, "core"])
@pytest.mark.parametrize("how", ["latent", "views", "a view, and no v"])
def test_latent_values_are_appended_and_read(rand, pages, how, kernels):
    q, k, cache = rand(2, 1, 4, 48), rand(2, 1, 1, 48), rand(8, 16, 1, 48)
    values = {"latent": 32} if how == "latent" else {"v_cache": cache[..., :32]}
    v = k[..., :32] if how == "views" else None
    out = tilefold.attention(q, k, v, k_cache=cache, kernels=kernels, **values, **pages)
    assert torch.equal(cache[1, 1], k[0, 0])
    assert_close(out, wanted(q, cache, cache[..., :32], pages, 1))


def test_a_latent_cache_is_written_and_copied_alone(rand, ints):
    k, cache = rand(2, 1, 48), rand(4, 16, 1, 48)
    tilefold.write_cache(k[:1], None, cache, None, ints(17))
    tilefold.write_cache(k[1:], k[1:, :, :32], cache, cache[..., :32], ints(18))
    tilefold.copy_pages(cache, None, ints([1, 2]))
    tilefold.copy_pages(cache, cache[..., :32], ints([2, 3]))
    assert torch.equal(cache[3, 1:3], k)


def test_two_writes_to_the_same_elements_are_refused(rand, pages):
    q, k, cache = rand(2, 1, 4, 48), rand(2, 1, 1, 48), quantised(rand(8, 16, 1, 48), E4M3)
    caches, before = {"k_cache": cache, "v_cache": cache[..., :32], **pages}, cache.float()
    with pytest.raises(ValueError, match="`v`: found a tensor of its own"):
        tilefold.attention(q, k, -k[..., :32], **caches)
    with pytest.raises(ValueError, match="`v_scale`: found a scale of its own"):
        tilefold.attention(q, k, k_scale=1.0, v_scale=2.0, **caches)
    assert torch.equal(cache.float(), before)


def test_deepseeks_heads(rand, pages):
    q, cache = rand(2, 1, 4, 576), rand(8, 16, 1, 576)
    out = tilefold.flash_attn_with_kvcache(q, cache, cache[..., :512], **pages)
    assert_close(out, wanted(q, cache, cache[..., :512], pages))


def test_version_3_reads_8_bit_caches_under_its_descales(rand, pages, device):
    q, caches = rand(2, 1, 4, 32).bfloat16().to(E4M3), quantised(rand(2, 8, 16, 2, 32), E4M3)
    scales, where = torch.rand(3, 2, 2, device=device) + 0.5, (pages["cache_seqlens"], None, None, pages["block_table"])
    descales = dict(zip(("q_descale", "k_descale", "v_descale"), scales, strict=True))
    out = v3.flash_attn_with_kvcache(q, *caches, *[None] * 5, *where, **descales)
    rows = caches.float()[:, pages["block_table"].long()].flatten(2, 3) * scales[1:, :, None, :, None]
    q = q.float() * scales[0].repeat_interleave(2, 1)[:, None, :, None]
    assert out.dtype == torch.bfloat16
    assert_close(out, reference.cached(q, *rows, pages["cache_seqlens"]))


@pytest.mark.parametrize("values_first", [True, False])
def test_version_3_takes_qv_over_neighbouring_caches(rand, pages, values_first):
    (qv, q), (v, k), pool = rand(2, 1, 4, 48).split(32, -1), rand(2, 1, 1, 48).split(32, -1), rand(8, 16, 1, 48)
    v_cache, k_cache = pool.split([32, 16], -1) if values_first else pool.split([16, 32], -1)[::-1]
    where = {"cache_seqlens": pages["cache_seqlens"], "page_table": pages["block_table"]}
    out = v3.flash_attn_with_kvcache(q, k_cache, v_cache, k, v, qv, **where)
    assert torch.equal(k_cache[1, 1], k[0, 0]) and torch.equal(v_cache[1, 1], v[0, 0])
    assert_close(out, wanted(torch.cat([q, qv], -1), torch.cat([k_cache, v_cache], -1), v_cache, pages, 1))
    with pytest.raises(ValueError, match="`qv`: found separate caches"):
        v3.flash_attn_with_kvcache(q, k_cache, v_cache.clone(), qv=qv, **where)
