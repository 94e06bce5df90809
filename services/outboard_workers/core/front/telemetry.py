"""Tells metrics, the log and traces about each call. They never see a message or a secret."""

import logging
import re
import secrets
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeAlias

import grpc

from outboard import wire
from outboard.errors import OutboardError
from outboard_workers.core.front.calls import header, peer_of

log = logging.getLogger(__name__)

_REQUEST_ID = re.compile(r"[\w.:/+=-]{1,128}", re.ASCII)
_SUBJECT = ("model", "version", "job")
_NAME_CHARACTERS = 200


class HttpCall(NamedTuple):
    method: str
    #: The route's pattern, or empty.
    route: str
    status: int


@dataclass(slots=True)
class Call:
    #: One of the worker's own paths, never the caller's text.
    path: str
    context: Any
    started: float
    seconds: float = 0.0
    received: int = 0
    sent: int = 0
    code: grpc.StatusCode = grpc.StatusCode.OK
    reason: str = ""
    request_id: str = ""
    trace_id: str = ""
    http: HttpCall | None = None
    #: What it concerns, by the keys of an error's metadata.
    subject: Mapping[str, str] = field(default_factory=dict)

    @property
    def method(self) -> str:
        """Such as "LeaseService/OpenLease" or "HTTP/Predict"."""
        return self.path.rpartition(".")[2].lstrip("/")

    def fail(self, error: OutboardError) -> None:
        self.code, self.reason, self.request_id = error.code, error.reason, request_id(self)
        self.subject = {**self.subject, **error.metadata}


Observer: TypeAlias = Callable[[Call], None]


class Observers:
    def __init__(
        self,
        observers: Sequence[Observer],
        log_calls: str,
        who: Callable[[Any], Mapping[str, str]],
    ) -> None:
        """``who`` gives the names that a call's headers stand for."""
        self._who = who
        self._observers = observers
        self._logs_failures = log_calls != "none"
        self._logs_successes = log_calls == "all"

    def around(self, path: str, respond: Callable[[Any, Any], bytes]) -> Callable[..., bytes]:
        def observed(request: Any, context: Any) -> bytes:
            call = Call(path, context, time.perf_counter())
            try:
                reply = respond(_counted(request, call), context)
                call.sent = len(reply)
                return reply
            except BaseException:
                _record_failure(call)
                raise
            finally:
                self.report(call)

        return observed

    def around_stream(
        self, path: str, respond: Callable[[Any, Any], Iterator[bytes]]
    ) -> Callable[..., Iterator[bytes]]:
        def observed(request: Any, context: Any) -> Iterator[bytes]:
            call = Call(path, context, time.perf_counter())
            try:
                for reply in respond(_counted(request, call), context):
                    call.sent += len(reply)
                    yield reply
            except BaseException:
                _record_failure(call)
                raise
            finally:
                self.report(call)

        return observed

    def report(self, call: Call) -> None:
        call.seconds = time.perf_counter() - call.started
        for observer in self._observers:
            observer(call)
        self.log(call)

    def log(self, call: Call) -> None:
        if self._logs_failures if call.reason else self._logs_successes:
            # An error's message may quote a tensor, so only its reason is logged.
            fields = {
                "request_id": call.request_id or request_id(call),
                "trace_id": call.trace_id,
                "method": call.method,
                **{key: call.subject.get(key, "")[:_NAME_CHARACTERS] for key in _SUBJECT},
                **self._who(call.context.invocation_metadata()),
                "client": peer_of(call.context),
                "status": call.http.status if call.http else "",
                "code": call.code.name,
                "reason": call.reason,
                "seconds": round(call.seconds, 6),
            }
            log.info("call", extra={"fields": {k: v for k, v in fields.items() if v != ""}})


def _counted(request: bytes | Iterator[bytes], call: Call) -> bytes | Iterator[bytes]:
    if isinstance(request, bytes):
        call.received = len(request)
        return request

    def count(message: bytes) -> bytes:
        call.received += len(message)
        return message

    return map(count, request)


def request_id(call: Call) -> str:
    given = header(call.context.invocation_metadata(), wire.REQUEST_ID_HEADER)
    return given if _REQUEST_ID.fullmatch(given) else secrets.token_hex(8)


def _record_failure(call: Call) -> None:
    trailers = call.context.trailing_metadata() or ()
    call.code = call.context.code() or grpc.StatusCode.CANCELLED
    call.reason = header(trailers, wire.REASON_TRAILER) or call.code.name
    call.subject = {key: header(trailers, wire.METADATA_TRAILER_PREFIX + key) for key in _SUBJECT}
    call.request_id = request_id(call)
    call.context.set_trailing_metadata((*trailers, (wire.REQUEST_ID_HEADER, call.request_id)))
