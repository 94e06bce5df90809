"""One process that holds a published model, as the front sees it."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

from outboard.errors import (
    InvalidModelError,
    LeaseClosedError,
    OutboardError,
    RuntimeUnresponsiveError,
)
from outboard.v1.lease_pb2 import Quota
from outboard.v1.publish_pb2 import ModelSettings
from outboard_workers.core.common import copying
from outboard_workers.core.common import internal_pb2 as pb
from outboard_workers.core.front.calls import Caller, CallerLeftError, Waiters, explain
from outboard_workers.core.front.process import Host, RuntimeProcess
from outboard_workers.core.spec import internal_number
from outboard_workers.serving.front.messages import Output, Request, Response, Step
from outboard_workers.serving.front.settings import Config
from outboard_workers.serving.front.validation import Binding
from outboard_workers.serving.workspace import WORKSPACE_BYTES, Place, after

_INFER = internal_number(pb.Batch)
_ANYWHERE = Place(0, 0)
# How long an instance is idle before it gives back the memory that requests have used.
_REST_SECONDS, _LONGEST_REST_SECONDS = 5.0, 60.0
#: All that decides where a request's elements go, and what the instance is told of them.
_Form: TypeAlias = tuple[Binding, tuple[Place, ...], Step | None]


@dataclass(slots=True)
class Job:
    """A request that fits its model."""

    request: Request
    binding: Binding
    #: Where each of its header's slices of shared memory really is.
    places: tuple[Place, ...]
    caller: Caller
    read: Callable[[Response], Any]
    #: The request's, if the model has state.
    step: Step | None

    @property
    def in_place(self) -> bool:
        """Whether its outputs go to shared memory that holds its inputs."""
        asked = self.request.header
        keys = {each: place.key for each, place in zip(asked.slices, self.places, strict=True)}
        written = {keys[at] for _, at in asked.outputs if at}
        return any(keys[each.shared] in written for each in asked.inputs if each.shared)


class Timing(NamedTuple):
    """Nanoseconds that a batch took."""

    copying_in: int
    computing: int
    copying_out: int


@dataclass(frozen=True)
class VersionSpec:
    """What every instance of one version is made from."""

    name: str
    version: int
    #: The worker's own copy of the files.
    folder: Path
    config: Config
    host: Host
    quota: Quota

    @property
    def settings(self) -> ModelSettings:
        return self.config.settings

    @property
    def title(self) -> str:
        return f"{self.name} version {self.version}"


class Instance:
    """Only one thread at a time may load, run or rest it."""

    def __init__(self, spec: VersionSpec, slot: int) -> None:
        self.slot = slot
        self._spec = spec
        self.process = RuntimeProcess(spec.host, spec.quota, "model", spec.title, WORKSPACE_BYTES)
        assert self.process.workspace
        self._workspace = memoryview(self.process.workspace)
        self._used_at = time.monotonic()
        self._rested = False
        self._rest_after = _REST_SECONDS
        #: The batch that is running, and when it started.
        self._running: tuple[Sequence[Job], float] | None = None
        #: When that batch started, and when it was first seen to have lost a caller.
        self._deserted = (0.0, 0.0)

    @property
    def needs_rest(self) -> bool:
        return not self._rested and time.monotonic() > self._used_at + self._rest_after

    def load(self, check_batching: bool) -> pb.OpenModelResponse:
        settings = self._spec.settings
        request = pb.OpenModelRequest(
            folder=str(self._spec.folder),
            settings=settings,
            input_positions=self._spec.config.input_positions,
            output_positions=self._spec.config.output_positions,
            check_batching=check_batching,
        )
        waiters = Waiters([], waits_until=time.monotonic() + settings.load_timeout_seconds, grace=0)
        try:
            reply = self.process.call_internal(request, waiters)
        except (RuntimeUnresponsiveError, CallerLeftError):
            raise InvalidModelError(
                f"it did not load and warm up in {settings.load_timeout_seconds:g} s; raise "
                "load_timeout_seconds"
            ) from None
        self._used_at = time.monotonic()
        return pb.OpenModelResponse.FromString(reply)

    def run(self, jobs: Sequence[Job]) -> tuple[list[Any], Timing]:
        """What each job read from its response, or its OutboardError."""
        now = time.monotonic()
        if self._rested:  # If requests come at this pace, each would pay for new pages.
            longer = 2 * (now - self._used_at)
            self._rest_after = longer if longer <= _LONGEST_REST_SECONDS else _REST_SECONDS
        self._used_at, self._rested = now, False
        started = time.perf_counter_ns()
        forms, callers = [], []
        elements: list[Any] = []
        for job in jobs:
            forms.append((job.binding, job.places, job.step))
            callers.append(job.caller)
            elements += job.request.elements
        batch, destinations = _lay_out(*forms)
        for at, destination in destinations:
            copying.copy(self._workspace[destination], elements[at])
        sent = time.perf_counter_ns()
        self._running = jobs, now
        try:
            answers = self.process.call(_INFER, batch, Waiters(callers))
        finally:
            self._running = None
        answered = time.perf_counter_ns()
        outcomes = list(map(self._outcome, jobs, _unpack(answers)))
        return outcomes, Timing(sent - started, answered - sent, time.perf_counter_ns() - answered)

    def check(self) -> None:
        """Notice a death, and end a batch that hangs. Any one thread may call this."""
        self.process.check()
        if not (running := self._running):
            return
        (jobs, started), now = running, time.monotonic()
        timeout, grace = self._spec.settings.run_timeout_seconds, self._spec.host.call_grace
        if self._deserted[0] != started and not all(job.caller.is_active() for job in jobs):
            self._deserted = started, now
        if now > started + timeout:
            cause = f"ran for longer than run_timeout_seconds, {timeout:g} s"
        elif self._deserted[0] == started and now > self._deserted[1] + grace:
            # Its other callers may wait for ever, and each of them gets a run of its own.
            cause = f"was still running {grace:g} s after its caller had left"
        else:
            return
        self.process.end(RuntimeUnresponsiveError(f"a request {cause}, so the instance was killed"))

    def rest(self) -> None:
        self._rested = True
        waiters = Waiters([], waits_until=time.monotonic() + 1)
        self.process.call_internal(pb.TrimMemoryRequest(), waiters)

    def stop(self) -> None:
        self.process.end(LeaseClosedError("the model was unloaded"))

    def _outcome(self, job: Job, answer: tuple[Output, ...] | OutboardError) -> Any:
        if isinstance(answer, OutboardError):
            return answer
        try:
            return job.read(Response(self._spec.name, self._spec.version, answer, self._workspace))
        except Exception as error:  # Such as an output of a type that its protocol lacks.
            return explain(error)


# A model sees the same few batches again and again, so both directions remember them.
@lru_cache(64)
def _lay_out(*forms: _Form) -> tuple[bytes, list[tuple[int, slice]]]:
    """The serialized Batch, and the range of the workspace for each input that is copied there.

    Inputs are numbered on from one request to the next.
    """
    batch, destinations, first, free = pb.Batch(), [], 0, 0
    for binding, places, step in forms:
        asked = binding.header
        shared = dict(zip(asked.slices, places, strict=True))
        part = batch.parts.add(step=step and step._asdict())
        for at in binding.order:
            name, dtype, shape, region, *_ = asked.inputs[at]
            if region:
                place = shared[region]
            else:
                place = Place(free, binding.sizes[at] or 0)
                destinations.append((first + at, slice(free, free + place.size)))
                free = after(free, place.size)
            part.inputs.add(name=name, dtype=dtype, shape=shape, **place._asdict())
        for name, region in asked.outputs:
            part.outputs.add(name=name, **(shared[region] if region else _ANYWHERE)._asdict())
        first += len(asked.inputs)
    return batch.SerializeToString(), destinations


@lru_cache(64)
def _unpack(answers: bytes) -> list[tuple[Output, ...] | OutboardError]:
    def output(placed: pb.Placed) -> Output:
        start, end = (0, 0) if placed.key else (placed.offset, placed.offset + placed.size)
        return Output(placed.name, placed.dtype, tuple(placed.shape), start, end)

    return [
        OutboardError.from_reason(part.error_reason, part.error_message)
        if part.error_reason
        else tuple(map(output, part.outputs))
        for part in pb.Batch.FromString(answers).parts
    ]
