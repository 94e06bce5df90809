"""Waiting for streams, in a way that notices when the caller has left."""

import math
import threading
import time
from collections.abc import Callable
from concurrent import futures
from typing import Any, TypeVar

from outboard.errors import InvalidArgumentError, OutboardError
from outboard_workers.core.runtime.context import Context

T = TypeVar("T")

#: Short, because the lease's other calls queue behind a wait.
DEFAULT_SECONDS = 0.005
_LOOK_UP_EVERY_SECONDS = 0.05


def timeout_of(request: Any) -> float:
    if not request.HasField("timeout"):
        return DEFAULT_SECONDS
    seconds: float = request.timeout.seconds + request.timeout.nanos / 1e9
    if seconds < 0:
        raise InvalidArgumentError("a timeout cannot be negative")
    return seconds


def until(wait: Callable[[float], object], seconds: float, context: Context) -> bool:
    """Repeat ``wait``, which takes a timeout, until it gives true or the time is up."""
    end = time.monotonic() + seconds
    while True:
        left = max(end - time.monotonic(), 0)
        happened = wait(min(left, _LOOK_UP_EVERY_SECONDS))
        context.catch_up()
        if happened or left <= _LOOK_UP_EVERY_SECONDS:
            return bool(happened)
        context.check_cancelled()


def done_within(future: futures.Future[Any], seconds: float, context: Context) -> bool:
    return until(lambda step: futures.wait([future], step).done, seconds, context)


def result(future: futures.Future[T], context: Context) -> T:
    """Wait for as long as it takes, on a stream's thread or the lease's."""
    if not future.done() and threading.current_thread() is threading.main_thread():
        done_within(future, math.inf, context)
    if isinstance(failure := future.exception(), OutboardError):
        raise failure.copy()
    return future.result()
