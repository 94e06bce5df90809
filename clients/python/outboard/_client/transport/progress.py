"""Reports a transfer's progress to a callback, which can never keep the transfer from ending."""

import contextvars
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from queue import SimpleQueue
from typing import TypeAlias, TypeVar

from outboard._client.transport.deadlines import Cancellation, cancellation

T = TypeVar("T")
Progress: TypeAlias = Callable[[int, int], None]

# A transfer holds its lease. A callback that takes longer may be waiting for that lease.
_LONGEST_WAIT_SECONDS = 1.0

_callback = contextvars.ContextVar[Progress | None]("outboard_progress", default=None)


@contextmanager
def transfer_progress(report: Progress | None) -> Iterator[None]:
    """Call ``report(done, total)``, in bytes, as each chunked transfer in the block advances.

    So does a worker's download from the hub.

    It may use the client, and it stops the transfer by raising. If it takes over a second, the
    transfer goes on meanwhile.
    """
    token = _callback.set(report)
    try:
        yield
    finally:
        _callback.reset(token)


def is_reported() -> bool:
    return _callback.get() is not None


def with_progress(transfer: Callable[[Progress | None], T]) -> T:
    """Run the callback, if there is one, on this thread, and the transfer on another."""
    if not (callback := _callback.get()):
        return transfer(None)
    reports: SimpleQueue[tuple[int, int] | None] = SimpleQueue()
    handled = threading.Semaphore(0)
    in_step = True

    def report(done: int, total: int) -> None:
        nonlocal in_step
        reports.put((done, total))
        in_step = in_step and handled.acquire(timeout=_LONGEST_WAIT_SECONDS)

    context, stop = contextvars.copy_context(), Cancellation()
    context.run(cancellation.set, stop)
    if outer := cancellation.get():
        outer.watch(stop)
    # The callback's own transfers are not reported to it.
    with ThreadPoolExecutor(1, "outboard-transfer") as thread, transfer_progress(None):
        try:
            outcome = thread.submit(context.run, transfer, report)
            outcome.add_done_callback(lambda _: reports.put(None))
            for done, total in iter(reports.get, None):
                callback(done, total)
                handled.release()
        except BaseException:
            stop.cancel()
            in_step = False
            handled.release()
            raise
    return outcome.result()
