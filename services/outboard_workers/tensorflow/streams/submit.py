"""Runs a request's work: now, in the device's default context, or later, on its stream."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from outboard.errors import InvalidArgumentError, UnsupportedError
from outboard.v1.tensor_pb2 import Tensor, TensorSpec
from outboard_workers.core.runtime.context import Context
from outboard_workers.core.runtime.handles import LeaseObject
from outboard_workers.tensorflow.base.arrays import to_numpy
from outboard_workers.tensorflow.base.tensors import DeviceTensor, Operand
from outboard_workers.tensorflow.streams.streams import Compute, Stream, Work


@dataclass(slots=True)
class Job:
    compute: Compute
    operands: Sequence[Operand]
    #: The names and types of the results.
    results: Sequence[TensorSpec]
    #: Where the results are. Empty: host memory.
    device: str
    #: What it needs beside its operands.
    uses: Sequence[LeaseObject] = ()


def stream_of(request: Any, context: Context) -> Stream | None:
    return context.handles.get(request.stream, Stream) if request.HasField("stream") else None


def check_same_device(stream: Stream | None, device: str, what: str) -> None:
    if stream and stream.device != device:
        raise InvalidArgumentError(
            f"{what} is on {device} and the stream on {stream.device}; use a stream of its device"
        )


def dispatch(job: Job, stream: Stream | None, context: Context, keep: bool = True) -> list[Tensor]:
    for spec in job.results:
        if not spec.dtype:
            raise UnsupportedError(f"output {spec.name!r} has a type that cannot leave TensorFlow")
    if stream:
        return _enqueue(job, stream, context)
    values = zip(job.results, job.compute([each.get() for each in job.operands]), strict=True)
    if not keep:
        return [context.result(to_numpy(value), spec.name) for spec, value in values]
    return [
        context.resident(DeviceTensor.of(value, job.device, context), spec.name)
        for spec, value in values
    ]


def _enqueue(job: Job, stream: Stream, context: Context) -> list[Tensor]:
    stream.check_room()
    pending = [DeviceTensor(spec.dtype, job.device, context) for spec in job.results]
    promises = [
        Tensor(name=spec.name, dtype=spec.dtype, handle=context.handles.add(tensor))
        for spec, tensor in zip(job.results, pending, strict=True)
    ]
    work = Work(job.compute, job.operands, pending, job.uses, context)
    context.handles.pin(work)  # The last step that can fail.
    stream.put(work)
    return promises
