"""The table of methods: who may call each, and the status that a failure becomes."""

import time
from collections.abc import Callable, Iterator
from contextlib import closing, nullcontext
from dataclasses import dataclass
from typing import Any, NamedTuple, NoReturn, TypeAlias

import grpc

from outboard.errors import OutboardError, UnsupportedError
from outboard.wire.methods import Method
from outboard_workers.core.front import status
from outboard_workers.core.front.auth import Access, refusal
from outboard_workers.core.front.calls import CallerLeftError, Responder, explain, header
from outboard_workers.core.front.identity import Identity, Role
from outboard_workers.core.front.telemetry import Observers

Handler: TypeAlias = "grpc.RpcMethodHandler[Any, Any]"

#: The time that a revoked token's stream has to fail with a reason, before it is cancelled.
_REVOKED_STREAM_SECONDS = 1.0


class _Route(NamedTuple):
    role: Role
    handler: Handler
    #: For tokens with ``max_requests``, so that the others pay nothing for the count.
    limited: Handler


@dataclass(slots=True)
class _Stream:
    caller: Identity
    needed: Role
    cancel_at: float | None = None


class Router(grpc.GenericRpcHandler):
    def __init__(self, worker: str, access: Access, observers: Observers) -> None:
        self.services: set[str] = set()
        self._access = access
        self._observers = observers
        self._routes: dict[str, _Route] = {}
        self._streams: dict[grpc.ServicerContext, _Stream] = {}
        self._refusals = {role: self._refusal(refusal(role)) for role in Role}
        unknown = self._refusal(
            UnsupportedError(f"this is the {worker} worker, and it has no such method")
        )
        self._unknown = _Route(Role.INFERENCE, unknown, unknown)

    def add(self, method: Method, respond: Responder, counted: bool = True) -> None:
        """``counted``: whether a call takes one of its token's ``max_requests``."""
        handlers = (self._handler(method, respond, each) for each in (False, counted))
        self.services.add(method.service)
        self._add(method.path, _Route(Role.needed_for(method), *handlers))

    def add_handler(self, path: str, handler: Handler, role: Role) -> None:
        self._add(path, _Route(role, handler, handler))

    def unary_paths(self) -> list[str]:
        return [path for path, route in self._routes.items() if route.handler.unary_unary]

    def service(self, details: grpc.HandlerCallDetails) -> Handler:
        # Decided from the headers alone, so that no stranger's message is ever read.
        identity = self._access.look_up(header(details.invocation_metadata, "authorization"))
        route = self._routes.get(details.method, self._unknown)
        if identity.role < route.role:
            return self._refusals[identity.role]
        return route.handler if identity.max_requests is None else route.limited

    def sweep(self) -> None:
        """End the idle streams of tokens that have lost their role. A busy one ends itself."""
        for context, stream in list(self._streams.items()):
            if self._access.current(stream.caller).role < stream.needed:
                stream.cancel_at = stream.cancel_at or time.monotonic() + _REVOKED_STREAM_SECONDS
                if time.monotonic() >= stream.cancel_at:
                    context.cancel()

    def _add(self, path: str, route: _Route) -> None:
        if path in self._routes:
            raise LookupError(f"{path} is served twice")
        self._routes[path] = route

    def _handler(self, method: Method, respond: Responder, counted: bool) -> Handler:
        access, needed, uploads = self._access, Role.needed_for(method), method.client_streaming

        def respond_once(request: Any, context: grpc.ServicerContext) -> bytes:
            try:
                request = _upload(request) if uploads else request
                if counted:
                    with access.counting(access.identify(context)):
                        reply: bytes = respond(request, context)
                else:
                    reply = respond(request, context)
                return reply
            except Exception as error:
                _fail(context, error)

        def respond_in_stream(request: Any, context: grpc.ServicerContext) -> Iterator[bytes]:
            try:
                caller = access.identify(context, needed)
                self._streams[context] = _Stream(caller, needed)
                with (
                    access.counting(caller) if counted else nullcontext(),
                    closing(respond(request, context)) as responses,
                ):
                    for response in responses:
                        if (role := access.current(caller).role) < needed:
                            raise refusal(role)
                        yield response
            except grpc.RpcError:
                return  # The caller has left.
            except Exception as error:
                _fail(context, error)
            finally:
                self._streams.pop(context, None)

        if method.server_streaming:
            behaviour: Callable[..., Any] = self._observers.around_stream(
                method.path, respond_in_stream
            )
        else:
            behaviour = self._observers.around(method.path, respond_once)
        handler: Handler = getattr(grpc, f"{method.shape}_rpc_method_handler")(behaviour)
        return handler

    def _refusal(self, error: OutboardError) -> Handler:
        # As a stream it fits a method of any shape, and starts without waiting for a request.
        return grpc.stream_stream_rpc_method_handler(
            self._observers.around_stream("/refused", lambda _, context: _fail(context, error))
        )


def _upload(requests: Iterator[bytes]) -> Iterator[bytes]:
    try:
        yield from requests
    except grpc.RpcError:
        raise CallerLeftError("the stream broke off") from None


def _fail(context: grpc.ServicerContext, error: Exception) -> NoReturn:
    status.abort(context, explain(error))
