"""TransferService's uploads through a client's shared memory.

A client that shrinks it in the middle of a copy crashes its own lease, and nothing else.
"""

import mmap
import os

import numpy as np

from outboard import wire
from outboard.errors import InvalidArgumentError
from outboard.v1 import transfer_pb2 as pb
from outboard.wire.tensors import encode
from outboard_workers.core.common import shared_memory
from outboard_workers.core.runtime.context import Context
from outboard_workers.core.runtime.objects import ResidentTensor
from outboard_workers.core.runtime.operations import operation

_attached: mmap.mmap | None = None


@operation
def attach(request: pb.AttachMemoryRequest, context: Context) -> pb.AttachMemoryResponse:
    global _attached
    if not request.key.lstrip("/").startswith(wire.UPLOAD_KEY_PREFIX):
        raise InvalidArgumentError(f"the key must start with {wire.UPLOAD_KEY_PREFIX!r}")
    shared_memory.require(context.limits.shares_memory)
    descriptor = shared_memory.open_object(request.key, os.O_RDONLY)
    try:
        _attached = mmap.mmap(descriptor, 0, access=mmap.ACCESS_READ)
    except (OSError, ValueError) as error:
        raise InvalidArgumentError(f"cannot map {request.key!r}: {error}") from None
    finally:
        os.close(descriptor)
    return pb.AttachMemoryResponse()


@operation
def copy(request: pb.CopyAttachedRequest, context: Context) -> pb.CopyAttachedResponse:
    if not _attached:
        raise InvalidArgumentError("no memory is attached; call AttachMemory first")
    memory = _own_bytes(context.handles.get(request.tensor, ResidentTensor))
    target = memory[request.position : request.position + request.size]
    if len(target) < request.size:
        raise InvalidArgumentError(
            f"the range does not lie within the tensor's {len(memory)} bytes"
        )
    if (end := request.offset + request.size) > min(len(_attached), _attached.size()):
        raise InvalidArgumentError("the range does not lie within the attached memory")
    target[:] = memoryview(_attached)[request.offset : end]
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
