"""The client's side of one lease: opening, heartbeats, sequence numbers and closing."""

import itertools
import secrets
import threading
import time
import weakref
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import closing, suppress
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, TypeVar

from google.protobuf.message import Message

from outboard import wire
from outboard._client import forks
from outboard._client.transport.connection import Connection, Endpoint, Headers
from outboard._client.transport.deadlines import POLICY, cleaning_up, deadline, time_left
from outboard._client.transport.replicas import Replicas
from outboard._client.transport.shared_memory import Staging
from outboard.errors import (
    OUTCOME_UNKNOWN,
    CancelledError,
    DeadlineExceededError,
    InvalidArgumentError,
    LeaseClosedError,
    LeaseLostError,
    OutboardError,
    TooManyLeasesError,
    WorkerDrainingError,
)
from outboard.v1 import handle_pb2, lease_pb2
from outboard.wire.methods import Method, method_for

T = TypeVar("T")


@dataclass(frozen=True, kw_only=True)
class Options:
    """What a client asks of its leases. ``None`` means the worker's setting.

    Attributes:
        ttl: Seconds that a lease outlives a client that has died.
        max_bytes: The most that a lease's handles may hold, in bytes or as a size such as "4G".
        max_physical_bytes: The resident set past which the lease's process is killed.
        max_handles: The most live handles.
        timeout: Seconds that each operation may take. ``outboard.deadline`` can shorten it.
        retry_for: Seconds to keep retrying a worker that is unreachable or busy.
        on_drain: Called once for each lease whose worker begins to shut down, on a thread of its
            own, with the worker's name and the seconds that the lease has left.
    """

    ttl: float | None = None
    max_bytes: int | str | None = None
    max_physical_bytes: int | str | None = None
    max_handles: int | None = None
    timeout: float | None = None
    retry_for: float = POLICY.retry_for_ms / 1000
    on_drain: Callable[[str, float], object] | None = None

    def open_request(self) -> lease_pb2.OpenLeaseRequest:
        try:
            request = lease_pb2.OpenLeaseRequest(
                max_bytes="" if self.max_bytes is None else str(self.max_bytes),
                max_physical_bytes=str(self.max_physical_bytes or ""),
                max_handles=self.max_handles or 0,
                idempotency_key=secrets.token_bytes(16),
            )
            if self.ttl is not None:
                request.ttl.FromTimedelta(timedelta(seconds=self.ttl))
        except (TypeError, ValueError, OverflowError) as error:
            raise InvalidArgumentError(f"{self} is not valid: {error}") from None
        return request


class Lease:
    """Opens on first use and never reopens: once lost, every call raises the cause.

    In a forked child it starts afresh, and opens another.
    """

    def __init__(self, worker: str, endpoint: Endpoint, options: Options) -> None:
        self.options = options
        self._worker = worker
        self._endpoint = endpoint
        self._closed = False
        self._reset()
        forks.in_child(self, Lease._reset)

    def _reset(self) -> None:
        worker, endpoint, options = self._worker, self._endpoint, self.options
        self.connection = Connection(worker, endpoint, options.retry_for)
        self.replicas = Replicas(worker, endpoint, options.retry_for)
        self.staging = Staging(possible=endpoint.is_local)
        #: Ids of handles that nothing needs any more, waiting for a call to release them.
        self.garbage: deque[int] = deque()
        #: The numbers of calls whose outcome is unknown. They go with the next release.
        self._abandoned: deque[int] = deque()
        #: Earlier connections, which another thread may still be using.
        self._replaced: list[Connection] = []
        self._ends_at: float | None = None
        self._opening = threading.Lock()
        self._headers: Headers = ()
        self._sequence = itertools.count(1)
        self._lost: LeaseLostError | None = None
        self._ended = threading.Event()
        if self._closed:
            self.close()

    @property
    def seconds_left(self) -> float | None:
        """Until a worker that is draining ends the lease."""
        return None if self._ends_at is None else max(self._ends_at - time.monotonic(), 0)

    @property
    def has_garbage(self) -> bool:
        return bool(self.garbage or self._abandoned)

    @property
    def id(self) -> str:
        return dict(self._headers or self._open())[wire.LEASE_HEADER]

    def call(self, request: Message) -> Any:
        return self._within(method_for(type(request)), lambda h: self.connection.call(request, h))

    def send_stream(self, method: Method, messages: Callable[[], Iterator[bytes]]) -> Any:
        return self._within(method, lambda h: self.connection.send_stream(method, messages, h))

    def read_stream(self, request: Message, consume: Callable[[Iterator[bytes]], T]) -> T:
        method = method_for(type(request))
        return self._within(method, lambda h: self.connection.read_stream(request, consume, h))

    def converse(
        self,
        method: Method,
        requests: Iterator[Message],
        on_reply: Callable[[Any], None],
        resume: bool = True,
    ) -> None:
        self._within(
            method, lambda h: self.connection.converse(method, requests, on_reply, h, resume)
        )

    def collect_garbage(self) -> None:
        """Release ``garbage`` if the worker can be reached. What is left waits for next time."""
        ids, calls = _take_all(self.garbage), _take_all(self._abandoned)
        if not (ids or calls):
            return
        handles = [handle_pb2.Handle(id=each) for each in ids]
        try:
            self.call(handle_pb2.ReleaseRequest(handles=handles, abandoned_calls=calls))
        except LeaseLostError:
            pass
        except OutboardError:
            self.garbage.extend(ids)
            self._abandoned.extend(calls)

    def close(self) -> None:
        self._closed = True
        was_open = bool(self._headers) and not self._ended.is_set()
        self._lose(LeaseClosedError("the client is closed; connect again"))
        if was_open:
            # A worker that cannot be told lets the lease expire.
            with suppress(OutboardError), cleaning_up():
                self.connection.call(lease_pb2.CloseLeaseRequest(), self._headers)
        self.replicas.close()
        self.staging.close()
        for connection in (self.connection, *self._replaced):
            connection.close()

    def _within(self, method: Method, send: Callable[[Headers], T]) -> T:
        if self._lost:
            raise self._lost.copy()
        headers = self._headers or self._open()
        if sequence := 0 if method.repeatable else next(self._sequence):
            headers = (*headers, (wire.SEQUENCE_HEADER, str(sequence)))
        try:
            return send(headers)
        except LeaseLostError as error:
            self._lose(error)
            raise
        except (*OUTCOME_UNKNOWN, KeyboardInterrupt) as error:
            if sequence:
                self._abandoned.append(sequence)
            if isinstance(error, CancelledError) and method.shape != "unary_unary":
                # The worker cancels the streams of a lease that expires, and cannot tell them why.
                with suppress(*OUTCOME_UNKNOWN):
                    self.call(lease_pb2.HeartbeatRequest())
            raise

    def _open(self) -> Headers:
        left = time_left()
        if not self._opening.acquire(timeout=-1 if left is None else left):
            raise DeadlineExceededError("the lease was not open before the deadline")
        try:
            if not self._headers:
                self._adopt(self._ask_replicas())
            return self._headers
        finally:
            self._opening.release()

    def _ask_replicas(self) -> lease_pb2.OpenLeaseResponse:
        """A lease from the first replica that has room. Each new connection may reach another."""
        request = self.options.open_request()
        for tried in itertools.count(1):
            try:
                grant: lease_pb2.OpenLeaseResponse = self.connection.call(request)
                break
            except (WorkerDrainingError, TooManyLeasesError):
                if tried == POLICY.open_lease_attempts:
                    raise
            self._redial(self._endpoint)
        return grant

    def _redial(self, endpoint: Endpoint) -> None:
        if self._ended.is_set():
            raise LeaseClosedError("the client is closed; connect again")
        self._replaced.append(self.connection)
        self.connection = Connection(self._worker, endpoint, self.options.retry_for)
        while len(self._replaced) > 1:
            self._replaced.pop().close()

    def _adopt(self, grant: lease_pb2.OpenLeaseResponse) -> None:
        first = self._endpoint
        if grant.address not in ("", first.address) and not first.is_tunnel_to(grant.address):
            self._redial(first.replica(grant.address))
        self._headers = ((wire.LEASE_HEADER, grant.lease_id),)
        interval = grant.heartbeat_interval.ToTimedelta().total_seconds()
        timeout = grant.ttl.ToTimedelta().total_seconds() / 3
        threading.Thread(
            target=self._keep_alive,
            args=(weakref.ref(self), self._ended, interval, timeout),
            name=f"outboard-heartbeat-{self._worker}",
            daemon=True,
        ).start()
        if forks.generation:
            _close_at_exit(weakref.ref(self))

    def _lose(self, cause: LeaseLostError) -> None:
        self._lost = self._lost or type(cause)(cause.message)
        self._ended.set()

    def _notify_drain(self, seconds: float) -> None:
        if self._ends_at is None:
            self._ends_at = time.monotonic() + seconds
            if self.options.on_drain:
                threading.Thread(target=self.options.on_drain, args=(self._worker, seconds)).start()

    @staticmethod
    def _keep_alive(
        lease: "weakref.ref[Lease]", ended: threading.Event, interval: float, timeout: float
    ) -> None:
        # The reference is weak so that a client that was dropped lets its leases expire.
        while not ended.wait(interval) and (alive := lease()):
            with suppress(OutboardError):
                alive._heartbeat(timeout)
                with deadline(interval):  # A release waits for the lease's running call.
                    alive.collect_garbage()
            del alive

    def _heartbeat(self, timeout: float) -> None:
        request = lease_pb2.HeartbeatRequest()
        try:
            with deadline(timeout):
                reply = self.call(request)
        except DeadlineExceededError:
            # gRPC may take longer to replace a silent connection than the lease has to live.
            spare = Connection(self._worker, self.connection.endpoint, retry_for=0)
            with closing(spare), deadline(timeout):
                spare.call(request, self._headers)
            raise
        if reply.HasField("draining"):
            self._notify_drain(reply.draining.ToTimedelta().total_seconds())


def _close_at_exit(lease: "weakref.ref[Lease]") -> None:
    """A pool's short-lived children would otherwise fill the worker's slots until they expire."""
    from multiprocessing.util import Finalize  # Unlike atexit, it runs in a pool's children too.

    Finalize(None, lambda: alive.close() if (alive := lease()) else None, exitpriority=0)


def _take_all(waiting: deque[int]) -> list[int]:
    """Safe while other threads add and take."""
    taken = []
    with suppress(IndexError):
        while True:
            taken.append(waiting.popleft())
    return taken
