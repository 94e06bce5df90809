"""TransferService."""

from collections.abc import Iterator

import numpy as np

from outboard.errors import InvalidArgumentError
from outboard.v1 import transfer_pb2 as pb
from outboard.v1.tensor_pb2 import TensorSpec
from outboard.wire import chunks, tensors
from outboard.wire.tensors import Bytes
from outboard_workers.core.common import copying
from outboard_workers.core.runtime.context import Context
from outboard_workers.core.runtime.handles import LeaseObject
from outboard_workers.core.runtime.objects import DataSetFile, ResidentTensor, StoredFile
from outboard_workers.core.runtime.operations import parse, serialized_operation


@serialized_operation(pb.UploadRequest)
def upload(requests: Iterator[Bytes], context: Context) -> Iterator[bytes]:
    header, arriving = chunks.receive(requests)
    held: LeaseObject
    if header.HasField("tensor"):
        dtype, shape = header.tensor.dtype, tuple(header.tensor.shape)
        tensors.check_length(dtype, shape, header.size)
        context.handles.make_room(header.size)
        memory = np.empty(header.size, np.uint8).data
        chunks.gather(copying.populating(memory, arriving), memory)
        held = context.runtime.hold(tensors.decode(dtype, shape, memory))
    elif header.data_set:
        held = DataSetFile(header.size, arriving)
    else:
        context.handles.make_room(header.size)
        held = StoredFile(arriving)
    yield pb.UploadResponse(handle=context.handles.add(held)).SerializeToString()


@serialized_operation(pb.DownloadRequest)
def download(requests: Iterator[Bytes], context: Context) -> Iterator[bytes]:
    request: pb.DownloadRequest = parse(pb.DownloadRequest, next(requests))
    held = context.handles.get(request.handle, LeaseObject)
    if isinstance(held, ResidentTensor):
        data = tensors.encode(held.read())
        spec = TensorSpec(dtype=held.dtype, shape=held.shape)
        yield from chunks.send(pb.TransferHeader(size=len(data), tensor=spec), chunks.split(data))
    elif isinstance(held, StoredFile):
        with held.open() as file:
            yield from chunks.send(pb.TransferHeader(size=held.nbytes()), chunks.split_file(file))
    else:
        raise InvalidArgumentError(f"only tensors and files download, and this is {held.noun}")
