"""The GPU memory of each process, from NVIDIA's driver. It starts no CUDA context."""

from collections import Counter
from contextlib import suppress
from functools import cache
from typing import Any


def by_pid() -> Counter[int]:
    """Bytes on all cards together, with the CUDA context and the allocator's cache.

    Empty if there is no driver. In a container, a driver that reports the host's process ids
    gives none that match.
    """
    used = Counter[int]()
    if nvml := _nvml():
        with suppress(nvml.NVMLError):
            for index in range(nvml.nvmlDeviceGetCount()):
                with suppress(nvml.NVMLError):  # Another container's card, or a MIG parent.
                    card = nvml.nvmlDeviceGetHandleByIndex(index)
                    for process in nvml.nvmlDeviceGetComputeRunningProcesses(card):
                        used[process.pid] += process.usedGpuMemory or 0
    return used


@cache
def _nvml() -> Any:
    """Started once, since that can take a second. Only the workers for GPUs have the package."""
    try:
        import pynvml
    except ImportError:
        return None
    with suppress(pynvml.NVMLError):
        pynvml.nvmlInit()
        return pynvml
    return None
