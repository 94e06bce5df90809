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
from contextlib import suppress
from typing import Any, NamedTuple, NoReturn

import grpc
from grpc._cython import cygrpc  # type: ignore[attr-defined]

log = logging.getLogger(__name__)

_TESTED_RELEASE = "1.86"
_SPARE_THREADS = 4
_NO_FLAGS = 0
_MESSAGE, _CLOSE, _ANSWER = "message", "close", "answer"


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


class _Call:
    """One call, and the part of ``grpc.ServicerContext`` that the front's handlers use."""

    def __init__(self, arrival: Any, queue: Any) -> None:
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

    def invocation_metadata(self) -> Any:
        return self._headers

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
        with self._polling:
            if self._active:
                self._note(self._queue.poll(0))
            return self._active

    def serve(self, handler: Any) -> None:
        response = None
        self._start(_CLOSE, cygrpc.ReceiveCloseOnServerOperation(_NO_FLAGS))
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
        return message

    def _answer(self, response: bytes | None) -> None:
        with self._polling:
            wanted, self._active = self._active, False
        if wanted:
            code = (self._code or grpc.StatusCode.OK).value[0]
            self._start(
                _ANSWER,
                cygrpc.SendInitialMetadataOperation(None, _NO_FLAGS),
                cygrpc.SendStatusFromServerOperation(
                    self._trailers, code, self._message, _NO_FLAGS
                ),
                *([] if response is None else [cygrpc.SendMessageOperation(response, _NO_FLAGS)]),
            )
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
        self._paths = list(paths)
        self._most_threads = most_threads
        self._arrivals = cygrpc.CompletionQueue()
        self._server.register_completion_queue(self._arrivals)
        for path in self._paths:
            self._server.register_method(path)
        self._lock = threading.Lock()
        self._threads: set[threading.Thread] = set()
        self._waiting = 0
        self._closed = False
        self._free_queues: list[Any] = []

    def start(self) -> None:
        with self._lock:
            for path in self._paths:
                self._expect(path)
            self._add_thread()

    def close(self) -> None:
        with self._lock:
            self._closed, threads = True, list(self._threads)
        self._arrivals.shutdown()
        give_up_at = time.monotonic() + 1
        for thread in threads:
            thread.join(max(give_up_at - time.monotonic(), 0))

    def _expect(self, path: str) -> None:
        """Ask for the next call of a method."""
        queue = self._free_queues.pop() if self._free_queues else cygrpc.CompletionQueue()
        with suppress(ValueError):  # The server is stopping.
            self._server.request_registered_call(queue, self._arrivals, path, (path, queue))

    def _add_thread(self) -> None:
        thread = threading.Thread(target=self._work, name="call", daemon=True)
        with suppress(RuntimeError):  # The host has no more, so calls wait for those there are.
            thread.start()
            self._threads.add(thread)
            self._waiting += 1

    def _work(self) -> None:
        while self._serve_next():
            pass

    def _serve_next(self) -> bool:
        """Whether this thread is still needed."""
        arrival = self._arrivals.poll()
        if arrival.completion_type != cygrpc.CompletionType.operation_complete:
            return False
        path, queue = arrival.tag
        with self._lock:
            if not self._closed:
                self._expect(path)
            self._waiting -= 1
            if not (self._waiting or self._closed) and len(self._threads) < self._most_threads:
                self._add_thread()
        if arrival.success:
            handler = self._router.service(_Details(path, arrival.invocation_metadata))
            _Call(arrival, queue).serve(handler)
        with self._lock:
            self._free_queues.append(queue)
            if self._waiting >= _SPARE_THREADS:
                self._threads.discard(threading.current_thread())
                return False
            self._waiting += 1
        return True
