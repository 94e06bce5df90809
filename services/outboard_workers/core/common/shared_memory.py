"""Opens a client's POSIX shared-memory object, and nothing else that a key might name."""

import os
import stat

from outboard.errors import InvalidArgumentError, PermissionDeniedError
from outboard.wire import SHARED_MEMORY_FOLDER


def require(enabled: bool) -> None:
    if not enabled:
        raise PermissionDeniedError("shared memory is off; start the worker with --shared-memory")


def open_object(key: str, mode: int) -> int:
    name = key.lstrip("/")
    if not name or "/" in name or "\0" in name:
        raise InvalidArgumentError(f"{key!r} is not a shared-memory key, such as '/inputs'")
    try:
        descriptor = os.open(f"{SHARED_MEMORY_FOLDER}/{name}", mode | os.O_NOFOLLOW | os.O_NONBLOCK)
    except OSError as error:
        raise InvalidArgumentError(
            f"cannot open the shared-memory object {key!r} on the worker's host: {error.strerror}"
        ) from None
    if not stat.S_ISREG(os.fstat(descriptor).st_mode):
        os.close(descriptor)
        raise InvalidArgumentError(f"{key!r} is not a shared-memory object")
    return descriptor
