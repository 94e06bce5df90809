"""Both ends of a transfer stream: a header, chunks and a checksum.

UploadRequest and DownloadResponse are the same on the wire, so one codec serves both. Chunks are
framed and sliced by hand, because going through protobuf would copy each of them twice more.
"""

from collections.abc import Iterable, Iterator
from typing import IO, Final

from google.protobuf.message import DecodeError

from outboard import wire
from outboard.errors import ChecksumMismatchError, InvalidArgumentError
from outboard.v1.transfer_pb2 import TransferHeader, UploadRequest
from outboard.wire.tensors import Bytes
from outboard.wire.wire_format import field_prefix

try:
    from zlib_ng.zlib_ng import crc32  # The same function, several times faster.
except ImportError:
    from zlib import crc32

CHUNK_BYTES: Final = wire.PROTOCOL.chunk_bytes


def split(data: memoryview) -> Iterator[memoryview]:
    return (data[start : start + CHUNK_BYTES] for start in range(0, len(data), CHUNK_BYTES))


def split_file(file: IO[bytes]) -> Iterator[bytes]:
    return iter(lambda: file.read(CHUNK_BYTES), b"")


def send(header: TransferHeader, chunks: Iterable[Bytes]) -> Iterator[bytes]:
    """The serialized messages of a stream."""
    yield UploadRequest(header=header).SerializeToString()
    checksum = 0
    for chunk in chunks:
        checksum = crc32(chunk, checksum)
        yield _chunk_prefix(len(chunk)) + chunk
    yield UploadRequest(crc32=checksum).SerializeToString()


def receive(messages: Iterator[Bytes]) -> tuple[TransferHeader, Iterator[Bytes]]:
    """A stream's header and chunks. The chunks end without error only if all arrived intact."""
    header = _parse(next(messages, b""))
    if not isinstance(header, TransferHeader):
        raise InvalidArgumentError("a transfer must start with a header")
    return header, _verified_chunks(messages, header.size)


def gather(chunks: Iterable[Bytes], destination: memoryview) -> None:
    position = 0
    for chunk in chunks:
        destination[position : position + len(chunk)] = chunk
        position += len(chunk)


def _verified_chunks(messages: Iterator[Bytes], size: int) -> Iterator[Bytes]:
    received = checksum = 0
    while isinstance(part := _parse(next(messages, b"")), bytes | memoryview):
        received += len(part)
        if received > size:
            raise InvalidArgumentError(f"the chunks hold more than the header's {size} bytes")
        checksum = crc32(part, checksum)
        yield part
    if received < size:
        raise InvalidArgumentError(f"the transfer ended after {received} of {size} bytes")
    if not isinstance(part, int) or next(messages, None) is not None:
        raise InvalidArgumentError("a transfer must end with its CRC-32")
    if part != checksum:
        raise ChecksumMismatchError(
            f"the bytes that arrived have CRC-32 {checksum:08x}, not {part:08x}; send them again"
        )


def _chunk_prefix(length: int) -> bytes:
    return field_prefix(UploadRequest.CHUNK_FIELD_NUMBER, length)


def _parse(message: Bytes) -> TransferHeader | Bytes | int | None:
    for start in (4, 5):  # Where a chunk of 16 KiB to 256 MiB starts, if the message is one.
        if len(message) > start and message[:start] == _chunk_prefix(len(message) - start):
            return memoryview(message)[start:]
    try:
        parsed = UploadRequest.FromString(bytes(message))
    except DecodeError:
        raise InvalidArgumentError("a message of the transfer does not parse") from None
    part = parsed.WhichOneof("part")
    return getattr(parsed, part) if part else None
