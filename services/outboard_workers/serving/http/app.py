"""The ASGI application: who may call, the body, a thread for the work, the reply and its record.

The event loop only moves bytes and answers health checks. All else runs on other threads.
"""

import asyncio
import time
from collections.abc import Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from typing import Any, TypeAlias

from outboard import wire
from outboard.errors import OutboardError, UnsupportedError, WorkerUnavailableError
from outboard_workers.core.front.calls import (
    MAX_CONCURRENT_CALLS,
    CallerLeftError,
    ConcurrencyLimit,
    explain,
)
from outboard_workers.core.front.identity import Role
from outboard_workers.core.front.server import Front
from outboard_workers.core.front.telemetry import Call, HttpCall
from outboard_workers.serving.http import errors, routes
from outboard_workers.serving.http.body import Body, Budget
from outboard_workers.serving.http.browsers import BrowserGuard
from outboard_workers.serving.http.exchange import HttpRequest, Reply, Services
from outboard_workers.serving.http.routes import Route

Receive: TypeAlias = Callable[[], Awaitable[Any]]
Send: TypeAlias = Callable[[Any], Awaitable[None]]

_PIECE_BYTES = 1 << 20
#: How long the rest of a refused body is discarded: in all, and with none arriving.
_LINGER_SECONDS, _LINGER_PAUSE_SECONDS = 5, 0.5
_METHODS = ("GET", "HEAD", "POST", "PUT", "PATCH", "DELETE", "OPTIONS")


class _NoRouteError(UnsupportedError):
    def __init__(self, method: str, path: str) -> None:
        self.allowed = ", ".join(routes.methods_of(path))
        advice = f"use {self.allowed}" if self.allowed else "/openapi.json lists the routes"
        super().__init__(f"this worker does not serve {method} {path}; {advice}")


class App:
    def __init__(self, front: Front, services: Services) -> None:
        self.limit = ConcurrencyLimit()
        #: Each reply then closes its connection, so that the next request finds another replica.
        self.draining = False
        front.on_drain.append(lambda: setattr(self, "draining", True))
        self._services = services
        self._access = front.access
        self._observers = front.observers
        self._guard = BrowserGuard(front.settings.http_hosts) if front.access.is_open else None
        self._budget = Budget()
        self._threads = ThreadPoolExecutor(MAX_CONCURRENT_CALLS, "http")

    async def __call__(self, scope: Any, receive: Receive, send: Send) -> None:
        headers = {name.decode(): value.decode("latin-1") for name, value in scope["headers"]}
        method, path = scope["method"], scope["raw_path"].decode()
        route, name, version = routes.find("GET" if method == "HEAD" else method, path)
        request = HttpRequest(scope["state"]["connection"], headers, name, version)
        call = Call("/refused", request, time.perf_counter())
        call.subject = {"model": name, "version": version}
        unread = headers.get("content-length", "0") != "0" or "transfer-encoding" in headers
        with ExitStack() as held:
            try:
                if self._guard:
                    self._guard.check(headers, scope["server"][0])
                # Decided from the headers alone, so that no stranger's body is ever read.
                needed = route.role if route else Role.INFERENCE
                request.identity = self._access.identify(request, needed)
                if not route:
                    raise _NoRouteError(method, path)
                call.path = f"/HTTP/{route.operation}"
                if route.is_probe:
                    reply = route.respond(request, self._services)
                else:
                    if request.identity.max_requests is not None:
                        held.enter_context(self._access.counting(request.identity))
                    held.enter_context(self.limit)
                    with await self._receive(request, receive, call) as body:
                        unread = False
                        # Again, or a slow body would outlast its token.
                        request.identity = self._access.identify(request, needed)
                        reply = await asyncio.get_running_loop().run_in_executor(
                            self._threads, self._respond, route, request, body
                        )
            except asyncio.CancelledError:  # The server has stopped waiting for it.
                reply = _failure(WorkerUnavailableError("the worker shut down"), route, call)
            except Exception as error:
                reply = _failure(explain(error), route, call)
            request.body = b""
            await self._send(reply, request, send, closing=unread or self.draining, last=not unread)
        if call.reason or not (route and route.is_probe):
            call.sent = reply.length
            shown = method if method in _METHODS else "_OTHER"
            call.http = HttpCall(shown, route.path if route else "", reply.status)
            self._observers.report(call)
        if unread:
            request.connection.rest()
            await _linger(receive, send)
        request.connection.rest()

    async def _receive(self, request: HttpRequest, receive: Receive, call: Call) -> Body:
        encoding = request.headers.get("content-encoding", "identity")
        connection = request.connection
        with ExitStack() as on_failure:
            body = Body(self._budget, request.length("content-length"), encoding)
            on_failure.enter_context(body)
            connection.admit()
            more = True
            while more:
                if (event := await receive())["type"] == "http.disconnect":
                    failure = connection.failure or CallerLeftError("the request broke off")
                    raise failure.copy()
                body.add(event["body"])
                call.received += len(event["body"])
                more = event["more_body"]
            connection.work()
            on_failure.pop_all()
        return body

    def _respond(self, route: Route, request: HttpRequest, body: Body) -> Reply:
        request.body, request.reserve = body.decoded(), body.reserve
        return route.respond(request, self._services)

    async def _send(
        self, reply: Reply, request: HttpRequest, send: Send, closing: bool, last: bool
    ) -> None:
        length = reply.length
        headers = [
            (b"content-type", reply.content_type.encode()),
            (b"content-length", b"%d" % length),
            *((name.encode(), value.encode()) for name, value in reply.headers),
            *[(b"connection", b"close")] * closing,
        ]
        request.connection.write()
        await send({"type": "http.response.start", "status": reply.status, "headers": headers})
        if length <= _PIECE_BYTES:
            await send(_piece(b"".join(reply.body), more=not last))
            return
        for part in reply.body:
            for start in range(0, len(part), _PIECE_BYTES):
                await asyncio.sleep(0)  # A fast client would otherwise keep the loop to itself.
                length -= len(piece := bytes(part[start : start + _PIECE_BYTES]))
                request.connection.write()
                # It ends with its last byte, upon which the client may send its next request.
                await send(_piece(piece, more=length > 0 or not last))


def _piece(content: bytes, more: bool) -> object:
    return {"type": "http.response.body", "body": content, "more_body": more}


def _failure(error: OutboardError, route: Route | None, call: Call) -> Reply:
    call.fail(error)
    headers, status = [(wire.REQUEST_ID_HEADER, call.request_id)], 0
    if isinstance(error, _NoRouteError):
        status = 405 if error.allowed else 404
        headers += [("allow", error.allowed)] * bool(error.allowed)
    reply = errors.reply(error, route.error_form if route else errors.plain, status)
    error.__traceback__ = None  # It holds the body, in a cycle.
    return reply._replace(headers=[*reply.headers, *headers])


async def _linger(receive: Receive, send: Send) -> None:
    """Closing on unread bytes resets the connection, and a client still sending loses the reply."""
    with suppress(TimeoutError):
        async with asyncio.timeout(_LINGER_SECONDS):
            while (await asyncio.wait_for(receive(), _LINGER_PAUSE_SECONDS)).get("more_body"):
                pass
    await send(_piece(b"", more=False))
