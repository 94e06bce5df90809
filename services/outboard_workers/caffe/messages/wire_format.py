"""Protobuf's wire format, for the two jobs its library cannot do.

Those are to leave a large payload where it lies, and to write a field that has no descriptor.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from google.protobuf.message import DecodeError

from outboard.wire.tensors import Bytes

VARINT, FIXED64, DELIMITED, FIXED32 = 0, 1, 2, 5
MAX_FIELD_NUMBER = (1 << 29) - 1
_FIXED_SIZES = {FIXED64: 8, FIXED32: 4}


class Field(NamedTuple):
    number: int
    wire_type: int
    payload: memoryview
    #: The payload with its tag and length.
    whole: memoryview


def scan(buffer: memoryview) -> Iterator[Field]:
    end = 0
    while (first := end) < len(buffer):
        key, start = _read_varint(buffer, first)
        if key & 7 == DELIMITED:
            length, start = _read_varint(buffer, start)
            end = start + length
        elif key & 7 == VARINT:
            end = _read_varint(buffer, start)[1]
        elif key & 7 in _FIXED_SIZES:
            end = start + _FIXED_SIZES[key & 7]
        else:
            raise DecodeError("a field has an unknown wire type")
        if end > len(buffer) or key < 8:
            raise DecodeError("a field is cut short, or has no number")
        yield Field(key >> 3, key & 7, buffer[start:end], buffer[first:end])


def varint(value: int) -> bytes:
    encoded = bytearray()
    while value > 0x7F:
        encoded.append(value & 0x7F | 0x80)
        value >>= 7
    return bytes([*encoded, value])


def tag(number: int, wire_type: int) -> bytes:
    return varint(number << 3 | wire_type)


def delimited(number: int, pieces: Sequence[Bytes]) -> list[Bytes]:
    """The pieces of a field whose payload is the given pieces, which are not copied."""
    return [tag(number, DELIMITED) + varint(sum(map(len, pieces))), *pieces]


def _read_varint(buffer: memoryview, start: int) -> tuple[int, int]:
    if start < len(buffer) and buffer[start] < 0x80:  # Nearly all are, and this is much faster.
        return buffer[start], start + 1
    value = 0
    for index, byte in enumerate(buffer[start : start + 10]):
        value |= (byte & 0x7F) << 7 * index
        if byte < 0x80:
            return value, start + index + 1
    raise DecodeError("a number is cut short")
