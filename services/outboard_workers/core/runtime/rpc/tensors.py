"""TensorService."""

import numpy as np

from outboard.errors import InvalidArgumentError
from outboard.v1 import tensor_pb2 as pb
from outboard.wire.tensors import Array, dtype_code, element_count, encode, numpy_dtype
from outboard_workers.core.runtime.context import Context
from outboard_workers.core.runtime.objects import ResidentTensor, footprint
from outboard_workers.core.runtime.operations import operation

_COMPARED_AT_ONCE = 1 << 20


@operation
def create(request: pb.CreateTensorRequest, context: Context) -> pb.CreateTensorResponse:
    if not request.HasField("zeros"):
        source = context.array(request.copy_of)
        return pb.CreateTensorResponse(tensor=context.result(source, keep=True))
    dtype, shape = numpy_dtype(request.zeros.dtype), tuple(request.zeros.shape)
    context.handles.make_room(element_count(shape) * dtype.itemsize)
    zeros = np.full(shape, b"", object) if dtype.hasobject else np.zeros(shape, dtype)
    return pb.CreateTensorResponse(tensor=context.resident(context.runtime.hold(zeros)))


@operation
def read(request: pb.ReadTensorRequest, context: Context) -> pb.ReadTensorResponse:
    return pb.ReadTensorResponse(tensor=context.result(context.array(request.tensor)))


@operation
def view(request: pb.ViewTensorRequest, context: Context) -> pb.ViewTensorResponse:
    viewed = context.handles.get(request.tensor, ResidentTensor)
    capacity = viewed.size
    limit = request.limit if request.HasField("limit") else capacity
    if not 0 <= request.position <= limit <= capacity:
        raise InvalidArgumentError(
            f"a view needs 0 <= position <= limit <= capacity, and these are "
            f"{request.position}, {limit} and {capacity}"
        )
    count = limit - request.position
    shape = list(request.shape.dims) if request.HasField("shape") else [count]
    known = element_count([1 if size == -1 else size for size in shape])
    if shape.count(-1) == 1 and known and count % known == 0:
        shape[shape.index(-1)] = count // known
    elif -1 in shape or known != count:
        raise InvalidArgumentError(f"{count} elements do not fill the shape {shape}")
    elements = viewed.view(request.position, limit, tuple(shape))
    return pb.ViewTensorResponse(tensor=context.resident(elements))


@operation
def fill(request: pb.FillTensorRequest, context: Context) -> pb.FillTensorResponse:
    tensor = context.handles.get(request.tensor, ResidentTensor)
    dtype = numpy_dtype(tensor.dtype)
    if request.HasField("value"):
        value = context.array(request.value, tensor.dtype, "the value")
        if value.size != 1:
            raise InvalidArgumentError(f"the value must be one element, not {value.size}")
    else:
        value = np.array(b"", object) if dtype.hasobject else np.zeros((), dtype)
    _overwrite(tensor, value.reshape(()), context)
    return pb.FillTensorResponse()


@operation
def copy(request: pb.CopyTensorRequest, context: Context) -> pb.CopyTensorResponse:
    tensor = context.handles.get(request.destination, ResidentTensor)
    source = context.array(request.source, tensor.dtype, "the source")
    if source.size != tensor.size:
        raise InvalidArgumentError(
            f"the source has {source.size} elements and the destination {tensor.size}; "
            "take a view of the larger"
        )
    _overwrite(tensor, source.reshape(tensor.shape), context)
    return pb.CopyTensorResponse()


@operation
def compare(request: pb.CompareTensorsRequest, context: Context) -> pb.CompareTensorsResponse:
    left = context.array(request.left, what="the left tensor")
    right = context.array(request.right, dtype_code(left.dtype), "the right tensor")
    # The units that memcmp would order: bytes, or whole strings.
    width = 1 if left.dtype.hasobject else left.itemsize
    ours, theirs = _units(left), _units(right)
    common = min(ours.size, theirs.size)
    for start in range(0, common, _COMPARED_AT_ONCE):
        block = slice(start, min(start + _COMPARED_AT_ONCE, common))
        if (differs := ours[block] != theirs[block]).any():
            at = start + int(differs.argmax())
            order = -1 if ours[at] < theirs[at] else 1
            return pb.CompareTensorsResponse(order=order, first_difference=at // width)
    if left.size != right.size:
        order = -1 if left.size < right.size else 1
        return pb.CompareTensorsResponse(order=order, first_difference=common // width)
    return pb.CompareTensorsResponse(equal=left.shape == right.shape)


def _units(array: Array) -> Array:
    return array.ravel() if array.dtype.hasobject else np.frombuffer(encode(array), np.uint8)


def _overwrite(tensor: ResidentTensor, source: Array, context: Context) -> None:
    if not source.dtype.hasobject:
        tensor.write(source)
        return
    repeats = tensor.size // max(source.size, 1)
    context.handles.make_room(footprint(source) * repeats - footprint(tensor.read()))
    tensor.write(source)
    context.handles.remeasure(tensor.owner)
