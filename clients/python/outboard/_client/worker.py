"""What every worker offers, and what every model does."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from google.protobuf.message import Message
from numpy.typing import DTypeLike

from outboard._client.batch import Batch
from outboard._client.operands import Operands, batch_budget, fetch_named
from outboard._client.operation import M, Steps, operation, out_of_band
from outboard._client.published import Publishable, Publisher
from outboard._client.tensor import Tensor, as_dims, checked_arguments
from outboard.errors import InvalidArgumentError
from outboard.v1 import device_pb2, handle_pb2, lease_pb2, tensor_pb2, worker_pb2
from outboard.wire.methods import is_unary
from outboard.wire.tensors import Array, DataTypeCode, dtype_code, dtype_named


class Worker(Publisher[M]):
    """One worker, seen through one lease, which opens on first use."""

    @property
    def draining(self) -> float | None:
        """The seconds that the lease has left, once its worker has begun to shut down."""
        return self._driver.lease.seconds_left

    @operation
    def info(self) -> Steps[worker_pb2.GetInfoResponse]:
        """The runtime's name and version, and the ``lease_pid`` of this lease's process."""
        reply: worker_pb2.GetInfoResponse = yield worker_pb2.GetInfoRequest()
        return reply

    @out_of_band
    def status(self) -> Steps[worker_pb2.GetStatusResponse]:
        """The state of the whole worker. It needs no lease, so it works after a crash too."""
        yield from ()
        reply: worker_pb2.GetStatusResponse = self._driver.lease.connection.call(
            worker_pb2.GetStatusRequest()
        )
        return reply

    @out_of_band
    def leases(self) -> Steps[list[lease_pb2.LeaseInfo]]:
        """The open leases of one replica, oldest first: all to an admin, and its own to a user.

        Each has a ``label``, an ``owner``, an ``age``, its running ``call``, and what it uses.
        """
        yield from ()
        return list(self._driver.lease.connection.call(lease_pb2.ListLeasesRequest()).leases)

    @out_of_band
    def end_lease(self, label: str) -> Steps[None]:
        """End one of ``leases``, and the call that it is running."""
        yield from ()
        with checked_arguments():
            request = lease_pb2.EndLeaseRequest(label=label)
        self._driver.lease.connection.call(request)

    @operation
    def devices(self) -> Steps[list[device_pb2.Device]]:
        """The lease's devices, CPUs first. Each has a ``name``, a ``gpu_id`` and memory figures."""
        reply: device_pb2.ListDevicesResponse = yield device_pb2.ListDevicesRequest()
        return list(reply.devices)

    @operation
    def why_no_gpu(self) -> Steps[list[str]]:
        """Every cause of there being no GPU among ``devices``. Empty when there is one."""
        reply: device_pb2.ListDevicesResponse = yield device_pb2.ListDevicesRequest()
        return list(reply.why_no_gpu)

    @operation
    def tensor(self, value: Any) -> Steps[Tensor[M]]:
        """Copy a resident tensor, or anything with the array or DLPack protocol, to the worker."""
        with Operands(self._driver) as operands:
            source = operands.tensor(value)
            if operands.uploads and not batch_budget.get():
                operands.uploads.clear()  # The upload is the tensor, so it stays.
                return Tensor(self._driver, source)
            reply: tensor_pb2.CreateTensorResponse = yield tensor_pb2.CreateTensorRequest(
                copy_of=source
            )
        return Tensor(self._driver, reply.tensor)

    @operation
    def zeros(self, shape: int | Sequence[int], dtype: DTypeLike = "float32") -> Steps[Tensor[M]]:
        with checked_arguments():
            spec = tensor_pb2.TensorSpec(dtype=_dtype(dtype), shape=as_dims(shape))
        reply: tensor_pb2.CreateTensorResponse = yield tensor_pb2.CreateTensorRequest(zeros=spec)
        return Tensor(self._driver, reply.tensor)

    @operation
    def memory(self) -> Steps[handle_pb2.MemoryStats]:
        """The lease's ``live_handles``, ``live_bytes``, ``physical_bytes`` and ``quota``."""
        reply: handle_pb2.GetMemoryStatsResponse = yield handle_pb2.GetMemoryStatsRequest()
        return reply.stats

    @operation
    def trim(self) -> Steps[handle_pb2.MemoryStats]:
        """Return the lease's freed memory to the system, and report what is left."""
        reply: handle_pb2.TrimResponse = yield handle_pb2.TrimRequest()
        return reply.stats

    @operation
    def call(self, request: Message) -> Steps[Any]:
        """Send any request of the protos that has one response, on this lease and with retries."""
        if not isinstance(request, Message) or not is_unary(type(request)):
            raise InvalidArgumentError(f"{type(request).__name__} is no unary method's request")
        return (yield request)

    def batch(self) -> Batch[M]:
        return Batch(self._driver)


def _dtype(dtype: DTypeLike) -> DataTypeCode:
    try:
        return dtype_code(np.dtype(dtype))
    except TypeError:
        return dtype_named(str(dtype))  # "string", or a type that only ml_dtypes has.


class Runnable(Publishable[M]):
    """A model. Each worker's RunModelRequest has the same first three fields."""

    def _run(
        self, request: Callable[..., Message], inputs: Any, **fields: Any
    ) -> Steps[dict[str, Array]]:
        outputs = yield from self._outputs(request, inputs, fields)
        return fetch_named(self._driver.lease, outputs)

    def _run_resident(
        self, request: Callable[..., Message], inputs: Any, **fields: Any
    ) -> Steps[dict[str, Tensor[M]]]:
        outputs = yield from self._outputs(request, inputs, {**fields, "keep_outputs": True})
        return {output.name: Tensor(self._driver, output) for output in outputs}

    def _outputs(
        self, request: Callable[..., Message], inputs: Any, fields: dict[str, Any]
    ) -> Steps[Sequence[tensor_pb2.Tensor]]:
        with Operands(self._driver) as operands:
            tensors = operands.inputs(inputs)
            with checked_arguments():
                message = request(model=self._handle, inputs=tensors, **fields)
            reply = yield message
        outputs: Sequence[tensor_pb2.Tensor] = reply.outputs
        return outputs
