"""Tensors on a device, and those that a stream has yet to make."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from outboard._client.operands import Operands, batch_budget, fetch
from outboard._client.operation import Driver, M, Steps, operation
from outboard._client.resource import Resource
from outboard._client.tensor import Tensor, checked_arguments
from outboard._client.transport import transfer
from outboard.errors import InvalidArgumentError
from outboard.tensorflow._waiting import until_done
from outboard.tensorflow.v1 import devices_pb2 as pb
from outboard.v1 import handle_pb2, tensor_pb2
from outboard.v1.device_pb2 import Device
from outboard.wire.tensors import Array, dtype_name


def device_name(device: str | Device) -> str:
    return device.name if isinstance(device, Device) else device


class DeviceTensor(Tensor[M]):
    def __init__(self, driver: Driver, description: tensor_pb2.Tensor, device: str) -> None:
        super().__init__(driver, description)
        #: Empty for host memory.
        self.device = device


class Pending(Resource[M]):
    """The result of queued work. Any operation takes it as a tensor, and waits for it."""

    def __init__(self, driver: Driver, description: tensor_pb2.Tensor, device: str) -> None:
        super().__init__(driver, description.handle)
        self.dtype = dtype_name(description.dtype)
        #: Empty for host memory.
        self.device = device

    @operation
    def numpy(self, timeout: float | None = None) -> Steps[Array]:
        """Wait for the elements, and download them. Raises the failure of the work."""
        if not batch_budget.get():
            yield from self._wait(timeout)
            return transfer.download_tensor(self._driver.lease, self._handle)
        reply = yield tensor_pb2.ReadTensorRequest(tensor=tensor_pb2.Tensor(handle=self._handle))
        return fetch(self._driver.lease, [reply.tensor])[0]

    @operation
    def result(self, timeout: float | None = None) -> Steps[DeviceTensor[M]]:
        """Wait for the tensor, and return it with its shape, under a handle of its own."""
        if batch_budget.get():
            raise InvalidArgumentError("in a batch, pass the pending tensor itself")
        spec = (yield from self._wait(timeout)).spec
        retained = yield handle_pb2.RetainRequest(handle=self._handle)
        description = tensor_pb2.Tensor(dtype=spec.dtype, shape=spec.shape, handle=retained.handle)
        return DeviceTensor(self._driver, description, self.device)

    def _wait(self, timeout: float | None) -> Steps[Any]:
        request = pb.DescribeTensorRequest(tensor=self._handle)
        return until_done(request, timeout, "the tensor")


def place(driver: Driver, value: Any, **fields: Any) -> Steps[tuple[tensor_pb2.Tensor, str]]:
    with Operands(driver) as operands:
        tensor = operands.tensor(value)
        with checked_arguments():
            request = pb.PlaceTensorRequest(tensor=tensor, **fields)
        reply: pb.PlaceTensorResponse = yield request
    return reply.tensor, reply.device


def call_op(
    driver: Driver,
    kind: type[DeviceTensor[Any] | Pending[Any]],
    request: pb.CallOpRequest,
    inputs: Iterable[Any],
    attributes: Mapping[str, Any],
) -> Steps[Any]:
    """One result, a tuple of them, or None."""
    with Operands(driver) as operands:
        for value in inputs:
            for name, item in value.items() if isinstance(value, Mapping) else [("", value)]:
                tensors = item if _is_tensor_list(item) else [item]
                request.inputs.extend(operands.tensor(each, name) for each in tensors)
        with checked_arguments():
            request.attributes.update({k: _attribute(v) for k, v in attributes.items()})
        reply: pb.CallOpResponse = yield request
    results = tuple(kind(driver, output, reply.device) for output in reply.outputs)
    return results[0] if len(results) == 1 else results or None


def _is_tensor_list(value: Any) -> bool:
    """As against a list of numbers, which is one tensor."""
    listed = isinstance(value, list | tuple)
    return listed and any(isinstance(item, Resource | np.ndarray) for item in value)


def _attribute(value: Any) -> Any:
    if isinstance(value, np.dtype | type):
        return np.dtype(value).name
    if isinstance(value, np.ndarray | np.generic):
        return value.tolist()
    return [_attribute(item) for item in value] if isinstance(value, list | tuple) else value
