"""Resident tensors that are on a device, and may not have been computed yet."""

from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass

import numpy as np
import tensorflow as tf

from outboard.v1.tensor_pb2 import DATA_TYPE_UNSPECIFIED, Tensor
from outboard.wire.tensors import Array, DataTypeCode, dtype_code
from outboard_workers.core.runtime.context import Context
from outboard_workers.core.runtime.objects import ResidentTensor, footprint
from outboard_workers.tensorflow.base import waiting
from outboard_workers.tensorflow.base.arrays import (
    EagerTensor,
    code_of,
    size_of,
    to_numpy,
    to_tensor,
)
from outboard_workers.tensorflow.base.devices import HOST
from outboard_workers.tensorflow.base.errors import op_failure


def copy_to(device: str, tensor: EagerTensor) -> EagerTensor:
    """An empty device is host memory."""
    try:
        with tf.device(device or HOST):
            return tf.identity(tensor)
    except tf.errors.OpError as error:
        raise op_failure(error, "Identity") from None


class DeviceTensor(ResidentTensor):
    """TensorFlow's tensors never change, so writing replaces the value.

    Work that was queued earlier holds the old one.
    """

    def __init__(self, dtype: DataTypeCode, device: str, context: Context) -> None:
        self.device = device
        self.value: Future[EagerTensor] = Future()
        self._dtype = dtype
        self._context = context

    @classmethod
    def of(cls, tensor: EagerTensor, device: str, context: Context) -> "DeviceTensor":
        made = cls(code_of(tensor.dtype), device, context)
        made.value.set_result(tensor)
        return made

    @property
    def dtype(self) -> DataTypeCode:
        return self._dtype

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(waiting.result(self.value, self._context).shape)

    def read(self) -> Array:
        return to_numpy(waiting.result(self.value, self._context))

    def write(self, source: Array) -> None:
        filled = to_tensor(np.array(np.broadcast_to(source, self.shape), order="C"))
        replacement: Future[EagerTensor] = Future()
        replacement.set_result(copy_to(self.device, filled))
        self.value = replacement

    def view(self, position: int, limit: int, shape: tuple[int, ...]) -> ResidentTensor:
        return _View(self, position, limit, shape).sharing(self)

    def nbytes(self) -> int:
        computed = self.value.done() and not self.value.exception()
        return size_of(self.value.result()) if computed else 0


class _View(ResidentTensor):
    """A range of a device's tensor, which is read and written through the host."""

    def __init__(
        self, whole: DeviceTensor, position: int, limit: int, shape: tuple[int, ...]
    ) -> None:
        self._whole, self._range, self._shape = whole, slice(position, limit), shape

    @property
    def dtype(self) -> DataTypeCode:
        return self._whole.dtype

    @property
    def shape(self) -> tuple[int, ...]:
        return self._shape

    def read(self) -> Array:
        return self._whole.read().reshape(-1)[self._range].reshape(self._shape)

    def write(self, source: Array) -> None:
        elements = self._whole.read()
        elements.reshape(-1)[self._range].reshape(self._shape)[...] = source
        self._whole.write(elements)

    def view(self, position: int, limit: int, shape: tuple[int, ...]) -> ResidentTensor:
        start = self._range.start
        return _View(self._whole, start + position, start + limit, shape).sharing(self)


def device_of(tensor: ResidentTensor) -> str:
    """Empty for host memory."""
    return tensor.owner.device if isinstance(tensor.owner, DeviceTensor) else ""


@dataclass(frozen=True, slots=True)
class Operand:
    """A request's tensor as it was during the call, whatever is written to it afterwards."""

    dtype: DataTypeCode
    #: Waits for a tensor that is pending.
    get: Callable[[], EagerTensor]
    #: The device's tensor that it is, if it is one.
    resident: DeviceTensor | None = None
    #: The memory that it holds of its own.
    nbytes: int = 0


def operand(
    message: Tensor, context: Context, what: str, dtype: DataTypeCode = DATA_TYPE_UNSPECIFIED
) -> Operand:
    if resident := message.HasField("handle"):
        held = context.handles.get(message.handle, ResidentTensor)
        if isinstance(held, DeviceTensor) and dtype in (DATA_TYPE_UNSPECIFIED, held.dtype):
            value = held.value
            return Operand(held.dtype, lambda: waiting.result(value, context), held)
    array = context.array(message, dtype, what)
    tensor = to_tensor(array.copy() if resident else array)
    return Operand(dtype_code(array.dtype), lambda: tensor, nbytes=footprint(array))
