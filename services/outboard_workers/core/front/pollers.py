"""The threads that poll for unary calls. Each serves the call that it gets.

One is normally always polling, so no call waits for another. But threads that overlap pass the GIL
to and fro at every call into gRPC, which costs more than a brief call's wait for its runtime. So
during a run of brief calls, one thread serves them all, back to back. It wakes a second as soon
as a call is expected to take longer, and a watchdog does if that comes as a surprise.
"""

import threading
import time
from collections.abc import Callable
from contextlib import suppress

_SPARE_THREADS = 16
# Where a run of brief calls goes down to one thread, and where it starts again. A backlog waits
# inside gRPC meanwhile, unseen by the limits on queues, so it is let in from time to time.
_RUN_START, _RUN_END = 32, 1024
_WATCHDOG_SECONDS = 0.005


class Pollers:
    def __init__(self, serve_next: Callable[[], bool], most_threads: int) -> None:
        """``serve_next`` polls, calls ``begin`` and ``end``, and says whether to go on."""
        self._serve_next = serve_next
        self._most_threads = most_threads
        self._lock = threading.Lock()
        self._threads: set[threading.Thread] = set()
        self._polling = 0
        #: For each thread that a run of brief calls has left idle, the lock that it waits for.
        self._parked: list[threading.Lock] = []
        self._closed = False
        #: Brief calls in a row.
        self._run = 0
        #: Set when a call begins and leaves nobody polling.
        self._unattended = threading.Event()

    def start(self) -> None:
        threading.Thread(target=self._watch, name="watchdog", daemon=True).start()
        self.keep_polling()

    def close(self, interrupt: Callable[[], object]) -> None:
        with self._lock:
            self._closed, threads = True, list(self._threads)
            while self._parked:
                self._parked.pop().release()
        self._unattended.set()
        interrupt()
        give_up_at = time.monotonic() + 1
        for thread in threads:
            thread.join(max(give_up_at - time.monotonic(), 0))

    def begin(self, may_be_brief: bool) -> None:
        with self._lock:
            self._polling -= 1
            if self._polling:
                return
            if not may_be_brief or self._run < _RUN_START:
                self._add_thread()
            elif not self._unattended.is_set():
                self._unattended.set()

    def keep_polling(self) -> None:
        """End the run of brief calls, if there is one."""
        with self._lock:
            self._run = 0
            if not self._polling:
                self._add_thread()

    def end(self, was_brief: bool) -> bool:
        """Whether this thread should poll again. It may first wait until it is needed."""
        with self._lock:
            self._run = (self._run + 1) % _RUN_END if was_brief else 0
            spare = self._polling and self._polling + len(self._parked) >= _SPARE_THREADS
            if spare or self._closed:
                self._threads.discard(threading.current_thread())
                return False
            if not self._polling or self._run < _RUN_START:
                self._polling += 1
                return True
            self._parked.append(needed := threading.Lock())
            needed.acquire()
        needed.acquire()
        return not self._closed

    def _add_thread(self) -> None:
        if self._parked:
            self._parked.pop().release()
            self._polling += 1
        elif not self._closed and len(self._threads) < self._most_threads:
            thread = threading.Thread(target=self._work, name="call", daemon=True)
            with suppress(RuntimeError):  # The host has no more, so calls wait for those there are.
                thread.start()
                self._threads.add(thread)
                self._polling += 1

    def _work(self) -> None:
        while self._serve_next():
            pass

    def _watch(self) -> None:
        while self._unattended.wait():
            self._unattended.clear()
            if self._closed:
                return
            time.sleep(_WATCHDOG_SECONDS)
            if not self._unattended.is_set():  # The last call has stalled, or the calls have ended.
                self.keep_polling()
