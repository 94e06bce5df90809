"""One process that holds a published model, as the front sees it."""

import json
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import grpc
from google.protobuf import json_format

from outboard.errors import (
    InvalidModelError,
    LeaseClosedError,
    OutboardError,
    RuntimeUnresponsiveError,
)
from outboard.v1.lease_pb2 import Quota
from outboard.v1.publish_pb2 import ModelSettings, PublishResponse
from outboard.wire.tensors import Bytes, DataTypeCode
from outboard_workers.core.front.process import CallerLeftError, Host, RuntimeProcess, Waiters
from outboard_workers.serving import workspace
from outboard_workers.serving.front import codec
from outboard_workers.serving.front.validation import Binding, Signature
from outboard_workers.serving.workspace import Part, Place, Placed

_UNTYPED = DataTypeCode(0)


def errand(name: str) -> bytes:
    return f"outboard_workers.serving.runtime.rpc:{name}".encode()


_INFER = errand("infer")


@dataclass(slots=True)
class Job:
    """A request that fits its model."""

    request: codec.Request
    binding: Binding
    #: Where each slice of shared memory that it names really is.
    places: dict[object, Place]
    caller: grpc.ServicerContext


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
    settings: ModelSettings
    host: Host
    quota: Quota


class Instance:
    """Only one thread at a time may load, run or rest it."""

    def __init__(self, spec: VersionSpec) -> None:
        self._spec = spec
        self.process = RuntimeProcess(
            spec.host,
            spec.quota,
            leased=False,
            workspace_bytes=workspace.WORKSPACE_BYTES,
        )
        assert self.process.workspace
        self._workspace = memoryview(self.process.workspace)
        self._free = 0
        #: When it last ran, or None if it has rested since.
        self.used_at: float | None = None

    def load(self) -> Signature:
        settings = self._spec.settings
        argument = json.dumps([str(self._spec.folder), json_format.MessageToDict(settings)])
        waiters = Waiters([], waits_until=time.monotonic() + settings.load_timeout_seconds, grace=0)
        try:
            reply = self.process.errand(errand("load"), argument.encode(), waiters)
        except (RuntimeUnresponsiveError, CallerLeftError):
            raise InvalidModelError(
                f"it did not load and warm up in {settings.load_timeout_seconds:g} s; raise "
                "load_timeout_seconds"
            ) from None
        described = PublishResponse.FromString(reply)
        self.used_at = time.monotonic()
        return Signature(described.inputs, described.outputs)

    def run(self, jobs: Sequence[Job]) -> tuple[list[bytes | OutboardError], Timing]:
        """The response to each job, or its failure."""
        self.used_at = time.monotonic()
        started = time.perf_counter_ns()
        self._free = 0
        batch = workspace.pack(tuple(map(self._lay_out, jobs)))
        sent = time.perf_counter_ns()
        answers = self.process.errand(_INFER, batch, Waiters([job.caller for job in jobs]))
        answered = time.perf_counter_ns()
        outcomes = list(map(self._outcome, jobs, workspace.unpack(answers)))
        return outcomes, Timing(sent - started, answered - sent, time.perf_counter_ns() - answered)

    def rest(self) -> None:
        self.used_at = None
        self.process.errand(errand("rest"), b"", Waiters([], waits_until=time.monotonic() + 1))

    def stop(self) -> None:
        self.process.end(LeaseClosedError("the model was unloaded"))

    def _lay_out(self, job: Job) -> Part:
        header, inputs = job.request.header, []
        for at in job.binding.order:
            given, elements = header.inputs[at], job.request.elements[at]
            place = job.places[given.shared] if elements is None else self._copy_in(elements)
            inputs.append(Placed(given.name, given.dtype, given.shape, place))
        outputs = [Placed(name, _UNTYPED, (), job.places.get(at)) for name, at in header.outputs]
        return Part(tuple(inputs), tuple(outputs))

    def _copy_in(self, elements: Bytes) -> Place:
        place = Place(self._free, len(elements))
        self._workspace[place.offset : place.offset + place.size] = elements
        self._free = workspace.after(place)
        return place

    def _outcome(self, job: Job, answer: Part) -> bytes | OutboardError:
        if answer.error:
            return OutboardError.from_reason(answer.error[0], answer.error[1])
        model = self._spec
        try:
            return codec.write_response(
                model.name, model.version, job.request.id_field, answer.outputs, self._workspace
            )
        except OutboardError as error:  # An output of a type that the protocol lacks.
            return error
