import os
from collections import Counter

import pytest
import torch


def require_cuda():
    if not torch.cuda.is_available():
        assert "mma" not in os.environ.get("TILEFOLD_REQUIRE", ""), "CUDA is required"
        pytest.skip("there is no CUDA device")


def pytest_terminal_summary(terminalreporter):
    reasons = Counter(report.longrepr[2] for report in terminalreporter.stats.get("skipped", []))
    for reason, count in reasons.items():
        terminalreporter.write_line(f"{reason} ({count} tests)")


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture
def cuda():
    require_cuda()
    return torch.device("cuda", 0)


@pytest.fixture(params=["cpu", "cuda"])
def device(request):
    return request.getfixturevalue("cuda") if request.param == "cuda" else torch.device("cpu")


@pytest.fixture
def dtype(device):
    return torch.bfloat16 if device.type == "cuda" else torch.float32


@pytest.fixture
def rand(device, dtype):
    return lambda *shape, grad=False: torch.randn(shape, device=device, dtype=dtype, requires_grad=grad)


@pytest.fixture
def ints(device):
    return lambda *values: torch.tensor(values, device=device, dtype=torch.int32)


@pytest.fixture
def qkv(rand):
    """Few shapes are used, since each new kernel takes a software driver seconds to compile."""
    return rand(2, 24, 4, 32, grad=True), rand(2, 40, 2, 32, grad=True), rand(2, 40, 2, 32, grad=True)


@pytest.fixture
def compiler(device):
    """Inductor on the CPU needs a C++ compiler and most of a minute, and traces the same graph."""
    torch.compiler.reset()
    return "inductor" if device.type == "cuda" else "aot_eager"
