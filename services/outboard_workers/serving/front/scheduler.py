"""Gives waiting requests to free instances, in order, joining those that can run together.

It has no thread of its own. The first request of a batch runs it on its caller's thread and wakes
the others, so a request that finds an instance free never changes threads.
"""

import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from outboard import wire
from outboard.errors import (
    MemoryLimitExceededError,
    ModelNotReadyError,
    OutboardError,
    QueueFullError,
    RuntimeCrashedError,
    RuntimeUnresponsiveError,
)
from outboard.v1.publish_pb2 import ModelSettings
from outboard_workers.core.front.calls import CallerLeftError, explain, pauses
from outboard_workers.serving.front.instance import Instance, Job
from outboard_workers.serving.front.statistics import Statistics

_DEATHS = (RuntimeCrashedError, MemoryLimitExceededError, RuntimeUnresponsiveError)
# More than the longest pause before an instance restarts.
_RESTART_SECONDS = 90.0
# About what the front itself spends on a call, and the queue that such calls may find.
_BRIEF_MICROSECONDS, _BRIEF_DEPTH = 250, 16
# The weight of each run in the moving average of their times.
_SMOOTHING = 1 / 32

_WAIT_MS = 2


class RetiredError(ModelNotReadyError):
    """The version was replaced or unloaded a moment ago. Look the model up again."""


@dataclass(slots=True, eq=False)
class _Ticket:
    job: Job
    arrived: int
    #: The instance that holds its sequence's state.
    slot: int | None
    #: Released when the ticket has an outcome, or a batch to run.
    called: threading.Lock
    work: "tuple[Instance, list[_Ticket]] | None" = None
    outcome: Any = None
    #: Set when its batch has crashed: until when it waits for an instance, to run alone.
    suspect_until: float = 0.0


class Scheduler:
    def __init__(self, title: str, settings: ModelSettings, statistics: Statistics) -> None:
        self._title = title
        self._statistics = statistics
        #: Zero if requests are never joined.
        self.max_rows = settings.max_batch_size
        wait_ms = settings.max_wait_ms if settings.HasField("max_wait_ms") else _WAIT_MS
        self.max_wait_ns = int(wait_ms * 1e6) if self.max_rows else 0
        self._max_queue = settings.max_queue
        self._lock = threading.Lock()
        self._waiting: list[_Ticket] = []
        self._slots = settings.instances
        self._instances: dict[int, Instance] = {}
        # Last in, first out, so that light traffic keeps to one warm process.
        self._idle: list[Instance] = []
        self._busy = 0
        self._retired = False
        self._run_microseconds = 2.0 * _BRIEF_MICROSECONDS

    @property
    def brief(self) -> bool:
        """Whether requests gain nothing by overlapping."""
        quick = self._run_microseconds < _BRIEF_MICROSECONDS
        return quick and self.max_rows <= 1 and len(self._waiting) < _BRIEF_DEPTH

    @property
    def depth(self) -> int:
        return len(self._waiting)

    @property
    def drained(self) -> bool:
        with self._lock:
            return not (self._waiting or self._busy)

    def add(self, instance: Instance) -> None:
        with self._lock:
            self._instances[instance.slot] = instance
            self._idle.append(instance)
            self._dispatch()

    def remove(self, instance: Instance) -> None:
        """Forget an instance that has ended."""
        with self._lock:
            self._idle = [each for each in self._idle if each is not instance]
            self._dispatch()

    def retire(self) -> None:
        """Take no more requests, and finish those already taken."""
        with self._lock:
            self._retired = True

    def submit(self, job: Job) -> Any:
        slot = hash(job.step.sequence) % self._slots if job.step else None
        ticket = _Ticket(job, time.perf_counter_ns(), slot, threading.Lock())
        ticket.called.acquire()
        with self._lock:
            if self._retired:
                raise RetiredError(f"{self._title} was unloaded")
            if len(self._waiting) >= self._max_queue:
                raise QueueFullError(
                    f"{self._title} has {self._max_queue} requests waiting; slow down, or give it "
                    "more instances"
                )
            if not self._start_alone(ticket):
                self._waiting.append(ticket)
                self._dispatch()
        if not ticket.work:
            self._await_call(ticket)
        while work := ticket.work:
            ticket.work = None  # It is in its own batch, and a cycle would keep the request.
            if not self._run(*work):
                self._await_call(ticket)
        if isinstance(outcome := ticket.outcome, OutboardError):
            raise outcome if isinstance(outcome, RetiredError) else outcome.copy()
        return outcome

    @contextmanager
    def borrow(self, instance: Instance) -> Iterator[bool]:
        """Whether the instance was idle. If so, no request gets it until the block ends."""
        with self._lock:
            if borrowed := instance in self._idle:
                self._idle.remove(instance)
                self._busy += 1
        try:
            yield borrowed
        finally:
            if borrowed:
                self._give_back(instance)

    def _await_call(self, ticket: _Ticket) -> None:
        for pause in pauses():
            due_in = (ticket.arrived + self.max_wait_ns - time.perf_counter_ns()) / 1e9
            if due_in <= 0:
                with self._lock:
                    self._dispatch()
            if ticket.called.acquire(timeout=due_in if 0 < due_in < pause else pause):
                return
            if not ticket.job.caller.is_active():
                with self._lock:
                    if ticket in self._waiting:
                        self._waiting.remove(ticket)
                        raise CallerLeftError("the caller left before its turn")

    def _start_alone(self, ticket: _Ticket) -> bool:
        """What ``_dispatch`` comes to for a request that has nothing to wait for, and sooner."""
        if self._waiting or not self._idle or ticket.job.step:
            return False
        if self.max_wait_ns and 0 < ticket.job.binding.rows < self.max_rows:
            return False
        if self._idle[-1].process.has_ended():
            return False
        self._busy += 1
        ticket.work = (self._idle.pop(), [ticket])
        return True

    def _dispatch(self) -> None:
        """With the lock held, start every batch that can start."""
        for instance in self._idle[::-1]:
            if not self._waiting:
                return
            if instance.process.has_ended():
                self._idle.remove(instance)
            elif batch := self._next_batch(instance.slot):
                for ticket in batch:
                    self._waiting.remove(ticket)
                self._idle.remove(instance)
                self._busy += 1
                batch[0].work = (instance, batch)
                batch[0].called.release()
        if self._waiting:
            alive = {slot for slot, each in self._instances.items() if not each.process.failure}
            if len(alive) < self._slots:
                self._turn_away(alive)

    def _turn_away(self, alive: set[int]) -> None:
        """Fail the requests that have no instance left. Only the suspects wait for the next."""
        now = time.monotonic()
        for ticket in self._waiting[:]:
            stranded = not alive if ticket.slot is None else ticket.slot not in alive
            if stranded and (self._retired or ticket.suspect_until < now):
                self._waiting.remove(ticket)
                kind = RetiredError if self._retired else ModelNotReadyError
                ticket.outcome = kind(f"{self._title} crashed, and is restarting", wire.TRANSIENT)
                ticket.called.release()

    def _next_batch(self, slot: int) -> list[_Ticket]:
        """The oldest request and those that can join it, or nothing if it should wait for more."""
        eligible = (ticket for ticket in self._waiting if ticket.slot in (None, slot))
        if not (first := next(eligible, None)):
            return []
        rows, size = first.job.binding.rows, _size(first)
        batch = [first]
        if first.suspect_until or first.job.step or not 0 < rows < self.max_rows:
            return batch
        for ticket in eligible:
            binding = ticket.job.binding
            if binding.rows and binding.kind == first.job.binding.kind and not ticket.job.step:
                rows, size = rows + binding.rows, size + _size(ticket)
                if rows > self.max_rows or size > wire.MAX_MESSAGE_BYTES:
                    return batch
                batch.append(ticket)
        is_full = rows == self.max_rows or len(self._waiting) >= self._max_queue
        return (
            batch if is_full or time.perf_counter_ns() >= first.arrived + self.max_wait_ns else []
        )

    def _run(self, instance: Instance, batch: list[_Ticket]) -> bool:
        """False if the process died, and the requests went back into the queue."""
        started = time.perf_counter_ns()
        try:
            outcomes, timing = instance.run([ticket.job for ticket in batch])
            served = []
            for ticket, outcome in zip(batch, outcomes, strict=True):
                ticket.outcome = outcome
                if not isinstance(outcome, OutboardError):
                    rows = ticket.job.binding.rows if self.max_rows else 1
                    served.append((rows, started - ticket.arrived))
            self._statistics.count_batch(served, timing)
            # Capped, so that a run that lost its CPU for a while is soon forgotten.
            took = min(instance.process.call_microseconds, 8 * _BRIEF_MICROSECONDS)
            self._run_microseconds += (took - self._run_microseconds) * _SMOOTHING
        except Exception as error:
            # A second run of a request that works in place would read what the first wrote.
            repeatable = not any(ticket.job.in_place for ticket in batch)
            if isinstance(error, _DEATHS) and len(batch) > 1 and repeatable:
                self._suspect(batch)
                self._give_back(instance)
                return False
            failure = explain(error)
            for ticket in batch:
                ticket.outcome = failure
        self._give_back(instance)
        for ticket in batch[1:]:
            ticket.called.release()
        return True

    def _suspect(self, batch: list[_Ticket]) -> None:
        """One of these may have killed the process, so each runs again alone, ahead of the rest."""
        with self._lock:
            batch[0].called.acquire(blocking=False)  # It may have run without waiting for its call.
            for ticket in batch:
                ticket.suspect_until = time.monotonic() + _RESTART_SECONDS
            self._waiting[:0] = batch

    def _give_back(self, instance: Instance) -> None:
        with self._lock:
            self._busy -= 1
            if not instance.process.failure:
                self._idle.append(instance)
            if self._waiting:
                self._dispatch()


def _size(ticket: _Ticket) -> int:
    return sum(len(elements) for elements in ticket.job.request.elements if elements)
