"""How long the current thread or task is willing to wait: deadlines and cancellation."""

import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, Protocol

from outboard.errors import CancelledError
from outboard.v1.constants_pb2 import ClientPolicy

POLICY = ClientPolicy()
CLEANUP_SECONDS = POLICY.cleanup_timeout_ms / 1000

_deadline: ContextVar[float | None] = ContextVar("outboard_deadline", default=None)


@contextmanager
def deadline(seconds: float) -> Iterator[None]:
    """Give all calls in the block, retries included, this long in total.

    Past it they raise DeadlineExceededError. A nested deadline can only shorten the outer one.
    """
    left = time_left()
    token = _deadline.set(time.monotonic() + (seconds if left is None else min(seconds, left)))
    try:
        yield
    finally:
        _deadline.reset(token)


@contextmanager
def cleaning_up(seconds: float | None = CLEANUP_SECONDS) -> Iterator[None]:
    """Replace the deadline, which may be what just failed, with a short one of its own."""
    token = _deadline.set(None if seconds is None else time.monotonic() + seconds)
    try:
        yield
    finally:
        _deadline.reset(token)


def time_left() -> float | None:
    end = _deadline.get()
    return None if end is None else max(end - time.monotonic(), 0.0)


class Cancellable(Protocol):
    def cancel(self) -> Any: ...


class Cancellation:
    """Lets an asyncio task stop the thread that is making its calls."""

    def __init__(self, slot: "threading.Semaphore | None" = None) -> None:
        #: What the thread holds while it works, and gives up while it sleeps.
        self._slot = slot
        self._cancelled = threading.Event()
        self._call: Cancellable | None = None

    def cancel(self) -> None:
        self._cancelled.set()
        if call := self._call:
            call.cancel()

    def watch(self, call: Cancellable) -> None:
        self._call = call
        if self._cancelled.is_set():
            call.cancel()

    def sleep(self, seconds: float) -> None:
        if self._slot:
            self._slot.release()
        self._cancelled.wait(seconds)
        if self._slot:
            self._slot.acquire()
        self.check()

    def check(self) -> None:
        if self._cancelled.is_set():
            raise CancelledError("the call was cancelled")


cancellation: ContextVar[Cancellation | None] = ContextVar("outboard_cancellation", default=None)
