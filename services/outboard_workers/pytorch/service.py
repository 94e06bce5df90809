"""Gathers the PyTorch worker's operations."""

import torch

from outboard_workers.core.runtime.context import Runtime
from outboard_workers.pytorch.base import devices, private_api, tensors
from outboard_workers.pytorch.rpc import autograd, models, modes, training  # noqa: F401
from outboard_workers.pytorch.tasks import offline

private_api.preload()


def _start() -> None:
    torch.seed()
    offline.go_offline()


RUNTIME = Runtime(
    "torch",
    torch.__version__,
    start=_start,
    hold=tensors.hold,
    devices=devices.list_devices,
    gpus=devices.GPUS,
)
