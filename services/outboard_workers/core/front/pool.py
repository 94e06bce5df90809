"""Runtime processes for calls that need no lease. They start on demand and hold no state."""

import queue
from contextlib import suppress

from outboard.errors import LeaseLostError
from outboard.v1.lease_pb2 import Quota
from outboard_workers.core.front.calls import CallerLeftError, Waiters, pauses
from outboard_workers.core.front.process import Host, RuntimeProcess


class Pool:
    def __init__(self, host: Host, quota: Quota, size: int) -> None:
        self._host = host
        self._quota = quota
        self._slots: list[RuntimeProcess | None] = [None] * size
        # Last in, first out, so that light traffic keeps to one warm process.
        self._free: queue.LifoQueue[int] = queue.LifoQueue()
        for slot in range(size):
            self._free.put(slot)

    def call(self, method: int, request: bytes, waiters: Waiters) -> bytes:
        slot = self._take_slot(waiters)
        try:
            if process := self._slots[slot]:
                process.check()
            if not process or process.failure:
                process = self._slots[slot] = RuntimeProcess(self._host, self._quota, "pool")
            return process.call(method, request, waiters)
        finally:
            self._free.put(slot)

    def sweep(self) -> None:
        for process in filter(None, self._slots):
            process.check()

    def close_all(self, cause: LeaseLostError) -> None:
        for process in filter(None, self._slots):
            process.end(cause)

    def _take_slot(self, waiters: Waiters) -> int:
        waits = pauses()
        while waiters.present():
            with suppress(queue.Empty):
                return self._free.get(timeout=next(waits))
        raise CallerLeftError("the caller left before its turn")
