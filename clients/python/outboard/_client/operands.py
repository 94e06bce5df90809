"""Puts the user's arrays and files into requests, and takes arrays out of responses.

What fits goes by value. The rest moves in chunks, so no caller meets gRPC's message limit.
"""

import io
import os
from collections.abc import Iterable, Mapping
from contextlib import nullcontext
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from outboard import wire
from outboard._client.arrays import UNTYPED, Member, Spec, as_array, to_numpy
from outboard._client.files import FileSource, open_seekable
from outboard._client.hub import fetch_model
from outboard._client.operation import Driver
from outboard._client.resource import Resource
from outboard._client.transport import transfer
from outboard._client.transport.lease import Lease
from outboard.errors import InvalidArgumentError
from outboard.v1.handle_pb2 import Handle
from outboard.v1.tensor_pb2 import Tensor, TensorSpec
from outboard.v1.transfer_pb2 import File
from outboard.wire import tensors
from outboard.wire.pretrained import is_hub_name
from outboard.wire.tensors import Array


@dataclass(slots=True)
class InlineBudget:
    left: int = wire.INLINE_BYTES

    def spend(self, size: int) -> bool:
        if size > self.left:
            return False
        self.left -= size
        return True


#: Set while a batch builds its steps, which share one message and so one budget.
batch_budget: ContextVar[InlineBudget | None] = ContextVar("outboard_batch", default=None)


class Operands:
    """The operands of one call. Those that had to be uploaded are released when the block ends."""

    __slots__ = ("_budget", "_lease", "uploads")

    def __init__(self, driver: Driver) -> None:
        self._lease = driver.lease
        self._budget = batch_budget.get() or InlineBudget()
        self.uploads: list[int] = []

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.release()

    def release(self) -> None:
        self._lease.garbage.extend(self.uploads)

    def optional(self, value: Any) -> Tensor | None:
        return None if value is None else self.tensor(value)

    def several(self, values: Mapping[str, Any] | Iterable[Any]) -> list[Tensor]:
        """A mapping of arrays by name, or a list of arrays."""
        if isinstance(values, Mapping):
            return self.inputs(values)
        return [self.tensor(value) for value in values]

    def tensor(self, value: Any, name: str = "") -> Tensor:
        if isinstance(value, Resource):
            return Tensor(name=name, handle=value._handle)
        if isinstance(value, Spec):
            code = tensors.dtype_named(value.dtype)
            return Tensor(name=name, dtype=code, shape=value.shape, shape_only=True)
        dtype, array = as_array(value)
        data = tensors.encode(array)
        convert = type(value) in UNTYPED
        tensor = Tensor(name=name, dtype=dtype, shape=array.shape, convert=convert)
        if type(value) is Member:
            tensor.optional = True
        if self._budget.spend(len(data)):
            tensor.data = bytes(data)
        else:
            spec = TensorSpec(dtype=dtype, shape=array.shape)
            tensor.handle.CopyFrom(self._own(transfer.upload_tensor(self._lease, spec, data)))
        return tensor

    def inputs(self, values: Any) -> list[Tensor]:
        """A model's inputs: one array, or a mapping of arrays by name."""
        if isinstance(values, Mapping):
            return [self.tensor(value, str(name)) for name, value in values.items()]
        return [self.tensor(values)]

    def file(self, source: FileSource) -> File:
        if not isinstance(source, bytes | str | os.PathLike):
            raise InvalidArgumentError(f"expected a path or bytes, not a {type(source).__name__}")
        if isinstance(source, str) and is_hub_name(source):
            return File(hub=fetch_model(self._lease, source))
        in_memory = nullcontext(io.BytesIO(source)) if isinstance(source, bytes) else None
        with in_memory or open_seekable(os.fsdecode(source)) as file:
            if self._budget.spend(file.seek(0, os.SEEK_END)):
                file.seek(0)
                return File(content=file.read())
            return File(handle=self._own(transfer.upload_file(self._lease, file)))

    def _own(self, handle: Handle) -> Handle:
        self.uploads.append(handle.id)
        return handle


def fetch(lease: Lease, results: Iterable[Tensor]) -> list[Array]:
    """The arrays of a response. Those that came by handle are downloaded and released."""
    results = list(results)
    try:
        return [_array(lease, result) for result in results]
    finally:
        lease.garbage.extend(result.handle.id for result in results if result.HasField("handle"))


def fetch_named(lease: Lease, results: Iterable[Tensor]) -> dict[str, Array]:
    results = list(results)
    return dict(zip((result.name for result in results), fetch(lease, results), strict=True))


def _array(lease: Lease, result: Tensor) -> Array:
    if result.HasField("handle"):
        return transfer.download_tensor(lease, result.handle)
    if result.shape_only:  # A read-only zero, repeated, which takes no memory.
        return np.broadcast_to(np.zeros((), tensors.numpy_dtype(result.dtype)), tuple(result.shape))
    return to_numpy(result.dtype, tuple(result.shape), result.data)
