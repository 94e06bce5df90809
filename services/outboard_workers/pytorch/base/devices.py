"""Devices by name. Work that is meant for a GPU never runs on the CPU in silence."""

import re

import torch

from outboard.errors import DeviceNotFoundError
from outboard.v1.device_pb2 import Card, Device, ListDevicesResponse
from outboard_workers.core.runtime import nvidia

CPU = torch.device("cpu")


def list_devices(host: Device) -> ListDevicesResponse:
    gpus = [_describe_gpu(index) for index in range(torch.cuda.device_count())]
    return ListDevicesResponse(devices=[host, *gpus], why_no_gpu=[] if gpus else _why_no_gpu())


def _describe_gpu(index: int) -> Device:
    facts = torch.cuda.get_device_properties(index)
    card = Card(model=facts.name, compute_capability=f"{facts.major}.{facts.minor}")
    for known in nvidia.survey().cards:
        if known.uuid.endswith(str(facts.uuid)):
            card = known
    return Device(
        name=f"cuda:{index}",
        type="GPU",
        gpu_id=index,
        memory_limit=facts.total_memory,
        memory_used=torch.cuda.memory_allocated(index),
        memory_peak=torch.cuda.max_memory_allocated(index),
        card=card,
    )


def _why_no_gpu() -> list[str]:
    return nvidia.why_no_gpu("PyTorch", built_with_cuda=bool(torch.version.cuda))


def find_device(name: str) -> torch.device:
    if (name := name.lower()) in ("", "cpu"):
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


def seed(value: int, device: torch.device) -> None:
    """``torch.manual_seed`` takes far longer, since it also tells every kind of device."""
    torch.default_generator.manual_seed(value)
    if device.type == "cuda":
        torch.cuda.default_generators[device.index].manual_seed(value)


def get_random_state(device: torch.device) -> list[torch.Tensor]:
    on_gpu = [torch.cuda.get_rng_state(device)] if device.type == "cuda" else []
    return [torch.get_rng_state(), *on_gpu]


def set_random_state(state: list[torch.Tensor], device: torch.device) -> None:
    torch.set_rng_state(state[0])
    if device.type == "cuda" and state[1:]:
        torch.cuda.set_rng_state(state[1], device)
