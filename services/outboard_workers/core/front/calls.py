"""What every call has, however it came in: a caller, a limit, and a failure to explain."""

import errno
import logging
import re
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Protocol, TypeAlias
from urllib.parse import unquote

from google.protobuf.message import DecodeError

from outboard.errors import (
    CancelledError,
    InvalidArgumentError,
    OutboardError,
    OutOfSpaceError,
    WorkerBusyError,
)
from outboard.wire.methods import Method

log = logging.getLogger(__name__)

#: Calls of one kind that may be running or waiting. Each holds a thread.
MAX_CONCURRENT_CALLS = 480  # Limit: Calls of one kind running or waiting (WORKER_BUSY)
#: How often a call looks whether anyone still wants its answer.
POLL_SECONDS = 0.05
_LONGEST_POLL_SECONDS = 2.0
# gRPC's clients drop trailers past 8 KiB, and the message travels twice, once percent-encoded.
_MAX_MESSAGE_BYTES = 1400  # Limit: An error's message, past which it is truncated
EXHAUSTED = (errno.EMFILE, errno.ENFILE, errno.ENOMEM, errno.ENOSPC, errno.EDQUOT)


class Caller(Protocol):
    """Whoever made a call. gRPC's context is one as it stands, so no call pays for an adapter."""

    def is_active(self) -> bool:
        """Whether it still waits for the answer. Any thread may ask."""

    def invocation_metadata(self) -> Any:
        """Its headers, as pairs of a lower-case name and a value."""


class StreamingCaller(Caller, Protocol):
    def cancel(self) -> object:
        """End the call, from any thread."""


class PolledCaller:
    """A caller whose call runs on the thread that polled for it, which may be the only one."""

    def expect(self, brief: bool) -> None:
        """Say, before it waits, whether the call will wait for less than threads cost."""
        raise NotImplementedError


#: From a serialized request to a serialized response. Either is an iterator if it streams.
Responder: TypeAlias = Callable[[Any, Caller], Any]


def header(headers: Any, name: str) -> str:
    for key, value in headers:
        if key == name:
            return str(value)
    return ""


def peer_of(caller: Any) -> str:
    """The caller's host and port. Empty for a Unix socket."""
    family, _, address = unquote(caller.peer() or "").partition(":")
    return address if family in ("ipv4", "ipv6") else ""


def name_subject(error: OutboardError, **subject: object) -> None:
    """Add the ``model``, ``version`` or ``job`` that failed, for the log and for the caller."""
    error.metadata = {key: str(value) for key, value in subject.items() if value} | error.metadata


@contextmanager
def concerning(**subject: object) -> Iterator[None]:
    try:
        yield
    except OutboardError as error:
        name_subject(error, **subject)
        raise


def pauses() -> Iterator[float]:
    """How long a call in a queue sleeps between looks at its caller.

    They grow, or hundreds of waiting calls would leave the front no time to refuse the next.
    """
    pause = POLL_SECONDS
    while True:
        yield pause
        pause = min(2 * pause, _LONGEST_POLL_SECONDS)


class CallerLeftError(CancelledError):
    """The call was dropped before it changed anything."""


@dataclass(slots=True)
class Waiters:
    """Those who want a call's answer: its caller, and any retries of it."""

    callers: list[Caller]
    #: The number that the caller gave the call, and so may retry it with.
    sequence: int | None = None
    #: Until this time, the front itself wants the answer.
    waits_until: float = 0.0
    #: How long the call may run on for nobody, if not as long as the worker's setting.
    grace: float | None = None

    def present(self) -> bool:
        for caller in self.callers:
            if caller.is_active():
                return True
        return time.monotonic() < self.waits_until


class ConcurrencyLimit:
    """Counts the calls of one kind that can wait, so that they cannot take every thread."""

    def __init__(self, maximum: int = MAX_CONCURRENT_CALLS) -> None:
        self._maximum = maximum
        self.running = 0
        self.admitted = 0
        self._lock = threading.Lock()

    def __enter__(self) -> None:
        with self._lock:
            if self.running >= self._maximum:
                raise WorkerBusyError("too many calls are waiting; try again soon")
            self.running += 1
            self.admitted += 1

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self.running -= 1


def named_after(method: Method, service: object) -> Callable[..., Any]:
    """The service's function for a method: ``open_lease`` for OpenLease."""
    name = re.sub(r"(?<!^)(?=[A-Z])", "_", method.name).lower()
    function: Callable[..., Any] = getattr(service, name)
    return function


def explain(error: Exception) -> OutboardError:
    if isinstance(error, OutboardError):
        return error
    if isinstance(error, DecodeError):
        return InvalidArgumentError(f"the request does not parse: {error}")
    if isinstance(error, OSError) and error.errno in EXHAUSTED:
        return OutOfSpaceError(f"the worker's host has run short: {error.strerror}")
    if isinstance(error, MemoryError):
        return OutOfSpaceError("the worker has run short of memory")
    log.error("a call failed in the front", exc_info=error)
    return OutboardError(f"the worker failed with {error!r}; its log has the traceback")


def one_line(text: str) -> str:
    """Messages quote users' files, and end up in terminals and logs."""
    words = " ".join(text[: 4 * _MAX_MESSAGE_BYTES].split())
    encoded = "".join(c if c.isprintable() else ascii(c)[1:-1] for c in words).encode()
    if len(encoded) > _MAX_MESSAGE_BYTES:
        encoded = encoded[:_MAX_MESSAGE_BYTES] + b"..."
    return encoded.decode(errors="ignore")
