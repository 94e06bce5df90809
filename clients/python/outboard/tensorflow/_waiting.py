"""Waiting in short calls, which leaves the lease free for other threads' work."""

import time
from typing import Any

from outboard._client.operands import batch_budget
from outboard._client.operation import Steps
from outboard._client.tensor import checked_arguments
from outboard._client.transport import deadlines
from outboard.errors import DeadlineExceededError

_LONGEST_PAUSE_SECONDS = 0.05
_A_YEAR = 365 * 24 * 3600


class Pauses:
    """Each is a tenth of the wait so far, so a wait ends at most a tenth late."""

    def __init__(self) -> None:
        self._start = time.monotonic()

    @property
    def waited(self) -> float:
        return time.monotonic() - self._start

    def take(self) -> None:
        pause = min(self.waited / 10, _LONGEST_PAUSE_SECONDS)
        (deadlines.cancellation.get() or deadlines.Cancellation()).sleep(pause)


def until_done(request: Any, timeout: float | None, what: str) -> Steps[Any]:
    """Repeat a request that has a ``timeout``, until its response says ``done``."""
    pauses = Pauses()
    with checked_arguments():
        limit = _A_YEAR if timeout is None else min(max(float(timeout), 0), _A_YEAR)
        if in_batch := batch_budget.get():  # A batch's step is one call.
            request.timeout.FromNanoseconds(int(limit * 1e9))
    while not (reply := (yield request)).done:
        if in_batch or pauses.waited >= limit:
            raise DeadlineExceededError(f"{what} was not done after {limit:g} s; its work goes on")
        pauses.take()
    return reply
