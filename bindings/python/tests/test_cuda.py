"""Streams, graphs, memory and the compiler of PyTorch on CUDA."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import reference
import torch
from reference import assert_close

import tilefold


@pytest.fixture
def device(cuda):
    return cuda


def test_work_goes_on_the_current_stream(qkv):
    def attend(value):
        q, k, v = (x.detach().clone() for x in qkv)
        torch.cuda.synchronize()
        with torch.cuda.stream(torch.cuda.Stream()):
            torch.cuda._sleep(50_000_000)
            return tilefold.attention(q, k, v.fill_(value)).float().mean().item()

    attend(0)
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(attend, range(1, 5))) == pytest.approx([1, 2, 3, 4], rel=1e-2)


def test_another_device_than_the_current_one_works(qkv):
    if torch.cuda.device_count() < 2:
        pytest.skip("there is only one CUDA device")
    inputs = [x.detach().to("cuda:1").requires_grad_() for x in qkv]
    assert_close(tilefold.attention(*inputs), reference.dense(*inputs)[0], inputs)
    assert torch.cuda.current_device() == 0


def test_a_captured_step_stays_right_as_lengths_grow(rand, ints):
    q, new, layers, lengths = rand(2, 1, 4, 32), rand(2, 1, 2, 32), rand(2, 2, 512, 16, 2, 32), ints(100, 3)
    table = torch.randperm(512, device=q.device).int().view(2, -1)

    def step():
        where = {"block_table": table, "cache_seqlens": lengths, "schedule": tilefold.Schedule()}
        return [tilefold.attention(q, new, new, k_cache=k, v_cache=v, **where) for k, v in layers]

    step()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        outs = step()
    for growth in (1, 3000):
        lengths += growth
        graph.replay()
        for out, caches in zip(outs, layers, strict=True):
            assert_close(out, reference.cached(q, *caches, lengths + 1, table))


def test_the_first_call_of_a_process_can_be_captured(device):
    program = """
import torch, tilefold
x, graph = torch.zeros(1, 64, 2, 32, device="cuda").half(), torch.cuda.CUDAGraph()
with torch.cuda.graph(graph):
    out = tilefold.attention(x, x, x)
x.fill_(2)
graph.replay()
assert out.eq(2).all()
"""
    subprocess.run([sys.executable, "-c", program], check=True)


def test_each_replay_of_a_training_graph_drops_anew(device):
    eye = torch.eye(32, device=device).bfloat16()[None, :, None].repeat(2, 1, 4, 1)
    v, zero, outs = eye.clone().requires_grad_(), eye * 0, []
    layer = torch.cuda.make_graphed_callables(lambda v: tilefold.flash_attn_func(zero, zero, v, 0.25), (v,))
    for seed in (1, None, 1):
        if seed:
            torch.manual_seed(seed)
        out = layer(v)
        torch.testing.assert_close(torch.autograd.grad(out, v, eye)[0], out.transpose(1, 3))
        outs.append(out.clone())
    assert torch.equal(outs[0], outs[2]) and not torch.equal(outs[0], outs[1])


def test_the_fastest_kernels_read_the_seed_as_mma_does(rand):
    inputs = [rand(4, 2048, 8, 64, grad=True) for _ in range(3)]
    fastest, plain = (tilefold.attention(*inputs, dropout_p=0.5, seed=9, kernels=name) for name in (None, "mma"))
    assert_close(fastest, plain, inputs)


def test_nothing_is_copied_and_the_workspace_is_pytorchs(rand):
    q, (k, v) = rand(1, 8, 1, 32).transpose(1, 2), rand(2, 1, 2, 1 << 18, 32).transpose(2, 3)
    before = torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    out = tilefold.attention(q, k, v)
    assert torch.cuda.memory_allocated() - before == out.nbytes
    assert out.nbytes < torch.cuda.max_memory_allocated() - before < k.nbytes / 16


def test_a_workspace_that_does_not_fit_raises_pytorchs_error(rand):
    q, k = rand(1, 1024, 32, 32), rand(1, 1 << 14, 32, 32)
    torch.cuda.empty_cache()
    room = torch.cuda.memory_reserved() + (40 << 20)
    torch.cuda.set_per_process_memory_fraction(room / torch.cuda.get_device_properties(0).total_memory)
    try:
        with pytest.raises(torch.OutOfMemoryError, match="out of device memory"):
            tilefold.attention(q, k, k, num_splits=32)
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)


def test_a_call_never_waits_for_the_gpu(qkv, ints):
    inputs, cu_q, cu_k = [x.flatten(0, 1) for x in qkv], ints(0, 5, 48), ints(0, 9, 80)
    for cycles in (1, 1_000_000_000):
        torch.cuda._sleep(cycles)
        out = tilefold.flash_attn_varlen_func(*inputs, cu_q, cu_k, 43, 71, 0.1)
        torch.autograd.grad(out.sum(), qkv)
    assert not torch.cuda.current_stream().query()


def test_old_plans_make_room_for_new_lengths(rand):
    q, k = rand(1, 1, 4, 32), rand(1, 1500, 2, 32)
    outs = [tilefold.attention(q, k[:, :length], k[:, :length]) for length in (*range(1, 1501), 1)]
    assert torch.equal(outs[0], outs[-1])
    assert_close(outs[-2], reference.dense(q, k, k)[0])


def test_deterministic_algorithms_reach_the_backward_pass(rand):
    x, pull = rand(1, 4096, 4, 32, grad=True), rand(1, 4096, 4, 32)
    out = tilefold.attention(x, x.detach(), x.detach())
    torch.use_deterministic_algorithms(True)
    try:
        first, *others = (torch.autograd.grad(out, x, pull, retain_graph=True)[0] for _ in range(10))
    finally:
        torch.use_deterministic_algorithms(False)
    assert all(torch.equal(first, other) for other in others)


@pytest.mark.skipif(not Path("/proc/self/maps").exists(), reason="this platform does not list loaded libraries")
def test_the_only_nvrtc_is_pytorchs(qkv):
    from tilefold import _nvrtc

    tilefold.attention(*qkv)
    loaded = {line.split()[-1] for line in Path("/proc/self/maps").read_text().splitlines() if "libnvrtc.so" in line}
    assert loaded == {str(_nvrtc.find(torch.version.cuda.partition(".")[0]).resolve())}
