"""Gathers the PyTorch worker's operations."""

import torch

from outboard_workers.core.runtime.context import Runtime
from outboard_workers.pytorch.base import devices, private_api, tensors
from outboard_workers.pytorch.rpc import autograd, models, modes, training  # noqa: F401

private_api.preload()

RUNTIME = Runtime(
    "torch", torch.__version__, start=torch.seed, hold=tensors.hold, devices=devices.list_devices
)
