"""Clients' shared memory.

The front only checks a region's bounds, and never maps it, so no client can crash it by shrinking
one. An instance checks the object again for each tensor, and lets go of it when it rests.
"""

import os
import threading
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from typing import NamedTuple

from outboard.errors import (
    AlreadyExistsError,
    InvalidArgumentError,
    LimitExceededError,
    PermissionDeniedError,
)
from outboard.inference.v1 import inference_pb2 as pb
from outboard.wire import UPLOAD_KEY_PREFIX
from outboard_workers.core.common import shared_memory
from outboard_workers.serving.workspace import Place

MAX_REGIONS = 4096  # Limit: Shared-memory regions (LIMIT_EXCEEDED)
_MAX_NAME_LENGTH = 256  # Limit: Characters in a region's name (INVALID_ARGUMENT)
# What Outboard, the C library, PyTorch, OpenMP and the GPU's libraries make for themselves.
_RESERVED = (UPLOAD_KEY_PREFIX, "sem.", "torch_", "__KMP_", "cuda.shm.", "nccl-")


class Slice(NamedTuple):
    """What a request says of a tensor in shared memory."""

    region: str
    offset: int
    size: int


class Regions:
    """Each token has its own names. ``owner`` is the token's."""

    def __init__(self, enabled: bool, owners: Callable[[], Collection[str]]) -> None:
        """``owners`` gives those that have not been revoked."""
        self.enabled = enabled
        self._owners = owners
        self._lock = threading.Lock()
        self._registered: dict[tuple[str, str], Place] = {}

    def register(self, owner: str, name: str, key: str, offset: int, size: int) -> None:
        shared_memory.require(self.enabled)
        if not 0 < len(name) <= _MAX_NAME_LENGTH:
            raise InvalidArgumentError(
                f"a region needs a name of 1 to {_MAX_NAME_LENGTH} characters"
            )
        if key.lstrip("/").startswith(_RESERVED):
            raise PermissionDeniedError(f"the key {key!r} is of a kind that the worker itself uses")
        with opened(Place(offset, size, key)) as descriptor, self._lock:
            if (owner, name) in self._registered:
                raise AlreadyExistsError(f"the region {name!r} is registered; unregister it first")
            if len(self._registered) >= MAX_REGIONS:  # A revoked token cannot unregister its own.
                owners = self._owners()
                self._registered = {k: v for k, v in self._registered.items() if k[0] in owners}
            if len(self._registered) >= MAX_REGIONS:
                raise LimitExceededError(f"{MAX_REGIONS} regions are registered; unregister some")
            self._registered[owner, name] = Place(offset, size, key, os.fstat(descriptor).st_ino)

    def unregister(self, owner: str, name: str) -> None:
        with self._lock:
            for each in [name] if name else self._of(owner):
                self._registered.pop((owner, each), None)

    def status(self, owner: str, name: str) -> dict[str, pb.RegionStatus]:
        regions = {name: self._find(owner, name)} if name else self._of(owner)
        return {
            name: pb.RegionStatus(name=name, key=at.key, offset=at.offset, byte_size=at.size)
            for name, at in regions.items()
        }

    def locate(self, owner: str, wanted: Slice) -> Place:
        region = self._find(owner, wanted.region)
        if min(wanted.offset, wanted.size) < 0 or wanted.offset + wanted.size > region.size:
            raise InvalidArgumentError(
                f"{wanted.size} bytes at offset {wanted.offset} do not lie within the "
                f"{region.size} of the region {wanted.region!r}"
            )
        return region._replace(offset=region.offset + wanted.offset, size=wanted.size)

    def _of(self, owner: str) -> dict[str, Place]:
        return {name: at for (its, name), at in self._registered.copy().items() if its == owner}

    def _find(self, owner: str, name: str) -> Place:
        if not (region := self._registered.get((owner, name))):
            raise InvalidArgumentError(f"no shared-memory region {name!r} is registered")
        return region


@contextmanager
def opened(place: Place) -> Iterator[int]:
    descriptor = shared_memory.open_object(place.key, os.O_RDWR)
    try:
        found = os.fstat(descriptor)
        if place.inode not in (0, found.st_ino):
            raise InvalidArgumentError(f"{place.key!r} has been replaced; register it again")
        if place.offset + place.size > found.st_size:
            raise InvalidArgumentError(
                f"{place.key!r} has {found.st_size} bytes, too few for {place.size} at offset "
                f"{place.offset}"
            )
        yield descriptor
    finally:
        os.close(descriptor)
