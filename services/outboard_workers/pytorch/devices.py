"""Devices by name. Work that is meant for a GPU never runs on the CPU in silence."""

import re

import torch

from outboard.errors import DeviceNotFoundError

CPU = torch.device("cpu")


def find_device(name: str) -> torch.device:
    if name in ("", "cpu"):
        return CPU
    gpus = torch.cuda.device_count()
    if name == "auto":
        return torch.device("cuda", 0) if gpus else CPU
    match = re.fullmatch(r"cuda(?::([0-9]{1,3}))?", name)
    if match and int(match[1] or 0) < gpus:
        return torch.device("cuda", int(match[1] or 0))
    known = ", ".join(["cpu", *(f"cuda:{index}" for index in range(gpus))])
    cause = "" if gpus or torch.version.cuda else ", because its PyTorch is a CPU build"
    raise DeviceNotFoundError(f"there is no device {name!r}; this worker has only {known}{cause}")


def get_random_state(device: torch.device) -> list[torch.Tensor]:
    on_gpu = [torch.cuda.get_rng_state(device)] if device.type == "cuda" else []
    return [torch.get_rng_state(), *on_gpu]


def set_random_state(state: list[torch.Tensor], device: torch.device) -> None:
    torch.set_rng_state(state[0])
    if device.type == "cuda" and state[1:]:
        torch.cuda.set_rng_state(state[1], device)
