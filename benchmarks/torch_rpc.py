"""The MLP step through ``torch.distributed.rpc``. Run as a module, this is the remote side."""

import os
import subprocess
import sys
import tempfile
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache

import torch
from torch import nn
from torch.distributed import rpc

# So low that nothing is learned. Once a model has memorized its data, its gradients shrink to
# denormal numbers, which slow whichever contender has trained longest.
RATE = 1e-6


def make_mlp() -> nn.Module:
    return nn.Sequential(nn.Linear(784, 256), nn.ReLU(), nn.Linear(256, 10))


def stepper(module: nn.Module) -> Callable[[torch.Tensor, torch.Tensor], float]:
    """The ordinary training step, in this process."""
    optimizer = torch.optim.SGD(module.parameters(), lr=RATE, momentum=0.9)

    def step(x: torch.Tensor, y: torch.Tensor) -> float:
        optimizer.zero_grad()
        loss = nn.functional.cross_entropy(module(x), y)
        loss.backward()
        optimizer.step()
        return loss.item()

    return step


@cache
def _mlp_step() -> Callable[[torch.Tensor, torch.Tensor], float]:
    return stepper(make_mlp())


def remote_step(x: torch.Tensor, y: torch.Tensor) -> float:
    return _mlp_step()(x, y)


def _join(rank: int, meeting_file: str) -> None:
    os.environ["TP_SOCKET_IFNAME"] = os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    options = rpc.TensorPipeRpcBackendOptions(init_method=f"file://{meeting_file}")
    with warnings.catch_warnings(action="ignore"):
        rpc.init_rpc(f"rank{rank}", rank=rank, world_size=2, rpc_backend_options=options)


@contextmanager
def connected() -> Iterator[Callable[[torch.Tensor, torch.Tensor], float]]:
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, "-m", "benchmarks.torch_rpc", f"{folder}/meet"]
        with subprocess.Popen(command, stderr=subprocess.DEVNULL):
            _join(0, f"{folder}/meet")
            try:
                yield lambda x, y: float(rpc.rpc_sync("rank1", remote_step, (x, y)))
            finally:
                with warnings.catch_warnings(action="ignore"):
                    rpc.shutdown()


if __name__ == "__main__":
    _join(1, sys.argv[1])
    rpc.shutdown()  # Serves until the other side leaves.
