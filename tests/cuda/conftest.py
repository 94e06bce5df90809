"""These tests run on a GPU in ``make test-cuda``, and otherwise on the CPU.

They need only PyTorch, and compare the worker with plain PyTorch on the same device.
"""

import os
from pathlib import Path

import pytest
import torch
from torch import nn

from tests.pytorch.conftest import bundle, twin  # noqa: F401
from tests.support import TEST_DEVICE, Served

DEVICE = torch.device(TEST_DEVICE or "cpu")
ON_GPU = DEVICE.type == "cuda"
if ON_GPU:
    DEVICE = torch.device("cuda", DEVICE.index or 0)
#: A GPU's kernels add in any order, and its convolutions round to TF32.
CLOSE = {"rtol": 1e-2, "atol": 1e-3} if ON_GPU else {"rtol": 1e-5, "atol": 1e-6}

needs_gpu = pytest.mark.skipif(not ON_GPU, reason="it needs a GPU; see 'make test-cuda'")


class Asserting(nn.Module):
    """A negative input trips a device-side assert, which no range check foresees."""

    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(4, 3)

    def forward(self, x):
        torch._assert_async((x > -100).all(), "a number is far below zero")
        return self.linear(x)


@pytest.fixture(scope="session", autouse=True)
def _has_the_device():
    if ON_GPU and not torch.cuda.is_available():
        pytest.exit(f"PyTorch {torch.__version__} finds no GPU; 'outboard devices' says why", 1)


@pytest.fixture(scope="session")
def emptied(tmp_path_factory):
    """On the CPU: a folder with a file for each process of ``fragile`` that emptied its cache."""
    return tmp_path_factory.mktemp("emptied")


@pytest.fixture(scope="session")
def fragile_worker(emptied):
    paths = [str(Path(__file__).parent / "stand_in"), os.getenv("PYTHONPATH", "")]
    stand_in = {"PYTHONPATH": os.pathsep.join(filter(None, paths)), "EMPTIED": str(emptied)}
    worker = Served("pytorch", "--max-gpu-bytes", "1G", env={} if ON_GPU else stand_in)
    yield worker
    worker.stop()


@pytest.fixture
def fragile(fragile_worker):
    """A client of a worker whose device fails as a GPU does. On the CPU, that is simulated."""
    with fragile_worker.connect() as client:
        yield client


def assert_close_weights(theirs, module):
    ours = {name: value.cpu() for name, value in module.state_dict().items()}
    torch.testing.assert_close({n: torch.tensor(v) for n, v in theirs.items()}, ours, **CLOSE)


def mlp():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 16), nn.BatchNorm1d(16), nn.Tanh(), nn.Linear(16, 3))


def rows(count=8, seed=0):
    x = torch.randn(count, 4, generator=torch.Generator().manual_seed(seed))
    return x, x[:, :3].argmax(dim=1)
