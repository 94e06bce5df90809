"""Tensors that stay in a worker."""

import math
import operator
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from outboard import wire
from outboard._client.operands import Operands, batch_budget, fetch
from outboard._client.operation import Driver, M, Steps, operation
from outboard._client.resource import Resource
from outboard._client.transport import transfer
from outboard.errors import InvalidArgumentError
from outboard.v1 import handle_pb2
from outboard.v1 import tensor_pb2 as pb
from outboard.wire.tensors import Array, dtype_name

_WIDEST_ELEMENT_BYTES = 16


@contextmanager
def checked_arguments() -> Iterator[None]:
    """Around building a message, whose fields refuse values of the wrong type or range."""
    try:
        yield
    except (TypeError, ValueError) as error:
        raise InvalidArgumentError(f"an argument has the wrong type or range: {error}") from None


def shape_specs(shapes: Mapping[str, Sequence[int]] | None) -> list[pb.TensorSpec]:
    return [
        pb.TensorSpec(name=name, shape=as_dims(shape)) for name, shape in (shapes or {}).items()
    ]


def as_names(given: str | Iterable[str]) -> list[str]:
    return [given] if isinstance(given, str) else list(given)


def as_dims(shape: int | Sequence[int]) -> list[int]:
    return [operator.index(size) for size in ([shape] if isinstance(shape, int) else shape)]


@dataclass(frozen=True)
class Comparison:
    """A bit-for-bit comparison, which is true when the tensors are equal."""

    equal: bool
    #: The sign that memcmp gives.
    order: int
    #: The first element that differs, in row-major order.
    first_difference: int | None

    def __bool__(self) -> bool:
        return self.equal


class Tensor(Resource[M]):
    """A resident tensor. Any operation of its worker takes it in place of an array."""

    def __init__(self, driver: Driver, description: pb.Tensor) -> None:
        super().__init__(driver, description.handle)
        self.dtype = dtype_name(description.dtype)
        self.shape = tuple(description.shape)
        #: For a view, where it starts in the tensor that it was taken from.
        self.position = 0
        #: For a view, the size of the tensor that it was taken from.
        self.capacity = self.size

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def limit(self) -> int:
        return self.position + self.size

    @operation
    def numpy(self) -> Steps[Array]:
        """Download the elements. Strings come back as an object array of ``bytes``."""
        lease = self._driver.lease
        # Asking for a large tensor by value would make the worker take a snapshot of it first.
        if not batch_budget.get() and self.size * _WIDEST_ELEMENT_BYTES > wire.INLINE_BYTES:
            return transfer.download_tensor(lease, self._handle)
        reply: pb.ReadTensorResponse = yield pb.ReadTensorRequest(
            tensor=pb.Tensor(handle=self._handle)
        )
        return fetch(lease, [reply.tensor])[0]

    @operation
    def view(
        self, position: int = 0, limit: int | None = None, shape: Sequence[int] | None = None
    ) -> "Steps[Tensor[M]]":
        """The elements from ``position`` up to ``limit``, in row-major order, sharing memory."""
        with checked_arguments():
            request = pb.ViewTensorRequest(
                tensor=self._handle,
                position=position,
                limit=limit,
                shape=None if shape is None else pb.Shape(dims=as_dims(shape)),
            )
        reply: pb.ViewTensorResponse = yield request
        view: Tensor[M] = Tensor(self._driver, reply.tensor)
        view.position = position
        view.capacity = max(self.size, view.limit)
        return view

    @operation
    def alias(self) -> "Steps[Tensor[M]]":
        """The same tensor under another handle, with a lifetime of its own."""
        reply: handle_pb2.RetainResponse = yield handle_pb2.RetainRequest(handle=self._handle)
        alias: Tensor[M] = Tensor(self._driver, pb.Tensor(handle=reply.handle, shape=self.shape))
        alias.dtype, alias.position, alias.capacity = self.dtype, self.position, self.capacity
        return alias

    @operation
    def fill(self, value: Any) -> Steps[None]:
        """Set every element to ``value``, which must fit this tensor's type."""
        with Operands(self._driver) as operands:
            element = operands.tensor(value)
            element.convert = True
            yield pb.FillTensorRequest(tensor=self._handle, value=element)

    @operation
    def zero(self) -> Steps[None]:
        yield pb.FillTensorRequest(tensor=self._handle)

    @operation
    def copy_from(self, source: Any) -> Steps[None]:
        """Overwrite this tensor with an array or tensor of the same type and size."""
        with Operands(self._driver) as operands:
            yield pb.CopyTensorRequest(destination=self._handle, source=operands.tensor(source))

    @operation
    def compare(self, other: Any) -> Steps[Comparison]:
        with Operands(self._driver) as operands:
            reply: pb.CompareTensorsResponse = yield pb.CompareTensorsRequest(
                left=pb.Tensor(handle=self._handle), right=operands.tensor(other)
            )
        first = reply.first_difference if reply.HasField("first_difference") else None
        return Comparison(reply.equal, reply.order, first)

    def __repr__(self) -> str:
        return f"{super().__repr__()[:-1]}: {self.dtype}{list(self.shape)}>"
