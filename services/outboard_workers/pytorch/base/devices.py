"""Devices by name. Work that is meant for a GPU never runs on the CPU in silence."""

import gc
import logging
import re
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import NamedTuple

import torch

from outboard.errors import DeviceNotFoundError
from outboard.v1.device_pb2 import Card, Device, ListDevicesResponse
from outboard_workers.core.runtime import gpus, nvidia
from outboard_workers.pytorch.base import cuda_kernels

log = logging.getLogger(__name__)

CPU = torch.device("cpu")


class _Found(NamedTuple):
    usable: list[int]
    #: Why CUDA cannot use a card that the driver lists.
    trouble: str = ""


class CudaGpus(gpus.Gpus):
    def __init__(self) -> None:
        #: Asking about any other would start a CUDA context there, of some hundred megabytes.
        self._in_use: list[int] = []

    def use(self, index: int) -> torch.device:
        if index not in self._in_use:
            if not self._in_use:
                torch.cuda.set_device(index)
                cuda_kernels.install()
            whole = torch.cuda.get_device_properties(index).total_memory
            torch.cuda.set_per_process_memory_fraction(gpus.memory_limit(whole) / whole, index)
            self._in_use.append(index)
            self.has_cache = True
        return torch.device("cuda", index)

    def synchronize(self) -> None:
        """``torch.cuda.synchronize()`` would wait for the current device alone."""
        for index in self._in_use:
            torch.cuda.synchronize(index)

    def check(self, error: BaseException | None = None) -> None:
        """A kernel runs after its launch, so its failure may show in any call, or not yet."""
        try:
            self.synchronize()
            if not self._in_use and "CUDA error" in str(error):  # A model named a GPU by itself.
                torch.cuda.synchronize()
        except (RuntimeError, AssertionError) as fault:  # The second is a CPU build's.
            if "CUDA error" in (cause := _first_line(fault)) and "out of memory" not in cause:
                raise gpus.GpuFault(cause) from None

    def release_cache(self) -> None:
        if self._in_use:
            gc.collect()  # A released model lives on in reference cycles.
        torch.cuda.empty_cache()

    @contextmanager
    def full_precision(self) -> Iterator[None]:
        # The older flags, since torch.export reads those and refuses a mix of old and new.
        matmul = torch.backends.cuda.matmul
        allowed, matmul.allow_tf32 = matmul.allow_tf32, False
        try:
            with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
                yield
        finally:
            matmul.allow_tf32 = allowed


GPUS = CudaGpus()


def list_devices(host: Device) -> ListDevicesResponse:
    found = list(map(_describe_gpu, _find_gpus().usable))
    return ListDevicesResponse(devices=[host, *found], why_no_gpu=[] if found else _why_no_gpu())


def find_device(name: str) -> torch.device:
    if (name := name.lower()) in ("", "cpu"):
        return CPU
    usable, trouble = _find_gpus()
    if name == "auto":
        return GPUS.use(usable[0]) if usable else CPU
    match = re.fullmatch(r"cuda(?::([0-9]{1,3}))?", name)
    if match and int(match[1] or 0) in usable:
        return GPUS.use(int(match[1] or 0))
    known = ", ".join(["cpu", *(f"cuda:{index}" for index in usable)])
    cause = trouble or ("" if usable or torch.version.cuda else "its PyTorch is a CPU build")
    because = f", because {cause}" if cause else ""
    raise DeviceNotFoundError(f"there is no device {name!r}; this worker has only {known}{because}")


def gpu_name(device: torch.device) -> str:
    """Empty for the CPU."""
    return "" if device.type == "cpu" else str(device)


def memory_limit(device: torch.device) -> int:
    return gpus.memory_limit(torch.cuda.get_device_properties(device).total_memory)


@cache
def _find_gpus() -> _Found:
    """``device_count`` asks NVML until CUDA has started, so it counts cards that cannot be used."""
    if not torch.cuda.device_count():
        return _Found([])
    try:
        torch.cuda.init()
    except (RuntimeError, AssertionError) as error:
        cause = nvidia.too_old_for(torch.version.cuda or "") or _first_line(error)
        found = _Found([], f"CUDA does not start: {cause}")
    else:
        built_for = [re.sub(r"\D", "", each) for each in torch.cuda.get_arch_list()]
        oldest = min((divmod(int(each), 10) for each in built_for), default=(0, 0))
        cards = range(torch.cuda.device_count())
        found = _Found([at for at in cards if torch.cuda.get_device_capability(at) >= oldest])
        if old := [torch.cuda.get_device_name(at) for at in cards if at not in found.usable]:
            needed = "{}.{}".format(*oldest)
            cause = f"this PyTorch needs compute capability {needed}, and the {old[0]} is older"
            found = found._replace(trouble=cause)
    if found.trouble:
        log.warning("a GPU cannot be used, because %s", found.trouble)
    return found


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
        memory_limit=gpus.memory_limit(facts.total_memory),
        memory_used=torch.cuda.memory_allocated(index),
        memory_peak=torch.cuda.max_memory_allocated(index),
        card=card,
    )


def _why_no_gpu() -> list[str]:
    return nvidia.why_no_gpu("PyTorch", bool(torch.version.cuda), _find_gpus().trouble)


def _first_line(error: BaseException) -> str:
    """The others are advice on debugging PyTorch."""
    return str(error).strip().partition("\n")[0]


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
