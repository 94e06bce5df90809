"""Tells when a streaming call waits for its client, and ends one that would wait for ever."""

import threading
from collections.abc import Callable, Generator, Iterator
from contextlib import closing, contextmanager


class Stream:
    def __init__(
        self, exclusive: bool, on_progress: Callable[[], None], cancel: Callable[[], object]
    ) -> None:
        #: Whether no other call of the lease can run until this one ends.
        self.exclusive = exclusive
        self.waiting = False
        self._on_progress = on_progress
        self._cancel = cancel
        self._lock = threading.Lock()
        self._suspended: Generator[bytes, None, None] | None = None

    def requests(self, requests: Iterator[bytes]) -> Iterator[bytes]:
        while True:
            with self._awaiting_client():
                request = next(requests, None)
            if request is None:
                return
            yield request

    def responses(self, responses: Generator[bytes, None, None]) -> Iterator[bytes]:
        with closing(responses):
            for response in responses:
                with self._awaiting_client(responses):
                    yield response

    def abandon(self) -> None:
        """From another thread, once the runtime process has ended.

        A write to a full socket outlasts even the cancelling, and gRPC's keepalive waits behind it.
        So this frees what the responses hold, in place of the thread that is stuck.
        """
        self._cancel()
        with self._lock:
            if self._suspended:
                self._suspended.close()

    @contextmanager
    def _awaiting_client(
        self, responses: Generator[bytes, None, None] | None = None
    ) -> Iterator[None]:
        self._on_progress()
        self.waiting, self._suspended = True, responses
        try:
            yield
        finally:
            with self._lock:
                self.waiting, self._suspended = False, None
