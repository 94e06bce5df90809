"""TransferService's uploads through a client's shared memory.

The memory is read with system calls and never mapped, so shrinking it is only an error.
"""

import os

import numpy as np

from outboard import wire
from outboard.errors import InvalidArgumentError, PermissionDeniedError
from outboard.v1 import transfer_pb2 as pb
from outboard.wire.tensors import encode
from outboard_workers.core.runtime.context import Context
from outboard_workers.core.runtime.operations import operation
from outboard_workers.core.runtime.residents import ResidentTensor
from outboard_workers.core.shared_memory import open_object

#: The descriptor of the attached object, if there is one.
_attached: list[int] = []


@operation
def attach(request: pb.AttachMemoryRequest, context: Context) -> pb.AttachMemoryResponse:
    if not request.key.lstrip("/").startswith(wire.UPLOAD_KEY_PREFIX):
        raise InvalidArgumentError(f"the key must start with {wire.UPLOAD_KEY_PREFIX!r}")
    if not context.limits.shares_memory:
        raise PermissionDeniedError("shared memory is off; start the worker with --shared-memory")
    descriptor = open_object(request.key, os.O_RDONLY)
    while _attached:
        os.close(_attached.pop())
    _attached.append(descriptor)
    return pb.AttachMemoryResponse()


@operation
def copy(request: pb.CopyAttachedRequest, context: Context) -> pb.CopyAttachedResponse:
    if not _attached:
        raise InvalidArgumentError("no memory is attached; call AttachMemory first")
    (descriptor,) = _attached
    memory = _own_bytes(context.handles.get(request.tensor, ResidentTensor))
    target = memory[request.position : request.position + request.size]
    if len(target) < request.size:
        raise InvalidArgumentError(
            f"the range does not lie within the tensor's {len(memory)} bytes"
        )
    fits = request.offset + request.size <= os.fstat(descriptor).st_size
    if not fits or os.preadv(descriptor, [target], request.offset) < request.size:
        raise InvalidArgumentError("the range does not lie within the attached memory")
    return pb.CopyAttachedResponse()


def _own_bytes(tensor: ResidentTensor) -> memoryview:
    array = tensor.read()
    is_a_copy = not np.may_share_memory(array, tensor.read())
    if (
        is_a_copy
        or array.dtype.hasobject
        or not (array.flags.writeable and array.flags.c_contiguous)
    ):
        raise InvalidArgumentError(
            "only a contiguous tensor of numbers in host memory can be filled"
        )
    return encode(array)
