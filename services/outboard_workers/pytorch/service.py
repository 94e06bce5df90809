"""Gathers the PyTorch worker's operations."""

import torch

from outboard_workers.core.runtime.context import Runtime
from outboard_workers.pytorch import devices, private, resident
from outboard_workers.pytorch.services import autograd, models, modes, training  # noqa: F401

private.preload()

RUNTIME = Runtime(
    "torch", torch.__version__, start=torch.seed, hold=resident.hold, devices=devices.list_devices
)
