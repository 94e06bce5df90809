"""What NVIDIA's driver says about the host's cards, and why a framework may see none of them."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any

import pynvml

from outboard.v1.device_pb2 import Card

#: The first driver for each major version of CUDA, on Linux.
_FIRST_DRIVERS = {12: 525, 13: 580}


@dataclass(frozen=True)
class Survey:
    #: In the order of the PCI bus, whatever CUDA_VISIBLE_DEVICES says.
    cards: Sequence[Card] = ()
    #: Why the driver could not be asked.
    trouble: str = ""


def survey() -> Survey:
    try:
        with _started():
            indices = range(pynvml.nvmlDeviceGetCount())
            return Survey([_describe(pynvml.nvmlDeviceGetHandleByIndex(i)) for i in indices])
    except pynvml.NVMLError_LibraryNotFound:
        return Survey(trouble="no NVIDIA driver is installed, or the container was given no GPU")
    except pynvml.NVMLError as error:
        return Survey(trouble=f"the NVIDIA driver does not answer: {error}")


def visible(cards: Sequence[Card], variable: str | None) -> list[Card]:
    """The cards by CUDA ordinal, under this value of CUDA_VISIBLE_DEVICES.

    An entry is an index or the start of a UUID, and CUDA stops at the first that names no card.
    NVML's figures are for whole cards, so a MIG slice has only its UUID.
    """
    if variable is None:
        return list(cards)
    chosen: list[Card] = []
    for entry in map(str.strip, variable.split(",")):
        if entry.startswith("MIG-"):
            matches = [Card(uuid=entry)]
        elif entry.startswith("GPU-"):
            matches = [card for card in cards if card.uuid.startswith(entry)]
        else:
            matches = list(cards[int(entry) :][:1]) if entry.isdecimal() else []
        if len(matches) != 1:
            break
        if matches[0] in chosen:  # CUDA rejects a whole list that names a card twice.
            return []
        chosen += matches
    return chosen


def too_old_for(cuda: str) -> str:
    """Why the driver cannot run a framework that was built for this CUDA, such as "13.0"."""
    with suppress(pynvml.NVMLError, ValueError), _started():
        major, rest = divmod(pynvml.nvmlSystemGetCudaDriverVersion_v2(), 1000)
        if major < (needed := int(cuda.partition(".")[0])):
            least = f" to {_FIRST_DRIVERS[needed]} or later" if needed in _FIRST_DRIVERS else ""
            return (
                f"the NVIDIA driver supports CUDA {major}.{rest // 10}, and this build needs "
                f"CUDA {needed}; upgrade the driver{least}"
            )
    return ""


def why_no_gpu(framework: str, built_with_cuda: bool, known: str = "") -> list[str]:
    """Every cause that applies, so that mending one does not just uncover the next.

    ``known`` is one that the framework has found.
    """
    found, variable = survey(), os.getenv("CUDA_VISIBLE_DEVICES")
    causes = [] if built_with_cuda else [f"this {framework} is a CPU build"]
    causes += [known] if known else []
    if not found.cards:
        causes.append(found.trouble or "the NVIDIA driver finds no card")
    # With no card to look up, only a value that would hide any card is to blame.
    hides_all = variable is not None and not variable.strip()[:1].isalnum()
    if hides_all or (found.cards and not visible(found.cards, variable)):
        causes.append(f"CUDA_VISIBLE_DEVICES={variable!r} hides every card")
    if not found.cards and (given := os.getenv("NVIDIA_VISIBLE_DEVICES")) in ("", "none", "void"):
        causes.append(f"NVIDIA_VISIBLE_DEVICES={given!r} keeps every card out of the container")
    return causes or [
        f"the driver sees {found.cards[0].model}, but {framework} cannot use it; its CUDA "
        "libraries may be missing or too new for the driver, and the worker's log says more"
    ]


@contextmanager
def _started() -> Iterator[None]:
    pynvml.nvmlInit()
    try:
        yield
    finally:
        pynvml.nvmlShutdown()


def _describe(handle: Any) -> Card:
    card = Card(model=pynvml.nvmlDeviceGetName(handle), uuid=pynvml.nvmlDeviceGetUUID(handle))
    # Not every card answers every question.
    with suppress(pynvml.NVMLError):
        major, minor = pynvml.nvmlDeviceGetCudaComputeCapability(handle)
        card.compute_capability = f"{major}.{minor}"
    with suppress(pynvml.NVMLError):
        card.utilization = pynvml.nvmlDeviceGetUtilizationRates(handle).gpu
    with suppress(pynvml.NVMLError):
        memory = pynvml.nvmlDeviceGetMemoryInfo(handle)
        card.memory_total, card.memory_used = memory.total, memory.used
    return card
