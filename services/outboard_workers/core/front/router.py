"""The table of methods: who may call each, how many may run, and what a failure becomes."""

import errno
import logging
import re
import threading
from collections.abc import Callable, Iterator
from typing import Any, NoReturn, TypeAlias

import grpc
from google.protobuf.message import DecodeError

from outboard.errors import (
    InvalidArgumentError,
    OutboardError,
    OutOfSpaceError,
    PermissionDeniedError,
    UnauthenticatedError,
    UnsupportedError,
    WorkerBusyError,
)
from outboard.wire.methods import Method
from outboard_workers.core.front import status
from outboard_workers.core.front.auth import Access, Role
from outboard_workers.core.front.telemetry import Observers, header

log = logging.getLogger(__name__)

#: Calls of one kind that may be running or waiting. Each holds a thread.
MAX_CONCURRENT_CALLS = 480  # Limit: Calls of one kind running or waiting (WORKER_BUSY)
_EXHAUSTED = (errno.EMFILE, errno.ENFILE, errno.ENOMEM, errno.ENOSPC, errno.EDQUOT)

Handler: TypeAlias = "grpc.RpcMethodHandler[Any, Any]"
#: From a serialized request to a serialized response. Either is an iterator if it streams.
Responder: TypeAlias = Callable[[Any, grpc.ServicerContext], Any]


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


class Router(grpc.GenericRpcHandler):
    def __init__(self, worker: str, access: Access, observers: Observers) -> None:
        self.services: set[str] = set()
        self._access = access
        self._observers = observers
        self._routes: dict[str, tuple[Handler, Role]] = {}
        self._stranger = self._refusal(
            UnauthenticatedError(
                "the token is missing or wrong; send it as 'authorization: Bearer TOKEN', "
                "or set OUTBOARD_TOKEN"
            )
        )
        self._denied = self._refusal(
            PermissionDeniedError("the inference token can only call published models")
        )
        self._unknown = self._refusal(
            UnsupportedError(f"this is the {worker} worker, and it has no such method")
        )

    def add(self, method: Method, respond: Responder, role: Role = Role.OWNER) -> None:
        def respond_once(request: Any, context: grpc.ServicerContext) -> bytes:
            try:
                reply: bytes = respond(request, context)
                return reply
            except Exception as error:
                _fail(context, error)

        def respond_in_stream(request: Any, context: grpc.ServicerContext) -> Iterator[bytes]:
            try:
                yield from respond(request, context)
            except grpc.RpcError:
                return  # The caller has left.
            except Exception as error:
                _fail(context, error)

        if method.server_streaming:
            behaviour: Responder = self._observers.around_stream(method.path, respond_in_stream)
        else:
            behaviour = self._observers.around(method.path, respond_once)
        self.services.add(method.service)
        self.add_handler(
            method.path, getattr(grpc, f"{method.shape}_rpc_method_handler")(behaviour), role
        )

    def add_handler(self, path: str, handler: Handler, role: Role = Role.OWNER) -> None:
        self._routes[path] = (handler, role)

    def unary_paths(self) -> list[str]:
        return [path for path, (handler, _) in self._routes.items() if handler.unary_unary]

    def service(self, details: grpc.HandlerCallDetails) -> Handler:
        # Decided from the headers alone, so that no stranger's message is ever read.
        role = self._access.role(header(details.invocation_metadata, "authorization"))
        if role is Role.STRANGER:
            return self._stranger
        handler, needed = self._routes.get(details.method) or (self._unknown, Role.INFERENCE)
        return handler if role >= needed else self._denied

    def _refusal(self, error: OutboardError) -> Handler:
        # As a stream it fits a method of any shape, and starts without waiting for a request.
        return grpc.stream_stream_rpc_method_handler(
            self._observers.around_stream("/refused", lambda _, context: _fail(context, error))
        )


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
    if isinstance(error, OSError) and error.errno in _EXHAUSTED:
        return OutOfSpaceError(f"the worker's host has run short: {error.strerror}")
    log.error("a call failed in the front", exc_info=error)
    return OutboardError(f"the worker failed with {error!r}; its log has the traceback")


def _fail(context: grpc.ServicerContext, error: Exception) -> NoReturn:
    status.abort(context, explain(error))
