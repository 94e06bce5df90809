"""Runs a batch of requests in an instance, so that one that is bad fails alone."""

from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import NamedTuple

import numpy as np

from outboard import wire
from outboard.errors import ExecutionError, InvalidArgumentError, LimitExceededError
from outboard.v1.tensor_pb2 import DATA_TYPE_STRING
from outboard.wire import tensors
from outboard.wire.sizes import format_size
from outboard.wire.tensors import Array
from outboard_workers.core.common import copying
from outboard_workers.core.common.inputs import choose
from outboard_workers.core.common.internal_pb2 import Batch, Part, Placed
from outboard_workers.core.runtime.gpus import Gpus
from outboard_workers.core.runtime.operations import as_outboard_error, failing_as
from outboard_workers.core.runtime.servable import Servable, State
from outboard_workers.serving.runtime.mappings import Mappings
from outboard_workers.serving.runtime.sequences import Sequences
from outboard_workers.serving.workspace import Place, after

# Room in a response for all but its elements.
_MAX_OUTPUT_BYTES = wire.MAX_MESSAGE_BYTES - (1 << 20)  # Limit: Outputs in a reply (LIMIT_EXCEEDED)
_ROUTINES = 64


class _Routine(NamedTuple):
    """All that a lone request of numbers needs, when one of the same shapes has come before."""

    #: Views of the workspace, as are the outputs, each of which has its position in the results.
    inputs: list[Array]
    outputs: list[tuple[int, Array]]
    answer: bytes

    def deliver(self, results: Sequence[Array]) -> bool:
        """False if the results are not of the types and shapes that they were last time."""
        for position, destination in self.outputs:
            result = results[position]
            if result.shape != destination.shape or result.dtype != destination.dtype:
                return False
            destination[...] = result
        return True


class Executor:
    def __init__(
        self, model: Servable, workspace: memoryview, sequences: Sequences, gpus: Gpus
    ) -> None:
        self._gpus = gpus
        self.sequences = sequences
        self.mappings = Mappings()
        self._model = model
        self._workspace = workspace
        self._outputs = model.outputs
        self._names = [spec.name for spec in model.outputs]
        self._takes_names = any(spec.optional for spec in model.inputs)
        #: Outputs go after the inputs, since an output may be a view of one.
        self._free = 0
        self._routines: dict[bytes, _Routine] = {}

    def run(self, batch: bytes) -> bytes:
        """From a serialized Batch to that of its answers."""
        if known := self._routines.get(batch):
            try:
                results = self._infer(known.inputs)
            except Exception as error:
                return Batch(parts=[_failure(error)]).SerializeToString()
            if self._routines and known.deliver(results):
                return known.answer
        parts = Batch.FromString(batch).parts
        inputs = (each for part in parts for each in part.inputs if not each.key)
        self._free = max((after(each.offset, each.size) for each in inputs), default=0)
        answers = [self._answer(parts[0], results)] if known else self._run_or_halve(parts)
        self.mappings.end_batch()
        if len(parts) == 1 and not (parts[0].HasField("step") or self._takes_names):
            self._learn(batch, parts[0], answers[0])
        return Batch(parts=answers).SerializeToString()

    def _learn(self, key: bytes, request: Part, answer: Part) -> None:
        placed = (*request.inputs, *answer.outputs)
        if answer.error_reason or any(e.dtype == DATA_TYPE_STRING or e.key for e in placed):
            return
        if len(self._routines) >= _ROUTINES:
            self._routines.clear()
        self._routines[key] = _Routine(
            inputs=list(map(self._read, request.inputs)),
            outputs=[(self._names.index(each.name), self._read(each)) for each in answer.outputs],
            answer=Batch(parts=[answer]).SerializeToString(),
        )

    def _run_or_halve(self, batch: Sequence[Part]) -> list[Part]:
        try:
            results = self._run_together(batch)
        except Exception as error:
            if len(batch) == 1:
                return [_failure(error)]
            middle = len(batch) // 2
            return self._run_or_halve(batch[:middle]) + self._run_or_halve(batch[middle:])
        return list(map(self._answer, batch, results))

    def _run_together(self, batch: Sequence[Part]) -> list[Sequence[Array]]:
        inputs = [list(map(self._read, part.inputs)) for part in batch]
        names = [[each.name for each in batch[0].inputs]] if self._takes_names else []
        if batch[0].HasField("step"):
            with self.sequences.state_for(batch[0].step) as state:
                return [self._infer(inputs[0], state, *names)]
        if len(batch) == 1:
            return [self._infer(inputs[0], None, *names)]
        joined = [np.concatenate(each) for each in zip(*inputs, strict=True)]
        results = self._infer(joined, None, *names)
        bounds = list(accumulate((len(each[0]) for each in inputs), initial=0))
        if any(result.shape[:1] != (bounds[-1],) for result in results):
            raise ExecutionError("an output does not have a row for each row of the inputs")
        return [[result[start:end] for result in results] for start, end in pairwise(bounds)]

    def _infer(
        self, inputs: Sequence[Array], state: State | None = None, *names: Sequence[str]
    ) -> Sequence[Array]:
        try:
            results = self._model.infer(inputs, state, *names)
        except Exception as error:
            self._gpus.check(error)
            with failing_as(ExecutionError, "the model failed"):  # Too slow to enter every time.
                raise
        if self._model.outputs is not self._outputs:  # Some models learn them only by running.
            self._outputs = self._model.outputs
            self._names = [spec.name for spec in self._outputs]
            self._routines.clear()
        return results

    def _read(self, tensor: Placed) -> Array:
        at = _place(tensor)
        data = (
            self.mappings.read(at) if at.key else self._workspace[at.offset : at.offset + at.size]
        )
        array = tensors.decode(tensor.dtype, tuple(tensor.shape), data)
        return array if array.flags.aligned else array.copy()

    def _answer(self, request: Part, results: Sequence[Array]) -> Part:
        named = dict(zip(self._names, results, strict=True))
        wanted = request.outputs or [Placed(name=s.name) for s in self._outputs if not s.optional]
        limit = min(self._free + _MAX_OUTPUT_BYTES, len(self._workspace))
        try:
            return Part(
                outputs=[self._write(e, choose(named, e.name, "output"), limit) for e in wanted]
            )
        except Exception as error:
            return _failure(error)

    def _write(self, wanted: Placed, array: Array, limit: int) -> Placed:
        name, at, data = wanted.name, _place(wanted), tensors.encode(array)
        if at.key:
            if len(data) > at.size:
                raise InvalidArgumentError(
                    f"output {name!r} has {len(data)} bytes, and its shared memory only {at.size}"
                )
            self.mappings.write(at, data)
        else:
            at = Place(self._free, len(data))
            if at.offset + at.size > limit:
                raise LimitExceededError(
                    f"output {name!r}, of {format_size(at.size)}, would take the response past "
                    f"{format_size(_MAX_OUTPUT_BYTES)}; send less, or use shared memory"
                )
            copying.copy(self._workspace[at.offset : at.offset + at.size], data)
            self._free = after(at.offset, at.size)
        dtype = tensors.dtype_code(array.dtype)
        return Placed(name=name, dtype=dtype, shape=array.shape, **at._asdict())


def _place(tensor: Placed) -> Place:
    return Place(tensor.offset, tensor.size, tensor.key, tensor.inode)


def _failure(error: Exception) -> Part:
    explained = as_outboard_error(error)
    return Part(error_reason=explained.reason, error_message=explained.message)
