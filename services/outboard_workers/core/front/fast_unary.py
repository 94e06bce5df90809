"""Serves a unary call on one thread from its arrival to its answer. All of grpcio's private API
that the front uses is here.

grpcio's own server passes each call between its polling thread and a pool's four times, which
takes longer than all else that the front does. Here, whichever thread hears of a call serves it,
through a completion queue that only that call uses. Streams stay with grpcio's server, as does
everything on a release of grpcio that this has not been tested with.
"""

import logging
import threading
import time
from collections.abc import Iterable
from typing import Any, NamedTuple, NoReturn

import grpc
from grpc._cython import cygrpc  # type: ignore[attr-defined]

from outboard_workers.core.front.calls import PolledCaller
from outboard_workers.core.front.pollers import Pollers

log = logging.getLogger(__name__)

_TESTED_RELEASE = "1.86"
# A caller whose message has only just come is taken to be there. Most calls never have to ask.
_FRESH_SECONDS = 0.005
# HTTP/2's first window. A longer message may have to wait for the network.
_BRIEF_BYTES = 65_535
_NO_FLAGS = 0
_MESSAGE, _CLOSE, _ANSWER = "message", "close", "answer"
_OK = grpc.StatusCode.OK.value[0]
_COMPLETE = cygrpc.CompletionType.operation_complete


def is_usable() -> bool:
    if not (usable := grpc.__version__.startswith(f"{_TESTED_RELEASE}.")):
        log.warning(
            "calls take grpcio's slower public API, as this is grpcio %s and the fast path is for "
            "%s; install that, or pass --plain-grpc",
            grpc.__version__,
            _TESTED_RELEASE,
        )
    return usable


class _Details(NamedTuple):
    method: str
    invocation_metadata: Any


class _AbortedError(Exception):
    pass


class _Call(PolledCaller):
    """One call, and the part of ``grpc.ServicerContext`` that the front's handlers use."""

    def __init__(self, arrival: Any, queue: Any, pollers: Pollers) -> None:
        self.brief = False
        self._pollers = pollers
        self._call = arrival.call
        self._headers = arrival.invocation_metadata
        self._queue = queue
        self._trailers: Any = None
        self._code: grpc.StatusCode | None = None
        self._message = b""
        #: The tags of the operations that have yet to finish.
        self._due: set[str] = set()
        # Other threads ask whether the call is active. None may poll once it is being answered.
        self._polling = threading.Lock()
        self._active = True
        #: Whether gRPC has been asked to report the call's end.
        self._watched = False
        self._fresh_until = 0.0
        self._received = 0

    def invocation_metadata(self) -> Any:
        return self._headers

    def peer(self) -> str:
        return str(self._call.peer().decode())

    def trailing_metadata(self) -> Any:
        return self._trailers

    def set_trailing_metadata(self, trailers: Any) -> None:
        self._trailers = trailers

    def code(self) -> grpc.StatusCode | None:
        return self._code

    def abort(self, code: grpc.StatusCode, message: str) -> NoReturn:
        self._code, self._message = code, message.encode()
        raise _AbortedError

    def is_active(self) -> bool:
        if time.monotonic() < self._fresh_until:
            return True
        with self._polling:
            if self._active:
                if not self._watched:
                    self._watched = True
                    self._start(_CLOSE, cygrpc.ReceiveCloseOnServerOperation(_NO_FLAGS))
                self._note(self._queue.poll(0))
            return self._active

    def expect(self, brief: bool) -> None:
        self.brief = brief and self._received <= _BRIEF_BYTES
        if not self.brief:
            self._pollers.keep_polling()

    def serve(self, handler: Any) -> None:
        response = None
        try:
            if handler.unary_unary:
                response = handler.unary_unary(self._receive(), self)
            else:  # A refusal, for which no message is read.
                next(handler.stream_stream(iter(()), self))
        except _AbortedError:
            pass
        except Exception:
            log.exception("a call failed in the front")
            self._code = grpc.StatusCode.INTERNAL
        self._answer(response)

    def _receive(self) -> bytes:
        self._start(_MESSAGE, operation := cygrpc.ReceiveMessageOperation(_NO_FLAGS))
        while _MESSAGE in self._due:
            self._note(self._queue.poll())
        message: bytes | None = operation.message()
        if message is None:
            self.abort(grpc.StatusCode.UNIMPLEMENTED, "this method takes exactly one message")
        self._received, self._fresh_until = len(message), time.monotonic() + _FRESH_SECONDS
        return message

    def _answer(self, response: bytes | None) -> None:
        with self._polling:
            wanted, self._active = self._active, False
        if wanted:
            code = self._code.value[0] if self._code else _OK
            operations = [
                cygrpc.SendInitialMetadataOperation(None, _NO_FLAGS),
                cygrpc.SendStatusFromServerOperation(
                    self._trailers, code, self._message, _NO_FLAGS
                ),
            ]
            if response is not None:
                if len(response) > _BRIEF_BYTES:
                    self.expect(brief=False)
                operations.append(cygrpc.SendMessageOperation(response, _NO_FLAGS))
            if not self._watched:
                operations.append(cygrpc.ReceiveCloseOnServerOperation(_NO_FLAGS))
            self._start(_ANSWER, *operations)
        while self._due:
            self._note(self._queue.poll())
        self._call = None  # The server cannot stop while anything refers to a call.

    def _start(self, tag: str, *operations: Any) -> None:
        if self._call.start_server_batch(operations, tag) == cygrpc.CallError.ok:
            self._due.add(tag)

    def _note(self, event: Any) -> None:
        self._due.discard(event.tag)
        if event.tag is _CLOSE:
            self._active = False


class UnaryServer:
    """Make it before the server starts, start it after, and close it after the server stops."""

    def __init__(self, server: Any, router: Any, paths: Iterable[str], most_threads: int) -> None:
        self._server = server._state.server
        self._router = router
        self._arrivals = cygrpc.CompletionQueue()
        self._server.register_completion_queue(self._arrivals)
        #: For each method, how many of its calls have been asked for and not yet taken.
        self._requested = dict.fromkeys(paths, 0)
        for path in self._requested:
            self._server.register_method(path)
        self._lock = threading.Lock()
        self._closed = False
        self._free_queues: list[Any] = []
        #: The methods that have had a brief call, and so say of each call what to expect.
        self._forecast: set[str] = set()
        self._pollers = Pollers(self._serve_next, most_threads)

    def start(self) -> None:
        with self._lock:
            for path in self._requested:
                self._request(path, up_to=1)
        self._pollers.start()

    def close(self) -> None:
        with self._lock:
            self._closed = True
        self._pollers.close(self._arrivals.shutdown)

    def _request(self, path: str, up_to: int) -> None:
        """Ask for the next call of a method."""
        if self._requested[path] < up_to and not self._closed:
            queue = self._free_queues.pop() if self._free_queues else cygrpc.CompletionQueue()
            try:
                self._server.request_registered_call(queue, self._arrivals, path, (path, queue))
            except ValueError:  # The server is stopping.
                return
            self._requested[path] += 1

    def _serve_next(self) -> bool:
        """Whether this thread is still needed."""
        arrival = self._arrivals.poll()
        if arrival.completion_type != _COMPLETE:
            return False
        path, queue = arrival.tag
        with self._lock:
            self._requested[path] -= 1
            self._request(path, up_to=1)
        self._pollers.begin(may_be_brief=path in self._forecast)
        call = _Call(arrival, queue, self._pollers)
        if arrival.success:
            call.serve(self._router.service(_Details(path, arrival.invocation_metadata)))
        with self._lock:
            self._free_queues.append(queue)
            self._request(path, up_to=2)  # With one to spare, the next call need not stop to ask.
        if call.brief:
            self._forecast.add(path)
        return self._pollers.end(call.brief)
