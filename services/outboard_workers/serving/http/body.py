"""Holds a request's body, within limits on it and on all bodies together."""

import threading
import zlib
from typing import Self

from outboard import wire
from outboard.errors import (
    InvalidArgumentError,
    LimitExceededError,
    UnsupportedError,
    WorkerBusyError,
)
from outboard.wire.sizes import format_size
from outboard.wire.tensors import Bytes

MAX_HELD_BYTES = 512 << 20  # Limit: The bodies of all HTTP requests in flight (WORKER_BUSY)
#: This much of each body is not counted, so that large requests cannot keep small ones out.
_FREE_BYTES = 64 << 10
_PIECE_BYTES, _SMALL_BYTES = 1 << 20, 4096
_WINDOW_BITS = {"gzip": 16 + zlib.MAX_WBITS, "deflate": zlib.MAX_WBITS}


class Budget:
    """Counts bytes as they arrive, so that a promised length reserves nothing."""

    def __init__(self) -> None:
        self._held = 0
        self._lock = threading.Lock()

    def take(self, size: int) -> None:
        with self._lock:
            if self._held + size > MAX_HELD_BYTES:
                raise WorkerBusyError("too many large requests are in flight; try again soon")
            self._held += size

    def give_back(self, size: int) -> None:
        with self._lock:
            self._held -= size


class Body:
    """Counts against the budget until its ``with`` block ends."""

    def __init__(self, budget: Budget, length: int | None, encoding: str) -> None:
        _check_length(length or 0)
        self._encoding = encoding.lower()
        if self._encoding not in ("identity", *_WINDOW_BITS):
            raise UnsupportedError(f"a body's encoding can be gzip or deflate, not {encoding!r}")
        self._budget = budget
        self._pieces: list[bytes] = []
        #: Bytes in those pieces; all that are reserved; those taken from the budget.
        self._length = self._size = self._taken = 0

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._pieces = []
        if self._taken:
            self._budget.give_back(self._taken)

    def add(self, piece: bytes) -> None:
        self._length += len(piece)
        _check_length(self._length)
        self.reserve(len(piece))
        if self._pieces and len(self._pieces[-1]) + len(piece) < _SMALL_BYTES:
            piece = self._pieces.pop() + piece  # Or a byte at a time would take 40 times the room.
        self._pieces.append(piece)

    def reserve(self, size: int) -> None:
        """Count more memory as the request's."""
        self._size += size
        if (due := self._size - _FREE_BYTES - self._taken) > 0:
            self._budget.take(due)
            self._taken += due

    def decoded(self) -> Bytes:
        """This can take long, so it is not for the event loop."""
        if self._encoding != "identity":
            try:
                self._inflate(self._join())
            except zlib.error as error:
                raise InvalidArgumentError(f"the body is not {self._encoding}: {error}") from None
        return self._join()

    def _join(self) -> memoryview:
        """Unlike a buffer that grows, this frees the GIL as it copies."""
        pieces, self._pieces, self._length = self._pieces, [], 0
        return memoryview(b"".join(pieces))

    def _inflate(self, packed: memoryview) -> None:
        inflater = zlib.decompressobj(_WINDOW_BITS[self._encoding])
        for start in range(0, len(packed), _PIECE_BYTES):
            self.add(inflater.decompress(packed[start : start + _PIECE_BYTES], _PIECE_BYTES))
            while inflater.unconsumed_tail and not inflater.eof:
                self.add(inflater.decompress(inflater.unconsumed_tail, _PIECE_BYTES))
            if inflater.unused_data:
                raise zlib.error("more follows its end")
        self.add(inflater.flush())
        if not inflater.eof:
            raise zlib.error("it is cut short")


def _check_length(length: int) -> None:
    if length > wire.MAX_MESSAGE_BYTES:
        raise LimitExceededError(
            f"a request's body has at most {format_size(wire.MAX_MESSAGE_BYTES)}; send fewer rows"
        )
