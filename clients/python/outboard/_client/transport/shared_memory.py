"""Memory shared with a lease on this host, through which large tensors are uploaded.

It is small and reused, because fresh shared pages cost more than gRPC does.
"""

import mmap
import os
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from google.protobuf.message import Message

from outboard._client.transport.connection import WINDOW
from outboard.errors import InvalidArgumentError, PermissionDeniedError, UnsupportedError
from outboard.v1.transfer_pb2 import AttachMemoryRequest
from outboard.wire.uploads import staging_path

SLOT_BYTES = 4 << 20
# The host has no room, or the worker is elsewhere, or will not.
_ATTACH_ERRORS = (OSError, InvalidArgumentError, PermissionDeniedError, UnsupportedError)


class Staging:
    def __init__(self, possible: bool) -> None:
        self._untried = possible and sys.platform == "linux"
        self._memory: mmap.mmap | None = None
        self._lock = threading.Lock()

    @contextmanager
    def borrow(
        self, lease_id: str, call: Callable[[Message], object]
    ) -> Iterator[mmap.mmap | None]:
        """None if there is none to be had, or another thread has it."""
        if not self._lock.acquire(blocking=False):
            yield None
            return
        try:
            if self._untried:
                with suppress(*_ATTACH_ERRORS):
                    self._memory = _attach(staging_path(lease_id), call)
                self._untried = False
            yield self._memory
        finally:
            self._lock.release()

    def close(self) -> None:
        self._untried, self._memory = False, None


def _attach(path: Path, call: Callable[[Message], object]) -> mmap.mmap:
    size = WINDOW * SLOT_BYTES
    with os.fdopen(os.open(path, os.O_CREAT | os.O_EXCL | os.O_RDWR, 0o600), "r+b") as file:
        try:
            file.truncate(size)  # It takes no memory while it has a name that a crash could leave.
            call(AttachMemoryRequest(key=path.name))
        finally:
            path.unlink(missing_ok=True)  # With no name, it goes when both processes have.
        # Reserved now, or a full /dev/shm would kill the application with SIGBUS.
        os.posix_fallocate(file.fileno(), 0, size)
        return mmap.mmap(file.fileno(), size)
