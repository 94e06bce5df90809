"""The table of methods: who may call each, and the status that a failure becomes."""

from collections.abc import Callable, Iterator
from typing import Any, NoReturn, TypeAlias

import grpc

from outboard.errors import OutboardError, UnsupportedError
from outboard.wire.methods import Method
from outboard_workers.core.front import status
from outboard_workers.core.front.auth import Access, refusal
from outboard_workers.core.front.calls import CallerLeftError, Responder, explain, header
from outboard_workers.core.front.identity import Role
from outboard_workers.core.front.telemetry import Observers

Handler: TypeAlias = "grpc.RpcMethodHandler[Any, Any]"


class Router(grpc.GenericRpcHandler):
    def __init__(self, worker: str, access: Access, observers: Observers) -> None:
        self.services: set[str] = set()
        self._access = access
        self._observers = observers
        self._routes: dict[str, tuple[Handler, Role]] = {}
        self._refusals = {role: self._refusal(refusal(role)) for role in Role}
        self._unknown = self._refusal(
            UnsupportedError(f"this is the {worker} worker, and it has no such method")
        )

    def add(self, method: Method, respond: Responder) -> None:
        uploads = method.client_streaming

        def respond_once(request: Any, context: grpc.ServicerContext) -> bytes:
            try:
                reply: bytes = respond(_upload(request) if uploads else request, context)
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
            behaviour: Callable[..., Any] = self._observers.around_stream(
                method.path, respond_in_stream
            )
        else:
            behaviour = self._observers.around(method.path, respond_once)
        self.services.add(method.service)
        handler = getattr(grpc, f"{method.shape}_rpc_method_handler")(behaviour)
        self.add_handler(method.path, handler, Role.needed_for(method))

    def add_handler(self, path: str, handler: Handler, role: Role) -> None:
        if path in self._routes:
            raise LookupError(f"{path} is served twice")
        self._routes[path] = (handler, role)

    def unary_paths(self) -> list[str]:
        return [path for path, (handler, _) in self._routes.items() if handler.unary_unary]

    def service(self, details: grpc.HandlerCallDetails) -> Handler:
        # Decided from the headers alone, so that no stranger's message is ever read.
        role = self._access.look_up(header(details.invocation_metadata, "authorization")).role
        handler, needed = self._routes.get(details.method) or (self._unknown, Role.INFERENCE)
        return handler if role >= needed else self._refusals[role]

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
