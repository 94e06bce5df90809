"""Device contexts, streams and events."""

from collections import deque
from collections.abc import AsyncIterator, Iterator
from typing import Any

from outboard._client.operands import Operands, batch_budget, fetch
from outboard._client.operation import Driver, M, Remote, Steps, operation, require_form
from outboard._client.resource import Resource
from outboard._client.tensor import checked_arguments
from outboard.errors import InvalidArgumentError
from outboard.tensorflow._model import Model
from outboard.tensorflow._tensors import DeviceTensor, Pending, call_op, device_name, place
from outboard.tensorflow._waiting import Pauses, until_done
from outboard.tensorflow.v1 import streams_pb2 as pb
from outboard.tensorflow.v1.devices_pb2 import CallOpRequest
from outboard.tensorflow.v1.tensorflow_pb2 import RunModelRequest, RunModelResponse
from outboard.v1.device_pb2 import Device
from outboard.v1.tensor_pb2 import ReadTensorRequest
from outboard.wire.tensors import Array


class DeviceContext(Remote[M]):
    """A device's default context. Each call returns when its work is done."""

    def __init__(self, driver: Driver, device: str) -> None:
        super().__init__(driver)
        self.device = device

    @operation
    def upload(self, value: Any) -> Steps[DeviceTensor[M]]:
        """Copy an array, or a resident tensor from anywhere, to this device."""
        return DeviceTensor(
            self._driver, *(yield from place(self._driver, value, device=self.device))
        )

    @operation
    def copy(self, tensor: Any, to: str | Device) -> Steps[DeviceTensor[M]]:
        """Copy a tensor to another device, without leaving the worker."""
        placed = yield from place(self._driver, tensor, device=device_name(to))
        return DeviceTensor(self._driver, *placed)

    @operation
    def download(self, tensor: Any) -> Steps[Array]:
        with Operands(self._driver) as operands:
            reply = yield ReadTensorRequest(tensor=operands.tensor(tensor))
        return fetch(self._driver.lease, [reply.tensor])[0]

    @operation
    def op(self, name: str, /, *inputs: Any, **attributes: Any) -> Steps[Any]:
        """Like ``TensorFlow.op``, on this device."""
        with checked_arguments():
            request = CallOpRequest(name=name, device=self.device)
        return call_op(self._driver, DeviceTensor, request, inputs, attributes)


class Event(Resource[M]):
    """A point in a stream, which completes when all the work before it has."""

    @operation
    def query(self) -> Steps[pb.EventStatus]:
        """Whether it is ``done``, and any ``failure``, without waiting or raising."""
        reply: pb.QueryEventResponse = yield pb.QueryEventRequest(event=self._handle)
        return reply.status

    @operation
    def wait(self, timeout: float | None = None) -> Steps[None]:
        """Raises the failure of the work before it, or DeadlineExceededError."""
        yield from until_done(pb.WaitEventRequest(event=self._handle), timeout, "the event")

    @operation
    def seconds_since(self, start: "Event[M]") -> Steps[float]:
        """The time from another event to this one. Both must have completed."""
        reply: pb.MeasureEventsResponse = yield pb.MeasureEventsRequest(
            start=_handle_of(start, Event), end=self._handle
        )
        return reply.elapsed.ToNanoseconds() / 1e9


class Stream(Resource[M]):
    """A queue of work on one device. Enqueueing returns at once, and the work runs in order."""

    def __init__(self, driver: Driver, created: pb.CreateStreamResponse) -> None:
        super().__init__(driver, created.stream)
        self.device = created.device
        self.capacity = created.capacity

    @operation
    def upload(self, value: Any) -> Steps[Pending[M]]:
        """Queue a copy of an array, or of a resident tensor from anywhere, to this device."""
        return self._place(value)

    @operation
    def copy(self, tensor: Any, to: str | Device) -> Steps[Pending[M]]:
        """Queue a copy to another device."""
        return self._place(tensor, device=device_name(to))

    @operation
    def download(self, tensor: Any) -> Steps[Pending[M]]:
        """Queue a copy to the worker's host memory, from where ``numpy`` fetches it."""
        return self._place(tensor, to_host=True)

    @operation
    def op(self, name: str, /, *inputs: Any, **attributes: Any) -> Steps[Any]:
        """Queue an op, given as to ``TensorFlow.op``."""
        with checked_arguments():
            request = CallOpRequest(name=name, stream=self._handle)
        return call_op(self._driver, Pending, request, inputs, attributes)

    @operation
    def run(
        self, model: Model[M], inputs: Any = None, *, signature: str = ""
    ) -> Steps[dict[str, Pending[M]]]:
        """Queue a call of a model that is on this device."""
        with Operands(self._driver) as operands:
            tensors = operands.inputs({} if inputs is None else inputs)
            with checked_arguments():
                request = RunModelRequest(
                    model=_handle_of(model, Model),
                    inputs=tensors,
                    signature=signature,
                    stream=self._handle,
                )
            reply: RunModelResponse = yield request
        return {each.name: Pending(self._driver, each, self._home) for each in reply.outputs}

    @operation
    def record(self, label: str = "") -> Steps[Event[M]]:
        with checked_arguments():
            request = pb.RecordEventRequest(stream=self._handle, label=label)
        reply: pb.RecordEventResponse = yield request
        return Event(self._driver, reply.event)

    @operation
    def wait_for(self, event: Event[M]) -> Steps[None]:
        """Hold back later work until an event of any stream completes. Returns at once."""
        yield pb.EnqueueWaitRequest(stream=self._handle, event=_handle_of(event, Event))

    @operation
    def synchronize(self, timeout: float | None = None) -> Steps[None]:
        """Record an event, and wait for it."""
        if batch_budget.get():
            raise InvalidArgumentError("in a batch, record an event and wait for it")
        event = (yield pb.RecordEventRequest(stream=self._handle)).event
        try:
            yield from until_done(pb.WaitEventRequest(event=event), timeout, "the stream")
        finally:
            self._driver.lease.garbage.append(event.id)

    @operation
    def query(self) -> Steps[pb.QueryStreamResponse]:
        """How much work is ``unfinished``, and any ``failure``."""
        reply: pb.QueryStreamResponse = yield pb.QueryStreamRequest(stream=self._handle)
        return reply

    @operation
    def reset(self) -> Steps[None]:
        """After a failure, let the work that is queued from now on run."""
        yield pb.ResetStreamRequest(stream=self._handle)

    @property
    def _home(self) -> str:
        return getattr(self, "device", "")  # A batch's stand-in has no attributes.

    def _place(self, value: Any, **fields: Any) -> Steps[Pending[M]]:
        placed = yield from place(self._driver, value, stream=self._handle, **fields)
        return Pending(self._driver, *placed)


class Watch(Remote[M]):
    """Iterates, with ``for`` or ``async for``, over the lease's events as they complete.

    A loop that has ended can be begun again, and goes on from where it was.
    """

    def __init__(self, driver: Driver, after: int, follow: bool) -> None:
        super().__init__(driver)
        with checked_arguments():
            self._request = pb.WatchEventsRequest(after=after)
        self._follow = follow
        self._arrived: deque[pb.EventStatus] = deque()

    def __iter__(self) -> Iterator[pb.EventStatus]:
        require_form(self._driver.asynchronous, used_async=False)
        while bool(self._arrived) or self._driver.run(self._fill()):
            yield self._arrived.popleft()

    async def __aiter__(self) -> AsyncIterator[pb.EventStatus]:
        require_form(self._driver.asynchronous, used_async=True)
        while bool(self._arrived) or await self._driver.run_async(self._fill()):
            yield self._arrived.popleft()

    def _fill(self) -> Steps[bool]:
        """Wait until events have arrived, or none will."""
        yield from ()
        pauses = Pauses()
        while True:
            responses = self._driver.lease.read_stream(
                self._request,
                lambda messages: list(map(pb.WatchEventsResponse.FromString, messages)),
            )
            self._arrived.extend(event for each in responses for event in each.events)
            self._request.after = responses[-1].position
            if self._arrived or not (self._follow or responses[-1].pending):
                return bool(self._arrived)
            pauses.take()


def _handle_of(resource: Any, kind: type[Resource[Any]]) -> Any:
    if not isinstance(resource, kind):
        raise InvalidArgumentError(f"expected {kind.__name__}, not {type(resource).__name__}")
    return resource._handle
