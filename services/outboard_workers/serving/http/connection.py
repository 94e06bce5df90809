"""Limits on connections, which uvicorn lacks. All that we use of its private API is here.

The parser is zttp. With httptools the body of a request that offers ``Upgrade: h2c``, as the JDK's
client does, is silently dropped, and h11 takes four times as long.
"""

import asyncio
import math
import time
from collections import OrderedDict
from http import HTTPStatus
from typing import Any

from uvicorn.protocols.http.zttp_impl import ZttpProtocol

from outboard.errors import (
    DeadlineExceededError,
    InvalidArgumentError,
    OutboardError,
    WorkerBusyError,
)
from outboard_workers.serving.http import errors

MAX_CONNECTIONS = 1024  # Limit: HTTP connections, past which the longest idle is closed
HEADER_SECONDS = 10  # Limit: Seconds for an HTTP request's headers (DEADLINE_EXCEEDED)
_PAUSE_SECONDS = 10  # Limit: Seconds that an HTTP request's body may pause (DEADLINE_EXCEEDED)
_SECONDS_PER_MIB = 64  # Limit: Seconds for each MiB of an HTTP body (DEADLINE_EXCEEDED)
_MAX_AHEAD_BYTES = 64 << 10  # Limit: HTTP requests sent ahead of a reply, past which it closes
_SWEEP_SECONDS = 0.25
_SLOW_HEADERS = DeadlineExceededError(f"the headers did not arrive within {HEADER_SECONDS} s")
_SLOW_BODY = DeadlineExceededError(
    f"the body paused for {_PAUSE_SECONDS} s, or took over {_SECONDS_PER_MIB} s for a MiB"
)


class Connections:
    def __init__(self, idle_seconds: float) -> None:
        self.idle_seconds = idle_seconds
        self._open: set[Connection] = set()
        #: Those that serve no admitted request, oldest first.
        self.idle: OrderedDict[Connection, None] = OrderedDict()

    def __len__(self) -> int:
        return len(self._open)

    def add(self, connection: "Connection") -> None:
        """An idle one makes room, so that holding connections open keeps nobody out."""
        self._open.add(connection)
        self.idle[connection] = None
        if len(self._open) > MAX_CONNECTIONS:
            oldest = next(iter(self.idle))
            busy = WorkerBusyError("the worker has too many connections; try again soon")
            oldest.end(busy if oldest is connection else None)

    def remove(self, connection: "Connection") -> None:
        self._open.discard(connection)
        self.idle.pop(connection, None)

    async def sweep(self) -> None:
        while True:
            await asyncio.sleep(_SWEEP_SECONDS)
            now = time.monotonic()
            for connection in [each for each in self._open if each.expires_at < now]:
                connection.end(connection.lateness)


class Connection(ZttpProtocol):
    """The application finds it in ``scope["state"]``, and tells it of each request's progress."""

    def __init__(self, connections: Connections, **options: Any) -> None:
        super().__init__(**options)
        self.app_state = {"connection": self}
        self._all = connections
        #: Any thread may read this.
        self.is_open = True
        self.expires_at = time.monotonic() + HEADER_SECONDS
        #: What the client is told if that time passes.
        self.lateness: OutboardError | None = None
        #: Why we ended it.
        self.failure: OutboardError | None = None
        self._awaits_request = True
        self._bytes_ahead = 0

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self.expires_at = time.monotonic() + HEADER_SECONDS
        self._all.add(self)

    def connection_lost(self, exc: Exception | None) -> None:
        self.is_open = False
        self._all.remove(self)
        super().connection_lost(exc)
        self.app_state = {}  # A cycle would keep its buffers until the next collection.

    def data_received(self, data: bytes) -> None:
        cycle = self.cycle
        if self._awaits_request:
            self._awaits_request, self.lateness = False, _SLOW_HEADERS
            self.expires_at = time.monotonic() + HEADER_SECONDS
        elif self.lateness is _SLOW_BODY:
            earned = self.expires_at + len(data) * _SECONDS_PER_MIB / (1 << 20)
            self.expires_at = min(earned, time.monotonic() + _PAUSE_SECONDS)
        if cycle and not (cycle.more_body or cycle.response_complete):
            self._bytes_ahead += len(data)  # The parser would hold 8 MiB of them.
            if self._bytes_ahead > _MAX_AHEAD_BYTES:
                return self.end(None)
        else:
            self._bytes_ahead = 0
        return super().data_received(data)

    def send_400_response(self, msg: str) -> None:
        self.end(
            InvalidArgumentError(
                "this is not an HTTP/1.1 request, or its headers are too many or too long"
            )
        )

    def admit(self) -> None:
        """A request has been let in, and its body is awaited."""
        self._all.idle.pop(self, None)
        self._expect(_PAUSE_SECONDS, _SLOW_BODY)

    def work(self) -> None:
        """The body has arrived. Reading goes on, or a client's leaving would not be noticed."""
        self._expect(math.inf)
        if self.is_open:
            self.flow.resume_reading()

    def write(self) -> None:
        """A piece of the reply is about to be sent, which the client must take."""
        self._expect(self._all.idle_seconds)

    def rest(self) -> None:
        self._awaits_request = True
        if self.is_open:
            self._all.idle[self] = None
            self._all.idle.move_to_end(self)

    def end(self, error: OutboardError | None) -> None:
        self.is_open, self.failure = False, error
        self._all.remove(self)
        cycle = self.cycle
        replying = cycle and cycle.response_started and not cycle.response_complete
        if error and not replying and not self.transport.is_closing():
            reply = errors.reply(error, errors.plain)
            head = (
                f"HTTP/1.1 {reply.status} {HTTPStatus(reply.status).phrase}",
                *(f"{name}: {value}" for name, value in reply.headers),
                f"content-type: {reply.content_type}",
                f"content-length: {reply.length}",
                "connection: close\r\n\r\n",
            )
            self.transport.write(b"".join(("\r\n".join(head).encode(), *reply.body)))
        if cycle:
            cycle.disconnected = True
        self.transport.abort()

    def _expect(self, seconds: float, lateness: OutboardError | None = None) -> None:
        self._awaits_request = False
        self.expires_at, self.lateness = time.monotonic() + seconds, lateness
