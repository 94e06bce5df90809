"""An instance's mappings of clients' shared memory.

They are kept until the instance rests, because faulting a tensor's pages in again takes about as
long as copying them. The object behind one is still checked on every use.
"""

import mmap
import os
import resource
from functools import lru_cache
from pathlib import Path

import numpy as np

from outboard.errors import InvalidArgumentError, OutOfSpaceError
from outboard.wire.tensors import Bytes
from outboard_workers.core.common import copying
from outboard_workers.serving.shared_memory import opened
from outboard_workers.serving.workspace import Place

_KEPT = 32
# A smaller input is sooner mapped again than checked.
_KEPT_INPUT_BYTES = 1 << 20
_BLOCK_BYTES = 512
# An entry of /proc/self/pagemap has 8 bytes. Its top three bits say: present, swapped, a file's.
_ENTRY_BYTES, _FLAGS_SHIFT, _PRESENT, _SWAPPED = 8, 61, 0b100, 0b010


class Mappings:
    def __init__(self) -> None:
        self._outputs = lru_cache(_KEPT)(_map_shared)
        self._inputs: dict[Place, memoryview] = {}
        #: The inputs of the running batch. No two share a mapping, since a model may write to one.
        self._lent: dict[Place, memoryview] = {}
        self._faults = 0

    def read(self, place: Place) -> Bytes:
        """A private view, so a model that writes to its input leaves the client's as it was."""
        with opened(place) as descriptor:
            if not place.size:
                return b""
            _fill_holes(descriptor, place)
            view = self._inputs.pop(place, None) or _map(descriptor, place, mmap.ACCESS_COPY)
        if place.size >= _KEPT_INPUT_BYTES:
            if not self._lent:
                self._faults = _page_faults()
            self._lent[place] = view
        return view

    def write(self, place: Place, data: memoryview) -> None:
        with opened(place) as descriptor:
            if data:
                _fill_holes(descriptor, place)
                copying.copy(self._outputs(place)[: len(data)], data)

    def end_batch(self) -> None:
        """Keep the inputs that the model did not write to. Those still follow the client's."""
        if not self._lent:
            return
        # The first write to a page is a fault. Some sandboxes count none, and always say 0.
        untouched = 0 < self._faults == _page_faults()
        if len(self._inputs) >= _KEPT:
            self._inputs.clear()
        while self._lent:
            place, view = self._lent.popitem()
            if untouched or not _has_copied_pages(view):
                self._inputs[place] = view

    def clear(self) -> None:
        self._outputs.cache_clear()
        self._inputs.clear()


def _page_faults() -> int:
    usage = resource.getrusage(resource.RUSAGE_SELF)
    return usage.ru_minflt + usage.ru_majflt


def _has_copied_pages(view: memoryview) -> bool:
    """Or the system does not say."""
    start = np.frombuffer(view, np.uint8).ctypes.data
    first, last = start // mmap.PAGESIZE, (start + len(view) - 1) // mmap.PAGESIZE
    length = (last - first + 1) * _ENTRY_BYTES
    try:
        with Path("/proc/self/pagemap").open("rb", buffering=0) as pagemap:
            entries = os.pread(pagemap.fileno(), length, first * _ENTRY_BYTES)
    except OSError:
        return True
    flags = np.frombuffer(entries, np.uint64) >> _FLAGS_SHIFT
    return len(entries) < length or bool(((flags == _PRESENT) | (flags == _SWAPPED)).any())


def _fill_holes(descriptor: int, place: Place) -> None:
    """Touching a page that was never written, even to read it, is a SIGBUS on a full host."""
    if (found := os.fstat(descriptor)).st_blocks * _BLOCK_BYTES < found.st_size:
        try:
            os.posix_fallocate(descriptor, place.offset, place.size)
        except OSError as error:
            raise OutOfSpaceError(f"{place.key!r} cannot be filled: {error.strerror}") from None


def _map_shared(place: Place) -> memoryview:
    with opened(place) as descriptor:
        return _map(descriptor, place, mmap.ACCESS_WRITE)


def _map(descriptor: int, place: Place, access: int) -> memoryview:
    skipped = place.offset % mmap.ALLOCATIONGRANULARITY
    length, start = skipped + place.size, place.offset - skipped
    try:
        return memoryview(mmap.mmap(descriptor, length, access=access, offset=start))[skipped:]
    except ValueError:
        raise InvalidArgumentError(f"{place.key!r} shrank during the call") from None
