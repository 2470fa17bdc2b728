"""The stand-ins for flash-attn 2 and 3."""

import inspect

import pytest
import reference
import torch
from reference import assert_close, assert_lse

import tilefold
from tilefold import flash_attn_interface as v3

TAIL = (
    "dropout_p=0.0 softmax_scale=None causal=False window_size=(-1,-1) softcap=0.0 alibi_slopes=None "
    "deterministic=False return_attn_probs=False"
)
CU = "cu_seqlens_q cu_seqlens_k max_seqlen_q max_seqlen_k"
DESCALES = "q_descale=None k_descale=None v_descale=None"
MASK = "window_size=(-1,-1) attention_chunk=0 softcap=0.0"
TAIL_3 = (
    f"softmax_scale=None causal=False qv=None {DESCALES} {MASK} num_splits=1 pack_gqa=None deterministic=False "
    "sm_margin=0 return_attn_probs=False"
)
CACHE = "rotary_cos=None rotary_sin=None cache_seqlens=None cache_batch_idx=None cache_leftpad=None"
SIGNATURES = {
    tilefold.flash_attn_func: f"q k v {TAIL}",
    tilefold.flash_attn_kvpacked_func: f"q kv {TAIL}",
    tilefold.flash_attn_qkvpacked_func: f"qkv {TAIL}",
    tilefold.flash_attn_varlen_func: f"q k v {CU} {TAIL} block_table=None",
    tilefold.flash_attn_varlen_kvpacked_func: f"q kv {CU} {TAIL}",
    tilefold.flash_attn_varlen_qkvpacked_func: f"qkv cu_seqlens max_seqlen {TAIL}",
    tilefold.flash_attn_with_kvcache: f"q k_cache v_cache k=None v=None {CACHE} block_table=None softmax_scale=None "
    "causal=False window_size=(-1,-1) softcap=0.0 rotary_interleaved=True alibi_slopes=None num_splits=0 "
    "return_softmax_lse=False",
    v3.flash_attn_func: f"q k v {TAIL_3}",
    v3.flash_attn_varlen_func: f"q k v {CU} seqused_q=None seqused_k=None {TAIL_3}",
    v3.flash_attn_qkvpacked_func: f"qkv softmax_scale=None causal=False {DESCALES} {MASK} deterministic=False "
    "num_heads_q=None sm_margin=0 return_attn_probs=False",
    v3.flash_attn_with_kvcache: f"q k_cache v_cache k=None v=None qv=None {CACHE} page_table=None cu_seqlens_q=None "
    f"cu_seqlens_k_new=None max_seqlen_q=None rotary_seqlens=None {DESCALES} softmax_scale=None causal=False {MASK} "
    "rotary_interleaved=True scheduler_metadata=None num_splits=0 pack_gqa=None sm_margin=0 return_softmax_lse=False",
    v3.flash_attn_combine: "out_partial lse_partial out=None out_dtype=None",
}
OPTIONS = {"scale": 0.2, "causal": True, "window_size": (9, -1), "softcap": 3.0}
FLASH_OPTIONS = {name.replace("scale", "softmax_scale"): value for name, value in OPTIONS.items()}


@pytest.fixture
def slopes(device):
    return torch.rand(4, device=device)


@pytest.mark.parametrize("function", SIGNATURES, ids=lambda function: f"{function.__module__}.{function.__name__}")
def test_signatures_are_flash_attns(function):
    parameters = inspect.signature(function).parameters.values()
    assert all(parameter.kind == parameter.POSITIONAL_OR_KEYWORD for parameter in parameters)
    found = [str(parameter.replace(annotation=parameter.empty)).replace(" ", "") for parameter in parameters]
    assert found == SIGNATURES[function].split()


@pytest.mark.parametrize("lead", ["q, k, v", "q, kv", "qkv"])
@pytest.mark.parametrize("varlen", [False, True])
def test_the_six_functions_honour_every_option(rand, ints, slopes, lead, varlen):
    fused, cu = rand(*([48] if varlen else [2, 24]), 3, 4, 32, grad=True), ints(0, 7, 48)
    q, k, v = fused.unbind(-3)
    name, tensors = {"q, k, v": ("", [q, k, v]), "q, kv": ("kvpacked_", [q, fused[..., 1:, :, :]])}.get(
        lead, ("qkvpacked_", [fused])
    )
    where = [] if not varlen else [cu, 41] if lead == "qkv" else [cu, cu, 41, 41]
    function = getattr(tilefold, f"flash_attn_{'varlen_' * varlen}{name}func")
    out, lse, probabilities = function(*tensors, *where, 0.0, *OPTIONS.values(), slopes, True, True)
    plain = reference.packed if varlen else reference.dense
    wanted, wanted_lse = plain(q, k, v, *[cu] * 2 * varlen, alibi_slopes=slopes, **OPTIONS)
    assert_lse(lse, wanted_lse)
    assert_close(out, wanted, (fused,))
    assert probabilities.numel() == 0


def test_dropout_is_honoured_and_its_mask_refused(qkv):
    assert not torch.equal(tilefold.flash_attn_func(*qkv, 0.5), tilefold.flash_attn_func(*qkv, 0.5))
    with pytest.raises(ValueError, match="`return_attn_probs`"):
        tilefold.flash_attn_func(*qkv, 0.5, return_attn_probs=True)


def test_varlen_reads_pages(rand, ints):
    q, (k, v), table = rand(2, 1, 4, 32), rand(2, 8, 16, 2, 32), ints([5, 1], [2, 7])
    out = tilefold.flash_attn_varlen_func(q[:, 0], k, v, ints(0, 1, 2), ints(0, 17, 49), 1, 32, block_table=table)
    assert_close(out[:, None], reference.cached(q, k, v, ints(17, 32), table))


def rotate(x, cos, sin, positions, interleaved):
    half = cos.shape[1]
    first, second = (
        (slice(0, 2 * half, 2), slice(1, 2 * half, 2)) if interleaved else (slice(half), slice(half, 2 * half))
    )
    cos, sin, turned = cos[positions][:, None, None], sin[positions][:, None, None], x.to(torch.float32, copy=True)
    turned[..., first] = x[..., first] * cos - x[..., second] * sin
    turned[..., second] = x[..., first] * sin + x[..., second] * cos
    return turned.to(x.dtype)


@pytest.mark.parametrize("interleaved", [False, True])
@pytest.mark.parametrize("function", [tilefold.flash_attn_with_kvcache, v3.flash_attn_with_kvcache], ids=["2", "3"])
def test_kvcache_appends_rotates_and_picks_rows(rand, ints, function, interleaved):
    q, (k, v), caches, angles = rand(2, 1, 4, 32), rand(2, 2, 1, 2, 32), rand(2, 3, 40, 2, 32), rand(40, 8).float()
    lengths, rows, pads, wanted = ints(30, 8), ints(2, 0), ints(25, 1), caches.clone()
    tables = {"rotary_cos": angles.cos(), "rotary_sin": angles.sin(), "rotary_interleaved": interleaved}
    where = {"cache_seqlens": lengths, "cache_batch_idx": rows, "cache_leftpad": pads}
    out, lse = function(q, *caches, k, v, return_softmax_lse=True, **tables, **where, **FLASH_OPTIONS)
    q, k = (rotate(x, angles.cos(), angles.sin(), lengths, interleaved) for x in (q, k))
    wanted[0, rows, lengths], wanted[1, rows, lengths] = k[:, 0], v[:, 0]
    torch.testing.assert_close(caches, wanted)
    assert_close(out, reference.cached(q, *wanted[:, rows], lengths + 1, pads=pads, **OPTIONS))
    assert lse.shape == (2, 4, 1)


@pytest.mark.parametrize("lengths", [None, 11])
def test_kvcache_takes_one_length_or_none_and_a_larger_cache(rand, lengths):
    q, caches = rand(2, 1, 4, 32), rand(2, 3, 40, 2, 32)
    out = tilefold.flash_attn_with_kvcache(q, *caches, cache_seqlens=lengths)
    assert_close(out, reference.dense(q, *caches[:, :2, :lengths])[0])
    with pytest.raises(ValueError, match="`cache_seqlens`: found nothing"):
        tilefold.flash_attn_with_kvcache(q, *caches, *caches[:, :2, :1])


def test_kvcache_takes_pages_slopes_and_splits(rand, ints, slopes):
    q, caches, table, lengths = rand(2, 1, 4, 32), rand(2, 8, 16, 2, 32), ints([5, 1], [2, 7]), ints(17, 32)
    where = {"cache_seqlens": lengths, "block_table": table}
    out = tilefold.flash_attn_with_kvcache(q, *caches, alibi_slopes=slopes, num_splits=2, **where)
    assert_close(out, reference.cached(q, *caches, lengths, table, alibi_slopes=slopes))
    with pytest.raises(ValueError, match="`num_splits`"):
        tilefold.flash_attn_with_kvcache(q, *caches, num_splits=-2, **where)


def test_version_3_dense_and_fused(rand):
    fused = rand(2, 24, 8, 32)
    q, k, v = fused.split([4, 2, 2], 2)
    wanted, wanted_lse = reference.dense(q, k, v, **OPTIONS)
    for out, lse in (
        v3.flash_attn_func(q, k, v, return_attn_probs=True, **FLASH_OPTIONS),
        v3.flash_attn_qkvpacked_func(fused, num_heads_q=4, return_attn_probs=True, **FLASH_OPTIONS),
    ):
        assert_lse(lse, wanted_lse)
        assert_close(out, wanted)
    assert_close(v3.flash_attn_qkvpacked_func(torch.stack([q] * 3, 2)), reference.dense(q, q, q)[0])


def test_version_3_uses_only_the_first_tokens_of_each_sequence(qkv, ints):
    q, k, v = (x.flatten(0, 1) for x in qkv)
    out = v3.flash_attn_varlen_func(
        q, k, v, ints(0, 24, 48), ints(0, 40, 80), 24, 40, ints(24, 5), ints(31, 9), causal=True
    )
    keys = [torch.cat([x[:31], x[40:49]]) for x in (k, v)]
    wanted, _ = reference.packed(q[:29], *keys, ints(0, 24, 29), ints(0, 31, 40), causal=True)
    assert_close(out, torch.cat([wanted, wanted.new_zeros(19, 4, 32)]), qkv)


def test_version_3_appends_a_mixed_batch_to_pages(rand, ints):
    q, (k, v), caches, table = rand(4, 4, 32), rand(2, 4, 2, 32), rand(2, 8, 16, 2, 32), ints([5, 1], [2, 7])
    where = {"page_table": table, "cu_seqlens_q": ints(0, 1, 4), "cu_seqlens_k_new": ints(0, 1, 4), "max_seqlen_q": 3}
    out = v3.flash_attn_with_kvcache(
        q, *caches, k, v, cache_seqlens=ints(20, 15), causal=True, scheduler_metadata=tilefold.Schedule(), **where
    )
    assert torch.equal(caches[0, 7, :2], k[2:])
    assert_close(out[None, :1], reference.cached(q[None, :1], *caches, ints(21), table[:1], causal=True))
    assert_close(out[None, 1:], reference.cached(q[None, 1:], *caches, ints(18), table[1:], causal=True))


def test_version_3_takes_chunks_and_qv(qkv, rand, ints, device):
    q, k, v, qv = qkv[0].detach()[..., :16], qkv[1].detach()[..., :16], rand(2, 40, 2, 16), rand(2, 24, 4, 16)
    chunks = torch.arange(40, device=device) // 9 == torch.arange(16, 40, device=device)[:, None] // 9
    extra = torch.einsum("bihd,bjhd->bhij", qv.double(), v.double().repeat_interleave(2, 2)) * 32**-0.5
    wanted = reference.dense(q, k, v, scale=32**-0.5, bias=extra, mask=chunks)[0]
    assert_close(v3.flash_attn_func(q, k, v, qv=qv, attention_chunk=9), wanted)
    flat, where = [x.flatten(0, 1) for x in (q, k, v, qv)], (ints(0, 24, 48), ints(0, 40, 80), 24, 40)
    assert_close(v3.flash_attn_varlen_func(*flat[:3], *where, qv=flat[3], attention_chunk=9), wanted.flatten(0, 1))
    with torch.no_grad():
        wanted = reference.dense(*qkv, mask=chunks)[0]
        assert_close(v3.flash_attn_with_kvcache(*qkv, attention_chunk=9), wanted)


def test_version_3_combines_parts(qkv, dtype):
    q, k, v = (x.detach() for x in qkv)
    parts = [reference.dense(q, k[:, n : n + 14], v[:, n : n + 14]) for n in (0, 14, 28)]
    outs, lses = (torch.stack(side).float() for side in zip(*parts, strict=True))
    into = torch.empty_like(q)
    (out, lse), (wanted, wanted_lse) = v3.flash_attn_combine(outs, lses.mT, into, dtype), reference.dense(q, k, v)
    assert out is into
    assert_close(out, wanted)
    assert_lse(lse, wanted_lse.mT)


@pytest.mark.parametrize(
    "argument",
    [
        *[{name: torch.ones(1)} for name in ("q_descale", "k_descale", "v_descale", "rotary_seqlens")],
        *[{"scheduler_metadata": torch.ones(1)}, {"pack_gqa": False}, {"sm_margin": 4}],
    ],
    ids=lambda argument: next(iter(argument)),
)
def test_version_3_refuses_what_it_cannot_honour(argument):
    (name,) = argument
    functions = [function for function, signature in SIGNATURES.items() if f" {name}=" in signature]
    assert functions
    for function in functions:
        required = [word for word in SIGNATURES[function].split() if "=" not in word]
        with pytest.raises((TypeError, ValueError), match=f"`{name}`"):
            function(*[torch.ones(1, 1, 1, 8)] * len(required), **argument)
