"""Streams and events. A stream is a thread that runs a queue, and TensorFlow releases the GIL."""

import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from itertools import islice
from queue import SimpleQueue
from typing import TypeAlias

from outboard.errors import InvalidArgumentError, LimitExceededError, OutboardError
from outboard.tensorflow.v1.streams_pb2 import EventStatus, Failure
from outboard_workers.core.runtime.context import Context
from outboard_workers.core.runtime.handles import LeaseObject
from outboard_workers.core.runtime.operations import as_outboard_error
from outboard_workers.tensorflow.base import devices, waiting
from outboard_workers.tensorflow.base.arrays import EagerTensor, size_of
from outboard_workers.tensorflow.base.tensors import DeviceTensor, Operand

MAX_STREAMS = 64  # Limit: Streams in a lease (LIMIT_EXCEEDED)
DEFAULT_CAPACITY = 1024
MAX_CAPACITY = 65_536  # Limit: A stream's capacity (INVALID_ARGUMENT)
REMEMBERED_EVENTS = 65_536

Compute: TypeAlias = Callable[[Sequence[EagerTensor]], Sequence[EagerTensor]]

_free_threads = threading.Semaphore(MAX_STREAMS)


def describe_failure(error: OutboardError | None) -> Failure | None:
    if error is None:
        return None
    return Failure(reason=error.reason, message=error.message, op=error.metadata.get("op", ""))


class Completions:
    """The lease's events, in the order in which they complete."""

    def __init__(self) -> None:
        self.recorded = 0
        self.count = 0
        self._log: deque[EventStatus] = deque(maxlen=REMEMBERED_EVENTS)
        self._changed = threading.Condition()

    def add(self, event: "Event", failure: OutboardError | None) -> None:
        with self._changed:
            self.count += 1
            event.complete(self.count, failure)
            self._log.append(event.status)
            self._changed.notify_all()

    def wait(self, position: int, seconds: float) -> bool:
        with self._changed:
            return self._changed.wait_for(lambda: self.count > position, seconds)

    def after(self, position: int, limit: int) -> list[EventStatus]:
        with self._changed:
            newer = list(islice(reversed(self._log), max(self.count - position, 0)))
        return newer[::-1][:limit]


#: A process serves one lease.
completions = Completions()


class Step:
    """An entry in a stream's queue."""

    def run(self) -> None:
        """Skipped while the stream has a failure."""

    def finish(self, failure: OutboardError | None) -> None:
        """Tell those who wait for it."""


class Work(Step, LeaseObject):
    """A copy, an op or a model's call. It is pinned, so all that it uses outlives its handles."""

    def __init__(
        self,
        compute: Compute,
        operands: Sequence[Operand],
        results: Sequence[DeviceTensor],
        uses: Sequence[LeaseObject],
        context: Context,
    ) -> None:
        self.parents = (*uses, *results, *(each.resident for each in operands if each.resident))
        self._compute, self._operands, self._results = compute, operands, results
        self._context = context
        self._values: Sequence[EagerTensor] = ()

    def nbytes(self) -> int:
        return sum(each.nbytes for each in self._operands)

    def run(self) -> None:
        values = self._compute([each.get() for each in self._operands])
        self._context.handles.make_room(sum(map(size_of, values)))
        self._values = values

    def finish(self, failure: OutboardError | None) -> None:
        for index, result in enumerate(self._results):
            if failure:
                result.value.set_exception(failure)
            else:
                result.value.set_result(self._values[index])
        self._context.defer(self._settle)

    def _settle(self) -> None:
        for result in self._results:
            self._context.handles.remeasure(result)
        self._context.handles.unpin(self)


class Event(Step, LeaseObject):
    noun = "an event"

    def __init__(self, device: str, label: str) -> None:
        self.status = EventStatus(label=label)
        #: When it completed, in nanoseconds.
        self.time: Future[int] = Future()
        self._device = device

    def run(self) -> None:
        devices.drain(self._device)

    def finish(self, failure: OutboardError | None) -> None:
        completions.add(self, failure)

    def complete(self, position: int, failure: OutboardError | None) -> None:
        # Replaced whole, because the lease's thread may be reading it.
        self.status = EventStatus(
            id=self.status.id,
            label=self.status.label,
            done=True,
            failure=describe_failure(failure),
            position=position,
        )
        if failure:
            self.time.set_exception(failure)
        else:
            self.time.set_result(time.monotonic_ns())


class Wait(Step):
    """An event exists only once it is queued, so streams cannot wait for each other in a ring."""

    def __init__(self, event: Event, context: Context) -> None:
        self._event, self._context = event, context

    def run(self) -> None:
        waiting.result(self._event.time, self._context)


class Reset(Step):
    def __init__(self, stream: "Stream") -> None:
        self._stream = stream

    def finish(self, failure: OutboardError | None) -> None:
        self._stream.failure = None


class Stream(LeaseObject):
    noun = "a stream"

    def __init__(self, device: str, capacity: int) -> None:
        if capacity > MAX_CAPACITY:
            raise InvalidArgumentError(f"a stream's capacity is at most {MAX_CAPACITY}")
        # The wait is for a stream that has just been released, and whose thread is ending.
        if not _free_threads.acquire(timeout=0.5):
            raise LimitExceededError(
                f"a lease has at most {MAX_STREAMS} streams, counting released ones that still "
                "have work; release some"
            )
        self.device = device
        self.capacity = capacity or DEFAULT_CAPACITY
        self.failure: OutboardError | None = None
        self._queue: SimpleQueue[Step | None] = SimpleQueue()
        self._queued = self._finished = 0  # Each is written by one thread.
        threading.Thread(target=self._serve, name=f"stream on {device}", daemon=True).start()

    @property
    def unfinished(self) -> int:
        return self._queued - self._finished

    def check_room(self, marker: bool = False) -> None:
        """Events and resets have room of their own, since they are the way out of a full queue."""
        if self.unfinished >= self.capacity * (2 if marker else 1):
            raise LimitExceededError(
                f"the stream on {self.device} is full, with {self.unfinished} pieces of work "
                "unfinished; wait for an event, or make a stream of greater capacity"
            )

    def put(self, step: Step) -> None:
        self._queued += 1
        self._queue.put(step)

    def close(self) -> None:
        self._queue.put(None)

    def _serve(self) -> None:
        while step := self._queue.get():
            try:
                if not self.failure:
                    step.run()
            except Exception as error:
                self.failure = as_outboard_error(error).copy()  # A traceback would hold tensors.
            self._finished += 1
            step.finish(self.failure)
            del step  # Or its tensors would live until the next one came.
        _free_threads.release()
