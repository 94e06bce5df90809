"""Spreads calls that need no lease over all the replicas behind an address."""

import itertools
import threading
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, TypeVar

from google.protobuf.message import Message

from outboard._client.transport.connection import Connection, Endpoint
from outboard._client.transport.deadlines import POLICY
from outboard.errors import LeaseClosedError

T = TypeVar("T")


class Replicas:
    def __init__(self, worker: str, endpoint: Endpoint, retry_for: float) -> None:
        self._dial = partial(Connection, worker, endpoint, retry_for, balanced=True)
        self._turns = itertools.count()
        self._lock = threading.Lock()
        self._connections: list[Connection] = []
        self._closed = False

    def call(self, request: Message) -> Any:
        return self._next().call(request)

    def read_stream(self, request: Message, consume: Callable[[Iterator[bytes]], T]) -> T:
        return self._next().read_stream(request, consume, ())

    def _next(self) -> Connection:
        with self._lock:
            if self._closed:
                raise LeaseClosedError("the client is closed; connect again")
            if (turn := next(self._turns) % POLICY.pool_size) == len(self._connections):
                self._connections.append(self._dial())
        return self._connections[turn]

    def close(self) -> None:
        with self._lock:
            self._closed = True
        for connection in self._connections:
            connection.close()
