"""Copies of tens of megabytes, which are made without the GIL, and on more than one core."""

import io
import os
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from outboard.wire.tensors import Bytes
from outboard_workers.core.common import allocator, cpus

LARGE_BYTES = 16 << 20
# A smaller upload mostly gets pages that were just freed, and a second thread only slows it.
_POPULATED_BYTES = 128 << 20
# A few cores use all of the memory's bandwidth.
_THREADS = min(cpus.default_threads() or os.cpu_count() or 1, 4)
_helpers = ThreadPoolExecutor(_THREADS, "copy")  # Its threads start with the first large copy.


def copy(destination: memoryview, source: Bytes) -> None:
    if len(source) < LARGE_BYTES:
        destination[:] = source
        return
    whole = np.frombuffer(destination, np.uint8), np.frombuffer(source, np.uint8)
    first, *others = zip(*(np.array_split(each, _THREADS) for each in whole), strict=True)
    copies = [_helpers.submit(np.copyto, *part) for part in others]
    np.copyto(*first)
    for each in copies:
        each.result()


def join(pieces: Sequence[Bytes]) -> bytes:
    """Like ``bytes.join``, most of whose time goes on a page fault for every 4 KiB."""
    # BytesIO takes over these untouched bytes, lets them be written, and gives them back.
    joined = io.BytesIO(bytes(sum(map(len, pieces))))
    with joined.getbuffer() as memory:
        allocator.prefer_huge_pages(memory)
        at = 0
        for piece in pieces:
            copy(memory[at : (at := at + len(piece))], piece)
    return joined.getvalue()


def populating(memory: memoryview, chunks: Iterable[Bytes]) -> Iterator[Bytes]:
    """The chunks that are to fill new memory, whose pages another thread faults in just ahead.

    On a virtual machine, a page that the host has yet to back costs more than its transfer.
    """
    filled = 0
    asked = LARGE_BYTES // 4 if len(memory) > _POPULATED_BYTES else len(memory)
    for chunk in chunks:
        filled += len(chunk)
        if asked < min(filled + LARGE_BYTES, len(memory)):
            _helpers.submit(allocator.populate, memory[asked : (asked := asked + LARGE_BYTES)])
        yield chunk
