"""A channel to one worker: credentials, retries, and gRPC statuses turned into exceptions."""

import json
import os
import random
import re
import socket
import sys
import threading
import time
import uuid
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cache
from itertools import islice
from queue import SimpleQueue
from typing import Any, TypeAlias, TypeVar

import grpc
from google.protobuf.json_format import ParseDict
from google.protobuf.message import Message

from outboard import errors, wire
from outboard._client import forks
from outboard._client.files import FilePath, read_bytes
from outboard._client.transport.deadlines import POLICY, Cancellation, cancellation, time_left
from outboard.inference.v1.inference_pb2 import ModelInferRequest
from outboard.wire.methods import Method, method_for

T = TypeVar("T")
Headers: TypeAlias = tuple[tuple[str, str], ...]

#: Requests of a conversation that may be unanswered at once.
WINDOW = 4
_CHANNEL_OPTIONS = (
    ("grpc.max_receive_message_length", wire.MAX_MESSAGE_BYTES),
    # A connection of its own, so that a load balancer can spread clients over replicas.
    ("grpc.use_local_subchannel_pool", 1),
    ("grpc.initial_reconnect_backoff_ms", POLICY.min_reconnect_backoff_ms),
    ("grpc.max_reconnect_backoff_ms", POLICY.max_reconnect_backoff_ms),
    ("grpc.dns_min_time_between_resolutions_ms", POLICY.min_lookup_interval_ms),
    ("grpc.keepalive_time_ms", POLICY.keepalive_time_ms),
    ("grpc.keepalive_timeout_ms", POLICY.keepalive_timeout_ms),
    # Or another ping holds a keepalive back for a minute.
    ("grpc.http2.ping_timeout_ms", POLICY.keepalive_timeout_ms),
    # Or a long and quiet call would stop pinging after two.
    ("grpc.http2.max_pings_without_data", 0),
    ("grpc.service_config_disable_resolution", 1),
)
# For a name with several addresses: a lease keeps to one, and calls with no state go to all.
_ONE_REPLICA = json.dumps({"loadBalancingConfig": [{"pick_first": {"shuffleAddressList": True}}]})
_EVERY_REPLICA = json.dumps({"loadBalancingConfig": [{"round_robin": {}}]})


@dataclass(frozen=True)
class Tls:
    """PEM files for TLS. ``ca`` defaults to the public roots; mutual TLS needs the other two."""

    ca: FilePath | None = None
    cert: FilePath | None = None
    key: FilePath | None = None

    @classmethod
    def from_environment(cls) -> "Tls | None":
        paths = [os.getenv(f"OUTBOARD_TLS_{name}") for name in ("CA", "CLIENT_CERT", "CLIENT_KEY")]
        # Only a clear no means plaintext, so that a misspelt yes cannot expose the token.
        off = os.getenv("OUTBOARD_TLS", "").strip().lower() in ("", "0", "false", "no", "off")
        return None if off and not any(paths) else cls(*paths)

    def credentials(self) -> grpc.ChannelCredentials:
        if bool(self.cert) != bool(self.key):
            raise errors.InvalidArgumentError("mutual TLS needs both a certificate and its key")
        ca, key, cert = (read_bytes(p) if p else None for p in (self.ca, self.key, self.cert))
        return grpc.ssl_channel_credentials(ca, key, cert)


@dataclass(frozen=True)
class Endpoint:
    """Where a worker listens, and how to be let in."""

    address: str
    token: str | None = field(default=None, repr=False)
    tls: Tls | None = None
    #: The name that the worker's certificate must have, if it is not the address's.
    authority: str = ""

    @property
    def is_local(self) -> bool:
        return self.address.startswith(("unix:", "127.", "localhost:", "[::1]"))

    def is_tunnel_to(self, address: str) -> bool:
        """Whether this is a forwarded port of the replica that advertises ``address``."""
        host, _, port = address.rpartition(":")
        if not (self.is_local and port.isdecimal()):
            return False
        try:
            return not socket.getaddrinfo(host.strip("[]"), None)
        except (OSError, UnicodeError):  # Its name means something only inside its cluster.
            return True

    def replica(self, address: str) -> "Endpoint":
        """One replica behind this address. All share the certificate of the name in front."""
        host = re.sub(r":\d+$", "", self._targets[0])
        return replace(self, address=address, authority=host if self.tls else "")

    def replicas(self) -> list["Endpoint"]:
        """One for each address that this stands for, as a headless Service's name has many."""
        addresses = self._targets
        if not (self.is_local or addresses[1:]):
            host, _, port = addresses[0].rpartition(":")
            with suppress(OSError, UnicodeError):  # Only a proxy may know the name.
                flags = socket.AI_ADDRCONFIG
                found = socket.getaddrinfo(host, None, type=socket.SOCK_STREAM, flags=flags)
                # Of one family, since a replica may have an address in each.
                ips = {str(each[4][0]) for each in found if each[0] == found[0][0]}
                addresses = sorted(f"[{ip}]:{port}" if ":" in ip else f"{ip}:{port}" for ip in ips)
        return [self.replica(each) for each in addresses] if addresses[1:] else [self]

    @property
    def _targets(self) -> list[str]:
        return re.sub(r"^dns:(//[^/]*/)?|^ipv[46]:", "", self.address).split(",")


class Connection:
    """Dials on its first call."""

    def __init__(
        self, worker: str, endpoint: Endpoint, retry_for: float, balanced: bool = False
    ) -> None:
        self.endpoint = endpoint
        self._description = f"the {worker} worker at {endpoint.address}"
        self._service_config = _EVERY_REPLICA if balanced else _ONE_REPLICA
        self._channel: grpc.Channel | None = None
        self._dialling = threading.Lock()
        self._retry_for = retry_for
        self._callables: dict[Method, Any] = {}
        self._closed = False
        token = (endpoint.token or "").strip()
        if not (token.isascii() and token.isprintable()):
            raise errors.InvalidArgumentError("a token must be one line of ASCII text")
        self._headers: Headers = (("authorization", f"Bearer {token}"),) if token else ()

    def call(self, request: Message, headers: Headers = ()) -> Any:
        """Retried, except for a step of a model with state that may have arrived."""
        method = method_for(type(request))
        retry = not (isinstance(request, ModelInferRequest) and "sequence_id" in request.parameters)
        payload = _with_request_id(request).SerializeToString()
        if len(payload) > wire.MAX_MESSAGE_BYTES:
            raise errors.LimitExceededError(f"the {method.name} request is too large; split it")
        return self._retrying(lambda: self._await_reply(method, payload, headers), retry, True)

    def send_stream(
        self, method: Method, messages: Callable[[], Iterator[bytes]], headers: Headers
    ) -> Any:
        """Call a client-streaming method. ``messages`` is a generator, run for each attempt."""
        failures: list[Exception] = []
        reading = threading.Lock()
        latest: Iterator[bytes]

        def guarded(source: Iterator[bytes]) -> Iterator[bytes]:
            # gRPC reads this on a thread of its own, and would only log an exception. That thread
            # outlasts a failed attempt, and must not move on a file that the next one is reading.
            try:
                while True:
                    with reading:
                        message = next(source, None) if source is latest else None
                    if message is None:
                        return
                    yield message
            except Exception as error:
                failures.append(error)

        def attempt() -> Message:
            nonlocal latest
            latest = messages()
            return self._await_reply(method, guarded(latest), headers)

        try:
            return self._retrying(attempt)
        finally:
            if failures:
                raise failures[0]

    def read_stream(
        self, request: Message, consume: Callable[[Iterator[bytes]], T], headers: Headers
    ) -> T:
        """Call a server-streaming method. ``consume`` starts afresh for each attempt."""

        def attempt() -> T:
            call = self._start(method_for(type(request)), request.SerializeToString(), headers)
            try:
                return consume(call)
            finally:
                call.cancel()

        return self._retrying(attempt, retry=method_for(type(request)).repeatable)

    def converse(
        self,
        method: Method,
        requests: Iterator[Message],
        on_reply: Callable[[Any], None],
        headers: Headers,
        resume: bool,
    ) -> None:
        """Call a method that streams both ways, with a few requests on the way at once.

        With ``resume``, the unanswered ones are sent again after a lost connection. They must be
        safe to repeat, even when the first copy arrives last.
        """
        # The first is made before the call, because a data loader forks its workers then.
        unanswered = deque(request.SerializeToString() for request in islice(requests, 1))

        def finished() -> bool:
            outbox: SimpleQueue[bytes | None] = SimpleQueue()
            for payload in unanswered:
                outbox.put(payload)
            call = self._start(method, iter(outbox.get, None), headers)
            answered = False
            try:
                while True:
                    for request in islice(requests, WINDOW - len(unanswered)):
                        unanswered.append(request.SerializeToString())
                        outbox.put(unanswered[-1])
                    if not unanswered:
                        outbox.put(None)
                        with suppress(grpc.RpcError):  # Or the worker would count a cancellation.
                            next(call, None)
                        return True
                    reply = method.response.FromString(next(call))
                    unanswered.popleft()
                    answered = True
                    on_reply(reply)
            except grpc.RpcError as failure:
                if resume and answered and failure.code() is grpc.StatusCode.UNAVAILABLE:
                    return False  # A new outage, which gets its own time for retries.
                raise
            finally:
                outbox.put(None)
                call.cancel()

        while not self._retrying(finished, retry=resume):
            pass

    def close(self) -> None:
        with self._dialling:
            self._closed = True
        if self._channel:
            with forks.Call():
                self._channel.close()

    def _dial(self) -> grpc.Channel:
        endpoint = self.endpoint
        options = [
            *_CHANNEL_OPTIONS,
            # A worker on this machine is never behind the proxy that http_proxy names.
            ("grpc.enable_http_proxy", int(not endpoint.is_local)),
            ("grpc.service_config", self._service_config),
        ]
        if endpoint.authority:
            options.append(("grpc.ssl_target_name_override", endpoint.authority))
        if endpoint.tls:
            return grpc.secure_channel(endpoint.address, endpoint.tls.credentials(), options)
        return grpc.insecure_channel(endpoint.address, options)

    def _callable(self, method: Method) -> Any:
        if method not in self._callables:
            with self._dialling:
                if self._closed:
                    raise errors.LeaseClosedError("the client is closed; connect again")
                if not self._channel:
                    self._channel = self._dial()
                    forks.never_finalize_in_child(self._channel)
            self._callables[method] = getattr(self._channel, method.shape)(method.path)
        return self._callables[method]

    def _start(self, method: Method, payload: Any, headers: Headers) -> Any:
        """Begin a call whose responses stream."""
        call = self._callable(method)(
            payload, timeout=time_left(), metadata=self._headers + headers + _trace_headers()
        )
        if watcher := cancellation.get():
            watcher.watch(call)
        return call

    def _await_reply(self, method: Method, payload: Any, headers: Headers) -> Message:
        invoke, metadata = self._callable(method), self._headers + headers + _trace_headers()
        if watcher := cancellation.get():
            future = invoke.future(payload, timeout=time_left(), metadata=metadata)
            watcher.watch(future)
            return method.response.FromString(future.result())
        return method.response.FromString(invoke(payload, timeout=time_left(), metadata=metadata))

    def _retrying(self, attempt: Callable[[], T], retry: bool = True, unary: bool = False) -> T:
        """With ``retry``, the call must be repeatable, or carry a sequence number."""
        give_up_at = None
        pause = POLICY.min_retry_pause_ms / 1000
        while True:
            try:
                with forks.Call():
                    return attempt()
            except grpc.FutureCancelledError:
                raise errors.CancelledError("the call was cancelled") from None
            except grpc.RpcError as failure:
                error = self._translate(failure, unary)
            except ValueError:
                if not self._closed:
                    raise
            if self._closed:
                raise errors.LeaseClosedError("the client is closed; connect again")
            give_up_at = give_up_at or time.monotonic() + self._retry_for
            transient = (
                isinstance(error, errors.WorkerBusyError)
                or (retry and isinstance(error, errors.WorkerUnavailableError))
                or wire.PROTOCOL.transient_key in error.metadata
            )
            wait = random.uniform(pause / 2, pause)
            left = time_left()
            if not transient or time.monotonic() > give_up_at or (left is not None and left < wait):
                raise error
            (cancellation.get() or Cancellation()).sleep(wait)
            pause = min(pause * 2, POLICY.max_retry_pause_ms / 1000)

    def _translate(self, failure: Any, unary: bool) -> errors.OutboardError:
        trailers = dict(failure.trailing_metadata() or ())
        if reason := trailers.get(wire.REASON_TRAILER):
            metadata = {
                key.removeprefix(wire.METADATA_TRAILER_PREFIX): value
                for key, value in trailers.items()
                if key.startswith(wire.METADATA_TRAILER_PREFIX)
            }
            return errors.OutboardError.from_reason(reason, failure.details(), metadata)
        kind = errors.TRANSPORT_ERRORS.get(failure.code(), errors.OutboardError)
        # A worker that is stopping cancels the calls that reach it, which another may answer.
        # A caller's own cancellation of a unary call is a FutureCancelledError.
        if kind is errors.CancelledError and unary:
            kind = errors.WorkerUnavailableError
        if kind is errors.DeadlineExceededError:
            return kind(f"{self._description} did not answer before the deadline")
        if kind is errors.WorkerUnavailableError:
            return kind(
                f"cannot reach {self._description}; check that it runs, and whether it expects "
                f"TLS ({failure.details()})"
            )
        return kind(f"{self._description}: {failure.details()}")


def until_interrupted(responses: Iterator[bytes]) -> Iterator[bytes]:
    """For a stream that its reader starts again. Only a failure before the first is raised."""
    yield from islice(responses, 1)
    with suppress(grpc.RpcError):
        yield from responses


def _with_request_id(request: Message) -> Message:
    """Fills an empty ``request_id``, in a copy, so that the store applies a change once."""
    if getattr(request, "request_id", None) != "":
        return request
    filled = ParseDict({"request_id": uuid.uuid4().hex}, type(request)())
    filled.MergeFrom(request)
    return filled


def _trace_headers() -> Headers:
    """The current span, if the application uses OpenTelemetry."""
    if "opentelemetry.trace" not in sys.modules:
        return ()
    carrier: dict[str, str] = {}
    _propagator().inject(carrier)
    return tuple((key.lower(), value) for key, value in carrier.items())


@cache
def _propagator() -> Any:
    try:
        from opentelemetry import propagate
    except ValueError:  # OTEL_PROPAGATORS names one that is not installed.
        from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

        return TraceContextTextMapPropagator()
    return propagate
