"""One runtime process, as the front sees it: calls in turn, and every way that it can end."""

import dataclasses
import json
import logging
import mmap
import os
import select
import signal
import socket
import struct
import tempfile
import threading
import time
from collections.abc import Generator, Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import NoReturn

import psutil
from google.protobuf.message import Message

from outboard.errors import (
    LeaseClosedError,
    LeaseLostError,
    MemoryLimitExceededError,
    OutboardError,
    RuntimeCrashedError,
    RuntimeUnresponsiveError,
    WorkerUnavailableError,
)
from outboard.v1.lease_pb2 import Quota
from outboard.wire.sizes import format_size
from outboard_workers.core.common import link, scratch
from outboard_workers.core.common.link import Kind, ProcessKind
from outboard_workers.core.front.budget import MemoryBudget
from outboard_workers.core.front.calls import POLL_SECONDS, CallerLeftError, Waiters, pauses
from outboard_workers.core.front.spawner import Spawner
from outboard_workers.core.spec import internal_number

log = logging.getLogger(__name__)

_POLL_TIMEVAL = struct.pack("ll", 0, int(POLL_SECONDS * 1e6))
# How long a sequenced call is left alone after its caller has gone, in case a retry comes.
_RETRY_SECONDS = 2.0
_START_SECONDS = 30.0
_EXIT_SECONDS = 5.0
# Reading ahead after a header would hold back the error that the header may cause.
_CHUNK_AT_LEAST_BYTES = 16 << 10
_ADVICE = "; its handles are gone, so open a new lease"


@dataclass
class Host:
    """What all of a worker's runtime processes have in common."""

    spawner: Spawner
    folder: Path
    call_grace: float
    shares_memory: bool
    budget: MemoryBudget
    crashes: int = 0

    @property
    def scratch(self) -> Path:
        """The worker's temporary folder, which exists."""
        return scratch.ensure(self.folder)


class RuntimeProcess:
    def __init__(
        self, host: Host, quota: Quota, kind: ProcessKind, name: str = "", workspace_bytes: int = 0
    ) -> None:
        """``name`` says which lease, model or job it is for, in ``ps`` and in the log."""
        self.kind, self.name = kind, name
        #: Why the process is no more.
        self.failure: LeaseLostError | None = None
        self.pid = 0
        #: What its last unary call took, by its own clock.
        self.call_microseconds = 0
        #: The number of the method that it is running, and when that began.
        self.running: tuple[int, float] | None = None
        self._host = host
        self._advice = _ADVICE if kind == "lease" else ""
        self._max_physical_bytes = quota.max_physical_bytes
        # A call holds its place in the queue until it ends, and the turn while it uses the link.
        self._queue = threading.Lock()
        self._turn = threading.Lock()
        self._out_of_band: list[Waiters] = []
        self._ending = threading.Lock()
        self._exited = self._disposed = False
        host.budget.admit()
        self._scratch = Path(tempfile.mkdtemp(dir=host.scratch))
        limits = (quota.max_bytes, quota.max_physical_bytes, quota.max_handles)
        most = min(filter(None, (quota.max_physical_bytes, host.budget.bytes)))
        start = link.Start(kind, name, str(self._scratch), *limits, host.shares_memory, most)
        try:
            self._fork(workspace_bytes)
        except BaseException:
            scratch.remove(self._scratch)
            raise
        self._turn.acquire()
        try:
            self._send(Kind.START, json.dumps(dataclasses.asdict(start)).encode())
            self.pid = self._receive(Waiters([], waits_until=time.monotonic() + _START_SECONDS))[2]
            host.budget.add(self, self._scratch)
        except LeaseLostError as error:  # Nobody had state in it, so the call may be sent again.
            cause = error.message.removesuffix(self._advice)
            raise WorkerUnavailableError(f"as it started, {cause}; try again") from None
        finally:
            self._leave_turn()

    def __str__(self) -> str:
        return f"process {self.pid} ({f'{self.kind} {self.name}'.strip()})"

    @property
    def workspace(self) -> mmap.mmap | None:
        return self._link.workspace

    @property
    def scratch(self) -> Path:
        """The process's temporary folder, which ends with it."""
        if self.failure:
            raise self.failure.copy()
        return scratch.ensure(self._scratch)

    def call_internal(self, request: Message, waiters: Waiters) -> bytes:
        """Make an InternalCall, and return its serialized response."""
        return self.call(internal_number(type(request)), request.SerializeToString(), waiters)

    def call(self, method: int, request: bytes, waiters: Waiters) -> bytes:
        self._acquire(self._queue, waiters)
        self.running = method, time.monotonic()
        try:
            return self._call(method, request, waiters)
        finally:
            self.running = None
            self._queue.release()

    def call_out_of_band(self, method: int, request: bytes, waiters: Waiters) -> bytes:
        """Ahead of the queue, and between two responses of a stream that is running."""
        self._out_of_band.append(waiters)
        try:
            with suppress(ValueError):  # The process has ended, which the call will say.
                self._link.ask_for_pause()
            return self._call(method, request, waiters)
        finally:
            self._out_of_band.remove(waiters)

    def _call(self, method: int, request: bytes, waiters: Waiters) -> bytes:
        self._take_turn(waiters)
        try:
            self._send(Kind.CALL, request, method)
            kind, payload, self.call_microseconds = self._receive(waiters)
            if kind == Kind.ERROR:
                raise link.unpack_error(payload)
            return payload
        finally:
            self._leave_turn()

    def stream(
        self, method: int, requests: Iterator[bytes], waiters: Waiters
    ) -> Generator[bytes, None, None]:
        """Relay a call that streams one way or the other, and yield its responses.

        The next chunk arrives while the runtime works on the last one.
        """
        self._acquire(self._queue, waiters)
        self.running = method, time.monotonic()
        try:
            yield from self._stream(method, requests, waiters)
        finally:
            self.running = None
            self._queue.release()

    def _stream(self, method: int, requests: Iterator[bytes], waiters: Waiters) -> Iterator[bytes]:
        self._take_turn(waiters)
        our_move = False
        ahead: list[bytes | None] = []
        try:
            self._send(Kind.CALL, number=method)
            while True:
                kind, payload, _ = self._receive(waiters)
                if kind == Kind.REPLY:
                    return
                if kind == Kind.ERROR:
                    raise link.unpack_error(payload)
                if kind == Kind.ITEM and len(payload) > _CHUNK_AT_LEAST_BYTES:
                    self._send(Kind.NEXT)
                    yield payload
                    continue
                our_move = True
                if kind == Kind.ITEM:
                    with self._lending_turn(waiters):
                        yield payload
                    self._send(Kind.NEXT)
                    our_move = False
                    continue
                request = ahead.pop() if ahead else next(requests, None)
                self._send(Kind.END if request is None else Kind.ITEM, request or b"")
                our_move = False
                if request and len(request) > _CHUNK_AT_LEAST_BYTES:
                    ahead.append(next(requests, None))
        except (CallerLeftError, GeneratorExit):
            if not self.failure:
                self._abort_stream(our_move)
            raise
        finally:
            self._leave_turn()

    def check(self) -> None:
        """Notice a death between calls, and enforce the limit on physical memory."""
        if self._max_physical_bytes and (used := self.physical_bytes()) > self._max_physical_bytes:
            self.end(
                MemoryLimitExceededError(
                    f"the runtime process grew to {format_size(used)}, past its quota of "
                    f"{format_size(self._max_physical_bytes)}, and was killed{self._advice}"
                )
            )
        self.has_ended()

    def physical_bytes(self) -> int:
        with suppress(psutil.Error):
            return 0 if self.failure else psutil.Process(self.pid).memory_info().rss
        return 0

    def cpu_seconds(self) -> float:
        with suppress(psutil.Error):
            return 0 if self.failure else sum(psutil.Process(self.pid).cpu_times()[:4])
        return 0

    def private_bytes(self) -> int:
        with suppress(psutil.Error):  # Some systems tell only root.
            return 0 if self.failure else psutil.Process(self.pid).memory_full_info().uss
        return self.physical_bytes()

    def has_ended(self) -> bool:
        """It also notices a death between calls."""
        if not self.failure and self._turn.acquire(blocking=False):
            try:
                # Between calls, the only thing to read is the news of its end.
                if not self.failure and self._readable.poll(0):
                    with suppress(LeaseLostError):
                        self._receive(Waiters([]))
            finally:
                self._leave_turn()
        return self.failure is not None

    def end(self, cause: LeaseLostError) -> None:
        """Kill the process. Its running call, and every later one, fails with ``cause``."""
        self._kill(cause)
        self._dispose_if_idle()

    def end_for_memory(self, cause: str) -> None:
        """Like ``end``, but it does not wait for the exit."""
        error = MemoryLimitExceededError(cause + self._advice)
        self._kill(error)
        threading.Thread(target=self.end, args=(error,), name="dispose", daemon=True).start()

    def _fork(self, workspace_bytes: int) -> None:
        with ExitStack() as handed_over, ExitStack() as on_failure:
            ours, theirs = link.create_channel()
            on_failure.enter_context(ours)
            handed_over.enter_context(theirs)
            handed_over.callback(os.close, buffer := link.create_buffer(workspace_bytes))
            lifeline, self._lifeline = os.pipe()
            handed_over.callback(os.close, lifeline)
            on_failure.callback(os.close, self._lifeline)
            self._link: link.Link = link.Link(ours, buffer)
            self._host.spawner.fork([theirs.fileno(), buffer, lifeline])
            on_failure.pop_all()
        # The kernel's timeout, since Python's would add a system call to every send and receive.
        ours.setsockopt(socket.SOL_SOCKET, socket.SO_RCVTIMEO, _POLL_TIMEVAL)
        self._readable = select.poll()
        self._readable.register(ours, select.POLLIN)

    def _acquire(self, lock: threading.Lock, waiters: Waiters) -> None:
        if not lock.acquire(blocking=False):
            for pause in pauses():
                if lock.acquire(timeout=pause):
                    break
                self._check_wanted(waiters)

    @contextmanager
    def _lending_turn(self, waiters: Waiters) -> Iterator[None]:
        """While a report is being sent, for however long its reader takes."""
        self._turn.release()
        try:
            yield
        finally:
            self._turn.acquire()
        if self.failure:
            raise self.failure.copy()
        self._begin_call(waiters)

    def _begin_call(self, waiters: Waiters) -> None:
        self._link.begin_call(waiters.sequence or 0)
        if self._out_of_band:
            self._link.ask_for_pause()

    def _take_turn(self, waiters: Waiters) -> None:
        self._acquire(self._turn, waiters)
        try:
            self._check_wanted(waiters)
        except OutboardError:
            self._leave_turn()
            raise
        self._begin_call(waiters)

    def _check_wanted(self, waiters: Waiters) -> None:
        if self.failure:
            raise self.failure.copy()
        if not waiters.present():
            raise CallerLeftError("the caller left before its turn")

    def _leave_turn(self) -> None:
        if not self.failure:
            self._link.shrink()
        self._turn.release()
        if self.failure:
            self._dispose_if_idle()

    def _send(self, kind: Kind, payload: bytes = b"", number: int = 0) -> None:
        try:
            self._link.send(kind, payload, number)
        except ConnectionError:
            return  # The next receive finds out how the process ended.

    def _receive(self, waiters: Waiters) -> tuple[int, bytes, int]:
        deserted_at = None
        while True:
            try:
                kind, view, number = self._link.receive()
            except BlockingIOError:
                deserted_at = None if waiters.present() else deserted_at or time.monotonic()
                if deserted_at:
                    self._press(time.monotonic() - deserted_at, waiters)
                if self.failure:
                    raise self.failure.copy() from None
                continue
            except ConnectionError:
                self._died(None)
            with view:  # A view that lived on in a traceback would keep the buffer mapped.
                payload = bytes(view)
            if kind == Kind.EXIT:
                self._died(number)
            if kind == Kind.FAULT:
                fate = payload.decode(errors="replace")
                self._crashed(RuntimeCrashedError(f"the runtime process {fate}{self._advice}"))
            return kind, payload, number

    def _press(self, deserted_for: float, waiters: Waiters) -> None:
        """Ask a call that nobody waits for to stop, and in the end insist."""
        grace = self._host.call_grace if waiters.grace is None else waiters.grace
        if waiters.sequence is None or deserted_for >= min(_RETRY_SECONDS, grace / 2):
            self._link.cancelled = True
        if deserted_for > grace:
            self._kill(
                RuntimeUnresponsiveError(
                    f"a call was still running {grace:g} s after its caller had left, so the "
                    f"runtime process was killed{self._advice}"
                )
            )

    def _abort_stream(self, our_move: bool) -> None:
        with suppress(LeaseLostError):
            while our_move or self._receive(Waiters([]))[0] not in (Kind.REPLY, Kind.ERROR):
                self._send(Kind.ABORT)
                our_move = False

    def _died(self, exit_code: int | None) -> NoReturn:
        self._exited = True
        cause: LeaseLostError
        killed = exit_code == -signal.SIGKILL and not self.failure
        if killed and self._host.budget.was_oom_killed(self):
            cause = MemoryLimitExceededError(
                f"the worker ran out of memory, and the kernel killed this process{self._advice}"
            )
        else:
            cause = RuntimeCrashedError(f"the runtime process {_fate(exit_code)}{self._advice}")
        self._crashed(cause)

    def _crashed(self, cause: LeaseLostError) -> NoReturn:
        if self._kill(cause):
            self._host.crashes += 1
        assert self.failure
        raise self.failure.copy() from None

    def _kill(self, cause: LeaseLostError) -> bool:
        """Whether this is the first cause."""
        with self._ending:
            if self.failure:
                return False
            self.failure = cause
            os.close(self._lifeline)
        if not isinstance(cause, LeaseClosedError):
            log.warning("%s: %s: %s", self, cause.reason, cause.message)
        return True

    def _dispose_if_idle(self) -> None:
        """Whoever has the turn first after the end cleans up."""
        if not self._turn.acquire(blocking=False):
            return
        try:
            if not self._disposed:
                self._disposed = True
                self._dispose()
        finally:
            self._turn.release()

    def _dispose(self) -> None:
        self._link.socket.settimeout(_EXIT_SECONDS)
        with closing(self._link), suppress(OSError):
            while not self._exited:
                self._exited = self._link.receive()[0] == Kind.EXIT
        scratch.remove(self._scratch)
        self._host.budget.remove(self)


def _fate(exit_code: int | None) -> str:
    if exit_code is None:
        return "died"
    if exit_code >= 0:
        return f"exited with status {exit_code}"
    if -exit_code == signal.SIGKILL:
        return "was killed by SIGKILL, which may mean that the host ran out of memory"
    names = {each.value: each.name for each in signal.Signals}
    return f"was killed by {names.get(-exit_code, f'signal {-exit_code}')}"
