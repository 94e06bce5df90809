"""Remembers a lease's replies by sequence number, so that a retry never applies twice."""

import threading
from collections import deque
from collections.abc import Callable, Iterable
from dataclasses import dataclass

from outboard.errors import InvalidArgumentError, OutboardError, SequenceExpiredError
from outboard.wire.methods import Method
from outboard_workers.core.front.calls import Caller, CallerLeftError, Waiters, pauses

REMEMBERED_CALLS = 4096  # Limit: Replies kept for retries, per lease (SEQUENCE_EXPIRED)
REMEMBERED_BYTES = 32 << 20  # Limit: Replies over 1 KiB kept, per lease (SEQUENCE_EXPIRED)
REMEMBERED_BYTES_IN_ALL = 256 << 20  # Limit: Large replies kept, per worker (SEQUENCE_EXPIRED)
# Smaller replies last as long as their sequence numbers, whatever large ones come after.
_LARGE_BYTES = 1 << 10


@dataclass(slots=True)
class _Call:
    method: Method
    waiters: Waiters
    finished: bool = False
    #: None after finishing: the reply was too large to keep this long.
    outcome: bytes | OutboardError | None = None


class Replies:
    def __init__(self) -> None:
        self._changed = threading.Condition(threading.Lock())
        self._calls: dict[int, _Call] = {}
        self._finished: deque[int] = deque()
        self._large: deque[_Call] = deque()
        self._large_bytes = 0
        #: A number up to this one that is not in _calls may have run and been forgotten.
        self._forgotten = -1

    def once(
        self, sequence: int, method: Method, caller: Caller, run: Callable[[Waiters], bytes]
    ) -> bytes:
        """The result of ``run``, or of the earlier call with this number, running or finished."""
        with self._changed:
            waits = None
            while call := self._calls.get(sequence):
                if call.finished or call.method is not method:
                    return _replay(call, sequence, method)
                if not caller.is_active():
                    raise CallerLeftError("the caller left")
                if caller not in call.waiters.callers:
                    call.waiters.callers.append(caller)
                self._changed.wait(next(waits := waits or pauses()))
            if sequence <= self._forgotten:
                raise _expired(sequence)
            call = self._calls[sequence] = _Call(method, Waiters([caller], sequence))
        applied = True
        try:
            call.outcome = reply = run(call.waiters)
            return reply
        except OutboardError as error:
            # A failed upload leaves nothing behind, so its retry should run.
            applied = not (isinstance(error, CallerLeftError) or method.client_streaming)
            call.outcome = error.copy()
            raise
        finally:
            with self._changed:
                if applied:
                    self._remember(sequence, call)
                else:
                    del self._calls[sequence]
                self._changed.notify_all()

    @staticmethod
    def share_out(records: Iterable["Replies"]) -> None:
        """Hold all leases to one total. Those that keep the most give way, so none is starved."""
        ordered = sorted(records, key=lambda record: record._large_bytes)
        left = REMEMBERED_BYTES_IN_ALL
        for served, record in enumerate(ordered):
            with record._changed:
                record._drop_large(down_to=left // (len(ordered) - served))
                left -= record._large_bytes

    def _remember(self, sequence: int, call: _Call) -> None:
        call.finished = True
        call.waiters.callers.clear()
        self._finished.append(sequence)
        if len(self._finished) > REMEMBERED_CALLS:
            oldest = self._finished.popleft()
            del self._calls[oldest]
            self._forgotten = max(self._forgotten, oldest)
        if isinstance(call.outcome, bytes) and len(call.outcome) > _LARGE_BYTES:
            self._large.append(call)
            self._large_bytes += len(call.outcome)
            self._drop_large(down_to=REMEMBERED_BYTES)

    def _drop_large(self, down_to: int) -> None:
        while self._large_bytes > down_to and len(self._large) > 1:
            dropped = self._large.popleft()
            assert isinstance(dropped.outcome, bytes)
            self._large_bytes -= len(dropped.outcome)
            dropped.outcome = None


def _replay(call: _Call, sequence: int, method: Method) -> bytes:
    if call.method is not method:
        raise InvalidArgumentError(
            f"sequence number {sequence} was used for {call.method.name}; give each call its own"
        )
    if isinstance(call.outcome, bytes):
        return call.outcome
    raise call.outcome.copy() if call.outcome else _expired(sequence)


def _expired(sequence: int) -> SequenceExpiredError:
    return SequenceExpiredError(
        f"the reply to sequence number {sequence} is no longer kept, and the call was not run "
        "again; read the lease's state to see what it did"
    )
