"""Chunked uploads and downloads."""

import io
import mmap
import os
import tempfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import BinaryIO, TypeVar

import numpy as np

from outboard._client import outputs
from outboard._client.arrays import to_numpy
from outboard._client.files import FilePath, writing
from outboard._client.transport.lease import Lease
from outboard._client.transport.progress import Progress, with_progress
from outboard._client.transport.shared_memory import SLOT_BYTES
from outboard.errors import WorkerUnavailableError
from outboard.v1.handle_pb2 import Handle
from outboard.v1.tensor_pb2 import DATA_TYPE_STRING, CreateTensorRequest, TensorSpec
from outboard.v1.transfer_pb2 import (
    CopyAttachedRequest,
    DownloadRequest,
    File,
    TransferHeader,
    UploadRequest,
    UploadResponse,
)
from outboard.wire import chunks
from outboard.wire.methods import method_for
from outboard.wire.tensors import Array, Bytes

T = TypeVar("T")


def upload_tensor(lease: Lease, spec: TensorSpec, data: memoryview) -> Handle:
    def upload(report: Progress | None) -> Handle:
        if spec.dtype != DATA_TYPE_STRING:
            with lease.staging.borrow(lease.id, lease.call) as memory:
                if memory and (handle := _upload_through(memory, lease, spec, data, report)):
                    return handle
        header = TransferHeader(size=len(data), tensor=spec)
        return _upload(lease, header, lambda: chunks.split(data), report)

    return _uploading(lease, upload)


def upload_file(lease: Lease, file: BinaryIO, data_set: bool = False) -> Handle:
    def from_the_start() -> Iterator[bytes]:
        file.seek(0)
        yield from chunks.split_file(file)

    header = TransferHeader(size=file.seek(0, os.SEEK_END), data_set=data_set)
    return _uploading(lease, partial(_upload, lease, header, from_the_start))


def download_tensor(lease: Lease, handle: Handle) -> Array:
    def consume(header: TransferHeader, arriving: Iterator[Bytes]) -> Array:
        buffer = np.empty(header.size, np.uint8).data
        chunks.gather(arriving, buffer)
        return to_numpy(header.tensor.dtype, tuple(header.tensor.shape), buffer)

    return _download(lease, handle, consume)


def download_file(lease: Lease, file: File) -> bytes:
    """A response's file. Like the functions that save one, this releases it if it has a handle."""
    with _releasing(lease, file), io.BytesIO() as content:
        _download_into(content, lease, file)
        return content.getvalue()


def save_file(lease: Lease, file: File, path: FilePath) -> None:
    save_files(lease, (file, path))


def save_files(lease: Lease, *pairs: tuple[File, FilePath]) -> None:
    """Write all of a response's files, or none."""
    files, paths = zip(*pairs, strict=True)
    with _releasing(lease, *files), outputs.all_or_none(*paths):
        for file, path in pairs:
            with outputs.replacing(path) as destination:
                _download_into(destination, lease, file)


def save_folder(lease: Lease, archive: File, folder: FilePath) -> None:
    """Write all the files of a response's zip archive, or none."""
    with _releasing(lease, archive), writing(folder), tempfile.TemporaryFile() as copy:
        _download_into(copy, lease, archive)
        outputs.unpack(copy, folder)


def save_stream(read: Callable[[Callable[[Iterator[bytes]], None]], None], path: FilePath) -> None:
    """Write a file that a method other than Download sends, in the same form."""

    def receive(report: Progress | None, messages: Iterator[bytes]) -> None:
        header, arriving = chunks.receive(messages)
        destination.seek(0)
        destination.writelines(_reported(arriving, header.size, report))

    with outputs.replacing(path) as destination:
        with_progress(lambda report: read(partial(receive, report)))


@contextmanager
def _releasing(lease: Lease, *files: File) -> Iterator[None]:
    try:
        yield
    finally:
        lease.garbage.extend(file.handle.id for file in files if file.HasField("handle"))


def _download_into(destination: BinaryIO, lease: Lease, file: File) -> None:
    def consume(_: TransferHeader, arriving: Iterator[Bytes]) -> None:
        destination.seek(0)
        destination.writelines(arriving)

    if file.HasField("handle"):
        _download(lease, file.handle, consume)
    else:
        destination.write(file.content)


def _download(
    lease: Lease, handle: Handle, consume: Callable[[TransferHeader, Iterator[Bytes]], T]
) -> T:
    def receive(report: Progress | None, messages: Iterator[bytes]) -> T:
        header, arriving = chunks.receive(messages)
        return consume(header, _reported(arriving, header.size, report))

    request = DownloadRequest(handle=handle)
    return with_progress(lambda report: lease.read_stream(request, partial(receive, report)))


def _uploading(lease: Lease, upload: Callable[[Progress | None], Handle]) -> Handle:
    made: list[Handle] = []
    try:
        with_progress(lambda report: made.append(upload(report)))
    except BaseException:  # The callback may fail after the upload has ended.
        lease.garbage.extend(handle.id for handle in made)
        raise
    return made[0]


def _upload(
    lease: Lease,
    header: TransferHeader,
    source: Callable[[], Iterable[Bytes]],
    report: Progress | None,
) -> Handle:
    reply: UploadResponse = lease.send_stream(
        method_for(UploadRequest),
        lambda: chunks.send(header, _reported(source(), header.size, report)),
    )
    return reply.handle


def _upload_through(
    memory: mmap.mmap, lease: Lease, spec: TensorSpec, data: memoryview, report: Progress | None
) -> Handle | None:
    """The worker empties one slot of the shared memory while the next is being filled.

    None if the connection was lost. A request may then still be on its way, and would copy a slot
    that had been filled again, so the tensor is given up.
    """
    handle: Handle = lease.call(CreateTensorRequest(zeros=spec)).tensor.handle

    def requests() -> Iterator[CopyAttachedRequest]:
        position = 0
        pieces = (data[start : start + SLOT_BYTES] for start in range(0, len(data), SLOT_BYTES))
        for piece in _reported(pieces, len(data), report):
            offset = position % len(memory)
            slot = np.frombuffer(memory, np.uint8, len(piece), offset)
            np.copyto(slot, np.frombuffer(piece, np.uint8))  # Unlike mmap, it frees the GIL.
            yield CopyAttachedRequest(
                tensor=handle, position=position, offset=offset, size=len(piece)
            )
            position += len(piece)

    try:
        lease.converse(method_for(CopyAttachedRequest), requests(), lambda _: None, resume=False)
    except WorkerUnavailableError:
        lease.garbage.append(handle.id)
        lease.collect_garbage()  # The quota may have no room for two.
        return None
    except BaseException:
        lease.garbage.append(handle.id)
        raise
    return handle


def _reported(pieces: Iterable[Bytes], total: int, report: Progress | None) -> Iterator[Bytes]:
    done = 0
    for piece in pieces:
        yield piece
        done += len(piece)
        if report:
            report(done, total)
