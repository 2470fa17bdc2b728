"""Life among PyTorch's features: autocast, random state, checkpoints, compilation, threads and forks."""

import multiprocessing
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import reference
import torch
from reference import assert_close
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

import tilefold
from tilefold import _ops


def test_autocast_narrows_the_inputs_and_widens_their_gradients(qkv, device):
    narrow = [x.detach().bfloat16().requires_grad_() for x in qkv]
    q, k, v = narrow[0].float(), narrow[1].float(), narrow[2]
    with torch.autocast(device.type, torch.bfloat16):
        out = tilefold.flash_attn_func(q, k, v)
        with torch.no_grad():
            assert torch.equal(tilefold.flash_attn_func(q, k, v), out)
    assert out.dtype == torch.bfloat16
    assert_close(out, reference.dense(*narrow)[0], narrow)


def test_autocast_leaves_a_cache_in_its_own_dtype(rand, device, dtype):
    caches, new = rand(2, 2, 40, 2, 32), rand(2, 1, 2, 32).float()
    with torch.autocast(device.type, torch.float16):
        out = tilefold.flash_attn_with_kvcache(rand(2, 1, 4, 32).float(), *caches, new, new, cache_seqlens=9)
    assert out.dtype == dtype and torch.equal(caches[0, :, 9], new[:, 0].to(dtype))


def test_dropout_follows_manual_seed(qkv):
    def draw(seed):
        torch.manual_seed(seed)
        return [tilefold.attention(*qkv, dropout_p=0.25) for _ in range(2)]

    (first, second), again, other = draw(1), draw(1), draw(2)
    assert torch.equal(first, again[0]) and torch.equal(second, again[1])
    assert not torch.equal(first, second) and not torch.equal(first, other[0])


def test_the_backward_pass_drops_what_the_forward_pass_dropped(device, dtype):
    eye = torch.eye(32, device=device, dtype=dtype)[None, :, None].repeat(2, 1, 4, 1)
    v = eye.clone().requires_grad_()
    out = tilefold.attention(eye * 0, eye * 0, v, dropout_p=0.25)
    assert (out == 0).float().mean().item() == pytest.approx(0.25, abs=0.03)
    torch.testing.assert_close(torch.autograd.grad(out, v, eye)[0], out.transpose(1, 3))


def test_a_seed_gives_one_mask_on_every_backend(device, dtype):
    eye = torch.eye(32, device=device, dtype=dtype)[None, :, None].repeat(2, 1, 4, 1)
    here = tilefold.attention(eye, eye, eye, dropout_p=0.5, seed=2**64 - 7)
    there = tilefold.attention(*[eye.float().cpu()] * 3, dropout_p=0.5, seed=2**64 - 7)
    assert torch.equal(here.cpu() == 0, there == 0)
    assert not torch.equal(here, tilefold.attention(eye, eye, eye, dropout_p=0.5, seed=2**63 - 7))


@pytest.mark.parametrize(
    "how",
    [
        {"use_reentrant": True},
        {"use_reentrant": False},
        {"use_reentrant": False, "context_fn": lambda: create_selective_checkpoint_contexts([_ops.ATTEND.op])},
    ],
    ids=["reentrant", "plain", "selective"],
)
def test_checkpointing_recomputes_the_same_dropout(qkv, how):
    def gradients(wrap):
        torch.manual_seed(3)
        inputs = [x.detach().requires_grad_() for x in qkv]
        wrap(lambda *x: tilefold.attention(*x, dropout_p=0.3, deterministic=True).square(), *inputs).sum().backward()
        return [x.grad for x in inputs]

    kept, redone = gradients(lambda layer, *x: layer(*x)), gradients(lambda *all: checkpoint(*all, **how))
    assert all(map(torch.equal, kept, redone))


def arguments(operation, **given):
    defaults = {"bool": False, "float": 0.0, "SymInt": 0}
    return tuple(
        given.get(arg.name, defaults.get(str(arg.real_type).replace("int", "SymInt")))
        for arg in operation.op._schema.arguments
    )


@pytest.mark.parametrize(
    "case", ["dense", "biased", "packed", "cached", "latent", "append", "backward", "merge", "write", "copy"]
)
def test_every_operator_passes_opcheck(qkv, rand, ints, device, case):
    q, k, v = qkv
    dense, (k_cache, v_cache) = {"q": q, "k": k, "v": v, "deterministic": True}, rand(2, 2, 40, 2, 32)
    caches, token = {"k_cache": k_cache.clone(), "v_cache": v_cache.clone()}, rand(2, 1, 2, 32)
    cached = {"q": rand(2, 1, 4, 32), "cache_seqlens": ints(5, 9), **caches}
    packed = {name: x.detach().flatten(0, 1).requires_grad_() for name, x in zip("qkv", qkv, strict=True)}
    out, lse = (x.detach() for x in tilefold.attention(q, k, v, return_lse=True))
    state = {"out_a": out, "lse_a": lse, "out_b": -out, "lse_b": lse - 1}
    operation, given = {
        "dense": (_ops.ATTEND, dense | {"sinks": rand(4).float().requires_grad_(), "f32_output": True}),
        "biased": (_ops.ATTEND, dense | {"bias": rand(4, 1, 40, grad=True)}),
        "latent": (_ops.ATTEND, cached | {"v_cache": None, "latent": 32}),
        "packed": (_ops.ATTEND, dense | packed | {"cu_seqlens_q": ints(0, 5, 48), "cu_seqlens_k": ints(0, 9, 80)}),
        "cached": (_ops.ATTEND, cached),
        "append": (_ops.APPEND, cached | {"k": token, "v": -token}),
        "backward": (
            _ops.BACKWARD,
            dense | {n: dense[n].detach() for n in "qkv"} | {"out": out, "lse": lse, "dout": -out},
        ),
        "merge": (_ops.MERGE, {name: x.clone().requires_grad_() for name, x in state.items()}),
        "write": (_ops.WRITE_CACHE, caches | {"k": token[:, 0], "v": -token[:, 0], "slot_mapping": ints(3, 50)}),
        "copy": (_ops.COPY_PAGES, caches | {"page_copies": ints([0, 1])}),
    }[case]
    assert set(torch.library.opcheck(operation.op, arguments(operation, **given)).values()) == {"SUCCESS"}


def test_training_compiles_to_one_graph_for_all_lengths(rand, ints, compiler):
    def layers(x, cu):
        x = tilefold.scaled_dot_product_attention(*[x.transpose(1, 2)] * 3, is_causal=True).transpose(1, 2)
        x = tilefold.flash_attn_qkvpacked_func(torch.stack([x] * 3, 2), window_size=(4, 4)).flatten(0, 1)
        return tilefold.flash_attn_interface.flash_attn_varlen_func(x, x, x, cu, cu, x.shape[0], x.shape[0])

    compiled = torch.compile(layers, fullgraph=True, dynamic=True, backend=compiler)
    for length in (24, 29):
        x, cu = rand(2, length, 4, 32, grad=True), ints(0, 11, 2 * length)
        with torch._dynamo.config.patch(error_on_recompile=True), torch._functorch.config.patch(donated_buffer=False):
            assert_close(compiled(x, cu), layers(x, cu), (x,))


def test_compiled_dropout_under_autocast_draws_anew_and_follows_the_seed(qkv, device, compiler):
    @torch.compile(fullgraph=True, backend=compiler)
    def layer(*inputs):
        with torch.autocast(device.type, torch.bfloat16):
            return tilefold.flash_attn_func(*inputs, 0.5)

    inputs, outs = [x.detach().float() for x in qkv], []
    for _ in range(2):
        torch.manual_seed(5)
        outs += [layer(*inputs), layer(*inputs)]
    assert outs[0].dtype == torch.bfloat16 and torch.equal(outs[0], outs[2]) and not torch.equal(outs[0], outs[1])


def test_compiled_appends_reach_the_cache(rand, ints, compiler):
    def steps(pool, q, new, lengths):
        tilefold.flash_attn_with_kvcache(q, *pool.unbind(), new, -new, cache_seqlens=lengths)
        tilefold.write_cache(new[:, 0], new[:, 0], pool[0], pool[1], lengths - 2)
        return tilefold.flash_attn_with_kvcache(q, *pool.unbind(), 2 * new, new, cache_seqlens=lengths + 1)

    pool, inputs = rand(2, 2, 40, 2, 32), (rand(2, 1, 4, 32), rand(2, 1, 2, 32), ints(4, 9))
    eager, compiled = pool.clone(), pool.clone()
    out = torch.compile(steps, fullgraph=True, backend=compiler)(compiled, *inputs)
    assert torch.equal(out, steps(eager, *inputs))
    assert torch.equal(compiled, eager) and not torch.equal(compiled, pool)


def test_meta_tensors_get_shapes():
    q = torch.empty(2, 24, 4, 32, device="meta")
    out, lse = tilefold.attention(q, q, q[..., :16], return_lse=True)
    assert (out.shape, lse.shape, out.device.type) == ((2, 24, 4, 16), (2, 4, 24), "meta")


def test_inference_mode_works(qkv):
    with torch.inference_mode():
        out = tilefold.attention(*(x.clone() for x in qkv))
    assert_close(out, reference.dense(*qkv)[0])


def test_threads_each_get_their_own_answer(rand):
    def work(inputs):
        assert_close(tilefold.attention(*inputs), reference.dense(*inputs)[0], inputs)

    jobs = [[rand(2, length, 4, 32, grad=True) for length in (24, 30 + n, 30 + n)] for n in range(24)]
    with ThreadPoolExecutor(6) as pool:
        list(pool.map(work, jobs))


def attend_in_a_worker(_):
    with pytest.raises(RuntimeError, match="spawn"):
        tilefold.attention(*torch.ones(3, 1, 8, 2, 32))
    return True


@pytest.mark.skipif("fork" not in multiprocessing.get_all_start_methods(), reason="this platform cannot fork")
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_forked_workers_run_beside_it_and_never_hang(qkv):
    before = tilefold.attention(*qkv)
    how = {"num_workers": 2, "multiprocessing_context": "fork", "timeout": 60}
    for _ in torch.utils.data.DataLoader(range(4), **how):
        assert torch.equal(tilefold.attention(*qkv), before)
    assert all(torch.utils.data.DataLoader(range(2), collate_fn=attend_in_a_worker, **how))


def test_importing_it_starts_nothing():
    check = "import sys, torch, tilefold; assert not {'transformers', 'torch._dynamo'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", f"{check}; assert not torch.cuda.is_initialized()"], check=True)
