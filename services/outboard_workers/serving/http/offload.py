"""Reads and writes large JSON in other processes.

A parser holds the GIL from start to end, which in the front would hold up heartbeats and health
checks, and a document takes many times its size in memory. The processes start when they are first
needed, and end when they have been idle for a while, or when the front does.
"""

import io
import os
import pickle
import socket
import subprocess
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from typing import Any, TypeVar

from outboard.errors import OutboardError, OutOfSpaceError
from outboard.wire.undumpable import make_undumpable
from outboard_workers.core.front.calls import Caller, CallerLeftError, explain, pauses

T = TypeVar("T")

#: This much takes the front a few milliseconds at most.
INLINE_BYTES = 128 << 10
_PROCESSES = 2
_IDLE_SECONDS = 30
#: No token or credential is among these.
_VARIABLES = ("PYTHON", "LD_", "LANG", "LC_", "HOME")
_DEBUGGABLE = "--debuggable"


class Offload:
    def __init__(self, debuggable: bool = False) -> None:
        self._debuggable = debuggable
        self._turns = threading.Semaphore(_PROCESSES)
        self._lock = threading.Lock()
        self._idle: list[_Process] = []
        self._closed = threading.Event()
        self._reaper: threading.Thread | None = None

    def run(self, size: int, caller: Caller, function: Callable[..., T], *arguments: Any) -> T:
        """``function`` of the arguments, which hold ``size`` bytes. All of them must pickle."""
        if size <= INLINE_BYTES:
            return function(*arguments)
        for pause in pauses():
            if self._turns.acquire(timeout=pause):
                break
            if not caller.is_active():
                raise CallerLeftError("the caller left before its turn")
        try:
            process = self._take()
            outcome: T | OutboardError = process.call(function, arguments)
            with self._lock:
                process.was_used = True
                self._idle.append(process)
        finally:
            self._turns.release()
        if isinstance(outcome, OutboardError):
            raise outcome.copy()
        return outcome

    def close(self) -> None:
        self._closed.set()
        self._end_idle(lambda _: True)

    def _take(self) -> "_Process":
        self._end_idle(_Process.has_ended)
        with self._lock:
            if not self._reaper:
                self._reaper = threading.Thread(target=self._reap, name="json-reaper", daemon=True)
                self._reaper.start()
            if self._idle:
                return self._idle.pop()
        return _Process(self._debuggable)

    def _reap(self) -> None:
        while not self._closed.wait(_IDLE_SECONDS):
            self._end_idle(lambda process: not process.was_used)
            with self._lock:
                for process in self._idle:
                    process.was_used = False

    def _end_idle(self, should_end: Callable[["_Process"], bool]) -> None:
        with self._lock:
            ending = list(filter(should_end, self._idle))
            self._idle = [each for each in self._idle if each not in ending]
        for process in ending:
            process.end()


class _Process:
    def __init__(self, debuggable: bool) -> None:
        self.was_used = True
        ours, theirs = socket.socketpair()
        with ours, theirs:
            environment = {k: v for k, v in os.environ.items() if k.startswith(_VARIABLES)}
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", __name__, *[_DEBUGGABLE] * debuggable],
                stdin=theirs.fileno(),
                stdout=subprocess.DEVNULL,
                env={**environment, "OPENBLAS_NUM_THREADS": "1"},
                start_new_session=True,  # Ctrl-C is for the front.
            )
            self._link = ours.makefile("rwb")  # It keeps the socket open.

    def call(self, function: Callable[..., Any], arguments: tuple[Any, ...]) -> Any:
        """Pickled straight to and from the socket, so that no large copy is made under the GIL."""
        given = [pickle.PickleBuffer(x) if isinstance(x, memoryview) else x for x in arguments]
        try:
            _send((function, given), self._link)
            return pickle.load(self._link)
        except BaseException as error:
            self.end()
            if isinstance(error, EOFError | OSError | pickle.UnpicklingError):
                raise OutOfSpaceError(
                    "the process that handled this request's JSON ended, perhaps for want of "
                    "memory; send fewer rows, or binary tensors"
                ) from None
            raise

    def has_ended(self) -> bool:
        return self._process.poll() is not None

    def end(self) -> None:
        self._process.kill()
        self._process.wait()
        with suppress(OSError):  # It has bytes left to write.
            self._link.close()


def _send(value: object, link: io.BufferedIOBase) -> None:
    pickle.dump(value, link, pickle.HIGHEST_PROTOCOL)
    link.flush()


def _outcome(function: Callable[..., Any], arguments: list[Any]) -> object:
    try:
        return function(*arguments)
    except Exception as error:
        return explain(error).copy()


if __name__ == "__main__":
    if _DEBUGGABLE not in sys.argv:
        make_undumpable()  # It holds teams' requests, and the front unpickles what it writes.
    with (
        suppress(EOFError, OSError, pickle.UnpicklingError),
        socket.socket(fileno=sys.stdin.fileno()) as theirs,
        theirs.makefile("rwb") as front,
    ):
        while True:
            _send(_outcome(*pickle.load(front)), front)
